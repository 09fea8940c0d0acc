"""Traces the rows of a batch back to the files and records that they came from, with the store alone.

A row is some stretches of a part's stream of tokens. Packing stores where each run of a file's tokens went (pieces.py),
and those records are in the order of the stream, so a binary search finds the file of any token. That is cheap enough
for every row of a batch. Finding the record means counting the documents before it, among a few megabytes of tokens, so
`place_of` does that only on request.

The first releases kept no such records. Their rows can be traced only as far as their part of the mixture.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.config import Data
from ...core.config.data import source_names
from ...core.order.recutting import Stretch
from ...core.order.segments import Segments, segment_of
from ...core.records import IGNORE
from ...storage.store import Store, StoredFile
from ...storage.store.transfers import SMALL_FILES_AT_ONCE, overlapped
from ..corpus.files import CorpusFile, is_under
from ..corpus.formats import TABLE_FORMATS
from ..corpus.inventory import Corpus
from ..corpus.ranges import FileRange
from ..corpus.rules import Rules
from .batches import Batch, Batches
from .document_hashes import records_in
from .manifest import read_manifest
from .pieces import FileOffset, PackedPart, PackedPiece, Pieces, TokenizedSpan
from .routes import KEPT
from .rows import stretches_of_rows
from .tokens import Tokens

# The tokens of a piece take up to some tens of megabytes.
_HELD_PIECES = 4


class Fragment(NamedTuple):
    """As much of one document as lies in one row."""

    row: int
    columns: slice
    """Its place in the row's ids. The target in column N of a batch is the id in column N + 1."""
    part: int
    start: int
    """Its first token has this place in its part's stream."""
    source: str = ""
    file: CorpusFile | None = None

    @property
    def targets(self) -> tuple[int, slice]:
        """Picks its targets, or their losses, out of those of the batch."""
        return self.row, slice(max(0, self.columns.start - 1), self.columns.stop - 1)


class Place(NamedTuple):
    """Where a token is in its file. What the store does not know is None."""

    line: int | None = None
    row: int | None = None
    """Parquet and Arrow have rows in place of lines."""
    document: int | None = None
    """It counts the documents that the file gave, from 1."""
    token: int | None = None
    """This many of the file's tokens come before it."""
    from_byte: int = 0
    """In a part that a sample has taken, all but `row` count from this byte of the file."""
    in_range: tuple[FileRange, int] | None = None
    """The range of the file that holds the record, and the number that a reader of that range gives it."""


class _Found(NamedTuple):
    piece: int
    span: int
    token: int
    """Its place among the tokens of the piece."""


class _PartIndex:
    """Finds the span that a token of a part's training stream came from."""

    def __init__(self, data: Store, part: PackedPart) -> None:
        self._data = data
        self._part = part
        self.piece = cache(self._fetch)
        self._tokens = lru_cache(_HELD_PIECES)(self._read)
        self._edges = cache(self._edges_of)

    def find(self, token: int) -> _Found:
        numbers = range(len(self._part.pieces))
        number = bisect.bisect_right(numbers, token, key=lambda each: self.piece(each).starts[KEPT]) - 1
        kept_before, kept_starts, span_stops = self._edges(number)
        token -= self.piece(number).starts[KEPT]
        stretch = bisect.bisect_right(kept_before, token) - 1
        token += kept_starts[stretch] - kept_before[stretch]
        return _Found(number, bisect.bisect_right(span_stops, token), token)

    def span(self, found: _Found) -> TokenizedSpan:
        return self.piece(found.piece).spans[found.span]

    def position(self, found: _Found) -> tuple[FileOffset | None, int, int]:
        """Returns the offset of the token's span in its file, and the tokens and documents before it in that span."""
        piece = self.piece(found.piece)
        tokens = self._tokens(found.piece)
        opens_file = piece.spans[0].number == 0 and piece.spans[0].portion.start == 0
        offset = FileOffset() if opens_file else piece.offset
        start = 0
        for span in piece.spans[: found.span]:
            if offset is not None or span.ends_file:
                offset = (offset or FileOffset()).after(span, tokens[start : start + span.tokens])
            start += span.tokens
        return offset, found.token - start, int(tokens.ends[start : found.token].sum())

    def _fetch(self, number: int) -> PackedPiece:
        return self._data.fetch_record(self._part.pieces[number], PackedPiece)

    def _read(self, number: int) -> Tokens:
        return self.piece(number).read(self._data, self._part.streams)

    def _edges_of(self, number: int) -> tuple[list[int], list[int], list[int]]:
        """Returns the start of each stretch that trains, in the stream and in the piece, and the stop of each span."""
        piece = self.piece(number)
        kept = [(start, stop) for start, stop, stream in piece.route.stretches() if stream == KEPT]
        kept_before = list(itertools.accumulate((stop - start for start, stop in kept), initial=0))
        span_stops = list(itertools.accumulate(span.tokens for span in piece.spans))
        return kept_before[:-1], [start for start, _ in kept], span_stops


class TracedBatch:
    """The batch of one step, with the source and the file of each document in it."""

    def __init__(self, data: Store, segments: Segments, step: int, corpus: StoredFile, settings: Data) -> None:
        """`corpus` and `settings` are those that the run had at that step."""
        segment = segment_of(segments, step)
        self._data = data
        self._dataset = read_manifest(data, segment.dataset)
        self._corpus = data.fetch_record(corpus, Corpus)
        self._settings = settings
        self._names = source_names(settings.train)
        self._indexes: dict[int, _PartIndex] = {}
        with closing(Batches(data, segments)) as batches:
            self.batch = batches.at(step, read_ahead=False)
            stretches = batches.stretches_at(step)
        by_part = defaultdict(list)
        for fragment in self._fragments(stretches, segment.seq_len):
            if (self.batch.targets[fragment.targets] != IGNORE).any():
                by_part[fragment.part].append(fragment)
        self.fragments = [named for part, its in by_part.items() for named in self._named(part, its)]
        """Those that have a target, in the order of the batch."""

    def place_of(self, fragment: Fragment) -> Place:
        index = self._indexes.get(fragment.part)
        file = fragment.file
        if not (index and file):
            return Place()
        found = index.find(fragment.start)
        span = index.span(found)
        offset, tokens, documents = index.position(found)
        records = records_in(span)
        record = records[documents] if records else None
        is_table = file.reading.format in TABLE_FORMATS
        place = Place(in_range=(span.portion, record) if record else None, row=record if is_table else None)
        if offset is None:
            return place
        if file.excerpt and is_table:
            return place  # Its documents are counted from some row group, which would only mislead.
        return place._replace(
            line=offset.lines + record if record and not is_table else None,
            document=offset.documents + documents + 1,
            token=offset.tokens + tokens,
            from_byte=file.excerpt.offset if file.excerpt else 0,
        )

    def _fragments(self, rows: Sequence[tuple[int, list[Stretch]]], seq_len: int) -> Iterator[Fragment]:
        streams = self._dataset.at(seq_len).train
        whole_rows = {}
        for part, stream in enumerate(streams):
            if stream.row_tokens:
                numbers = [row[0].start // stream.row_tokens for its_part, row in rows if its_part == part]
                whole_rows[part] = stretches_of_rows(self._data, self._dataset, seq_len, part, numbers)
        for row, (part, stretches) in enumerate(rows):
            if part in whole_rows:
                column = 0
                for start, length in whole_rows[part][stretches[0].start // streams[part].row_tokens]:
                    yield Fragment(row, slice(column, column + length + 1), part, start)
                    column += length + 1
            else:
                yield from _cut_at_documents(self.batch, row, part, stretches)

    def _named(self, part: int, fragments: list[Fragment]) -> Iterator[Fragment]:
        its_files = self._corpus.train[part] if part < len(self._corpus.train) else ()
        files: dict[str, CorpusFile | None] = {}
        keys: list[str] = []
        # Runs that share a store may have packed the same tokens from other files.
        for index in self._candidate_indexes(part):
            starts = [fragment.start for fragment in fragments]
            keys = [index.span(found).file for found in overlapped(index.find, starts, SMALL_FILES_AT_ONCE)]
            files = dict.fromkeys(keys)
            for candidate in its_files:  # Of two files with the same content, the first is named.
                if files.get(candidate.tokens_key, candidate) is None:
                    files[candidate.tokens_key] = candidate
            self._indexes[part] = index
            if all(files.values()):
                break
        only_file = next(iter(its_files)) if len(its_files) == 1 else None
        for fragment, key in itertools.zip_longest(fragments, keys):
            file = files.get(key) if key else only_file
            yield fragment._replace(source=self._source_of(part, file), file=file)

    def _candidate_indexes(self, part: int) -> Iterator[_PartIndex]:
        identity = self._dataset.train[part].identity
        for _, packed in Pieces(self._data, self._dataset.tokenizer_sha256).parts():
            if packed.streams[KEPT].identity == identity:
                yield _PartIndex(self._data, packed)

    def _source_of(self, part: int, file: CorpusFile | None) -> str:
        number = source_number(self._settings, self._corpus.rules, part, file)
        return " or ".join(self._names) if number is None else self._names[number]


def source_number(settings: Data, rules: Rules, part: int, file: CorpusFile | None) -> int | None:
    """Returns the place in `data.train` of the source that a part's file is from, if that is known."""
    sources = settings.train
    if len(settings.parts) == len(sources):
        return part if part < len(sources) else None
    if not file:
        return None
    if rules >= Rules.V3 and file.source < len(sources):
        return file.source
    # Earlier rules did not number the files of pooled sources.
    return next((number for number, source in enumerate(sources) if is_under(file, source.path)), None)


def _cut_at_documents(batch: Batch, row: int, part: int, stretches: Sequence[Stretch]) -> Iterator[Fragment]:
    """Cuts a row whose stretches follow each other. The batch has a document end at each seam between them."""
    documents = batch.documents[row]
    firsts: NDArray[np.int64] = np.flatnonzero(np.diff(documents)) + 1
    seams = list(itertools.accumulate((stretch.length for stretch in stretches), initial=0))
    # A batch does not say whether its last id starts a document, so that one counts for the document before it.
    for first, stop in itertools.pairwise([0, *firsts.tolist(), len(documents) + 1]):
        stretch = bisect.bisect_right(seams, first) - 1
        yield Fragment(row, slice(first, stop), part, stretches[stretch].start + first - seams[stretch])
