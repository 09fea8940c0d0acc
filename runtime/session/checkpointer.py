"""Takes each checkpoint from the trainer's memory to the store. `Recorder.commit` then commits it.

A snapshot fixes what is to be saved. By default it is the trainer's own tensors. That needs no extra memory, but the
trainer must not change them, so the loop waits for the commit at once. With `chunk.overlap` the snapshot is a copy in
host memory. Its upload and commit then run in the background, and the loop waits for them after the next chunk.

At most one snapshot is pending. Its id is tied to the ledger's next slot, so no other entry may be appended before
its commit. Work that appends an entry meanwhile goes through `submit`, which keeps the order.
"""

import contextvars
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from ...core.errors import DivergedError, MilepostError, TrainerError
from ...storage.run.checkpoints import SavedState
from ...storage.run.ledger import Writer
from ...storage.run.state import Checkpoint
from .loop import Progress, Snapshot
from .recorder import Recorder, Upload
from .trainer_proxy import TrainerProxy

Result = TypeVar("Result")


class Checkpointer:
    """Loads and saves the trainer's checkpoints. Only `upload` may be called from submitted work."""

    def __init__(self, trainer: TrainerProxy, writer: Writer, recorder: Recorder) -> None:
        self._trainer = trainer
        self._writer = writer
        self._recorder = recorder
        self._background: _BackgroundUpload | None = None
        self.pending: Snapshot | None = None
        """The snapshot whose commit the loop has not waited for yet."""
        self.committed = Progress(kills_before=writer.state.unclean_stops)
        """The steps and chunks of this session whose commit the loop has waited for."""

    @property
    def has_failed(self) -> bool:
        """Whether work in the background has failed. `wait` raises the error."""
        background = self._background
        return background is not None and background.failure is not None

    def load(self, checkpoint: Checkpoint | Snapshot | None) -> None:
        """Makes sure that the trainer has `checkpoint` in memory. None stands for the initial weights."""
        if self._writer.is_fenced(self._writer.store):
            raise self._writer.fenced()
        if self.pending:
            return  # The trainer is ahead of the ledger, and goes on from the snapshot.
        assert not isinstance(checkpoint, Snapshot)
        self._trainer.load(checkpoint)

    def snapshot(self, steps: int, *, copy: bool) -> Snapshot:
        """Fixes the state that the trainer has reached, `steps` after the latest commit.

        With `copy`, and if the host has room, the trainer copies its state and starts to upload that. Training can then
        go on as soon as this returns.
        """
        state = self._writer.state
        step = state.step + steps
        self.pending = Snapshot(self._writer.new_checkpoint_id(), step, steps, state.evaluates_at(step))
        if copy:
            self._copy_to_host(self.pending)
        return self.pending

    def upload(self, snapshot: Snapshot) -> Upload:
        """Uploads the snapshot's files, or waits for the upload that `snapshot` has started."""
        if self._background:
            saved = self._background.saved.result()
            return Upload(snapshot, saved, self._background.started, in_background=True)
        started = time.monotonic()
        saved = self._trainer.save(snapshot.id)
        return Upload(snapshot, saved, started, in_background=False)

    def submit(self, work: Callable[[], Result]) -> Result | None:
        """Runs `work` after all that was submitted before. Returns its result, or None if it is in the background."""
        if self._background:
            self._background.submit(work)
            return None
        try:
            return work()
        finally:
            self.finish()

    def mark_evaluated(self) -> None:
        """Keeps a pending snapshot from being evaluated again while its evaluation is not in the ledger yet."""
        if self.pending:
            self.pending = self.pending._replace(awaits_evaluation=False)

    def wait(self) -> None:
        """Waits until the pending snapshot is committed, or raises what went wrong with it."""
        if not self.pending:
            return
        started = time.monotonic()
        self._trainer.wait_for_upload()
        self.finish()
        self._recorder.time.count(saving=time.monotonic() - started)

    def finish(self) -> None:
        """Works as `wait` does, but without asking the trainer, which may have died. An unfinished upload is lost."""
        snapshot = self.pending
        if not snapshot:
            return
        failure = self._background.join() if self._background else None
        self._background = None
        self.pending = None
        latest = self._writer.state.latest
        if latest and latest.id == snapshot.id:
            self.committed = self.committed.after_commit(snapshot.steps)
        if not failure:
            return
        # It is ahead of a commit that will not come. After a divergence it is sound, and a recovery loads it anew.
        if not isinstance(failure, DivergedError):
            self._trainer.close()
        raise failure

    def close(self) -> None:
        """Ends the background work, and deletes the pending upload if another process has taken over the run."""
        if self._background:
            self._background.join()
        if self.pending:
            with suppress(MilepostError):
                self._writer.abandon(self.pending.id)

    def _copy_to_host(self, snapshot: Snapshot) -> None:
        self._background = _BackgroundUpload(snapshot.step)
        has_room = self._trainer.save_in_background(snapshot.id, self._background.saved)
        seconds = time.monotonic() - self._background.started
        self._recorder.time.count(saving=seconds)
        if has_room:
            self._recorder.snapshot_seconds = seconds
        else:
            self._recorder.snapshot_seconds = None
            self._background = None


class _BackgroundUpload:
    """An upload from host memory, and the one thread that runs the work which follows it."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="milepost-upload")
        self.started = time.monotonic()
        self.saved: Future[SavedState] = Future()
        self.failure: BaseException | None = None

    def submit(self, work: Callable[[], object]) -> None:
        """Queues `work`, which is left out if any before it has failed."""

        def attempt() -> None:
            if self.failure:
                return
            try:
                work()
            except BaseException as error:  # It is raised again on the loop's own thread.
                self.failure = error

        # Prefect's settings and the flow run travel in the context.
        self._thread.submit(contextvars.copy_context().run, attempt)

    def join(self) -> BaseException | None:
        """Waits for the queued work, and returns its failure. The trainer has reported by now, or it never will."""
        if self.saved.done():
            self._thread.shutdown()
            return self.failure
        # Whatever ended the trainer is the error to report, so this one only ends the wait of the queued work.
        self.saved.set_exception(TrainerError(f"The upload of step {self._step} was cut short.", "Run again."))
        self._thread.shutdown()
        return None
