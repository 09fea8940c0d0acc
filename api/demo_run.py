"""Trains a small model offline, on the source of Python's standard library."""

import json
import os
import pathlib
import sysconfig
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.errors import BadInputError
from ..core.records import Record, Sample
from ..monitoring.events import Subscriber
from ..runtime.checkpoint_reader import OpenedCheckpoint, open_checkpoint
from ..runtime.setup.request import Outcome
from ..storage.store import open_store
from .training import Path, train

_CONFIG = """\
# The demo's config. To train on your own text, copy it and change `run` and `data.train`.
run: run
data:
  train: stdlib.jsonl
  validation: 0.02
tokenizer: {vocab_size: 2048}
model: {size: nano, layers: 3}
train: {steps: 300, seq_len: 128, batch_tokens: 2048}
chunk: {steps: 100}
evaluate:
  tokens: 32k
  prompts: ["def parse(", "class File", "import os\\n"]
  sample_tokens: 80
"""
# Tests, generated tables and other people's packages.
_LEFT_OUT = {"test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data", "site-packages", "dist-packages"}


class Demo(Record):
    config: str
    outcome: Outcome
    unigram_loss: float | None = None
    """On the validation split, of a model that knows only how common each token is."""
    samples: tuple[Sample, ...] = ()


def demo(
    folder: Path = "milepost-demo",
    overrides: Mapping[str, Any] | None = None,
    *,
    subscribers: Sequence[Subscriber] = (),
) -> Demo:
    """Run again, it continues where it stopped."""
    store = open_store(os.fspath(folder))
    if (config := store.read("demo.yaml")) is None:
        if taken := {"stdlib.jsonl", "run/"}.intersection(store.names()):
            raise BadInputError(f"{store.url} already holds a {taken.pop()}.", "Give the demo a folder of its own.")
        store.write("demo.yaml", _CONFIG.encode())
    elif b"stdlib.jsonl" not in config:
        raise BadInputError(f"{store.url} already holds another demo.yaml.", "Give the demo a folder of its own.")
    if "stdlib.jsonl" not in store.names():
        store.write("stdlib.jsonl", _standard_library())

    path = os.path.join(folder, "demo.yaml")
    outcome = train(path, overrides, subscribers=subscribers)
    if outcome.reason != "complete" or not outcome.status:
        return Demo(config=path, outcome=outcome)
    with open_checkpoint(outcome.status.run) as opened:
        evaluation = opened.checkpoint.evaluation
    unigram_loss = _unigram_loss(opened) if evaluation else None
    return Demo(
        config=path, outcome=outcome, unigram_loss=unigram_loss, samples=evaluation.samples if evaluation else ()
    )


def _standard_library() -> bytes:
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    lines = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _LEFT_OUT)
        for name in sorted(name for name in names if name.endswith(".py") and not name.startswith("_sysconfig")):
            if text := pathlib.Path(folder, name).read_text("utf-8", "replace").strip():
                lines.append(json.dumps({"text": text + "\n"}) + "\n")
    return "".join(lines).encode()


def _unigram_loss(opened: OpenedCheckpoint) -> float:
    import numpy as np

    from ..data.dataset.batches import validation_rows
    from ..data.dataset.blocks import BlockReader
    from ..data.dataset.manifest import read_manifest

    config, data = opened.run.config, opened.data
    dataset = read_manifest(data, opened.manifest.plan.manifest)
    trained, held_out = BlockReader(data, dataset.train[0]), BlockReader(data, dataset.validation[0])
    counts = 1 + np.bincount(trained.read(0, trained.stream.tokens).ids, minlength=dataset.vocabulary)
    rows = validation_rows(
        held_out, config.train.seq_len, None if config.evaluate.tokens == "all" else config.evaluate.tokens
    )
    return float(-np.log(counts / counts.sum())[np.concatenate([row.ids[1:] for row in rows])].mean())
