"""What the trainer does for each command. It keeps its state in memory from one chunk to the next."""

import logging
import math
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...core.config import Config
from ...core.config.contract import differences
from ...core.errors import BadInputError, DivergedError, MilepostError
from ...core.records import Evaluation, StepRow
from ...model.training import hardware, runtime
from ...model.training.distributed import ALONE, Distributed
from ...model.training.schedule import progress_after
from ...model.training.trainer import StepResult, Trainer
from ...storage.dataset.batches import Batches
from ...storage.dataset.blocks import cache_for
from ...storage.dataset.manifest import read_manifest
from ...storage.dataset.order import segment_of
from ...storage.run import layout
from ...storage.run.checkpoints import Saved
from ...storage.store import Store, open_store
from ...storage.tokenizer.tokenizer import Tokenizer
from .checkpointing import load_origin, restore, save
from .evaluators import Subject, run_evaluators, validation_sources
from .fitting import fit
from .probe import take_steps
from .protocol import Alive, Command, Evaluate, Fit, Load, Loaded, Probe, Save, Train, Trained

log = logging.getLogger(__name__)

_STEP_TIME_MARGIN = 1.5
_LONG_STEP_SECONDS = 1.0


@dataclass
class _Held:
    """A run in memory."""

    source: Load
    store: Store
    data: Store
    trainer: Trainer
    batches: Batches
    step: int
    saved_step: int
    checkpoint_id: str | None
    """This names the checkpoint last loaded or saved. It is None for the initial weights."""
    saved_config: Config
    """A rollback to that checkpoint restores this config."""
    changed: bool = False


class _Queued(NamedTuple):
    """A step that the device may still be working on."""

    step: int
    tokens: int
    read_result: Callable[[], StepResult]
    stopwatch: runtime.Stopwatch


class Worker:
    """Every rank handles the same commands. Only the first uploads, and only its replies count."""

    def __init__(
        self,
        send: Callable[[Alive | StepRow], None],
        distributed: Distributed = ALONE,
        halted: threading.Event | None = None,
    ) -> None:
        self.halted = halted or threading.Event()
        self._send, self._distributed = send, distributed
        self._held: _Held | None = None
        self._step_seconds = 0.0

    def handle(self, command: Command) -> object:
        match command:
            case Load():
                return self._load(command)
            case Fit():
                return fit(command, self._distributed, self._alive)
            case Probe():
                return take_steps(command, self._distributed, self._alive)
        assert self._held
        match command:
            case Train():
                return self._train(self._held, command)
            case Save():
                return self._save(self._held, command)
            case Evaluate():
                return self._evaluate(self._held, command)

    def _alive(self) -> None:
        self._send(Alive())

    def _load(self, command: Load) -> Loaded:
        wanted = command.config, command.plan, command.checkpoint.id if command.checkpoint else None
        held = self._held
        if not held or held.changed or (held.source.config, held.source.plan, held.checkpoint_id) != wanted:
            if held:
                held.batches.close()
                machine = held.trainer.machine
                held = self._held = None  # This frees the memory first, and leaves nothing half loaded after an error.
                runtime.free_memory(machine)
            held = self._held = self._read(command)
        return Loaded(held.trainer.machine, held.trainer.model.network.parameter_count)

    def _read(self, command: Load) -> _Held:
        config, checkpoint = command.config, command.checkpoint
        store = open_store(config.run, config.chunk.outage_minutes * 60)
        data = layout.data_store(store, config)
        if self._distributed.rank:
            _require_visible(store, data)
        source = store.fetch(file) if (file := command.plan.network_source) else None
        machine = fit(Fit(config, command.previous, command.plan.total_steps, source), self._distributed, self._alive)
        trainer = Trainer(config, machine, self._distributed, source)
        saved_config = config
        if checkpoint:
            saved_config = restore(trainer, store, checkpoint, self._alive).config
        elif config.init_from:
            load_origin(trainer, command.origins[0], self._alive)
        else:
            trainer.initialise()
        batches = Batches(data, command.plan.segments, cache_for(data, config.hardware.cache_gb))
        step, checkpoint_id = (checkpoint.step, checkpoint.id) if checkpoint else (0, None)
        return _Held(command, store, data, trainer, batches, step, step, checkpoint_id, saved_config)

    def _train(self, held: _Held, command: Train) -> Trained:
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
                self.halted.is_set(),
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

    def _queue_step(self, held: _Held) -> _Queued:
        stopwatch, plan, step = runtime.Stopwatch(held.trainer.machine), held.source.plan, held.step + 1
        batch = held.batches.at(step)
        held.changed = True
        read_result = held.trainer.step(step, plan.total_steps, *batch, self._alive, plan.timeline)
        held.step = step
        if not runtime.runs_ahead(held.trainer.machine):
            read_result()
        stopwatch.stop()
        return _Queued(step, batch.targets.size, read_result, stopwatch)

    def _report(self, held: _Held, queued: _Queued) -> None:
        self._send(row := self._row(held, queued))
        _require_within_ceiling(held, row)
        skipped = held.trainer.step_state.skipped_in_a_row
        if row.skipped and skipped >= held.source.config.train.max_skipped_steps:
            raise _diverged(held, row.step, f"{skipped} steps in a row were skipped ({row.skipped}).")

    def _row(self, held: _Held, queued: _Queued) -> StepRow:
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

    def _save(self, held: _Held, command: Save) -> Saved | None:
        try:
            saved = save(held.trainer, held.store, command.checkpoint_id, self._alive)
        except DivergedError as error:
            raise _diverged(held, held.step, error.cause) from None
        held.checkpoint_id, held.changed, held.saved_step = command.checkpoint_id, False, held.step
        held.saved_config = held.source.config
        return saved

    def _evaluate(self, held: _Held, command: Evaluate) -> Evaluation | None:
        deadline, config = time.monotonic() + command.limit_seconds, held.source.config

        def may_go_on() -> bool:
            self._alive()
            return not any(self._distributed.any(self.halted.is_set(), time.monotonic() >= deadline))

        plan, limit = held.source.plan, None if config.evaluate.tokens == "all" else config.evaluate.tokens
        seq_len = segment_of(plan.segments, held.step).seq_len
        sources = validation_sources(held.data, read_manifest(held.data, plan.manifest), config, seq_len, limit)
        model, tokenizer = held.trainer.model, Tokenizer.fetch(held.data, plan.tokenizer)
        model.network.set_progress(progress_after(held.step, plan.total_steps, plan.timeline))
        # Evaluation has shapes of its own, for which compiling would cost more than it saves.
        with runtime.uncompiled(model.machine):
            return run_evaluators(Subject(model, tokenizer, seq_len, sources, may_go_on))


def _require_visible(*stores: Store) -> None:
    for store in stores:
        if not store.names():
            raise BadInputError(
                f"There is nothing at {store.url}, where the first rank has the run or its data.",
                "Every machine reads them, so keep them in a bucket, or in a folder that all machines mount.",
            )


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _require_within_ceiling(held: _Held, row: StepRow) -> None:
    if (ceiling := held.source.config.hardware.max_memory_gb) and row.peak_memory_bytes > ceiling * 1e9:
        raise MilepostError(
            f"Step {row.step} took {row.peak_memory_bytes / 1e9:.2f} GB, and hardware.max_memory_gb is {ceiling:g}.",
            "Lower hardware.micro_batch_rows, set hardware.activation_checkpointing, or raise the ceiling.",
        )


def _diverged(held: _Held, step: int, cause: str) -> DivergedError:
    run, committed, config = held.store.url, held.saved_step, held.source.config
    # A rollback counts batches in the size that it restores.
    batches = -(-(step - committed) * config.train.step_tokens // held.saved_config.train.step_tokens)
    remedy = (
        f"To pass over that data, run: milepost rollback {shlex.quote(f'{run}@{committed}')} --skip-batches {batches}"
    )
    if undone := differences(held.saved_config, config):
        remedy += f"\nThat undoes the amendment at step {committed}, so give it again: {'; '.join(map(str, undone))}."
    return DivergedError(
        f"Training diverged at step {step}: {cause} Step {committed} is intact.",
        f"{remedy}\nIf it diverges again, lower train.optimizer.lr with --amend.",
    )
