"""A job: one process's hold on a run, from its claim to its release. Every stage works through it."""

import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

from ...core.errors import BusyError, FencedError, MilepostError, StoreError
from ...core.records import Machine, StepRow
from ...storage.run import layout
from ...storage.run.state import Checkpoint, Phase, Plan, RunState
from ...storage.run.status import released_status
from ...storage.run.writer import Writer
from ..setup.checks import Setup, check
from ..setup.request import Outcome, Reason, Request
from ..setup.target import open_target
from ..tracking.events import Event, Started, Stepped, Subscriber
from ..tracking.progress import ProgressLines
from ..trainer.client import TrainerClient
from .claim import Heartbeat, claim, clean_up, require_free
from .stop import Stop, StoppedError

log = logging.getLogger(__name__)

_open_job: ContextVar["Job | None"] = ContextVar("open_job", default=None)


class NotResumableError(BusyError):
    """A scheduled start found the run paused, or failed for a reason that a retry will not cure."""


class Job:
    def __init__(self, request: Request, stop: Stop, setup: Setup, writer: Writer) -> None:
        self.request, self.stop, self.setup, self.writer = request, stop, setup, writer
        self.store = writer.store
        self.store.patience = setup.config.chunk.outage_minutes * 60
        self.data = layout.data_store(self.store, setup.config)
        self.subscribers: list[Subscriber] = [ProgressLines(setup.config.log.every_seconds)]
        self.trainer = TrainerClient(self._should_halt, self._on_row, setup.config)
        self.rows: list[StepRow] = []
        """Of the steps since the latest commit."""
        self.machine: Machine | None = None
        self.loading: Checkpoint | None = None
        """The checkpoint that the trainer was last asked to hold."""
        self.on_tokenized: Callable[[int], None] = lambda _: None
        self.chunks_committed = 0
        self.follows_a_kill = self.state.unclean_stops > 0
        self.evaluations_put_off = False
        self.outcome: Outcome | None = None
        self._unbooked_since = request.asked_at
        self._heartbeat = Heartbeat(writer, self._progress)
        self._warning_announced = False

    @property
    def state(self) -> RunState:
        return self.writer.state

    @property
    def plan(self) -> Plan:
        assert self.state.plan
        return self.state.plan

    def publish(self, event: Event) -> None:
        for subscriber in self.subscribers:
            subscriber(event)

    def raise_if_stopped(self) -> None:
        """Raises if this job should stop. For work that has nothing to commit first."""
        self.require_claim()
        self.stop.raise_if_stopped()

    def require_claim(self) -> None:
        if self._heartbeat.fenced:
            raise self.writer.fenced()

    def booked(self, **seconds: float) -> RunState:
        """The state with this time added, and with whatever else has passed counted as start-up."""
        now = time.time()
        rest = max(0.0, now - self._unbooked_since - sum(seconds.values()))
        self._unbooked_since = now
        return self.state.replace(time=self.state.time.plus(start_up=rest, **seconds))

    def uncommitted_seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def release(self, error: BaseException | None) -> None:
        """Ends the job with an entry, unless it was fenced or the fate of its last entry is unknown."""
        if self.outcome:
            return
        self.trainer.close()  # first, so that no upload is under way when the entry takes its slot
        self._heartbeat.end()
        reason = self._reason(error)
        failure = error if isinstance(error, Exception) and not isinstance(error, StoppedError) else None
        try:
            if self.writer.can_write and not isinstance(error, FencedError):
                if error and not isinstance(error, StoppedError):
                    self.store.patience = 0  # the store may be what failed, and has been waited for already
                state = self.booked(redone=self.uncommitted_seconds()).replace(claim=None)
                self.writer.append("release", self._ended(state, reason, failure), reason if not failure else "failed")
                self.writer.sweep()
        except MilepostError:
            if not error:
                raise
        finally:
            self.outcome = Outcome(reason=reason, status=released_status(self.store.url, self.state))

    def _reason(self, error: BaseException | None) -> Reason:
        if isinstance(error, KeyboardInterrupt):
            return "paused"
        if self.request.purpose == "prepare":
            return (error and self.stop.reason) or "prepared"
        if self.state.finished and not error:
            return "complete"
        return "bound" if self.stop.bound_reached and not self.stop.signal else self.stop.reason or "time_limit"

    def _ended(self, state: RunState, reason: Reason, failure: Exception | None) -> RunState:
        if failure:
            text = str(failure) if isinstance(failure, MilepostError) else f"{type(failure).__name__}: {failure}"
            may_pass = not isinstance(failure, MilepostError) or isinstance(failure, StoreError)
            return state.replace(phase="failed", error=text, error_may_pass=may_pass)
        phase: Phase = "complete" if state.finished else "paused" if reason == "paused" else "stopped"
        if reason == "prepared" and state.phase == "paused":
            phase = "paused"
        return state.replace(phase=phase, error=None)

    def _should_halt(self) -> bool:
        if self.stop.signal and not self._warning_announced:
            self._warning_announced = True
            again = " Press Ctrl-C again to leave at once." if self.stop.signal == signal.SIGINT else ""
            log.warning("%s: finishing the step and saving it.%s", self.stop.signal.name, again)
        return bool(self.stop.signal) or self._heartbeat.fenced

    def _on_row(self, row: StepRow) -> None:
        self.rows.append(row)
        self.publish(Stepped(row, self.plan.total_steps))

    def _progress(self) -> tuple[int, float]:
        rows = self.rows[:]
        return rows[-1].step if rows else self.state.step, sum(row.seconds for row in rows)


def open_job() -> Job | None:
    return _open_job.get()


def _start(request: Request, stop: Stop, subscribers: Sequence[Subscriber]) -> Job:
    """Checks the request, and claims the run. A lost claim is decided again from the new head."""
    while True:
        target = open_target(request.target, request.overrides, request.defaults)
        for subscriber in subscribers:
            subscriber(Started(target.config))
        subscribers = ()
        state = target.head.state or RunState(config=target.config)
        if request.purpose == "continue":
            _require_resumable(target.store.url, state)
        setup = check(target, request, stop.raise_if_stopped)
        if request.amend and state.checkpoints and not setup.changes:
            log.info("There is nothing to amend: the run has these settings already.")
        if not request.take_over:
            require_free(target.store, target.head, stop.raise_if_stopped)
        if not state.checkpoints:
            state = state.replace(origins=setup.origins)
        if not state.plan:
            state = state.replace(config=setup.config)  # so that preparation can go on from the run's URL
        if request.purpose != "prepare":
            state = state.replace(phase="stopped", error=None, faults=state.faults if state.claim else 0)
        with suppress(FencedError):
            return Job(request, stop, setup, claim(target.store, target.head, setup.config, state))


def _require_resumable(url: str, state: RunState) -> None:
    if state.phase == "paused" or (state.phase == "failed" and not state.error_may_pass):
        raise NotResumableError(f"{url} is {state.phase}.", f"Only an explicit start resumes it: milepost train {url}")


@contextmanager
def hold(request: Request, subscribers: Sequence[Subscriber] = ()) -> Iterator[Job]:
    """Claims the run and releases it at the end.

    Inside another `hold`, this takes over that job. So a command can refuse bad input, claim the run and
    start the trainer before Prefect is up, and the flow is still the one that a deployment runs.
    """
    job = _open_job.get()
    stop = job.stop if job else Stop(request)
    with stop.listening(), ExitStack() as stack:
        if fresh := job is None:
            job = _start(request, stop, subscribers)
            stack.callback(_open_job.reset, _open_job.set(job))
        assert job
        job.subscribers += subscribers
        try:
            if fresh:
                clean_up(job.writer)
            yield job
        except BaseException as error:
            job.release(error)
            if not isinstance(error, StoppedError):
                raise
        else:
            job.release(None)
