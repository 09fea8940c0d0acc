"""Opens a corpus file wherever it is, decompressed and decoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

import fsspec

from ...core.errors import BadInputError, MilepostError, UnreachableError
from ...core.text import encoding_of
from ..store import urls

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 8192
ARCHIVE_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_REMOTE_BLOCK_BYTES = 8 << 20
_BROKEN_ARCHIVE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)
_ARCHIVE_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # a frame, or a skippable one
)
_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "azure", "gcsfs", "google")
_CONTROL = re.compile(rb"[\x01-\x06]")


def filesystem(url: str) -> tuple[Any, str]:
    options = {"use_listings_cache": False} if url.startswith(("s3://", "gs://", "az://")) else {}
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **options))


@contextmanager
def source_errors(url: str) -> Iterator[None]:
    """Each fsspec back end raises errors of its own, and many are not OSErrors."""
    try:
        yield
    except MilepostError:
        raise
    except Exception as error:
        remote = type(error).__module__.partition(".")[0] in _CLIENTS
        if isinstance(error, ConnectionError | TimeoutError) or (remote and re.search("Connect|Timeout", repr(error))):
            raise UnreachableError(
                f"{url} cannot be reached: {error}", "Check the network and the address, then run again."
            ) from error
        if isinstance(error, ValueError) and re.search("range requests|seek streaming", str(error)):
            raise BadInputError(f"The server of {url} cannot send part of a file.", "Download it first.") from None
        if not remote and not isinstance(error, OSError | ImportError):
            raise
        raise BadInputError(
            f"Cannot read {url}: {getattr(error, 'strerror', None) or error}",
            "Check the path, its permissions and your credentials, then run again.",
        ) from error


@contextmanager
def open_raw(url: str, block_bytes: int = _REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    with source_errors(url):
        if urls.is_local(url):
            with open(url, "rb") as file:
                yield file
        else:
            remote, path = filesystem(url)
            with remote.open(path, "rb", block_size=block_bytes) as file:
                yield file


@contextmanager
def open_bytes(url: str, block_bytes: int = _REMOTE_BLOCK_BYTES) -> Iterator[IO[bytes]]:
    """Compression is recognised by content, since names lie. A truncated archive raises."""
    with open_raw(url, block_bytes) as raw, ExitStack() as stack:
        archive = _decompressor(raw)
        try:
            yield stack.enter_context(archive) if archive else raw
        except (*_BROKEN_ARCHIVE, OSError) as error:
            # bz2 reports bad data as an OSError without a number.
            if not archive or (not isinstance(error, _BROKEN_ARCHIVE) and error.errno):
                raise
            raise BadInputError(
                f"{url} is a truncated or damaged archive{''.join(getattr(error, '__notes__', ()))}: {error}",
                "Download or copy it again. The files that were already tokenized are kept.",
            ) from None


def is_archive(head: bytes) -> bool:
    return bool(_ARCHIVE_MAGIC.match(head))


def _decompressor(raw: IO[bytes]) -> Any:
    magic = _ARCHIVE_MAGIC.match(raw.read(10))
    raw.seek(0)
    match magic and magic.lastgroup:
        case "gzip":
            return gzip.GzipFile(fileobj=raw, mode="rb")
        case "bzip2":
            return bz2.BZ2File(raw)
        case "xz":
            return lzma.LZMAFile(raw)
        case "zstd":
            # Large corpora are often compressed with a longer window than a reader accepts by default.
            return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return None


def read_head(url: str, size: int = HEAD_BYTES) -> bytes:
    with open_bytes(url, block_bytes=1 << 18) as file:
        return file.read(size)


def is_utf8(head: bytes) -> bool:
    """It may end in the middle of a character."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def lines_before(url: str, offset: int) -> int:
    with open_raw(url) as file:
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
    # UTF-16 without a mark: in Latin script, every other byte is zero.
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > 0.8 * len(high) and low and min(low) >= ord("\t"):
            return name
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
def open_text(url: str, declared: str | None, start: int = 0, stop: int | None = None) -> Iterator[TextStream]:
    """The text between two offsets in bytes. Lines are counted from `start`."""
    with open_bytes(url) as file:
        encoding = text_encoding(head := file.read(HEAD_BYTES), declared) or "utf-8-sig"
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
                f"{url} is not valid {encoding} after line {stream.line}.",
                "Save it as UTF-8, or set `encoding` on this source.",
            ) from None
        except (*_BROKEN_ARCHIVE, OSError) as error:
            error.add_note(f" (it reads up to line {stream.line})")
            raise
