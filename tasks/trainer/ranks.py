"""How many trainer processes there are, and how they find each other. This needs no torch."""

import glob
import os
import socket
import subprocess
import sys

from ...core.config import Hardware

LISTENER = "MILEPOST_RENDEZVOUS_FD"


def launched_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def is_follower() -> bool:
    """Of torchrun's processes only the first talks to the ledger and to Prefect."""
    return launched_by_torchrun() and os.environ["RANK"] != "0"


def local_processes(hardware: Hardware) -> int:
    if hardware.processes != "auto":
        return hardware.processes
    if hardware.device not in ("auto", "cuda") or not (glob.glob("/dev/nvidia[0-9]*") or os.path.exists("/dev/kfd")):
        return 1
    count = subprocess.run(
        [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"], capture_output=True, text=True
    )
    return max(1, int(count.stdout.strip() or 1))


def environment_of(rank: int, size: int, listener: socket.socket | None) -> dict[str, str]:
    """torchrun's variables, for the ranks on this machine. Their traffic stays on loopback."""
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    if not listener:
        return {name: str(number) for name, number in numbers.items()}
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    numbers |= {"MASTER_PORT": listener.getsockname()[1], LISTENER: listener.fileno()}
    addresses = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {name: str(number) for name, number in numbers.items()} | addresses
