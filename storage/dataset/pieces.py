"""Tokenized text in the store.

A file is cut into spans, by its own content alone. A piece holds one large span or many small ones, and is
published as soon as it is full, so a kill loses a piece at most and a new file costs only its own spans.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

from ...core.errors import BadInputError, DamagedError
from ...core.records import Record
from ..corpus.documents import Tally
from ..corpus.inventory import CorpusFile
from ..corpus.listing import find_files
from ..corpus.reading import Item, read_file, tally_for
from ..store import Store, StoredFile, digest_of
from ..store.transfers import overlapped
from ..tokenizer.tokenizer import Tokenizer
from .encoding import encode, in_batches, size_of
from .tokens import Tokens, dtype_for

SPAN_CHARACTERS = 8 << 20
_ASSIGNMENT_BYTES = 64 << 20
_ASSIGNMENT_FILES = 5000


class Span(Record):
    file: str
    """The key of a CorpusFile."""
    number: int
    last: bool
    start: int
    stop: int
    """Its tokens' place in the piece."""
    skipped: dict[str, int]


class Piece(Record):
    tokens: StoredFile
    dtype: str
    largest_id: int
    spans: tuple[Span, ...]


class Assignment(Record):
    """Files for one worker, with the numbers of the spans that each has in the store already."""

    files: tuple[tuple[CorpusFile, frozenset[int]], ...]

    @property
    def size(self) -> int:
        return sum(file.blob.size for file, _ in self.files)


def _folder(tokenizer_sha256: str | None) -> str:
    return f"pieces/{tokenizer_sha256 or 'no-tokenizer'}"


class Pieces:
    """What the store holds for one tokenizer."""

    def __init__(self, data: Store, tokenizer_sha256: str | None) -> None:
        self._data = data
        self._spans: dict[str, dict[int, tuple[Piece, Span]]] = {}
        self._fetch = lru_cache(maxsize=8)(self._fetch_tokens)
        folder = _folder(tokenizer_sha256)
        names = data.names(folder)
        present = {f"{folder}/{name}" for name in names}
        records = [f"{folder}/{name}" for name in names if name.endswith(".json")]
        for piece in overlapped(lambda path: data.read_record(path, Piece), records, at_once=8):
            for span in piece.spans if piece and piece.tokens.path in present else ():
                assert piece
                self._spans.setdefault(span.file, {})[span.number] = piece, span

    def has(self, key: str) -> bool:
        spans = self._spans.get(key, {})
        return any(span.last and span.number == len(spans) - 1 for _, span in spans.values())

    def assignments(self, files: Iterable[CorpusFile]) -> list[Assignment]:
        """The work that is left. Small files are grouped, in the order in which packing reads them."""
        by_key = {file.key: file for file in files}
        groups: list[list[tuple[CorpusFile, frozenset[int]]]] = []
        size = _ASSIGNMENT_BYTES
        for key in sorted(key for key in by_key if not self.has(key)):
            if size >= _ASSIGNMENT_BYTES or len(groups[-1]) == _ASSIGNMENT_FILES:
                groups.append([])
                size = 0
            groups[-1].append((by_key[key], frozenset(self._spans.get(key, ()))))
            size += by_key[key].blob.size
        return [Assignment(files=tuple(group)) for group in groups]

    def spans(self, keys: Iterable[str]) -> Iterator[tuple[Piece, Span]]:
        for key in keys:
            yield from (found for _, found in sorted(self._spans[key].items()))

    def tokens(self, keys: Iterable[str]) -> Iterator[Tokens]:
        for piece, span in self.spans(keys):
            if span.stop > span.start:
                count = piece.spans[-1].stop
                yield Tokens.from_bytes(self._fetch(piece.tokens), piece.dtype, count, span.start, span.stop)

    def _fetch_tokens(self, file: StoredFile) -> bytes:
        try:
            return self._data.fetch(file)
        except DamagedError as error:
            raise DamagedError(error.cause, "Delete it and run the config again: its text is tokenized anew.") from None


def tokenize(data: Store, tokenizer: Tokenizer | None, assignment: Assignment, on_bytes: Callable[[int], None]) -> None:
    """`on_bytes` hears of progress after each piece is published, and may raise to stop."""

    def make_piece(batch: list[_ReadSpan]) -> int:
        encoded = [(span, Tokens.join(list(encode(span.items, tokenizer, span.tally)))) for span in batch]
        _publish(data, tokenizer, encoded)
        return sum(span.file_bytes for span in batch)

    # Encoding releases the GIL, so the next piece is read while this one is encoded and uploaded.
    for file_bytes in overlapped(make_piece, _fill_pieces(_read_spans(assignment)), at_once=2):
        on_bytes(file_bytes)


class _ReadSpan:
    """A span that is read but not yet encoded."""

    def __init__(self, file: CorpusFile, number: int, items: list[Item], tally: Tally) -> None:
        self.key, self.number, self.items = file.key, number, items
        self.size = sum(size_of(item) + 64 for item in items)
        self.last = False
        self.file_bytes = 0
        self.tally = Tally(tally.url, tally.skip_bad_records)


def _read_spans(assignment: Assignment) -> Iterator[_ReadSpan]:
    for file, done in assignment.files:
        tally = tally_for(file)
        left = file.blob.size
        # A full span is never the last: an empty one follows if need be, so there is no need to read ahead.
        for number, items in enumerate(itertools.chain(in_batches(read_file(file, tally), SPAN_CHARACTERS), [[]])):
            span = _ReadSpan(file, number, items, tally)
            span.last = span.size < SPAN_CHARACTERS
            span.file_bytes = left if span.last else min(left // 2, span.size)
            left -= span.file_bytes
            if span.last:
                span.tally.skipped.update(tally.skipped)
            _require_unchanged(file)
            if number not in done:
                yield span
            if span.last:
                break


def _require_unchanged(file: CorpusFile) -> None:
    """Spans are stored under the file's hash, so they must come from the bytes that were hashed."""
    if [found[:3] for found in find_files(file.blob.url)] != [(file.blob.url, file.blob.size, file.blob.stamp)]:
        raise BadInputError(
            f"{file.blob.url} changed while it was being read.", "Wait until it is written in full, then run again."
        )


def _fill_pieces(spans: Iterator[_ReadSpan]) -> Iterator[list[_ReadSpan]]:
    batch, size = [], 0
    try:
        for span in spans:
            batch.append(span)
            if (size := size + span.size) >= SPAN_CHARACTERS:
                yield batch
                batch, size = [], 0
    except BadInputError:
        if batch:
            yield batch  # the files before a bad one are still worth keeping
        raise
    if batch:
        yield batch


def _publish(data: Store, tokenizer: Tokenizer | None, batch: Sequence[tuple[_ReadSpan, Tokens]]) -> None:
    tokens = Tokens.join([tokens for _, tokens in batch])
    largest_id = int(tokens.ids.max(initial=0))
    stops = list(itertools.accumulate(len(tokens) for _, tokens in batch))
    spans = tuple(
        Span(file=span.key, number=span.number, last=span.last, start=start, stop=stop, skipped=span.tally.skipped)
        for (span, _), start, stop in zip(batch, [0, *stops], stops, strict=False)
    )
    folder, dtype = _folder(tokenizer.sha256 if tokenizer else None), dtype_for(largest_id + 1)
    payload = tokens.to_bytes(dtype)
    stored = data.put(f"{folder}/{hashlib.sha256(payload).hexdigest()}.bin", payload)
    key = digest_of([(span.file, span.number) for span in spans])
    data.publish(f"{folder}/{key}.json", Piece(tokens=stored, dtype=dtype, largest_id=largest_id, spans=spans))


def count_skipped(spans: Iterable[tuple[Piece, Span]]) -> Counter[str]:
    return sum((Counter(span.skipped) for _, span in spans), Counter())
