"""Fetches the tasks of `evaluate.tasks` before the run starts, unless the run has them stored.

A task's definition and data are kept in the run, so that every checkpoint is scored on the same examples, on any
machine and without a network. A task may hold Python code or run the model's answers, and either needs trust.
"""

import hashlib
import logging
from typing import TYPE_CHECKING

from ...core.config.loading import is_task_file
from ...storage.run import layout
from ...storage.run.plan import StoredTask
from ...storage.run.scores import TaskDefinition
from ...storage.store import Store, StoredFile, seal, urls
from ..evaluation.task_definitions import definition_of, has_harness, require_harness
from .target import Target
from .trust import require_trust

if TYPE_CHECKING:
    from ..evaluation.task_data import Fetched

log = logging.getLogger(__name__)

ChosenTasks = dict[str, "StoredTask | Fetched"]


def choose_tasks(target: Target, *, trust_code: bool, will_run: bool) -> ChosenTasks:
    """Returns each task of the config, as the run has it stored or newly fetched."""
    chosen = ChosenTasks()
    for name in target.config.evaluate.tasks:
        chosen[name] = _choose_task(target, name, trust_code=trust_code, will_run=will_run)
    if chosen and will_run and not has_harness():
        log.warning("Milepost's `tasks` extra is not installed on this machine, so evaluate.tasks will not be scored.")
    return chosen


def _choose_task(target: Target, name: str, *, trust_code: bool, will_run: bool) -> "StoredTask | Fetched":
    """A task file that the caller names is read again, and its data only if the file has changed."""
    stored = _stored_task(target, name)
    stored_definition = target.store.fetch_record(stored.definition, TaskDefinition) if stored else None
    given = target.given.get("evaluate")
    names_a_file = isinstance(given, dict) and "tasks" in given and is_task_file(name) and urls.is_local_file(name)
    if stored_definition is None or names_a_file:
        definition = definition_of(name)
        code_origin = name
        is_own_code = target.tasks_are_in_own_config
    else:
        definition = stored_definition
        code_origin = target.store.url
        is_own_code = False

    # `runs_answers` is only found out by fetching, so it is left out of the comparison.
    is_new = (
        not stored_definition or definition.replace(runs_answers=stored_definition.runs_answers) != stored_definition
    )
    if definition.has_code and (is_new or will_run) and not is_own_code:
        require_trust(code_origin, trust_code)

    task: StoredTask | Fetched
    if stored and stored_definition and not is_new:
        task = stored
        runs_answers = stored_definition.runs_answers
    else:
        task = fetch_task(name, definition, target.config.evaluate.task_shots)
        runs_answers = task.definition.runs_answers
    if runs_answers and will_run:
        require_trust(f"the model, as the task {name} does", trust_code)
    return task


def _stored_task(target: Target, name: str) -> StoredTask | None:
    """Returns the run's copy of a task, if that was made for the config's number of shots."""
    state = target.head.state
    if not (state and state.plan):
        return None
    shots = target.config.evaluate.task_shots
    return next((task for task in state.plan.tasks if task.name == name and task.shots == shots), None)


def fetch_task(name: str, definition: TaskDefinition, shots: int | None) -> "Fetched":
    require_harness()
    log.info("Loading the task %s.", name)
    from ..evaluation.task_data import fetch

    return fetch(name, definition, shots)


def store_tasks(store: Store, chosen: ChosenTasks, shots: int | None) -> tuple[StoredTask, ...]:
    def put(data: bytes, suffix: str) -> StoredFile:
        return store.put(f"{layout.DATA}/tasks/{hashlib.sha256(data).hexdigest()}.{suffix}", data)

    stored = []
    for name, task in chosen.items():
        if isinstance(task, StoredTask):
            stored.append(task)
        else:
            definition = put(seal(task.definition), "json")
            stored.append(StoredTask(name=name, shots=shots, definition=definition, data=put(task.data, "zip")))
    return tuple(stored)
