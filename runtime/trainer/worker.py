"""What the trainer does for each command.

The worker keeps the model, the optimizer and the data loader in memory from one command to the next. So a chunk that
follows another loads nothing, and a checkpoint is evaluated without being read back.
"""

import threading
import time
from collections.abc import Callable

from ...core.errors import BadInputError
from ...core.order.segments import segment_of
from ...core.records import Evaluation, StepRow
from ...data.dataset.batches import Batches
from ...data.dataset.blocks import cache_for
from ...data.dataset.manifest import read_manifest
from ...data.pretrained import SourceFiles
from ...data.tokenizer.tokenizer import Tokenizer
from ...model.training import devices
from ...model.training.distributed import SINGLE_PROCESS, Distributed
from ...model.training.schedule import progress_after
from ...model.training.trainer import Trainer
from ...storage.run import layout
from ...storage.store import Store, open_store
from ..checkpoint_reader import usage_in
from ..evaluation.evaluators import Subject, run_evaluators, validation_sources
from ..evaluation.task_scores import stored_sources
from .checkpointing import LoadedRun, Uploader, load_origin, restore
from .fitting import fit, take_steps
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


class Worker:
    """Every rank handles the same commands. Only the first uploads, and only its replies count."""

    def __init__(
        self,
        send: Callable[[Alive | StepRow | Uploaded], None],
        distributed: Distributed = SINGLE_PROCESS,
        halted: threading.Event | None = None,
    ) -> None:
        self.halted = halted or threading.Event()
        self._send = send
        self._distributed = distributed
        self._run: LoadedRun | None = None
        self._steps = StepLoop(send, distributed, self.halted)
        self._uploader = Uploader(send)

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
        assert self._run
        match command:
            case Train():
                return self._steps.run(self._run, command)
            case Save():
                return self._uploader.save(self._run, command.checkpoint_id)
            case SaveInBackground():
                return self._uploader.save_in_background(self._run, command.checkpoint_id)
            case AwaitUpload():
                self._uploader.wait()
                return None
            case Evaluate():
                return self._evaluate(self._run, command)

    def _alive(self) -> None:
        self._send(Alive())

    def _load(self, command: Load) -> Loaded:
        if not self._has_loaded(command):
            self._unload()  # This frees the memory first, and leaves nothing half loaded after an error.
            self._run = self._read(command)
        assert self._run
        self._follow(self._run, command)
        trainer = self._run.trainer
        return Loaded(trainer.machine, trainer.model.network.parameter_count)

    def _has_loaded(self, command: Load) -> bool:
        run = self._run
        if run is None or run.changed:
            return False
        checkpoint_id = command.checkpoint.id if command.checkpoint else None
        # A run may move its own end, skip batches or lower its rate. The trainer was built from none of those.
        has_same_code = run.plan.network_source == command.plan.network_source
        return run.saved_id == checkpoint_id and run.config == command.config and has_same_code

    def _follow(self, run: LoadedRun, command: Load) -> None:
        """Takes up a plan that the run has changed by itself."""
        if run.plan.segments != command.plan.segments:
            run.batches.close()
            run.batches = Batches(run.data, command.plan.segments, cache_for(run.data, run.config.hardware.cache_gb))
        run.plan = command.plan

    def _unload(self) -> None:
        if self._run is None:
            return
        self._run.batches.close()
        machine = self._run.trainer.machine
        self._run = None
        devices.free_memory(machine)

    def _read(self, command: Load) -> LoadedRun:
        config, plan, checkpoint = command.config, command.plan, command.checkpoint
        store = open_store(config.run, config.chunk.outage_minutes * 60)
        store.anchor_to(command.claim)
        data = layout.data_store(store, config)
        if self._distributed.rank != 0:
            _require_visible(store, data)
        source = store.fetch(plan.network_source) if plan.network_source else None
        request = Fit(config, command.previous, plan.total_steps, source, command.life_seconds)
        machine = fit(request, self._distributed, self._alive)
        trainer = Trainer(config, machine, self._distributed, source)
        saved_config = config
        if checkpoint:
            saved_config = restore(trainer, store, checkpoint, self._alive).config
        elif config.init_from and command.origins:
            load_origin(trainer, command.origins[0], source, self._alive)
        else:
            trainer.initialise()
        step = checkpoint.step if checkpoint else 0
        return LoadedRun(
            config=config,
            plan=plan,
            store=store,
            data=data,
            trainer=trainer,
            batches=Batches(data, plan.segments, cache_for(data, config.hardware.cache_gb)),
            step=step,
            saved_step=step,
            saved_id=checkpoint.id if checkpoint else None,
            saved_config=saved_config,
            origins=command.origins,
        )

    def _evaluate(self, run: LoadedRun, command: Evaluate) -> Evaluation | None:
        deadline = time.monotonic() + command.limit_seconds
        config, plan, model = run.config, run.plan, run.trainer.model

        def may_go_on() -> bool:
            self._alive()
            return not any(self._distributed.any(self.halted.is_set(), time.monotonic() >= deadline))

        limit = None if config.evaluate.tokens == "all" else config.evaluate.tokens
        seq_len = segment_of(plan.segments, run.step).seq_len
        sources = validation_sources(run.data, read_manifest(run.data, plan.manifest), config, seq_len, limit)
        tokenizer = Tokenizer.fetch(run.data, plan.tokenizer)
        model.network.set_progress(progress_after(run.step, plan.total_steps, plan.timeline))
        subject = Subject(model, tokenizer, seq_len, sources, may_go_on)
        if command.with_tasks or config.evaluate.prompts:
            files = run.store.fetch_record(plan.source_files, SourceFiles) if plan.source_files else SourceFiles()
            subject = subject._replace(usage=usage_in(run.data, plan, config, files, tokenizer, run.origins))
        if command.with_tasks:
            subject = subject._replace(tasks=stored_sources(run.store, plan.tasks))
        # Evaluation has shapes of its own, for which compiling would cost more than it saves.
        with devices.uncompiled(model.machine):
            evaluation = run_evaluators(subject)
        if command.with_tasks:
            self._steps.excused_bytes = devices.peak_memory_bytes(model.machine.device)
        return evaluation


def _require_visible(*stores: Store) -> None:
    for store in stores:
        if not store.names():
            raise BadInputError(
                f"There is nothing at {store.url}, where the first rank has the run or its data.",
                "Every machine reads them, so keep them in a bucket, or in a folder that all machines mount.",
            )
