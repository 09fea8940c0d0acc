"""Trains a small model offline, on the source of Python's standard library.

That text is on every machine that runs Milepost, so the demo downloads nothing. It writes a corpus and a config into a
folder, and from there on it is an ordinary run.
"""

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
from ..storage.store import Store, open_store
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
    """Writes a corpus and a config into `folder`, and trains on them. Run again, it continues where it stopped."""
    _write_inputs(open_store(os.fspath(folder)))
    path = os.path.join(folder, "demo.yaml")
    outcome = train(path, overrides, subscribers=subscribers)
    if outcome.reason != "complete" or not outcome.status:
        return Demo(config=path, outcome=outcome)
    with open_checkpoint(outcome.status.run) as opened:
        evaluation = opened.checkpoint.evaluation
    if not evaluation:
        return Demo(config=path, outcome=outcome)
    return Demo(config=path, outcome=outcome, unigram_loss=_unigram_loss(opened), samples=evaluation.samples)


def _write_inputs(folder: Store) -> None:
    """Writes the config and the corpus, unless an earlier demo has. It overwrites nothing of the user's."""
    config = folder.read("demo.yaml")
    if config is None:
        taken = {"stdlib.jsonl", "run/"}.intersection(folder.names())
        if taken:
            raise BadInputError(f"{folder.url} already holds a {taken.pop()}.", "Give the demo a folder of its own.")
        folder.write("demo.yaml", _CONFIG.encode())
    elif b"stdlib.jsonl" not in config:
        raise BadInputError(f"{folder.url} already holds another demo.yaml.", "Give the demo a folder of its own.")
    if "stdlib.jsonl" not in folder.names():
        folder.write("stdlib.jsonl", _standard_library())


def _standard_library() -> bytes:
    """Returns JSON lines, with a document for each source file."""
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    lines = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(set(subfolders) - _LEFT_OUT)
        for name in sorted(name for name in names if name.endswith(".py") and not name.startswith("_sysconfig")):
            text = pathlib.Path(folder, name).read_text("utf-8", "replace").strip()
            if text:
                lines.append(json.dumps({"text": text + "\n"}) + "\n")
    return "".join(lines).encode()


def _unigram_loss(opened: OpenedCheckpoint) -> float:
    """Returns the validation loss of guessing each token by how often it occurs in the training split."""
    import numpy as np

    from ..data.dataset.batches import validation_rows
    from ..data.dataset.blocks import BlockReader
    from ..data.dataset.manifest import read_manifest

    config = opened.run.config
    dataset = read_manifest(opened.data, opened.manifest.plan.manifest)
    training = BlockReader(opened.data, dataset.train[0])
    # One is added to each count, or a token that occurs only in validation would have an infinite loss.
    counts = 1 + np.bincount(training.read(0, training.stream.tokens).ids, minlength=dataset.vocabulary)
    loss_by_id = -np.log(counts / counts.sum())

    most_tokens = None if config.evaluate.tokens == "all" else config.evaluate.tokens
    rows = validation_rows(BlockReader(opened.data, dataset.validation[0]), config.train.seq_len, most_tokens)
    targets = np.concatenate([row.ids[1:] for row in rows])
    return float(loss_by_id[targets].mean())
