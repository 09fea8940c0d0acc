"""What cutting a run into chunks costs.

    python benchmarks/chunking.py idle|stall|resume FOLDER_OR_S3_URL

Each works in a new folder under the URL, with a Prefect server running, and deletes the folder at the end.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from cyclopts import App
from measuring import MILEPOST, TINY, run_measured, scratch, spread, write_config
from speed import SHAPES, shape_config

from milepost import api
from milepost.storage.run import ledger
from milepost.storage.store import open_store

PEERS = [sys.executable, Path(__file__).with_name("chunking_peers.py")]
LOCAL = {"hardware.compile": False}

app = App(help=__doc__)


def gaps(run: str) -> list[float]:
    """For each chunk but the first, the seconds in none of its steps, its upload and its evaluation."""
    store = open_store(run)
    entries = [read.entry for read in ledger.entries(store, ledger.read_head(store)) if read]
    totals = [entry.state.time.start_up for entry in entries if entry.kind == "commit"]
    return [after - before for before, after in pairwise(totals)]


@app.command
def idle(url: str, *, chunks: int = 1000) -> None:
    """Ledger entries, pruning and Prefect's tasks all count as idle. A tiny network makes the long run."""
    with scratch(url) as place, tempfile.TemporaryDirectory() as folder:
        settings = LOCAL | {"run": f"{place.url}/S", "chunk.steps": 2, "train.steps": 24}
        run_measured([*MILEPOST, "train", shape_config(Path(folder, "S"), SHAPES["S"], settings)])
        step = statistics.median(row.seconds for row in api.metrics(f"{place.url}/S"))
        settings = TINY | {"run": f"{place.url}/long", "chunk.steps": 1, "train.steps": chunks}
        run_measured([*MILEPOST, "train", write_config(Path(folder, "long"), settings)])
        long = gaps(f"{place.url}/long")
        stretches = {"Shape S": gaps(f"{place.url}/S"), "Chunks 10 to 60": long[8:58], "The last 50": long[-50:]}
    print("| | Idle ms | In steps of shape S |\n|---|---|---|")
    for name, seconds in stretches.items():
        print(
            f"| {name} | {spread([1000 * each for each in seconds], '.0f')} | {statistics.median(seconds) / step:.2f} |"
        )


@app.command
def stall(url: str, *, rounds: int = 3) -> None:
    """Shape P's weights and AdamW moments. Its batch is cut down, which leaves the checkpoint as it is."""
    shape, ratios = SHAPES["P"]._replace(rows=1, seq_len=16), []
    print("| Milepost, s | Its memory grows by, MB | torch.save, hash and upload, s |\n|---|---|---|")
    for _ in range(rounds):
        with scratch(url) as place, tempfile.TemporaryDirectory() as folder:
            settings = LOCAL | {"run": f"{place.url}/run", "chunk.steps": 2, "train.steps": 3}
            run_measured([*MILEPOST, "train", config := shape_config(Path(folder), shape, settings)])
            ours, (_, before, after) = api.status(config).seconds.saving / 2, api.metrics(config)
            theirs = float(run_measured([*PEERS, "save", json.dumps(shape.model), folder, place.url]).output)
        print(f"| {ours:.2f} | {(after.peak_memory_bytes - before.peak_memory_bytes) / 1e6:.0f} | {theirs:.2f} |")
        ratios.append(ours / theirs)
    print(f"Ratio: {spread(ratios)}")


def seconds_until(text: str, command: Sequence[object]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        assert run.stdout
        seen = [time.perf_counter() - started for line in run.stdout if text in line]
    return seen[0]


@app.command
def resume(url: str, *, rounds: int = 7) -> None:
    """From the command until shape S is loaded and its first step starts. The peer reads a local folder."""
    with scratch(url) as place, tempfile.TemporaryDirectory() as folder:
        config = shape_config(Path(folder), SHAPES["S"], LOCAL | {"run": f"{place.url}/run"})
        run_measured([*MILEPOST, "train", config, "--stop-after-steps", 1])
        run_measured([*PEERS, "save", json.dumps(SHAPES["S"].model), folder, place.url])
        ours = [*MILEPOST, "train", f"{place.url}/run", "--stop-after-steps", 1]
        theirs = [*PEERS, "load", json.dumps(SHAPES["S"].model), folder]
        pairs = [(seconds_until("parameters on", ours), seconds_until("loaded", theirs)) for _ in range(rounds)]
    for name, seconds in zip(("Milepost", "A bare script"), zip(*pairs, strict=True), strict=True):
        print(f"{name}: {spread(seconds)} s")
    print(f"Ratio: {spread([ours / theirs for ours, theirs in pairs])}")


if __name__ == "__main__":
    app()
