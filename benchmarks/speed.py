"""Tokens a second and peak memory of `milepost train`, against its peers.

    python benchmarks/speed.py S|P|H [--precision fp32|bf16] [--litgpt OTHER_VENV/bin/python]

All train the same Llama with AdamW, each in a process of its own, and they take turns. H is meant for an H100.
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cyclopts
import numpy as np
from measuring import MILEPOST, run_measured, spread, write_config

from milepost import api

PEERS = Path(__file__).with_name("speed_peers.py")
WARM_UP_STEPS = 3


class Shape(NamedTuple):
    model: dict[str, Any]
    rows: int
    seq_len: int
    steps: int


def llama(layers: int, hidden: int, heads: int, kv_heads: int, ffn: int, vocab_size: int, tied: bool) -> dict[str, Any]:
    sizes = {"layers": layers, "hidden": hidden, "heads": heads, "kv_heads": kv_heads, "ffn": ffn}
    return sizes | {"vocab_size": vocab_size, "tie_embeddings": tied, "qk_norm": False, "zero_init_outputs": False}


SHAPES = {
    "S": Shape(llama(4, 256, 4, 2, 704, 8192, tied=False), rows=8, seq_len=256, steps=12),
    "P": Shape(llama(30, 576, 9, 3, 1536, 49_152, tied=True), rows=2, seq_len=512, steps=3),
    "H": Shape(llama(12, 768, 12, 4, 2048, 32_768, tied=False), rows=16, seq_len=2048, steps=50),
}


class Result(NamedTuple):
    tokens_per_second: float
    peak_bytes: int
    mfu: float | None = None


def shape_config(folder: Path, shape: Shape, settings: dict[str, Any]) -> Path:
    """On random tokens, which cost what any others do."""
    folder.mkdir(parents=True, exist_ok=True)
    np.random.default_rng(0).integers(shape.model["vocab_size"], size=2 << 20).astype("<u2").tofile(folder / "ids.bin")
    train = {"seq_len": shape.seq_len, "batch_tokens": shape.rows * shape.seq_len, "optimizer": {"name": "adamw"}}
    data = {"train": {"path": "ids.bin", "dtype": "uint16"}, "validation": 0}
    return write_config(folder, {"data": data, "model": shape.model, "train": train, "train.steps": 100_000} | settings)


def milepost(shape: Shape, precision: str) -> Result:
    """The start of a long run, with Prefect's temporary server. Memory includes that, and a checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        config = shape_config(Path(folder), shape, {"hardware.precision": precision, "hardware.processes": 1})
        done = run_measured([*MILEPOST, "train", config, "--stop-after-steps", WARM_UP_STEPS + shape.steps])
        rows = list(api.metrics(config))[WARM_UP_STEPS:]
    mfu = statistics.median(row.mfu or 0 for row in rows) or None
    return Result(statistics.median(row.tokens_per_second for row in rows), done.peak_bytes, mfu)


def peer(python: Path | str, shape: Shape, precision: str, *options: str) -> Result:
    task = shape._asdict() | {"steps": WARM_UP_STEPS + shape.steps, "precision": precision, "options": options}
    done = run_measured([python, "-P", PEERS, json.dumps(task)])
    seconds = json.loads(done.output.splitlines()[-1])[WARM_UP_STEPS:]
    return Result(shape.rows * shape.seq_len / statistics.median(seconds), done.peak_bytes)


def main(
    name: Literal["S", "P", "H"],
    *,
    precision: Literal["fp32", "bf16"] = "fp32",
    litgpt: Path | None = None,
    compiled_peer: bool = True,
    against: str = "",
    rounds: int = 5,
) -> None:
    """`against` keeps only the peers with that word in their name, such as `compiled` or `litgpt`."""
    shape = SHAPES[name]
    transformers = partial(peer, sys.executable, shape, precision)
    contenders: dict[str, Callable[[], Result]] = {
        "Milepost": partial(milepost, shape, precision),
        "transformers, eager": transformers,
        "transformers, tuned": partial(transformers, "tuned"),
        "transformers, tuned and compiled": partial(transformers, "tuned", "compiled"),
        "Matrix products alone": partial(transformers, "tuned", "products"),
    }
    if not compiled_peer:  # it compiles the whole network, which takes minutes for a deep one
        del contenders["transformers, tuned and compiled"]
    if litgpt:
        contenders["litgpt, tuned and compiled"] = partial(
            peer, litgpt, shape, precision, "litgpt", "tuned", "compiled"
        )
    contenders = {label: run for label, run in contenders.items() if label == "Milepost" or against in label}
    results = [{label: run() for label, run in contenders.items()} for _ in range(rounds)]

    print("| | Tokens/s | Milepost's speed to it | Peak GB | Milepost's memory to it |\n|---|---|---|---|---|")
    for label in contenders:
        pairs = [(result["Milepost"], result[label]) for result in results]
        speed = statistics.median(theirs.tokens_per_second for _, theirs in pairs)
        faster = spread([ours.tokens_per_second / theirs.tokens_per_second for ours, theirs in pairs])
        peak = statistics.median(theirs.peak_bytes for _, theirs in pairs)
        smaller = statistics.median(ours.peak_bytes / theirs.peak_bytes for ours, theirs in pairs)
        print(f"| {label} | {speed:,.0f} | {faster} | {peak / 1e9:.2f} | {smaller:.2f} |")
    if mfu := results[-1]["Milepost"].mfu:
        print(f"Milepost's MFU: {mfu:.1%}")


if __name__ == "__main__":
    cyclopts.run(main)
