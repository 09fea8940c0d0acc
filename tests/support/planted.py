"""Tiny runs on real text that diverge: through a stretch of junk, or a learning rate that keeps rising."""

import json
import random
import string
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from milepost import api
from milepost.data.dataset.batches import Batches
from milepost.storage.store import open_store

from .runs import entries_of, write_config

SEQ_LEN = 32
BATCH_ROWS = 8
# Python's language reference, in records of one row each. The end of a document is the row's last token.
_TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore").decode().split())
PROSE = [_TEXT[start : start + SEQ_LEN - 1] for start in range(0, len(_TEXT) - SEQ_LEN, SEQ_LEN - 1)]
PROSE = [text.replace(" ", "_") for text in dict.fromkeys(PROSE)]

HEALTHY = {
    "data": {"train": "corpus", "validation": "held-out.jsonl"},
    "model.layers": 1,
    "train.steps": 300,
    "train.seq_len": SEQ_LEN,
    "train.batch_tokens": BATCH_ROWS * SEQ_LEN,
    "train.optimizer": {"name": "adamw", "lr": 1e-2},
    "train.on_divergence": "recover",
    "log.every_seconds": 60,
}
RISING = {"train.optimizer.lr": 2.0, "train.schedule.warmup_steps": 200}


def write_planted(folder, junk_steps=(), overrides=None, junk=None):
    """Writes a corpus in which the rows of `junk_steps` are `junk`, or else random characters, and returns its config.

    Rows are shuffled, so those records are scattered over the file. Each record has a `kind`: `prose` or `junk`.
    """
    records = [{"text": text, "kind": "prose"} for text in PROSE[::20][:100]]
    _write(folder / "held-out.jsonl", records)
    held_out = {record["text"] for record in records}
    records = [{"text": text, "kind": "prose"} for text in PROSE if text not in held_out]
    settings = HEALTHY | (overrides or {})

    chance = random.Random(0)
    for row in _rows_of(junk_steps, records, folder, settings) if junk_steps else ():
        text = "".join(chance.choices(string.ascii_letters + string.digits + string.punctuation, k=SEQ_LEN - 1))
        records[row] = {"text": junk or text, "kind": "junk"}
    _write(folder / "corpus" / "all.jsonl", records)
    return write_config(folder, settings)


def _rows_of(steps, records, folder, settings):
    """The order depends only on the seed and the number of rows, so a run on the clean records has the same one."""
    numbers = {record["text"]: number for number, record in enumerate(records)}
    with tempfile.TemporaryDirectory() as name:
        clean = Path(name)
        _write(clean / "corpus" / "all.jsonl", records)
        (clean / "held-out.jsonl").write_bytes((folder / "held-out.jsonl").read_bytes())
        api.prepare(write_config(clean, settings | {"run": "run"}))
        batches = Batches(open_store(f"{clean}/run/data"), entries_of(clean / "run")[-1].state.plan.segments)
        rows = [row for step in steps for row in batches.at(step, read_ahead=False).rows.tolist()]
        batches.close()
    return [numbers[bytes(row[: SEQ_LEN - 1]).decode()] for row in rows]


def _write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
