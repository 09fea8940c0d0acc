"""Tokens made elsewhere: raw `.bin`, `.npy`, llm.c and Megatron."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import BadInputError
from .streams import open_raw

LLMC_DTYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {8: "<u2", 4: "<i4", 5: "<i8"}
_READ_TOKENS = 1 << 20


class ForeignTokens(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.bool_] | None
    """True at each document's last token. None where the file does not say."""
    targets: NDArray[np.bool_] | None
    last: bool


class TokenLayout(NamedTuple):
    dtype: np.dtype[Any]
    offset: int
    count: int  # type: ignore[assignment]
    document_ends: NDArray[np.int64] | None = None


def read_token_file(url: str, layout: TokenLayout, mask_url: str | None) -> Iterator[ForeignTokens]:
    with ExitStack() as stack:
        file = stack.enter_context(open_raw(url))
        mask = stack.enter_context(open_raw(mask_url)) if mask_url else None
        file.seek(layout.offset)
        for start in range(0, layout.count, _READ_TOKENS):
            stop = min(start + _READ_TOKENS, layout.count)
            ids = np.frombuffer(file.read((stop - start) * layout.dtype.itemsize), layout.dtype)
            ends = targets = None
            if (positions := layout.document_ends) is not None:
                ends = np.zeros(len(ids), bool)
                first, last = np.searchsorted(positions, (start, stop), side="right")
                ends[positions[first:last] - start - 1] = True
            if mask:
                flags = np.frombuffer(mask.read(len(ids)), np.uint8)
                if flags.max() > 1:
                    position = start + int(np.argmax(flags > 1))
                    raise BadInputError(
                        f"{mask_url} holds {flags[position - start]} at position {position:,}.",
                        "A mask has one byte for each token: 1 for a target, else 0.",
                    )
                targets = flags.astype(bool)
            yield ForeignTokens(ids, ends, targets, last=stop == layout.count)


def token_layout(url: str, size: int, format: str, dtype: str | None, index_url: str | None) -> TokenLayout:
    """Where the ids are and how wide, checked against the file's size."""
    with open_raw(url) as file:
        if format == "npy":
            layout = _npy_layout(url, file)
        elif format == "llmc":
            header = file.read(12).ljust(12)
            if header[:8] not in LLMC_DTYPES:
                raise BadInputError(f"{url} has no llm.c header.", "For a headerless file, set `dtype` instead.")
            layout = TokenLayout(
                np.dtype(LLMC_DTYPES[header[:8]]), _LLMC_HEADER_BYTES, *struct.unpack("<I", header[8:])
            )
        elif index_url:
            layout = _megatron_layout(index_url)
        elif dtype and format != "megatron":
            width = np.dtype(dtype).newbyteorder("<")
            layout = TokenLayout(width, 0, -(-size // width.itemsize))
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
    return layout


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


def _megatron_layout(index_url: str) -> TokenLayout:
    with open_raw(index_url) as file:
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
            raise BadInputError(f"{index_url} is not a Megatron index: {error}", "Copy it again.") from None
    return TokenLayout(np.dtype(_MEGATRON_DTYPES[code]), 0, int(tokens_before[-1]), ends)
