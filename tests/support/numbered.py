"""Datasets with small blocks in which each id is its own position, so that a row says where it is from."""

from unittest.mock import patch

import numpy as np

from milepost.core.config import Config
from milepost.data.dataset import shards
from milepost.data.dataset.continuation import continued
from milepost.data.dataset.manifest import Dataset
from milepost.data.dataset.tokens import Tokens
from milepost.storage.store import open_store

PART = 1_000_000


def numbered(folder, *sizes):
    data, streams = open_store(str(folder)), []
    with patch.object(shards, "BLOCK_TOKENS", 64), patch.object(shards, "SHARD_BLOCKS", 16):
        for part, size in enumerate(sizes):
            writer = shards.StreamWriter(data, "uint32", ())
            writer.add(Tokens(part * PART + np.arange(size), np.arange(size) % 10 == 9, np.ones(size, bool)))
            streams.append(writer.finish())
    blank = {"tokenizer": None, "tokenizer_sha256": None, "validation": (), "contents": (), "skipped": {}}
    data.publish("manifest", Dataset(train=streams, vocabulary=9 * PART, validation_share=0, documents=1, **blank))
    return data


def segments_for(sizes, seq_len=8, rows=4, *, weights=(1,), offset=0, seed=0, earlier=(), step=0, skips=(), stages=()):
    sources = [{"path": f"/part-{number}", "weight": weight} for number, weight in enumerate(weights)]
    train = {"steps": 1, "seq_len": seq_len, "batch_tokens": rows * seq_len, "seq_len_schedule": stages}
    config = Config(run="/run", seed=seed, data={"train": sources, "offset_tokens": offset}, train=train)
    with patch.object(shards, "BLOCK_TOKENS", 64):
        return continued(earlier, step, config, "manifest", sizes, skips=skips)
