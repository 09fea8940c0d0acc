"""The parts of running a step that differ between a CPU, a GPU and a TPU.

Settings, seeds, timing and memory each have a small function here, so that the trainer need not ask which device it is
on. A GPU works behind the host, and reading a tensor makes the host wait for it. `read_later` and `Stopwatch` get
results and times without that wait.
"""

import functools
import gc
import importlib
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core.allocator import keep_freed_memory
from ...core.errors import missing_extra
from ...core.records import Machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Past its limit on recompiles, Dynamo goes on uncompiled. Each row length needs a few shapes of micro-batch.
_SHAPES_PER_SEQ_LEN = 8
# Dynamo has a second limit for all recompiles together, which must not be reached first.
_ACCUMULATED_LIMIT_FACTOR = 8


def xla() -> Any:
    """Returns the module `torch_xla`, which is an extra."""
    try:
        return importlib.import_module("torch_xla")
    except ImportError:
        raise missing_extra("xla", "A TPU") from None


def configure(machine: Machine, seq_lens: int = 1) -> None:
    """Applies torch's process-wide settings, so only the trainer's own process calls it.

    `seq_lens` is the number of different row lengths that the run trains on.
    """
    torch.set_num_threads(machine.threads)
    torch.set_float32_matmul_precision("high" if machine.device == "cuda" else "highest")  # "high" allows TF32.
    if machine.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if machine.deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(machine.deterministic)
    if machine.compile:
        dynamo: Any = importlib.import_module("torch._dynamo.config")
        shapes = _SHAPES_PER_SEQ_LEN * (seq_lens + 1)  # The trial steps that test the memory need some too.
        dynamo.recompile_limit = max(dynamo.recompile_limit, shapes)
        accumulated = _ACCUMULATED_LIMIT_FACTOR * dynamo.recompile_limit
        dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, accumulated)
        # DDP would cut each block's graph at its buckets, but not in a trial step, so a resume would differ.
        dynamo.optimize_ddp = machine.device != "cuda"
    if machine.device == "cpu":
        keep_freed_memory()


def recomputing(machine: Machine, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` in activation checkpointing. XLA has its own, without which it would merge the two passes."""
    if machine.device == "xla":
        return functools.partial(importlib.import_module("torch_xla.utils.checkpoint").checkpoint, forward)
    return functools.partial(checkpoint, forward, use_reentrant=False)


def uncompiled(machine: Machine) -> AbstractContextManager[object]:
    """Returns a context in which compiled blocks run eagerly."""
    return torch.compiler.set_stance("force_eager") if machine.compile else nullcontext()


def seed_device(machine: Machine, seed: int) -> None:
    torch.manual_seed(seed)
    if machine.device == "xla":
        xla().manual_seed(seed)


def end_graph(machine: Machine) -> None:
    """Runs the operations that XLA has recorded so far. On other devices it does nothing."""
    if machine.device == "xla":
        xla().sync()


def read_later(values: Tensor) -> Callable[[], list[float]]:
    """Starts to copy `values` to the host, and returns a function that waits for the copy.

    On a GPU that function waits for `values` alone, and not for the work that was queued after them.
    """
    if not values.is_cuda:
        return values.tolist
    copy = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream().record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read


class Stopwatch:
    """Times work by the clock of the device that does it. The host may be far ahead of a GPU."""

    def __init__(self, machine: Machine) -> None:
        self._on_gpu = machine.device == "cuda"
        self._started = self._now()
        self._stopped = self._started

    def stop(self) -> None:
        self._stopped = self._now()

    @property
    def seconds(self) -> float:
        if not self._on_gpu:
            return float(self._stopped - self._started)
        self._stopped.synchronize()
        return float(self._started.elapsed_time(self._stopped) / 1000)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def runs_ahead(machine: Machine) -> bool:
    """Says whether the host queues the next step while the device works on this one."""
    return machine.device == "cuda"


def available_bytes() -> int:
    """Returns the GPU memory that tensors can have, beside the context and other programs."""
    free, _ = torch.cuda.mem_get_info()
    return free + torch.cuda.memory_reserved()


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """Inside the block, torch raises an out-of-memory error if it needs more than `size` bytes of the GPU."""
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(max(0, size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def free_memory(machine: Machine) -> None:
    """Frees the GPU memory of a discarded trainer. Its modules form reference cycles, so it takes a collection."""
    if machine.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # macOS counts bytes, and Linux KiB.
