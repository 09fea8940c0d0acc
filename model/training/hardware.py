"""Makes the choices that `auto` stands for, on this machine."""

import hashlib
import importlib.metadata
import importlib.util
import logging
import math
import os
import shutil

import torch

from ...core.code import code_sha256
from ...core.config import Config, Hardware
from ...core.errors import BadInputError
from ...core.fallbacks import FIT_AGAIN
from ...core.records import Machine, Precision
from ..network.build import build_network
from ..network.interface import Network
from . import memory
from .devices import device_name, gpu_bytes, peak_flops, start_device
from .distributed import ALONE, Distributed

log = logging.getLogger(__name__)

_DEFAULT_THREADS = torch.get_num_threads()
_CPU_BF16_HIDDEN = 128
_MEMORY_DEPENDS_ON = ("device_name", "parallel", "precision", "seq_len", "processes", "compile")
# Compiling takes some 20 s, and saves a tenth or more. These are five minutes on two cores, or on a small GPU.
_OPERATIONS_THAT_REPAY_COMPILING = {"cpu": 4e13, "cuda": 3e15}
_NCCL_SHARED_MEMORY_BYTES = 1 << 29


def detect(
    config: Config,
    previous: Machine | None = None,
    distributed: Distributed = ALONE,
    total_steps: int = 0,
    source: bytes | None = None,
    *,
    trains: bool = True,
) -> Machine:
    """On the hardware of `previous`, `auto` chooses what it chose then, which keeps a resume bitwise."""
    hardware, seq_len, network = config.hardware, max(config.train.seq_lens), build_network(config, "meta", source)
    device = start_device(hardware)
    if distributed.size > 1 and device not in ("cpu", "cuda"):
        raise BadInputError(f"Several processes cannot train on {device}.", "Set hardware.processes to 1.")
    name = device_name(device)
    same = previous if previous and (previous.device, previous.device_name) == (device, name) else None
    if (wants_compile := hardware.compile) == "auto":
        total_tokens = total_steps * config.train.step_tokens
        wants_compile = same.compile if same else _compile_repays(network, device, total_tokens)
    rows = FIT_AGAIN if hardware.micro_batch_rows == "auto" else hardware.micro_batch_rows
    batch_rows = config.train.step_tokens // seq_len
    machine = Machine(
        device=device,
        device_name=name,
        processes=distributed.size,
        threads=max(1, _DEFAULT_THREADS // distributed.local_size) if hardware.threads == "auto" else hardware.threads,
        precision=_native_precision(network, device, name) if hardware.precision == "auto" else hardware.precision,
        micro_batch_rows=min(rows, batch_rows),
        seq_len=seq_len,
        compile=wants_compile and _can_compile(device),
        deterministic=hardware.deterministic,
        torch_version=str(torch.__version__),
        milepost_version=importlib.metadata.version("milepost"),
        code_sha256=code_sha256(),
        network_sha256=hashlib.sha256(source).hexdigest() if source else None,
    )
    candidates = _candidates(machine, hardware)
    if same and (kept := next(filter(lambda candidate: has_same_plan(candidate, same), candidates), None)):
        candidates = [kept.replace(micro_batch_rows=min(rows or same.micro_batch_rows, batch_rows))]
        if candidates[0].micro_batch_rows and rows in (FIT_AGAIN, same.micro_batch_rows):
            return candidates[0]
    if device == "cuda" and trains:
        return memory.fit_to_gpu(network, candidates, gpu_bytes())
    return memory.fit_to_host(network, candidates[0])


def _candidates(machine: Machine, hardware: Hardware) -> list[Machine]:
    """Lists the ways to train that the settings leave open, from the most memory to the least."""
    wrappers = ("ddp", "fsdp") if hardware.parallel == "auto" else (hardware.parallel,)
    switch = hardware.activation_checkpointing
    return [
        machine.replace(parallel=parallel, activation_checkpointing=recomputes)
        for parallel in (wrappers if machine.processes > 1 else (None,))
        for recomputes in ((False, True) if switch == "auto" else (switch,))
    ]


def has_same_plan(machine: Machine, earlier: Machine) -> bool:
    """Says whether a row takes the same memory on both. An old record leaves activation checkpointing open."""
    recomputes_alike = earlier.activation_checkpointing in (None, machine.activation_checkpointing)
    return recomputes_alike and all(getattr(machine, key) == getattr(earlier, key) for key in _MEMORY_DEPENDS_ON)


def _native_precision(network: Network, device: str, name: str) -> Precision:
    if device == "cuda":
        # A T4 reports bf16 that it only emulates.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device == "cpu":
        # Its gain was measured from this width up. Narrower products have less to repay the conversions with.
        wide = (network.width or 0) >= _CPU_BF16_HIDDEN
        return "bf16" if wide and torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if name == "XLA TPU" else "fp32"


def _compile_repays(network: Network, device: str, total_tokens: int) -> bool:
    """This goes by the whole run and never by what is left of it, so that a resume chooses the same."""
    if (flops := network.flops_per_token(network.config.train.seq_len)) is None:
        return device == "cuda"
    return total_tokens * flops >= _OPERATIONS_THAT_REPAY_COMPILING.get(device, math.inf)


def _can_compile(device: str) -> bool:
    if device == "cuda":
        able = bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
        able &= torch.cuda.get_device_capability() >= (7, 0)
    else:
        able = device == "cpu" and bool(shutil.which(os.environ.get("CXX", "c++")))
    if not able:
        log.warning("There is no compiler for %s here, so the network runs uncompiled.", device)
    return able


def check_shared_memory(machine: Machine, distributed: Distributed) -> None:
    """GPUs without a direct link talk through /dev/shm. It is no refusal, since those with one need little."""
    if machine.device == "cuda" and distributed.local_size > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        free = shutil.disk_usage("/dev/shm").free
        if free < _NCCL_SHARED_MEMORY_BYTES:
            log.warning(
                "/dev/shm has only %d MB free, and NCCL may fail for want of it. Start Docker with --shm-size=1g.",
                free >> 20,
            )


def model_flops_utilisation(network: Network, machine: Machine, seq_len: int, tokens_per_second: float) -> float | None:
    peak = peak_flops(machine.device_name)
    if not peak or machine.precision == "fp32" or not (flops := network.flops_per_token(seq_len)):
        return None
    return round(tokens_per_second * flops / (peak * machine.processes), 4)
