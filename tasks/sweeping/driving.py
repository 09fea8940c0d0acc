"""Trains a sweep's arms, one at a time. Other processes may do the same, and the arms' claims divide the work."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from ...core.errors import BusyError, MilepostError
from ...storage.sweeps import latest_definition
from ..session.claim import require_free
from ..session.stop import Stop, StoppedError
from ..setup.request import Outcome, Reason, Request
from .defining import Sweep
from .sharing import Share, adopt, shares_in
from .standing import Standing, read_standings

log = logging.getLogger(__name__)

_POLL_SECONDS = 2.0


class Driver:
    """Every decision is made from the store, so a kill loses only what an arm's own kill would."""

    def __init__(self, sweep: Sweep, run: Callable[[Request], Outcome], stop: Stop, *, trust_code: bool) -> None:
        self.sweep, self._run, self._stop, self._trust_code = sweep, run, stop, trust_code
        self.errors: dict[str, str] = {}
        """These arms could not be started here, for a reason that their ledgers do not have."""

    def drive(self, *, wait: bool) -> Reason | None:
        """Returns why it stopped early, with `bound` for work that others hold, or None when it has no work left."""
        announced = False
        try:
            while work := list(self._work()):
                self._stop.raise_if_stopped()
                if any(self._attempt(*item) for item in work):
                    continue
                if not wait:
                    return "bound"
                if not announced:
                    log.info("Waiting for the arms that other processes hold.")
                announced = True
                time.sleep(_POLL_SECONDS)
        except StoppedError as stopped:
            return stopped.reason
        return None

    def _work(self) -> Iterator[tuple[Standing, Callable[[], object]]]:
        """Lists what could be done now, the most urgent first."""
        self.sweep = self.sweep._replace(definition=latest_definition(self.sweep.store) or self.sweep.definition)
        standings = [
            it._replace(error=it.error or self.errors.get(it.arm.name))
            for it in read_standings(self.sweep, decide=True)
        ]
        open_arms = [it for it in standings if not (it.error or it.dropped_at or (it.state and it.state.is_left_alone))]
        # Arms are prepared first and in order. So the corpus is tokenized once, and later machines need only the store.
        if unprepared := next((it for it in open_arms if not (it.state and it.state.plan)), None):
            yield unprepared, partial(self._prepare, unprepared)
            return
        shares = shares_in(standings, self.sweep.definition.halve_at)
        for standing in filter(_has_steps_to_do, open_arms):
            share = shares.get(standing.arm.name)
            if share and (checkpoint := share.checkpoint):
                yield standing, partial(adopt, standing, share, checkpoint)
            elif not (share and share.is_to_come):
                yield standing, partial(self._train, standing, list(shares.values()))

    def _attempt(self, standing: Standing, work: Callable[[], object]) -> bool:
        """Returns False if another process has the arm."""
        try:
            work()
        except BusyError:
            return False
        except MilepostError as error:
            if error.may_pass:
                raise
            log.warning("%s has failed, and the other arms go on. %s", standing.arm.name, error)
            self.errors[standing.arm.name] = str(error)
        return True

    def _prepare(self, standing: Standing) -> None:
        self._start(standing, "prepare", written=self.sweep.written_for(standing.arm.settings, standing.store.url))

    def _train(self, standing: Standing, shares: list[Share]) -> None:
        """A chunk ends at each step that a halving or a shorter arm needs, and its checkpoint is kept."""
        assert standing.state
        steps = {share.step for share in shares if share.source.arm.name == standing.arm.name}
        steps |= {*standing.state.config.keep.milestones, *self.sweep.definition.halve_at}
        overrides = self.sweep.overrides_of(standing.arm.settings) | {"keep": {"milestones": sorted(steps)}}
        # Code is the caller's own only where it is read from this machine again.
        written = self.sweep.written_for(standing.arm.settings, standing.store.url)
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


def _has_steps_to_do(standing: Standing) -> bool:
    state = standing.state
    assert state
    if standing.until_step and state.step >= standing.until_step:
        return any(kept.awaits_evaluation for kept in state.checkpoints)
    return not state.finished or state.phase != "complete"
