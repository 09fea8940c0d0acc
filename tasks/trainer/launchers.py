"""Recognises a process that torchrun or srun started as one rank of several. This needs no torch."""

import os
import re

TARGET = "MILEPOST_SRUN_TARGET"
"""Under srun, this says what the task was asked to do. Tasks that were meant to be separate runs must not join."""

_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_FIRST_PORT, _PORTS = 20_000, 10_000  # These lie below the ports that Linux hands out.


def launcher_variables() -> dict[str, str]:
    """Returns this rank's place in torchrun's variables, or nothing if it is alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return {name: os.environ[name] for name in _TORCHRUN} if int(os.environ["WORLD_SIZE"]) > 1 else {}
    # sbatch sets SLURM_NTASKS too, for a script that runs once. Only srun makes a step.
    return _from_slurm() if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else {}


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
    tasks = [count for count, times in counts for _ in range(int(times or 1))][int(slurm["NODEID"])]
    first_host = re.sub(r"\[([^],-]+)[^]]*\]", r"\1", slurm["STEP_NODELIST"]).partition(",")[0]  # As in `n[07-09],m`.
    port = _FIRST_PORT + (int(slurm["JOB_ID"]) * 16 + int(slurm["STEP_ID"])) % _PORTS
    sees_one_gpu = slurm.get("GPUS_PER_TASK", "").rpartition(":")[2] == "1"
    return {
        "RANK": slurm["PROCID"],
        "WORLD_SIZE": slurm["STEP_NUM_TASKS"],
        "LOCAL_RANK": "0" if sees_one_gpu else slurm["LOCALID"],
        "LOCAL_WORLD_SIZE": "1" if sees_one_gpu else tasks,
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_host),
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
    }
