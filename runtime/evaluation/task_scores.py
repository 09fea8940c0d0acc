"""Scores a model on its tasks, during training or afterwards.

`score_tasks` runs in the trainer, where a task that fails must not end the run. `score_once` serves the `evaluate`
command, where a failure is an error and a result is stored for the next call. The harness is slow to import and
optional, so it is imported only when a task is scored.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING

from ...core.config import Evaluate
from ...core.errors import MilepostError
from ...core.records import TaskScores
from ...storage.run.plan import StoredTask
from ...storage.run.scores import StoredScores, TaskDefinition, scores_path
from ...storage.store import Store, digest_of
from ..checkpoint_reader import OpenedCheckpoint
from .batching import Batcher, CutShortError
from .task_definitions import describe

if TYPE_CHECKING:
    from .task_data import Fetched

log = logging.getLogger(__name__)

_SCORING_VERSION = 2
"""Raise this when the same checkpoint and task would get another score, so that a stored one is not reused."""

TaskSources = Mapping[str, Callable[[], "Fetched"]]
"""For each task, a function that reads its definition and data. Only the first rank calls it."""


def stored_sources(store: Store, tasks: Sequence[StoredTask]) -> TaskSources:
    def read(task: StoredTask) -> "Fetched":
        from .task_data import Fetched

        return Fetched(store.fetch_record(task.definition, TaskDefinition), store.fetch(task.data))

    return {task.name: partial(read, task) for task in tasks}


def score_tasks(sources: TaskSources, batcher: Batcher, settings: Evaluate) -> TaskScores | None:
    """Returns None if it was cut short. A task that fails is logged and left out, and the others go on."""
    scores: TaskScores = {}
    try:
        if batcher.rank != 0:
            batcher.serve()
            return scores
        for name, source in sources.items():
            try:
                scores |= _score(source(), batcher, settings)
            except CutShortError:
                raise
            except Exception as error:
                if batcher.is_out_of_step:
                    raise
                log.warning("The task %s has failed, and training goes on. %s", name, describe(error))
        batcher.dismiss()
    except CutShortError:
        return None
    return scores


def score_once(
    opened: OpenedCheckpoint, name: str, task: "Fetched", batcher: Batcher, settings: Evaluate
) -> TaskScores:
    """Scores a stored checkpoint, and keeps the result beside it. The same task and data are not scored again."""
    key = digest_of(
        [
            task.definition.model_dump(),
            hashlib.sha256(task.data).hexdigest(),
            version("lm_eval"),
            settings.task_examples,
            settings.task_shots,
            batcher.precision,
            _SCORING_VERSION,
            *(["chat"] if _uses_template(batcher, settings) else []),
        ]
    )
    # An average of checkpoints is not in the store, so its scores have no place there.
    path = None if opened.reference.average else scores_path(opened.checkpoint.id, key)
    if path:
        stored = opened.store.read_record(path, StoredScores)
        if stored:
            return stored.tasks
    log.info("Scoring %s%s.", name, " through the chat template" if _uses_template(batcher, settings) else "")
    try:
        scores = _score(task, batcher, settings)
    except Exception as error:
        raise MilepostError(
            f"The task {name} has failed: {describe(error)}", "Check the task, or leave it out."
        ) from None
    if path:
        opened.store.retry_seconds = 0  # Storing the result is optional, and not worth waiting out an outage.
        with suppress(MilepostError):  # The run may be someone else's, and read-only.
            opened.store.publish(path, StoredScores(tasks=scores, time=time.time()))
    return scores


def _score(task: "Fetched", batcher: Batcher, settings: Evaluate) -> TaskScores:
    from .harness import score

    examples = None if settings.task_examples == "all" else settings.task_examples
    return score(task, batcher, examples, settings.task_shots, chat=_uses_template(batcher, settings))


def _uses_template(batcher: Batcher, settings: Evaluate) -> bool:
    return batcher.is_chat_model if settings.task_chat == "auto" else settings.task_chat
