"""Tasks as a run stores them, and the scores that `evaluate` has found for its checkpoints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import Field, JsonValue

from ...core.records import Record, TaskScores
from ..store import Store
from ..store.transfers import overlapped
from . import layout
from .state import Checkpoint

FUNCTION = "!function"

_CODE_KEYS = (FUNCTION, "class", "hf_evaluate", "use_prompt", "unsafe_code")
_NAME = re.compile(r"(\d{12}-[0-9a-f]{12})-[0-9a-f]{64}\.json")


class TaskDefinition(Record):
    spec: str | dict[str, JsonValue]
    """This is a name that the harness knows, or a task file with its includes. A function is `{"!function": NAME}`."""
    modules: dict[str, str] = Field(default_factory=dict)
    """These are the Python files beside the task file that it names."""
    runs_answers: bool = False
    """The task runs what the model writes, as a program."""

    @property
    def has_code(self) -> bool:
        """This is read from the content, since whoever can write to the store could clear a flag."""
        return any(key in _CODE_KEYS for key, _ in items_in(self.spec))


def items_in(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from items_in(child)


class Scored(Record):
    tasks: TaskScores
    time: float


def scores_path(checkpoint_id: str, key: str) -> str:
    return f"{layout.SCORES}/{checkpoint_id}-{key}.json"


def scores_of(store: Store, checkpoints: Sequence[Checkpoint], *, look: bool = True) -> dict[str, TaskScores]:
    """Gives each scored checkpoint's scores, by its id. Of two for a task, more examples count, and then the later."""
    found = {each.id: dict(each.evaluation.tasks) if each.evaluation else {} for each in checkpoints}
    names = [match for name in store.names(layout.SCORES) if (match := _NAME.fullmatch(name))] if look else []
    names = [match for match in names if match[1] in found]
    records = overlapped(lambda match: store.read_record(f"{layout.SCORES}/{match[0]}", Scored), names, at_once=8)
    stored = sorted(zip(names, records, strict=True), key=lambda pair: pair[1].time if pair[1] else 0)
    for match, record in stored:
        for task, scores in record.tasks.items() if record else ():
            found[match[1]][task] = max(scores, found[match[1]].get(task, {}), key=_examples)
    return {name: scores for name, scores in found.items() if scores}


def _examples(scores: Mapping[str, float]) -> float:
    return scores.get("examples", 0)
