"""How people name a checkpoint."""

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


class Reference(NamedTuple):
    """`RUN`, `RUN@1200`, `RUN@best`, `RUN@average` or `RUN@1200:average`."""

    run: str
    which: str | None
    average: bool = False

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if not (match := re.fullmatch(r"(.+)@(?:(\d[\d_]*)(:average)?|(best|latest|average))", text)):
            return cls(text, None)
        which = str(int(match[2].replace("_", ""))) if match[2] else match[4]
        return cls(match[1], which, average=bool(match[3]) or which == "average")

    def choose(self, store: Store, head: Head) -> Checkpoint:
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
            matches = list(filter(None, [best_of(kept)]))
        else:
            matches = [checkpoint for checkpoint in kept if str(checkpoint.step) == self.which]
        if not matches:
            what = "no evaluated checkpoint" if self.which == "best" else f"no checkpoint at step {self.which}"
            raise BadInputError(
                f"{self.run} keeps {what}.", f"Choose one of the steps {', '.join(str(each.step) for each in kept)}."
            )
        if self.which == "best":
            with suppress(DamagedError):  # the kept checkpoints serve without the old entries
                _mention_better(matches[0], rankings(lineage(store, head))[0][0])
        return matches[0]

    def history_in(self, state: RunState) -> LeftHistory | None:
        """Finds the latest history that was left with this step, unless the run keeps such a step itself."""

        def has_the_step(checkpoints: tuple[Checkpoint, ...]) -> bool:
            return any(str(checkpoint.step) == self.which for checkpoint in checkpoints)

        if has_the_step(state.checkpoints):
            return None
        return next((left for left in reversed(state.left_histories) if has_the_step(left.checkpoints)), None)

    def _newest_average(self, kept: tuple[Checkpoint, ...]) -> Checkpoint:
        """An extended run has no average for a while, and then that of its earlier end serves."""
        earlier = [each for each in kept if each.finished and each.has_average is not False]
        if kept[-1].has_average is not False or not earlier:
            return kept[-1]
        log.warning("Step %d has no average, so this is the average of step %d.", kept[-1].step, earlier[-1].step)
        return earlier[-1]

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


def _mention_better(chosen: Checkpoint, best: Checkpoint) -> None:
    assert chosen.evaluation
    assert best.evaluation
    if best.evaluation.loss < chosen.evaluation.loss:
        log.warning(
            "The best step was %d, with validation loss %.4f, but its checkpoint is no longer kept. This is step %d, "
            "with %.4f. Set keep.best: 1 to keep the best checkpoint.",
            *(best.step, best.evaluation.loss, chosen.step, chosen.evaluation.loss),
        )
