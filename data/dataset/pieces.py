"""Finds, reads and publishes the tokens of files, so that no file is tokenized twice.

A span is the tokens of a few megabytes of one file. Where spans are cut depends on that file's content alone. A
piece is a stored object that holds one large span or many small ones. It is published as soon as it is full, so
a kill loses little and a new file costs only its own spans.

Once a piece is packed, it is deleted, and a small record says where in the shards its spans are. `Pieces` reads
both kinds alike. Other runs may publish and delete in the same store at any time.
"""

import hashlib
import json
import sqlite3
import threading
import weakref
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.errors import BadInputError, DamagedError
from ...core.records import Record
from ...storage.store import Store, StoredFile, digest_of, seal
from ...storage.store.transfers import overlapped
from ..corpus import ranges
from ..corpus.documents import BAD_RECORDS
from ..corpus.files import CorpusFile
from ..corpus.ranges import FileRange
from .blocks import read_stretch, widened
from .routes import StreamRouting, rejoin
from .shards import Stream, stored_shards
from .tokens import Tokens, dtype_for


@dataclass(frozen=True, slots=True)
class TokenizedSpan:
    file: str
    """The `tokens_key` of a CorpusFile."""
    portion: FileRange
    """The range of the file's bytes that the span is a part of. Stored records fix this field's name."""
    number: int
    last: bool
    """This says whether it is the last span of its range."""
    tokens: int
    skipped: dict[str, int]
    texts: str = ""
    """A hash and a size for each of its documents, as `describe_texts` writes them."""
    filtered_example: str = ""
    """A record of its range that did not pass `where`."""
    records: str = ""
    """The line or row of each of its documents, as `describe_records` writes them."""
    lines: int = 0
    """The last span of a range of JSON has the number of lines in that range."""

    @property
    def ends_file(self) -> bool:
        return self.last and self.portion.stop is None


class TokenizedPiece(Record):
    tokens: StoredFile
    dtype: str
    largest_id: int
    spans: tuple[TokenizedSpan, ...]


class FileOffset(NamedTuple):
    """Says how much of a file comes before some place in it."""

    tokens: int = 0
    documents: int = 0
    lines: int = 0
    """Only the lines of earlier ranges count, since records are numbered within their range."""

    def after(self, span: TokenizedSpan, tokens: Tokens) -> "FileOffset":
        """Returns the offset of the span that is packed next."""
        if span.ends_file:
            return FileOffset()
        documents = self.documents + int(tokens.ends.sum())
        return FileOffset(self.tokens + span.tokens, documents, self.lines + span.lines)


class PackedPiece(Record):
    """Says where in the streams of a part some consecutive spans went."""

    largest_id: int
    spans: tuple[TokenizedSpan, ...]
    route: StreamRouting
    starts: tuple[int, ...]
    """Each stream had this many tokens before."""
    offset: FileOffset | None = None
    """Where its first span is in its file. Earlier releases did not record that."""

    def is_readable(self, streams: tuple[Stream, ...], present: Container[str]) -> bool:
        """Says whether all the shards that hold its tokens are `present`."""
        for stream, start, length in zip(streams, self.starts, self.route.lengths, strict=True):
            if length and not all(shard.path in present for shard in stream.shards_of(*widened(start, length))):
                return False
        return True

    def read(self, data: Store, streams: tuple[Stream, ...]) -> Tokens:
        stretches = zip(streams, self.starts, self.route.lengths, strict=True)
        return rejoin([read_stretch(data, *stretch) for stretch in stretches], self.route)


class PackedPart(Record):
    streams: tuple[Stream, ...]
    """These are the tokens that are kept, those that are held out, and those that are left out."""
    pieces: tuple[StoredFile, ...]


SPAN_CHARACTERS = 8 << 20

# Small files of one piece need not be read in a row, so this many partly read pieces stay in memory.
_HELD_PIECES = 16
# Small spans are read in groups of up to this many tokens or spans, which share the cost of a call and a record.
_RUN_TOKENS = 1 << 20
_RUN_SPANS = 5000
# The folders for the records of packed parts and packed pieces.
_PARTS = "parts"
_ROUTES = "routes"


class PieceInfo(NamedTuple):
    """What is kept in memory about a piece: all but the list of its spans."""

    path: str
    file: StoredFile
    """This holds the tokens, or for a packed piece its record."""
    tokens: int
    spans: int
    largest_id: int
    dtype: str = ""
    streams: tuple[Stream, ...] = ()
    """Only a packed piece has these."""


class StoredSpan(NamedTuple):
    span: TokenizedSpan
    holder: PieceInfo
    start: int
    """Its first token has this place in the piece."""


class Pieces:
    """What the store holds for one tokenizer, as of the latest `refresh`."""

    def __init__(self, data: Store, tokenizer_sha256: str | None) -> None:
        self._data = data
        self._tokenizer_sha256 = tokenizer_sha256
        # Spans that were cut to other sizes would not join up.
        self.folder = f"pieces/{digest_of([tokenizer_sha256, ranges.RANGE_BYTES, SPAN_CHARACTERS])}"
        self.signature_folder = f"{self.folder}/signatures"
        self._holders: list[PieceInfo] = []
        self._known: set[str] = set()
        self._half_deleted: dict[str, TokenizedPiece] = {}
        # A corpus may have millions of files, so their spans are listed in a temporary database on disk.
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index_lock = threading.Lock()  # Packing reads ahead in a thread.
        self._index.execute(
            "CREATE TABLE spans "
            "(file, start, stop, number, last, tokens, skipped, texts, example, records, lines, packed, holder, at)"
        )
        self._index.execute("CREATE INDEX by_range ON spans (file, start)")
        weakref.finalize(self, self._index.close)

    def refresh(self) -> "Pieces":
        """Parts are listed last, since another run deletes a piece only after it has published its part."""
        present = self._paths(self.folder)
        paths = sorted(path for path in present - self._known if path.endswith(".json"))
        pieces = overlapped(lambda path: self._data.read_record(path, TokenizedPiece), paths, at_once=16)
        for path, piece in zip(paths, pieces, strict=True):
            if piece and piece.tokens.path in present:
                self._add(path, piece.tokens, piece, dtype=piece.dtype)
            elif piece:
                self._half_deleted[path] = piece
        parts = list(self.parts())
        if parts:
            shards = stored_shards(self._data)
            for _, part in parts:
                files = [file for file in part.pieces if file.path not in self._known]
                packed = overlapped(lambda file: self._data.read_record(file.path, PackedPiece), files, at_once=4)
                for file, packed_piece in zip(files, packed, strict=True):
                    if packed_piece and packed_piece.is_readable(part.streams, shards):
                        self._add(file.path, file, packed_piece, streams=part.streams)
        return self

    def of_range(self, file: CorpusFile, start: int) -> dict[int, StoredSpan]:
        """Gives the spans by number. One that left out bad records serves only a source that asks for that."""
        found = {}
        for stored in self._spans(file.tokens_key, start):
            if file.skips_bad_records or BAD_RECORDS not in stored.span.skipped:
                found[stored.span.number] = stored
        return found

    def of_file(self, file: CorpusFile) -> list[StoredSpan] | None:
        """Gives the file's spans in order, or None unless they are all there."""
        found: list[StoredSpan] = []
        start: int | None = 0
        while start is not None:
            spans = self.of_range(file, start)
            if not is_complete(spans):
                return None
            found += [spans[number] for number in range(len(spans))]
            start = found[-1].span.portion.stop
        return found

    def of_files(self, files: Iterable[CorpusFile]) -> Iterator[StoredSpan]:
        """Gives the spans of files that must all be tokenized."""
        for file in files:
            spans = self.of_file(file)
            if spans is None:
                raise BadInputError(
                    f"{self._data.url} lacks the tokens of {file.blob.url}, so it is an incomplete copy.",
                    "Finish copying it, or run its config where the corpus is.",
                )
            yield from spans

    def runs(self, spans: Iterable[StoredSpan]) -> Iterator[tuple[list[TokenizedSpan], Tokens]]:
        """Yields the tokens of one large span, or of many small ones, at a time."""
        held: OrderedDict[str, tuple[Tokens, int]] = OrderedDict()  # Each piece's tokens, and its unread spans.
        group: list[TokenizedSpan] = []
        tokens: list[Tokens] = []
        count = 0
        for stored in spans:
            if stored.holder.path not in held:
                stored, whole = self._fetch(stored)
                held[stored.holder.path] = whole, stored.holder.spans
            whole, spans_left = held.pop(stored.holder.path)
            if spans_left > 1:
                held[stored.holder.path] = whole, spans_left - 1
                if len(held) > _HELD_PIECES:
                    held.popitem(last=False)
            group.append(stored.span)
            tokens.append(whole[stored.start : stored.start + stored.span.tokens])
            count += stored.span.tokens
            if count >= _RUN_TOKENS or len(group) == _RUN_SPANS:
                yield group, Tokens.join(tokens)
                group = []
                tokens = []
                count = 0
        if group:
            yield group, Tokens.join(tokens)

    def publish(self, spans: Sequence[TokenizedSpan], tokens: Tokens) -> None:
        largest_id = int(tokens.ids.max(initial=0))
        dtype = dtype_for(largest_id + 1)
        payload = tokens.to_bytes(dtype)
        sha256 = hashlib.sha256(payload).hexdigest()
        path = f"{self.folder}/{sha256}.bin"
        self._data.write(path, payload)
        stored = StoredFile(path=path, size=len(payload), sha256=sha256)
        piece = TokenizedPiece(tokens=stored, dtype=dtype, largest_id=largest_id, spans=tuple(spans))
        name = digest_of([(span.file, span.portion, span.number) for span in spans])
        self._data.publish(f"{self.folder}/{name}.json", piece)

    def publish_packed(self, piece: PackedPiece) -> StoredFile:
        return self._put(_ROUTES, piece)

    def publish_part(self, part: PackedPart) -> None:
        if all(stream.tokens != 1 for stream in part.streams):  # No block holds a lone token.
            self._put(_PARTS, part)

    def delete_packed(self) -> None:
        """Deletes each piece whose spans can all be read from shards."""
        twin = "SELECT 1 FROM spans WHERE packed AND (file, start, number) = (own.file, own.start, own.number)"
        rows = self._index.execute(f"SELECT DISTINCT holder FROM spans own WHERE NOT EXISTS ({twin})")
        needed = {self._holders[number].file.path for (number,) in rows}  # Two pieces may have the same tokens.

        def delete(holder: PieceInfo) -> None:
            self._data.delete(holder.file.path)
            self._data.delete(holder.path)

        spare = (holder for holder in self._holders if not holder.streams and holder.file.path not in needed)
        for _ in overlapped(delete, spare, at_once=8):
            pass
        for path, piece in self._half_deleted.items():  # A kill came between a piece's two files.
            if all(self._is_packed(span) for span in piece.spans):
                self._data.delete(path)

    def copy_to(self, target: Store, files: Iterable[CorpusFile]) -> None:
        """Makes the tokens of these files available in `target`, through its shards where it has them."""
        shards = stored_shards(target)
        for path, part in self.parts():
            if all(shard.path in shards for stream in part.streams for shard in stream.shards):
                for _ in overlapped(lambda file: target.copy(self._data, file, file.path), part.pieces, at_once=8):
                    pass
                target.write(path, seal(part))
        theirs = Pieces(target, self._tokenizer_sha256).refresh()
        lacking = (span for file in files if theirs.of_file(file) is None for span in self.of_file(file) or ())
        for _ in overlapped(lambda run: theirs.publish(*run), self.runs(lacking), at_once=4):
            pass

    def _is_packed(self, span: TokenizedSpan) -> bool:
        copies = self._spans(span.file, span.portion.start)
        return any(stored.span == span and stored.holder.streams for stored in copies)

    def _paths(self, folder: str) -> set[str]:
        return {f"{folder}/{name}" for name in self._data.names(folder)}

    def parts(self) -> Iterator[tuple[str, PackedPart]]:
        for path in sorted(self._paths(f"{self.folder}/{_PARTS}")):
            if part := self._data.read_record(path, PackedPart):
                yield path, part

    def _put(self, folder: str, record: Record) -> StoredFile:
        sealed = seal(record)
        return self._data.put(f"{self.folder}/{folder}/{hashlib.sha256(sealed).hexdigest()}.json", sealed)

    def _add(
        self,
        path: str,
        file: StoredFile,
        piece: TokenizedPiece | PackedPiece,
        dtype: str = "",
        streams: tuple[Stream, ...] = (),
    ) -> None:
        is_packed = bool(streams)
        holder = len(self._holders)
        rows = []
        total = 0
        for span in piece.spans:
            fields = (span.file, *span.portion, span.number, span.last, span.tokens, json.dumps(span.skipped))
            about_documents = (span.texts, span.filtered_example, span.records, span.lines)
            rows.append((*fields, *about_documents, is_packed, holder, total))
            total += span.tokens
        with self._index_lock:
            self._index.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._holders.append(PieceInfo(path, file, total, len(piece.spans), piece.largest_id, dtype, streams))
        self._known.add(path)

    def _spans(self, key: str, start: int) -> Iterator[StoredSpan]:
        """Packed spans come last, and so are preferred."""
        columns = "stop, number, last, tokens, skipped, texts, example, records, lines, holder, at"
        query = f"SELECT {columns} FROM spans WHERE file = ? AND start = ? ORDER BY packed, holder"
        with self._index_lock:
            rows = self._index.execute(query, (key, start)).fetchall()
        for stop, number, last, tokens, skipped, *about_documents, holder, at in rows:
            portion = FileRange(start, stop)
            span = TokenizedSpan(key, portion, number, bool(last), tokens, json.loads(skipped), *about_documents)
            yield StoredSpan(span, self._holders[holder], at)

    def _fetch(self, stored: StoredSpan) -> tuple[StoredSpan, Tokens]:
        """Returns the whole piece. Where another run has packed and deleted it meanwhile, that is another one."""
        span, holder, _ = stored
        if holder.streams:
            return stored, self._data.fetch_record(holder.file, PackedPiece).read(self._data, holder.streams)
        try:
            return stored, Tokens.from_bytes(self._data.fetch(holder.file), holder.dtype, holder.tokens)
        except DamagedError as error:
            for other in self.refresh()._spans(span.file, span.portion.start):
                if (other.span.number, other.span.tokens) == (span.number, span.tokens) and other.holder.streams:
                    return self._fetch(other)
            raise DamagedError(error.cause, "Delete it and run the config again: its text is tokenized anew.") from None


def is_complete(spans: dict[int, StoredSpan]) -> bool:
    final = spans.get(len(spans) - 1)
    return final is not None and final.span.last
