"""What a run will take, found out before it is started."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from ...core.config import Config
from ...core.errors import CompileError, KilledError, MilepostError, OutOfMemoryError, TrainerError
from ...core.fallbacks import fallback_for
from ...core.records import Machine, Record, SourcePreview
from ...core.text import counted, format_bytes
from ...monitoring.cost import overhead
from ...monitoring.goodput import expected_waste
from ...monitoring.progress import describe_retention
from ...runtime.setup.request import Request
from ...runtime.setup.target import open_target
from ...runtime.trainer.launchers import has_launcher
from ...storage.run import layout
from ...storage.run.state import RunState
from ...storage.store.backend import Retention
from ..training import Path
from .overlap import OverlapPlan, plan_overlap
from .store_check import StoreCheck, check_store

if TYPE_CHECKING:
    from ...runtime.trainer.protocol import Measurement

log = logging.getLogger(__name__)

_MANY_EPOCHS = 4


class RunPlan(Record):
    run: str
    parameters: int
    step: int
    """The last one that is committed, for a run that exists."""
    steps: int
    tokens: int
    epochs: float
    dataset_tokens: int
    """This counts the training tokens, without the validation split."""
    dataset_is_estimated: bool
    """From a sample, until the data is prepared. `epochs` then is too, or `steps` where epochs were asked for."""
    machine: Machine
    peak_memory_bytes: int
    """This is measured, on the fullest rank."""
    estimated_memory_bytes: int | None = None
    """On a GPU, `auto` chose by this estimate of the peak."""
    tokens_per_second: float
    seconds: float
    """The steps that are left take this long on this machine. Saving and evaluation come on top."""
    checkpoint_bytes: int
    store: StoreCheck
    warnings: tuple[str, ...]
    overlap: OverlapPlan | None = None
    sources: tuple[SourcePreview, ...] = ()
    cost: float | None = None
    """At `hardware.price_per_hour`, the rest of the run costs about this, with its saves and preemptions."""


def plan(target: Path, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False) -> RunPlan:
    """Takes a few real optimizer steps. It creates no run, and changes none."""
    from ...core.order.segments import segment_of
    from ...runtime.setup.checks import check
    from ...runtime.setup.conversations import with_seq_len
    from ...runtime.setup.effects import costly_length_changes
    from ...runtime.setup.planning import resolve_plan, upgraded
    from ...runtime.trainer.client import dismiss_followers
    from .data_size import data_size

    with ExitStack() as before_measuring:
        before_measuring.callback(dismiss_followers)
        opened = open_target(os.fspath(target), overrides or {})
        setup = check(opened, Request(target=os.fspath(target), amend=True, trust_code=trust_code), lambda: None)
        config, state = setup.config, opened.head.state or RunState(config=setup.config)
        retentions: list[Retention] = []
        store = check_store(opened.store, retentions.append)
        data = data_size(opened, setup)
        trained = upgraded(state, layout.data_store(opened.store, config)).plan if state.checkpoints else None
        config, segments, steps = resolve_plan(
            with_seq_len(config, data.seq_len),
            trained.segments if trained else (),
            state.step,
            data.manifest or "estimate",
            data.part_tokens,
            data.words,
            data.vocabulary,
            data.streams,
            trained.skips if trained else (),
            data.by_length,
            rules=setup.corpus.rules,
        )
        source = setup.network_source
        if source is None and state.plan and state.plan.network_source:
            source = opened.store.fetch(state.plan.network_source)
        before_measuring.pop_all()
    measured = measure(config, state.fallback or state.machine, steps, source)
    last, changes = segment_of(segments, steps), "; ".join(map(str, setup.changes))
    seconds = max(0, steps - state.step) * measured.step_seconds
    found = RunPlan(
        run=opened.store.url,
        parameters=measured.parameters,
        step=state.step,
        steps=steps,
        tokens=last.tokens_after(steps),
        epochs=last.epochs_after(steps),
        dataset_tokens=sum(data.part_tokens),
        dataset_is_estimated=data.manifest is None,
        machine=measured.machine,
        peak_memory_bytes=measured.peak_memory_bytes,
        estimated_memory_bytes=measured.estimated_memory_bytes,
        tokens_per_second=config.train.step_tokens / measured.step_seconds,
        seconds=seconds,
        checkpoint_bytes=measured.checkpoint_bytes,
        store=store,
        sources=setup.previews,
        overlap=(overlap := plan_overlap(state.replace(config=config), measured, store, seconds)),
        cost=_cost(state.replace(config=config, step_seconds=measured.step_seconds), overlap, seconds),
        warnings=(" ".join(["This needs --amend.", f"{changes}.", *setup.effects]),) if changes else (),
    )
    repeats = () if trained else costly_length_changes(config, segments, steps)
    warnings = [*found.warnings, *_warnings(found, config, len(state.checkpoints)), *repeats]
    if retentions and overlap and seconds:
        timed = state.replace(config=config, step_seconds=measured.step_seconds, upload_seconds=overlap.upload_seconds)
        warnings.append(describe_retention(retentions[0], timed, measured.checkpoint_bytes, seconds))
    return found.replace(warnings=tuple(warnings))


def _cost(state: RunState, overlap: OverlapPlan | None, seconds: float) -> float | None:
    """A run that has trained knows its overheads. A new one has them estimated from the store's speed."""
    if (price := state.config.hardware.price_per_hour) is None:
        return None
    if state.time.steps or not overlap or not seconds:
        return price * seconds * (1 + overhead(state)) / 3600
    state = state.replace(
        upload_seconds=overlap.upload_seconds, snapshot_seconds=0.0 if state.config.chunk.overlap else None
    )
    return price * (seconds * (1 + expected_waste(state, seconds)) + overlap.upload_seconds) / 3600


def measure(config: Config, previous: Machine | None, total_steps: int, source: bytes | None) -> "Measurement":
    """Asks the ranks that would train. As in training, `auto` falls back until a step works."""
    from ...runtime.trainer import client, protocol

    with closing(client.TrainerClient(config)) as trainer:
        while True:
            machine = trainer.ask(protocol.Fit(config, previous, total_steps, source))
            try:
                return trainer.ask(protocol.Probe(config, machine, source))
            except (OutOfMemoryError, KilledError):
                failure: TrainerError = OutOfMemoryError(
                    "A step does not fit in this machine's memory, "
                    f"with micro-batches of {counted(machine.micro_batch_rows, 'row')}.",
                    "Lower hardware.micro_batch_rows or train.seq_len, or choose a smaller model.",
                )
            except CompileError as error:
                log.warning("%s", (failure := error).cause)
            if has_launcher() or not (fallback := fallback_for(failure, machine, config.hardware)):
                raise MilepostError(failure.cause, failure.remedy)  # The same plan would fail alike.
            previous = fallback.machine


def _warnings(found: RunPlan, config: Config, stored: int) -> list[str]:
    warnings = [found.store.problem] if found.store.problem else []
    if found.epochs > _MANY_EPOCHS:
        warnings.append(f"The run passes over its data {found.epochs:,.1f} times. Watch the validation loss.")
    if (ceiling := config.hardware.max_memory_gb) and found.peak_memory_bytes > ceiling * 1e9:
        warnings.append(f"A step takes more memory than hardware.max_memory_gb ({ceiling:g}) allows.")
    if config.chunk.overlap and found.overlap and not found.overlap.fits:
        warnings.append("The host has no room for chunk.overlap, so training will wait for each upload.")
    keep = config.keep
    kept = keep.last + keep.best + len(keep.milestones) + (found.steps // keep.every_steps if keep.every_steps else 0)
    needed = (kept + 2 - stored) * found.checkpoint_bytes  # one on its way in, and one on its way out
    if (free := found.store.free_bytes) is not None and needed > free:
        warnings.append(f"Checkpoints will take {format_bytes(needed)}, and the store has {format_bytes(free)} free.")
    return warnings
