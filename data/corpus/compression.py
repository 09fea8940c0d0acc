"""Decompresses gzip, bzip2, xz and zstd while a file is read.

The compression is recognised by a file's first bytes, since its name is often wrong. Each library reports a damaged
file in its own way, and all of those become one error that names the file.
"""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from ...core.errors import BadInputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
DECOMPRESSION_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What the decompressors raise for a truncated or corrupt file."""

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # a frame, or a skippable one
)
_LONGEST_MAGIC_BYTES = 10
_ZSTD_WINDOW_LOG_MAX = 31
"""Large corpora are often compressed with `--long=31`, which is a longer window than a reader accepts by default."""


def is_compressed(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def damaged_archive_error(url: str, error: Exception) -> BadInputError:
    notes = "".join(getattr(error, "__notes__", ()))  # A reader notes there how far it came.
    return BadInputError(
        f"{url} is a truncated or damaged archive{notes}: {error}",
        "Download or copy it again. The files that were already tokenized are kept.",
    )


@contextmanager
def decompressed(raw: IO[bytes], url: str) -> Iterator[IO[bytes]]:
    """Yields a reader of the decompressed bytes, or `raw` itself if it is not compressed."""
    reader = _decompressor(raw)
    if not reader:
        yield raw
        return
    with reader:
        try:
            yield reader
        except DECOMPRESSION_ERRORS as error:
            raise damaged_archive_error(url, error) from None
        except OSError as error:
            if error.errno:
                raise
            # bz2 reports bad data as an OSError without a number.
            raise damaged_archive_error(url, error) from None


def _decompressor(raw: IO[bytes]) -> Any:
    magic = _MAGIC.match(raw.read(_LONGEST_MAGIC_BYTES))
    raw.seek(0)
    if not magic:
        return None
    match magic.lastgroup:
        case "gzip":
            return gzip.GzipFile(fileobj=raw, mode="rb")
        case "bzip2":
            return bz2.BZ2File(raw)
        case "xz":
            return lzma.LZMAFile(raw)
        case "zstd":
            return zstd.ZstdFile(raw, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG_MAX})
    return None
