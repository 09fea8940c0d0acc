"""Carries out an assignment: reads its files, encodes them, and publishes the tokens.

Each file is cut into spans of a few megabytes, and spans are published in objects, called pieces, as these fill up.
After a kill, the spans that are in the store are read past but not encoded again. A file that changes meanwhile is
refused, since its tokens would be stored under the wrong hash.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from ...core.errors import BadInputError, MilepostError
from ...core.host import release_freed_memory
from ...storage.store import Store, urls
from ...storage.store.transfers import overlapped
from ..corpus.documents import Conversation, Passage, SkipCounter
from ..corpus.files import Blob
from ..corpus.listing import is_unchanged
from ..corpus.reading import Item, read_file, skip_counter_for
from ..corpus.rules import Rules
from ..tokenizer.tokenizer import Tokenizer
from . import pieces
from .assignments import Assignment, WorkItem
from .document_hashes import describe_records, describe_texts
from .encoding import encode_groups, in_batches, size_of
from .pieces import Pieces, TokenizedSpan
from .tokens import Tokens

# Remote files below this size are read several at a time, since their cost is the wait for each reply.
_SMALL_FILE_BYTES = 1 << 18
_SMALL_FILES_AT_ONCE = 8
_UNKNOWN = "pieces of text that the tokenizer has no token for"


class _ReadSpan(NamedTuple):
    """A span that is read but not yet encoded."""

    work: WorkItem
    number: int
    items: list[Item]
    size: int
    counter: SkipCounter
    file_bytes: int

    @property
    def last(self) -> bool:
        """A full span is never the last: an empty one follows if need be, so there is no need to read ahead."""
        return self.size < pieces.SPAN_CHARACTERS


def tokenize(data: Store, tokenizer: Tokenizer | None, assignment: Assignment, on_bytes: Callable[[int], None]) -> None:
    """`on_bytes` hears of progress after each piece, and may raise to stop."""
    store = Pieces(data, tokenizer.sha256 if tokenizer else None)

    def make_piece(batch: list[_ReadSpan]) -> int:
        fresh = [read for read in batch if read.number not in read.work.done]
        if fresh:
            runs = encode_groups([(read.items, read.counter) for read in fresh], tokenizer)
            spans = [_span(read, run, tokenizer) for read, run in zip(fresh, runs, strict=True)]
            store.publish(spans, Tokens.join(runs))
        return sum(read.file_bytes for read in batch)

    # Encoding releases the GIL, so the next piece is read while this one is encoded and uploaded.
    for file_bytes in overlapped(make_piece, _fill_pieces(_read_all(assignment.work_items)), at_once=2):
        on_bytes(file_bytes)
    release_freed_memory()  # the tokenizer's threads leave hundreds of MB


def _span(read: _ReadSpan, run: Tokens, tokenizer: Tokenizer | None) -> TokenizedSpan:
    file = read.work.file
    skipped = dict(read.counter.skipped)
    documents = [] if file.holds_tokens else cast(list[Passage | Conversation], read.items)
    texts = ""
    if tokenizer and file.rules >= Rules.V3 and not file.holds_tokens:
        texts = describe_texts(documents)
        if tokenizer.unknown is not None:
            count = int(np.count_nonzero(run.ids == tokenizer.unknown))
            if count:
                skipped[_UNKNOWN] = count
    return TokenizedSpan(
        file.tokens_key,
        read.work.file_range,
        read.number,
        read.last,
        len(run),
        skipped,
        texts,
        read.counter.filtered_example,
        describe_records(documents),
        read.counter.lines if read.last else 0,
    )


def _read_all(work_items: Iterable[WorkItem]) -> Iterator[_ReadSpan]:
    def is_small_and_remote(work: WorkItem) -> bool:
        return work.file.size < _SMALL_FILE_BYTES and not urls.is_local(work.file.blob.url)

    for together, group in itertools.groupby(work_items, is_small_and_remote):
        if together:
            for spans in overlapped(lambda work: list(_read(work)), group, _SMALL_FILES_AT_ONCE):
                yield from spans
        else:
            for work in group:
                yield from _read(work)


def _read(work: WorkItem) -> Iterator[_ReadSpan]:
    counter = skip_counter_for(work.file, work.file_range)
    left = work.size
    batches = in_batches(read_file(work.file, counter, work.file_range), pieces.SPAN_CHARACTERS)
    for number, items in enumerate(itertools.chain(batches, [[]])):
        for blob in work.file.blobs:
            _require_unchanged(blob)
        size = sum(map(size_of, items))
        read = _ReadSpan(work, number, items, size, dataclasses.replace(counter), file_bytes=left)
        counter.skipped = Counter()  # the counts so far stay with that span
        if read.last:
            yield read
            return
        # How much text an archive holds is not known until its end, so progress never takes more than half of the rest.
        read = read._replace(file_bytes=min(left // 2, size))
        yield read
        left -= read.file_bytes


def _require_unchanged(blob: Blob) -> None:
    """Spans are stored under the file's hash, so they must come from the bytes that were hashed."""
    if not is_unchanged(blob):
        raise BadInputError(
            f"{blob.url} changed while it was being read.", "Wait until it is written in full, then run again."
        )


def _fill_pieces(spans: Iterator[_ReadSpan]) -> Iterator[list[_ReadSpan]]:
    batch = []
    size = 0
    try:
        for span in spans:
            batch.append(span)
            size += span.size
            if size >= pieces.SPAN_CHARACTERS:
                yield batch
                batch = []
                size = 0
    except MilepostError:
        if batch:
            yield batch  # the files before a bad one are still worth keeping
        raise
    if batch:
        yield batch
