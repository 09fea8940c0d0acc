"""Evaluates and samples a stored checkpoint in this process, without claiming its run."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..core.config import Data, Evaluate, Hardware
from ..core.config.loading import validate_part
from ..core.errors import BadInputError, DeviceError
from ..core.records import Evaluation, Sampling
from ..model.training.devices import start_device
from ..model.training.hardware import detect
from ..model.training.language_model import LanguageModel
from ..model.training.schedule import progress_after
from ..model.training.state import load_state
from ..storage.corpus.documents import SURROGATE
from ..storage.corpus.inventory import files_to_score, list_sources
from ..storage.corpus.reading import read_file, skip_counter_for
from ..storage.dataset.batches import rows_of
from ..storage.dataset.encoding import encode
from ..storage.dataset.manifest import read_manifest
from ..storage.dataset.order import segment_of
from ..storage.dataset.tokens import Tokens
from ..storage.run.reader import OpenedCheckpoint, open_checkpoint
from ..storage.tokenizer.tokenizer import Tokenizer
from .setup.target import anchored, run_of
from .setup.trust import require_trust
from .trainer.evaluators import Subject, continuation, run_evaluators, validation_loss, validation_sources

log = logging.getLogger(__name__)


class LoadedCheckpoint(NamedTuple):
    opened: OpenedCheckpoint
    model: LanguageModel
    tokenizer: Tokenizer | None
    seq_len: int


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
    return LoadedCheckpoint(opened, model, opened.tokenizer(), segment_of(plan.segments, manifest.step).seq_len)


def evaluate(
    reference: str,
    data: object = None,
    tokens: int | str | None = None,
    hardware: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Evaluation:
    """Scores the sources `data` in full, or the validation text that the run itself now scores."""
    other = None
    if data is not None:
        other = validate_part(Data, anchored({"data": {"train": data}}, None)["data"], "data")
    most = None if tokens is None else validate_part(Evaluate, {"tokens": tokens}, "evaluate").tokens
    opened, model, tokenizer, seq_len = loaded = load_checkpoint(reference, hardware, trust_code)
    most = most or ("all" if other else opened.run.config.evaluate.tokens)
    limit = None if most == "all" else most
    if other:
        sources = {"data": rows_of(_tokens_of(other, loaded), seq_len, limit)}
    else:
        assert opened.run.plan
        dataset = read_manifest(opened.data, opened.run.plan.manifest)
        config = model.config.model_copy(update={"data": opened.run.config.data})
        sources = validation_sources(opened.data, dataset, config, seq_len, limit)
    evaluation = run_evaluators(Subject(model, tokenizer, seq_len, sources), [validation_loss])
    assert evaluation
    return evaluation


def _tokens_of(data: Data, loaded: LoadedCheckpoint) -> Iterator[Tokens]:
    vocab_size = loaded.model.config.model.vocab_size or 0
    for file in files_to_score(list_sources(data)):
        for run in encode(read_file(file, counter := skip_counter_for(file)), loaded.tokenizer, counter):
            if run.ids.max(initial=0) >= vocab_size:
                raise BadInputError(
                    f"{file.blob.url} holds ids beyond the model's {vocab_size:,}.", "Check its `dtype`."
                )
            yield run


def sample(loaded: LoadedCheckpoint, prompt: str, sampling: Sampling) -> str:
    if not loaded.tokenizer:
        raise BadInputError(
            "This run was trained on tokens made elsewhere, and has no tokenizer to read or write text with.",
            "Set `tokenizer` when you start such a run.",
        )
    if SURROGATE.search(prompt):
        raise BadInputError("The prompt is not valid UTF-8.", "Check your terminal's encoding.")
    return continuation(loaded.model, loaded.tokenizer, prompt, sampling, loaded.seq_len)
