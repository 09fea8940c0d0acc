"""The records that `diagnose` returns.

They are apart from the code that fills them, which `milepost.api` imports only when it is called. A loss that is not
finite is null. A *history* is one line of training: number 0 is the run as it is now, and the others are steps that a
recovery or a rollback has abandoned.
"""

from typing import Any, Literal

from pydantic import Field

from ...core.records import LayerStats, Record, StepRow
from ...monitoring.causes import Cause

Trouble = Literal["divergence", "rise", "spike", "skipped", "ordinary"]
Remedy = Literal["skip", "leave out", "where", "rate"]


class BadSteps(Record):
    """One step, or a stretch of them."""

    first_step: int
    last_step: int
    history: int = 0
    kind: Trouble
    """A `rise` lasts longer than a `spike`. An `ordinary` step is above the trend, but within the run's noise."""
    loss: float | None
    """The highest finite loss."""
    trend: float | None
    """The loss of the ordinary steps around them."""
    non_finite: int = 0
    """Number of steps whose loss was not finite."""
    skipped: int = 0
    skip_reason: str | None = None
    healed: bool
    """Whether ordinary steps follow them."""
    cause: Cause | None = None
    """What grew first, in a divergence or a rise."""


class WorstSteps(Record):
    run: str
    steps: int
    """Number of steps that were looked at, the abandoned ones among them."""
    worst: tuple[BadSteps, ...] = ()
    """The worst come first."""
    more: int = 0
    """Number of further entries that are not ordinary, and were left off."""
    histories: dict[int, str] = Field(default_factory=dict)
    """For each abandoned history, this says what abandoned it."""
    runs: tuple["WorstSteps", ...] = ()
    """A run with stages has the list of each stage here, and a sweep that of each arm."""


class ScoredDocument(Record):
    """As much of one document as lies in a row. What the store does not know of its place is null."""

    loss: float | None
    bits_per_byte: float | None
    targets: int
    text: str
    """Decoded, or as ids without a tokenizer. With a loss mask, ⟦ and ⟧ stand around the targets."""
    source: str
    file: str | None
    line: int | None
    """The line on which its record starts, in JSON, CSV and WikiExtractor's files."""
    row: int | None
    """Its row, in Parquet and Arrow."""
    document: int | None
    """Its number among the documents that were read from the file."""
    token: int | None
    """This many of the file's tokens come before the text."""
    from_byte: int
    """In a sampled source, `line`, `document` and `token` count from this byte of the file."""


class ScoredRow(Record):
    number: int
    """Its place in the batch, from 1, as `batch` shows it."""
    loss: float | None
    documents: tuple[ScoredDocument, ...]


class FileLoss(Record):
    """All that one file gave to the batch."""

    source: str
    file: str | None
    documents: int
    targets: int
    loss: float | None
    bits_per_byte: float | None
    """Null without a tokenizer."""
    stands_out: bool
    """Whether it is so much harder than the run's usual text, per token or per byte, that it matters."""


class Scorer(Record):
    """What the rows were scored with."""

    step: int | None
    """The step of the checkpoint. Null if none is healthy, and each token was scored by how rare it is."""
    healthy: bool
    trained_on_batch: bool
    usual_loss: float | None
    """What it gives on the run's ordinary batches."""
    description: str


class Suggestion(Record):
    kind: Remedy
    text: str
    commands: tuple[str, ...] = ()
    """Run these in order. There are none if this run cannot take the change."""
    settings: dict[str, Any] = Field(default_factory=dict)
    """The change as overrides, for a config or a new run."""


class StepDiagnosis(Record):
    run: str
    step: int
    history: int
    other_histories: tuple[int, ...]
    """These have trained a step of this number too."""
    notes: tuple[str, ...]
    """Which batch this is, and what the store cannot show of it."""
    recorded: StepRow | None
    """Null if the step was never committed."""
    trouble: BadSteps | None
    """The stretch of bad steps that it is in."""
    scorer: Scorer
    loss: float | None
    """The loss of the whole batch under the scorer."""
    batch_rows: int
    rows: tuple[ScoredRow, ...]
    """The rows with the highest loss. One that is hard only for its loss per byte goes before the ordinary ones."""
    files: tuple[FileLoss, ...]
    """Every file in the batch. Those that add most to its loss, beyond the usual, come first."""
    layers: tuple[LayerStats, ...]
    """The measurement that is nearest to the step, after the last one from before the trouble if there is one."""
    cause: Cause
    suggestions: tuple[Suggestion, ...]
