"""Records what a session does: as entries in the ledger, and as events for subscribers.

Every second of a session ends up in the run's state under some heading, such as steps, saving or start-up. The seconds
are counted as they pass, and each entry takes along those since the entry before.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ...core.errors import FencedError
from ...core.records import Evaluation, Machine
from ...monitoring.cost import spent
from ...monitoring.events import Advanced, Committed, Evaluated, Event, Subscriber
from ...monitoring.progress import machine_change
from ...storage.run.accounts import TimeSpent
from ...storage.run.checkpoints import SavedState, complete_upload
from ...storage.run.health_summary import HealthSummary, after_chunk, after_evaluation
from ...storage.run.rollups import RollupWriter
from ...storage.run.state import Kind, RunState
from .claim import HeldClaim
from .loop import Snapshot


class Upload(NamedTuple):
    """A snapshot whose files are in the store. No entry names them yet."""

    snapshot: Snapshot
    saved: SavedState
    started: float
    """When the upload began, by `time.monotonic`."""
    in_background: bool


class TimeAccounting:
    """The loop's thread says what it has waited for. Any thread may move those seconds into an entry."""

    def __init__(self) -> None:
        self._counted_until = time.monotonic()
        self._unrecorded = TimeSpent()
        self._lock = threading.Lock()

    def count(self, training: float = 0.0, **seconds: float) -> None:
        """Counts `seconds` under their headings, and whatever else has passed since the last call as start-up.

        `training` is only left out here. It is counted later: as steps if they are committed, or else as redone.
        """
        now = time.monotonic()
        rest = max(0.0, now - self._counted_until - training - sum(seconds.values()))
        self._counted_until = now
        with self._lock:
            self._unrecorded = self._unrecorded.plus(start_up=rest, **seconds)

    def added_to(self, state: RunState, **seconds: float) -> RunState:
        """Returns what `move_into` would, and leaves the seconds for the next entry."""
        return spent(state, **dict(self._unrecorded.plus(**seconds)))

    def move_into(self, state: RunState, **seconds: float) -> RunState:
        """Returns `state` with `seconds` added, and all that was counted since the last call."""
        with self._lock:
            unrecorded = self._unrecorded
            self._unrecorded = TimeSpent()
        return spent(state, **dict(unrecorded.plus(**seconds)))


class ProgressMeter:
    """Shows how far preparation has come. Each report is also a place at which the work can be stopped."""

    def __init__(self, publish: Subscriber, raise_if_stopped: Callable[[], None]) -> None:
        self._publish = publish
        self.raise_if_stopped = raise_if_stopped

    def report(self, stage: str, done: int, total: int) -> None:
        self._publish(Advanced(stage, done, total))
        self.raise_if_stopped()

    def counter(self, stage: str, total: int) -> Callable[[int], None]:
        """Returns a function to call with each further amount of work."""
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            self.report(stage, done, total)

        return advance


class Recorder:
    def __init__(self, claim: HeldClaim) -> None:
        self._claim = claim
        self._writer = claim.writer
        self._rollups = RollupWriter(claim.writer.store)
        self._subscribers: list[Subscriber] = []
        self._publishing = threading.RLock()  # A commit in the background publishes too.
        self.time = TimeAccounting()
        self.snapshot_seconds = claim.writer.state.snapshot_seconds
        """How long the latest copy to host memory took. It is None if there was no room for one."""

    @property
    def state(self) -> RunState:
        """The run's state in the newest entry."""
        return self._writer.state

    def subscribe(self, *subscribers: Subscriber) -> None:
        self._subscribers += subscribers

    def publish(self, event: Event) -> None:
        with self._publishing:
            for subscriber in self._subscribers:
                subscriber(event)

    def record(self, kind: Kind, state: RunState, note: str = "", **seconds: float) -> None:
        """Appends an entry from the loop's thread, with `seconds` added to the time spent."""
        self.time.count(**seconds)
        self._writer.append(kind, self.time.move_into(state), note)
        self.delete_dropped_checkpoints()

    def commit(self, upload: Upload, machine: Machine, parameters: int | None) -> Committed:
        """Makes the upload the latest checkpoint. One entry commits it together with the metrics of its steps."""
        snapshot = upload.snapshot
        # The next chunk may be adding rows already.
        rows = tuple(row for row in self._claim.uncommitted_rows.copy() if row.step <= snapshot.step)
        state = self.state
        state = state.replace(vitals=after_chunk(state.vitals or HealthSummary(), rows, machine, state.scale))
        checkpoint = complete_upload(self._writer.store, state, snapshot.id, snapshot.step, upload.saved, machine, rows)

        seconds = time.monotonic() - upload.started
        if not upload.in_background:
            self.time.count(saving=seconds)  # Only time for which the loop has waited counts as saving.
        is_first = not state.time.steps
        state = self.time.move_into(state, steps=sum(row.seconds for row in rows))
        if is_first:
            state = state.replace(first_start_seconds=state.time.start_up)
        state = state.replace(
            machine=machine,
            parameters=parameters,
            upload_seconds=seconds,
            snapshot_seconds=self.snapshot_seconds if state.config.chunk.overlap else None,
            step_seconds=rows[-1].seconds if rows else 0.0,
        )
        try:
            self._writer.commit(checkpoint, state, machine_change(self.state.machine, machine))
        except FencedError:
            self._writer.abandon(snapshot.id)
            raise
        del self._claim.uncommitted_rows[: len(rows)]
        size = sum(file.size for file in upload.saved.files)
        return Committed(checkpoint, rows, size, seconds)

    def add_evaluation(self, checkpoint_id: str, evaluation: Evaluation, seconds: float) -> None:
        """Appends an entry that gives a committed checkpoint its evaluation, which took `seconds`."""
        state = self.state
        assert state.plan
        checkpoints = {checkpoint.id: checkpoint for checkpoint in state.checkpoints}
        scored = checkpoints[checkpoint_id].replace(evaluation=evaluation, validation_text=state.plan.validation_text)
        checkpoints[checkpoint_id] = scored
        state = state.replace(checkpoints=tuple(checkpoints.values()), evaluation_seconds=seconds)
        # An evaluation that is made up later must not replace the run's newer figures.
        if evaluation.tasks and scored.step >= (state.tasks_step or 0):
            state = state.replace(tasks=evaluation.tasks, tasks_step=scored.step)
        if state.vitals and scored.step == state.step:
            state = state.replace(vitals=after_evaluation(state.vitals, state.step, evaluation, scored.validation_text))
        self._writer.append("evaluation", self.time.move_into(state), checkpoint=scored)
        self.delete_dropped_checkpoints()
        self.publish(Evaluated(scored))

    def delete_dropped_checkpoints(self) -> None:
        """Deletes the files of checkpoints that the ledger no longer lists."""
        self._writer.delete_unlisted_uploads()

    def roll_up(self, upload: Upload) -> None:
        """Writes a rollup after the commit of `upload`, if one is due."""
        started = time.monotonic()
        self._rollups.write_one(self._writer.next_slot)
        if not upload.in_background:
            self.time.count(saving=time.monotonic() - started)
