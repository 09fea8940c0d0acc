"""The loss of guessing each token by its frequency, which any model that learns soon beats.

It is the entropy of the targets in a small sample. A sample lacks rare tokens, so the estimate is a little low.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from ...core.order.segments import apportion
from ...storage.store import Store
from .blocks import BlockReader
from .shards import Stream

_SAMPLED_BLOCKS = 8


def unigram_loss(data: Store, streams: Sequence[Stream], weights: Sequence[float]) -> float | None:
    """Estimates the entropy of the targets from a few blocks that are spread over the mixture."""
    shares = defaultdict[int, float](float)
    for stream, weight, blocks in zip(streams, weights, apportion(_SAMPLED_BLOCKS, weights), strict=True):
        starts = np.linspace(0, max(0, stream.tokens - 2), blocks, dtype=int) // stream.block_tokens
        with closing(BlockReader(data, stream)) as reader:
            read = [reader.read(block * stream.block_tokens, stream.tokens_in(block)) for block in set(starts.tolist())]
        targets = np.concatenate([tokens.ids[tokens.targets.astype(bool)] for tokens in read] or [np.empty(0, int)])
        for token, count in zip(*np.unique(targets, return_counts=True), strict=True):
            shares[token] += weight * count / len(targets)
    total = sum(shares.values())
    if not total:
        return None
    chances = np.array(sorted(shares.values())) / total
    return round(float(-(chances * np.log(chances)).sum()), 4)
