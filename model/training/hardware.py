"""Detects the device, and fits precision and micro-batch to it."""

import ctypes
import hashlib
import importlib.metadata
import platform
import resource
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path

import torch

from ...core.config import Config, Hardware
from ...core.errors import BadInputError
from ...core.records import Machine, Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_DEFAULT_THREADS = torch.get_num_threads()
_CPU_ACTIVATION_BYTES = 1 << 30
_CPU_MICRO_BATCH_TOKENS = 4096


def choose_device(hardware: Hardware) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if hardware.device == "auto":
        return next(name for name, is_present in present.items() if is_present)
    if not present[hardware.device]:
        raise BadInputError(
            f"hardware.device is {hardware.device}, but torch finds no such device here.",
            "Use what this machine has with --set hardware.device=auto.",
        )
    return hardware.device


def detect(config: Config, previous: Machine | None = None) -> Machine:
    """On the hardware of `previous`, `auto` chooses what it chose then, which keeps a resume bitwise."""
    hardware = config.hardware
    device = choose_device(hardware)
    name = torch.cuda.get_device_name() if device == "cuda" else _processor()
    precision = _native_precision(device) if hardware.precision == "auto" else hardware.precision
    same = previous if previous and (previous.device, previous.device_name) == (device, name) else None
    rows = hardware.micro_batch_rows
    if rows == "auto":
        reusable = same and (same.precision, same.seq_len) == (precision, config.train.seq_len)
        rows = same.micro_batch_rows if same and reusable else _rows_that_fit(config, device, precision)
    return Machine(
        device=device,
        device_name=name,
        threads=_DEFAULT_THREADS if hardware.threads == "auto" else hardware.threads,
        precision=precision,
        micro_batch_rows=min(rows, config.train.batch_rows),
        seq_len=config.train.seq_len,
        compile=(same.compile if same else device == "cuda") if hardware.compile == "auto" else hardware.compile,
        torch_version=str(torch.__version__),
        milepost_version=importlib.metadata.version("milepost"),
        code_sha256=code_sha256(),
    )


def _native_precision(device: str) -> Precision:
    if device != "cuda":
        return "fp32"
    # A T4 reports bf16 that it only emulates.
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def _rows_that_fit(config: Config, device: str, precision: Precision) -> int:
    model, train = config.model, config.train
    token_bytes = model.layers * (18 * model.hidden + 5 * model.ffn) * (4 if precision == "fp32" else 3)
    if device == "cuda":
        parameters = model.layers * model.hidden * (4 * model.hidden + 3 * model.ffn)
        parameters += 2 * model.hidden * (model.vocab_size or 0)
        room = 0.85 * torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        tokens = int(room - 18 * parameters - 3e9) // token_bytes
    else:
        tokens = min(_CPU_MICRO_BATCH_TOKENS, _CPU_ACTIVATION_BYTES // token_bytes)
    passes = -(-train.batch_rows // max(1, tokens // train.seq_len))
    return -(-train.batch_rows // passes)


def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.processor() or platform.machine()


@cache
def code_sha256() -> str:
    """Of the source that decides what a step computes."""
    digest = hashlib.sha256()
    for package in ("milepost.model", "milepost.storage"):
        folder = Path(str(files(package)))
        for path in sorted(folder.rglob("*.py")):
            if package == "milepost.model" or path.parent.name == "dataset":
                digest.update(path.read_bytes())
    return digest.hexdigest()


def configure(machine: Machine) -> None:
    """Process-wide settings, so only the trainer's own process calls this."""
    torch.set_num_threads(machine.threads)
    torch.set_float32_matmul_precision("high" if machine.device == "cuda" else "highest")  # TF32
    if machine.device == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default glibc hands each large tensor back to the kernel, and the next step faults it in again.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD


def uncompiled(machine: Machine) -> AbstractContextManager[object]:
    return torch.compiler.set_stance("force_eager") if machine.compile else nullcontext()


def peak_memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
