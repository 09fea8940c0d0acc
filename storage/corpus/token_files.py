"""Tokens made elsewhere: raw `.bin`, `.npy`, llm.c and Megatron."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import BadInputError
from .compression import COMPRESSED_SUFFIXES
from .files import Blob, CorpusFile
from .streams import open_raw

LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 3: "<i2", 8: "<u2", 4: "<i4", 5: "<i8"}
_READ_TOKENS = 1 << 20


class ForeignTokens(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.bool_] | None
    """This is true at each document's last token, or None where the file does not say."""
    targets: NDArray[np.bool_] | None
    last: bool


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int
    count: int  # type: ignore[assignment]
    document_ends: NDArray[np.int64] | None = None


def read_token_file(file: CorpusFile, first: int, last: int | None) -> Iterator[ForeignTokens]:
    layout = token_layout(file)
    last = layout.count if last is None else last
    with ExitStack() as stack:
        raw = stack.enter_context(open_raw(file.blob))
        raw.seek(layout.offset + first * layout.dtype.itemsize)
        if mask := file.mask and stack.enter_context(open_raw(file.mask)):
            mask.seek(first)
        for start in range(first, last, _READ_TOKENS):
            stop = min(start + _READ_TOKENS, last)
            ids = np.frombuffer(raw.read((stop - start) * layout.dtype.itemsize), layout.dtype)
            ends = targets = None
            if (positions := layout.document_ends) is not None:
                ends = np.zeros(len(ids), bool)
                ends[positions[slice(*np.searchsorted(positions, (start, stop), side="right"))] - start - 1] = True
            if mask and file.mask:
                targets = _targets(mask.read(len(ids)), file.mask.url, start)
            yield ForeignTokens(ids, ends, targets, last=stop == layout.count)


def _targets(mask: bytes, url: str, start: int) -> NDArray[np.bool_]:
    flags = np.frombuffer(mask, np.uint8)
    if flags[wrong := int(np.argmax(flags > 1))] > 1:
        raise BadInputError(
            f"{url} holds {flags[wrong]} at position {start + wrong:,}.",
            "A mask has one byte for each token: 1 for a target, else 0.",
        )
    return flags.astype(bool)


def token_layout(file: CorpusFile) -> TokenLayout:
    """Where the ids are and how wide, checked against the sizes of the file and its mask."""
    url, size, format, dtype = file.blob.url, file.blob.size, file.reading.format, file.reading.dtype
    if url.lower().endswith(COMPRESSED_SUFFIXES):
        raise BadInputError(f"{url} is a compressed file of tokens.", "Decompress it first.")
    with open_raw(file.blob, block_bytes=1 << 16) as raw:
        if format == "npy":
            layout = _npy_layout(url, raw)
        elif format == "llmc":
            layout = _llmc_layout(url, raw.read(12).ljust(12))
        elif file.index:
            layout = _megatron_layout(file.index)
        elif dtype and format != "megatron":
            layout = _raw_layout(url, size, dtype, raw.read(1 << 16))
        else:
            raise BadInputError(
                f"{url} has no header and no .idx file, so the width of its ids is unknown.",
                "Set `dtype: uint16` (as nanoGPT writes) or `dtype: uint32` on this source.",
            )
    if (expected := layout.offset + layout.count * layout.dtype.itemsize) != size:
        raise BadInputError(
            f"{url} has {size:,} bytes, but {layout.count:,} ids of {layout.dtype.name} need {expected:,}.",
            "Copy it again if it is truncated, or correct its `dtype`.",
        )
    if dtype and np.dtype(dtype).name != layout.dtype.name:
        raise BadInputError(f"{url} says that it holds {layout.dtype.name}, not {dtype}.", "Leave `dtype` out.")
    if file.mask and file.mask.size != layout.count:
        raise BadInputError(
            f"{file.mask.url} has {file.mask.size:,} bytes, but {url} has {layout.count:,} tokens.",
            "A mask has one byte for each token. Check that the two belong together, and the `dtype`.",
        )
    return layout


def _raw_layout(url: str, size: int, dtype: str, head: bytes) -> TokenLayout:
    width = np.dtype(dtype).newbyteorder("<")
    ids = np.frombuffer(head, width, len(head) // width.itemsize)
    # Wide ids that are read as narrow ones all pass the range check, but every other one is next to nothing.
    if len(ids) >= 256 and ids[1::2].max() < 4 and len(np.unique(ids[::2])) > 16:
        raise BadInputError(
            f"Read as {dtype}, every other id of {url} is 0 or close to it, so its ids are wider than that.",
            f"Set `dtype: {'uint32' if width.itemsize == 2 else 'int64'}` on this source.",
        )
    return TokenLayout(width, 0, -(-size // width.itemsize))


def _llmc_layout(url: str, header: bytes) -> TokenLayout:
    if header[:8] not in LLMC_DTYPES:
        raise BadInputError(f"{url} has no llm.c header.", "For a headerless file, set `dtype` instead.")
    return TokenLayout(np.dtype(LLMC_DTYPES[header[:8]]), _LLMC_HEADER_BYTES, int.from_bytes(header[8:], "little"))


def _npy_layout(url: str, file: IO[bytes]) -> TokenLayout:
    remedy = "Save the ids with numpy.save, as one array of integers in C order."
    try:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except ValueError as error:
        raise BadInputError(f"{url} is not a NumPy array: {error}", remedy) from None
    if dtype.kind not in "iu" or (fortran_order and len(shape) > 1):
        raise BadInputError(f"{url} holds {'a Fortran-order array of ' * fortran_order}{dtype}.", remedy)
    return TokenLayout(dtype, file.tell(), int(np.prod(shape)))


@lru_cache(maxsize=1)  # every range of a file needs it
def _megatron_layout(index: Blob) -> TokenLayout:
    with open_raw(index) as file:
        try:
            magic, version, code, sequences, starts = _MEGATRON_HEADER.unpack(file.read(_MEGATRON_HEADER.size))
            if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
                raise ValueError(f"magic {magic!r}, version {version}, dtype code {code}")
            if file.seek(0, 2) < _MEGATRON_HEADER.size + 12 * sequences + 8 * starts:
                raise ValueError("it is truncated")
            file.seek(_MEGATRON_HEADER.size)
            lengths = np.frombuffer(file.read(4 * sequences), "<i4")
            file.seek(8 * sequences, 1)  # the offsets, which follow from the lengths
            tokens_before = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
            ends = np.unique(tokens_before[np.frombuffer(file.read(8 * starts), "<i8")])
        except (struct.error, ValueError, IndexError) as error:
            raise BadInputError(f"{index.url} is not a Megatron index: {error}", "Copy it again.") from None
    return TokenLayout(np.dtype(_MEGATRON_DTYPES[code]), 0, int(tokens_before[-1]), ends)
