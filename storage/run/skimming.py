"""Reads a long ledger quickly, by passing over the entries that those after them repeat."""

from collections.abc import Iterator

from ..store import Store
from ..store.transfers import overlapped
from . import layout
from .ledger import Head, Read, read_entry
from .state import Entry


def notable_entries(store: Store, head: Head) -> Iterator[Read]:
    """Yields entries in order. Any that is left out is a plain commit or evaluation, which the next one shows.

    An entry lists the latest `keep.last` checkpoints, so one before every so many commits is usually enough.
    """
    if not head.state:
        return
    names = (name.removesuffix(".json") for name in store.names(layout.METRICS))
    commits = [layout.slot_of(name) for name in names if layout.UPLOAD_NAME.fullmatch(f"{name}/")]
    slots = {0, head.next_slot - 1, *(slot - 1 for slot in commits[:: head.state.config.keep.last])}
    previous: Entry | None = None
    for read in filter(None, _read(store, sorted(slot for slot in slots if 0 <= slot < head.next_slot))):
        if not previous or not _shows_all_since(read.entry, previous):
            yield from filter(None, _read(store, range(previous.slot + 1 if previous else 0, read.entry.slot)))
        yield read
        previous = read.entry
    yield from filter(None, _read(store, range(previous.slot + 1 if previous else 0, head.next_slot)))


def _read(store: Store, slots: list[int] | range) -> Iterator[Read | None]:
    return overlapped(lambda slot: read_entry(store, slot), slots, at_once=8) if slots else iter(())


def _shows_all_since(entry: Entry, earlier: Entry) -> bool:
    """Says whether each slot between the two is accounted for by a commit or an evaluation that `entry` lists."""
    if (entry.writer, entry.state.machine) != (earlier.writer, earlier.state.machine):
        return False
    awaiting = {kept.id for kept in earlier.state.checkpoints if kept.awaits_evaluation}
    new = {kept.id for kept in entry.state.checkpoints if layout.slot_of(kept.id) > earlier.slot}
    evaluated = [kept for kept in entry.state.checkpoints if kept.evaluation and kept.id in new | awaiting]
    return entry.slot - earlier.slot == len(new) + len(evaluated) + (entry.kind not in ("commit", "evaluation"))
