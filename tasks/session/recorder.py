"""Writes what a session has done into the ledger, with the time that it took."""

import time
from typing import NamedTuple

from ...core.errors import FencedError
from ...core.records import Evaluation, Machine
from ...storage.run.checkpoints import Saved, complete_upload
from ...storage.run.state import Checkpoint, Kind, RunState
from ...storage.run.vitals import Vitals, after_chunk, after_evaluation
from ..tracking.events import Committed
from ..tracking.progress import machine_change
from .claim import Hold
from .timesheet import Timesheet


class Upload(NamedTuple):
    """The trainer has put these files in the store, and no entry names them yet."""

    checkpoint_id: str
    saved: Saved
    started: float
    overlapped: bool


class Recorder:
    """Each entry takes along the seconds that the timesheet has counted since the one before."""

    def __init__(self, hold: Hold, timesheet: Timesheet) -> None:
        self._hold, self._writer, self._timesheet = hold, hold.writer, timesheet
        self.snapshot_seconds = hold.writer.state.snapshot_seconds
        """The latest copy to host memory took this long. It is None if there was no room for one."""

    def append(self, kind: Kind, state: RunState, note: str = "", checkpoint: Checkpoint | None = None) -> None:
        """Appends an entry, and deletes the checkpoints that it lets go."""
        self._writer.append(kind, self._timesheet.added_to(state), note, checkpoint)
        self._writer.sweep()

    def commit(self, upload: Upload, step: int, machine: Machine, parameters: int | None) -> Committed:
        """Commits the trainer's files, with the metrics of the steps up to `step`."""
        writer, rows = self._writer, tuple(row for row in self._hold.rows[:] if row.step <= step)
        state = writer.state
        state = state.replace(vitals=after_chunk(state.vitals or Vitals(), rows, machine, state.scale))
        checkpoint = complete_upload(writer.store, state, upload.checkpoint_id, step, upload.saved, machine, rows)
        seconds = time.monotonic() - upload.started
        if not upload.overlapped:
            self._timesheet.count(saving=seconds)
        state = self._timesheet.added_to(state, steps=sum(row.seconds for row in rows)).replace(
            machine=machine,
            parameters=parameters,
            upload_seconds=seconds,
            snapshot_seconds=self.snapshot_seconds if state.config.chunk.overlap else None,
            step_seconds=rows[-1].seconds if rows else 0.0,
        )
        try:
            writer.commit(checkpoint, state, machine_change(writer.state.machine, machine))
        except FencedError:
            writer.abandon(upload.checkpoint_id)
            raise
        del self._hold.rows[: len(rows)]
        return Committed(checkpoint, rows, sum(file.size for file in upload.saved.files), seconds)

    def add_evaluation(self, checkpoint_id: str, evaluation: Evaluation, seconds: float) -> Checkpoint:
        """Returns the checkpoint with its evaluation."""
        state = self._writer.state
        assert state.plan
        kept = {checkpoint.id: checkpoint for checkpoint in state.checkpoints}
        scored = kept[checkpoint_id].replace(evaluation=evaluation, validation_text=state.plan.validation_text)
        state = state.replace(checkpoints=tuple((kept | {checkpoint_id: scored}).values()), evaluation_seconds=seconds)
        if evaluation.tasks and scored.step >= (state.tasks_step or 0):
            state = state.replace(tasks=evaluation.tasks, tasks_step=scored.step)
        if state.vitals and scored.step == state.step:
            state = state.replace(vitals=after_evaluation(state.vitals, state.step, evaluation, scored.validation_text))
        self.append("evaluation", state, checkpoint=scored)
        return scored
