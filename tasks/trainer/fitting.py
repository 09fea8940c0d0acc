"""Settles what `auto` stands for, and on a GPU sees with a real step that it fits."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from ...core.errors import CompileError, MilepostError, OutOfMemoryError
from ...core.fallbacks import fallback_for
from ...core.records import Machine
from ...model.network.build import build_network
from ...model.training import devices, hardware, memory, runtime
from ...model.training.distributed import Distributed
from ...model.training.trainer import Trainer
from .faults import trainer_error
from .launchers import has_launcher
from .probe import random_batch
from .protocol import Fit, Probe

log = logging.getLogger(__name__)

_LONG_RUN_STEPS = 10**6  # The last steps of a run would also start its weight average.
_HEADROOM_BYTES = 10**9  # NCCL's buffers, evaluation, saving and fragmentation come after a rehearsal.


def fit(request: Fit, distributed: Distributed, on_step: Callable[[], None]) -> Machine:
    """Makes the choices of `auto`, and configures this process for them. On a GPU, new ones are rehearsed first."""
    config, proven, total_steps, source = request

    def choose(previous: Machine | None) -> Machine:
        # Machines may differ, and all must cut the batch alike.
        machine = distributed.on_first_rank(lambda: hardware.detect(config, previous, distributed, total_steps, source))
        devices.start_device(config.hardware.model_copy(update={"device": machine.device}))
        runtime.configure(machine, len(config.train.seq_lens))
        return machine

    hardware.check_shared_memory(machine := choose(proven), distributed)
    if has_launcher() and machine.device == "cuda" and (gpus := torch.cuda.device_count()) > distributed.local_size:
        log.warning("This machine has %d GPUs, and its launcher started ranks for %d.", gpus, distributed.local_size)
    if machine.device != "cuda" or (
        proven and hardware.has_same_plan(machine, proven) and machine.micro_batch_rows <= proven.micro_batch_rows
    ):
        return machine
    while error := _rehearse(Probe(config, machine, source), distributed, on_step):
        if not (fallback := fallback_for(error, machine, config.hardware)):
            if isinstance(error, OutOfMemoryError):
                raise memory.does_not_fit(build_network(config, "meta", source), machine, devices.gpu_bytes())
            raise error
        log.log(
            logging.WARNING if isinstance(error, CompileError) else logging.INFO,
            "%s Trying %s.",
            error.cause,
            fallback.how,
        )
        machine = choose(fallback.machine)
    return machine


def _rehearse(probe: Probe, distributed: Distributed, on_step: Callable[[], None]) -> MilepostError | None:
    """Takes a step that is thrown away, and returns what went wrong on any rank.

    A rank that failed would leave the others waiting in a collective. So DDP rehearses without communication.
    FSDP cannot, but its ranks have equal shards and get equal memory, so they all fail at the same point.
    """
    config, machine, source = probe
    is_last_resort = not fallback_for(OutOfMemoryError("", ""), machine, config.hardware)
    room = distributed.minimum(runtime.available_bytes()) - _HEADROOM_BYTES * (not is_last_resort)
    sharded = machine.parallel == "fsdp"

    def compile_something() -> None:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=machine.device))

    def take_a_step() -> None:
        with runtime.memory_limit(room):
            trainer = Trainer(config, machine, replace(distributed, rehearsing=not sharded), source)
            trainer.step(1, _LONG_RUN_STEPS, *random_batch(probe, seed=0), on_step)()

    # One machine alone may lack what the compiler needs, which must show before any collective.
    failure = _failure_of(compile_something, distributed) if sharded and machine.compile else None
    failure = failure or _failure_of(take_a_step, distributed)
    runtime.free_memory(machine)
    return failure


def _failure_of(trial: Callable[[], None], distributed: Distributed) -> MilepostError | None:
    """Returns a failure of any rank that a fallback may cure."""
    failure = None
    try:
        trial()
    except Exception as error:
        if not isinstance(failure := trainer_error(error), OutOfMemoryError | CompileError):
            raise
    out_of_memory, uncompilable = distributed.any(*(isinstance(failure, it) for it in (OutOfMemoryError, CompileError)))
    if out_of_memory:
        return OutOfMemoryError("A trial step ran out of memory.", "")
    if uncompilable:
        return failure or CompileError("Compiling failed on another machine.", "Set hardware.compile to false.")
    return None
