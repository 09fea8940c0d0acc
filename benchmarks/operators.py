"""Where a compiled step's time goes on a CPU, in Milepost and in litgpt.

python benchmarks/operators.py S|P OTHER_VENV/bin/python [--layers N] [--optimizer muon]
"""

import collections
import json
import re
from pathlib import Path
from typing import Literal

import cyclopts
import numpy as np
from measuring import run_measured
from speed import PEERS, SHAPES, Shape
from speed_peers import by_operator

from milepost.core.config import Config
from milepost.model.training.devices import configure
from milepost.model.training.hardware import detect
from milepost.model.training.trainer import Trainer

STEPS = 3
KINDS = {
    "Matrix products": "::(add)?mm_?$",
    "Attention, and Muon's iteration": "bmm|scaled_dot",
    "AdamW": "adamw",
    "Compiled kernels": "Compiled|compiled",
    "All else": "",
}


def milepost(shape: Shape, optimizer: str) -> dict[str, float]:
    train = {"steps": 1000, "seq_len": shape.seq_len, "batch_tokens": shape.rows * shape.seq_len}
    settings = {"run": "unused", "data": {"train": "unused"}, "hardware": {"compile": True, "precision": "fp32"}}
    config = Config.model_validate(
        settings | {"model": shape.model, "train": train | {"optimizer": {"name": optimizer}}}
    )
    configure(machine := detect(config))
    (trainer := Trainer(config, machine)).initialise()
    rows = np.random.default_rng(0).integers(shape.model["vocab_size"], size=(shape.rows, shape.seq_len + 1))
    return by_operator(lambda: trainer.step(1, 1000, rows, rows[:, 1:], np.zeros_like(rows[:, 1:]))(), STEPS)


def by_kind(operators: dict[str, float]) -> dict[str, float]:
    kinds: dict[str, float] = collections.defaultdict(float)
    for name, seconds in operators.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += seconds
    return kinds | {"A step": sum(operators.values())}


def main(name: Literal["S", "P"], litgpt: Path, *, layers: int | None = None, optimizer: str = "adamw") -> None:
    """litgpt always uses AdamW. Fewer layers compile sooner there."""
    shape = SHAPES[name]._replace(model=SHAPES[name].model | ({"layers": layers} if layers else {}), steps=STEPS)
    task = shape._asdict() | {"precision": "fp32", "options": ["litgpt", "tuned", "compiled", "profiled"]}
    theirs = json.loads(run_measured([litgpt, "-P", PEERS, json.dumps(task)]).output.splitlines()[-1])
    profiles = [collections.Counter(each) for each in (milepost(shape, optimizer), theirs)]
    print("| Milliseconds | Milepost | litgpt |\n|---|---|---|")
    for kind in (*KINDS, "A step"):
        print(f"| {kind} | {' | '.join(f'{1000 * by_kind(each)[kind]:,.0f}' for each in profiles)} |")
    for operator, _ in (profiles[0] | profiles[1]).most_common(25):
        print(f"| `{operator[:60]}` | {' | '.join(f'{1000 * each[operator]:,.0f}' for each in profiles)} |")


if __name__ == "__main__":
    cyclopts.run(main)
