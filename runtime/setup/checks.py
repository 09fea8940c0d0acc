"""Everything that can be refused before the run is touched: missing inputs, and changes to its contract."""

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
from ...data.dataset.lots import restarting
from ...data.dataset.manifest import Dataset, Packing, manifest_path
from ...data.dataset.pieces import Pieces
from ...data.dataset.preview import preview
from ...data.dataset.suitability import require_tokenizer_suits
from ...data.pretrained import MODEL_FILES, SourceFiles, is_pretrained
from ...data.tokenizer.loading import is_path, load_tokenizer, no_bos_token, settings_beside, within_rows
from ...data.tokenizer.tokenizer import Tokenizer, TokenizerRecord, tokenizer_of
from ...monitoring.loggers import require_extras
from ...storage.run import layout
from ...storage.run.state import Origin, Plan, RunState
from ...storage.store import Store, urls
from ..checkpoint_reader import is_published_for_chat
from .amendments import amended
from .conversations import fitted, seq_lens_to_choose_from, with_isolation
from .effects import part_names
from .init_from import init_change, published_tokenizer, require_related
from .planning import require_future, upgraded
from .request import Request
from .scored_tasks import ChosenTasks, choose_tasks
from .sources import find_sources, rules_of
from .target import Target, located
from .trust import network_source, require_same_code


class Setup(NamedTuple):
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    """This is None if the run's stored tokenizer serves, or one is still to be trained."""
    changes: list[Difference]
    """To the contract of a run that has checkpoints."""
    effects: list[str]
    """These say what the changes do, as far as that is known before any new data is prepared."""
    origins: tuple[Origin, ...]
    network_source: bytes | None
    """This is None if there is no `model.factory`, or the stored source serves."""
    source_files: SourceFiles | None
    """This is None if the stored ones serve."""
    previews: tuple[SourcePreview, ...]
    """A run that simply goes on has none."""
    tasks: ChosenTasks
    has_its_data: bool
    """The run is bound to the very tokens and rows that `config` asks for."""
    seq_lens: tuple[int, ...]
    """`train.seq_len` will be one of these. There are several while conversations that decide it are not tokenized."""


def check(target: Target, request: Request, raise_if_stopped: Callable[[], None]) -> Setup:
    """Until its first checkpoint a run has nothing to drift from, so any change is accepted."""
    config, state, amend = target.config, target.head.state, request.amend
    if state:
        state.require_trainable(target.store.url)
    if "log" in target.given:
        require_extras(config.log)
    origins = _origins(target, request)
    plan = state.plan if state else None
    bound = state if state and state.checkpoints else None
    changes: list[Difference] = []
    if bound and bound.config.data.store != config.data.store:
        changes.append(Difference("data.store", f"{bound.config.data.store} -> {config.data.store}"))

    if bound and (change := init_change(bound, config, located)):
        changes.append(change)

    data = _data_store(target)
    stored = None
    if state and plan and state.config.data.store == config.data.store:
        stored = data.fetch_record(plan.corpus, Corpus)
    rules = rules_of(target, stored)

    if target.start:
        target.start.require_fit(config)
    tokenizer = _tokenizer(target, rules)
    supplied = target.start.tokenizer_setting if target.start else request.defaults.get("tokenizer")
    if tokenizer and config.tokenizer == supplied and config.model.vocab_size and rules >= Rules.V3:
        tokenizer = within_rows(tokenizer, config.model.vocab_size)
    if bound and plan and (change := _tokenizer_change(bound, plan, config, tokenizer)):
        changes.append(change)
    own = None if bound or rules < Rules.V3 else _tokenizer_of_weights(target, request, tokenizer)
    if tokenizer and own and own is not tokenizer:
        require_related(tokenizer, own, str(config.tokenizer), config.init_from or "the checkpoint")

    previews: list[SourcePreview] = []

    def on_selection(selection: Selection) -> None:
        if request.purpose == "prepare" or amend or not plan:
            chosen = tokenizer or Tokenizer.fetch(data, plan.tokenizer if stored and plan else None)
            if chosen:
                require_tokenizer_suits(selection, chosen)
            previews.append(preview(selection, chosen))

    corpus, assumed = find_sources(target, stored, raise_if_stopped, on_selection, amend=amend)
    if target.start and target.start.has_weights and not tokenizer and rules >= Rules.V3:
        _refuse_new_tokenizer(config, corpus)
    previews.sort(key=lambda source: source.use)
    config = with_isolation(config, corpus)
    seq_lens = (config.train.seq_len,) if request.origin else seq_lens_to_choose_from(target, corpus)
    if state and plan and corpus == stored and len(seq_lens) > 1 and _has_tokenizer(state, config, tokenizer):
        config = fitted(config, seq_lens, corpus, Pieces(data, plan.tokenizer_sha256).refresh(), raise_if_stopped)
        seq_lens = (config.train.seq_len,)
    target = target._replace(config=config)
    if bound:
        changes = differences(bound.config, config) + changes
    if bound and stored and (described := describe_change(stored, corpus)):
        changes.append(Difference("data", described))
    if amend and assumed and not changes:
        raise not_found(assumed)  # the new path is all that the amendment can have meant

    effects: list[str] = []
    if bound:
        if stored and changes and all(change.amendable for change in changes):
            effects = _foreseen(target, bound, corpus, stored)
        require_allowed(changes, effects, bound, amend=amend)
    if tokenizer:
        require_vocabulary_fits(config, tokenizer.vocabulary)
    source = network_source(target, trust_code=request.trust_code, will_run=request.purpose != "prepare")
    if bound and config.hardware.strict_code:
        require_same_code(bound, source)
    _require_scorable(config)
    tasks = choose_tasks(target, trust_code=request.trust_code, will_run=request.purpose != "prepare")
    files = None if bound or not (tokenizer or target.start) else _source_files(target, request, own)
    has_its_data = bool(state and not changes and corpus == stored and _makes_the_same_rows(state, config, tokenizer))
    return Setup(
        config=config,
        corpus=corpus,
        tokenizer=tokenizer,
        changes=changes,
        effects=effects,
        origins=origins,
        network_source=source,
        source_files=files,
        previews=tuple(previews),
        tasks=tasks,
        has_its_data=has_its_data,
        seq_lens=seq_lens,
    )


def _makes_the_same_rows(state: RunState, config: Config, tokenizer: Tokenizer | None) -> bool:
    stored = state.config
    same_rows = stored.data == config.data and stored.train.seq_lens == config.train.seq_lens
    return same_rows and _has_tokenizer(state, config, tokenizer)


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
    start, name = target.start, target.config.tokenizer
    source, own = (
        (start.files, start.tokenizer_setting) if start else (request.imported, request.defaults.get("tokenizer"))
    )
    if weights_tokenizer and source.is_chat_model is None:
        source = source.replace(is_chat_model=is_published_for_chat(source, weights_tokenizer))
    is_its_own = target.config.model_dump(mode="json")["tokenizer"] == own
    if start and start.stored_tokenizer and is_its_own:
        return source
    files = {file: text for file, text in source.files.items() if file in MODEL_FILES}
    if files and not (is_its_own and isinstance(name, str)):  # The ids that the model names are another tokenizer's.
        config = {key: value for key, value in source.parsed("config.json").items() if not key.endswith("_token_id")}
        files = {"config.json": json.dumps(config)} if config else {}
    return source.replace(files=files | (settings_beside(name) if isinstance(name, str) else {}))


def _data_store(target: Target) -> Store:
    data = layout.data_store(target.store, target.config)
    if target.config.data.store:
        if file := next(filter(urls.is_local_file, (data.url, *map(str, PurePath(data.url).parents))), None):
            raise BadInputError(f"data.store is {data.url}, but {file} is a file.", "Give a folder or a bucket's URL.")
        data.names()  # a bucket that is missing or closed to us fails here, before the run is made
    return data


def _foreseen(target: Target, state: RunState, corpus: Corpus, stored: Corpus) -> list[str]:
    """Refuses a length that the run has passed."""
    assert state.plan
    config, data = target.config, layout.data_store(target.store, target.config)
    manifest = manifest_path(corpus, state.plan.tokenizer_sha256, Packing.of(config, corpus))
    if dataset := data.read_record(manifest, Dataset):
        return amended(target.store, upgraded(state, data), config, manifest, dataset).effects
    if config.train.steps or config.train.tokens:
        require_future(total_steps(config, state.plan.segments, 0, None), state.step)
    names, share = part_names(config), state.config.data.validation_share
    effects = [
        f"{names[part]} starts from its first row, so whatever of its text is trained on already will repeat."
        for part in restarting(corpus, config.data, stored, share)
    ]
    if config.data.deduplicate != state.config.data.deduplicate or (config.data.deduplicate and corpus.retired):
        effects.append("A source that loses or regains copies of documents starts from its first row.")
    return effects


def _origins(target: Target, request: Request) -> tuple[Origin, ...]:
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
    fixed = [change.key for change in changes if not change.amendable]
    if not changes or (amend and not fixed):
        return
    listed = "".join(f"\n  {change}" for change in changes)
    listed += "".join(["\nWith that change:" * bool(effects), *(f"\n  {effect}" for effect in effects)])
    if fixed:
        remedy = f"{', '.join(fixed)} cannot change within a run. Undo that, or set `run` to a new place."
    else:
        remedy = f"To apply it from step {state.step + 1}, add --amend. Else undo it, or set `run` to a new place."
    raise BadInputError(f"This differs from what {state.config.run} has trained with so far:{listed}", remedy)


def _tokenizer(target: Target, rules: Rules) -> Tokenizer | None:
    config, state, name = target.config, target.head.state, target.config.tokenizer
    if target.start:
        return target.start.tokenizer_for(config, rules, _stored_tokenizer(target))
    if isinstance(name, TrainedTokenizer):
        if config.data.bos is True:
            raise no_bos_token()
        return None
    if state and state.plan and (state.checkpoints or state.config.data.bos == config.data.bos):
        if config.init_from and name == state.config.tokenizer:
            return None  # it came with the weights
        # A Hub name is not looked up again, so that resuming needs no network and never follows an update.
        if name == state.config.tokenizer and not is_path(name):
            return None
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
    start, name = target.start, request.defaults.get("tokenizer")
    if start and start.stored_tokenizer:
        return start.stored_tokenizer
    if start and start.has_weights and is_pretrained(start.origins[0].source):
        name = start.tokenizer_setting
    if not name:
        return None
    return chosen if name == target.config.tokenizer else published_tokenizer(name, target.config.model.vocab_size)


def _refuse_new_tokenizer(config: Config, corpus: Corpus) -> None:
    """Weights that were trained on files of tokens come with no tokenizer, and text would get a BPE of its own."""
    if not any(file.holds_tokens for file in corpus.files):
        raise BadInputError(
            f"{config.init_from} has no tokenizer, and a new one would give its ids other meanings.",
            "Set `tokenizer` to the one that made the tokens that it was trained on.",
        )


def _tokenizer_change(state: RunState, plan: Plan, config: Config, tokenizer: Tokenizer | None) -> Difference | None:
    before, after = state.config.tokenizer, config.tokenizer
    if tokenizer and tokenizer.sha256 != plan.tokenizer_sha256:
        return Difference("tokenizer", f"the content of {after} is not that of the stored one")
    if isinstance(after, TrainedTokenizer) and after != before:
        return Difference("tokenizer", f"{before} -> {after}")
    return None
