"""What the trainer does for each command. It keeps its state in memory from one chunk to the next."""

import threading
import time
from collections.abc import Callable

from ...core.errors import BadInputError, DivergedError
from ...core.records import Evaluation, StepRow
from ...model.training import runtime
from ...model.training.distributed import ALONE, Distributed
from ...model.training.schedule import progress_after
from ...model.training.trainer import Trainer
from ...storage.dataset.batches import Batches
from ...storage.dataset.blocks import cache_for
from ...storage.dataset.manifest import read_manifest
from ...storage.dataset.order import segment_of
from ...storage.pretrained import SourceFiles
from ...storage.run import layout
from ...storage.run.checkpoints import Saved
from ...storage.run.usage import usage_in
from ...storage.store import Store, open_store
from ...storage.tokenizer.tokenizer import Tokenizer
from ..scoring.evaluator import stored_sources
from .checkpointing import load_origin, restore, save
from .evaluators import Subject, run_evaluators, validation_sources
from .fitting import fit
from .held import Held
from .probe import take_steps
from .protocol import (
    Alive,
    AwaitUpload,
    Command,
    Evaluate,
    Fit,
    Load,
    Loaded,
    Probe,
    Save,
    SaveInBackground,
    Train,
    Uploaded,
)
from .step_loop import StepLoop
from .uploader import Uploader


class Worker:
    """Every rank handles the same commands. Only the first uploads, and only its replies count."""

    def __init__(
        self,
        send: Callable[[Alive | StepRow | Uploaded], None],
        distributed: Distributed = ALONE,
        halted: threading.Event | None = None,
    ) -> None:
        self.halted = halted or threading.Event()
        self._send, self._distributed = send, distributed
        self._held: Held | None = None
        self._steps, self._uploader = StepLoop(send, distributed, self.halted), Uploader(send)

    def handle(self, command: Command) -> object:
        try:
            return self._answer(command)
        except Exception:
            self._uploader.wait()  # The chunk that is uploading is sound, and an error may end this process.
            raise

    def _answer(self, command: Command) -> object:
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
                return self._steps.run(self._held, command)
            case Save():
                return self._save(self._held, command)
            case SaveInBackground():
                return self._uploader.begin(self._held, command.checkpoint_id)
            case AwaitUpload():
                self._uploader.wait()
                return None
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

    def _read(self, command: Load) -> Held:
        config, checkpoint = command.config, command.checkpoint
        store = open_store(config.run, config.chunk.outage_minutes * 60)
        store.anchor_to(command.claim)
        data = layout.data_store(store, config)
        if self._distributed.rank:
            _require_visible(store, data)
        source = store.fetch(file) if (file := command.plan.network_source) else None
        machine = fit(Fit(config, command.previous, command.plan.total_steps, source), self._distributed, self._alive)
        trainer = Trainer(config, machine, self._distributed, source)
        saved_config = config
        if checkpoint:
            saved_config = restore(trainer, store, checkpoint, self._alive).config
        elif config.init_from and command.origins:
            load_origin(trainer, command.origins[0], self._alive)
        else:
            trainer.initialise()
        batches = Batches(data, command.plan.segments, cache_for(data, config.hardware.cache_gb))
        step, checkpoint_id = (checkpoint.step, checkpoint.id) if checkpoint else (0, None)
        return Held(command, store, data, trainer, batches, step, step, checkpoint_id, saved_config)

    def _save(self, held: Held, command: Save) -> Saved | None:
        try:
            saved = save(held.trainer, held.store, command.checkpoint_id, self._alive)
        except DivergedError as error:
            raise held.diverged(held.step, error.cause) from None
        held.mark_saved(command.checkpoint_id)
        return saved

    def _evaluate(self, held: Held, command: Evaluate) -> Evaluation | None:
        deadline, config = time.monotonic() + command.limit_seconds, held.source.config

        def may_go_on() -> bool:
            self._alive()
            return not any(self._distributed.any(self.halted.is_set(), time.monotonic() >= deadline))

        plan, limit = held.source.plan, None if config.evaluate.tokens == "all" else config.evaluate.tokens
        seq_len = segment_of(plan.segments, held.step).seq_len
        sources = validation_sources(held.data, read_manifest(held.data, plan.manifest), config, seq_len, limit)
        model, tokenizer = held.trainer.model, Tokenizer.fetch(held.data, plan.tokenizer)
        model.network.set_progress(progress_after(held.step, plan.total_steps, plan.timeline))
        subject = Subject(model, tokenizer, seq_len, sources, may_go_on)
        if command.with_tasks:
            files = held.store.fetch_record(plan.source_files, SourceFiles) if plan.source_files else SourceFiles()
            usage = usage_in(held.data, plan, config, files, tokenizer)
            subject = subject._replace(tasks=stored_sources(held.store, plan.tasks), usage=usage)
        # Evaluation has shapes of its own, for which compiling would cost more than it saves.
        with runtime.uncompiled(model.machine):
            evaluation = run_evaluators(subject)
        if command.with_tasks:
            self._steps.excused_bytes = runtime.peak_memory_bytes(model.machine.device)
        return evaluation


def _require_visible(*stores: Store) -> None:
    for store in stores:
        if not store.names():
            raise BadInputError(
                f"There is nothing at {store.url}, where the first rank has the run or its data.",
                "Every machine reads them, so keep them in a bucket, or in a folder that all machines mount.",
            )
