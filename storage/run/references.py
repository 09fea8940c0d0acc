"""Parses the names that people give to checkpoints, such as `RUN@1200` and `RUN@best`, and finds the checkpoint.

A name is resolved against the checkpoints that the run keeps now. So `RUN@best` is the best of those, and it warns if a
better one has been deleted. A path may hold an `@` too, so any other ending is taken as part of the run's path.
"""

import logging
import re
import shlex
from contextlib import suppress
from typing import NamedTuple

from ...core.errors import BadInputError, DamagedError
from ..store import Store, StoredFile
from .checkpoints import Manifest
from .history import lineage
from .ledger import Head
from .retention import best_of, rankings
from .state import Checkpoint, LeftHistory, RunState

log = logging.getLogger(__name__)

_REFERENCE = re.compile(r"(?P<run>.+)@(?:(?P<step>\d[\d_]*)(?P<average>:average)?|(?P<word>best|latest|average))")


class Reference(NamedTuple):
    """`RUN`, `RUN@1200`, `RUN@best`, `RUN@average` or `RUN@1200:average`."""

    run: str
    which: str | None
    """A step in digits, `best`, `latest` or `average`. None if the name is only the run."""
    average: bool = False

    @classmethod
    def parse(cls, text: str) -> "Reference":
        match = _REFERENCE.fullmatch(text)
        if not match:
            return cls(text, None)
        if match["step"]:
            step = int(match["step"].replace("_", ""))
            return cls(match["run"], str(step), average=bool(match["average"]))
        return cls(match["run"], match["word"], average=match["word"] == "average")

    def choose(self, store: Store, head: Head) -> Checkpoint:
        """Returns the checkpoint that is meant. Raises BadInputError if the run keeps no such checkpoint."""
        kept = head.state.checkpoints if head.state else ()
        if head.state and self.history_in(head.state):
            raise BadInputError(
                f"A rollback has set step {self.which} of {self.run} aside.",
                f"Return to it first: milepost rollback {shlex.quote(f'{self.run}@{self.which}')}",
            )
        if not kept:
            raise BadInputError(f"{self.run} has no checkpoint yet.", f"Train it: milepost train {self.run}")
        if self.which in (None, "latest"):
            return kept[-1]
        if self.which == "average":
            return self._newest_average(kept)
        if self.which == "best":
            best = best_of(kept)
            if not best:
                raise self._not_kept("no evaluated checkpoint", kept)
            with suppress(DamagedError):  # The warning needs old entries, and the checkpoint does not.
                best_ever = rankings(lineage(store, head))[0][0]
                _warn_if_better(best, best_ever)
            return best
        for checkpoint in kept:
            if str(checkpoint.step) == self.which:
                return checkpoint
        raise self._not_kept(f"no checkpoint at step {self.which}", kept)

    def _not_kept(self, what: str, kept: tuple[Checkpoint, ...]) -> BadInputError:
        steps = ", ".join(str(checkpoint.step) for checkpoint in kept)
        return BadInputError(f"{self.run} keeps {what}.", f"Choose one of the steps {steps}.")

    def history_in(self, state: RunState) -> LeftHistory | None:
        """Finds the latest history that a rollback left and that has this step. None if the run keeps the step."""

        def has_the_step(checkpoints: tuple[Checkpoint, ...]) -> bool:
            return any(str(checkpoint.step) == self.which for checkpoint in checkpoints)

        if has_the_step(state.checkpoints):
            return None
        return next((left for left in reversed(state.left_histories) if has_the_step(left.checkpoints)), None)

    def _newest_average(self, kept: tuple[Checkpoint, ...]) -> Checkpoint:
        """A run that was extended has no average until it nears its new end. That of its earlier end is used then."""
        latest = kept[-1]
        # `has_average` is None in format 1, which may have one.
        earlier_ends = [each for each in kept if each.finished and each.has_average is not False]
        if latest.has_average is not False or not earlier_ends:
            return latest
        log.warning("Step %d has no average, so this is the average of step %d.", latest.step, earlier_ends[-1].step)
        return earlier_ends[-1]

    def weights_in(self, manifest: Manifest) -> tuple[StoredFile, ...]:
        if not self.average:
            return manifest.saved.weights
        if not manifest.saved.average:
            raise BadInputError(
                f"{self.run} has no average at step {manifest.step}.",
                "With train.average set, it begins in the last stretch of the run.",
            )
        return manifest.saved.average

    def require_resumable(self) -> None:
        if self.average:
            raise BadInputError(
                "An average has no optimizer state, so training cannot go on from it.",
                f"Start a new run with `init_from: {self.run}@average`.",
            )


def _warn_if_better(chosen: Checkpoint, best: Checkpoint) -> None:
    assert chosen.evaluation
    assert best.evaluation
    if best.evaluation.loss < chosen.evaluation.loss:
        log.warning(
            "The best step was %d, with validation loss %.4f, but its checkpoint is no longer kept. This is step %d, "
            "with %.4f. Set keep.best: 1 to keep the best checkpoint.",
            best.step,
            best.evaluation.loss,
            chosen.step,
            chosen.evaluation.loss,
        )
