"""Opens a corpus file wherever it is, decompressed and decoded."""

import bz2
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

from ...core.errors import BadInputError, MilepostError
from ...core.text import encoding_of
from ..store import urls

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 8192
_REMOTE_BLOCK_BYTES = 8 << 20
_BROKEN_ARCHIVE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one


def filesystem(url: str) -> tuple[Any, str]:
    options = {"use_listings_cache": False} if url.startswith("s3://") else {}
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, **options))


@contextmanager
def source_errors(url: str) -> Iterator[None]:
    """Each fsspec back end raises errors of its own, and many are not OSErrors."""
    try:
        yield
    except MilepostError:
        raise
    except Exception as error:
        remote = type(error).__module__.partition(".")[0] in ("botocore", "aiobotocore", "aiohttp")
        if not remote and not isinstance(error, OSError | ImportError):
            raise
        raise BadInputError(
            f"Cannot read {url}: {getattr(error, 'strerror', None) or error}",
            "Check the path, its permissions and your credentials, then run again.",
        ) from error


@contextmanager
def open_raw(url: str) -> Iterator[IO[bytes]]:
    with source_errors(url):
        if urls.is_local(url):
            with open(url, "rb") as file:
                yield file
        else:
            remote, path = filesystem(url)
            with remote.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES) as file:
                yield file


@contextmanager
def open_bytes(url: str) -> Iterator[IO[bytes]]:
    """Compression is recognised by content, since names lie. A truncated archive raises."""
    with open_raw(url) as raw, ExitStack() as stack:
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


def _decompressor(raw: IO[bytes]) -> Any:
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(b"\x1f\x8b\x08"):
        return gzip.GzipFile(fileobj=raw)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return bz2.BZ2File(raw)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(raw)
    if _ZSTD_MAGIC.match(magic):
        # Large corpora are often compressed with a longer window than a reader accepts by default.
        return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    return None


def read_head(url: str) -> bytes:
    with open_bytes(url) as file:
        return file.read(HEAD_BYTES)


def text_encoding(head: bytes, declared: str | None) -> str | None:
    """None if the file is not text."""
    if (encoding := encoding_of(head)) != "utf-8-sig":
        return encoding
    if declared and not head.startswith(b"\xef\xbb\xbf"):
        return declared
    if b"\0" not in head:
        return encoding
    # UTF-16 without a mark: in Latin script, every other byte is zero.
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > 0.8 * len(high) and low and min(low) >= ord("\t"):
            return name
    return None


class TextStream:
    """Decoded text that knows its line. Line ends become \\n, and undecodable bytes lone surrogates."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.line = 1
        """The line that the next read starts on."""

    def read(self, size: int) -> str:
        return self._count(self._file.read(size))

    def readline(self, limit: int) -> str:
        return self._count(self._file.readline(limit))

    def _count(self, text: str) -> str:
        self.line += text.count("\n")
        return text


@contextmanager
def open_text(url: str, encoding: str) -> Iterator[TextStream]:
    with open_bytes(url) as file:
        stream = TextStream(io.TextIOWrapper(file, encoding, errors="surrogateescape"))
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
