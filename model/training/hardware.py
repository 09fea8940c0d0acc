"""Detects the device, and fits precision and micro-batch to it."""

import hashlib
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
from ..network.build import build_network
from ..network.interface import Network
from .distributed import ALONE, Distributed
from .runtime import xla

log = logging.getLogger(__name__)

_DEFAULT_THREADS = torch.get_num_threads()
_CPU_ACTIVATION_BYTES = 1 << 30
_CPU_MICRO_BATCH_TOKENS = 4096
_CPU_BF16_HIDDEN = 128
_ROWS_DEPEND_ON = ("precision", "seq_len", "processes", "parallel", "compile")
# Compiling takes some 20 s, and saves a tenth or more. These are five minutes on two cores, or on a small GPU.
_OPERATIONS_THAT_REPAY_COMPILING = {"cpu": 4e13, "cuda": 3e15}
# A parameter has a weight, a gradient, two moments and a half-precision copy.
_BYTES_PER_PARAMETER = 18
# These are dense half-precision TFLOPS from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "V100": 125, "Tesla T4": 65}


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
    config: Config,
    previous: Machine | None = None,
    distributed: Distributed = ALONE,
    total_steps: int = 0,
    source: bytes | None = None,
) -> Machine:
    """On the hardware of `previous`, `auto` chooses what it chose then, which keeps a resume bitwise."""
    hardware, seq_len, network = config.hardware, max(config.train.seq_lens), build_network(config, "meta", source)
    device = choose_device(hardware)
    if distributed.size > 1 and device not in ("cpu", "cuda"):
        raise BadInputError(f"Several processes cannot train on {device}.", "Set hardware.processes to 1.")
    name = _device_name(device)
    precision = _native_precision(network, device) if hardware.precision == "auto" else hardware.precision
    same = previous if previous and (previous.device, previous.device_name) == (device, name) else None
    if (wants_compile := hardware.compile) == "auto":
        total_tokens = total_steps * config.train.step_tokens
        wants_compile = same.compile if same else _compile_repays(network, device, total_tokens)
    machine = Machine(
        device=device,
        device_name=name,
        processes=distributed.size,
        parallel=_parallel(network, device, distributed),
        threads=max(1, _DEFAULT_THREADS // distributed.local_size) if hardware.threads == "auto" else hardware.threads,
        precision=precision,
        micro_batch_rows=1,
        seq_len=seq_len,
        compile=wants_compile and _can_compile(device),
        deterministic=hardware.deterministic,
        torch_version=str(torch.__version__),
        milepost_version=importlib.metadata.version("milepost"),
        code_sha256=code_sha256(),
        network_sha256=hashlib.sha256(source).hexdigest() if source else None,
    )
    if (rows := hardware.micro_batch_rows) == "auto":
        alike = same and all(getattr(same, key) == getattr(machine, key) for key in _ROWS_DEPEND_ON)
        rows = same.micro_batch_rows if same and alike else _rows_that_fit(network, machine)
    return machine.replace(micro_batch_rows=min(rows, config.train.step_tokens // seq_len))


def _device_name(device: str) -> str:
    if device == "xla":
        return f"XLA {xla().runtime.device_type()}"
    return torch.cuda.get_device_name() if device == "cuda" else _processor()


def _native_precision(network: Network, device: str) -> Precision:
    if device == "cuda":
        # A T4 reports bf16 that it only emulates.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device == "cpu":
        # Its gain was measured from this width up. Narrower products have less to repay the conversions with.
        wide = (network.width or 0) >= _CPU_BF16_HIDDEN
        return "bf16" if wide and torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if device == "xla" and _has_tpu() else "fp32"


def _gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


def _parallel(network: Network, device: str, distributed: Distributed) -> Literal["ddp", "fsdp"] | None:
    if distributed.size == 1:
        return None
    if network.config.hardware.parallel != "auto":
        return network.config.hardware.parallel
    too_large = device == "cuda" and _BYTES_PER_PARAMETER * network.parameter_count > 0.6 * _gpu_bytes()
    return "fsdp" if too_large else "ddp"


def _rows_that_fit(network: Network, machine: Machine) -> int:
    """An estimate. If it is too high, the run halves it after running out of memory."""
    token_bytes, seq_len = network.activation_bytes_per_token(machine), machine.seq_len
    if machine.device == "cuda":
        shards = machine.processes if machine.parallel == "fsdp" else 1
        state = _BYTES_PER_PARAMETER * network.parameter_count // shards
        tokens = int(0.85 * _gpu_bytes() - state - 3e9) // token_bytes
    else:
        tokens = min(_CPU_MICRO_BATCH_TOKENS, _CPU_ACTIVATION_BYTES // token_bytes)
    rows = -(-network.config.train.step_tokens // (seq_len * machine.processes))
    micro_batches = -(-rows // max(1, tokens // seq_len))
    return -(-rows // micro_batches)


def _compile_repays(network: Network, device: str, total_tokens: int) -> bool:
    """By the whole run and never by what is left of it, so that a resume chooses the same."""
    if (flops := network.flops_per_token(network.config.train.seq_len)) is None:
        return device == "cuda"
    return total_tokens * flops >= _OPERATIONS_THAT_REPAY_COMPILING.get(device, math.inf)


def model_flops_utilisation(network: Network, machine: Machine, seq_len: int, tokens_per_second: float) -> float | None:
    peak = next((tflops for name, tflops in _PEAK_TFLOPS.items() if name in machine.device_name), None)
    if not peak or machine.precision == "fp32" or not (flops := network.flops_per_token(seq_len)):
        return None
    return round(tokens_per_second * flops / (peak * 1e12 * machine.processes), 4)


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
