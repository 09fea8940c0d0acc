"""Divides what is left to tokenize into work for one task each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...core.records import Record
from ..corpus import ranges
from ..corpus.files import CorpusFile, in_packing_order
from ..corpus.inventory import Corpus
from ..corpus.ranges import WHOLE, FileRange
from ..store import digest_of
from .pieces import Pieces, is_complete

_MOST_FILES = 5000


@dataclass(frozen=True, slots=True)
class WorkItem:
    file: CorpusFile
    file_range: FileRange
    size: int
    """Progress counts this share of the file's bytes for it."""
    done: tuple[int, ...] = ()
    """The numbers of the spans that are in the store already."""


class Assignment(Record):
    key: str
    """The same for every run on this corpus, however much of it each found done."""
    work_items: tuple[WorkItem, ...]

    @property
    def size(self) -> int:
        return sum(item.size for item in self.work_items)


def assignments_for(corpus: Corpus, pieces: Pieces) -> list[Assignment]:
    """A range of a large file each, or many small files, in the order in which packing reads them."""
    files = {file.key: file for part in corpus.train + corpus.validation for file in in_packing_order(part)}
    planned = (
        Assignment(
            key=digest_of([pieces.folder, [(it.file.key, it.file_range) for it in group]]), work_items=tuple(group)
        )
        for group in _groups(files.values(), pieces)
    )
    return unfinished(planned, pieces)


def unfinished(assignments: Iterable[Assignment], pieces: Pieces) -> list[Assignment]:
    def left_of(assignment: Assignment) -> Iterator[WorkItem]:
        for item in assignment.work_items:
            if not is_complete(spans := pieces.of_range(item.file, item.file_range.start)):
                yield replace(item, done=tuple(spans))

    return [assignment.replace(work_items=left) for assignment in assignments if (left := tuple(left_of(assignment)))]


def _groups(files: Iterable[CorpusFile], pieces: Pieces) -> Iterator[list[WorkItem]]:
    small, size = [], 0
    for file in files:
        if file.blob.size <= ranges.RANGE_BYTES:
            small.append(WorkItem(file=file, file_range=WHOLE, size=file.blob.size))
            if (size := size + file.blob.size) >= ranges.RANGE_BYTES or len(small) == _MOST_FILES:
                yield small
                small, size = [], 0
        elif pieces.of_file(file) is None:
            parts = ranges.ranges_of(file)
            yield from (
                [WorkItem(file=file, file_range=file_range, size=file.blob.size // len(parts))] for file_range in parts
            )
    if small:
        yield small
