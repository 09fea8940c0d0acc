"""Evaluates, samples and chats with a stored checkpoint.

The model is loaded into this process, with no trainer and no claim on the run, so this works while the run trains. It
uses this machine's hardware, whatever the run was trained on. Code that is stored with the run is executed only if it
is trusted. Importing this module imports torch.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
from ..model.training.devices import start_device
from ..model.training.hardware import detect
from ..model.training.language_model import LanguageModel
from ..model.training.schedule import progress_after
from ..model.training.state import load_state
from .checkpoint_reader import OpenedCheckpoint, Usage, open_checkpoint, usage_of
from .evaluation.batching import Batcher
from .evaluation.evaluators import (
    Subject,
    answer_ids,
    continuation,
    run_evaluators,
    validation_loss,
    validation_sources,
)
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
    return load_opened(open_checkpoint(name, run_of), hardware, trust_code)


def load_opened(
    opening: AbstractContextManager[OpenedCheckpoint], hardware: Mapping[str, Any] | None, trust_code: bool
) -> LoadedCheckpoint:
    """The checkpoint is opened only once the device has started, since a run that is training may soon delete it."""
    local = validate_part(Hardware, {"compile": False, **(hardware or {})}, "hardware")
    try:
        device = start_device(local)
    except DeviceError as error:
        if local.device != "auto":
            raise
        log.warning("%s Using the CPU.", error.cause)  # No rented hours are at stake here.
        device = "cpu"
        local = local.model_copy(update={"device": device})
    if local.precision == "auto" and device == "cpu":
        local = local.model_copy(update={"precision": "fp32"})  # A score is then the same on every CPU.
    with opening as opened:
        manifest = opened.manifest
        source = opened.network_source()
        if source:
            require_trust(opened.store.url, trust_code)
        config = manifest.config.model_copy(update={"hardware": local})
        machine = detect(config, manifest.machine, source=source, trains=False)
        model = LanguageModel(config, machine, source=source)
        load_state(model.weights, opened.weights())
    plan = manifest.plan
    model.network.set_progress(progress_after(manifest.step, plan.total_steps, plan.timeline))
    source_files = opened.source_files()
    tokenizer = opened.tokenizer()
    usage = usage_of(opened, source_files, tokenizer)
    seq_len = segment_of(plan.segments, manifest.step).seq_len
    return LoadedCheckpoint(opened, model, tokenizer, seq_len, usage)


def evaluate(
    reference: str,
    tasks: Mapping[str, Any],
    data: object = None,
    tokens: int | str | None = None,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Evaluation | TaskEvaluation:
    """Scores the tasks, and the loss on all of `data`, or without it on the run's own validation text.

    `tasks` has the keys of the config's `evaluate` section. Task files are named by the caller, and so are trusted.
    """
    task_options = anchored({"evaluate": dict(tasks)}, None)["evaluate"]
    settings = validate_part(Evaluate, task_options, "The tasks' options")
    has_task_options = (settings.task_examples, settings.task_shots, settings.task_chat) != ("all", None, "auto")
    if has_task_options and not settings.tasks:
        raise BadInputError("Options for tasks were given without any task.", "Add one, as in --tasks piqa.")
    other_data = None
    if data is not None:
        other_data = validate_part(Data, anchored({"data": {"train": data}}, None)["data"], "data")
    max_tokens = None
    if tokens is not None:
        max_tokens = validate_part(Evaluate, {"tokens": tokens}, "evaluate").tokens

    loaded = load_checkpoint(reference, hardware, trust_code)
    if not settings.tasks:
        return _evaluate_loss(loaded, other_data, max_tokens)
    scores = _score_tasks(loaded, settings, trust_code)
    plan = loaded.opened.run.plan
    if other_data or (plan and plan.can_evaluate):
        return _evaluate_loss(loaded, other_data, max_tokens).replace(tasks=scores)
    return TaskEvaluation(tasks=scores)


def _score_tasks(loaded: LoadedCheckpoint, settings: Evaluate, trust_code: bool) -> TaskScores:
    """All tasks are fetched and checked first, so that a fault in the last does not show only after a long wait."""
    tokenizer = _tokenizer_for(loaded, "")
    fetched = {name: fetch_task(name, definition_of(name), settings.task_shots) for name in settings.tasks}
    for name, task in fetched.items():
        if task.definition.runs_answers:
            require_trust(f"the model, as the task {name} does", trust_code)
    batcher = Batcher(loaded.model, tokenizer, loaded.usage, may_go_on=lambda: True)
    scores: TaskScores = {}
    for name, task in fetched.items():
        scores |= score_once(loaded.opened, name, task, batcher, settings)
    return scores


def _evaluate_loss(
    loaded: LoadedCheckpoint, other_data: Data | None, max_tokens: int | Literal["all"] | None
) -> Evaluation:
    opened, model, tokenizer, seq_len, _ = loaded
    if not max_tokens:
        max_tokens = "all" if other_data else opened.run.config.evaluate.tokens
    limit = None if max_tokens == "all" else max_tokens
    if other_data:
        sources = {"data": _rows_of(other_data, loaded, limit)}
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
    files = list(files_to_score(list_sources(data)))
    run_data = loaded.opened.run.config.data
    seq_len = loaded.seq_len
    if not packs_whole(run_data, files):
        return rows_of(_tokens_of(files, loaded), seq_len, most_tokens)

    def on_too_long(count: int) -> None:
        if count:
            log.warning("Left out %s too long for a row of %s.", counted(count, "document"), f"{seq_len:,}")

    rows = whole_rows(_tokens_of(files, loaded), seq_len, on_too_long, cuts_text=run_data.packing == "auto")
    max_rows = most_tokens and max(1, most_tokens // seq_len)
    return itertools.islice(rows, max_rows)


def _tokens_of(files: list[CorpusFile], loaded: LoadedCheckpoint) -> Iterator[Tokens]:
    vocab_size = loaded.model.config.model.vocab_size or 0
    for file in files:
        skip_counter = skip_counter_for(file)
        for tokens in encode(read_file(file, skip_counter), loaded.tokenizer, skip_counter):
            if tokens.ids.max(initial=0) >= vocab_size:
                raise BadInputError(
                    f"{file.blob.url} holds ids beyond the model's {vocab_size:,}.", "Check its `dtype`."
                )
            yield tokens


def sample(loaded: LoadedCheckpoint, prompt: str, sampling: Sampling) -> str:
    tokenizer = _tokenizer_for(loaded, prompt)
    return continuation(loaded.model, tokenizer, prompt, sampling, loaded.usage.context, loaded.usage.stops)


def answer(loaded: LoadedCheckpoint, messages: Sequence[Mapping[str, str]], sampling: Sampling) -> Iterator[str]:
    """Returns the assistant's next turn, as pieces of text that arrive while it is generated."""
    tokenizer = _tokenizer_for(loaded, "".join(message["content"] for message in messages))
    usage = loaded.usage
    turns = [Turn(message["role"], message["content"]) for message in messages]
    ids = _chat_prompt(tokenizer, turns, usage.context, sampling.max_tokens)
    return _stream_text(tokenizer, answer_ids(loaded.model, tokenizer, ids, sampling, usage))


def _chat_prompt(tokenizer: Tokenizer, turns: list[Turn], context: int, max_tokens: int) -> list[int]:
    """Drops the oldest exchanges until the answer has room, up to half the context. A system message is kept."""
    system = turns[:1] if turns[0].role == "system" else []
    room = context - min(max_tokens, context // 2)
    try:
        for first in range(len(system), len(turns), 2):
            ids = chat.prompt_ids(tokenizer, Conversation((*system, *turns[first:]), 1))
            if len(ids) <= room:
                break
    except BadRecordError as error:
        raise BadInputError(f"This cannot be asked: {error}.", "Leave --system out, or change the message.") from None
    if len(ids) >= context:
        raise BadInputError(
            f"The message comes to {len(ids):,} tokens, and the model's context is {context:,}.", "Shorten it."
        )
    if first > len(system):
        log.info("The context is full, so the model no longer sees the first %s.", counted(first // 2, "exchange"))
    return ids


def _stream_text(tokenizer: Tokenizer, tokens: Iterator[int]) -> Iterator[str]:
    """Decodes tokens as they arrive, without the space that follows the generation prompt.

    A character may take several tokens. Until it is complete it decodes as U+FFFD, and is held back.
    """
    ids = []
    text = ""
    shown = 0
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids).lstrip(" ")
        piece = text.rstrip("\ufffd")[shown:]
        if piece:
            shown += len(piece)
            yield piece
    if text[shown:]:
        yield text[shown:]


def _tokenizer_for(loaded: LoadedCheckpoint, text: str) -> Tokenizer:
    """Returns the run's tokenizer, after checking that it has one and that `text` can be encoded."""
    if not loaded.tokenizer:
        raise BadInputError(
            "This run was trained on tokens made elsewhere, and has no tokenizer to read or write text with.",
            "Set `tokenizer` when you start such a run.",
        )
    if SURROGATE.search(text):
        raise BadInputError("The prompt is not valid UTF-8.", "Check your terminal's encoding.")
    return loaded.tokenizer
