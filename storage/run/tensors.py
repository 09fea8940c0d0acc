"""Tensors in safetensors files of bounded size, so that any checkpoint moves in bounded memory."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..store import Store, StoredFile
from ..store.transfers import overlapped

FILE_BYTES = 32 << 20
_TRANSFERS = 4

Array = NDArray[Any]


def upload_tensors(
    store: Store, stem: str, tensors: Iterable[tuple[str, Array]], on_file: Callable[[], None]
) -> tuple[StoredFile, ...]:
    """Writing, hashing and uploading overlap. A large tensor is cut into `name@<first row>`."""

    def upload(numbered: tuple[int, bytes]) -> StoredFile:
        return store.put(f"{stem}-{numbered[0]:05}.safetensors", numbered[1])

    files = []
    # Written by this thread, whose heap has the room that the step's activations left. Another's would grow.
    for file in overlapped(upload, enumerate(map(safetensors.numpy.save, _fill_files(tensors))), _TRANSFERS):
        files.append(file)
        on_file()
    return tuple(files)


def _fill_files(tensors: Iterable[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    file: dict[str, Array] = {}
    size = 0
    for name, tensor in tensors:
        cuts = {name: tensor}
        if tensor.nbytes > FILE_BYTES:
            rows = max(1, FILE_BYTES // tensor[0].nbytes)
            cuts = {f"{name}@{first}": tensor[first : first + rows] for first in range(0, len(tensor), rows)}
        for key, cut in cuts.items():
            if file and size + cut.nbytes > FILE_BYTES:
                yield file
                file, size = {}, 0
            file[key] = cut
            size += cut.nbytes
    if file:
        yield file


def fetch_tensors(
    store: Store, files: Iterable[StoredFile], on_file: Callable[[], None]
) -> Iterator[tuple[str, Array]]:
    """Yields whole tensors. No file is parsed before it has passed its hash."""
    name, cuts = "", list[Array]()
    # Parsing copies a file, so that is done for one at a time.
    for file in map(safetensors.numpy.load, overlapped(store.fetch, files, _TRANSFERS)):
        on_file()
        # The cuts of one tensor are in consecutive files, so the one that continues comes first.
        # The rest are sorted, since safetensors gives them in a random order and exports should repeat.
        for key in sorted(file, key=lambda key: (key.partition("@")[0] != name, "@" in key, key)):
            if cuts and key.partition("@")[0] != name:
                yield name, np.concatenate(cuts) if len(cuts) > 1 else cuts[0]
                cuts = []
            name = key.partition("@")[0]
            cuts.append(file[key])
    if cuts:
        yield name, np.concatenate(cuts) if len(cuts) > 1 else cuts[0]


class WeightsHash:
    """Of names, shapes and values alone, so it does not depend on how they are divided into files."""

    def __init__(self) -> None:
        self._tensors: dict[str, str] = {}

    def passing(self, tensors: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, Array]]:
        for name, tensor in tensors:
            self._tensors[name] = (
                f"{name} {list(tensor.shape)} {hashlib.sha256(tensor.reshape(-1).view(np.uint8).data).hexdigest()}\n"
            )
            yield name, tensor

    def hexdigest(self) -> str:
        return hashlib.sha256("".join(sorted(self._tensors.values())).encode()).hexdigest()
