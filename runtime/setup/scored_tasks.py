"""Fetches the tasks of `evaluate.tasks` before the run starts, unless the run has them stored."""

import hashlib
import logging
from typing import TYPE_CHECKING

from ...core.config.loading import is_task_file
from ...storage.run import layout
from ...storage.run.scores import TaskDefinition
from ...storage.run.state import StoredTask
from ...storage.store import Store, StoredFile, seal, urls
from ..evaluation.task_definitions import definition_of, has_harness, require_harness
from .target import Target
from .trust import require_trust

if TYPE_CHECKING:
    from ..evaluation.task_data import Fetched

log = logging.getLogger(__name__)

ChosenTasks = dict[str, "StoredTask | Fetched"]


def choose_tasks(target: Target, *, trust_code: bool, will_run: bool) -> ChosenTasks:
    """A task file that the caller names is read again, and its data only if the file has changed."""
    settings, state, chosen = target.config.evaluate, target.head.state, ChosenTasks()
    stored = {it.name: it for it in state.plan.tasks if it.shots == settings.task_shots} if state and state.plan else {}
    is_named = isinstance(given := target.given.get("evaluate"), dict) and "tasks" in given
    for name in settings.tasks:
        kept = target.store.fetch_record(stored[name].definition, TaskDefinition) if name in stored else None
        is_read = not kept or (is_named and is_task_file(name) and urls.is_local_file(name))
        definition = definition_of(name) if is_read or not kept else kept
        is_new = not kept or definition.replace(runs_answers=kept.runs_answers) != kept
        if definition.has_code and (is_new or will_run) and not (is_read and target.names_own_tasks):
            require_trust(name if is_read else target.store.url, trust_code)
        if is_new:
            chosen[name] = fetched = fetch_task(name, definition, settings.task_shots)
            kept = fetched.definition
        else:
            chosen[name] = stored[name]
        if kept and kept.runs_answers and will_run:
            require_trust(f"the model, as the task {name} does", trust_code)
    if chosen and will_run and not has_harness():
        log.warning("Milepost's `tasks` extra is not installed on this machine, so evaluate.tasks will not be scored.")
    return chosen


def fetch_task(name: str, definition: TaskDefinition, shots: int | None) -> "Fetched":
    require_harness()
    log.info("Loading the task %s.", name)
    from ..evaluation.task_data import fetch

    return fetch(name, definition, shots)


def store_tasks(store: Store, chosen: ChosenTasks, shots: int | None) -> tuple[StoredTask, ...]:
    def put(data: bytes, suffix: str) -> StoredFile:
        return store.put(f"{layout.DATA}/tasks/{hashlib.sha256(data).hexdigest()}.{suffix}", data)

    return tuple(
        task
        if isinstance(task, StoredTask)
        else StoredTask(
            name=name, shots=shots, definition=put(seal(task.definition), "json"), data=put(task.data, "zip")
        )
        for name, task in chosen.items()
    )
