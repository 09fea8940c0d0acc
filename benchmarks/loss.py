"""Tokens and seconds to a given loss.

    python benchmarks/loss.py characters tinyshakespeare.txt
    python benchmarks/loss.py bpe CORPUS WORK_FOLDER
    python benchmarks/loss.py recipes TEXT

`bpe` takes most of an hour on two cores. The baseline's grid is kept in the folder, so it can be stopped and run again.
"""

import itertools
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import numpy as np
from cyclopts import App
from measuring import MILEPOST, prefect_running, run_measured, write_config

from milepost import api
from milepost.core.presets import SIZES, batch_for
from milepost.data.dataset.blocks import BlockReader
from milepost.data.dataset.manifest import read_manifest
from milepost.storage.run import layout
from milepost.storage.run.ledger import open_run
from milepost.storage.store import open_store

PEER = [sys.executable, Path(__file__).with_name("loss_peer.py")]
SEEDS = (0, 1)
RATES, BATCHES, BASELINE_TOKENS = (1e-3, 2e-3, 4e-3), (1024, 4096), 4_000_000
# Found with tune.py, on a slice of the training text.
FOR_CHARACTERS = {
    "model.layers": 6,
    "model.ffn": 208,
    "model.expected_parameters": 792_832,
    "train.optimizer": {"name": "muon", "lr": 0.035, "embedding_lr": 0.1},
}
FAST = {"model.short_conv": True, "model.value_embeddings": True}

app = App(help=__doc__)


class Result(NamedTuple):
    loss: float
    seconds: float
    """Of the whole command, with its start and its evaluation."""


def milepost(settings: dict[str, Any], tokens: int, seed: int) -> Result:
    """A whole run of that length, so that its rate has decayed. Its data is prepared beforehand."""
    with tempfile.TemporaryDirectory() as folder:
        length = {"train.tokens": tokens, "seed": seed, "evaluate": {"tokens": "all", "every_steps": 10**9}}
        run_measured([*MILEPOST, "prepare", config := write_config(Path(folder), settings | length)])
        done = run_measured([*MILEPOST, "train", config, "--json"])
    return Result(json.loads(done.output)["validation_loss"], done.seconds)


@app.command
def characters(file: Path, *, tuned: bool = False) -> None:
    """nanoGPT's CPU recipe reaches 1.898 in 1,536,000 tokens. `tuned` runs that length with settings for this task."""
    print("| Tokens | Seed | Validation loss | Seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, prefect_running():
        settings = corpora.characters(file, Path(folder), tuning=False) | (FOR_CHARACTERS if tuned else {})
        for tokens, seed in itertools.product((1_536_000,) if tuned else (153_600, 1_536_000), SEEDS):
            ours = milepost(settings, tokens, seed)
            print(f"| {tokens:,} | {seed} | {ours.loss:.3f} | {ours.seconds:.0f} |", flush=True)


def growing_rows(tokens: int, batch: int = 2048) -> dict[str, Any]:
    """Rows have a quarter of their length for the first half of the run. The export stays stock."""
    schedule = [{"seq_len": 256, "after_steps": tokens // batch // 2}]
    return {"train.batch_tokens": batch, "train.seq_len": 64, "train.seq_len_schedule": schedule}


def share_with_baseline(settings: dict[str, Any], work: Path) -> dict[str, Any]:
    """Writes our tokens for it, and returns our default shape."""
    api.prepare(write_config(work, settings | {"train.steps": 1}))
    state = open_run(store := open_store(str(work / "run")))[1]
    assert state.plan
    dataset = read_manifest(data := layout.data_store(store, state.config), state.plan.manifest)
    for name, (stream,) in {"train": dataset.train, "validation": dataset.validation}.items():
        np.save(work / name, BlockReader(data, stream).read(0, stream.tokens).ids)
    return {"model": state.config.model.model_dump(), "seq_len": state.config.train.seq_len}


@app.command
def bpe(
    corpus: Path,
    work: Path,
    *,
    budgets: tuple[int, ...] = (2_000_000,),
    growing_budgets: tuple[int, ...] = (1_600_000,),
    fast_budgets: tuple[int, ...] = (1_100_000,),
) -> None:
    """Each recipe at each of its budgets, against transformers at the best of its grid, on the same tokens."""
    (work := work.absolute()).mkdir(parents=True, exist_ok=True)
    settings = corpora.documents(corpus, work, tuning=False)
    shape = share_with_baseline(settings, work)

    def baseline(lr: float, batch: int, seed: int, threads: int | None = None) -> Result:
        task = {"lr": lr, "batch_tokens": batch, "tokens": BASELINE_TOKENS, "seed": seed, "threads": threads}
        done = run_measured([*PEER, json.dumps(shape | task | {"folder": str(work)})])
        return Result(float(done.output), done.seconds)

    def grid_loss(point: tuple[float, int]) -> float:
        if not (kept := work / "baseline-{}-{}.txt".format(*point)).exists():
            kept.write_text(str(baseline(*point, SEEDS[0], threads=1).loss))
        return float(kept.read_text())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        grid = dict(zip(points := list(itertools.product(RATES, BATCHES)), pool.map(grid_loss, points), strict=True))
    print("The grid:", "; ".join(f"{loss:.3f} at {lr:g} and {batch:,}" for (lr, batch), loss in grid.items()))
    print("| | Tokens | Seed | Validation loss | Seconds |\n|---|---|---|---|---|", flush=True)
    trials = {
        "defaults": {tokens: {} for tokens in budgets},
        "growing rows": {tokens: growing_rows(tokens) for tokens in growing_budgets},
        "fast": dict.fromkeys(fast_budgets, FAST),
    }
    with prefect_running():
        for seed in SEEDS if any(trials.values()) else ():
            loss, seconds = baseline(*min(grid, key=grid.__getitem__), seed)
            print(f"| transformers | {BASELINE_TOKENS:,} | {seed} | {loss:.3f} | {seconds:.0f} |", flush=True)
            for name, lengths in trials.items():
                for tokens in sorted(lengths):
                    ours = milepost(settings | lengths[tokens], tokens, seed)
                    print(f"| {name} | {tokens:,} | {seed} | {ours.loss:.3f} | {ours.seconds:.0f} |", flush=True)
                    if ours.loss <= loss:
                        print(f"{BASELINE_TOKENS / tokens:.1f}x fewer tokens, {seconds / ours.seconds:.2f}x sooner")
                        break


@app.command
def recipes(text: Path, *, tokens: int = 300_000, share: float = 0.7) -> None:
    """The defaults, against the fast recipe on a share of the tokens. A tenth of the text is held out."""
    fewer = round(share * tokens)
    growing = growing_rows(fewer, batch_for(SIZES["nano"].hidden, fewer))
    trials = ("stock", {}, tokens), ("fast", FAST, fewer), ("fast, with growing rows", FAST | growing, fewer)
    print("| Recipe | Tokens | Seed | Validation loss |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, prefect_running():
        settings = {"data": {"train": str(text.absolute()), "validation": 0.1, "store": folder}}
        for name, recipe, length in trials:
            for seed in SEEDS:
                ours = milepost(settings | recipe, length, seed)
                print(f"| {name} | {length:,} | {seed} | {ours.loss:.3f} |", flush=True)


if __name__ == "__main__":
    app()
