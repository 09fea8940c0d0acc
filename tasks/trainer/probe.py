"""Takes a few real optimizer steps on random tokens, to measure memory and speed."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from ...model.training import runtime
from ...model.training.trainer import Trainer
from .protocol import Measurement, Probe

_STEPS = 4
_ENOUGH_SECONDS = 20
_MICRO_BATCHES = 2  # The second is the first to run with gradients in memory.


def take_steps(probe: Probe, on_step: Callable[[], None]) -> Measurement:
    """Micro-batches beyond the second are not run, but are counted at the measured rate."""
    config, machine, source = probe

    def now() -> float:
        if machine.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    runtime.configure(machine)
    trainer = Trainer(config, machine, source=source)
    trainer.initialise()
    batch_rows = config.train.step_tokens // machine.seq_len  # The longest rows take the most memory.
    count, started = min(batch_rows, _MICRO_BATCHES * machine.micro_batch_rows), now()
    seconds, backward_ends = list[float](), list[float]()
    for step in range(1, _STEPS + 1):
        rows = np.random.default_rng(step).integers(config.model.vocab_size or 1, size=(count, machine.seq_len + 1))
        targets, before = rows[:, 1:].copy(), now()
        trainer.step(step, _STEPS, rows, targets, np.zeros_like(targets), lambda: backward_ends.append(now()))
        seconds.append((backward_ends[-1] - before) * batch_rows / count + now() - backward_ends[-1])
        on_step()
        if step > 1 and now() - started > _ENOUGH_SECONDS:
            break
    tensors = [*trainer.model.weights.values(), *trainer.optimizer.state.values()]
    return Measurement(
        machine=machine,
        parameters=trainer.model.network.parameter_count,
        checkpoint_bytes=sum(tensor.nbytes for tensor in tensors),
        peak_memory_bytes=runtime.peak_memory_bytes(machine.device),
        step_seconds=statistics.median(seconds[1:]),  # The first pays for compiling and for first allocations.
    )
