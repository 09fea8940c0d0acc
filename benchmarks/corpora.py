"""The text that the benchmarks use. Tuning gets a slice of the training text, and never the reported split."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from milepost.core.config import Data
from milepost.data.corpus.documents import Passage
from milepost.data.corpus.inventory import list_sources, survey
from milepost.data.corpus.reading import read_file, skip_counter_for

_HELD_OUT_ONE_IN = 50


def texts_of(source: Path) -> list[str]:
    """Long documents come in several passages."""
    files = survey(list_sources(Data.model_validate({"train": str(source.absolute())}))).files
    return [
        item.text for file in files for item in read_file(file, skip_counter_for(file)) if isinstance(item, Passage)
    ]


def characters(file: Path, folder: Path, *, tuning: bool) -> dict[str, Any]:
    """Settings for nanoGPT's character task: the last tenth is held out and scored whole, at a context of 64."""
    alphabet, ids = np.unique(list(file.read_text("utf-8")), return_inverse=True)
    ids = ids[: int(0.9 * len(ids))] if tuning else ids
    data = {}
    for name, part in zip(("train", "validation"), np.split(ids, [int(0.9 * len(ids))]), strict=True):
        part.astype("<u2").tofile(folder / f"{name}.bin")
        data[name] = {"path": str(folder / f"{name}.bin"), "dtype": "uint16"}
    return {"data": data, "model.vocab_size": len(alphabet), "train.seq_len": 64, "evaluate.tokens": "all"}


def documents(source: Path, folder: Path, *, tuning: bool) -> dict[str, Any]:
    """Settings for a BPE of 2,048 entries, which gives `nano` 1.3M parameters. One passage in 50 is held out."""
    splits: dict[str, list[str]] = {"train": [], "validation": []}
    for text in texts_of(source):
        draw = int.from_bytes(hashlib.sha256(text.encode()).digest()) % _HELD_OUT_ONE_IN
        if draw or not tuning:
            splits["validation" if draw == tuning else "train"].append(json.dumps({"text": text}) + "\n")
    for name, lines in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(lines))
    data = {name: str(folder / f"{name}.jsonl") for name in splits} | {"store": str(folder / "data")}
    return {"data": data, "tokenizer": {"vocab_size": 2048}, "evaluate.tokens": "64k"}
