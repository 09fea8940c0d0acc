"""Resolves the `auto` settings of `hardware` on this machine.

`detect` returns a `Machine`: the device, precision, threads, compilation, attention kernel, parallelism and micro-batch
size. Each of these can change the rounding of a step. So on the same hardware a resume repeats the earlier choices
instead of making them again, even if it could now do better.
"""

import hashlib
import importlib.metadata
import importlib.util
import itertools
import logging
import math
import os
import shutil

import torch

from ...core.config import Config
from ...core.errors import BadInputError
from ...core.fallbacks import ESTIMATE_ROWS
from ...core.records import Machine, Precision
from ...core.source_hash import code_sha256
from ..network.build import build_network
from ..network.interface import Network
from . import fast_paths, fp8, kernel_trial, memory
from .devices import device_name, gpu_bytes, peak_flops, start_device
from .distributed import SINGLE_PROCESS, Distributed

log = logging.getLogger(__name__)

_DEFAULT_THREADS = torch.get_num_threads()
# On a CPU, the gain from bf16 was measured from this width up. Narrower products have less to repay the casts with.
_CPU_BF16_MIN_WIDTH = 128
# The fields of `Machine`, besides activation checkpointing and attention, that change how much memory a row takes.
_MEMORY_DEPENDS_ON = ("device_name", "parallel", "precision", "seq_len", "processes", "compile")
# Compiling takes some 20 s, and saves a tenth or more. These are five minutes on two cores, or on a small GPU.
_FLOPS_THAT_REPAY_COMPILING = {"cpu": 4e13, "cuda": 3e15}
# torch.compile uses Triton, which needs a Volta card or a later one.
_TRITON_MIN_CAPABILITY = (7, 0)
# Docker gives /dev/shm only 64 MB by default, which is too little for NCCL's buffers.
_NCCL_SHARED_MEMORY_BYTES = 512 << 20


def detect(
    config: Config,
    previous: Machine | None = None,
    distributed: Distributed = SINGLE_PROCESS,
    total_steps: int = 0,
    source: bytes | None = None,
    *,
    trains: bool = True,
    life_seconds: float = 0.0,
) -> Machine:
    """Starts the device, and chooses how to train on it.

    On the hardware of `previous`, `auto` chooses what it chose then, which keeps a resume bitwise. `source` is the code
    of `model.factory`. With `trains=False` the model is only run forward, so no step has to fit a GPU.
    `life_seconds` is how long this machine is expected to last.
    """
    hardware = config.hardware
    network = build_network(config, "meta", source)
    device = start_device(hardware)
    if distributed.size > 1 and device not in ("cpu", "cuda"):
        raise BadInputError(f"Several processes cannot train on {device}.", "Set hardware.processes to 1.")
    name = device_name(device)
    if previous and (previous.device != device or previous.device_name != name):
        previous = None  # Choices that were made for other hardware are no guide.

    precision = _native_precision(network, device, name) if hardware.precision == "auto" else hardware.precision
    if precision == "fp8":
        fp8.require_support(network, device, name)
    fp8_failed = precision == "fp8" and _has_fp8_failed(previous)
    if fp8_failed:
        log.warning("fp8 has failed on this hardware and release of torch before, so the run goes on in bf16.")
    if precision == "fp8" and (fp8_failed or not trains):
        precision = "bf16"

    machine = first_choices(network, device, name, distributed.size, precision, total_steps, previous)
    machine = machine.replace(
        threads=max(1, _DEFAULT_THREADS // distributed.local_size) if hardware.threads == "auto" else hardware.threads,
        fp8_failed=fp8_failed,
        compile=machine.compile and _can_compile(device),
        failed_paths=previous.failed_paths if previous and previous.torch_version == machine.torch_version else (),
        network_sha256=hashlib.sha256(source).hexdigest() if source else None,
    )
    if machine.precision == "fp8" and not machine.compile:
        log.warning("Uncompiled, fp8 is several times slower than bf16. Compile, or set hardware.precision to auto.")
    machine = kernel_trial.choose_kernels(network, machine, previous, trains=trains)

    candidates = ways_to_train(network, machine, life_seconds, total_steps)
    as_before = [candidate for candidate in candidates if previous and has_same_memory_use(candidate, previous)]
    if previous and as_before:
        rows = previous.micro_batch_rows if hardware.micro_batch_rows == "auto" else hardware.micro_batch_rows
        machine = as_before[0].replace(micro_batch_rows=min(rows, config.train.step_tokens // machine.seq_len))
        if machine.micro_batch_rows != ESTIMATE_ROWS and rows == previous.micro_batch_rows:
            return machine
        candidates = [machine]  # Only the size of the micro-batch is open.
    if device == "cuda" and trains:
        return memory.fit_to_gpu(network, candidates, gpu_bytes())
    return memory.fit_to_host(network, candidates[0])


def first_choices(
    network: Network,
    device: str,
    name: str,
    processes: int,
    precision: Precision,
    total_steps: int,
    previous: Machine | None = None,
) -> Machine:
    """Makes the choices that need no device at hand, so that an estimate for another card can share them."""
    hardware = network.config.hardware
    train = network.config.train
    if hardware.compile != "auto":
        compiles = hardware.compile
    elif precision == "fp8":  # Uncompiled, its casts cost more than its products save.
        compiles = True
    elif previous:
        compiles = previous.compile
    else:
        compiles = _compile_repays(network, device, total_steps * train.step_tokens)
    seq_len = max(train.seq_lens)
    rows = ESTIMATE_ROWS if hardware.micro_batch_rows == "auto" else hardware.micro_batch_rows
    return Machine(
        device=device,
        device_name=name,
        processes=processes,
        threads=1,
        precision=precision,
        micro_batch_rows=min(rows, train.step_tokens // seq_len),
        seq_len=seq_len,
        compile=compiles,
        deterministic=hardware.deterministic,
        torch_version=str(torch.__version__),
        milepost_version=importlib.metadata.version("milepost"),
        code_sha256=code_sha256(),
    )


def _has_fp8_failed(previous: Machine | None) -> bool:
    """Another release of torch gets another chance."""
    return previous is not None and previous.fp8_failed and previous.torch_version == str(torch.__version__)


def ways_to_train(network: Network, machine: Machine, life_seconds: float, total_steps: int) -> list[Machine]:
    """Lists the ways to train that the settings leave open, each with its fast paths, the most memory first."""
    hardware = network.config.hardware
    parallel_choices: list[str | None]
    if machine.processes == 1:
        parallel_choices = [None]
    elif hardware.parallel == "auto":
        parallel_choices = ["ddp", "fsdp"]
    else:
        parallel_choices = [hardware.parallel]
    setting = hardware.activation_checkpointing
    checkpointing_choices = [False, True] if setting == "auto" else [setting]
    ways = [
        machine.replace(parallel=parallel, activation_checkpointing=checkpointing)
        for parallel, checkpointing in itertools.product(parallel_choices, checkpointing_choices)
    ]
    return [way.replace(fast_paths=fast_paths.choose(network, way, life_seconds, total_steps)) for way in ways]


def has_same_memory_use(machine: Machine, earlier: Machine) -> bool:
    """Says whether a row takes the same memory on both."""
    # Format 1 did not record activation checkpointing, and None matches either value.
    if earlier.activation_checkpointing not in (None, machine.activation_checkpointing):
        return False
    if earlier.attention_kernel not in (None, machine.attention_kernel):
        return False
    return all(getattr(machine, field) == getattr(earlier, field) for field in _MEMORY_DEPENDS_ON)


def _native_precision(network: Network, device: str, name: str) -> Precision:
    if device == "cuda":
        # A T4 reports bf16 that it only emulates.
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device == "cpu":
        is_wide = (network.width or 0) >= _CPU_BF16_MIN_WIDTH
        return "bf16" if is_wide and torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "bf16" if name == "XLA TPU" else "fp32"


def _compile_repays(network: Network, device: str, total_tokens: int) -> bool:
    """Judges by the whole run and never by what is left of it, so that a resume chooses the same."""
    flops_per_token = network.flops_per_token(network.config.train.seq_len)
    if flops_per_token is None:
        return device == "cuda"
    return total_tokens * flops_per_token >= _FLOPS_THAT_REPAY_COMPILING.get(device, math.inf)


def _can_compile(device: str) -> bool:
    if device == "cuda":
        has_toolchain = bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))
        can_compile = has_toolchain and torch.cuda.get_device_capability() >= _TRITON_MIN_CAPABILITY
    else:
        can_compile = device == "cpu" and bool(shutil.which(os.environ.get("CXX", "c++")))
    if not can_compile:
        log.warning("There is no compiler for %s here, so the network runs uncompiled.", device)
    return can_compile


def check_shared_memory(machine: Machine, distributed: Distributed) -> None:
    """Warns if /dev/shm is small, since GPUs without a direct link talk through it.

    It is not an error, because GPUs that have such a link need little.
    """
    if machine.device == "cuda" and distributed.local_size > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        free = shutil.disk_usage("/dev/shm").free
        if free < _NCCL_SHARED_MEMORY_BYTES:
            log.warning(
                "/dev/shm has only %d MB free, and NCCL may fail for want of it. Start Docker with --shm-size=1g.",
                free >> 20,
            )


def model_flops_utilisation(network: Network, machine: Machine, seq_len: int, tokens_per_second: float) -> float | None:
    """Returns the MFU, or None if it is unknown. It is a share of the bf16 peak, in fp8 too, so fp32 has none."""
    peak = peak_flops(machine.device_name)
    if not peak or machine.precision == "fp32":
        return None
    flops_per_token = network.flops_per_token(seq_len)
    if not flops_per_token:
        return None
    return round(tokens_per_second * flops_per_token / (peak * machine.processes), 4)
