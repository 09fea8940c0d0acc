"""Commands that train."""

import shlex
import textwrap
from typing import Annotated

from cyclopts import Parameter

from .. import api
from ..core.config.loading import parse_overrides
from ..core.errors import EXIT_RUN_AGAIN
from ..core.text import counted, format_count
from .inspection import (
    describe_best,
    describe_dataset,
    describe_epochs,
    describe_funnel,
    describe_position,
    describe_recoveries,
)
from .options import Amend, Json, Set, TakeOver, Target, TrustCode
from .output import say, show_fields, show_json, watching

_WHY = {"bound": "Stopped as asked", "signal": "Stopped by a signal", "paused": "Paused", "time_limit": "Out of time"}


def train(
    target: Target,
    /,
    *,
    settings: Set = None,
    stop_after_steps: int | None = None,
    stop_after_chunks: int | None = None,
    time_limit: str | None = None,
    amend: Amend = False,
    take_over: TakeOver = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> int:
    """Start a run, or continue it from its latest checkpoint.

    Args:
        stop_after_steps: Stop after this many more steps.
        stop_after_chunks: Stop after this many more chunks.
        time_limit: Commit and stop before this much time has passed, as in 11h30m.
    """
    with watching() as subscribers:
        outcome = api.train(
            target,
            parse_overrides(settings or ()),
            stop_after_steps=stop_after_steps,
            stop_after_chunks=stop_after_chunks,
            time_limit=time_limit,
            amend=amend,
            take_over=take_over,
            trust_code=trust_code,
            subscribers=subscribers,
        )
    if outcome.reason == "followed":
        return 0
    if as_json:
        fields = outcome.status.model_dump(mode="json") if outcome.status else {}
        show_json(fields | {"reason": outcome.reason})
        return _exit_code(outcome)
    say(_describe(outcome))
    if outcome.status:
        for recovery in describe_recoveries(outcome.status):
            say(f"Recovered: {recovery}")
        for finding in outcome.status.health:
            say(f"Warning: {finding.message}")
        best = describe_best(outcome.status)
        if best:
            say(best)
    return _exit_code(outcome)


def torchrun(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> int:
    """Run `train` or `plan` on one machine of several, keeping its exit code and signals.

    Args:
        arguments: torchrun's options, then the command, as in --nnodes 2 --node-rank 0 train RUN.
    """
    return api.torchrun(arguments)


def prepare(
    target: Target, /, *, settings: Set = None, amend: Amend = False, take_over: TakeOver = False, as_json: Json = False
) -> int:
    """Tokenize, pack and fingerprint a run's data."""
    with watching() as subscribers:
        overrides = parse_overrides(settings or ())
        outcome = api.prepare(target, overrides, amend=amend, take_over=take_over, subscribers=subscribers)
    status = None if outcome.cut_short else outcome.status
    dataset = status.dataset if status else None
    if status and status.stages:
        _show_datasets_of_stages(status, as_json=as_json)
    elif as_json:
        show_json(_with_funnel(status) if status and dataset else {"reason": outcome.reason})
    elif dataset and outcome.status:
        _show_dataset(outcome.status, epochs=describe_epochs(outcome.status))
    else:
        say(f"{_WHY[outcome.reason]}. What is tokenized is kept; run the same command to go on.")
    return _exit_code(outcome)


def _with_funnel(status: api.Status) -> dict[str, object]:
    assert status.dataset
    return {**status.dataset.model_dump(mode="json"), "funnel": api.funnel(status.run)}


def _show_dataset(status: api.Status, **more: object) -> None:
    assert status.dataset
    for funnel in api.funnel(status.run):
        say(describe_funnel(funnel))
    show_fields({**describe_dataset(status.dataset), **more})


def _show_datasets_of_stages(whole: api.Status, *, as_json: bool) -> None:
    prepared = [stage for stage in whole.stages if stage.dataset]
    if as_json:
        show_json({"stages": [{"name": stage.name, **_with_funnel(stage)} for stage in prepared]})
        return
    for number, stage in enumerate(prepared):
        if number:
            say()
        show_fields({"stage": stage.name})
        _show_dataset(stage)


def demo(folder: str = "milepost-demo", /, *, settings: Set = None, as_json: Json = False) -> int:
    """Train a small model offline on Python's standard library, and show samples.

    Args:
        folder: Where the corpus, the config and the run go.
    """
    with watching() as subscribers:
        result = api.demo(folder, parse_overrides(settings or ()), subscribers=subscribers)
    if as_json:
        show_json(result)
        return _exit_code(result.outcome)
    for sample in result.samples:
        say(f"\n{textwrap.indent(sample.shown.rstrip(), '  | ', lambda _: True)}")
    say(f"\n{_describe(result.outcome)}")
    if result.unigram_loss:
        run = shlex.quote(f"{folder.rstrip('/')}/run")
        config = shlex.quote(result.config)
        say(f"Guessing by token frequency alone gives {result.unigram_loss:.4f}.\n\nTry next:")
        say(f'  milepost sample {run} --prompt "def main("')
        say(f"  milepost status {run}")
        say(f"  milepost train {config} --set train.steps=2000 --amend")
        say("    (kill it whenever you like, and run it again)")
    return _exit_code(result.outcome)


def _exit_code(outcome: api.Outcome) -> int:
    return EXIT_RUN_AGAIN if outcome.should_run_again else 0


def _describe(outcome: api.Outcome) -> str:
    status = outcome.status
    if not status:
        return f"{_WHY[outcome.reason]}, before anything was changed."
    loss = "" if status.validation_loss is None else f", with validation loss {status.validation_loss:.4f}"
    if outcome.reason == "complete" and status.stages:
        stages = counted(len(status.stages), "stage")
        return f"Complete: {stages}, {status.step:,} steps and {format_count(status.tokens)} tokens{loss} at the end."
    if outcome.reason == "complete":
        return f"Complete: {status.step:,} steps and {format_count(status.tokens)} tokens{loss}."
    return (
        f"{_WHY[outcome.reason]} at {describe_position(status)}{loss}.\n"
        f"Continue with: milepost train {shlex.quote(status.run)}"
    )
