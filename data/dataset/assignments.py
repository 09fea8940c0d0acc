"""Divides what is left to tokenize into work for one task each."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...core.records import Record
from ...storage.store import digest_of
from ..corpus import ranges
from ..corpus.files import CorpusFile, Files, in_packing_order
from ..corpus.inventory import Corpus
from ..corpus.ranges import WHOLE, FileRange
from .pieces import Pieces, is_complete

_MOST_FILES = 5000


class WorkItem(NamedTuple):
    file: CorpusFile
    file_range: FileRange
    size: int
    """Progress counts this share of the file's bytes for it."""
    done: tuple[int, ...] = ()
    """The numbers of the spans that are in the store already."""


class Assignment(Record):
    """This is one range of a large file, or many small files."""

    key: str
    """The same for every run on this corpus, however much of it each found done."""
    files: Files
    file_range: FileRange
    size: int
    done: dict[str, tuple[int, ...]]
    """A file that is begun has the numbers of its finished spans here, under its key."""

    @classmethod
    def of(cls, key: str, items: list[WorkItem]) -> "Assignment":
        files, size = Files(item.file for item in items), sum(item.size for item in items)
        done = {item.file.key: item.done for item in items if item.done}
        return cls(key=key, files=files, file_range=items[0].file_range, size=size, done=done)

    @property
    def work_items(self) -> Iterator[WorkItem]:
        for file in self.files:
            size = file.blob.size if self.file_range == WHOLE else self.size
            yield WorkItem(file, self.file_range, size, self.done.get(file.key, ()))


def assignments_for(corpus: Corpus, pieces: Pieces) -> list[Assignment]:
    """They come in the order in which packing reads them."""
    planned = (
        (digest_of([pieces.folder, [(item.file.key, item.file_range) for item in group]]), group)
        for group in _groups(_distinct_files(corpus), pieces)
    )
    return [Assignment.of(key, left) for key, group in planned if (left := _left_of(group, pieces))]


def unfinished(assignments: Iterable[Assignment], pieces: Pieces) -> list[Assignment]:
    return [Assignment.of(each.key, left) for each in assignments if (left := _left_of(each.work_items, pieces))]


def _left_of(items: Iterable[WorkItem], pieces: Pieces) -> list[WorkItem]:
    found = ((item, pieces.of_range(item.file, item.file_range.start)) for item in items)
    return [item._replace(done=tuple(spans)) for item, spans in found if not is_complete(spans)]


def _distinct_files(corpus: Corpus) -> Iterator[CorpusFile]:
    seen = set()
    for part in corpus.train + corpus.validation:
        for file in in_packing_order(part):
            if file.key not in seen:
                seen.add(file.key)
                yield file


def _groups(files: Iterable[CorpusFile], pieces: Pieces) -> Iterator[list[WorkItem]]:
    small, size = [], 0
    for file in files:
        if file.blob.size <= ranges.RANGE_BYTES:
            small.append(WorkItem(file, WHOLE, file.blob.size))
            if (size := size + file.blob.size) >= ranges.RANGE_BYTES or len(small) == _MOST_FILES:
                yield small
                small, size = [], 0
        elif pieces.of_file(file) is None:
            parts = ranges.ranges_of(file)
            yield from ([WorkItem(file, file_range, file.blob.size // len(parts))] for file_range in parts)
    if small:
        yield small
