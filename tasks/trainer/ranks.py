"""How many trainer processes there are, and how they find each other. This needs no torch."""

import logging
import socket
import subprocess
import sys

from ...core.accelerators import has_gpu_driver
from ...core.config import Hardware

log = logging.getLogger(__name__)

LISTENER = "MILEPOST_RENDEZVOUS_FD"


def gpu_count(hardware: Hardware) -> int:
    """Returns the number of GPUs that these settings would train on."""
    if hardware.device not in ("auto", "cuda") or not has_gpu_driver():
        return 0
    count = subprocess.run(
        [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"], capture_output=True, text=True
    )
    return int(count.stdout.strip() or 0)


def local_processes(hardware: Hardware) -> int:
    """A number that was stored on a larger machine is lowered, since NCCL cannot share a GPU."""
    gpus = 0 if hardware.processes == 1 else gpu_count(hardware)
    if hardware.processes == "auto":
        return max(1, gpus)
    if 0 < gpus < hardware.processes:
        log.warning(
            "hardware.processes is %d, and this machine has GPUs for %d. Using those.", hardware.processes, gpus
        )
        return gpus
    return hardware.processes


def environment_of(rank: int, size: int, listener: socket.socket | None) -> dict[str, str]:
    """torchrun's variables, for the ranks on this machine. Their traffic stays on loopback."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    if not listener:
        return {name: str(number) for name, number in numbers.items()}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    numbers |= {"MASTER_PORT": listener.getsockname()[1], LISTENER: listener.fileno()}
    addresses = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {name: str(number) for name, number in numbers.items()} | addresses
