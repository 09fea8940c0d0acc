"""Tokenized text in the store.

Each range of a file is cut into spans, by its own content alone. A piece holds one large span or many small ones,
and is published as soon as it is full, so a kill loses little and a new file costs only its own spans.
"""

import hashlib
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.errors import DamagedError
from ...core.records import Record
from ..corpus import ranges
from ..corpus.documents import BAD_RECORDS
from ..corpus.files import CorpusFile
from ..corpus.ranges import FileRange
from ..store import Store, StoredFile, digest_of
from ..store.transfers import overlapped
from .tokens import Tokens, dtype_for

SPAN_CHARACTERS = 8 << 20

_HELD_PIECES = 16


@dataclass(frozen=True, slots=True)
class Span:
    file: str
    """The `tokens_key` of a CorpusFile."""
    portion: FileRange
    """This name is stored."""
    number: int
    last: bool
    """This says whether it is the last span of its range."""
    tokens: int
    skipped: dict[str, int]


class Piece(Record):
    tokens: StoredFile
    dtype: str
    largest_id: int
    spans: tuple[Span, ...]


class StoredSpan(NamedTuple):
    span: Span
    piece: Piece
    start: int
    """Its first token has this place in the piece."""
    piece_tokens: int


class Pieces:
    """What the store holds for one tokenizer, as of the latest `refresh`."""

    def __init__(self, data: Store, tokenizer_sha256: str | None) -> None:
        self._data = data
        # Spans that were cut to other sizes would not join up.
        self.folder = f"pieces/{digest_of([tokenizer_sha256, ranges.RANGE_BYTES, SPAN_CHARACTERS])}"
        self._spans: dict[tuple[str, int], dict[int, StoredSpan]] = {}
        self._known: set[str] = set()

    def refresh(self) -> "Pieces":
        present = {f"{self.folder}/{name}" for name in self._data.names(self.folder)}
        paths = sorted(path for path in present - self._known if path.endswith(".json"))
        pieces = overlapped(lambda path: self._data.read_record(path, Piece), paths, at_once=16)
        for path, piece in zip(paths, pieces, strict=True):
            if piece and piece.tokens.path in present:
                self._known.add(path)
                *starts, total = itertools.accumulate((span.tokens for span in piece.spans), initial=0)
                for span, start in zip(piece.spans, starts, strict=True):
                    stored = StoredSpan(span, piece, start, total)
                    self._spans.setdefault((span.file, span.portion.start), {})[span.number] = stored
        return self

    def of_range(self, file: CorpusFile, start: int) -> dict[int, StoredSpan]:
        """Gives the spans by number. One that left out bad records serves only a source that asks for that."""
        spans = self._spans.get((file.tokens_key, start), {})
        return {n: it for n, it in spans.items() if file.skips_bad_records or BAD_RECORDS not in it.span.skipped}

    def of_file(self, file: CorpusFile) -> list[StoredSpan] | None:
        """Gives the file's spans in order, or None unless they are all there."""
        found: list[StoredSpan] = []
        start: int | None = 0
        while start is not None:
            if not is_complete(spans := self.of_range(file, start)):
                return None
            found += [spans[number] for number in range(len(spans))]
            start = found[-1].span.portion.stop
        return found

    def publish(self, spans: Sequence[Span], tokens: Tokens) -> None:
        largest_id = int(tokens.ids.max(initial=0))
        payload = tokens.to_bytes(dtype := dtype_for(largest_id + 1))
        stored = self._data.put(f"{self.folder}/{hashlib.sha256(payload).hexdigest()}.bin", payload)
        piece = Piece(tokens=stored, dtype=dtype, largest_id=largest_id, spans=tuple(spans))
        self._data.publish(self._path_of(piece), piece)

    def copy_to(self, target: Store, files: Iterable[CorpusFile]) -> None:
        """Copies the pieces that hold the tokens of these files."""

        def copy(piece: Piece) -> None:
            target.copy(self._data, piece.tokens, piece.tokens.path)
            target.publish(self._path_of(piece), piece)

        used = {id(stored.piece): stored.piece for file in files for stored in self.of_file(file) or ()}
        for _ in overlapped(copy, used.values(), at_once=4):
            pass

    def _path_of(self, piece: Piece) -> str:
        return f"{self.folder}/{digest_of([(span.file, span.portion, span.number) for span in piece.spans])}.json"

    def tokens(self, spans: Sequence[StoredSpan]) -> Iterator[Tokens]:
        """A piece is held only while a later span needs it."""
        uses = Counter(stored.piece.tokens.path for stored in spans)
        held: OrderedDict[str, bytes] = OrderedDict()
        for span, piece, start, piece_tokens in spans:
            payload = held.pop(path := piece.tokens.path, None) or self._fetch(piece.tokens)
            uses[path] -= 1
            if uses[path]:
                held[path] = payload
                if len(held) > _HELD_PIECES:
                    held.popitem(last=False)
            if span.tokens:
                yield Tokens.from_bytes(payload, piece.dtype, piece_tokens, start, start + span.tokens)

    def _fetch(self, file: StoredFile) -> bytes:
        try:
            return self._data.fetch(file)
        except DamagedError as error:
            raise DamagedError(error.cause, "Delete it and run the config again: its text is tokenized anew.") from None


def is_complete(spans: dict[int, StoredSpan]) -> bool:
    return (final := spans.get(len(spans) - 1)) is not None and final.span.last


def count_skipped(spans: Iterable[StoredSpan]) -> Counter[str]:
    skipped: Counter[str] = Counter()
    for stored in spans:
        skipped.update(stored.span.skipped)
    return skipped
