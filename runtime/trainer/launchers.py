"""Says how many trainer processes there are, and which rank each has. This needs no torch.

On one machine Milepost starts the ranks itself, one for each GPU. Across machines a launcher does, torchrun or srun,
and starts the whole command once for each rank. Either way a rank learns its place from torchrun's variables.
"""

import logging
import os
import re
import socket
import subprocess
import sys

from ...core.config import Hardware
from ...core.host import has_gpu_driver

log = logging.getLogger(__name__)

LISTENER = "MILEPOST_RENDEZVOUS_FD"
"""Among ranks that Milepost starts, this gives the socket on which the first waits for the others."""
TARGET = "MILEPOST_SRUN_TARGET"
"""Under srun, this says what the task was asked to do. Tasks that were meant to be separate runs must not join."""

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Under srun the ranks derive their port from the job's id. This range lies below the ports that Linux hands out.
_FIRST_PORT = 20_000
_PORTS = 10_000
# Jobs with neighbouring ids get ports this far apart, so that each of their steps has its own.
_PORTS_PER_JOB = 16


def launcher_variables() -> dict[str, str]:
    """Returns this rank's place in torchrun's variables, or nothing if it is alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        if int(os.environ["WORLD_SIZE"]) > 1:
            return {name: os.environ[name] for name in _TORCHRUN}
        return {}
    # sbatch sets SLURM_NTASKS too, for a script that runs once. Only srun makes a step.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return _from_slurm()
    return {}


def has_launcher() -> bool:
    return bool(launcher_variables())


def is_follower() -> bool:
    """Of a launcher's processes only the first talks to the ledger and to Prefect."""
    return launcher_variables().get("RANK", "0") != "0"


def note_target(*request: object) -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ and has_launcher():
        os.environ[TARGET] = repr(request)


def _from_slurm() -> dict[str, str]:
    slurm = {name.removeprefix("SLURM_"): value for name, value in os.environ.items() if name.startswith("SLURM_")}
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm["STEP_TASKS_PER_NODE"])  # As in `8(x3),4`.
    tasks_by_node = [count for count, times in counts for _ in range(int(times or 1))]
    first_host = re.sub(r"\[([^],-]+)[^]]*\]", r"\1", slurm["STEP_NODELIST"]).partition(",")[0]  # As in `n[07-09],m`.
    port = _FIRST_PORT + (int(slurm["JOB_ID"]) * _PORTS_PER_JOB + int(slurm["STEP_ID"])) % _PORTS
    sees_one_gpu = slurm.get("GPUS_PER_TASK", "").rpartition(":")[2] == "1"
    return {
        "RANK": slurm["PROCID"],
        "WORLD_SIZE": slurm["STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if sees_one_gpu else slurm["LOCALID"],
        "LOCAL_WORLD_SIZE": "1" if sees_one_gpu else tasks_by_node[int(slurm["NODEID"])],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_host),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
    }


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
