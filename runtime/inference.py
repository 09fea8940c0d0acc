"""Evaluates and samples a stored checkpoint in this process, without claiming its run."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..core.config import Data, Evaluate, Hardware
from ..core.config.loading import validate_part
from ..core.errors import BadInputError, DeviceError
from ..core.order.segments import segment_of
from ..core.records import Evaluation, Sampling, TaskEvaluation, TaskScores
from ..core.text import counted
from ..data.corpus.documents import SURROGATE, BadRecordError, Conversation, Turn
from ..data.corpus.files import CorpusFile
from ..data.corpus.inventory import files_to_score, list_sources
from ..data.corpus.reading import read_file, skip_counter_for
from ..data.dataset.batches import rows_of
from ..data.dataset.encoding import encode
from ..data.dataset.manifest import packs_whole, read_manifest
from ..data.dataset.rows import whole_rows
from ..data.dataset.tokens import Tokens
from ..data.tokenizer import chat
from ..data.tokenizer.tokenizer import Tokenizer
from ..model.network.generation import generate
from ..model.training.devices import start_device
from ..model.training.hardware import detect
from ..model.training.language_model import LanguageModel
from ..model.training.schedule import progress_after
from ..model.training.state import load_state
from .checkpoint_reader import OpenedCheckpoint, Usage, open_checkpoint, usage_of
from .evaluation.batching import Batcher
from .evaluation.evaluators import Subject, continuation, run_evaluators, validation_loss, validation_sources
from .evaluation.task_definitions import definition_of
from .evaluation.task_scores import score_once
from .setup.scored_tasks import fetch_task
from .setup.target import anchored, run_of
from .setup.trust import require_trust

log = logging.getLogger(__name__)


class LoadedCheckpoint(NamedTuple):
    opened: OpenedCheckpoint
    model: LanguageModel
    tokenizer: Tokenizer | None
    seq_len: int
    usage: Usage


def load_checkpoint(name: str, hardware: Mapping[str, Any] | None = None, trust_code: bool = False) -> LoadedCheckpoint:
    """`hardware` describes this machine, so the run's own settings for it play no part."""
    here = validate_part(Hardware, {"compile": False, **(hardware or {})}, "hardware")
    try:
        device = start_device(here)
    except DeviceError as error:
        if here.device != "auto":
            raise
        log.warning("%s Using the CPU.", error.cause)  # No rented hours are at stake here.
        here = here.model_copy(update={"device": (device := "cpu")})
    if here.precision == "auto" and device == "cpu":
        here = here.model_copy(update={"precision": "fp32"})  # A score is then the same on every CPU.
    with open_checkpoint(name, run_of) as opened:
        manifest, plan = opened.manifest, opened.manifest.plan
        if source := opened.network_source():
            require_trust(opened.store.url, trust_code)
        config = manifest.config.model_copy(update={"hardware": here})
        model = LanguageModel(config, detect(config, manifest.machine, source=source, trains=False), source=source)
        load_state(model.weights, opened.weights())
    model.network.set_progress(progress_after(manifest.step, plan.total_steps, plan.timeline))
    usage = usage_of(opened, opened.source_files(), tokenizer := opened.tokenizer())
    return LoadedCheckpoint(opened, model, tokenizer, segment_of(plan.segments, manifest.step).seq_len, usage)


def evaluate(
    reference: str,
    tasks: Mapping[str, Any],
    data: object = None,
    tokens: int | str | None = None,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Evaluation | TaskEvaluation:
    """Scores the tasks, and the sources `data` in full or else the validation text that the run itself now scores.

    `tasks` has the keys of `evaluate`. The task files that a caller names here are the caller's own code.
    """
    settings = validate_part(Evaluate, anchored({"evaluate": dict(tasks)}, None)["evaluate"], "The tasks' options")
    if not settings.tasks and (settings.task_examples, settings.task_shots) != ("all", None):
        raise BadInputError("Options for tasks were given without any task.", "Add one, as in --tasks piqa.")
    other, most = _checked(data, tokens)
    loaded = load_checkpoint(reference, hardware, trust_code)
    if not settings.tasks:
        return _evaluate(loaded, other, most)
    tokenizer = _tokenizer_for(loaded, "")
    fetched = {name: fetch_task(name, definition_of(name), settings.task_shots) for name in settings.tasks}
    for name in (name for name, task in fetched.items() if task.definition.runs_answers):
        require_trust(f"the model, as the task {name} does", trust_code)
    batcher, scores = Batcher(loaded.model, tokenizer, loaded.usage, lambda: True), TaskScores()
    for name, task in fetched.items():
        scores |= score_once(loaded.opened, name, task, batcher, settings)
    if other or (loaded.opened.run.plan and loaded.opened.run.plan.can_evaluate):
        return _evaluate(loaded, other, most).replace(tasks=scores)
    return TaskEvaluation(tasks=scores)


def _checked(data: object, tokens: int | str | None) -> tuple[Data | None, int | Literal["all"] | None]:
    other = None if data is None else validate_part(Data, anchored({"data": {"train": data}}, None)["data"], "data")
    return other, None if tokens is None else validate_part(Evaluate, {"tokens": tokens}, "evaluate").tokens


def _evaluate(loaded: LoadedCheckpoint, other: Data | None, most: int | Literal["all"] | None) -> Evaluation:
    opened, model, tokenizer, seq_len, _ = loaded
    most = most or ("all" if other else opened.run.config.evaluate.tokens)
    limit = None if most == "all" else most
    if other:
        sources = {"data": _rows_of(other, loaded, limit)}
    else:
        assert opened.run.plan
        dataset = read_manifest(opened.data, opened.run.plan.manifest)
        config = model.config.model_copy(update={"data": opened.run.config.data})
        sources = dict(validation_sources(opened.data, dataset, config, seq_len, limit))
    evaluation = run_evaluators(Subject(model, tokenizer, seq_len, sources), [validation_loss])
    assert evaluation
    return evaluation


def _rows_of(data: Data, loaded: LoadedCheckpoint, most_tokens: int | None) -> Iterable[Tokens]:
    """The rows are packed as the run packs its own."""
    files, own, seq_len = list(files_to_score(list_sources(data))), loaded.opened.run.config.data, loaded.seq_len
    if not packs_whole(own, files):
        return rows_of(_tokens_of(files, loaded), seq_len, most_tokens)

    def on_too_long(count: int) -> None:
        if count:
            log.warning("Left out %s too long for a row of %s.", counted(count, "document"), f"{seq_len:,}")

    rows = whole_rows(_tokens_of(files, loaded), seq_len, on_too_long, cuts_text=own.packing == "auto")
    return itertools.islice(rows, most_tokens and max(1, most_tokens // seq_len))


def _tokens_of(files: list[CorpusFile], loaded: LoadedCheckpoint) -> Iterator[Tokens]:
    vocab_size = loaded.model.config.model.vocab_size or 0
    for file in files:
        for run in encode(read_file(file, counter := skip_counter_for(file)), loaded.tokenizer, counter):
            if run.ids.max(initial=0) >= vocab_size:
                raise BadInputError(
                    f"{file.blob.url} holds ids beyond the model's {vocab_size:,}.", "Check its `dtype`."
                )
            yield run


def sample(loaded: LoadedCheckpoint, prompt: str, sampling: Sampling) -> str:
    tokenizer = _tokenizer_for(loaded, prompt)
    return continuation(loaded.model, tokenizer, prompt, sampling, loaded.usage.context, loaded.usage.stops)


def answer(loaded: LoadedCheckpoint, messages: Sequence[Mapping[str, str]], sampling: Sampling) -> Iterator[str]:
    """Returns the pieces of the assistant's next turn. The oldest exchanges give way where the context is full."""
    tokenizer, usage = _tokenizer_for(loaded, "".join(message["content"] for message in messages)), loaded.usage
    turns = [Turn(message["role"], message["content"]) for message in messages]
    system = turns[:1] if turns[0].role == "system" else []
    room = usage.context - min(sampling.max_tokens, usage.context // 2)
    try:
        for first in range(len(system), len(turns), 2):
            if len(ids := chat.prompt_ids(tokenizer, Conversation((*system, *turns[first:]), 1))) <= room:
                break
    except BadRecordError as error:
        raise BadInputError(f"This cannot be asked: {error}.", "Leave --system out, or change the message.") from None
    if len(ids) >= usage.context:
        raise BadInputError(
            f"The message comes to {len(ids):,} tokens, and the model's context is {usage.context:,}.", "Shorten it."
        )
    if first > len(system):
        log.info("The context is full, so the model no longer sees the first %s.", counted(first // 2, "exchange"))
    tokens = generate(
        loaded.model.logits,
        ids,
        sampling,
        context=usage.context,
        vocabulary=tokenizer.vocabulary,
        gaps=tokenizer.gaps,
        new_caches=loaded.model.network.new_caches,
        repetition_penalty=usage.generation.get("repetition_penalty") or 1.0,
    )
    stops = {*usage.stops, tokenizer.end_of_text}
    return _spelt_as_they_come(tokenizer, itertools.takewhile(lambda token: token not in stops, tokens))


def _spelt_as_they_come(tokenizer: Tokenizer, tokens: Iterator[int]) -> Iterator[str]:
    """A character may take several tokens, so half of one waits. A space after the generation prompt is left out."""
    ids, shown, text = [], 0, ""
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).lstrip(" ")
        if piece := text.rstrip("\ufffd")[shown:]:
            shown += len(piece)
            yield piece
    yield from filter(None, [text[shown:]])


def _tokenizer_for(loaded: LoadedCheckpoint, text: str) -> Tokenizer:
    if not loaded.tokenizer:
        raise BadInputError(
            "This run was trained on tokens made elsewhere, and has no tokenizer to read or write text with.",
            "Set `tokenizer` when you start such a run.",
        )
    if SURROGATE.search(text):
        raise BadInputError("The prompt is not valid UTF-8.", "Check your terminal's encoding.")
    return loaded.tokenizer
