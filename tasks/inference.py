"""Evaluates and samples a stored checkpoint in this process, without claiming its run."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core.config import Config, Data, Evaluate, Hardware
from ..core.config.loading import validate_part
from ..core.errors import BadInputError
from ..core.records import Evaluation, Sampling
from ..model.training.hardware import choose_device, detect
from ..model.training.language_model import LanguageModel
from ..model.training.schedule import progress_after
from ..model.training.state import load_state
from ..storage.corpus.documents import SURROGATE
from ..storage.corpus.inventory import list_sources, survey
from ..storage.corpus.reading import read_file, skip_counter_for
from ..storage.dataset.batches import rows_of
from ..storage.dataset.encoding import encode
from ..storage.dataset.manifest import read_manifest
from ..storage.dataset.order import segment_of
from ..storage.dataset.tokens import Tokens
from ..storage.run import layout
from ..storage.run.checkpoints import reading
from ..storage.run.ledger import open_run
from ..storage.run.references import Reference
from ..storage.run.state import RunState
from ..storage.run.tensors import fetch_tensors
from ..storage.store import Store
from ..storage.tokenizer.tokenizer import Tokenizer
from .setup.target import anchored, run_of
from .setup.trust import require_trust
from .trainer.evaluators import continuation, score, validation_sources


class Opened(NamedTuple):
    run: RunState
    config: Config
    """The checkpoint's, with this machine's hardware."""
    data: Store
    scorer: LanguageModel
    tokenizer: Tokenizer | None
    seq_len: int


def open_checkpoint(reference: str, hardware: Mapping[str, Any] | None = None, trust_code: bool = False) -> Opened:
    """`hardware` describes this machine, so the run's own settings for it play no part."""
    here = validate_part(Hardware, {"compile": False, **(hardware or {})}, "hardware")
    if here.precision == "auto" and choose_device(here) == "cpu":
        here = here.model_copy(update={"precision": "fp32"})  # so that a score is the same on every CPU
    named = Reference.parse(reference)
    head, state = open_run(store := run_of(named.run))
    with reading(store, named.choose(store, head)) as manifest:
        config, plan, source = manifest.config.model_copy(update={"hardware": here}), manifest.plan, None
        if plan.network_source:
            require_trust(store.url, trust_code)
            source = store.fetch(plan.network_source)
        scorer = LanguageModel(config, detect(config, manifest.machine), source=source)
        load_state(scorer.weights, fetch_tensors(store, named.weights_in(manifest), lambda: None))
    scorer.set_progress(progress_after(manifest.step, plan.total_steps, plan.timeline))
    data = layout.data_store(store, config)
    tokenizer = Tokenizer.fetch(data, plan.tokenizer) if plan.tokenizer else None
    return Opened(state, config, data, scorer, tokenizer, segment_of(plan.segments, manifest.step).seq_len)


def evaluate(
    reference: str,
    data: object = None,
    tokens: int | str | None = None,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Evaluation:
    """On the sources `data` in full, or on the validation text that the run itself now scores."""
    other = None
    if data is not None:
        other = validate_part(Data, anchored({"data": {"train": data}}, None)["data"], "data")
    most = None if tokens is None else validate_part(Evaluate, {"tokens": tokens}, "evaluate").tokens
    opened = open_checkpoint(reference, hardware, trust_code)
    most = most or ("all" if other else opened.run.config.evaluate.tokens)
    limit = None if most == "all" else most
    if other:
        sources = {"data": rows_of(_tokens_of(other, opened), opened.seq_len, limit)}
    else:
        assert opened.run.plan
        dataset = read_manifest(opened.data, opened.run.plan.manifest)
        config = opened.config.model_copy(update={"data": opened.run.config.data})
        sources = validation_sources(opened.data, dataset, config, opened.seq_len, limit)
    evaluation = score(opened.scorer, sources, opened.seq_len, opened.tokenizer, go_on=lambda: True)
    assert evaluation
    return evaluation


def _tokens_of(data: Data, opened: Opened) -> Iterator[Tokens]:
    vocab_size = opened.config.model.vocab_size or 0
    for file in survey(list_sources(data)).files:
        for run in encode(read_file(file, counter := skip_counter_for(file)), opened.tokenizer, counter):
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
    return continuation(opened.scorer, opened.tokenizer, prompt, sampling, opened.seq_len)
