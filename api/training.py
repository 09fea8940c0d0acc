"""Starts and continues runs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..tasks.setup.request import Outcome, Request
from ..tasks.tracking.events import Subscriber
from ..tasks.trainer.ranks import is_follower

Path = str | os.PathLike[str]


def train(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    stop_after_steps: int | None = None,
    stop_after_chunks: int | None = None,
    time_limit: str | None = None,
    amend: bool = False,
    take_over: bool = False,
    trust_code: bool = False,
    subscribers: Sequence[Subscriber] = (),
) -> Outcome:
    """Trains the run of `target`, a config file or a run, from its latest checkpoint.

    `overrides` has keys such as "train.steps". Raises BusyError if another process holds the run.
    """
    if is_follower():
        from ..tasks.trainer.process import follow

        follow()
        return Outcome(reason="followed", status=None)
    request = Request(
        target=os.fspath(target),
        overrides=dict(overrides or {}),
        trust_code=trust_code,
        stop_after_steps=stop_after_steps,
        stop_after_chunks=stop_after_chunks,
        time_limit=time_limit,
        amend=amend,
        take_over=take_over,
    )
    return run_request(request, subscribers)


def prepare(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    amend: bool = False,
    take_over: bool = False,
    subscribers: Sequence[Subscriber] = (),
) -> Outcome:
    """Tokenizes, packs and fingerprints. After this, the run's URL is all that training needs."""
    request = Request(
        target=os.fspath(target), overrides=dict(overrides or {}), purpose="prepare", amend=amend, take_over=take_over
    )
    return run_request(request, subscribers)


def run_request(request: Request, subscribers: Sequence[Subscriber]) -> Outcome:
    """Bad input is refused, and the trainer is importing torch, before Prefect is so much as imported."""
    from ..tasks.session.session import hold
    from ..tasks.session.stop import StoppedError

    try:
        with hold(request, subscribers) as job:
            keeps_others = job.setup.config.keep != job.state.config.keep
            if request.purpose == "prepare" or not job.state.finished or job.setup.changes or keeps_others:
                if request.purpose == "train":
                    job.trainer.start()
                from ..flows.launch import launch

                launch(job)
    except StoppedError as stopped:  # before the claim
        return Outcome(reason=stopped.reason, status=None)
    assert job.outcome
    return job.outcome
