"""Uploads and downloads tensors as safetensors files of bounded size.

A checkpoint can be larger than the host's free memory, so it moves as a stream of small files, a few at a time. Small
tensors share a file. A large one is sliced by rows, and each slice is stored as `name@<first row>`. So the files must
be read in order, and by this module.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..store import Store, StoredFile
from ..store.transfers import LARGE_FILES_AT_ONCE, overlapped

FILE_BYTES = 32 << 20
"""Large enough that a request's latency hardly counts, and small enough to hold several in memory."""

Array = NDArray[Any]


def upload_tensors(
    store: Store, stem: str, tensors: Iterable[tuple[str, Array]], on_file: Callable[[], None]
) -> tuple[StoredFile, ...]:
    """Writes the files `<stem>-00000.safetensors` and so on, and calls `on_file` after each."""

    def upload(numbered: tuple[int, bytes]) -> StoredFile:
        number, data = numbered
        return store.put(f"{stem}-{number:05}.safetensors", data)

    # This thread serialises, while the others hash and upload. Its heap has the room that the step's activations
    # left, and another thread's heap would have to grow.
    serialised = map(safetensors.numpy.save, _pack_files(tensors))
    files = []
    for file in overlapped(upload, enumerate(serialised), LARGE_FILES_AT_ONCE):
        files.append(file)
        on_file()
    return tuple(files)


def _pack_files(tensors: Iterable[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    """Yields the content of each file."""
    file: dict[str, Array] = {}
    size = 0
    for name, tensor in tensors:
        for key, part in _slice_tensor(name, tensor).items():
            if file and size + part.nbytes > FILE_BYTES:
                yield file
                file = {}
                size = 0
            file[key] = part
            size += part.nbytes
    if file:
        yield file


def _slice_tensor(name: str, tensor: Array) -> dict[str, Array]:
    if tensor.nbytes <= FILE_BYTES:
        return {name: tensor}
    rows = max(1, FILE_BYTES // tensor[0].nbytes)
    return {f"{name}@{first}": tensor[first : first + rows] for first in range(0, len(tensor), rows)}


def fetch_tensors(
    store: Store, files: Iterable[StoredFile], on_file: Callable[[], None]
) -> Iterator[tuple[str, Array]]:
    """Yields whole tensors with their names. No file is parsed before it has passed its hash."""
    name = ""
    slices: list[Array] = []
    # Parsing copies a file, so this thread does it, for one file at a time.
    for file in map(safetensors.numpy.load, overlapped(store.fetch, files, LARGE_FILES_AT_ONCE)):
        on_file()
        for key in _reading_order(file, unfinished=name):
            if slices and _tensor_name(key) != name:
                yield name, _join_slices(slices)
                slices = []
            name = _tensor_name(key)
            slices.append(file[key])
    if slices:
        yield name, _join_slices(slices)


def _reading_order(keys: Iterable[str], unfinished: str) -> list[str]:
    """Sorts a file's keys, since safetensors gives them in a random order and exports should repeat.

    A tensor's slices are in consecutive files. So a slice of the tensor that the last file left `unfinished` comes
    first, and a slice that the next file may continue comes last.
    """
    return sorted(keys, key=lambda key: (_tensor_name(key) != unfinished, "@" in key, key))


def _tensor_name(key: str) -> str:
    return key.partition("@")[0]


def _join_slices(slices: list[Array]) -> Array:
    return np.concatenate(slices) if len(slices) > 1 else slices[0]


class WeightsHash:
    """A hash of tensors' names, shapes and values. It depends neither on their order nor on the files they are in."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}

    def passing(self, tensors: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
        """Yields the same tensors, and hashes each on its way."""
        for name, tensor in tensors:
            digest = hashlib.sha256(tensor.reshape(-1).view(np.uint8).data).hexdigest()
            self._lines[name] = f"{name} {list(tensor.shape)} {digest}\n"
            yield name, tensor

    def hexdigest(self) -> str:
        text = "".join(sorted(self._lines.values()))
        return hashlib.sha256(text.encode()).hexdigest()
