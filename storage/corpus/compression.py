"""Decompresses gzip, bzip2, xz and zstd. They are recognised by content, since names lie."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from ...core.errors import BadInputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zstd.ZstdError)

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # a frame, or a skippable one
)


def is_compressed(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def damaged_archive(url: str, error: Exception) -> BadInputError:
    return BadInputError(
        f"{url} is a truncated or damaged archive{''.join(getattr(error, '__notes__', ()))}: {error}",
        "Download or copy it again. The files that were already tokenized are kept.",
    )


@contextmanager
def decompressed(raw: IO[bytes], url: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        reader = _decompressor(raw)
        try:
            yield stack.enter_context(reader) if reader else raw
        except (*DAMAGE, OSError) as error:
            # bz2 reports bad data as an OSError without a number.
            if not reader or (not isinstance(error, DAMAGE) and error.errno):
                raise
            raise damaged_archive(url, error) from None


def _decompressor(raw: IO[bytes]) -> Any:
    magic = _MAGIC.match(raw.read(10))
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
