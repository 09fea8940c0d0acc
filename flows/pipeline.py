"""The flows that move a run forward."""

from typing import Any

from ..tasks.checkpoint_upload import checkpoint_upload
from ..tasks.evaluate import evaluate
from ..tasks.fingerprint import fingerprint
from ..tasks.pack import pack
from ..tasks.session.loop import has_work, next_chunk, recovering, unevaluated
from ..tasks.session.session import Job
from ..tasks.setup.request import Outcome, Request
from ..tasks.tokenize import tokenize
from ..tasks.train_chunk import train_chunk
from .harness import ended, holding, run_flow
from .schedules import tick


def prepare_data(job: Job) -> object:
    return fingerprint(job, pack(job, tokenize(job)))


def train(job: Job) -> None:
    """The pipeline. Each stage finds its finished work in the store, and does only the rest."""
    job.trainer.start()
    previous = prepare_data(job)
    while has_work(job):
        with recovering(job):
            if bounds := next_chunk(job):
                chunk = train_chunk(job, bounds, wait_for=[previous])
                previous = checkpoint_upload(job, chunk)
            for checkpoint in unevaluated(job):
                previous = evaluate(job, checkpoint, wait_for=[previous])


@run_flow("pretrain")
def pretrain(
    target: str,
    overrides: dict[str, Any] | None = None,
    stop_after_steps: int | None = None,
    stop_after_chunks: int | None = None,
    time_limit: str | None = None,
    amend: bool = False,
    take_over: bool = False,
) -> Outcome:
    """Start a run, or continue it from its latest checkpoint.

    Args:
        target: A run, or a config file. Give an absolute path or an s3:// URL.
        overrides: Settings to change, as in {"train.steps": 2000}.
        stop_after_steps: Stop after this many more steps.
        stop_after_chunks: Stop after this many more chunks.
        time_limit: Commit and stop before this much time has passed, as in 11h30m.
        amend: Accept and record a change to the run's contract.
        take_over: Fence a process that still holds the run.
    """
    request = Request(
        target=target,
        overrides=overrides or {},
        stop_after_steps=stop_after_steps,
        stop_after_chunks=stop_after_chunks,
        time_limit=time_limit,
        amend=amend,
        take_over=take_over,
    )
    with holding(request) as job:
        train(job)
    return ended(job)


@run_flow("continue")
def continue_run(run: str, stop_after_chunks: int | None = None, time_limit: str | None = None) -> Outcome | None:
    """Continue a run, unless it is live elsewhere or paused. This is the flow to schedule.

    Args:
        run: The run's folder, as an absolute path, or its s3:// URL.
        stop_after_chunks: Stop after this many more chunks.
        time_limit: Commit and stop before this much time has passed, as in 25m.
    """
    request = Request(target=run, purpose="continue", stop_after_chunks=stop_after_chunks, time_limit=time_limit)
    with tick(request), holding(request) as job:
        train(job)
    return ended(job)


@run_flow("prepare")
def prepare(target: str, overrides: dict[str, Any] | None = None, amend: bool = False) -> Outcome:
    """Tokenize, pack and fingerprint a run's data, without training.

    Args:
        target: A run, or a config file. Give an absolute path or an s3:// URL.
        overrides: Settings to change, as in {"data.validation": 0.02}.
        amend: Accept and record a change to the run's contract.
    """
    with holding(Request(target=target, overrides=overrides or {}, purpose="prepare", amend=amend)) as job:
        prepare_data(job)
    return ended(job)
