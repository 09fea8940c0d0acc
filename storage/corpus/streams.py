"""Opens a corpus file wherever it is, decompressed and decoded."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

from ...core.errors import BadInputError
from ...core.text import encoding_of
from .access import REMOTE_BLOCK_BYTES, open_url
from .archives import readable_url
from .compression import DAMAGE, decompressed
from .files import Blob
from .rules import utf16_of_earlier_rules

HEAD_BYTES = 8192

_CONTROL = re.compile(rb"[\x01-\x06]")


def open_raw(blob: Blob, block_bytes: int = REMOTE_BLOCK_BYTES) -> AbstractContextManager[IO[bytes]]:
    return open_url(readable_url(blob), blob.options, block_bytes)


@contextmanager
def open_bytes(blob: Blob, block_bytes: int = REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    with open_raw(blob, block_bytes) as raw, decompressed(raw, blob.url) as file:
        yield file


def read_head(blob: Blob, size: int = HEAD_BYTES) -> bytes:
    with open_bytes(blob, block_bytes=1 << 18) as file:
        return file.read(size)


def is_utf8(head: bytes) -> bool:
    """It may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def lines_before(blob: Blob, offset: int) -> int:
    with open_raw(blob) as file:
        return sum(file.read(min(1 << 20, offset - start)).count(b"\n") for start in range(0, offset, 1 << 20))


def text_encoding(head: bytes, declared: str | None) -> str | None:
    """Returns None if the file is not text."""
    if (encoding := encoding_of(head)) != "utf-8-sig":
        return encoding
    if declared and not head.startswith(b"\xef\xbb\xbf"):
        return declared
    if b"\0" not in head:
        is_binary = head.startswith(b"%PDF-") or (not is_utf8(head) and _CONTROL.search(head))
        return None if is_binary else encoding
    if head.count(0) <= len(head) // 64 and not _CONTROL.search(head) and is_utf8(head):
        return encoding  # scraped text has the odd NUL
    return None


class TextStream:
    """Decoded text that knows its line. Line ends become \\n, and undecodable bytes lone surrogates."""

    def __init__(self, file: IO[str], head: str) -> None:
        self._file = file
        self.head = head
        """The start of the whole file, to recognise its layout by."""
        self.line = 1
        """The line that the next read starts on."""

    def read(self, size: int) -> str:
        return self._count(self._file.read(size))

    def readline(self, limit: int) -> str:
        return self._count(self._file.readline(limit))

    def _count(self, text: str) -> str:
        self.line += text.count("\n")
        return text


class _Limited(io.RawIOBase):
    """The next so many bytes of a file."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(min(len(buffer), self._left))
        buffer[: len(data)], self._left = data, self._left - len(data)
        return len(data)


@contextmanager
def open_text(blob: Blob, declared: str | None, start: int = 0, stop: int | None = None) -> Iterator[TextStream]:
    """The text between two offsets in bytes. Lines are counted from `start`."""
    with open_bytes(blob) as file:
        head = file.read(HEAD_BYTES)
        # Only the earlier rules choose a file that is not text by its head.
        encoding = text_encoding(head, declared) or utf16_of_earlier_rules(head) or "utf-8-sig"
        file.seek(start)
        file_range = file if stop is None else io.BufferedReader(_Limited(file, stop - start), 1 << 16)
        stream = TextStream(
            io.TextIOWrapper(file_range, encoding, errors="surrogateescape"),
            head.decode(encoding, "ignore").replace("\r\n", "\n").replace("\r", "\n"),
        )
        try:
            yield stream
        except UnicodeError:
            raise BadInputError(
                f"{blob.url} is not valid {encoding} after line {stream.line}.",
                "Save it as UTF-8, or set `encoding` on this source.",
            ) from None
        except (*DAMAGE, OSError) as error:
            error.add_note(f" (it reads up to line {stream.line})")
            raise
