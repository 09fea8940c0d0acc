"""Lets an arm start from a longer one's checkpoint, where it would have trained the very same steps."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from ...core.config.contract import differences
from ...core.config.recipe import LENGTH_KEYS
from ...model.training.schedule import decay_start, warmup_length
from ...storage.run import history
from ...storage.run.checkpoints import complete_upload, copy_checkpoint, reading
from ...storage.run.state import Checkpoint, RunState
from ..session.claim import holding, require_free
from .standing import Standing

log = logging.getLogger(__name__)

_LENGTHS = {f"train.{key}" for key in LENGTH_KEYS}


class Share(NamedTuple):
    source: Standing
    step: int

    @property
    def checkpoint(self) -> Checkpoint | None:
        """`auto` compiles only a run that is long enough, and that changes the rounding."""
        state = self.source.state
        assert state
        if state.machine and state.machine.compile and state.config.hardware.compile == "auto":
            return None
        return next((kept for kept in state.checkpoints if kept.step == self.step), None)

    @property
    def is_to_come(self) -> bool:
        source = self.source
        goes_on = not (source.error or source.dropped_at or (source.state and source.state.is_left_alone))
        return goes_on and bool(source.state and source.state.step < self.step)


def shares_in(standings: Sequence[Standing], halve_at: Sequence[int]) -> dict[str, Share]:
    """Gives each arm that has not begun the longest arm that it can start from. Each trains its own halving steps."""
    prepared = [(it, it.state) for it in standings if it.state and it.state.plan]
    prepared.sort(key=lambda pair: -pair[1].plan.total_steps if pair[1].plan else 0)
    shares = {}
    for standing, state in prepared:
        sources = () if state.checkpoints or state.rewound else prepared
        steps = (
            (source, min(_common_steps(state, theirs), *(at - 1 for at in halve_at), 1 << 62))
            for source, theirs in sources
        )
        if share := next((Share(source, step) for source, step in steps if step > 0), None):
            shares[standing.arm.name] = share
    return shares


def _common_steps(short: RunState, long: RunState) -> int:
    """Counts the first steps in which nothing depends on the length."""
    assert short.plan
    assert long.plan
    train, total = short.config.train, short.plan.total_steps
    if total >= long.plan.total_steps or train.schedule.name != "wsd" or long.revised_slot:
        return 0
    same_rest = {change.key for change in differences(short.config, long.config)} <= _LENGTHS
    same_rest &= (short.plan.segments, short.origins) == (long.plan.segments, long.origins)
    same_rest &= short.config.hardware == long.config.hardware
    same_rest &= warmup_length(train.schedule, total) == warmup_length(train.schedule, long.plan.total_steps)
    # Dropout, and a user's network, follow the share of the run that is done.
    if not same_rest or len(set(train.ffn_dropout)) > 1 or short.config.model.factory or train.schedule.anneal:
        return 0
    unaveraged = total * (1 - train.average.last_ratio) if train.average else total
    own_steps = (*short.config.keep.milestones, short.config.keep.every_steps or total)
    return int(min(decay_start(train.schedule, total), unaveraged, total - 1, *(step for step in own_steps if step)))


def adopt(standing: Standing, share: Share, checkpoint: Checkpoint) -> None:
    """Commits a copy of `checkpoint` and of its history's metrics. After a kill the arm still has no checkpoint."""
    source, store, state = share.source, standing.store, standing.state
    assert state
    require_free(store, standing.head)
    with holding(store, standing.head, state.config, state) as hold, reading(source.store, checkpoint) as manifest:
        writer, name = hold.writer, hold.writer.new_checkpoint_id()
        saved = copy_checkpoint(source.store, manifest.saved, store, name)
        state = writer.state.replace(machine=manifest.machine, vitals=manifest.vitals)
        copy = complete_upload(store, state, name, share.step, saved, manifest.machine, rows=())
        chunks = [chunk for chunk in history.lineage(source.store, source.head) if chunk.step <= share.step]
        metrics = history.save_rows(store, name, list(history.rows(source.store, chunks)))
        note = f"Steps 1 to {share.step:,} are those of {source.arm.name}."
        writer.commit(copy.replace(metrics=metrics), state, note)
    log.info("%s: %s", standing.arm.name, note)
