"""Everything that can be refused before a run is touched: missing inputs, and changes to its contract.

The contract is the settings that determine a run's result. `check` compares them with those that the run has trained
with, and finds the corpus, tokenizer, code and tasks that the config names. It returns all that as a `Setup`, so that
the stages need not look again. Nothing is tokenized for training yet, so the effects of a change on new data are only
partly known here.
"""

import json
from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from ...core.config import Config, TrainedTokenizer
from ...core.config.contract import Difference, differences, require_vocabulary_fits
from ...core.errors import BadInputError
from ...core.order.segments import total_steps
from ...core.records import SourcePreview
from ...data.corpus.inventory import Corpus, describe_change, not_found
from ...data.corpus.listing import find_files
from ...data.corpus.rules import Rules
from ...data.corpus.selection import Selection
from ...data.dataset.corpus_changes import restarting
from ...data.dataset.manifest import Dataset, Packing, manifest_path
from ...data.dataset.pieces import Pieces
from ...data.dataset.preview import preview
from ...data.dataset.suitability import require_tokenizer_suits
from ...data.pretrained import MODEL_FILES, SourceFiles, is_pretrained
from ...data.tokenizer.loading import is_path, load_tokenizer, no_bos_token, settings_beside, within_rows
from ...data.tokenizer.tokenizer import Tokenizer, TokenizerRecord, tokenizer_of
from ...monitoring.loggers import require_extras
from ...storage.run import layout
from ...storage.run.state import Origin, RunState
from ...storage.store import Store, urls
from ..checkpoint_reader import is_published_for_chat
from .amendments import amended
from .conversations import fitted, seq_lens_to_choose_from, with_isolation
from .effects import part_names
from .init_from import init_change, published_tokenizer, require_related
from .planning import require_future, upgraded
from .request import Request
from .scored_tasks import ChosenTasks, choose_tasks
from .sources import Sources, find_sources, rules_of
from .target import Target, located
from .trust import network_source, require_same_code


class Setup(NamedTuple):
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    """None if the run's stored tokenizer is used, or one is still to be trained."""
    changes: list[Difference]
    """How the contract differs from the one that the run has trained with. Empty before its first checkpoint."""
    effects: list[str]
    """What the changes do, as far as that is known before any new data is prepared."""
    origins: tuple[Origin, ...]
    network_source: bytes | None
    """None if there is no `model.factory`, or the stored source code is used."""
    source_files: SourceFiles | None
    """The settings that came with the model and the tokenizer. None if the stored ones are used."""
    previews: tuple[SourcePreview, ...]
    """What is read from each source. Empty for a run that simply resumes."""
    tasks: ChosenTasks
    has_its_data: bool
    """Whether the run already has the very tokens and rows that `config` asks for."""
    seq_lens: tuple[int, ...]
    """`train.seq_len` will be one of these. There are several while conversations that decide it are not tokenized."""


def check(target: Target, request: Request, raise_if_stopped: Callable[[], None]) -> Setup:
    """Runs every check in turn. Until its first checkpoint a run has nothing to differ from, so any change passes."""
    state = target.head.state
    trained = _trained_state(target)

    # The run and its stores.
    if state:
        state.require_trainable(target.store.url)
    if "log" in target.given:
        require_extras(target.config.log)
    origins = _origins(target, request)
    input_changes = _store_and_init_changes(target)
    data = _data_store(target)
    stored_corpus = _stored_corpus(target, data)
    rules = rules_of(target, stored_corpus)

    # The first weights and the tokenizer.
    if target.start:
        target.start.require_fit(target.config)
    tokenizer = _chosen_tokenizer(target, request, rules)
    input_changes += _tokenizer_changes(target, tokenizer)
    weights_tokenizer = None
    if not trained and rules >= Rules.V3:
        weights_tokenizer = _tokenizer_of_weights(target, request, tokenizer)
        _require_tokenizer_fits_weights(target.config, tokenizer, weights_tokenizer)

    # The corpus, and the defaults that it decides.
    sources, previews = _find_and_preview(target, request, data, stored_corpus, tokenizer, raise_if_stopped)
    corpus = sources.corpus
    if target.start and target.start.has_weights and not tokenizer and rules >= Rules.V3:
        _refuse_new_tokenizer(target.config, corpus)
    config = with_isolation(target.config, corpus)
    seq_lens = (config.train.seq_len,) if request.origin else seq_lens_to_choose_from(target, corpus)
    is_tokenized = state is not None and corpus == stored_corpus and _has_tokenizer(state, config, tokenizer)
    if is_tokenized and len(seq_lens) > 1:
        config = _fitted_to_stored_tokens(target, config, seq_lens, corpus, data, raise_if_stopped)
        seq_lens = (config.train.seq_len,)
    target = target._replace(config=config)

    # The contract.
    changes: list[Difference] = []
    effects: list[str] = []
    if trained:
        changes = differences(trained.config, config) + input_changes + _corpus_changes(stored_corpus, corpus)
    if request.amend and sources.assumed and not changes:
        raise not_found(sources.assumed)  # The new path is all that the amendment can have meant.
    if trained:
        if stored_corpus and changes and all(change.amendable for change in changes):
            effects = _predicted_effects(target, trained, corpus, stored_corpus)
        require_allowed(changes, effects, trained, amend=request.amend)

    # The network, and the code that would run.
    if tokenizer:
        require_vocabulary_fits(config, tokenizer.vocabulary)
    will_run = request.purpose != "prepare"
    source_code = network_source(target, trust_code=request.trust_code, will_run=will_run)
    if trained and config.hardware.strict_code:
        require_same_code(trained, source_code)

    # The tasks.
    _require_scorable(config)
    tasks = choose_tasks(target, trust_code=request.trust_code, will_run=will_run)

    source_files = None
    if not trained and (tokenizer or target.start):
        source_files = _source_files(target, request, weights_tokenizer)
    has_its_data = state is not None and is_tokenized and not changes and _makes_the_same_rows(state.config, config)
    return Setup(
        config=config,
        corpus=corpus,
        tokenizer=tokenizer,
        changes=changes,
        effects=effects,
        origins=origins,
        network_source=source_code,
        source_files=source_files,
        previews=previews,
        tasks=tasks,
        has_its_data=has_its_data,
        seq_lens=seq_lens,
    )


def _trained_state(target: Target) -> RunState | None:
    """Returns the run's state if it has a checkpoint, which holds it to its contract."""
    state = target.head.state
    return state if state and state.checkpoints else None


def _store_and_init_changes(target: Target) -> list[Difference]:
    trained = _trained_state(target)
    if not trained:
        return []
    changes = []
    if trained.config.data.store != target.config.data.store:
        changes.append(Difference("data.store", f"{trained.config.data.store} -> {target.config.data.store}"))
    if change := init_change(trained, target.config, located):
        changes.append(change)
    return changes


def _stored_corpus(target: Target, data: Store) -> Corpus | None:
    """Returns the corpus that the run was prepared on, unless the config names another `data.store`."""
    state = target.head.state
    if state and state.plan and state.config.data.store == target.config.data.store:
        return data.fetch_record(state.plan.corpus, Corpus)
    return None


def _corpus_changes(stored: Corpus | None, corpus: Corpus) -> list[Difference]:
    description = describe_change(stored, corpus) if stored else None
    return [Difference("data", description)] if description else []


def _find_and_preview(
    target: Target,
    request: Request,
    data: Store,
    stored: Corpus | None,
    tokenizer: Tokenizer | None,
    raise_if_stopped: Callable[[], None],
) -> tuple[Sources, tuple[SourcePreview, ...]]:
    """Finds the corpus. Unless the run simply resumes, each source is previewed and checked against the tokenizer."""
    plan = target.head.state.plan if target.head.state else None
    simply_resumes = plan is not None and request.purpose != "prepare" and not request.amend
    previews: list[SourcePreview] = []

    def on_selection(selection: Selection) -> None:
        if simply_resumes:
            return
        chosen = tokenizer or Tokenizer.fetch(data, plan.tokenizer if stored and plan else None)
        if chosen:
            require_tokenizer_suits(selection, chosen)
        previews.append(preview(selection, chosen))

    sources = find_sources(target, stored, raise_if_stopped, on_selection, amend=request.amend)
    return sources, tuple(sorted(previews, key=lambda source: source.use))


def _fitted_to_stored_tokens(
    target: Target,
    config: Config,
    seq_lens: tuple[int, ...],
    corpus: Corpus,
    data: Store,
    raise_if_stopped: Callable[[], None],
) -> Config:
    """Chooses `train.seq_len` from conversations that the run has tokenized already."""
    state = target.head.state
    assert state
    assert state.plan
    pieces = Pieces(data, state.plan.tokenizer_sha256).refresh()
    return fitted(config, seq_lens, corpus, pieces, raise_if_stopped)


def _makes_the_same_rows(stored: Config, config: Config) -> bool:
    return stored.data == config.data and stored.train.seq_lens == config.train.seq_lens


def _has_tokenizer(state: RunState, config: Config, tokenizer: Tokenizer | None) -> bool:
    """Says whether the run's tokens were made by the tokenizer that `config` asks for."""
    if not state.plan or (tokenizer and tokenizer.sha256 != state.plan.tokenizer_sha256):
        return False
    return state.config.tokenizer == config.tokenizer


def _require_scorable(config: Config) -> None:
    if config.evaluate.tasks and not config.data.validation:
        raise BadInputError(
            "evaluate.tasks are scored with each validation loss, and data.validation is 0.",
            "Hold a little text out, or score checkpoints with `milepost evaluate --tasks`.",
        )


def _source_files(target: Target, request: Request, weights_tokenizer: Tokenizer | None) -> SourceFiles:
    """Collects the settings files that came with the model and the tokenizer, which exports pass on."""
    start = target.start
    name = target.config.tokenizer
    source = start.files if start else request.imported
    if weights_tokenizer and source.is_chat_model is None:
        source = source.replace(is_chat_model=is_published_for_chat(source, weights_tokenizer))
    keeps_tokenizer = target.config.model_dump(mode="json")["tokenizer"] == _supplied_tokenizer(target, request)
    if start and start.stored_tokenizer and keeps_tokenizer:
        return source
    files = {file: text for file, text in source.files.items() if file in MODEL_FILES}
    if files and not (keeps_tokenizer and isinstance(name, str)):
        # The token ids that the model's files name are those of another tokenizer.
        config = {key: value for key, value in source.parsed("config.json").items() if not key.endswith("_token_id")}
        files = {"config.json": json.dumps(config)} if config else {}
    if isinstance(name, str):
        files |= settings_beside(name)
    return source.replace(files=files)


def _supplied_tokenizer(target: Target, request: Request) -> object:
    """Returns the `tokenizer` setting that came with `init_from` or with an imported checkpoint."""
    return target.start.tokenizer_setting if target.start else request.defaults.get("tokenizer")


def _data_store(target: Target) -> Store:
    data = layout.data_store(target.store, target.config)
    if target.config.data.store:
        for path in (data.url, *map(str, PurePath(data.url).parents)):
            if urls.is_local_file(path):
                raise BadInputError(
                    f"data.store is {data.url}, but {path} is a file.", "Give a folder or a bucket's URL."
                )
        data.names()  # A bucket that is missing or closed to us fails here, before the run is made.
    return data


def _predicted_effects(target: Target, state: RunState, corpus: Corpus, stored: Corpus) -> list[str]:
    """Says what an amendment would do, and refuses a length that the run has passed."""
    assert state.plan
    config = target.config
    data = layout.data_store(target.store, config)
    manifest = manifest_path(corpus, state.plan.tokenizer_sha256, Packing.of(config, corpus))
    if dataset := data.read_record(manifest, Dataset):
        return amended(target.store, upgraded(state, data), config, manifest, dataset).effects
    # The new dataset is not packed yet, so only some of the effects are known.
    if config.train.steps or config.train.tokens:
        require_future(total_steps(config, state.plan.segments, 0, None), state.step)
    names = part_names(config)
    effects = [
        f"{names[part]} starts from its first row, so whatever of its text is trained on already will repeat."
        for part in restarting(corpus, config.data, stored, state.config.data.validation_share)
    ]
    if config.data.deduplicate != state.config.data.deduplicate or (config.data.deduplicate and corpus.retired):
        effects.append("A source that loses or regains copies of documents starts from its first row.")
    return effects


def _origins(target: Target, request: Request) -> tuple[Origin, ...]:
    """Says where the first weights come from, and refuses a run whose import or branch did not finish."""
    state = target.head.state
    if request.origin:
        require_no_checkpoint(state)
        return (request.origin,)
    if state and state.has_unfinished_start:
        is_getting_its_data = state.checkpoints and request.purpose == "prepare"
        if not is_getting_its_data:
            raise state.unfinished_start(target.store.url)
    if state and state.rewound and state.config.init_from == target.config.init_from:
        return state.origins
    return target.start.origins if target.start else ()


def require_no_checkpoint(state: RunState | None) -> None:
    if state and state.checkpoints:
        raise BadInputError(
            f"There is a run at {state.config.run} already.", "Choose a new place. Nothing was changed."
        )


def require_allowed(changes: list[Difference], effects: list[str], state: RunState, *, amend: bool) -> None:
    """Refuses any change without --amend, and with it those that no run can take."""
    fixed = [change.key for change in changes if not change.amendable]
    if not changes or (amend and not fixed):
        return
    listed = "".join(f"\n  {change}" for change in changes)
    if effects:
        listed += "\nWith that change:" + "".join(f"\n  {effect}" for effect in effects)
    if fixed:
        remedy = f"{', '.join(fixed)} cannot change within a run. Undo that, or set `run` to a new place."
    else:
        remedy = f"To apply it from step {state.step + 1}, add --amend. Else undo it, or set `run` to a new place."
    raise BadInputError(f"This differs from what {state.config.run} has trained with so far:{listed}", remedy)


def _chosen_tokenizer(target: Target, request: Request, rules: Rules) -> Tokenizer | None:
    """Loads the config's tokenizer. One that came with a model is limited to the rows of that model's embedding."""
    config = target.config
    tokenizer = _load_tokenizer(target, rules)
    came_with_model = config.tokenizer == _supplied_tokenizer(target, request)
    if tokenizer and came_with_model and config.model.vocab_size and rules >= Rules.V3:
        return within_rows(tokenizer, config.model.vocab_size)
    return tokenizer


def _load_tokenizer(target: Target, rules: Rules) -> Tokenizer | None:
    """Returns None if the run's stored tokenizer is used, or one is still to be trained."""
    config = target.config
    state = target.head.state
    name = config.tokenizer
    if target.start:
        return target.start.tokenizer_for(config, rules, _stored_tokenizer(target))
    if isinstance(name, TrainedTokenizer):
        if config.data.bos is True:
            raise no_bos_token()
        return None
    if state and state.plan and (state.checkpoints or state.config.data.bos == config.data.bos):
        if config.init_from and name == state.config.tokenizer:
            return None  # It came with the weights.
        # A Hub name is not looked up again, so that resuming needs no network and never follows an update.
        if name == state.config.tokenizer and not is_path(name):
            return None
        # On a machine that lacks the file, the stored copy is used.
        if is_path(name) and not find_files(name) and (state.checkpoints or name == state.config.tokenizer):
            return None
    return load_tokenizer(name, config.data.bos, rules, _stored_tokenizer(target))


def _stored_tokenizer(target: Target) -> Tokenizer | None:
    state = target.head.state
    if not (state and state.plan and state.plan.tokenizer and state.config.data.bos == target.config.data.bos):
        return None
    record = layout.data_store(target.store, state.config).read_record(state.plan.tokenizer.path, TokenizerRecord)
    return tokenizer_of(record) if record else None


def _tokenizer_of_weights(target: Target, request: Request, chosen: Tokenizer | None) -> Tokenizer | None:
    """Returns None if the run starts from no weights, or from some that came without their tokenizer."""
    start = target.start
    name = request.defaults.get("tokenizer")
    if start and start.stored_tokenizer:
        return start.stored_tokenizer
    if start and start.has_weights and is_pretrained(start.origins[0].source):
        name = start.tokenizer_setting
    if not name:
        return None
    return chosen if name == target.config.tokenizer else published_tokenizer(name, target.config.model.vocab_size)


def _require_tokenizer_fits_weights(config: Config, chosen: Tokenizer | None, of_weights: Tokenizer | None) -> None:
    if chosen and of_weights and of_weights is not chosen:
        require_related(chosen, of_weights, str(config.tokenizer), config.init_from or "the checkpoint")


def _refuse_new_tokenizer(config: Config, corpus: Corpus) -> None:
    """Weights that were trained on files of tokens come with no tokenizer, and text would get a BPE of its own."""
    if not any(file.holds_tokens for file in corpus.files):
        raise BadInputError(
            f"{config.init_from} has no tokenizer, and a new one would give its ids other meanings.",
            "Set `tokenizer` to the one that made the tokens that it was trained on.",
        )


def _tokenizer_changes(target: Target, tokenizer: Tokenizer | None) -> list[Difference]:
    """A tokenizer that is loaded is compared by its content, and one that would be trained by its settings."""
    trained = _trained_state(target)
    if not (trained and trained.plan):
        return []
    before = trained.config.tokenizer
    after = target.config.tokenizer
    if tokenizer and tokenizer.sha256 != trained.plan.tokenizer_sha256:
        return [Difference("tokenizer", f"the content of {after} is not that of the stored one")]
    if isinstance(after, TrainedTokenizer) and after != before:
        return [Difference("tokenizer", f"{before} -> {after}")]
    return []
