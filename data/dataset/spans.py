"""The stored records of tokenized text.

A span is the tokens of a few megabytes of one file. Where spans are cut depends on that file's content alone. A piece
is a stored object that holds one large span or many small ones. It is published as soon as it is full, so a kill loses
little and a new file costs only its own spans. Once its spans are packed, the piece is deleted, and they are read back
from the shards.
"""

from collections.abc import Container
from dataclasses import dataclass

from ...core.records import Record
from ...storage.store import Store, StoredFile
from ..corpus.ranges import FileRange
from .blocks import read_stretch, widened
from .routes import Route, rejoin
from .shards import Stream
from .tokens import Tokens


@dataclass(frozen=True, slots=True)
class Span:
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


class Piece(Record):
    tokens: StoredFile
    dtype: str
    largest_id: int
    spans: tuple[Span, ...]


class PackedPiece(Record):
    """Says where in the streams of a part some consecutive spans went."""

    largest_id: int
    spans: tuple[Span, ...]
    route: Route
    starts: tuple[int, ...]
    """Each stream had this many tokens before."""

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
