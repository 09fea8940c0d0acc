"""A run's plan: what its config comes to once the data is prepared. It is stored as part of the state in state.py."""

from ...core.config import Config
from ...core.config.recipe import LENGTH_KEYS, Anneal, Limits
from ...core.order.segments import Segments
from ...core.order.skips import Skips
from ...core.records import DatasetSummary, Decay, Record, Timeline
from ..store import StoredFile


class StoredTask(Record):
    name: str
    """Its name in `evaluate.tasks`."""
    shots: int | None
    definition: StoredFile
    data: StoredFile


class Shortening(Record):
    """The amendment that a run has made to itself, to keep a deadline or a cap on its cost."""

    asked_steps: int
    """The number of steps that the config comes to."""
    length: dict[str, int | float]
    """The setting of `train` that it goes by instead, as in {"steps": 800}."""
    anneal: Decay | None = None
    cause: Limits
    """The one limit that ends it there."""
    limits: tuple[Limits, Limits]
    """Its own limits at the time, and those of the whole of which it is a stage."""
    is_late: bool = False
    """Whether the limit could no longer be kept, so that only the shortest decay was left."""

    def applied_to(self, config: Config) -> Config:
        schedule = config.train.schedule
        if self.anneal:
            schedule = schedule.model_copy(update={"anneal": Anneal(**dict(self.anneal))})
        train = config.train.model_copy(update={**dict.fromkeys(LENGTH_KEYS), **self.length, "schedule": schedule})
        return config.model_copy(update={"train": train})


class Plan(Record):
    """What the config comes to, once its data is prepared."""

    corpus: StoredFile
    tokenizer: StoredFile | None
    tokenizer_sha256: str | None
    dataset: DatasetSummary
    can_evaluate: bool
    segments: Segments
    total_steps: int
    words_per_token: float | None = None
    network_source: StoredFile | None = None
    """The code of `model.factory`, or of a published model that has its own, is kept in the run itself."""
    source_files: StoredFile | None = None
    """The settings that came with the model and the tokenizer are kept there too, for exports."""
    skips: Skips = ()
    """The rows that a user has chosen to skip, including those ahead of the present step."""
    timeline: Timeline = Timeline()
    validation_text: str | None = None
    """Identifies the tokens that an evaluation scores."""
    unigram_loss: float | None = None
    """About the training loss of guessing each token by its frequency, in the hardest mixture. None is unknown."""
    tasks: tuple[StoredTask, ...] = ()
    stage_sha256: str | None = None
    """For a stage, this identifies the settings and the source that it was prepared for."""
    has_turn_markers: bool | None = None
    """Whether any training text is in the template that the config added. None if that was not looked for."""
    shortening: Shortening | None = None
    """If there is one, `segments`, `total_steps` and `timeline` follow it."""

    @property
    def asked_steps(self) -> int:
        return self.shortening.asked_steps if self.shortening else self.total_steps

    @property
    def own_files(self) -> list[StoredFile]:
        """The files that are in the run's own store, even if its data is in `data.store`."""
        tasks = (file for task in self.tasks for file in (task.definition, task.data))
        return [file for file in (self.network_source, self.source_files, *tasks) if file]

    @property
    def manifest(self) -> str:
        """The path of the current dataset's manifest."""
        return self.segments[-1].dataset
