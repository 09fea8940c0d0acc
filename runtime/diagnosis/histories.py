"""Reads the lines of training that a run has had: its present history, and those that it has abandoned.

After a recovery or a rollback, a step's number stands for several batches. Each history has the plan and the metrics
of its own steps, and shares the steps before them with the history that replaced it.

A run that fails on steps that are not finite never commits them. Only its error says which they were, and its plan
still knows their rows.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...core.errors import DamagedError
from ...core.order.segments import Segment, Segments, segment_of
from ...core.records import StepRow
from ...storage.run import history, layout
from ...storage.run.accounts import Recovery
from ...storage.run.ledger import Head, read_entry
from ...storage.run.state import Checkpoint, RunState
from ...storage.store import Store, StoredFile
from ...storage.store.transfers import SMALL_FILES_AT_ONCE, overlapped
from .trends import Losses, Trend

_FAILURE = re.compile(r"diverged at step (\d+): (?:(\d+) steps in a row were skipped \((.+?)\))?")


class _Chunk(NamedTuple):
    last_step: int
    """Any later steps in its metrics belong to another history."""
    metrics: StoredFile
    slot: int
    """This entry has the state under which it was trained."""


class History:
    def __init__(
        self,
        store: Store,
        slot: int,
        state: RunState,
        chunks: list[_Chunk],
        losses_by_file: dict[str, Losses],
        *,
        after_step: int = 0,
        recovery: Recovery | None = None,
    ) -> None:
        """`state` is its last, from the entry in `slot`. Its own steps are those after `after_step`."""
        assert state.plan
        self._store = store
        self._losses_by_file = losses_by_file
        self.number = 0
        self.abandoned_by = ""
        self.slot = slot
        self.state = state
        self.segments: Segments = state.plan.segments
        self.chunks = chunks
        self.after_step = after_step
        self.recovery = recovery
        self.committed_step = chunks[-1].last_step if chunks else 0
        self._failure = _FAILURE.search(state.error or "") if state.diverged and not recovery else None
        self.last_step = max(self.committed_step, int(self._failure[1]) if self._failure else 0)

    @cached_property
    def losses(self) -> Losses:
        unread = [chunk.metrics for chunk in self.chunks if chunk.metrics.path not in self._losses_by_file]
        for file, columns in zip(unread, history.chunk_columns(self._store, unread), strict=True):
            self._losses_by_file[file.path] = _losses_in(columns)
        parts = []
        after_step = 0
        for chunk in self.chunks:
            parts.append(self._losses_by_file[chunk.metrics.path].between(after_step, chunk.last_step))
            after_step = chunk.last_step
        if self._failure and self._failure[2]:
            reason = self._failure[3]
            steps = np.arange(max(after_step, self.last_step - int(self._failure[2])) + 1, self.last_step + 1)
            losses = np.full(len(steps), np.inf if reason == "non-finite loss" else np.nan)
            parts.append(Losses(steps, losses, dict.fromkeys(steps.tolist(), reason)))
        return Losses.join(parts)

    @cached_property
    def trend(self) -> Trend:
        pairs = zip(self.segments, self.segments[1:], strict=False)
        new_levels = [later.after_step for earlier, later in pairs if not has_same_level(earlier, later)]
        return Trend(self.losses, new_levels, self._divergence())

    def rows(self, first_step: int, last_step: int) -> list[StepRow]:
        """Returns the committed rows between these steps, with their layers' statistics."""
        wanted = []
        after_step = 0
        for chunk in self.chunks:
            if steps := range(max(first_step, after_step + 1), min(last_step, chunk.last_step) + 1):
                wanted.append((chunk.metrics, steps))
            after_step = chunk.last_step

        def read(file_and_steps: tuple[StoredFile, range]) -> list[StepRow]:
            file, steps = file_and_steps
            return [row for row in history.rows_with_layers(self._store, [file]) if row.step in steps]

        return [row for rows in overlapped(read, wanted, SMALL_FILES_AT_ONCE) for row in rows]

    def state_at(self, step: int) -> RunState:
        """Returns a state with the config and the corpus that `step` was trained on."""
        dataset = segment_of(self.segments, step).dataset
        earlier = [chunk.slot for chunk in self.chunks if chunk.last_step < step]
        its_own = [chunk.slot for chunk in self.chunks if chunk.last_step >= step][:1] or [self.slot]
        # The steps that a recovery abandons are one chunk here, though an amendment may lie among them.
        kept = [layout.slot_of(checkpoint.id) for checkpoint in self.state.checkpoints]
        for slot in (*its_own, *earlier[-1:], *kept):
            read = read_entry(self._store, slot)
            if read and read.entry.state.plan and read.entry.state.plan.manifest == dataset:
                return read.entry.state
        return self.state

    def _divergence(self) -> range | None:
        """Returns the steps that the run itself has taken for a divergence."""
        if self.recovery:
            return range(self.recovery.onset_step, self.recovery.last_step + 1)
        stability = self.state.vitals.stability if self.state.vitals else None
        if stability and (stability.diverged_at or (self._failure and stability.is_high)):
            return range(min(stability.onset_step, self.last_step), self.last_step + 1)
        if self._failure:
            return range(self.last_step - int(self._failure[2] or 1) + 1, self.last_step + 1)
        return None


def has_same_level(one: Segment, other: Segment) -> bool:
    """Says whether the same weights would have about the same loss in both segments."""
    return (one.dataset, one.seq_len, one.weights) == (other.dataset, other.seq_len, other.weights)


def _losses_in(columns: history.Columns) -> Losses:
    losses = np.array(columns["loss"], float)
    losses[np.isnan(losses) & (np.array(columns["targets"]) > 0)] = np.inf
    skipped = {step: reason for step, reason in zip(columns["step"], columns["skipped"], strict=True) if reason}
    return Losses(np.array(columns["step"], np.int64), losses, skipped)


def read_histories(store: Store, head: Head) -> list[History]:
    """Returns the present history, then one for each recovery, and then one for each rollback that can be undone."""
    assert head.newest
    state = head.newest.entry.state
    lineage = history.lineage(store, head)
    losses: dict[str, Losses] = {}
    present = History(store, head.newest.entry.slot, state, list(map(_chunk_of, lineage)), losses)
    of_recoveries = {recovery.slot - 1: recovery for recovery in state.recoveries}
    slots = [*of_recoveries, *sorted({left.slot for left in state.left_histories} - of_recoveries.keys())]

    by_slot = {}
    successor = present
    for slot in sorted(slots, reverse=True):
        then = _state_in(store, slot)
        recovery = of_recoveries.get(slot)
        if recovery:
            # The steps up to its return are the same in the history that followed, and only there are all committed.
            chunks = [*_up_to(successor.chunks, recovery.step), _Chunk(recovery.last_step, recovery.metrics, slot)]
            successor = History(store, slot, then, chunks, losses, after_step=recovery.step, recovery=recovery)
        else:
            shared, own = _fork(store, then, lineage)
            chunks = list(map(_chunk_of, shared + own))
            successor = History(store, slot, then, chunks, losses, after_step=shared[-1].step if shared else 0)
        by_slot[slot] = successor

    abandoned = [by_slot[slot] for slot in slots]
    for number, each in enumerate(abandoned, 1):
        each.number = number
        each.abandoned_by = f"recovery {number}" if each.recovery else f"a rollback from step {each.committed_step:,}"
    return [present, *abandoned]


def _chunk_of(checkpoint: Checkpoint) -> _Chunk:
    return _Chunk(checkpoint.step, checkpoint.metrics, layout.slot_of(checkpoint.id))


def _up_to(chunks: list[_Chunk], step: int) -> Iterator[_Chunk]:
    for chunk in chunks:
        yield chunk._replace(last_step=min(step, chunk.last_step))
        if chunk.last_step >= step:
            return


def _state_in(store: Store, slot: int) -> RunState:
    """A rollback's claim clears the run's error, so the entry before it is asked for that."""
    read = read_entry(store, slot)
    if not read:
        raise DamagedError(
            f"{store.url}/{layout.entry_path(slot)} is damaged, and it has the plan of steps that were abandoned.",
            "Restore it from a copy. Training does not need it.",
        )
    before = read_entry(store, slot - 1) if read.entry.kind == "claim" else None
    if not before:
        return read.entry.state
    return read.entry.state.replace(error=before.entry.state.error, diverged=before.entry.state.diverged)


def _fork(store: Store, then: RunState, lineage: list[Checkpoint]) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """Returns the checkpoints that led to the latest of `then`: those that are in `lineage`, and those after them."""
    places = {checkpoint.id: place for place, checkpoint in enumerate(lineage)}
    own: list[Checkpoint] = []
    current = then.latest.id if then.latest else None
    with suppress(DamagedError):  # The steps before a damaged entry are left out.
        while current and current not in places:
            own.append(_state_in(store, layout.slot_of(current)).checkpoints[-1])
            current = own[-1].parent
    return lineage[: places.get(current or "", -1) + 1], own[::-1]
