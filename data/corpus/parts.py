"""Takes a sample of a source that is larger than a run needs, without opening the rest.

The source's files are laid end to end, in the order of their names, and that length is cut into parts. A line, a row
group or a file that cannot be cut belongs to the part in which it begins, so all text has the same chance. The parts
come in a shuffled order of which every beginning is spread evenly over the source. That order follows from the names
and sizes alone, and not from a run's seed or length.

The first parts are the *opening*. Every run takes it, draws its validation text from it, and trains its tokenizer on
it. The catch is that a part is found again by its file's name and its place in that file, so a source may move, but
may not be divided anew.
"""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from pydantic import Field

from ...core.config import Source
from ...core.errors import BadInputError
from ...core.records import Record
from ...storage.store import digest_of, urls
from ...storage.store.transfers import overlapped
from . import formats
from .compression import COMPRESSED_SUFFIXES
from .files import Blob, CorpusFile
from .filter_checks import passing_share
from .listing import Found, find_files, folder_above_glob
from .ranges import excerpts_of, grain_of
from .selection import Candidates, Selection, Use, select
from .streams import open_raw

WHOLE_BYTES = 10**9
"""A smaller source is taken whole, since it is tokenized in minutes. The sizes of parts follow from this one."""

# A part has at most one in this many of WHOLE_BYTES, which is 8 MB and worth the requests that it takes to find it.
# A short run would have too few of those for a fair sample, so this many are taken a slice at a time.
_PLACES = 128
# The first slice of such a part is one in this many of its bytes. The later ones double in size.
_SLICES = 32
# The opening is this share of the source. It has at least the 32 MB that a tokenizer is trained on, and at most the
# 250 MB of which 1% is enough validation text for a large model.
_OPENING_SHARE = 0.001
_LEAST_OPENING = 1 / 32
_MOST_OPENING = 1 / 4
# An opening is at most this many times as large for a filter, since one that passes nothing is found out only after it.
_MOST_FOR_A_FILTER = 16
_REMOTE_FILES_AT_ONCE = 16
_FILES_PER_STOP_CHECK = 1000

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
_UNCUT_SUFFIXES = (*COMPRESSED_SUFFIXES, *_ARCHIVE_SUFFIXES, ".csv", ".tsv", ".arrow", ".feather", ".ipynb")
# These are never read. Beside a little text, they must not make a source count as large.
_MEDIA_SUFFIXES = {".jpg", ".jpeg", ".png", ".gif", ".webp", ".tif", ".tiff", ".mp3", ".wav", ".flac", ".ogg", ".mp4"}
_MEDIA_SUFFIXES |= {".mov", ".mkv", ".webm", ".safetensors", ".pt", ".pth", ".ckpt", ".gguf", ".onnx"}
_MEDIA_SUFFIXES |= set(formats.DOCUMENT_SUFFIXES)


class Stretch(NamedTuple):
    """Some bytes of a file, before their ends are moved to where records begin."""

    name: str
    """The file's path within its source."""
    start: int
    stop: int


class Sample(Record):
    """What a run knows of a source of which it takes parts. The parts themselves are files of its corpus."""

    key: str
    """Its files have this as their `sample`. It stays the same when the source moves."""
    source: Source
    root: str
    """Its files are named from here."""
    total_bytes: int
    is_complete: bool = False
    """No part is left to take."""
    limit: int | None = None
    """It has all the parts that fit in this number of `max_tokens`."""
    passed_over: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For each reason, the files that were opened and then skipped."""
    past_offset: bool = False
    """`data.offset_tokens` is met by passing over the parts of earlier runs, the opening among them."""
    earlier: tuple[Stretch, ...] = ()
    """Those runs took these."""
    earlier_bytes: int = 0
    """Where they are not known, they are assumed to have taken this much from the start of the order."""
    new_beside: tuple[str, ...] = ()
    """The hashes of files that are pooled with it and read whole, and that those runs did not have."""
    repeats_earlier: bool = False
    """It has run out of other parts, and has taken some of theirs."""

    def stretch_of(self, file: CorpusFile) -> Stretch:
        blob = file.blob.outermost
        start, stop = file.excerpt.asked if file.excerpt else (0, blob.size)
        return Stretch(blob.url.removeprefix(self.root), start, stop)


def spread_order(count: int) -> Iterator[int]:
    """Shuffles the numbers below `count` so that any first few are spread evenly.

    The two halves of a range take turns, and so do their halves. A hash says which half begins, since a fixed choice
    would always hit the same place in files of equal size.
    """
    for position in range(count):
        start = 0
        size = count
        while size > 1:
            position, turn = divmod(position, 2)
            its_size = size // 2 if turn else size - size // 2
            is_upper = turn != _hash(count, start, size) % 2
            if is_upper:
                start += size - its_size
            size = its_size
        yield start


def _hash(*numbers: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8])


def _parts_in_order(total: int, least: int, most: int) -> Iterator[range]:
    """Cuts `total` bytes into parts of at least `least` bytes, which double until they have `most`."""
    slices = 1
    while least * slices * 2 <= most:
        slices *= 2
    size = least * slices
    starts = (number * size for number in spread_order(-(-total // size)))
    places = list(itertools.islice(starts, _PLACES))
    done = 0
    while done < slices:
        count = max(1, done)
        for place in places:
            # The exclusive or moves each place's slices about, and keeps those of one round together.
            first = (done ^ (_hash(place) % slices)) // count * count
            yield range(place + first * least, place + (first + count) * least)
        done += count
    for start in starts:
        yield range(start, start + size)


class _Covered:
    """A set of stretches."""

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self._edges: defaultdict[str, list[int]] = defaultdict(list)  # Starts and stops take turns.
        for name, start, stop in sorted(stretches):
            edges = self._edges[name]
            if edges and start <= edges[-1]:
                edges[-1] = max(stop, edges[-1])
            else:
                edges += (start, stop)

    def divide(self, stretch: Stretch) -> Iterator[tuple[Stretch, bool]]:
        """Yields the pieces of `stretch`, each with whether it is in the set."""
        edges = self._edges.get(stretch.name, [])
        first = bisect.bisect_right(edges, stretch.start)
        inner = edges[first : bisect.bisect_left(edges, stretch.stop)]
        for number, (start, stop) in enumerate(itertools.pairwise((stretch.start, *inner, stretch.stop)), first):
            yield Stretch(stretch.name, start, stop), number % 2 == 1

    def gaps(self, stretches: Iterable[Stretch]) -> Iterator[Stretch]:
        return (piece for stretch in stretches for piece, is_covered in self.divide(stretch) if not is_covered)


def may_be_large(found: Sequence[Found]) -> bool:
    return sum(file.blob.size for file in found) >= WHOLE_BYTES


def hides_its_split(source: Source, found: Sequence[Found]) -> bool:
    """Says whether only unpacking all of its archives would show where its `split` is."""
    return bool(source.split) and any(formats.suffix_of(file.url) in _ARCHIVE_SUFFIXES for file in found)


class SourceParts:
    """A listed source, from which parts can be taken. Only the files of those parts are opened."""

    def __init__(self, source: Source, found: list[Found], use: Use, raise_if_stopped: Callable[[], None]) -> None:
        self._source = source
        self._raise_if_stopped = raise_if_stopped
        self._candidates = Candidates(source, found, use)
        files = [file for file in self._candidates.files if formats.suffix_of(file.url) not in _MEDIA_SUFFIXES]
        self._root = _root_of(source, files)
        self._files = {file.url.removeprefix(self._root): file for file in files if file.blob.size}
        self.total_bytes = sum(file.blob.size for file in files)
        # A number as `max_tokens` may be far below the size of a usual part, so there the parts shrink with the source.
        self._scale = min(WHOLE_BYTES, self.total_bytes) if isinstance(source.max_tokens, int) else WHOLE_BYTES
        self._least_bytes = max(1, self._scale // (_PLACES * _SLICES))
        self._opened: dict[str, list[CorpusFile]] = {}
        self._companions: dict[str, list[Found]] = {}
        self._passed_over: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def is_large(self) -> bool:
        return self.total_bytes >= WHOLE_BYTES

    @property
    def opening_bytes(self) -> float:
        return max(_LEAST_OPENING * self._scale, min(_OPENING_SHARE * self.total_bytes, _MOST_OPENING * WHOLE_BYTES))

    def opening(self, share: float | None = None) -> tuple[Sample, list[CorpusFile]]:
        """Starts a sample, and checks the source by what it has so far.

        A small source that is pooled with a large one is given the `share` that the opening has of the large one.
        """
        source = self._source
        size = self.opening_bytes
        if share and not source.where:  # A filter that passes nothing of a tiny opening would be refused.
            size = share * self.total_bytes
        if isinstance(source.max_tokens, int):
            size = min(size, source.max_tokens / 2)  # Even a compressed byte rarely holds more than two tokens.
        key = digest_of([source.model_dump(mode="json", exclude_defaults=True), self.total_bytes])[:12]
        sample = Sample(key=key, source=source, root=self._root, total_bytes=self.total_bytes)
        sample, files = self.take(sample, [], size)
        if source.where:
            sample, files = self._made_up_for_filter(sample, files, size)
        opened = list(itertools.chain(*self._opened.values()))
        for reason, names in self._candidates.check(opened).items():
            self._passed_over[reason].update(names)
        return self._updated(sample), [replace(file, validates=True) for file in files]

    def _made_up_for_filter(
        self, sample: Sample, files: list[CorpusFile], size: float
    ) -> tuple[Sample, list[CorpusFile]]:
        """Takes more, so that about `size` bytes pass `where`."""
        at_once = 1 if urls.is_local(self._source.path) else _REMOTE_FILES_AT_ONCE
        shares = overlapped(passing_share, files, at_once)
        passing = sum(file.size * share for file, share in zip(files, shares, strict=True))
        taken = sum(file.size for file in files)
        wanted = min(_MOST_FOR_A_FILTER * size, size * taken / max(1.0, passing))
        sample, more = self.take(sample, files, wanted - taken)
        return sample, files + more

    def selection(self, sample: Sample, files: list[CorpusFile]) -> Selection:
        passed_over = dict(self._candidates.passed_over)
        for reason, names in sample.passed_over.items():
            passed_over[reason] = [*passed_over.get(reason, ()), *names]
        return Selection(self._source, False, files, passed_over)

    def take(self, sample: Sample, taken: Iterable[CorpusFile], size: float) -> tuple[Sample, list[CorpusFile]]:
        """Returns the next parts that are not among `taken`, with at least `size` bytes if the source has that."""
        own = _Covered(self.located(sample, taken))
        earlier = _Covered([*sample.earlier, *_up_to(sample.earlier_bytes, self._order())])
        left = self._unseen_first(own, earlier)
        files: list[CorpusFile] = []
        while size > 0 and (stretches := _up_to(size, left)):
            for file in itertools.chain(*self._files_of(stretches)):
                size -= file.size
                files.append(replace(file, sample=sample.key, validates=False))
        sample = self._updated(sample).replace(is_complete=next(left, None) is None)
        if any(is_seen for file in files for _, is_seen in earlier.divide(sample.stretch_of(file))):
            sample = sample.replace(repeats_earlier=True)
        return sample, files

    def holds(self, sample: Sample, files: Iterable[CorpusFile], *, same_sizes: bool) -> bool:
        """Says whether the files of these parts are all here, under their old addresses or their old names."""
        for file in files:
            name = self._name_now(sample, file)
            if name is None or (same_sizes and self._files[name].blob.size != file.blob.outermost.size):
                return False
        return True

    def located(self, sample: Sample, files: Iterable[CorpusFile]) -> Iterator[Stretch]:
        for file in files:
            name = self._name_now(sample, file)
            if name is not None:
                stretch = sample.stretch_of(file)
                yield Stretch(name, stretch.start, stretch.stop if file.excerpt else self._files[name].blob.size)

    def found_again(self, sample: Sample, files: Sequence[CorpusFile]) -> tuple[Sample, list[CorpusFile]]:
        """Finds stored parts in this listing, which `holds` them. One whose file may have changed loses its hash."""
        stretches = list(self.located(sample, files))
        is_unchanged = {}
        for stretch, file in zip(stretches, files, strict=True):
            was = file.blob.outermost
            now = self._files[stretch.name].blob
            is_same = (was.url, was.size, was.stamp, was.options) == (now.url, now.size, now.stamp, now.options)
            is_unchanged[stretch] = is_same and bool(now.stamp) and all(map(self._is_as_listed, file.blobs[1:]))
        changed = [stretch for stretch, unchanged in is_unchanged.items() if not unchanged]
        anew = dict(zip(changed, self._files_of(changed), strict=True))
        found = []
        for stretch, file in zip(stretches, files, strict=True):
            if is_unchanged[stretch]:
                found.append(replace(file, held_out=0.0, earlier_validation=""))
            else:  # The members of an archive share a stretch, and the first one brings them all.
                for new in anew.pop(stretch, ()):
                    found.append(replace(new, sample=sample.key, validates=file.validates, lot=file.lot))
        is_complete = sample.is_complete and self.total_bytes <= sample.total_bytes
        return self._updated(sample).replace(is_complete=is_complete), found

    def _is_as_listed(self, companion: Blob) -> bool:
        """A mask or an index can change without its file of tokens."""
        found = self._companions.get(companion.url)
        if found is None:
            found = self._companions[companion.url] = find_files(companion.url, self._source.storage_options)
        return any((file.blob.size, file.blob.stamp) == (companion.size, companion.stamp) for file in found)

    def _updated(self, sample: Sample) -> Sample:
        passed_over = dict(sample.passed_over)
        for reason, names in self._passed_over.items():
            passed_over[reason] = tuple(sorted(names.union(passed_over.get(reason, ()))))
        return sample.replace(
            source=self._source, root=self._root, total_bytes=self.total_bytes, passed_over=passed_over
        )

    def _name_now(self, sample: Sample, file: CorpusFile) -> str | None:
        url = file.blob.outermost.url
        return next((name for name in map(url.removeprefix, (self._root, sample.root)) if name in self._files), None)

    def _unseen_first(self, own: _Covered, earlier: _Covered) -> Iterator[Stretch]:
        for wants_seen in (False, True):
            for stretch in own.gaps(self._order()):
                yield from (piece for piece, is_seen in earlier.divide(stretch) if is_seen == wants_seen)

    def _order(self) -> Iterator[Stretch]:
        names = list(self._files)
        starts = list(itertools.accumulate((file.blob.size for file in self._files.values()), initial=0))
        for part in _parts_in_order(self.total_bytes, max(self._least_bytes, self._grain), self._scale // _PLACES):
            first = bisect.bisect_right(starts, part.start) - 1
            for number in range(first, min(len(names), bisect.bisect_left(starts, part.stop))):
                file = self._files[names[number]]
                start = part.start - starts[number]
                if self._may_cut(file):
                    yield Stretch(names[number], max(0, start), min(file.blob.size, part.stop - starts[number]))
                elif start <= 0:
                    yield Stretch(names[number], 0, file.blob.size)

    @cached_property
    def _grain(self) -> int:
        """The fewest bytes that can be taken from a typical file. Most parts would be empty if they were smaller."""
        by_size = sorted(self._files, key=lambda name: self._files[name].blob.size)
        ends = list(itertools.accumulate(self._files[name].blob.size for name in by_size))
        name = by_size[bisect.bisect_left(ends, self.total_bytes / 2)]
        typical = self._files[name]
        if not self._may_cut(typical):
            return typical.blob.size
        self._open([name])
        return next((grain_of(file) or typical.blob.size for file in self._opened[name]), 0)

    def _may_cut(self, file: Found) -> bool:
        """Goes by the name and the size. The content may still forbid it."""
        is_packed = "::" in file.url or file.url.partition("?")[0].lower().endswith(_UNCUT_SUFFIXES)
        return file.blob.size > self._least_bytes and not is_packed and self._server_sends_ranges

    @cached_property
    def _server_sends_ranges(self) -> bool:
        """A plain web server may only send whole files."""
        if not self._source.path.startswith(("http://", "https://")):
            return True
        largest = max((file.blob for file in self._files.values()), key=lambda blob: blob.size)
        try:
            with open_raw(replace(largest, in_parts=True)) as raw:
                raw.seek(largest.size - 1)
                raw.read(1)
        except BadInputError:  # Any other reason will be met again, and reported then.
            return False
        return True

    def _open(self, names: Iterable[str]) -> None:
        new = {}
        for name in names:
            if name not in self._opened:
                file = self._files[name]
                new[name] = file._replace(blob=replace(file.blob, in_parts=self._may_cut(file)))
                self._opened[name] = []
        if not new:
            return
        selection = self._candidates.open(list(new.values()))
        for opened in selection.files:
            self._opened[opened.blob.outermost.url.removeprefix(self._root)].append(opened)
        for reason, skipped in selection.passed_over.items():
            self._passed_over[reason].update(url.removeprefix(self._root) for url in skipped)

    def _files_of(self, stretches: Sequence[Stretch]) -> list[list[CorpusFile]]:
        """Returns what each stretch gives: an excerpt, a whole file, the members of an archive, or nothing."""
        by_name: defaultdict[str, list[Stretch]] = defaultdict(list)
        for stretch in stretches:
            by_name[stretch.name].append(stretch)
        names = list(by_name)
        for first in range(0, len(names), _FILES_PER_STOP_CHECK):
            self._raise_if_stopped()
            self._open(names[first : first + _FILES_PER_STOP_CHECK])

        def of_one_file(name: str) -> dict[Stretch, list[CorpusFile]]:
            self._raise_if_stopped()
            own = by_name[name]
            files = self._opened[name]
            is_whole = own == [(name, 0, self._files[name].blob.size)]
            if len(files) == 1 and files[0].blob.in_parts and not is_whole:
                excerpts = excerpts_of(files[0], [(start, stop) for _, start, stop in own])
                if excerpts is not None:
                    pairs = zip(own, excerpts, strict=True)
                    return {stretch: [replace(files[0], excerpt=excerpt)] for stretch, excerpt in pairs if excerpt}
            files = [replace(file, blob=replace(file.blob, in_parts=False)) for file in files]
            return {stretch: files for stretch in own if stretch.start == 0}

        results: Iterable[dict[Stretch, list[CorpusFile]]]
        if urls.is_local(self._source.path):
            results = map(of_one_file, by_name)
        else:
            results = overlapped(of_one_file, by_name, _REMOTE_FILES_AT_ONCE)
        found = {stretch: files for result in results for stretch, files in result.items()}
        return [found.get(stretch, []) for stretch in stretches]


def select_some(source: Source, found: list[Found], use: Use) -> Selection:
    """For a first look at a source. Of a large one, it gives only the opening."""
    if may_be_large(found) and not (use.validates or hides_its_split(source, found)):
        parts = SourceParts(source, found, use, lambda: None)
        if parts.is_large:
            return parts.selection(*parts.opening())
    return select(source, found, use)


def _up_to(size: float, stretches: Iterator[Stretch]) -> list[Stretch]:
    """Takes stretches until they have `size` bytes, so the last may run over."""
    taken = []
    while size > 0 and (stretch := next(stretches, None)):
        taken.append(stretch)
        size -= stretch.stop - stretch.start
    return taken


def _root_of(source: Source, files: Sequence[Found]) -> str:
    """Returns what is left out of a file's name. A source that is one file may be renamed, so that is all of it."""
    for root in (source.path, folder_above_glob(source.path)):
        if all(f"{file.url}/".startswith(f"{root}/") for file in files):
            return root
    root = urls.parent(files[0].url)  # A back end may list its files under another form of the address.
    while not files[-1].url.startswith(root):  # They are sorted, so the first and the last differ most.
        root = root.rpartition("/")[0]
    return root
