"""Takes a few real optimizer steps on random tokens, to measure memory and speed.

They run in a process of their own, so that the peak is theirs alone and running out of memory is survivable.
"""

import signal
import socket
import statistics
import sys
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from ...core.children import die_with_parent, spawn
from ...core.config import Config
from ...core.errors import MilepostError, OutOfMemoryError, TrainerError, is_out_of_memory
from ...core.records import Machine, Record
from ...core.units import counted

_STEPS = 4
_ENOUGH_SECONDS = 20
_PASSES = 2  # the second is the first to run with gradients in memory
_STDERR = 2


class Measurement(Record):
    machine: Machine
    parameters: int
    checkpoint_bytes: int
    peak_memory_bytes: int
    step_seconds: float
    """Of a whole batch. Passes beyond the second are not run, but counted at the measured rate."""


class Probe(NamedTuple):
    config: Config
    total_steps: int
    previous: Machine | None = None
    source: bytes | None = None
    """That of `model.factory`."""


def measure(probe: Probe) -> Measurement:
    """As in training, an `auto` micro-batch is halved until it fits."""
    rows = None
    while isinstance(result := _in_child(probe, rows), int):
        if probe.config.hardware.micro_batch_rows != "auto" or result == 1:
            raise OutOfMemoryError(
                f"A step does not fit in this machine's memory, with {counted(result, 'row')} a pass.",
                "Lower hardware.micro_batch_rows or train.seq_len, or choose a smaller model.",
            )
        rows = result // 2
    return result


def _in_child(probe: Probe, rows: int | None) -> Measurement | int:
    """A number is the rows a pass with which memory ran out."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = spawn(__name__, theirs.fileno(), {}, _STDERR)
    tried = None
    try:
        with Connection(ours.detach()) as connection:
            connection.send((probe, rows))
            while isinstance(reply := connection.recv(), Machine):
                tried = reply.micro_batch_rows
    except (EOFError, ConnectionError):
        if process.wait() == -signal.SIGKILL and tried:
            return tried
        raise TrainerError("The memory test crashed.", "Its own output, above, says why.") from None
    finally:
        process.kill()
        process.wait()
    if isinstance(reply, MilepostError):
        raise reply
    assert isinstance(reply, Measurement | int)
    return reply


def take_steps(config: Config, machine: Machine, source: bytes | None = None) -> Measurement:
    import numpy as np

    from ...model.training import runtime
    from ...model.training.trainer import Trainer

    runtime.configure(machine)
    trainer = Trainer(config, machine, source=source)
    trainer.initialise()
    batch_rows = config.train.step_tokens // machine.seq_len  # at the longest length, which takes the most memory
    count = min(batch_rows, _PASSES * machine.micro_batch_rows)
    started = time.perf_counter()
    seconds: list[float] = []
    passes: list[float] = []
    for step in range(1, _STEPS + 1):
        rows = np.random.default_rng(step).integers(config.model.vocab_size or 1, size=(count, machine.seq_len + 1))
        targets, before = rows[:, 1:].copy(), time.perf_counter()
        trainer.step(step, _STEPS, rows, targets, np.zeros_like(targets), on_pass=lambda: passes.append(_now(machine)))
        seconds.append((passes[-1] - before) * batch_rows / count + _now(machine) - passes[-1])
        if step > 1 and time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    tensors = [*trainer.weights.values(), *trainer.optimizer.state.values()]
    return Measurement(
        machine=machine,
        parameters=trainer.parameters,
        checkpoint_bytes=sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        peak_memory_bytes=runtime.peak_memory_bytes(machine.device),
        step_seconds=statistics.median(seconds[1:]),  # the first pays for compiling and for first allocations
    )


def _now(machine: Machine) -> float:
    """Once the device has done what it was given."""
    import torch

    if machine.device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def main() -> None:
    die_with_parent()
    from ...model.training import hardware

    connection = Connection(int(sys.argv[1]))
    (config, total_steps, previous, source), rows = connection.recv()
    try:
        machine = hardware.detect(config, previous, total_steps=total_steps)
        connection.send(machine := machine.replace(micro_batch_rows=rows or machine.micro_batch_rows))
        connection.send(take_steps(config, machine, source))
    except MilepostError as error:
        connection.send(error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        connection.send(machine.micro_batch_rows)


if __name__ == "__main__":
    from . import probe  # under its own name, so that the parent can unpickle what it sends

    probe.main()
