"""Adds rows of whole documents to a dataset, for each length that its run trains at.

The packed streams are read back and written again as padded rows. Which documents share a row depends on its length,
so each length costs another copy of the tokens in the store.
"""

import itertools
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from ...storage.store import Store
from ..corpus.rules import Rules
from ..tokenizer.tokenizer import Tokenizer
from .blocks import read_stretch
from .manifest import Dataset, Packing, Rows
from .rows import RowPacker
from .shards import Stream, StreamWriter, stored_shards
from .words import WordCounter

READ_TOKENS = 1 << 20
"""A stream is copied in reads of this many tokens, with a check for a request to stop between them."""


class _Packed(NamedTuple):
    stream: Stream
    too_long: int = 0
    padding_tokens: int = 0
    cut: bool = False
    shortened: int = 0


def with_whole_rows(
    data: Store, dataset: Dataset, packing: Packing, tokenizer: Tokenizer | None, raise_if_stopped: Callable[[], None]
) -> Dataset:
    if not packing.whole:
        return dataset
    stored = stored_shards(data)
    words = WordCounter(tokenizer.spellings) if tokenizer else None
    cuts_at_turns = packing.cuts_text and dataset.rules >= Rules.V3

    def packed(stream: Stream, whole: bool, seq_len: int) -> _Packed:
        if not whole or stream.tokens < 2:
            return _Packed(stream)
        with closing(StreamWriter(data, stream.dtype, stored, None if stream.words is None else words)) as writer:
            padding = tokenizer.end_of_text if tokenizer else 0
            packer = RowPacker(seq_len, padding, writer.add, cuts_text=packing.cuts_text, cuts_at_turns=cuts_at_turns)
            # Files that joined later get rows of their own, so the earlier rows stay what they were.
            for first, stop in itertools.pairwise((0, *stream.prefix_tokens, stream.tokens)):
                for start in range(first, stop, READ_TOKENS):
                    raise_if_stopped()
                    packer.add(read_stretch(data, stream, start, min(READ_TOKENS, stop - start)))
                packer.flush()
            rows = writer.finish().replace(row_tokens=seq_len + 1)
        return _Packed(rows, packer.too_long, packer.padding_tokens, packer.has_cut, packer.shortened)

    def all_packed(streams: tuple[Stream, ...], flags: tuple[bool, ...], seq_len: int) -> list[_Packed]:
        return [packed(stream, whole, seq_len) for stream, whole in zip(streams, flags, strict=False)]

    def rows_at(seq_len: int) -> Rows:
        validation_flags = packing.whole[len(dataset.train) :]
        if not validation_flags:
            # Without validation sources, each part has a split, which is packed in the same way as the part.
            validation_flags = packing.whole * max(1, packing.pooled_sources)
        train = all_packed(dataset.train, packing.whole, seq_len)
        validation = all_packed(dataset.validation, validation_flags, seq_len)
        return Rows(
            train=tuple(part.stream for part in train),
            validation=tuple(part.stream for part in validation),
            too_long=sum(part.too_long for part in train + validation),
            shortened=sum(part.shortened for part in train + validation),
            cut=tuple(part.cut for part in train),
            padding_tokens=sum(part.padding_tokens for part in train),
        )

    return dataset.replace(rows={seq_len: rows_at(seq_len) for seq_len in packing.seq_lens})
