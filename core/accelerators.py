"""Finds the accelerators that a machine has, whether or not their drivers work. This needs no torch."""

import os
from pathlib import Path

ROOT = Path("/")

_NVIDIA, _AMD, _GOOGLE = "0x10de", "0x1002", "0x1ae0"
_TPU_DEVICES = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
_DISPLAY_CLASS, _AMD_COMPUTE_CLASSES = "0x03", ("0x0380", "0x1200")


def _pci_devices() -> list[tuple[str, ...]]:
    folders = ROOT.glob("sys/bus/pci/devices/*")
    return [tuple((folder / name).read_text().strip() for name in ("vendor", "device", "class")) for folder in folders]


def has_gpu_driver() -> bool:
    """NVIDIA's driver, ROCm's and that of WSL each have a device file."""
    return any(ROOT.glob("dev/nvidia[0-9]*")) or any((ROOT / "dev" / name).exists() for name in ("kfd", "dxg"))


def has_gpu() -> bool:
    """Says whether there is a GPU for training that nobody has hidden. The graphics of a CPU do not count."""
    hiding = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    if any(os.environ.get(name) in ("", "-1", "NoDevFiles") for name in hiding):
        return False
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return False  # The node's GPUs belong to other jobs.
    return any(ROOT.glob("dev/nvidia[0-9]*")) or any(
        (vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS)) or (vendor == _AMD and kind[:6] in _AMD_COMPUTE_CLASSES)
        for vendor, _, kind in _pci_devices()
    )


def has_tpu() -> bool:
    return any(vendor == _GOOGLE and device in _TPU_DEVICES for vendor, device, _ in _pci_devices())
