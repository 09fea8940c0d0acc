"""Finds the documents that are exact copies of earlier ones, with their hashes on disk and a bit for each in memory."""

import itertools
import tempfile
from collections.abc import Callable, Iterable
from typing import IO

import numpy as np
from numpy.typing import NDArray

from ...core.errors import StoreError
from ...core.host import cache_folder

BATCH_DOCUMENTS = 1 << 18

_PARTITIONS = 256
# Two of a billion documents share 128 bits of their hashes with a chance of 1 in 10^20.
_ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8")])
_BOUNDS = np.arange(_PARTITIONS, dtype=np.uint64) * np.uint64((1 << 64) // _PARTITIONS)


class Copies:
    """Says of each document, by its number, whether it is a copy."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def __contains__(self, number: int) -> bool:
        return number >> 3 < len(self._bits) and bool(self._bits[number >> 3] >> (number & 7) & 1)

    def __len__(self) -> int:
        return int.from_bytes(self._bits).bit_count()

    def flags(self, first: int, count: int) -> NDArray[np.bool_]:
        packed = np.frombuffer(self._bits[first >> 3 : (first + count >> 3) + 1].ljust(count // 8 + 2, b"\0"), np.uint8)
        return np.unpackbits(packed, bitorder="little")[first & 7 :][:count].view(bool)

    def add(self, numbers: NDArray[np.int64]) -> None:
        self._bits += bytes(max(0, int(numbers.max(initial=0)) // 8 + 1 - len(self._bits)))
        np.bitwise_or.at(np.frombuffer(self._bits, np.uint8), numbers >> 3, (1 << (numbers & 7)).astype(np.uint8))


def find_copies(digests: Iterable[int], raise_if_stopped: Callable[[], None] = lambda: None) -> Copies:
    """Writes the hashes in sorted batches, and then compares one range of hashes at a time across all batches."""
    copies, batches, count = Copies(), [], 0
    hashes = (digest.to_bytes(32)[:16] for digest in digests)
    with _scratch_file() as scratch:
        while batch := b"".join(itertools.islice(hashes, BATCH_DOCUMENTS)):
            entries = np.empty(len(batch) // 16, _ENTRY)
            entries["high"], entries["low"] = np.frombuffer(batch, "<u8").reshape(-1, 2).T
            entries["number"], count = np.arange(count, count + len(entries)), count + len(entries)
            entries = _first_of_each(entries, copies)
            edges = np.append(np.searchsorted(entries["high"], _BOUNDS), len(entries))
            batches.append(scratch.tell() + edges * _ENTRY.itemsize)
            _write(scratch, entries.tobytes())
        for partition in range(_PARTITIONS if len(batches) > 1 else 0):
            raise_if_stopped()
            stretches = (_read(scratch, *edges[partition : partition + 2]) for edges in batches)
            _first_of_each(np.frombuffer(b"".join(stretches), _ENTRY), copies)
    return copies


def _first_of_each(entries: NDArray[np.void], copies: Copies) -> NDArray[np.void]:
    """Returns them sorted by hash, and adds the others to `copies`. The sort is stable, so the earliest stays."""
    entries = entries[np.lexsort((entries["low"], entries["high"]))]
    repeats = np.zeros(len(entries), bool)
    repeats[1:] = (np.diff(entries["high"]) == 0) & (np.diff(entries["low"]) == 0)
    copies.add(entries["number"][repeats])
    return entries[~repeats]


def _scratch_file() -> IO[bytes]:
    """It has no name, so a kill leaves nothing. The system's temporary folder is often in memory."""
    try:
        (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise _no_room(error) from None


def _write(file: IO[bytes], data: bytes) -> None:
    try:
        file.write(data)
        file.flush()
    except OSError as error:
        raise _no_room(error) from None


def _read(file: IO[bytes], start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _no_room(error: OSError) -> StoreError:
    return StoreError(
        f"data.deduplicate needs {_ENTRY.itemsize} bytes a document in {cache_folder()}: {error.strerror}.",
        "Free some space, or set MILEPOST_CACHE to a folder with more room. What is tokenized is kept.",
    )
