"""Divides what is left to tokenize into work for one task each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...core.records import Record
from ..corpus import portions
from ..corpus.files import CorpusFile, in_packing_order
from ..corpus.inventory import Corpus
from ..corpus.portions import WHOLE, Portion
from ..store import digest_of
from .pieces import Pieces, is_complete

_MOST_FILES = 5000


@dataclass(frozen=True, slots=True)
class Errand:
    file: CorpusFile
    portion: Portion
    size: int
    """Its share of the file's bytes, for progress."""
    done: tuple[int, ...] = ()
    """The numbers of the spans that are in the store already."""


class Assignment(Record):
    key: str
    """The same for every run on this corpus, however much of it each found done."""
    errands: tuple[Errand, ...]

    @property
    def size(self) -> int:
        return sum(errand.size for errand in self.errands)


def assignments_for(corpus: Corpus, pieces: Pieces) -> list[Assignment]:
    """A portion of a large file each, or many small files, in the order in which packing reads them."""
    files = {file.key: file for part in corpus.train + corpus.validation for file in in_packing_order(part)}
    planned = (
        Assignment(key=digest_of([pieces.folder, [(it.file.key, it.portion) for it in group]]), errands=tuple(group))
        for group in _groups(files.values(), pieces)
    )
    return unfinished(planned, pieces)


def unfinished(assignments: Iterable[Assignment], pieces: Pieces) -> list[Assignment]:
    def left_of(assignment: Assignment) -> Iterator[Errand]:
        for errand in assignment.errands:
            if not is_complete(spans := pieces.of_portion(errand.file, errand.portion.start)):
                yield replace(errand, done=tuple(spans))

    return [assignment.replace(errands=left) for assignment in assignments if (left := tuple(left_of(assignment)))]


def _groups(files: Iterable[CorpusFile], pieces: Pieces) -> Iterator[list[Errand]]:
    small, size = [], 0
    for file in files:
        if file.blob.size <= portions.PORTION_BYTES:
            small.append(Errand(file=file, portion=WHOLE, size=file.blob.size))
            if (size := size + file.blob.size) >= portions.PORTION_BYTES or len(small) == _MOST_FILES:
                yield small
                small, size = [], 0
        elif pieces.of_file(file) is None:
            parts = portions.portions_of(file)
            yield from ([Errand(file=file, portion=portion, size=file.blob.size // len(parts))] for portion in parts)
    if small:
        yield small
