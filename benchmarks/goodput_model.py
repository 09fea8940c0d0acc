"""Simulates a run on machines that vanish. Every decision is made by the product's own policy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.records import Evaluation
from milepost.monitoring.goodput import with_lost_work
from milepost.runtime.session.loop import Budget, ChunkBounds, Progress, Snapshot, may_overlap, next_action
from milepost.storage.run.accounts import TimeSpent
from milepost.storage.run.state import Checkpoint, RunState

_SCORE = Evaluation(loss=0, perplexity=1, bits_per_byte=None, tokens=1)


class Seconds(NamedTuple):
    step: float
    upload: float
    copy: float
    evaluation: float


class _Machine:
    """One life. Its clock goes on past the end, but nothing that happens there reaches the state."""

    def __init__(self, state: RunState, seconds: Seconds, start: float, life: float, notice: float) -> None:
        self.state, self._seconds, self._life, self._warned = state, seconds, life, life - notice
        self._born, self._now = state.time.total, start
        self._progress = Progress(kills_before=state.unclean_stops)
        self._snapshot: Snapshot | None = None
        self._uploaded_at = 0.0

    def live(self) -> RunState:
        while self._now < self._life and (action := self._next_action()):
            self._train(action) if isinstance(action, ChunkBounds) else self._evaluate()
        self._await_commit()
        if self._now < self._life:
            return self._at(self._now)
        return with_lost_work(self._at(self._life)).replace(unclean_stops=self.state.unclean_stops + 1)

    def _at(self, moment: float) -> RunState:
        return self.state.replace(time=TimeSpent(steps=self._born + moment))

    def _budget(self) -> Budget:
        return Budget(signalled=self._now >= self._warned)

    def _next_action(self) -> ChunkBounds | Checkpoint | Snapshot | None:
        if self._snapshot and (action := next_action(self.state, self._progress, self._budget(), self._snapshot)):
            return action
        self._await_commit()
        return next_action(self.state, self._progress, self._budget())

    def _train(self, bounds: ChunkBounds) -> None:
        seconds = min(bounds.seconds, self._warned - self._now)
        steps = min(bounds.until_step - bounds.after_step, max(1, math.ceil(seconds / self._seconds.step)))
        self._now += steps * self._seconds.step
        self._await_commit()
        overlaps = may_overlap(self.state, self._progress, self._budget(), steps)
        self._now += self._seconds.copy * overlaps
        self._snapshot = Snapshot("", self.state.step + steps, steps, awaits_evaluation=True)
        self._uploaded_at = self._now + self._seconds.upload
        if overlaps:
            self.state = self.state.replace(snapshot_seconds=self._seconds.copy)
        else:
            self._await_commit()

    def _await_commit(self) -> None:
        if not (snapshot := self._snapshot):
            return
        self._snapshot, self._now = None, max(self._now, self._uploaded_at)
        if self._uploaded_at < self._life:
            evaluation = None if snapshot.awaits_evaluation else _SCORE
            checkpoint = Checkpoint.model_construct(step=snapshot.step, evaluation_due=True, evaluation=evaluation)
            self._progress = self._progress.after_commit(snapshot.steps)
            self.state = self._at(self._uploaded_at).replace(
                checkpoints=(checkpoint,),
                unclean_stops=0,
                upload_seconds=self._seconds.upload,
                step_seconds=self._seconds.step,
            )

    def _evaluate(self) -> None:
        self._now += self._seconds.evaluation
        self.state = self.state.replace(evaluation_seconds=self._seconds.evaluation)
        if self._snapshot:
            self._snapshot = self._snapshot._replace(awaits_evaluation=False)
        elif self._now < self._life and (latest := self.state.latest):
            self.state = self.state.replace(checkpoints=(latest.replace(evaluation=_SCORE),))


def simulate(state: RunState, seconds: Seconds, lives: Sequence[tuple[float, float]], notice: float) -> float:
    """Returns the share of the machines' lives that ends up in committed steps.

    Each life is given as the seconds before its first step, and its whole length.
    """
    first = state.step
    for start, life in lives:
        state = _Machine(state, seconds, start, life, notice).live()
    return (state.step - first) * seconds.step / sum(life for _, life in lives)
