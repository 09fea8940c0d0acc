"""Trains a sweep's arms, one at a time.

Several machines may drive the same sweep, with no coordinator: each starts the first arm that nobody has claimed. Every
decision is made from the store, so killing a driver loses only the uncommitted steps of the arm that it was training.
"""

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
from .arm_status import ArmStatus, read_arm_statuses
from .definition import Sweep, open_sweep

log = logging.getLogger(__name__)

# How often the arms are read again while other processes hold all that are left.
_POLL_SECONDS = 2.0


class Driver:
    """One process's work on a sweep. `run` prepares or trains a single arm."""

    def __init__(self, sweep: Sweep, run: Callable[[Request], Outcome], stop: Stop, *, trust_code: bool) -> None:
        self.sweep = sweep
        self._run = run
        self._stop = stop
        self._trust_code = trust_code
        self.errors: dict[str, MilepostError] = {}
        """These arms could not be trained here, and this driver does not try them again."""

    def drive(self, *, wait: bool) -> Reason | None:
        """Trains arms until none is left, and returns None. If it stops early, it returns the reason.

        Without `wait`, it stops with the reason `bound` when other processes hold all the remaining arms.
        """
        announced = False
        try:
            while arms := self._startable_arms():
                self._stop.raise_if_stopped()
                # This stops at the first arm that was free, since the list is out of date after training it.
                found_one = any(self._attempt(status) for status in arms)
                if found_one or read_pause(self.sweep.store):
                    continue
                if not wait:
                    return "bound"
                if not announced:
                    log.info("Waiting for the arms that other processes hold.")
                announced = True
                time.sleep(_POLL_SECONDS)
        except StoppedError as stopped:
            return stopped.reason
        for status in read_arm_statuses(self.sweep, decide=False):
            _clean_up(status)
        return None

    def _startable_arms(self) -> list[ArmStatus]:
        # Another machine may have added or removed arms.
        self.sweep = self.sweep._replace(definition=open_sweep(self.sweep.store.url).definition)
        if read_pause(self.sweep.store):
            return []
        open_arms = [status for status in read_arm_statuses(self.sweep, decide=True) if self._is_open(status)]
        # Arms are prepared first and in order. So the corpus is tokenized once, and later machines need only the store.
        for status in open_arms:
            if not _is_prepared(status):
                return [status]
        _require_validation_text(self.sweep, open_arms)
        return [status for status in open_arms if _has_work_left(status)]

    def _is_open(self, status: ArmStatus) -> bool:
        if status.error or status.dropped_at or status.arm.name in self.errors:
            return False
        return not (status.state and status.state.is_left_alone)

    def _attempt(self, status: ArmStatus) -> bool:
        """Prepares or trains an arm. Returns False if another process holds it."""
        try:
            if _is_prepared(status):
                self._train(status)
            else:
                self._start(status, "prepare", written=self._config_file(status))
        except BusyError:
            return False
        except MilepostError as error:
            # An outage would stop every arm alike, but a trainer's crash may come from this arm's settings.
            if error.is_transient and not isinstance(error, TrainerError):
                raise
            log.warning("%s has failed, and the other arms go on. %s", status.arm.name, error)
            self.errors[status.arm.name] = error
        return True

    def _config_file(self, status: ArmStatus) -> Written:
        stored = status.state.config if status.state else None
        return self.sweep.written_for(status.arm.settings, status.store.url, stored)

    def _train(self, status: ArmStatus) -> None:
        """Makes each halving step a milestone, so that a chunk ends there and its checkpoint is kept."""
        assert status.state
        steps = {*status.state.config.keep.milestones, *self.sweep.definition.halve_at}
        overrides = self.sweep.overrides_of(status.arm.settings) | {"keep": {"milestones": sorted(steps)}}
        # Code is trusted as the caller's own only if the config that names it is read from this machine again.
        written = self._config_file(status)
        written_if_own = written if written.is_own else None
        self._start(status, "continue", overrides=overrides, until_step=status.until_step, written=written_if_own)

    def _start(self, status: ArmStatus, purpose: str, **options: object) -> None:
        # Starting the arm would find a holder too, but only after checks that take far longer.
        require_free(status.store, status.head, self._stop.raise_if_stopped)
        deadline = self._stop.deadline
        request = Request.of(
            {"target": status.store.url, "purpose": purpose, **options},
            trust_code=self._trust_code,
            is_arm=True,
            time_limit=None if deadline == float("inf") else f"{max(0, deadline - time.time()):.1f}s",
        )
        log.info("%s %s.", "Preparing" if purpose == "prepare" else "Training", status.arm.name)
        outcome = self._run(request)
        if outcome.should_run_again:
            raise StoppedError(outcome.reason)
        self._stop.raise_if_stopped()


def _is_prepared(status: ArmStatus) -> bool:
    return bool(status.state and status.state.plan)


def _require_validation_text(sweep: Sweep, statuses: Sequence[ArmStatus]) -> None:
    """Refuses arms that have no validation text, for which a halving would wait for ever.

    The config does not show this: only preparing the data reveals that no document was drawn for validation.
    """
    names = []
    for status in statuses:
        plan = status.state.plan if status.state else None
        if status.until_step and plan and not plan.can_evaluate:
            names.append(status.arm.name)
    if not names:
        return
    url = shlex.quote(sweep.store.url)
    if len(names) < len(statuses):
        removals = " ".join(f"--remove {shlex.quote(name)}" for name in names)
        remedy = f"Go on without those arms: milepost sweep {url} {removals}"
    else:
        remedy = f"Give data.validation a file of its own, and start anew after: milepost delete {url}"
    raise BadInputError(
        f"No validation text was held out for {', '.join(names)}, so there is no loss to halve by.", remedy
    )


def _clean_up(status: ArmStatus) -> None:
    """Removes what a kill left in a finished arm: its claim, or a checkpoint that was due to be deleted.

    The next start of a run normally does this, but a finished arm is never started again.
    """
    head = status.head
    state = head.state
    if not state or not status.is_done or head.unreadable:
        return
    if state.claim:
        has_leftovers = not control.is_alive(status.store, head, state.claim)
    else:
        unlisted = unlisted_uploads(status.store, state)
        # An upload whose ledger entry is damaged is kept on purpose.
        has_leftovers = any(read_entry(status.store, layout.slot_of(upload)) for upload in unlisted)
    if has_leftovers:
        # Claiming a run and releasing it cleans it up.
        with suppress(BusyError), holding(open_store(status.store.url), head, state.config, state):
            pass


def _has_work_left(status: ArmStatus) -> bool:
    state = status.state
    assert state
    if status.until_step and state.step >= status.until_step:
        return any(kept.awaits_evaluation for kept in state.checkpoints)
    return not state.finished or state.phase != "complete"
