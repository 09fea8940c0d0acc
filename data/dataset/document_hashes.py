"""What the validation split needs to know of a document's text, once only its tokens are stored.

Tokens cannot be turned back into the same text under every tokenizer, since normalizers and chat templates
differ. So each span (the tokens of a few megabytes of one file) stores a hash and a size for each of its
documents, in nine bytes, taken from the text as it was read. A long document has an entry in each of its spans.
A span also stores the line or row that each document came from, so that a row of a batch can be traced back.
"""

import base64
import bisect
import hashlib
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..corpus.documents import Conversation, Passage
from ..tokenizer.tokenizer import Tokenizer
from .pieces import Pieces, StoredSpan, TokenizedSpan
from .split import Document

# The start of the hash, the bytes in this span, and whether the document ends in this span.
_ENTRY = struct.Struct("<4sI?")
# A tail starts at a word, if one starts this many bytes before its exact place. Every tokenizer can cut there.
_LONGEST_WORD = 64


def describe_texts(items: Iterable[Passage | Conversation]) -> str:
    """Returns a span's entries in base 64. A long document is hashed by its first passage."""
    entries = []
    digest = b""
    size = 0
    for item in items:
        if isinstance(item, Passage):
            text = item.text.encode()
            ends = item.ends_document
        else:
            text = "\n".join(item.texts).encode()
            ends = True
        digest = digest or hashlib.sha256(text).digest()
        size += len(text)
        if ends:
            entries.append(_ENTRY.pack(digest, size, True))
            digest = b""
            size = 0
    if digest:
        entries.append(_ENTRY.pack(digest, size, False))
    return base64.b64encode(b"".join(entries)).decode()


def describe_records(items: Sequence[Passage | Conversation]) -> str:
    """Writes the line or row of each document of a span, as in `1-500,502-800`. Plain text gives an empty string."""
    stretches: list[list[int]] = []
    for place, item in enumerate(items):
        continues = place and isinstance(item, Passage) and not item.starts_document
        if continues or not item.number:
            continue
        if stretches and stretches[-1][1] + 1 == item.number:
            stretches[-1][1] = item.number
        else:
            stretches.append([item.number, item.number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in stretches)


def records_in(span: TokenizedSpan) -> list[int]:
    """Undoes `describe_records`."""
    numbers: list[int] = []
    for stretch in filter(None, span.records.split(",")):
        first, _, last = stretch.partition("-")
        numbers += range(int(first), int(last or first) + 1)
    return numbers


def ends_a_document(span: TokenizedSpan) -> bool:
    """Of a span without entries, that is known only at the end of its file."""
    last_entry = base64.b64decode(span.texts)[-_ENTRY.size :]
    return span.ends_file or bool(last_entry and _ENTRY.unpack(last_entry)[2])


def drawn_by_text(documents: Iterable[Document], spans: Iterable[StoredSpan]) -> Iterator[Document]:
    """Gives the documents of these spans the draws and the sizes of their texts."""
    for document, (draw, size) in zip(documents, _texts_in(spans), strict=True):
        yield Document(document.start, document.stop, document.digest, draw, size)


def _texts_in(spans: Iterable[StoredSpan]) -> Iterator[tuple[int, int]]:
    """Yields the draw and the size of each document. Its 32 bits of hash are the high half of the draw."""
    first = b""
    size = 0
    for stored in spans:
        for digest, more, ends in _ENTRY.iter_unpack(base64.b64decode(stored.span.texts)):
            first = first or digest
            size += more
            if ends:
                yield int.from_bytes(first) << 32, size + 1  # The end of a document counts as a byte.
                first = b""
                size = 0


class TailFinder:
    """Finds the token at which the last so many bytes of a document start, by reading its spans from the end."""

    def __init__(self, pieces: Pieces, spans: Iterable[StoredSpan], tokenizer: Tokenizer) -> None:
        self._pieces = pieces
        self._unlisted = spans
        self._tokenizer = tokenizer
        self._spans: list[StoredSpan] = []
        self._starts: list[int] = []
        self._tail_tokens: dict[int, int] = {}

    def __call__(self, document: Document, size: int) -> int:
        if document.digest not in self._tail_tokens:  # Copies have the same tail.
            self._tail_tokens[document.digest] = max(2, self._count_tokens(document, size))
        return max(document.start + 1, document.stop - self._tail_tokens[document.digest])

    def _count_tokens(self, document: Document, size: int) -> int:
        tokens = 0
        left = size - 1
        for ids in self._backwards(document):
            bytes_so_far = np.cumsum(self._tokenizer.byte_lengths[ids])
            reached = int(np.searchsorted(bytes_so_far, left))
            if reached < len(ids):
                slack = min(_LONGEST_WORD, size // 4) - (int(bytes_so_far[reached]) - left)
                spellings = [self._tokenizer.spellings[token] for token in ids[reached:][: _LONGEST_WORD + 2]]
                return tokens + reached + 1 + _tokens_to_word_start(spellings, slack)
            tokens += len(ids)
            left -= int(bytes_so_far[-1])
        return tokens

    def _backwards(self, document: Document) -> Iterator[np.ndarray]:
        """Yields the document's ids in reverse order, a span at a time."""
        if not self._spans:  # Most corpora have no tail to find, and their spans need not be held.
            self._spans = [stored for stored in self._unlisted if stored.span.tokens]
            self._starts = list(itertools.accumulate((stored.span.tokens for stored in self._spans), initial=0))
        first = bisect.bisect_right(self._starts, document.start) - 1
        for number in reversed(range(first, bisect.bisect_left(self._starts, document.stop))):
            [(_, run)] = self._pieces.runs([self._spans[number]])
            start = self._starts[number]
            yield run.ids[max(0, document.start - start) : document.stop - start][::-1]


def _tokens_to_word_start(spellings: Sequence[bytes], most_bytes: int) -> int:
    """`spellings` go backwards through a text. Returns how many further tokens reach a space that follows a word."""
    for further, (token, before) in enumerate(itertools.pairwise(spellings)):
        if most_bytes < 0:
            break
        if token.startswith(b" ") and not before[-1:].isspace():
            return further
        most_bytes -= len(before)
    return 0
