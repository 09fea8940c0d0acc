"""The events that a session sends to its subscribers.

Progress bars, alerts and loggers all follow a run, and the session should know none of them. So it calls each
subscriber with each event. Training waits for those calls, so slow work belongs in a `BackgroundReporter`. Anything
that is meant only to be read by a person goes through `logging` instead.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..core.config import Config
from ..core.records import DatasetSummary, SourcePreview, StepRow
from ..storage.run.state import Checkpoint


class Started(NamedTuple):
    """The config is read. The run is not checked or claimed yet."""

    config: Config


class Surveyed(NamedTuple):
    """The sources have been looked at. Nothing is tokenized yet."""

    sources: tuple[SourcePreview, ...]


class Advanced(NamedTuple):
    """A task of preparation has done some of its work."""

    stage: str
    done: int
    total: int


class Prepared(NamedTuple):
    """The data is tokenized, packed and bound to the run."""

    dataset: DatasetSummary


class Stepped(NamedTuple):
    """A step is done. It is not committed yet, so a kill may still undo it."""

    row: StepRow
    total_steps: int


class Committed(NamedTuple):
    """A chunk is safe in the store. Its upload had `size` bytes, and took `seconds`."""

    checkpoint: Checkpoint
    rows: tuple[StepRow, ...]
    size: int
    seconds: float


class Evaluated(NamedTuple):
    """A checkpoint has its evaluation."""

    checkpoint: Checkpoint


class WentBack(NamedTuple):
    """A recovery has undone the steps after `latest`. None stands for the initial weights."""

    latest: Checkpoint | None


class Paced(NamedTuple):
    """So far, saves, evaluations and restarts have added this share to the time of the steps."""

    overhead: float


Event = Started | Surveyed | Advanced | Prepared | Stepped | Committed | Evaluated | WentBack | Paced
Subscriber = Callable[[Event], None]
