"""Runs a job's flow in this process."""

import inspect

from prefect.exceptions import TerminationSignal

from ..tasks.control.job import Job
from .deploy.temporary import prefect_server
from .pipeline import prepare, pretrain


def launch(job: Job) -> None:
    flow = prepare if job.request.purpose == "prepare" else pretrain
    parameters = job.request.model_dump(include=set(inspect.signature(flow.fn).parameters))
    with prefect_server(job.keep_going):
        try:
            flow(**parameters)
        except TerminationSignal:
            # Prefect's handler is in place just before and after the flow's body. It passes the signal on to ours.
            job.keep_going()
            raise
