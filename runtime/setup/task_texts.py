"""Gives a corpus the texts of `evaluate.tasks`, which `data.decontaminate` keeps out of training.

The tasks are no part of a run's contract, but what is removed for them is. So the corpus stores their texts, and a run
that has trained keeps those. It takes the tasks of its config anew only when an amendment switches the setting on.
"""

import logging

from ...data.corpus.inventory import Corpus
from ...data.dataset.contamination import compress_texts
from ...storage.run.plan import StoredTask
from ...storage.run.scores import TaskDefinition
from ..evaluation.task_definitions import require_harness
from .scored_tasks import ChosenTasks
from .target import Target
from .trust import require_trust

log = logging.getLogger(__name__)


def with_task_texts(
    target: Target, corpus: Corpus, stored: Corpus | None, tasks: ChosenTasks, *, trust_code: bool
) -> Corpus:
    if not target.config.data.decontaminate:
        return corpus.replace(task_texts={})
    state = target.head.state
    earlier = stored.task_texts if stored else {}
    is_settled = bool(state and state.checkpoints and state.config.data.decontaminate)
    texts = {}
    for name, task in tasks.items():
        if isinstance(task, StoredTask) and name in earlier:
            texts[name] = earlier[name]
        elif not (isinstance(task, StoredTask) and is_settled):
            texts[name] = _texts_of(target, name, tasks, trust_code=trust_code)
    if not is_settled:
        return corpus.replace(task_texts=texts)

    # A task file has another path on another machine, so its texts are compared and not its name.
    if added := [name for name, its_texts in texts.items() if its_texts not in earlier.values()]:
        log.warning(
            "The run has trained on data that was not checked against %s, so those scores may be too high. "
            "Its data stays as it is. A new run would be checked.",
            ", ".join(added),
        )
    return corpus.replace(task_texts=earlier)


def _texts_of(target: Target, name: str, tasks: ChosenTasks, *, trust_code: bool) -> str:
    require_harness()
    from ..evaluation.task_data import Fetched, scored_texts

    task = tasks[name]
    if isinstance(task, StoredTask):
        definition = target.store.fetch_record(task.definition, TaskDefinition)
        if definition.has_code and not target.tasks_are_in_own_config:
            require_trust(target.store.url, trust_code)
        task = Fetched(definition, target.store.fetch(task.data))
    return compress_texts(scored_texts(task))
