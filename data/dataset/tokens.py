"""Consecutive tokens, with their document boundaries and loss mask, in memory and as bytes.

In this package, a `run` of tokens is one such value. Boundaries are flags and not ids, so that tokens which were made
elsewhere need no end-of-text token. Slices share their arrays, so copy one before changing it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[Any]
    ends: NDArray[np.bool_]
    """This is true at the last token of each document."""
    targets: NDArray[np.bool_]
    """This is true where the model is trained to predict the token."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, which: slice | NDArray[np.bool_]) -> "Tokens":
        return Tokens(self.ids[which], self.ends[which], self.targets[which])

    @classmethod
    def join(cls, runs: Sequence["Tokens"]) -> "Tokens":
        runs = [run for run in runs if len(run)]  # An empty one may have wider ids.
        if len(runs) == 1:
            return runs[0]
        if not runs:
            return cls(np.zeros(0, np.uint32), np.zeros(0, bool), np.zeros(0, bool))
        return cls(
            ids=np.concatenate([run.ids for run in runs]),
            ends=np.concatenate([run.ends for run in runs]),
            targets=np.concatenate([run.targets for run in runs]),
        )

    def to_bytes(self, dtype: str) -> bytes:
        """The ids, little-endian, then a bit a token for `ends`, then the same for `targets`."""
        ids = self.ids.astype(np.dtype(dtype).newbyteorder("<"), copy=False)
        return b"".join(part.tobytes() for part in (ids, np.packbits(self.ends), np.packbits(self.targets)))

    @classmethod
    def from_bytes(cls, data: bytes, dtype: str, count: int, start: int = 0, stop: int | None = None) -> "Tokens":
        """Tokens `start` to `stop` of the `count` in `data`. Only that part is unpacked."""
        stop = count if stop is None else stop
        width = np.dtype(dtype).newbyteorder("<")

        def bits(offset: int) -> NDArray[np.bool_]:
            packed = np.frombuffer(data, np.uint8, (stop + 7) // 8 - start // 8, offset + start // 8)
            return np.unpackbits(packed)[start % 8 :][: stop - start].view(bool)

        ids = np.frombuffer(data, width, stop - start, start * width.itemsize)
        ends_offset = count * width.itemsize
        targets_offset = ends_offset + (count + 7) // 8
        return cls(ids, bits(ends_offset), bits(targets_offset))


def stored_size(count: int, dtype: str) -> int:
    return count * np.dtype(dtype).itemsize + 2 * ((count + 7) // 8)


def dtype_for(vocabulary: int) -> str:
    return "uint16" if vocabulary <= 1 << 16 else "uint32"
