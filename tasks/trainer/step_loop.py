"""Trains a chunk's steps, and reports a row for each."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ...core.errors import MilepostError
from ...core.records import StepRow
from ...model.training import hardware, runtime
from ...model.training.distributed import Distributed
from ...model.training.trainer import StepResult
from ...storage.dataset.order import segment_of
from .held import Held
from .protocol import Alive, Train, Trained

log = logging.getLogger(__name__)

_STEP_TIME_MARGIN = 1.5
_LONG_STEP_SECONDS = 1.0


class _Queued(NamedTuple):
    """A step that the device may still be working on."""

    step: int
    tokens: int
    read_result: Callable[[], StepResult]
    stopwatch: runtime.Stopwatch


class StepLoop:
    def __init__(
        self, send: Callable[[Alive | StepRow], None], distributed: Distributed, halted: threading.Event
    ) -> None:
        self._send, self._distributed, self._halted = send, distributed, halted
        self._step_seconds = 0.0
        self.excused_bytes = 0
        """Scoring tasks has raised the peak of memory to this, which is no step's fault."""

    def run(self, held: Held, command: Train) -> Trained:
        """On a GPU, each step is queued before the one ahead of it is read, so the device never waits for the host."""
        started, queued, trained = time.monotonic(), None, Trained(out_of_time=False, halted=False)
        while held.step < command.until_step:
            # Running ahead of a long step gains little, and would put off a stop by that step.
            if queued and not self._step_seconds:
                self._step_seconds = queued.stopwatch.seconds
            if queued and self._step_seconds >= _LONG_STEP_SECONDS:
                queued.read_result()
            elapsed = time.monotonic() - started + min(self._step_seconds, _LONG_STEP_SECONDS) * bool(queued)
            halted, out_of_time, chunk_over = self._distributed.any(
                self._halted.is_set(),
                elapsed + _STEP_TIME_MARGIN * self._step_seconds > command.limit_seconds,
                elapsed >= command.seconds and held.changed,
            )
            if halted or out_of_time or chunk_over:
                trained = Trained(out_of_time, halted)
                break
            finished, queued = queued, self._queue_step(held)
            if not runtime.runs_ahead(held.trainer.machine):
                finished, queued = queued, None
            if finished:
                self._report(held, finished)
        if queued:
            self._report(held, queued)
        return trained

    def _queue_step(self, held: Held) -> _Queued:
        stopwatch, plan, step = runtime.Stopwatch(held.trainer.machine), held.source.plan, held.step + 1
        batch = held.batches.at(step)
        held.changed = True
        read_result = held.trainer.step(step, plan.total_steps, *batch, lambda: self._send(Alive()), plan.timeline)
        held.step = step
        if not runtime.runs_ahead(held.trainer.machine):
            read_result()
        stopwatch.stop()
        return _Queued(step, batch.targets.size, read_result, stopwatch)

    def _report(self, held: Held, queued: _Queued) -> None:
        self._send(row := self._row(held, queued))
        if row.peak_memory_bytes > self.excused_bytes:
            _require_within_ceiling(held, row)
        skipped = held.trainer.step_state.skipped_in_a_row
        if row.skipped and skipped >= held.source.config.train.max_skipped_steps:
            raise held.diverged(row.step, f"{skipped} steps in a row were skipped ({row.skipped}).")

    def _row(self, held: Held, queued: _Queued) -> StepRow:
        plan, step, measured = held.source.plan, queued.step, queued.read_result()
        self._step_seconds = queued.stopwatch.seconds
        if measured.skipped:
            log.warning("Step %d was skipped: %s.", step, measured.skipped)
        segment, machine = segment_of(plan.segments, step), held.trainer.machine
        tokens, speed = segment.tokens_after(step), queued.tokens / max(self._step_seconds, 1e-9)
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
            mfu=hardware.model_flops_utilisation(held.trainer.model.network, machine, segment.seq_len, speed),
            peak_memory_bytes=runtime.peak_memory_bytes(machine.device),
        )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _require_within_ceiling(held: Held, row: StepRow) -> None:
    if (ceiling := held.source.config.hardware.max_memory_gb) and row.peak_memory_bytes > ceiling * 1e9:
        raise MilepostError(
            f"Step {row.step} took {row.peak_memory_bytes / 1e9:.2f} GB, and hardware.max_memory_gb is {ceiling:g}.",
            "Lower hardware.micro_batch_rows, set hardware.activation_checkpointing, or raise the ceiling.",
        )
