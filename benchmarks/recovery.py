"""Makes a `nano` run diverge in two ways, and compares its recovery with a healthy run and with training on.

    python benchmarks/recovery.py PLAY NEW_FOLDER

Each recovered run is trained twice: unbroken in one chunk, and in short chunks with SIGKILLs at random moments.
"""

import json
import os
import random
import signal
import subprocess
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from corpora import characters
from measuring import MILEPOST, prefect_running

from milepost import api
from milepost.core.config.loading import nest
from milepost.core.presets import SIZES, optimizer_for

STEPS = 400
JUNK_STEPS = range(121, 241)
RATE_FACTOR = 300
"""The rising rate would reach this many times the default, after four fifths of the run."""
STEPS_BETWEEN_KILLS = (40, 220)


def write_config(folder: Path, name: str, settings: dict[str, Any]) -> Path:
    path = folder / f"{name}.json"
    path.write_text(json.dumps(nest(settings | {"run": str(folder / name)})))
    return path


def with_junk(healthy: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Overwrites the rows that JUNK_STEPS take with random characters. The order depends only on the file's size."""
    clean = Path(settings["data"]["train"]["path"])
    ids = np.fromfile(clean, "<u2")
    seq_len = settings["train.seq_len"]
    starts = {ids[start : start + seq_len].tobytes(): start for start in range(0, len(ids), seq_len)}
    chance = np.random.default_rng(0)
    for step in JUNK_STEPS:
        for row in api.batch(healthy, step).rows:
            start = starts[np.array(row[:seq_len], "<u2").tobytes()]
            ids[start : start + seq_len] = chance.integers(settings["model.vocab_size"], size=seq_len)
    ids.tofile(path := clean.with_name("junk.bin"))
    return {"data": settings["data"] | {"train": {"path": str(path), "dtype": "uint16"}}}


def rising_rate() -> dict[str, Any]:
    defaults = optimizer_for("muon", SIZES["nano"].hidden)
    rates = {key: RATE_FACTOR * value for key, value in defaults.items() if key.endswith("lr")}
    return {"train.optimizer": {"name": "muon"} | rates, "train.schedule.warmup_steps": STEPS * 4 // 5}


def train_with_kills(config: Path, chance: random.Random) -> int:
    """Returns the number of kills."""
    kills = 0
    while True:
        steps_left = chance.randrange(*STEPS_BETWEEN_KILLS)
        command = [*MILEPOST, "train", str(config), "--set", "log.every_seconds=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
            assert process.stderr
            for line in process.stderr:
                steps_left -= f"/{STEPS} " in line
                if not steps_left:
                    os.killpg(process.pid, signal.SIGKILL)
                    break
        if process.returncode != -signal.SIGKILL:
            return kills
        kills += 1


def main(play: Path, folder: Path) -> None:
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "ERROR")
    (folder := folder.absolute()).mkdir(parents=True, exist_ok=True)
    shared = characters(play, folder, tuning=False)
    shared |= {"model.size": "nano", "train.steps": STEPS, "train.batch_tokens": 512, "train.on_divergence": "recover"}
    shared |= {"evaluate.every_steps": STEPS}
    with prefect_running():
        healthy = write_config(folder, "healthy", shared)
        print(f"healthy: {api.train(healthy).status.validation_loss:.3f}", flush=True)
        for name, trouble in (("junk", with_junk(healthy, shared)), ("rising", rising_rate())):
            settings = shared | trouble
            ignored = api.train(write_config(folder, f"{name}-on", settings | {"train.on_divergence": "continue"}))
            whole = api.train(write_config(folder, name, settings)).status
            killed = write_config(folder, f"{name}-killed", settings | {"chunk.steps": 37})
            kills = train_with_kills(killed, random.Random(0))
            is_same = api.status(killed).weights_sha256 == whole.weights_sha256
            print(f"{name}: recovered {whole.validation_loss:.3f}, trained on {ignored.status.validation_loss:.3f}")
            print(f"  {'the same' if is_same else 'OTHER'} bits in short chunks, with {kills} kills")
            print(*(f"  {recovery}" for recovery in whole.recoveries), sep="\n", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
