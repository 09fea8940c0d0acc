"""A sweep in the store: its definition, and the cut-offs of its successive halving.

Its arms are ordinary runs, in folders below it. groups.py has what a sweep shares with stages.
"""

from pydantic import Field, JsonValue

from ..core.config import Config
from ..core.records import Record
from .groups import GroupDefinition, member_path, read_definition
from .run import layout
from .run.layout import ARMS
from .run.ledger import is_sweep
from .store import Store, open_store
from .store.folder import PARTIAL

Values = dict[str, JsonValue]
"""Settings by their dotted keys."""


class ArmDefinition(Record):
    name: str
    settings: Values


class Definition(GroupDefinition):
    """A sweep's settings and arms."""

    folder = layout.SWEEP

    base: dict[str, JsonValue]
    grid: dict[str, list[JsonValue]] = Field(default_factory=dict)
    named: dict[str, Values] = Field(default_factory=dict)
    halve_at: tuple[int, ...] = ()
    arms: tuple[ArmDefinition, ...] = ()
    removed: tuple[ArmDefinition, ...] = ()
    scores_all_text: bool = False
    """Whether `evaluate.tokens` defaults to `all`. Under a limit, arms with other tokenizers would score other text."""
    has_earlier_defaults: bool = True
    """Whether it started before wide heads and the defaults for long runs. Arms that join it must do without too."""

    def member_paths(self) -> list[str]:
        return [member_path(ARMS, arm.name) for arm in (*self.arms, *self.removed)]


class Cutoff(Record):
    """An arm goes on past this step of the halving if its score is no higher."""

    scores: dict[str, float]
    """The scores of the worst arm that went on. An arm that is added later may need another metric."""


def latest_definition(store: Store) -> Definition | None:
    return read_definition(store, Definition)


def arm_store(store: Store, arm: ArmDefinition) -> Store:
    return store.below(member_path(ARMS, arm.name))


def folders_around(run: str) -> tuple[str, ...]:
    """For an arm, gives the sweep's other folders. They are no part of a corpus that they lie in."""
    root = layout.enclosing_sweep(run)
    if not root:
        return ()
    return tuple(f"{root}/{name}" for name in (ARMS, layout.SWEEP, PARTIAL))


def is_arm(run: Store) -> bool:
    root = layout.enclosing_sweep(run.url)
    return bool(root and is_sweep(open_store(root, run.retry_seconds)))


def uses_tokens_of_its_sweep(run: Store, config: Config) -> bool:
    root = layout.enclosing_sweep(run.url)
    return bool(root) and layout.data_store(run, config).url == f"{root}/{layout.DATA}" and is_arm(run)


def cutoff_path(step: int) -> str:
    return f"{layout.SWEEP}/cutoff-{step}.json"
