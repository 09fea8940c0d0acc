"""A sweep in the store: its definition, and the cut-offs of its halving. Its arms are ordinary runs beside them."""

from pydantic import Field, JsonValue

from ..core.errors import DamagedError
from ..core.records import Record
from .run import layout
from .run.ledger import sweep_definitions
from .store import Store, seal, urls
from .store.folder import PARTIAL

ARMS, DATA = "arms", "data"

Values = dict[str, JsonValue]
"""Settings by their dotted keys."""


class ArmDefinition(Record):
    name: str
    settings: Values
    digest: str
    """Two arms with one digest would be the same run."""


class Definition(Record):
    """Each version is created once, under the next number, so two people who add values both keep theirs."""

    number: int = 0
    base: dict[str, JsonValue]
    grid: dict[str, list[JsonValue]] = Field(default_factory=dict)
    named: dict[str, Values] = Field(default_factory=dict)
    halve_at: tuple[int, ...] = ()
    arms: tuple[ArmDefinition, ...] = ()
    removed: tuple[ArmDefinition, ...] = ()


class Cutoff(Record):
    """An arm goes on past this step of the halving if its score is no higher."""

    scores: dict[str, float]
    """The worst arm that went on had these. An arm that is added later may need another metric."""


def latest_definition(store: Store) -> Definition | None:
    if not (names := sweep_definitions(store)):
        return None
    if not (definition := store.read_record(f"{layout.SWEEP}/{names[-1]}", Definition)):
        raise DamagedError(
            f"{store.url}/{layout.SWEEP}/{names[-1]} is damaged.", "Delete it, and give its values again."
        )
    return definition


def publish_definition(store: Store, definition: Definition) -> bool:
    """Returns False if another has taken its number."""
    return store.create(f"{layout.SWEEP}/{definition.number:012}.json", data := seal(definition)) == data


def arm_store(store: Store, arm: ArmDefinition) -> Store:
    if "/" in arm.name or arm.name.startswith("."):
        raise DamagedError(f"{store.url} names an arm outside itself.", "Restore its definition from a copy.")
    return store.below(f"{ARMS}/{arm.name}")


def folders_around(run: str) -> tuple[str, ...]:
    """For an arm, gives the sweep's other folders. They are no part of a corpus that they lie in."""
    root, _, folder = urls.parent(run).rpartition("/")
    return tuple(f"{root}/{name}" for name in (ARMS, layout.SWEEP, PARTIAL) if folder == ARMS)


def cutoff_path(step: int) -> str:
    return f"{layout.SWEEP}/cutoff-{step}.json"
