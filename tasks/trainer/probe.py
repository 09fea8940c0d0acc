"""Takes a few real optimizer steps on random tokens, to measure memory and speed."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...core import host_memory
from ...model.network.build import build_network
from ...model.training import memory, runtime
from ...model.training.distributed import Distributed
from ...model.training.trainer import Trainer
from .checkpointing import checkpoint_bytes
from .protocol import Measurement, Probe

_STEPS = 4
_ENOUGH_SECONDS = 20
_MICRO_BATCHES = 2  # The second is the first to run with gradients in memory.


def random_batch(probe: Probe, seed: int) -> tuple[Any, Any, Any]:
    """Gives every rank micro-batches of the largest size that a real step has, with the longest rows."""
    config, machine, _ = probe
    of_a_rank = memory.rows_of_a_rank(config, machine)
    size = memory.even_size(of_a_rank, machine.micro_batch_rows)
    shape = size * (1 if size == of_a_rank else _MICRO_BATCHES) * machine.processes, machine.seq_len + 1
    rows = np.random.default_rng(seed).integers(config.model.vocab_size or 1, size=shape)
    return rows, rows[:, 1:].copy(), np.zeros_like(rows[:, 1:])


def take_steps(probe: Probe, distributed: Distributed, on_step: Callable[[], None]) -> Measurement:
    """Micro-batches beyond the second are counted at the measured rate. `fit` has configured this process."""
    config, machine, source = probe

    def now() -> float:
        if machine.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    trainer = Trainer(config, machine, distributed, source)
    trainer.initialise()
    batch_rows, started = config.train.step_tokens // machine.seq_len, now()
    seconds, backward_ends = list[float](), list[float]()
    for step in range(1, _STEPS + 1):
        batch, before = random_batch(probe, step), now()
        trainer.step(step, _STEPS, *batch, lambda: backward_ends.append(now()))()
        seconds.append((backward_ends[-1] - before) * batch_rows / len(batch[0]) + now() - backward_ends[-1])
        on_step()
        if step > 1 and any(distributed.any(now() - started > _ENOUGH_SECONDS)):
            break
    on_gpu = machine.device == "cuda"
    return Measurement(
        machine=machine,
        parameters=trainer.model.network.parameter_count,
        checkpoint_bytes=checkpoint_bytes(trainer, with_average=bool(config.train.average)),
        peak_memory_bytes=-distributed.minimum(-runtime.peak_memory_bytes(machine.device)),
        estimated_memory_bytes=memory.peak_bytes(build_network(config, "meta", source), machine) if on_gpu else None,
        step_seconds=statistics.median(seconds[1:]),  # The first pays for compiling and for first allocations.
        host_bytes_free=host_memory.available_bytes(),
    )
