"""What a session tells its subscribers. Anything meant only to be read goes through `logging` instead."""

from collections.abc import Callable
from typing import NamedTuple

from ...core.config import Config
from ...core.records import DatasetSummary, SourcePreview, StepRow
from ...storage.run.state import Checkpoint


class Started(NamedTuple):
    """The config is read. The run is not checked or claimed yet."""

    config: Config


class Surveyed(NamedTuple):
    """The sources have been looked at. Nothing is tokenized yet."""

    sources: tuple[SourcePreview, ...]


class Advanced(NamedTuple):
    """A stage of preparation has done some of its work."""

    stage: str
    done: int
    total: int


class Prepared(NamedTuple):
    """The data is tokenized, packed and bound to the run."""

    dataset: DatasetSummary


class Stepped(NamedTuple):
    """A kill may still undo this step."""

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


class Paced(NamedTuple):
    """So far, saves, evaluations and restarts have added this share to the time of the steps."""

    overhead: float


Event = Started | Surveyed | Advanced | Prepared | Stepped | Committed | Evaluated | Paced
Subscriber = Callable[[Event], None]
