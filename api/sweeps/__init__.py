"""The `sweep` command: trains many runs that differ in a few settings, and ranks them.

Each such run is an arm. The sweep lives in the store, so the same call on other machines shares the work, and a
repeated call continues it. runtime/sweeps/ has the machinery.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ...core.errors import BadInputError
from ...runtime.setup.request import Outcome, Request
from ...runtime.sweeps.definition import Sweep, define, read_arms
from ...runtime.sweeps.ranking import Arm, SweepResult, rank
from ...runtime.trainer.launchers import has_launcher
from ..training import Path, run_request
from .prediction import Prediction, predict

if TYPE_CHECKING:
    from ...runtime.session.stop import Stop

__all__ = ["Arm", "Prediction", "SweepResult", "predict", "sweep"]


def sweep(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    arms: Path | Mapping[str, Mapping[str, Any]] | None = None,
    halve_at: Sequence[int] = (),
    remove: Sequence[str] = (),
    time_limit: str | None = None,
    train: bool = True,
    wait: bool = True,
    trust_code: bool = False,
) -> SweepResult:
    """Starts a sweep at the `run` of a config file, or goes on with the sweep at `target`, and ranks its arms.

    `vary` gives dotted keys their values, for a grid. `arms` gives names their settings, or is a file that does.
    Without `train` it only defines and ranks. Without `wait` it leaves when others hold all the remaining arms.
    Training lifts the pause of the whole sweep, and tries again each arm that has failed without diverging.
    """
    from ...runtime.session.stop import Stop

    if has_launcher():
        raise BadInputError("A sweep trains each arm on one machine.", "Start it on each machine, without a launcher.")
    stop = Stop(Request(target=os.fspath(target), time_limit=time_limit))
    if isinstance(arms, str | os.PathLike):
        named = read_arms(os.fspath(arms))
    else:
        named = {name: dict(settings) for name, settings in (arms or {}).items()}
    opened = define(os.fspath(target), overrides or {}, vary or {}, named, halve_at, remove)
    if not train:
        return rank(opened)
    return _train_and_rank(opened, stop, wait=wait, trust_code=trust_code)


def _train_and_rank(opened: Sweep, stop: "Stop", *, wait: bool, trust_code: bool) -> SweepResult:
    """Runs each arm as a flow. All share one Prefect server, which starts only once an arm needs it."""
    from ...runtime.session.stop import StoppedError
    from ...runtime.sweeps.driver import Driver
    from ...runtime.sweeps.pausing import resume

    with ExitStack() as stack:
        has_server = False

        def run_arm(request: Request) -> Outcome:
            from ...flows import launch

            nonlocal has_server
            if not has_server:
                has_server = True
                stack.enter_context(launch.shared_prefect_server(stop.raise_if_stopped))
            return run_request(request, ())

        stack.enter_context(stop.listening())
        driver = Driver(opened, run_arm, stop, trust_code=trust_code)
        try:
            resume(opened, stop.raise_if_stopped)
        except StoppedError as error:
            return rank(opened).replace(stopped=error.reason)
        stopped = driver.drive(wait=wait)
    return rank(driver.sweep, driver.errors).replace(stopped=stopped)
