"""What the trainer does for each request. It keeps its state in memory from one chunk to the next."""

import logging
import math
import shlex
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ...core.errors import DivergedError
from ...core.records import Evaluation, Sample, Sampling, StepRow
from ...model.training import hardware
from ...model.training.learner import Learner, arrays_of, fill
from ...storage.dataset.batches import Batches
from ...storage.dataset.blocks import cache_for
from ...storage.dataset.manifest import read_manifest
from ...storage.dataset.order import segment_of
from ...storage.run import layout
from ...storage.run.checkpoints import Saved, reading
from ...storage.run.tensors import WeightsHash, fetch_tensors, upload_tensors
from ...storage.store import Store, open_store
from ...storage.tokenizer.tokenizer import Tokenizer
from .protocol import Alive, Evaluate, Load, Loaded, Request, Save, Train, Trained
from .scoring import continuation, score, validation_sources

log = logging.getLogger(__name__)

_STEP_TIME_MARGIN = 1.5


@dataclass
class _Held:
    """A run in memory."""

    source: Load
    store: Store
    data: Store
    learner: Learner
    batches: Batches
    step: int
    saved_step: int
    checkpoint_id: str | None
    """Of the checkpoint last loaded or saved, or None for the initial weights."""
    changed: bool = False

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        file = self.source.plan.tokenizer
        return Tokenizer.fetch(self.data, file) if file else None


class Worker:
    def __init__(self, send: Callable[[Alive | StepRow], None]) -> None:
        self.halted = threading.Event()
        self._send = send
        self._held: _Held | None = None
        self._step_seconds = 0.0

    def handle(self, request: Request) -> object:
        if isinstance(request, Load):
            return self._load(request)
        assert self._held
        match request:
            case Train():
                return self._train(self._held, request)
            case Save():
                return self._save(self._held, request)
            case Evaluate():
                return self._evaluate(self._held, request)

    def _alive(self) -> None:
        self._send(Alive())

    def _load(self, request: Load) -> Loaded:
        wanted = request.config, request.plan, request.checkpoint.id if request.checkpoint else None
        held = self._held
        if not held or held.changed or (held.source.config, held.source.plan, held.checkpoint_id) != wanted:
            if held:
                held.batches.close()
            held = self._held = None  # frees the memory first, and leaves nothing half loaded after an error
            held = self._held = self._read(request)
        return Loaded(held.learner.machine, sum(weight.numel() for weight in held.learner.weights.values()))

    def _read(self, request: Load) -> _Held:
        config, checkpoint = request.config, request.checkpoint
        store = open_store(config.run, config.chunk.outage_minutes * 60)
        data = layout.data_store(store, config)
        machine = hardware.detect(config, request.previous)
        hardware.configure(machine)
        learner = Learner(config, machine)
        if checkpoint:
            with reading(store, checkpoint) as manifest:
                fill(learner.weights, fetch_tensors(store, manifest.saved.weights, self._alive))
                fill(learner.optimizer.state, fetch_tensors(store, manifest.saved.optimizer, self._alive))
            learner.guard = manifest.saved.guard
        else:
            learner.initialise()
        batches = Batches(data, request.plan.segments, cache_for(data, config.hardware.cache_gb))
        step, checkpoint_id = (checkpoint.step, checkpoint.id) if checkpoint else (0, None)
        return _Held(request, store, data, learner, batches, step, step, checkpoint_id)

    def _train(self, held: _Held, request: Train) -> Trained:
        started = time.monotonic()
        while held.step < request.until_step and not self.halted.is_set():
            elapsed = time.monotonic() - started
            if elapsed + _STEP_TIME_MARGIN * self._step_seconds > request.limit_seconds:
                return Trained(out_of_time=True)
            if elapsed >= request.seconds and held.changed:
                break
            row = self._step(held)
            self._send(row)
            if row.skipped and held.learner.guard.skipped_in_a_row >= held.source.config.train.max_skipped_steps:
                cause = f"{held.learner.guard.skipped_in_a_row} steps in a row were skipped ({row.skipped})."
                raise _diverged(held, cause)
        return Trained(out_of_time=False)

    def _step(self, held: _Held) -> StepRow:
        started, plan, step = time.perf_counter(), held.source.plan, held.step + 1
        batch = held.batches.at(step)
        held.changed = True
        measured = held.learner.step(step, plan.total_steps, *batch, on_pass=self._alive)
        held.step = step
        self._step_seconds = time.perf_counter() - started
        if measured.skipped:
            log.warning("Step %d was skipped: %s.", step, measured.skipped)
        return StepRow(
            step=step,
            loss=measured.loss if measured.targets and math.isfinite(measured.loss) else None,
            lr=measured.lr,
            grad_norm=measured.grad_norm if math.isfinite(measured.grad_norm) else None,
            tokens=segment_of(plan.segments, step).tokens_after(step),
            seq_len=batch.targets.shape[1],
            targets=measured.targets,
            skipped=measured.skipped,
            seconds=round(self._step_seconds, 6),
            tokens_per_second=round(batch.targets.size / self._step_seconds, 1),
            peak_memory_bytes=hardware.peak_memory_bytes(held.learner.machine.device),
        )

    def _save(self, held: _Held, request: Save) -> Saved:
        folder, learner, digest = layout.checkpoint_folder(request.checkpoint_id), held.learner, WeightsHash()
        try:
            weights = upload_tensors(
                held.store, f"{folder}/weights", digest.passing(arrays_of(learner.weights)), self._alive
            )
            optimizer = upload_tensors(
                held.store, f"{folder}/optimizer", arrays_of(learner.optimizer.state), self._alive
            )
        except DivergedError as error:
            raise _diverged(held, error.cause) from None
        held.checkpoint_id, held.changed, held.saved_step = request.checkpoint_id, False, held.step
        return Saved(weights=weights, optimizer=optimizer, weights_sha256=digest.hexdigest(), guard=learner.guard)

    def _evaluate(self, held: _Held, request: Evaluate) -> Evaluation | None:
        deadline, config = time.monotonic() + request.limit_seconds, held.source.config

        def go_on() -> bool:
            self._alive()
            return not self.halted.is_set() and time.monotonic() < deadline

        limit = None if config.evaluate.tokens == "all" else config.evaluate.tokens
        sources = validation_sources(held.data, read_manifest(held.data, held.source.plan.manifest), config, limit)
        # Evaluation has shapes of its own, for which compiling would cost more than it saves.
        with hardware.uncompiled(held.learner.machine):
            if not (evaluation := score(held.learner, sources, held.tokenizer, go_on)):
                return None
            sampling = Sampling(max_tokens=config.evaluate.sample_tokens)
            samples = [
                Sample(prompt=prompt, text=continuation(held.learner, held.tokenizer, prompt, sampling))
                for prompt in config.evaluate.prompts
                if held.tokenizer and go_on()
            ]
        return evaluation.replace(samples=tuple(samples))


def _diverged(held: _Held, cause: str) -> DivergedError:
    run, committed = held.store.url, held.saved_step
    return DivergedError(
        f"Training diverged at step {held.step}: {cause} Step {committed} is intact.",
        f"To pass over that data, run: milepost rollback {shlex.quote(f'{run}@{committed}')} "
        f"--skip-batches {held.step - committed}\nIf it diverges again, lower train.optimizer.lr with --amend.",
    )
