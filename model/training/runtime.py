"""What running on the chosen machine needs, where that differs from one device to the next."""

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
_SHAPES_OF_A_LENGTH = 8


def xla() -> Any:
    try:
        return importlib.import_module("torch_xla")
    except ImportError:
        raise missing_extra("xla", "A TPU") from None


def configure(machine: Machine, seq_lens: int = 1) -> None:
    """These settings are process-wide, so only the trainer's own process calls this."""
    torch.set_num_threads(machine.threads)
    torch.set_float32_matmul_precision("high" if machine.device == "cuda" else "highest")  # TF32
    if machine.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if machine.deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(machine.deterministic)
    if machine.compile:
        # Past its limit Dynamo goes on uncompiled. Each length has a few sizes of micro-batch, and so has each trial.
        dynamo: Any = importlib.import_module("torch._dynamo.config")
        dynamo.recompile_limit = max(dynamo.recompile_limit, _SHAPES_OF_A_LENGTH * (seq_lens + 1))
        dynamo.accumulated_recompile_limit = max(dynamo.accumulated_recompile_limit, 8 * dynamo.recompile_limit)
        # DDP would cut each block's graph at its buckets, but not in a rehearsal, so a resume would differ.
        dynamo.optimize_ddp = machine.device != "cuda"
    if machine.device == "cpu":
        keep_freed_memory()


def recomputing(machine: Machine, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` in activation checkpointing. XLA has its own, without which it would merge the two passes."""
    if machine.device == "xla":
        return functools.partial(importlib.import_module("torch_xla.utils.checkpoint").checkpoint, forward)
    return functools.partial(checkpoint, forward, use_reentrant=False)


def uncompiled(machine: Machine) -> AbstractContextManager[object]:
    return torch.compiler.set_stance("force_eager") if machine.compile else nullcontext()


def seed_device(machine: Machine, seed: int) -> None:
    torch.manual_seed(seed)
    if machine.device == "xla":
        xla().manual_seed(seed)


def end_graph(machine: Machine) -> None:
    """XLA only records operations until it is told to run them."""
    if machine.device == "xla":
        xla().sync()


def read_later(values: Tensor) -> Callable[[], list[float]]:
    """On a GPU, calling the result waits for `values` alone, and not for the work that was queued since."""
    if not values.is_cuda:
        return values.tolist
    copy, copied = values.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read


class Stopwatch:
    """Times work by the clock of the device that does it. The host may be far ahead of a GPU."""

    def __init__(self, machine: Machine) -> None:
        self._on_gpu = machine.device == "cuda"
        self._started = self._stopped = self._now()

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
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    torch.cuda.set_per_process_memory_fraction(max(0, size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def free_memory(machine: Machine) -> None:
    """Clears a GPU of a trainer that is no longer used. Its modules hold cycles of references."""
    if machine.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
