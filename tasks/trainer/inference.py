"""Evaluates and samples a stored checkpoint in this process, without claiming its run."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...core.config import Config, Data, Evaluate, Hardware
from ...core.config.loading import validate_part
from ...core.errors import BadInputError
from ...core.records import Evaluation, Sampling
from ...model.training.hardware import detect
from ...model.training.learner import Scorer, fill
from ...storage.corpus.documents import SURROGATE
from ...storage.corpus.inventory import list_sources, survey
from ...storage.corpus.reading import read_file, tally_for
from ...storage.dataset.batches import rows_of
from ...storage.dataset.encoding import encode
from ...storage.dataset.manifest import read_manifest
from ...storage.dataset.tokens import Tokens
from ...storage.run import layout
from ...storage.run.checkpoints import Manifest, find_checkpoint, reading
from ...storage.run.tensors import fetch_tensors
from ...storage.store import Store
from ...storage.tokenizer.tokenizer import Tokenizer
from ..control.target import anchored
from .scoring import continuation, score, validation_sources


class Opened(NamedTuple):
    manifest: Manifest
    config: Config
    data: Store
    scorer: Scorer
    tokenizer: Tokenizer | None


def open_checkpoint(reference: str, hardware: Mapping[str, Any] | None = None) -> Opened:
    """`hardware` describes this machine, so the run's own settings for it play no part."""
    here = validate_part(Hardware, hardware or {}, "hardware")
    store, checkpoint = find_checkpoint(reference)
    with reading(store, checkpoint) as manifest:
        config = manifest.config.model_copy(update={"hardware": here})
        scorer = Scorer(config, detect(config, manifest.machine))
        fill(scorer.weights, fetch_tensors(store, manifest.saved.weights, lambda: None))
    data, file = layout.data_store(store, config), manifest.plan.tokenizer
    return Opened(manifest, config, data, scorer, Tokenizer.fetch(data, file) if file else None)


def evaluate(
    reference: str, data: object = None, tokens: int | str | None = None, hardware: Mapping[str, Any] | None = None
) -> Evaluation:
    """On the sources `data` in full, or on as much of the validation split as the run itself scores."""
    other = None
    if data is not None:
        other = validate_part(Data, anchored({"data": {"train": data}}, None)["data"], "data")
    most = None if tokens is None else validate_part(Evaluate, {"tokens": tokens}, "evaluate").tokens
    opened = open_checkpoint(reference, hardware)
    most = most or ("all" if other else opened.config.evaluate.tokens)
    limit = None if most == "all" else most
    if other:
        sources = {"data": rows_of(_tokens_of(other, opened), opened.config.train.seq_len, limit)}
    else:
        dataset = read_manifest(opened.data, opened.manifest.plan.manifest)
        sources = validation_sources(opened.data, dataset, opened.config, limit)
    evaluation = score(opened.scorer, sources, opened.tokenizer, go_on=lambda: True)
    assert evaluation
    return evaluation


def _tokens_of(data: Data, opened: Opened) -> Iterator[Tokens]:
    vocab_size = opened.config.model.vocab_size or 0
    for file in survey(list_sources(data)).files:
        for run in encode(read_file(file, tally := tally_for(file)), opened.tokenizer, tally):
            if run.ids.max(initial=0) >= vocab_size:
                raise BadInputError(
                    f"{file.blob.url} holds ids beyond the model's {vocab_size:,}.", "Check its `dtype`."
                )
            yield run


def sample(opened: Opened, prompt: str, sampling: Sampling) -> str:
    if not opened.tokenizer:
        raise BadInputError(
            "This run was trained on tokens made elsewhere, and has no tokenizer to read or write text with.",
            "Set `tokenizer` when you start such a run.",
        )
    if SURROGATE.search(prompt):
        raise BadInputError("The prompt is not valid UTF-8.", "Check your terminal's encoding.")
    return continuation(opened.scorer, opened.tokenizer, prompt, sampling)
