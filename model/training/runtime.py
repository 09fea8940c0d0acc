"""What running on the chosen machine needs, where that differs from one device to the next."""

import importlib
import os
import resource
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...core.allocator import keep_freed_memory
from ...core.errors import missing_extra
from ...core.records import Machine

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def xla() -> Any:
    try:
        return importlib.import_module("torch_xla")
    except ImportError:
        raise missing_extra("xla", "A TPU") from None


def configure(machine: Machine) -> None:
    """Process-wide settings, so only the trainer's own process calls this."""
    torch.set_num_threads(machine.threads)
    torch.set_float32_matmul_precision("high" if machine.device == "cuda" else "highest")  # TF32
    if machine.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if machine.deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(machine.deterministic)
    if machine.device == "cpu" and machine.compile:
        # Keeps only the results of the large products for the backward pass. On a CPU the rest is cheap to make again.
        importlib.import_module("torch._functorch.config").aggressive_recomputation = True  # type: ignore[attr-defined]
    if machine.device == "cpu":
        keep_freed_memory()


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


def peak_memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
