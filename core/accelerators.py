"""Finds the GPUs and TPUs that a machine has, whether or not their drivers work.

torch reports a GPU with a broken driver as no GPU at all. This looks at Linux's PCI devices and device files instead,
so that such a machine gives an error and does not train on its CPU. On other systems it finds nothing.
"""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")

# PCI vendor ids.
_NVIDIA = "0x10de"
_AMD = "0x1002"
_GOOGLE = "0x1ae0"
# Google's other PCI devices, such as its network cards, are not TPUs.
_TPU_DEVICE_IDS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
# The starts of PCI class codes. AMD's list leaves out plain VGA, which is also the graphics built into a CPU.
_DISPLAY_CLASS = "0x03"
_AMD_COMPUTE_CLASSES = ("0x0380", "0x1200")

# Setting either variable to one of these values hides all GPUs.
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_DEVICES = ("", "-1", "NoDevFiles")


class _PciDevice(NamedTuple):
    vendor_id: str
    device_id: str
    class_code: str

    @property
    def is_gpu(self) -> bool:
        if self.vendor_id == _NVIDIA:
            return self.class_code.startswith(_DISPLAY_CLASS)
        return self.vendor_id == _AMD and self.class_code.startswith(_AMD_COMPUTE_CLASSES)


def _pci_devices() -> list[_PciDevice]:
    devices = []
    for folder in ROOT.glob("sys/bus/pci/devices/*"):
        ids = [(folder / name).read_text().strip() for name in ("vendor", "device", "class")]
        devices.append(_PciDevice(*ids))
    return devices


def _has_nvidia_device_file() -> bool:
    return any(ROOT.glob("dev/nvidia[0-9]*"))


def has_gpu_driver() -> bool:
    """Looks for the device file of NVIDIA's driver, of ROCm (`kfd`) or of WSL (`dxg`)."""
    return _has_nvidia_device_file() or (ROOT / "dev/kfd").exists() or (ROOT / "dev/dxg").exists()


def has_gpu() -> bool:
    """Says whether there is a GPU for training that nobody has hidden. The graphics of a CPU do not count."""
    if any(os.environ.get(name) in _NO_DEVICES for name in _VISIBILITY_VARIABLES):
        return False
    if "SLURM_JOB_ID" in os.environ and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return False  # The node's GPUs belong to other jobs.
    return _has_nvidia_device_file() or any(device.is_gpu for device in _pci_devices())


def has_tpu() -> bool:
    return any(device.vendor_id == _GOOGLE and device.device_id in _TPU_DEVICE_IDS for device in _pci_devices())
