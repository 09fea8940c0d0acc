"""Injects a fault into a real trainer process. Python imports this at start-up when its folder is on PYTHONPATH."""

import json
import os
import sys
import time
from pathlib import Path


def inject(kind, folder, step=None, times=10**6, rank="0"):
    from milepost.model.training.trainer import Trainer
    from milepost.runtime.trainer import rendezvous, worker
    from milepost.storage.store.store import Store, open_store

    real_step, real_put, real_fetch = Trainer.step, Store.put, Store.fetch

    def strikes():
        count = len(list(Path(folder).glob("struck-*")))
        if count >= times or os.environ.get("RANK", "0") != rank:
            return False
        Path(folder, f"struck-{count}").touch()
        return True

    def wait_for_go():
        while not Path(folder, "go").exists():
            time.sleep(0.02)

    def faulty_step(trainer, number, *arguments, **options):
        if kind == "out of memory" and trainer.machine.micro_batch_rows > 1:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        if number == step and strikes():
            wait_for_go() if kind == "wait" else os._exit(3)
        return real_step(trainer, number, *arguments, **options)

    def faulty_put(store, path, data):
        if kind.endswith("in upload") and "optimizer" in path and strikes():
            wait_for_go() if kind == "wait in upload" else os._exit(3)
        return real_put(store, path, data)

    def noting_fetch(store, file):
        with Path(folder, "fetched").open("a") as log:
            print(file.path, file=log)
        return real_fetch(store, file)

    Trainer.step, Store.put = faulty_step, faulty_put
    if kind == "short silence":
        rendezvous.SILENCE_SECONDS = 8
    if kind == "note fetches":
        Store.fetch = noting_fetch
    if kind == "no folder" and os.environ["RANK"] == rank:
        worker.open_store = lambda _, retry_seconds: open_store(f"{folder}/not-mounted", retry_seconds)


# Under a launcher, the command itself is the trainer of a later rank.
if (
    "milepost.runtime.trainer.process" in sys.orig_argv
    or os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0"
):
    inject(**json.loads(os.environ["TRAINER_FAULT"]))
