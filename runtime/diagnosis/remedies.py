"""Turns a diagnosis into remedies: leave a file out, filter records, skip batches, lower the rate.

Each comes as commands for this run, and as settings for a new one. A run whose loss has not come back is first rolled
back to a healthy checkpoint. There are no commands for a run that would refuse them or has no step left, nor for an
arm of a sweep, which would no longer have its settings.
"""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from ...core.config import Data, Source
from ...core.config.data import source_names
from ...core.config.loading import as_options
from ...core.errors import BadInputError
from ...core.records import StepRow
from ...core.text import counted
from ...data.corpus.files import CorpusFile, abbreviate_names
from ...data.corpus.filter_search import Example, find_filter, is_within_reach
from ...data.corpus.formats import RECORD_FORMATS
from ...data.corpus.inventory import Corpus
from ...data.dataset.provenance import Fragment, source_number
from ...monitoring.causes import Cause, lower_rates
from ...storage.run import layout
from ...storage.run.state import RunState
from ...storage.stages import require_nothing_built_on
from ...storage.store import Store
from ...storage.sweeps import is_arm
from ..setup.amendments import amendments_between
from .histories import History
from .results import BadSteps, Remedy, Suggestion
from .scoring import ScoredBatch, stored_weights

# A filter is looked for with up to this many hard documents, and as many ordinary ones.
_EXAMPLES = 16


class Remedies:
    def __init__(
        self,
        store: Store,
        histories: Sequence[History],
        history: History,
        step: int,
        trouble: BadSteps | None,
        cause: Cause,
    ) -> None:
        present = histories[0]
        assert present.state.plan
        self._present = present
        self._state = present.state
        self._history = history
        self._step = step
        self._trouble = trouble
        self._run = store.url
        self._corpus = layout.data_store(store, present.state.config).fetch_record(present.state.plan.corpus, Corpus)
        self._first_step = trouble.first_step if trouble else step
        stored = stored_weights(histories, history, step)
        healthy = [each.checkpoint.step for each in stored if each.healthy and each.history is present]
        # A rate that is too high does harm before the loss is clearly high.
        earlier = [each for each in healthy if each < min(self._first_step, cause.onset_step or step)]
        self._return_step = max(earlier, default=0)
        self._is_unhealed = history is present and trouble is not None and not trouble.healed
        can_return = bool(earlier) or not present.state.starts_midway
        self._may_change = _may_change(store, present.state) and (can_return or not self._is_unhealed)
        self._may_return = self._may_change and can_return

    def leave_out(self, scored: ScoredBatch) -> Suggestion | None:
        """Is for the files that stand out, and their copies, if the run still has them and has others too."""
        urls = {file.file for file in scored.files if file.stands_out}
        keys = {each.file.tokens_key for each, _ in scored.fragments if each.file and each.file.blob.url in urls}
        data = self._state.config.data
        by_source = self._files_by_source()
        urls = {file.blob.url for its in by_source for file in its if file.tokens_key in keys}
        kept = {}
        to_move: dict[str, None] = {}
        for name, source, its_files in zip(source_names(data.train), data.train, by_source, strict=True):
            if not its_files or any(file.blob.url not in urls for file in its_files):
                kept[name] = source
                to_move |= {file.blob.url: None for file in its_files if file.blob.url in urls}
        settings = _with_sources(data, kept) if urls else None
        if not settings:
            return None
        gone = [name for name in source_names(data.train) if name not in kept]
        actions = [f"drop {abbreviate_names(gone)} from data.train"] if gone else []
        if to_move:
            actions.append(f"move {abbreviate_names(list(to_move))} out of the corpus")
        text = f"If the rest of the hard text is like these rows, {', and '.join(actions)}."
        suggestion = self._amendment("leave out", text, settings)
        # Naming the same sources makes this run list their files again. A new run does that anyway.
        return suggestion if gone else suggestion.replace(settings={})

    def where(self, scored: ScoredBatch) -> Suggestion | None:
        """The store has no field of a record but its text, so this looks at the files, if this machine has them."""
        by_loss = sorted(scored.fragments, key=lambda pair: -scored.excess_nats(pair[1]))
        hard = [fragment for fragment, total in by_loss if scored.is_hard(total)]
        data = self._state.config.data
        names = source_names(data.train)
        if not hard or hard[0].source not in names:
            return None
        name = hard[0].source
        source = data.train[names.index(name)]
        files = self._files_by_source()[names.index(name)]
        if not files or any(file.reading.format not in RECORD_FORMATS for file in files):
            return None
        present = {file.tokens_key: file for file in files}

        def examples(fragments: list[Fragment], *, is_hard: bool) -> Iterator[Example]:
            for fragment in [each for each in fragments if each.source == name][:_EXAMPLES]:
                file = present.get(fragment.file.tokens_key) if fragment.file else None
                if file and is_within_reach(file) and (in_range := scored.traced.place_of(fragment).in_range):
                    yield Example(file, *in_range, is_hard)

        ordinary = [fragment for fragment, total in scored.fragments if scored.is_ordinary(total)]
        found = find_filter([*examples(hard, is_hard=True), *examples(ordinary, is_hard=False)], source.where or {})
        if not found:
            return None
        filtered = source.model_copy(update={"where": found.where})
        settings = _with_sources(data, dict(zip(names, data.train, strict=True)) | {name: filtered})
        text = (
            f"Filter {name} with `where: {json.dumps(found.where, ensure_ascii=False)}`. That leaves out "
            f"{found.hard_left_out} of the {found.hard} hardest documents, and {found.left_out:,} of {found.read:,} "
            "records from their files. A record with a value that none of those has may be left out too."
        )
        return self._amendment("where", text, settings) if settings else None

    def skip(self) -> Suggestion | None:
        """The nearest healthy checkpoint may be far back, so the run trains up to the bad steps and skips only them."""
        if self._history is not self._present or not self._may_return:
            return None
        first = self._first_step
        last = self._trouble.last_step if self._trouble else first
        start = self._present.state_at(max(1, self._return_step))
        then = self._present.state_at(first)
        if amendments_between(start, then):
            return None  # Going back would undo those, and the steps would get other batches.

        steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        text = f"Skip {counted(last - first + 1, 'batch', 'batches')}, of {steps}."
        if self._trouble and self._trouble.healed:
            text += " The loss has come back since, so you may not need to."
        if self._return_step < self._state.step:
            text += f" {self._describe_return()}"
        commands = []
        if self._return_step < first - 1:
            if self._return_step < self._state.step:
                commands.append(self._rollback(self._return_step))
            commands.append(self._train("--stop-after-steps", str(first - 1 - self._return_step)))
        commands += [f"{self._rollback(first - 1)} --skip-batches {last - first + 1}", self._train()]
        return Suggestion(kind="skip", text=text, commands=tuple(commands))

    def lower_rate(self, onset: StepRow) -> Suggestion | None:
        if not self._is_unhealed:
            return None
        settings = lower_rates(onset.lr, self._state.config)
        text = f"Lower the peak learning rate. The rate was {onset.lr:.3g} when the loss began to rise."
        return self._amendment("rate", text, settings)

    def _amendment(self, kind: Remedy, text: str, settings: dict[str, Any]) -> Suggestion:
        if not self._may_change or (self._state.trained and not self._is_unhealed):
            return Suggestion(kind=kind, text=text, settings=settings)
        commands = []
        if self._is_unhealed and self._return_step < self._state.step:
            text += f" {self._describe_return()}"
            commands.append(self._rollback(self._return_step))
        commands.append(f"{self._train('--amend')} {as_options(settings)}")
        return Suggestion(kind=kind, text=text, commands=tuple(commands), settings=settings)

    def _describe_return(self) -> str:
        steps = counted(self._state.step - self._return_step, "step")
        text = f"The run goes back {steps}, to step {self._return_step:,}"
        undone = amendments_between(self._present.state_at(max(1, self._return_step)), self._state)
        return f"{text}, which undoes a later amendment ({'; '.join(undone)})." if undone else f"{text}."

    def _rollback(self, step: int) -> str:
        return shlex.join(["milepost", "rollback", f"{self._run}@{step}"])

    def _train(self, *options: str) -> str:
        return shlex.join(["milepost", "train", self._run, *options])

    def _files_by_source(self) -> list[list[CorpusFile]]:
        data = self._state.config.data
        found: list[list[CorpusFile]] = [[] for _ in data.train]
        for part, files in enumerate(self._corpus.train):
            for file in files:
                number = source_number(data, self._corpus.rules, part, file)
                if number is not None:
                    found[number].append(file)
        return found


def _may_change(store: Store, state: RunState) -> bool:
    try:
        require_nothing_built_on(store, state, "changed")
    except BadInputError:
        return False
    return not is_arm(store)


def _with_sources(data: Data, sources: dict[str, Source]) -> dict[str, Any] | None:
    """Returns the overrides that leave these sources, by their present names. None if that is no valid mixture."""
    train = [source.model_dump(mode="json", exclude_defaults=True) for source in sources.values()]
    settings: dict[str, Any] = {"train": train}
    if data.weight_schedule:
        # A name that comes from a source's place in the list would change.
        settings["train"] = [written | {"name": name} for name, written in zip(sources, train, strict=True)]
        settings["weight_schedule"] = [
            point.start | {"weights": {name: weight for name, weight in point.weights.items() if name in sources}}
            for point in data.weight_schedule
        ]
    try:
        Data.model_validate(settings)
    except ValidationError:
        return None
    return {f"data.{key}": value for key, value in settings.items()}
