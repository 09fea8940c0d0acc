"""Chooses the device and starts it. An accelerator that is present and does not start is an error."""

import functools
import importlib.util
import os
import platform
import re
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from ...core import accelerators
from ...core.config import Hardware
from ...core.errors import BadInputError, DeviceError
from .runtime import xla

_ON_THE_CPU = "To use the CPU instead, set hardware.device=cpu."
# These are dense half-precision TFLOPS with fp32 sums, from the makers' data sheets. The first match counts.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H[12]00 NVL": 835,
    "H100|G?H200": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "A10G": 70,
    "A10": 125,
    "V100S?": 125,
    "T4": 65,
    "RTX 5090$": 209.5,
    "RTX 4090$": 165.2,
    "RTX 3090 Ti$": 80,
    "RTX 3090$": 71,
}


def start_device(hardware: Hardware) -> str:
    """Returns the kind of device, which is then ready for this rank."""
    wanted = hardware.device
    if wanted == "xla" or (wanted == "auto" and accelerators.has_tpu()):
        _start_xla(must_be_tpu=wanted == "auto")
        return "xla"
    if wanted in ("auto", "cuda") and _start_cuda():
        return "cuda"
    if wanted in ("auto", "mps") and torch.backends.mps.is_available():
        return "mps"
    if wanted in ("auto", "cpu"):
        return "cpu"
    raise BadInputError(
        f"hardware.device is {wanted}, but torch finds no such device here.",
        "Use what this machine has with --set hardware.device=auto.",
    )


def _start_xla(*, must_be_tpu: bool) -> None:
    if must_be_tpu and not all(map(importlib.util.find_spec, ("torch_xla", "libtpu"))):
        raise DeviceError(
            "This machine has a TPU, but torch_xla or libtpu is not installed.",
            f"Install both from a clone of Milepost: pip install '.[xla]'. {_ON_THE_CPU}",
        )
    if (kind := xla().runtime.device_type()) != "TPU" and must_be_tpu:
        raise DeviceError(f"This machine has a TPU, but XLA chose {kind}.", f"Set PJRT_DEVICE=TPU. {_ON_THE_CPU}")


def _start_cuda() -> bool:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        if accelerators.has_gpu():
            raise _not_started([str(complaint.message) for complaint in complaints])
        return False
    if (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > (count := torch.cuda.device_count()):
        raise BadInputError(
            f"{ranks} processes were started on a machine that has GPUs for {count}.",
            f"Give torchrun --nproc-per-node {count}, or srun --ntasks-per-node {count}.",
        )
    try:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        no_kernels = "no kernel image" in str(error) or "invalid device function" in str(error)
        built_for = f"Install a build of torch for this card. This one is for {', '.join(torch.cuda.get_arch_list())}."
        raise DeviceError(
            f"The GPU cannot run torch {torch.__version__}: {str(error).splitlines()[0]}",
            f"{built_for if no_kernels else 'See whether nvidia-smi finds it sound and free.'} {_ON_THE_CPU}",
        ) from None
    return True


def _not_started(complaints: list[str]) -> DeviceError:
    if not (torch.version.cuda or torch.version.hip):
        cause, remedy = f"torch {torch.__version__} is built for the CPU alone.", "Install a build of torch for it."
    elif not accelerators.has_gpu_driver():
        cause = "its driver is not loaded, or this container was not given it."
        remedy = "Install the driver or wait for it, and start Docker with --gpus all."
    else:
        cause = " ".join(complaints) or f"torch {torch.__version__} does not find it."
        remedy = "Update the driver, or install a build of torch for the CUDA version that nvidia-smi shows."
    return DeviceError(f"This machine has a GPU, but it does not start: {cause}", f"{remedy} {_ON_THE_CPU}")


def device_name(device: str) -> str:
    if device == "xla":
        return f"XLA {xla().runtime.device_type()}"
    if device == "cuda":
        return torch.cuda.get_device_name()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.processor() or platform.machine()


def gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


@functools.cache
def peak_flops(name: str) -> float | None:
    return next((peak * 1e12 for card, peak in _PEAK_TFLOPS.items() if re.search(rf"\b({card})\b", name)), None)
