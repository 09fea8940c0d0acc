"""Detects the device, and fits precision and micro-batch to it."""

import importlib.metadata
import importlib.util
import logging
import math
import os
import platform
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch

from ...core.code import code_sha256
from ...core.config import Config, Hardware
from ...core.errors import BadInputError
from ...core.records import Machine, Precision
from .cost import activation_bytes_per_token, flops_per_token, state_bytes
from .distributed import Distributed
from .runtime import xla

log = logging.getLogger(__name__)

_DEFAULT_THREADS = torch.get_num_threads()
_CPU_ACTIVATION_BYTES = 1 << 30
_CPU_MICRO_BATCH_TOKENS = 4096
_CPU_BF16_HIDDEN = 128
_ROWS_DEPEND_ON = ("precision", "seq_len", "processes", "parallel", "compile")
# Compiling takes some 20 s, and saves a tenth or more. These are five minutes on two cores, or on a small GPU.
_OPERATIONS_THAT_REPAY_COMPILING = {"cpu": 4e13, "cuda": 3e15}


def choose_device(hardware: Hardware) -> str:
    if hardware.device == "xla" or (hardware.device == "auto" and _has_tpu()):
        xla()
        return "xla"
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if hardware.device == "auto":
        return next(name for name, is_present in present.items() if is_present)
    if not present[hardware.device]:
        raise BadInputError(
            f"hardware.device is {hardware.device}, but torch finds no such device here.",
            "Use what this machine has with --set hardware.device=auto.",
        )
    return hardware.device


def _has_tpu() -> bool:
    return bool(importlib.util.find_spec("torch_xla")) and xla().runtime.device_type() == "TPU"


def detect(
    config: Config, previous: Machine | None = None, distributed: Distributed | None = None, total_steps: int = 0
) -> Machine:
    """On the hardware of `previous`, `auto` chooses what it chose then, which keeps a resume bitwise."""
    hardware, distributed, seq_len = config.hardware, distributed or Distributed(), max(config.train.seq_lens)
    device = choose_device(hardware)
    if distributed.size > 1 and device not in ("cpu", "cuda"):
        raise BadInputError(f"Several processes cannot train on {device}.", "Set hardware.processes to 1.")
    name = _device_name(device)
    precision = _native_precision(config, device) if hardware.precision == "auto" else hardware.precision
    same = previous if previous and (previous.device, previous.device_name) == (device, name) else None
    if (wants_compile := hardware.compile) == "auto":
        total_tokens = total_steps * config.train.step_tokens
        wants_compile = same.compile if same else _compile_repays(config, device, total_tokens)
    machine = Machine(
        device=device,
        device_name=name,
        processes=distributed.size,
        parallel=_parallel(config, device, distributed),
        threads=max(1, _DEFAULT_THREADS // distributed.local_size) if hardware.threads == "auto" else hardware.threads,
        precision=precision,
        micro_batch_rows=1,
        seq_len=seq_len,
        compile=wants_compile and _can_compile(device),
        deterministic=hardware.deterministic,
        torch_version=str(torch.__version__),
        milepost_version=importlib.metadata.version("milepost"),
        code_sha256=code_sha256(),
    )
    if (rows := hardware.micro_batch_rows) == "auto":
        alike = same and all(getattr(same, key) == getattr(machine, key) for key in _ROWS_DEPEND_ON)
        rows = same.micro_batch_rows if same and alike else _rows_that_fit(config, machine)
    return machine.replace(micro_batch_rows=min(rows, config.train.step_tokens // seq_len))


def _device_name(device: str) -> str:
    if device == "xla":
        return f"XLA {xla().runtime.device_type()}"
    return torch.cuda.get_device_name() if device == "cuda" else _processor()


def _native_precision(config: Config, device: str) -> Precision:
    if device == "cuda":
        # A T4 reports bf16 that it only emulates.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device == "cpu":
        # Its gain was measured from this width up. Narrower products have less to repay the conversions with.
        wide = not config.model.factory and config.model.hidden >= _CPU_BF16_HIDDEN
        return "bf16" if wide and torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if device == "xla" and _has_tpu() else "fp32"


def _gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def _parallel(config: Config, device: str, distributed: Distributed) -> Literal["ddp", "fsdp"] | None:
    if distributed.size == 1:
        return None
    if config.hardware.parallel != "auto":
        return config.hardware.parallel
    return "fsdp" if device == "cuda" and state_bytes(config.model) > 0.6 * _gpu_bytes() else "ddp"


def _rows_that_fit(config: Config, machine: Machine) -> int:
    """An estimate. If it is too high, the run halves it after running out of memory."""
    token_bytes, seq_len = activation_bytes_per_token(config, machine), machine.seq_len
    if machine.device == "cuda":
        state = state_bytes(config.model) // (machine.processes if machine.parallel == "fsdp" else 1)
        tokens = int(0.85 * _gpu_bytes() - state - 3e9) // token_bytes
    else:
        tokens = min(_CPU_MICRO_BATCH_TOKENS, _CPU_ACTIVATION_BYTES // token_bytes)
    rows = -(-config.train.step_tokens // (seq_len * machine.processes))
    passes = -(-rows // max(1, tokens // seq_len))
    return -(-rows // passes)


def _compile_repays(config: Config, device: str, total_tokens: int) -> bool:
    """By the whole run and never by what is left of it, so that a resume chooses the same."""
    if config.model.factory:
        return device == "cuda"  # its cost is unknown
    operations = total_tokens * flops_per_token(config.model, config.train.seq_len)
    return operations >= _OPERATIONS_THAT_REPAY_COMPILING.get(device, math.inf)


def _can_compile(device: str) -> bool:
    if device == "cuda":
        able = bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
        able &= torch.cuda.get_device_capability() >= (7, 0)
    else:
        able = device == "cpu" and bool(shutil.which(os.environ.get("CXX", "c++")))
    if not able:
        log.warning("There is no compiler for %s here, so the network runs uncompiled.", device)
    return able


def _processor() -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.processor() or platform.machine()
