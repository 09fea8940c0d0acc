"""Tiny configs on real text, and ways to compare and copy runs."""

import functools
import json
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from milepost import api
from milepost.core.config.loading import merge, nest
from milepost.storage.run import history, ledger
from milepost.storage.store import open_store

# Python's language reference, which every installation has.
DOCUMENTS = list(
    dict.fromkeys(part for name in sorted(topics)[:12] for part in topics[name].split("\n\n") if len(part) > 80)
)

TINY = {
    "run": "run",
    "data": {"train": "corpus.jsonl", "validation": 0.05},
    "tokenizer": "bytes",
    "model": {"layers": 2, "hidden": 32, "heads": 2, "kv_heads": 1, "ffn": 64},
    "train": {"steps": 40, "seq_len": 32, "batch_tokens": 128, "schedule": {"warmup_steps": 4}},
    "chunk": {"outage_minutes": 0.5},
    "evaluate": {"tokens": 256},
    "hardware": {"device": "cpu", "precision": "fp32", "compile": False},
    "log": {"every_seconds": 0},
}
FAST = {"model.short_conv": True, "model.value_embeddings": True}


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_config(folder, overrides=None, name="config.yaml", **top_level):
    """TINY with changes such as {"train.steps": 8}, beside its corpus."""
    if not (folder / "corpus.jsonl").exists():
        write_jsonl(folder / "corpus.jsonl", DOCUMENTS)
    (folder / name).write_text(json.dumps(merge(TINY, nest((overrides or {}) | top_level)), default=str))
    return folder / name


def result_of(run):
    """What must not depend on interruptions."""
    rows = [(row.step, row.loss, row.lr, row.grad_norm, row.tokens, row.skipped) for row in api.metrics(run)]
    return api.status(run).weights_sha256, rows


def layers_of(run):
    """The layers' statistics of the steps that were measured."""
    store = open_store(str(run))
    return [row.layers for row in history.rows(store, history.lineage(store, ledger.read_head(store))) if row.layers]


def unbroken(overrides=None):
    """The result of TINY with `overrides`, trained in a single chunk."""
    return _unbroken(json.dumps(overrides or {}, default=str))


@functools.cache
def _unbroken(overrides):
    from .quick import in_one_process

    with tempfile.TemporaryDirectory() as folder, in_one_process():
        config = write_config(Path(folder), json.loads(overrides) | {"chunk.steps": 10**6})
        api.train(config)
        return result_of(config)


def rows_of(run, first, last):
    """The rows of those steps, in order."""
    return [tuple(row) for step in range(first, last + 1) for row in api.batch(run, step).rows]


def refused(cli, folder, *arguments):
    """The message of a command that must exit 2 and change nothing in `folder`."""
    before = files_of(folder)
    result = cli(*arguments)
    assert result.code == 2, result.err
    assert result.err.count("Error:") == 1
    assert "Traceback" not in result.err
    assert files_of(folder) == before
    return result.err


def files_of(url, folder=""):
    """Every file of a folder or prefix, with its bytes."""
    store, files = open_store(str(url)), {}
    for name in store.names(folder):
        files |= files_of(url, folder + name) if name.endswith("/") else {folder + name: store.read(folder + name)}
    return files


def copy_files(source, target, keep=lambda path: True):
    store = open_store(str(target))
    for path, data in files_of(source).items():
        if keep(path):
            store.write(path, data)


def flip_a_byte(url, path):
    store = open_store(str(url))
    data = bytearray(store.read(path))
    middle = len(data) // 2
    # In JSON a letter is taken, since another last digit of a time can still spell the same float.
    data[re.compile(b"[a-z]").search(data, middle).start() if path.endswith(".json") else middle] ^= 1
    store.write(path, bytes(data))


def entries_of(run):
    store = open_store(str(run))
    return [read.entry for read in ledger.entries(store, ledger.read_head(store)) if read]


def garbage_in(run):
    """Files that the ledger does not account for."""
    entries = entries_of(run)
    kept = {checkpoint.id for entry in entries[-2:] for checkpoint in entry.state.checkpoints}
    kept |= {checkpoint.id for checkpoint in entries[-1].state.set_aside}
    committed = {f"metrics/{entry.checkpoint.id}.json" for entry in entries if entry.checkpoint}
    return [
        path
        for path in files_of(run)
        if not (
            path.startswith(("ledger/", "rollups/", "data/", "control/schedule", "alerts/"))
            or path in committed
            or path.split("/")[1] in kept
        )
    ]


def checkpoint_file(run, step, name):
    checkpoint = next(kept for kept in entries_of(run)[-1].state.checkpoints if kept.step == step)
    return f"checkpoints/{checkpoint.id}/{name}"
