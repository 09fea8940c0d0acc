"""Opens a checkpoint by a name such as `RUN@best`, for commands that read a run without holding it.

Opening reads only the ledger's head and the manifest. The weights and the tokenizer are fetched when they are asked
for. `Usage` adds the context length and generation settings: those of the model's source, as training has changed
them. Nothing is locked, so a run that is training may delete the checkpoint meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.config import Config
from ..core.errors import BadInputError
from ..data.corpus.inventory import Corpus
from ..data.corpus.rules import Rules
from ..data.dataset.manifest import read_manifest
from ..data.pretrained import SourceFiles
from ..data.tokenizer.templates import closing_token, has_own_template, turn_markers
from ..data.tokenizer.tokenizer import Tokenizer
from ..storage.run import layout
from ..storage.run.checkpoints import Manifest, Reference, reading
from ..storage.run.ledger import Head, open_run
from ..storage.run.plan import Plan
from ..storage.run.state import Checkpoint, Origin, RunState
from ..storage.stages import as_one_run
from ..storage.store import Store, StoredFile, open_store

if TYPE_CHECKING:
    from ..storage.run.tensors import Array


class OpenedCheckpoint(NamedTuple):
    reference: Reference
    store: Store
    head: Head
    run: RunState
    """The run as it is now. The manifest says how it was at this checkpoint."""
    checkpoint: Checkpoint
    manifest: Manifest

    @property
    def data(self) -> Store:
        return layout.data_store(self.store, self.manifest.config)

    @property
    def weight_files(self) -> tuple[StoredFile, ...]:
        """The files of the weights, or of their average if the reference names that."""
        return self.reference.weights_in(self.manifest)

    @property
    def weights_identity(self) -> str:
        return self.reference.identity_in(self.manifest)

    def weights(self, on_file: Callable[[], None] = lambda: None) -> Iterator[tuple[str, "Array"]]:
        from ..storage.run.tensors import fetch_tensors  # Imported late, or `milepost status` would wait for NumPy.

        return fetch_tensors(self.store, self.weight_files, on_file)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.fetch(self.data, self.manifest.plan.tokenizer)

    def source_files(self) -> SourceFiles:
        file = self.manifest.plan.source_files
        return self.store.fetch_record(file, SourceFiles) if file else SourceFiles()

    def network_source(self) -> bytes | None:
        file = self.manifest.plan.network_source
        return self.store.fetch(file) if file else None


@contextmanager
def open_checkpoint(name: str, store_of: Callable[[str], Store] = open_store) -> Iterator[OpenedCheckpoint]:
    """`name` is as in `RUN@best`. Damage that is found inside the block is reported as this checkpoint's."""
    reference = Reference.parse(name)
    store = as_one_run(store_of(reference.run))
    head, run = open_run(store)
    # The store has answered, so its URL is right. A long download should now outlast an outage.
    store.retry_seconds = run.config.chunk.outage_minutes * 60
    checkpoint = reference.choose(store, head)
    with reading(store, checkpoint) as manifest:
        yield OpenedCheckpoint(reference, store, head, run, checkpoint, manifest)


class Usage(NamedTuple):
    """How a checkpoint is meant to generate text."""

    context: int
    generation: dict[str, Any]
    """The content of a `generation_config.json`."""
    is_chat: bool = False
    """Whether the weights were trained on conversations, in this run or before it. Having a template is not enough."""

    @property
    def stops(self) -> list[int]:
        return _listed(self.generation.get("eos_token_id"))


def usage_of(opened: OpenedCheckpoint, source: SourceFiles, tokenizer: Tokenizer | None) -> Usage:
    manifest = opened.manifest
    return usage_in(opened.data, manifest.plan, manifest.config, source, tokenizer, opened.run.origins)


def usage_in(
    data: Store,
    plan: Plan,
    config: Config,
    source: SourceFiles,
    tokenizer: Tokenizer | None,
    origins: Sequence[Origin],
) -> Usage:
    context = max(context_of(source), *config.train.seq_lens)
    generation = source.parsed("generation_config.json") or _special_token_ids(source, tokenizer)
    stops = _listed(generation.get("eos_token_id"))

    # Generation must also stop at the tokens with which this run has taught the model to end.
    taught = []
    teaches_chat = tokenizer is not None and _teaches_chat(data, plan, config, tokenizer)
    if tokenizer and teaches_chat:
        closing = closing_token(tokenizer)
        taught.append(tokenizer.added_tokens[closing] if closing else tokenizer.end_of_text)
    if tokenizer and not stops:
        taught += _listed(tokenizer.end_of_text)
    added = [token for token in dict.fromkeys(taught) if token not in stops]
    if added:
        stops += added
        generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return Usage(context, generation, teaches_chat or _came_as_chat_model(source, tokenizer, origins))


def _special_token_ids(source: SourceFiles, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Returns the ids that the model's `config.json` names, or if it names none those of the tokenizer."""
    end = tokenizer.end_of_text if tokenizer else None
    begin = next(iter(tokenizer.begin), end) if tokenizer else None
    ours = {"bos_token_id": begin, "eos_token_id": end, "pad_token_id": end}
    config = _text_config(source)
    published = {key: config[key] for key in ours if config.get(key) is not None}
    return published or ours


def context_of(source: SourceFiles) -> int:
    """Returns the context that a model came with, or 0."""
    theirs = _text_config(source)
    published = theirs.get("max_position_embeddings") or theirs.get("n_positions") or 0
    return max(int(published), source.context)


def _text_config(source: SourceFiles) -> dict[str, Any]:
    """Returns the model's `config.json`. A multimodal one nests its language model's settings, which are lifted."""
    config = source.parsed("config.json")
    return config | dict(config.get("text_config", {}))


def handed_on(opened: OpenedCheckpoint) -> SourceFiles:
    """Returns what a run that starts from this checkpoint keeps of it."""
    source = opened.source_files()
    usage = usage_of(opened, source, opened.tokenizer())
    files = source.with_json("generation_config.json", usage.generation)
    return files.replace(context=usage.context, is_chat_model=usage.is_chat)


def is_chat_model(opened: OpenedCheckpoint) -> bool:
    """Tells whether the weights were trained on conversations, in this run or before it."""
    return usage_of(opened, opened.source_files(), opened.tokenizer()).is_chat


def _teaches_chat(data: Store, plan: Plan, config: Config, tokenizer: Tokenizer) -> bool:
    is_preformatted = any(source.special_tokens for source in config.data.train) and turn_markers(tokenizer)
    return (bool(is_preformatted) and plan.has_turn_markers is not False) or _has_conversations(data, plan)


def _came_as_chat_model(source: SourceFiles, tokenizer: Tokenizer | None, origins: Sequence[Origin]) -> bool:
    if not tokenizer:
        return False
    if source.is_chat_model is not None:
        return source.is_chat_model
    has_brought_weights = any(origin.kind != "branch" for origin in origins)
    return has_brought_weights and is_published_for_chat(source, tokenizer)


def is_published_for_chat(source: SourceFiles, tokenizer: Tokenizer) -> bool:
    """Some base models come with a chat template too, but only a chat model stops where that closes a turn."""
    if not has_own_template(tokenizer) or tokenizer.record.has_added_template:
        return False
    try:
        closing = closing_token(tokenizer)
    except BadInputError:  # The template does not work.
        return False
    stops = [tokenizer.end_of_text]
    for settings in (source.parsed("generation_config.json"), _text_config(source)):
        stops += _listed(settings.get("eos_token_id"))
    return closing is None or tokenizer.added_tokens[closing] in stops


def _has_conversations(data: Store, plan: Plan) -> bool:
    corpus = data.fetch_record(plan.corpus, Corpus)
    if corpus.rules >= Rules.V2:
        return any(file.holds_conversations for part in (*corpus.train, *corpus.retired) for file in part)
    # The first rules do not mark such files, but under them only conversations and masks leave tokens out of the loss.
    return any(stream.targets < stream.tokens - 1 for stream in read_manifest(data, plan.manifest).train)


def _listed(ids: Any) -> list[int]:
    """Hugging Face's files give token ids as null, as one id or as a list. Returns a new list in each case."""
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list) else [ids]
