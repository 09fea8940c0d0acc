"""Rollups: copies of a long run's history in a few large files, since thousands of small ones are slow to read.

The ledger is divided into blocks of a fixed number of slots. A full block gets two files. The rollup has its
checkpoints, and the entries that tell more than a checkpoint does. The pack has its metrics files, a line each.

Entries and committed metrics never change, so it does not matter which process writes a block's files, or when. A
block also has the commits that a rollback undid, and so stays true after one. Nothing depends on these files: a reader
checks them against the ledger's hashes, and reads the originals if they are missing or damaged.
"""

import hashlib
import io
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from ...core.errors import DamagedError, MilepostError
from ...core.records import Record
from ..store import Store, StoredFile, seal
from ..store.transfers import SMALL_FILES_AT_ONCE, overlapped
from . import layout
from .ledger import Head, Read, notable_entries, read_entry, read_slots
from .state import Checkpoint, Entry

log = logging.getLogger(__name__)

BLOCK_SLOTS = 256
"""Writing a block takes about two seconds, and a run of 6,000 evaluated chunks has 46 of them."""

# A larger metrics file is worth a request of its own. Leaving it out keeps a pack, which is held in memory, to 64 MB.
_MAX_PACKED_FILE_BYTES = 256 * 1024
# Fewer metrics files than this are quicker to fetch one by one than in their pack.
_MIN_FILES_FROM_PACK = 8
# One pack is fetched while the one before it is in use.
_PACKS_AT_ONCE = 2


class Rollup(Record):
    """What one block of the ledger says about the run's history."""

    format_version = 3

    entries: tuple[Read, ...]
    """All but the plain commits and evaluations. The block's last entry is always among them."""
    checkpoints: tuple[Checkpoint, ...]
    """Every checkpoint that the block names, as it was last named."""


class RollupWriter:
    """Writes the rollups that a run lacks, one at a time, so that a run from before them does not wait long at once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tried: set[int] | None = None

    def write_one(self, next_slot: int) -> None:
        """Writes the newest that is missing, if any. One that fails is left to the next process that holds the run."""
        blocks = _full_blocks(next_slot)
        if not blocks:
            return
        store = self._store.without_retries()  # Training must not wait out an outage for this.
        try:
            if self._tried is None:
                self._tried = set(_rolled_up(store, blocks))
            missing = [first for first in blocks if first not in self._tried]
            if missing:
                self._tried.add(missing[-1])
                _write_block(store, missing[-1])
        except MilepostError as error:
            log.debug("No rollup was written: %s", error)


def _full_blocks(next_slot: int) -> range:
    """A block is known by its first slot."""
    return range(0, next_slot - BLOCK_SLOTS + 1, BLOCK_SLOTS)


def _rolled_up(store: Store, blocks: range) -> list[int]:
    paths = {f"{layout.ROLLUPS}/{name}" for name in store.names(layout.ROLLUPS)} if blocks else set()
    return [first for first in blocks if layout.rollup_path(first) in paths]


def _write_block(store: Store, first: int) -> None:
    reads = list(read_slots(store, range(first, first + BLOCK_SLOTS)))
    if len(reads) < BLOCK_SLOTS:
        # A rollup would go on hiding the entry after someone had restored it.
        raise DamagedError(f"An entry of {store.url} from slot {first} on is damaged.", "Restore it from a copy.")
    committed = [read.entry.checkpoint for read in reads if read.entry.kind == "commit"]
    files = [each.metrics for each in committed if each and each.metrics.size <= _MAX_PACKED_FILE_BYTES]
    store.write(layout.pack_path(first), b"\n".join(overlapped(store.fetch, files, SMALL_FILES_AT_ONCE)))

    # The rollup goes last, since it is how the next writer knows that the block is done.
    middle = [
        read
        for before, read, after in zip(reads, reads[1:], reads[2:], strict=False)
        if not _is_plain(before.entry, read.entry, after.entry)
    ]
    checkpoints = {checkpoint.id: checkpoint for checkpoint in checkpoints_in(reads)}
    rollup = Rollup(entries=(reads[0], *middle, reads[-1]), checkpoints=tuple(checkpoints.values()))
    store.write(layout.rollup_path(first), seal(rollup))


def _is_plain(before: Entry, entry: Entry, after: Entry) -> bool:
    """Says whether `entry` only adds a checkpoint or its evaluation, in the middle of a session."""
    is_progress = entry.kind in ("commit", "evaluation") and not entry.note
    return is_progress and before.writer == entry.writer == after.writer and before.state.machine == entry.state.machine


def checkpoints_in(outline: Iterable[Read | Checkpoint | None]) -> Iterator[Checkpoint]:
    """Yields each checkpoint as often as it is named. It may have gained an evaluation by the last time."""
    for item in outline:
        if isinstance(item, Checkpoint):
            yield item
        elif item:
            # The entry after a commit repeats its checkpoint, so one unreadable entry loses nothing.
            yield from item.entry.state.checkpoints
            if item.entry.checkpoint:
                yield item.entry.checkpoint


def ledger_outline(store: Store, head: Head) -> Iterator[Read | Checkpoint]:
    """Yields the notable entries in order, and the checkpoints of those that a rollup leaves out."""
    blocks = _rolled_up(store, _full_blocks(head.next_slot))
    first_unread = 0
    rollups = overlapped(lambda first: _read_rollup(store, first), blocks, SMALL_FILES_AT_ONCE)
    for first, rollup in zip(blocks, rollups, strict=True):
        if rollup:
            yield from notable_entries(store, head, range(first_unread, first))
            yield from rollup.entries
            yield from rollup.checkpoints
            first_unread = first + BLOCK_SLOTS
    yield from notable_entries(store, head, range(first_unread, head.next_slot))


def _read_rollup(store: Store, first: int) -> Rollup | None:
    """Returns None if it is missing or damaged, or was made from another ledger."""
    rollup = store.read_record(layout.rollup_path(first), Rollup)
    last = read_entry(store, first + BLOCK_SLOTS - 1)
    if rollup and last and rollup.entries[-1].sha256 == last.sha256:
        return rollup
    return None


def fetch_metrics(store: Store, files: Iterable[StoredFile]) -> Iterator[bytes]:
    """Yields the content of each metrics file, which has passed its hash. It comes from a pack where one has it."""
    groups = ((first, list(group)) for first, group in itertools.groupby(files, _block_of))
    for group, packed in overlapped(lambda group: _unpacked(store, *group), groups, _PACKS_AT_ONCE):
        unpacked = [file for file in group if file.sha256 not in packed]
        fetched = overlapped(store.fetch, unpacked, SMALL_FILES_AT_ONCE)
        for file in group:
            yield packed[file.sha256] if file.sha256 in packed else next(fetched)


def _block_of(file: StoredFile) -> int | None:
    match = layout.METRICS_PATH.fullmatch(file.path)
    return int(match["slot"]) // BLOCK_SLOTS * BLOCK_SLOTS if match else None


def _unpacked(
    store: Store, first: int | None, files: Sequence[StoredFile]
) -> tuple[Sequence[StoredFile], dict[str, bytes]]:
    """Returns `files`, with the lines of their block's pack by hash."""
    if first is None or len(files) < _MIN_FILES_FROM_PACK:
        return files, {}
    lines = io.BytesIO(store.read(layout.pack_path(first)) or b"")
    contents = (line.removesuffix(b"\n") for line in lines)  # For long lines this is far quicker than `split`.
    return files, {hashlib.sha256(content).hexdigest(): content for content in contents}
