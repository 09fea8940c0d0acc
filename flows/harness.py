"""What every flow needs around its tasks: a server, a name, logs, and a state that says how it ended."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar, cast

from prefect import Flow, get_run_logger
from prefect.exceptions import MissingContextError
from prefect.runtime import flow_run
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner

from ..core.text import printable
from ..storage.store import urls
from ..tasks.control.job import Job, hold
from ..tasks.control.request import Outcome, Request
from .deploy.temporary import prefect_server

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_STATE_NAMES = {"bound": "Stopped", "signal": "Stopped", "time_limit": "Stopped", "paused": "RunPaused"}


class _RunFlow(Flow[Parameters, Result]):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        urls.refuse_secrets(repr((args, kwargs)))  # Prefect would record them as parameters
        with prefect_server():
            return super().__call__(*args, **kwargs)


def run_flow(name: str) -> Callable[[Callable[Parameters, Result]], Flow[Parameters, Result]]:
    def decorate(function: Callable[Parameters, Result]) -> Flow[Parameters, Result]:
        return _RunFlow(
            function,
            name=name,
            flow_run_name=_flow_run_name,
            description=(function.__doc__ or "").partition("\n")[0],
            persist_result=False,
            # One piece at a time is enough, since the tokenizer itself uses every core.
            task_runner=cast(Any, ThreadPoolTaskRunner(max_workers=1)),
        )

    return decorate


def _flow_run_name() -> str:
    return f"{flow_run.flow_name} {urls.basename(str(next(iter(flow_run.parameters.values()))).rstrip('/'))}"


@contextmanager
def holding(request: Request) -> Iterator[Job]:
    with logging_to_prefect(), hold(request) as job:
        yield job


def ended(job: Job) -> Outcome:
    """Prefect takes a returned state as the flow run's own, and hands its data to the caller."""
    outcome = job.outcome
    assert outcome
    assert outcome.status
    message = f"{outcome.status.run} is {outcome.status.state} at step {outcome.status.step}."
    return cast(Outcome, Completed(name=_STATE_NAMES.get(outcome.reason, "Completed"), message=message, data=outcome))


@contextmanager
def logging_to_prefect() -> Iterator[None]:
    """Our log, the trainer's lines included, goes to the log of the task that is running."""
    flow_logger = get_run_logger()

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            logger = flow_logger
            with suppress(MissingContextError):  # on a thread of our own
                logger = get_run_logger()
            logger.log(record.levelno, "%s", printable(record.getMessage()))

    ours, handler = logging.getLogger("milepost"), Forward()
    level, propagate = ours.level, ours.propagate
    ours.addHandler(handler)
    ours.setLevel(level or logging.INFO)
    ours.propagate = False  # Prefect's console would print each line twice
    try:
        yield
    finally:
        ours.removeHandler(handler)
        ours.setLevel(level)
        ours.propagate = propagate
