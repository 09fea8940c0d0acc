"""Commands that choose settings."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from .. import api
from ..core.config.loading import parse_overrides, parse_yaml
from ..core.errors import EXIT_RUN_AGAIN, BadInputError, MilepostError
from ..core.text import format_count, parse_count
from ..runtime.sweeps.ranking import ranking_table
from .options import Json, Repeated, Set, Switch, TrustCode
from .output import say, show_fields, show_json, show_table

# As in 1,000, which would otherwise be read as the two values 1 and 0.
_THOUSANDS_SEPARATOR = re.compile(r"\d,0\d\d(?!\d)")


def sweep(
    target: str,
    /,
    *,
    vary: Repeated = None,
    arms: str | None = None,
    halve_at: str | None = None,
    remove: Repeated = None,
    settings: Set = None,
    time_limit: str | None = None,
    no_train: Switch = False,
    no_wait: Switch = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> int:
    """Train a run for each combination of some settings, and rank them. Any number of machines may share the work.

    Args:
        target: A config file, whose `run` becomes the sweep. Or a sweep, to go on with it or add values.
        vary: A key and its values, as in train.batch_tokens=8192,16384. Repeat it for a grid.
        arms: A YAML file that gives each arm's name its settings.
        halve_at: At each of these steps the worse half stops, as in 200,400.
        remove: Take the arm of this name out of the sweep. Its run stays.
        time_limit: Commit and stop before this much time has passed, as in 11h30m.
        no_train: Only define the sweep, and show how it stands.
        no_wait: Leave when other processes hold all the remaining arms.
    """
    result = api.sweep(
        target,
        parse_overrides(settings or ()),
        vary=_parse_vary(vary or ()),
        arms=arms,
        halve_at=_parse_steps(halve_at) if halve_at else (),
        remove=remove or (),
        time_limit=time_limit,
        train=not no_train,
        wait=not no_wait,
        trust_code=trust_code,
    )
    if as_json:
        show_json(result.arms)
    else:
        _describe(result)
    if result.stopped:
        return EXIT_RUN_AGAIN
    if result.complete or result.paused or no_train:
        return 0
    return result.error_code or MilepostError.exit_code


def _parse_vary(assignments: Sequence[str]) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text or _THOUSANDS_SEPARATOR.search(text):
            raise BadInputError(
                f"--vary {assignment} gives no clear list of values.",
                "Write it as --vary train.steps=1000,2000, with no commas inside a number.",
            )
        values = parse_yaml(f"[{text}]", f"The values of --vary {key}")
        if len(values) == 1 and isinstance(values[0], list):
            values = values[0]  # One pair of brackets around all the values is how a list is written in a config.
        grid.setdefault(key, []).extend(values)
    return grid


def _parse_steps(text: str) -> list[int]:
    try:
        return [parse_count(step) for step in text.split(",")]
    except ValueError as error:
        raise BadInputError(f"--halve-at {text}: {error}.", "Write it as --halve-at 200,400.") from None


def _describe(result: api.SweepResult) -> None:
    header, *rows = ranking_table(result)
    show_table(header, rows)
    say()
    for note in (*result.notes, *(f"{arm.name}: {arm.error}" for arm in result.arms if arm.error)):
        say(note)
    url = shlex.quote(result.sweep)
    if result.paused:
        say(f"The sweep is paused. Continue with: milepost sweep {url}")
        return
    paused = [arm.run for arm in result.arms if arm.state == "paused"]
    if paused:
        say(f"A sweep leaves a paused arm alone, until: milepost train {shlex.quote(paused[0])} --stop-after-steps 1")
    if not result.complete and (paused or any(arm.error and arm.state != "diverged" for arm in result.arms)):
        say("The sweep, and any halving, waits for such an arm. To do without it, add --remove NAME.")
    say(f"For the plots: milepost report {url}" if result.complete else f"Continue with: milepost sweep {url}")


def predict(
    sweep: str,
    target: str | None = None,
    /,
    *,
    settings: Set = None,
    budget: str | None = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Fit a scaling law to a sweep over sizes and lengths, and predict a larger run.

    Args:
        sweep: The sweep's folder or bucket URL, or its config file.
        target: The config of the run to predict. With only --set, it is the sweep's own.
        budget: Find the best size and length for this many operations, as in 1e18, or this time, as in 10h.
    """
    found = api.predict(sweep, target, parse_overrides(settings or ()), budget=budget, trust_code=trust_code)
    if as_json:
        show_json(found)
        return
    fields = {
        "law": f"loss = {found.law}",
        "fit": f"{found.points} points, typically {found.misfit:.2%} off",
        "check": f"fitted without the largest arm, it misses that one by {found.backtest:+.2%}",
    }
    if found.parameters and found.tokens and found.interval:
        parameters = format_count(found.parameters)
        if found.parameters_interval:
            parameters += f" (range: {' to '.join(map(format_count, found.parameters_interval))})"
        fields |= {
            "parameters": parameters,
            "tokens": f"{format_count(found.tokens)}, {found.tokens / found.parameters:.3g} for each parameter",
            "operations": f"{found.operations:.2g}",
            "loss": f"{found.loss:.3f} (range: {found.interval[0]:.3f} to {found.interval[1]:.3f})",
        }
    if found.drift:
        fields["range"] = f"noise, and {found.drift:.1%} more on each side for the errors on held-out arms"
    show_fields(fields)
    for note in found.notes:
        say(note)
