"""Reads the history from a long ledger without fetching every entry.

An entry lists the latest `keep.last` checkpoints with their evaluations, so most entries only repeat what a later one
shows. This reads one entry for every `keep.last` commits. Where two such samples do not account for every slot between
them, as around an amendment or a restart, it reads those slots too.
"""

from collections.abc import Iterator, Sequence

from ..store import Store
from ..store.transfers import SMALL_FILES_AT_ONCE, overlapped
from . import layout
from .ledger import Head, Read, read_entry
from .state import Entry


def notable_entries(store: Store, head: Head) -> Iterator[Read]:
    """Yields entries in order. Any that is left out is a plain commit or evaluation, which the next one shows."""
    if not head.state:
        return
    previous: Entry | None = None
    first_unread = 0
    for sample in _read_slots(store, _slots_to_sample(store, head.next_slot, head.state.config.keep.last)):
        if not previous or not _shows_all_since(sample.entry, previous):
            yield from _read_slots(store, range(first_unread, sample.entry.slot))
        yield sample
        previous = sample.entry
        first_unread = previous.slot + 1
    yield from _read_slots(store, range(first_unread, head.next_slot))


def _slots_to_sample(store: Store, next_slot: int, every_commits: int) -> list[int]:
    """Returns the first and the last slot, and the one just before every so many commits."""
    # Each commit has a metrics file that is named after its checkpoint, so one listing finds them all.
    ids = [name.removesuffix(".json") for name in store.names(layout.METRICS)]
    commits = [layout.slot_of(each) for each in ids if layout.UPLOAD_NAME.fullmatch(f"{each}/")]
    slots = {0, next_slot - 1}
    slots.update(commit - 1 for commit in commits[::every_commits])
    return sorted(slot for slot in slots if 0 <= slot < next_slot)


def _read_slots(store: Store, slots: Sequence[int]) -> Iterator[Read]:
    """Yields the entries in these slots that are readable."""
    if not slots:
        return
    for read in overlapped(lambda slot: read_entry(store, slot), slots, SMALL_FILES_AT_ONCE):
        if read:
            yield read


def _shows_all_since(entry: Entry, earlier: Entry) -> bool:
    """Says whether each slot between the two is accounted for by a commit or an evaluation that `entry` lists."""
    if entry.writer != earlier.writer or entry.state.machine != earlier.state.machine:
        return False
    awaiting = {kept.id for kept in earlier.state.checkpoints if kept.awaits_evaluation}
    committed = {kept.id for kept in entry.state.checkpoints if layout.slot_of(kept.id) > earlier.slot}
    evaluated = [kept for kept in entry.state.checkpoints if kept.evaluation and kept.id in committed | awaiting]
    explained_slots = len(committed) + len(evaluated)
    if entry.kind not in ("commit", "evaluation"):
        explained_slots += 1  # The slot of `entry` itself is in neither count.
    return entry.slot - earlier.slot == explained_slots
