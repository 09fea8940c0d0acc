"""Trains a sweep's arms, one at a time. Other processes may do the same, and the arms' claims divide the work."""

import logging
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...core.errors import BadInputError, BusyError, MilepostError, TrainerError
from ...storage.run import control, layout
from ...storage.run.ledger import read_entry, unlisted_uploads
from ...storage.store import open_store
from ...storage.sweeps import read_pause
from ..session.claim import holding, require_free
from ..session.stop import Stop, StoppedError
from ..setup.request import Outcome, Reason, Request, Written
from .arm_status import Standing, read_standings
from .definition import Sweep, open_sweep

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0


class Driver:
    """Every decision is made from the store, so a kill loses only what an arm's own kill would."""

    def __init__(self, sweep: Sweep, run: Callable[[Request], Outcome], stop: Stop, *, trust_code: bool) -> None:
        self.sweep, self._run, self._stop, self._trust_code = sweep, run, stop, trust_code
        self.errors: dict[str, MilepostError] = {}
        """These arms could not be trained here, and this driver does not try them again."""

    def drive(self, *, wait: bool) -> Reason | None:
        """Returns why it stopped early, with `bound` for work that others hold, or None when it has no work left."""
        announced = False
        try:
            while work := self._work():
                self._stop.raise_if_stopped()
                if any(map(self._attempt, work)) or read_pause(self.sweep.store):
                    continue
                if not wait:
                    return "bound"
                if not announced:
                    log.info("Waiting for the arms that other processes hold.")
                announced = True
                time.sleep(_POLL_SECONDS)
        except StoppedError as stopped:
            return stopped.reason
        for standing in read_standings(self.sweep, decide=False):
            _tidy(standing)
        return None

    def _work(self) -> list[Standing]:
        """Lists the arms that could be started now."""
        self.sweep = self.sweep._replace(definition=open_sweep(self.sweep.store.url).definition)
        if read_pause(self.sweep.store):
            return []
        open_arms = list(filter(self._is_open, read_standings(self.sweep, decide=True)))
        # Arms are prepared first and in order. So the corpus is tokenized once, and later machines need only the store.
        if unprepared := next((it for it in open_arms if not _is_prepared(it)), None):
            return [unprepared]
        _require_validation_text(self.sweep, open_arms)
        return list(filter(_has_steps_to_do, open_arms))

    def _is_open(self, standing: Standing) -> bool:
        if standing.error or standing.dropped_at or standing.arm.name in self.errors:
            return False
        return not (standing.state and standing.state.is_left_alone)

    def _attempt(self, standing: Standing) -> bool:
        """Returns False if another process has the arm."""
        try:
            if _is_prepared(standing):
                self._train(standing)
            else:
                self._start(standing, "prepare", written=self._written(standing))
        except BusyError:
            return False
        except MilepostError as error:
            # An outage would stop every arm alike, but a trainer's crash may come from this arm's settings.
            if error.is_transient and not isinstance(error, TrainerError):
                raise
            log.warning("%s has failed, and the other arms go on. %s", standing.arm.name, error)
            self.errors[standing.arm.name] = error
        return True

    def _written(self, standing: Standing) -> Written:
        stored = standing.state.config if standing.state else None
        return self.sweep.written_for(standing.arm.settings, standing.store.url, stored)

    def _train(self, standing: Standing) -> None:
        """A chunk ends at each step of the halving, and its checkpoint is kept."""
        assert standing.state
        steps = {*standing.state.config.keep.milestones, *self.sweep.definition.halve_at}
        overrides = self.sweep.overrides_of(standing.arm.settings) | {"keep": {"milestones": sorted(steps)}}
        # Code is the caller's own only where it is read from this machine again.
        written = self._written(standing)
        written_if_own = written if written.is_own else None
        self._start(standing, "continue", overrides=overrides, until_step=standing.until_step, written=written_if_own)

    def _start(self, standing: Standing, purpose: str, **options: object) -> None:
        require_free(standing.store, standing.head, self._stop.raise_if_stopped)  # Checking the arm takes far longer.
        deadline = self._stop.deadline
        request = Request.of(
            {"target": standing.store.url, "purpose": purpose, **options},
            trust_code=self._trust_code,
            is_arm=True,
            time_limit=None if deadline == float("inf") else f"{max(0, deadline - time.time()):.1f}s",
        )
        log.info("%s %s.", "Preparing" if purpose == "prepare" else "Training", standing.arm.name)
        if (outcome := self._run(request)).should_run_again:
            raise StoppedError(outcome.reason)
        self._stop.raise_if_stopped()


def _is_prepared(standing: Standing) -> bool:
    return bool(standing.state and standing.state.plan)


def _require_validation_text(sweep: Sweep, standings: Sequence[Standing]) -> None:
    """Only preparing the data shows that the held-out draw is empty. A halving would wait for such an arm for ever."""
    plans = {it.arm.name: it.state.plan for it in standings if it.until_step and it.state and it.state.plan}
    if not (names := [name for name, plan in plans.items() if not plan.can_evaluate]):
        return
    url = shlex.quote(sweep.store.url)
    remedy = f"Give data.validation a file of its own, and start anew after: milepost delete {url}"
    if len(names) < len(standings):
        removals = " ".join(f"--remove {shlex.quote(name)}" for name in names)
        remedy = f"Go on without those arms: milepost sweep {url} {removals}"
    raise BadInputError(
        f"No validation text was held out for {', '.join(names)}, so there is no loss to halve by.", remedy
    )


def _tidy(standing: Standing) -> None:
    """A kill as an arm's last turn ended leaves its claim, or a checkpoint that it had let go. No later turn comes."""
    head, state = standing.head, standing.head.state
    if not state or not standing.is_done or head.unreadable:
        return
    if state.claim:
        is_untidy = not control.is_alive(standing.store, head, state.claim)
    else:
        unlisted = unlisted_uploads(standing.store, state)
        # An upload stays on purpose behind a damaged entry.
        is_untidy = any(read_entry(standing.store, layout.slot_of(it)) for it in unlisted)
    if is_untidy:
        with suppress(BusyError), holding(open_store(standing.store.url), head, state.config, state):
            pass


def _has_steps_to_do(standing: Standing) -> bool:
    state = standing.state
    assert state
    if standing.until_step and state.step >= standing.until_step:
        return any(kept.awaits_evaluation for kept in state.checkpoints)
    return not state.finished or state.phase != "complete"
