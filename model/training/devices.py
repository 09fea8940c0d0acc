"""Chooses the device to train on, and starts it.

`auto` prefers a TPU, then CUDA, then Apple's MPS, then the CPU. With a broken driver torch just reports no GPU, and a
rented machine would then train on its CPU unnoticed. So an accelerator that is present and does not start is an error,
with a guess at the cause.
"""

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

_CPU_REMEDY = "To use the CPU instead, set hardware.device=cpu."
# Dense half-precision TFLOPS with fp32 accumulation, from the makers' data sheets. Each key is a regular expression for
# the device's name, and the first that matches counts.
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
    """Starts this rank's device, and returns its kind: xla, cuda, mps or cpu."""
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
    if must_be_tpu and not (importlib.util.find_spec("torch_xla") and importlib.util.find_spec("libtpu")):
        raise DeviceError(
            "This machine has a TPU, but torch_xla or libtpu is not installed.",
            f"Install both from a clone of Milepost: pip install '.[xla]'. {_CPU_REMEDY}",
        )
    kind = xla().runtime.device_type()
    if must_be_tpu and kind != "TPU":
        raise DeviceError(f"This machine has a TPU, but XLA chose {kind}.", f"Set PJRT_DEVICE=TPU. {_CPU_REMEDY}")


def _start_cuda() -> bool:
    """Returns False if the machine has no GPU."""
    # torch gives its reason for finding no GPU only as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        if accelerators.has_gpu():
            raise _gpu_not_found_error([str(warning.message) for warning in caught])
        return False
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = torch.cuda.device_count()
    if ranks > gpus:
        raise BadInputError(
            f"{ranks} processes were started on a machine that has GPUs for {gpus}.",
            f"Give torchrun --nproc-per-node {gpus}, or srun --ntasks-per-node {gpus}.",
        )
    try:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        torch.ones(1, device="cuda").add_(1).item()  # Only running a kernel shows that this build suits the card.
    except RuntimeError as error:
        raise _kernel_failed_error(str(error)) from None
    return True


def _kernel_failed_error(message: str) -> DeviceError:
    if "no kernel image" in message or "invalid device function" in message:
        remedy = f"Install a build of torch for this card. This one is for {', '.join(torch.cuda.get_arch_list())}."
    else:
        remedy = "See whether nvidia-smi finds it sound and free."
    cause = f"The GPU cannot run torch {torch.__version__}: {message.splitlines()[0]}"
    return DeviceError(cause, f"{remedy} {_CPU_REMEDY}")


def _gpu_not_found_error(torch_warnings: list[str]) -> DeviceError:
    if not (torch.version.cuda or torch.version.hip):
        cause = f"torch {torch.__version__} is built for the CPU alone."
        remedy = "Install a build of torch for it."
    elif not accelerators.has_gpu_driver():
        cause = "its driver is not loaded, or this container was not given it."
        remedy = "Install the driver or wait for it, and start Docker with --gpus all."
    else:
        cause = " ".join(torch_warnings) or f"torch {torch.__version__} does not find it."
        remedy = "Update the driver, or install a build of torch for the CUDA version that nvidia-smi shows."
    return DeviceError(f"This machine has a GPU, but it does not start: {cause}", f"{remedy} {_CPU_REMEDY}")


def device_name(device: str) -> str:
    if device == "xla":
        return f"XLA {xla().runtime.device_type()}"
    if device == "cuda":
        return torch.cuda.get_device_name()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
                return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
    return platform.processor() or platform.machine()


def gpu_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)


@functools.cache
def peak_flops(name: str) -> float | None:
    """Returns the peak half-precision FLOPS of the device with this name, or None if it is not in the table."""
    for pattern, tflops in _PEAK_TFLOPS.items():
        if re.search(rf"\b({pattern})\b", name):
            return tflops * 1e12
    return None
