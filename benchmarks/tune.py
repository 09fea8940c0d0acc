"""Sweeps settings at equal seconds. It chooses on a slice of the training text, and reports on the held-out split.

    python benchmarks/tune.py CORPUS FOLDER --set train.tokens=500k '{}' '{model.short_conv: true}'

Each argument after the folder is one trial's changes. The first trains on `train.tokens`, and each of the others
on as many as take the same time on one core. FOLDER keeps the sweep, so the command can be killed and run again.
"""

import hashlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import corpora
import cyclopts
import numpy as np
from measuring import MILEPOST, prefect_running, write_config

from milepost import api
from milepost.core.config import Config
from milepost.core.config.contract import resolve, with_batch
from milepost.core.config.loading import merge, nest, parse_overrides, parse_yaml
from milepost.model.training.devices import configure
from milepost.model.training.hardware import detect
from milepost.model.training.trainer import Trainer

FIXED = {"hardware.threads": 1, "hardware.compile": False, "chunk": {"steps": 10**9, "minutes": 15}}
WARM_UP_ROUNDS, ROUNDS = 2, 15


def prepared(corpus: Path, folder: Path, settings: Sequence[str], *, characters: bool = False) -> tuple[Path, Any]:
    """Returns a config that validates on the tuning slice, and the source of the reported split."""
    (reported := folder / "reported").mkdir(parents=True, exist_ok=True)
    split = corpora.characters if characters else corpora.documents
    held_out = split(corpus, reported, tuning=False)["data"]["validation"]
    return write_config(folder, split(corpus, folder, tuning=True) | FIXED | parse_overrides(settings)), held_out


def resolved(settings: dict[str, Any]) -> Config:
    config = with_batch(Config.model_validate(settings))
    return resolve(config, vocabulary=config.model.vocab_size or config.tokenizer.vocab_size, total_steps=1)


def seconds_a_token(trainer: Trainer, step: int) -> float:
    """Each length of a schedule counts alike, so its stages should be equally long."""
    train, started = trainer.config.train, time.process_time()
    for seq_len in train.seq_lens:
        shape = train.step_tokens // seq_len, seq_len + 1
        rows = np.random.default_rng(step).integers(trainer.config.model.vocab_size, size=shape)
        trainer.step(step, 10**6, rows, rows[:, 1:], np.zeros_like(rows[:, 1:]))()
    return (time.process_time() - started) / (train.step_tokens * len(train.seq_lens))


def relative_costs(configs: Sequence[Config]) -> list[float]:
    """Times each trial's steps in turns with the first's. Those that differ only in a rate are timed as one."""
    shapes = [(it.model, it.train.step_tokens, it.train.seq_lens, it.train.optimizer.name) for it in configs]
    trainers = {
        first: Trainer(configs[first], detect(configs[first])) for first in sorted(set(map(shapes.index, shapes)))
    }
    for trainer in trainers.values():
        configure(trainer.machine)
        trainer.initialise()
    rounds = [
        {number: seconds_a_token(trainer, step) for number, trainer in trainers.items()}
        for step in range(1, 1 + WARM_UP_ROUNDS + ROUNDS)
    ][WARM_UP_ROUNDS:]
    return [statistics.median(each[shapes.index(shape)] / each[0] for each in rounds) for shape in shapes]


def main(
    corpus: Path,
    folder: Path,
    *trials: str,
    settings: Annotated[list[str] | None, cyclopts.Parameter(name="--set", json_list=False)] = None,
    characters: bool = False,
    seeds: int = 1,
    jobs: int = os.cpu_count() or 1,
) -> None:
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "ERROR")
    config, held_out = prepared(corpus, folder := folder.absolute(), settings or (), characters=characters)
    changes = {text: parse_yaml(text, "A trial") for text in trials}
    configs = [resolved(merge(json.loads(config.read_text()), nest(each))) for each in changes.values()]
    costs = json.loads(kept.read_text()) if (kept := folder / "costs.json").exists() else {}
    if changes.keys() - costs.keys():
        kept.write_text(json.dumps(costs := dict(zip(changes, relative_costs(configs), strict=True)) | costs))

    names = {text: hashlib.sha256(text.encode()).hexdigest()[:8] for text in trials}
    arms = {
        f"{names[text]}-{seed}": changes[text]
        | {
            "seed": seed,
            "train.tokens": round(it.train.tokens / costs[text]),
            "train.batch_tokens": it.train.step_tokens,
        }
        for text, it in zip(trials, configs, strict=True)
        for seed in range(seeds)
    }
    with prefect_running():
        api.sweep(config, arms=arms, train=False)
        for job in [subprocess.Popen([*MILEPOST, "sweep", config], stdout=subprocess.DEVNULL) for _ in range(jobs)]:
            job.wait()
        done = {arm.name: arm for arm in api.sweep(config, train=False).arms}
    print(
        "| Changes | Parameters | Cost of a token | Tokens | Tuning loss | Reported loss |\n|---|---|---|---|---|---|"
    )
    for text in trials:
        runs = [done[f"{names[text]}-{seed}"] for seed in range(seeds)]
        scores = [api.evaluate(run.run, held_out, tokens=configs[0].evaluate.tokens).loss for run in runs]
        losses = (", ".join(f"{it:.3f}" for it in each) for each in ([run.validation_loss for run in runs], scores))
        print(f"| {text} | {runs[0].parameters:,} | {costs[text]:.2f} | {runs[0].tokens:,} | {' | '.join(losses)} |")


if __name__ == "__main__":
    cyclopts.run(main)
