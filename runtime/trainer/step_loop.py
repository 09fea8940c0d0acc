"""Trains a chunk's steps, and reports a row for each.

Reading a step's loss makes the host wait for the device. So on a GPU the next step is queued first, and each step is
reported one step late. Before every step the ranks agree on whether to go on, so that all stop at the same one.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.errors import MilepostError
from ...core.order.mixture import shifts
from ...core.order.segments import segment_of
from ...core.records import StepRow
from ...model.training import devices, hardware
from ...model.training.distributed import Distributed
from ...model.training.trainer import StepResult
from .checkpointing import LoadedRun
from .protocol import Alive, Train, Trained

log = logging.getLogger(__name__)

# The next step may be slower than the last, so this many times its duration must be left before a time limit.
_STEP_TIME_MARGIN = 1.5
# Running ahead of a step this long gains little, and would put off a stop by that step.
_LONG_STEP_SECONDS = 1.0


class _QueuedStep(NamedTuple):
    """A step that the device may still be working on."""

    step: int
    tokens: int
    read_result: Callable[[], StepResult]
    stopwatch: devices.Stopwatch


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """A full garbage collection searches all that the compiler keeps, while the GPU and every other rank wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StepLoop:
    def __init__(
        self, send: Callable[[Alive | StepRow], None], distributed: Distributed, halted: threading.Event
    ) -> None:
        self._send = send
        self._distributed = distributed
        self._halted = halted
        self._step_seconds = 0.0
        self.excused_bytes = 0
        """Scoring tasks has raised the peak of memory to this, which is no step's fault."""

    @_without_automatic_collection()
    def run(self, run: LoadedRun, command: Train) -> Trained:
        started = time.monotonic()
        queued: _QueuedStep | None = None
        trained = Trained(out_of_time=False, halted=False)
        while run.step < command.until_step:
            queued_seconds = self._seconds_still_queued(queued) if queued else 0.0
            elapsed = time.monotonic() - started + queued_seconds
            halted, out_of_time, chunk_over = self._distributed.any(
                self._halted.is_set(),
                elapsed + _STEP_TIME_MARGIN * self._step_seconds > command.limit_seconds,
                elapsed >= command.seconds and run.changed,
            )
            if halted or out_of_time or chunk_over:
                trained = Trained(out_of_time, halted)
                break
            next_step = self._queue_step(run)
            if devices.runs_ahead(run.trainer.machine):
                if queued:
                    self._report(run, queued)
                queued = next_step
            else:
                self._report(run, next_step)
        if queued:
            self._report(run, queued)
        return trained

    def _seconds_still_queued(self, queued: _QueuedStep) -> float:
        """Waits for a long step, and returns how much time to allow for the device to finish."""
        if not self._step_seconds:
            self._step_seconds = queued.stopwatch.seconds
        if self._step_seconds >= _LONG_STEP_SECONDS:
            queued.read_result()
        return min(self._step_seconds, _LONG_STEP_SECONDS)

    def _queue_step(self, run: LoadedRun) -> _QueuedStep:
        stopwatch = devices.Stopwatch(run.trainer.machine)
        plan = run.plan
        step = run.step + 1
        batch = run.batches.at(step)
        run.changed = True
        if run.step in shifts(plan.segments):
            run.trainer.expect_new_level()
        read_result = run.trainer.step(step, plan.total_steps, *batch, self._after_micro_batch, plan.timeline)
        run.step = step
        if not devices.runs_ahead(run.trainer.machine):
            read_result()
        stopwatch.stop()
        return _QueuedStep(step, batch.targets.size, read_result, stopwatch)

    def _after_micro_batch(self) -> None:
        self._send(Alive())
        # A user's network may leave activations in reference cycles. This searches only the objects made since.
        gc.collect(generation=1)

    def _report(self, run: LoadedRun, queued: _QueuedStep) -> None:
        row = self._row(run, queued)
        self._send(row)
        if row.peak_memory_bytes > self.excused_bytes:
            _require_within_ceiling(run, row)
        skipped = run.trainer.step_state.skipped_in_a_row
        if row.skipped and skipped >= run.config.train.max_skipped_steps:
            raise run.diverged(row.step, f"{skipped} steps in a row were skipped ({row.skipped}).")

    def _row(self, run: LoadedRun, queued: _QueuedStep) -> StepRow:
        plan, step, machine = run.plan, queued.step, run.trainer.machine
        measured = queued.read_result()
        self._step_seconds = queued.stopwatch.seconds
        if measured.skipped:
            log.warning("Step %d was skipped: %s.", step, measured.skipped)
        segment = segment_of(plan.segments, step)
        tokens = segment.tokens_after(step)
        speed = queued.tokens / max(self._step_seconds, 1e-9)
        return StepRow(
            step=step,
            loss=_finite(measured.loss) if measured.targets else None,
            lr=measured.lr,
            grad_norm=_finite(measured.grad_norm),
            tokens=tokens,
            seq_len=segment.seq_len,
            targets=measured.targets,
            epochs=round(float(segment.epochs_after(step)), 6),
            words=None if plan.words_per_token is None else round(tokens * plan.words_per_token),
            dropout=measured.dropout,
            auxiliary_loss=_finite(measured.auxiliary_loss) or None,
            skipped=measured.skipped,
            seconds=round(self._step_seconds, 6),
            tokens_per_second=round(speed, 1),
            mfu=hardware.model_flops_utilisation(run.trainer.model.network, machine, segment.seq_len, speed),
            peak_memory_bytes=devices.peak_memory_bytes(machine.device),
            layers=measured.layers,
        )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _require_within_ceiling(run: LoadedRun, row: StepRow) -> None:
    ceiling = run.config.hardware.max_memory_gb
    if ceiling and row.peak_memory_bytes > ceiling * 1e9:
        raise MilepostError(
            f"Step {row.step} took {row.peak_memory_bytes / 1e9:.2f} GB, and hardware.max_memory_gb is {ceiling:g}.",
            "Lower hardware.micro_batch_rows, set hardware.activation_checkpointing, or raise the ceiling.",
        )
