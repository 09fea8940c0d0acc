"""Everything that can be refused before a run is touched: missing inputs, and changes to its contract.

The contract is the settings that determine a run's result. `check` compares them with those that the run has trained
with, and finds the corpus, tokenizer, code and tasks that the config names. It returns all that as a `Setup`, so that
the tasks need not look again. Nothing is tokenized for training yet, so the effects of a change on new data are only
partly known here.
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import NamedTuple

from ...core.config import Config
from ...core.config.contract import Difference, differences, require_vocabulary_fits
from ...core.errors import BadInputError
from ...core.order.segments import total_steps
from ...core.records import SourcePreview
from ...data.corpus.inventory import Corpus, describe_change, not_found
from ...data.corpus.selection import Selection
from ...data.dataset.corpus_changes import restarting
from ...data.dataset.manifest import Dataset, Packing, manifest_path
from ...data.dataset.pieces import Pieces
from ...data.dataset.preview import preview
from ...data.dataset.suitability import require_tokenizer_suits
from ...data.pretrained import SourceFiles
from ...data.tokenizer.tokenizer import Tokenizer
from ...monitoring.loggers import require_extras
from ...storage.run import layout
from ...storage.run.state import Origin, RunState
from ...storage.stages import require_nothing_built_on
from ...storage.store import Store, urls
from ...storage.sweeps import is_arm
from .amendments import amended
from .conversations import fitted, seq_lens_to_choose_from, with_isolation
from .effects import SAME_BATCHES, SAME_ROWS, part_names
from .exports import CheckedExports, check_exports
from .growth import predict_more_parts
from .init_from import init_change
from .planning import require_future, upgraded
from .request import Request
from .sampling import Sampler
from .scored_tasks import ChosenTasks, choose_tasks
from .shortening import check_limits
from .sources import Sources, find_sources, rules_of
from .target import Target, located
from .task_texts import with_task_texts
from .tokenizer_choice import (
    choose_tokenizer,
    require_tokenizer_for,
    source_files,
    stand_in,
    stored_tokenizer,
    tokenizer_changes,
    with_rows_for_new_tokens,
)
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
    exports: CheckedExports
    stage_sha256: str | None
    """For a stage, this identifies its settings and its source."""
    sampler: Sampler
    """Of a large source, `corpus` may have only the first parts. This finds more."""


def check(target: Target, request: Request, raise_if_stopped: Callable[[], None]) -> Setup:
    """Runs every check in turn. Until its first checkpoint a run has nothing to differ from, so any change passes."""
    state = target.head.state
    trained = _trained_state(target)

    # The run and its stores.
    if state:
        state.require_trainable(target.store.url)
    if "log" in target.given:
        require_extras(target.config.log)
    check_limits(target)
    origins = _origins(target, request)
    input_changes = _store_and_init_changes(target)
    data = _data_store(target)
    stored_corpus = _stored_corpus(target, data)
    rules = rules_of(target, stored_corpus)

    # The first weights and the tokenizer.
    if target.start:
        target.start.require_fit(target.config)
    choice = choose_tokenizer(target, request, rules)
    tokenizer = choice.tokenizer
    target = target._replace(config=with_rows_for_new_tokens(target, choice.new_tokens))
    if trained:
        input_changes += tokenizer_changes(trained, target.config, tokenizer)
    elif target.start and origins:
        origins = (origins[0].replace(new_tokens=choice.new_tokens), *origins[1:])

    # The corpus, the tasks that are kept out of it, and the defaults that it decides.
    sampler = Sampler(target, stored_corpus, raise_if_stopped)
    sources, previews = _find_and_preview(target, request, data, stored_corpus, sampler, tokenizer, raise_if_stopped)
    will_run = request.purpose != "prepare"
    _require_scorable(target.config)
    tasks = choose_tasks(target, trust_code=request.trust_code, will_run=will_run)
    corpus = with_task_texts(target, sources.corpus, stored_corpus, tasks, trust_code=request.trust_code)
    if not (tokenizer or trained):
        require_tokenizer_for(target, corpus, rules)
    config = _without_recovery_of_an_arm(with_isolation(target.config, corpus), target.store)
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
    if trained and changes:
        require_nothing_built_on(target.store, trained, f"changed ({'; '.join(map(str, changes))})")
    if trained:
        if stored_corpus and all(change.amendable for change in changes):
            if changes:
                effects = _predicted_effects(target, trained, corpus, stored_corpus)
            if changes or request.amend:
                changes, effects = _with_more_parts(target, corpus, sampler, changes, effects)
        require_allowed(changes, effects, trained, amend=request.amend)

    # The network, and the code that would run.
    if tokenizer:
        require_vocabulary_fits(config, tokenizer.vocabulary)
    source_code = network_source(target, trust_code=request.trust_code, will_run=will_run)
    if trained and config.hardware.strict_code:
        require_same_code(trained, source_code)

    # The exports.
    exports = check_exports(
        target, lambda: _tokenizer_to_export(target, tokenizer, corpus), trust_code=request.trust_code
    )

    files = None
    if not trained and (tokenizer or target.start):
        files = source_files(target, request, choice)
    has_its_data = state is not None and is_tokenized and not changes and _makes_the_same_rows(state.config, config)
    return Setup(
        config=config,
        corpus=corpus,
        tokenizer=tokenizer,
        changes=changes,
        effects=effects,
        origins=origins,
        network_source=source_code,
        source_files=files,
        previews=previews,
        tasks=tasks,
        has_its_data=has_its_data,
        seq_lens=seq_lens,
        exports=exports,
        stage_sha256=target.stage_sha256,
        sampler=sampler,
    )


def _without_recovery_of_an_arm(config: Config, run: Store) -> Config:
    """A recovery changes the batches and the rate, so an arm would be ranked for settings that it no longer has."""
    if config.train.on_divergence != "recover" or not is_arm(run):
        return config
    return config.model_copy(update={"train": config.train.model_copy(update={"on_divergence": "stop"})})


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
    sampler: Sampler,
    tokenizer: Tokenizer | None,
    raise_if_stopped: Callable[[], None],
) -> tuple[Sources, tuple[SourcePreview, ...]]:
    """Finds the corpus. Unless the run simply resumes, each source is previewed and checked against the tokenizer."""
    config = target.config
    state = target.head.state
    plan = state.plan if state else None
    simply_resumes = plan is not None and request.purpose != "prepare" and not request.amend
    previews: list[SourcePreview] = []

    def on_selection(selection: Selection) -> None:
        if simply_resumes:
            return
        chosen = tokenizer
        if (
            not chosen
            and state
            and plan
            and stored
            and (state.checkpoints or state.config.tokenizer == config.tokenizer)
        ):
            chosen = Tokenizer.fetch(data, plan.tokenizer)
        chosen = chosen or stand_in(config)
        if chosen:
            require_tokenizer_suits(selection, chosen)
        previews.append(preview(selection, chosen))

    sources = find_sources(target, stored, sampler, raise_if_stopped, on_selection, amend=request.amend)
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


def _tokenizer_to_export(target: Target, chosen: Tokenizer | None, corpus: Corpus) -> Tokenizer | None:
    """Returns None for a BPE that is still to be trained, and refuses a run that will have no tokenizer."""
    tokenizer = chosen or stored_tokenizer(target)
    if not tokenizer and corpus.holds_tokens:
        raise BadInputError("A run on files of tokens has no tokenizer.", "Set `tokenizer`, or export to a folder.")
    return tokenizer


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
    before = state.config.data
    if config.data.decontaminate != before.decontaminate or (config.data.decontaminate and corpus.retired):
        effects.append("A source that loses or regains contaminated documents starts from its first row.")
    return effects


def _with_more_parts(
    target: Target, corpus: Corpus, sampler: Sampler, changes: list[Difference], effects: list[str]
) -> tuple[list[Difference], list[str]]:
    """Adds what an amendment does to sampled sources. Parts that an earlier one could not reach are a change too."""
    more = predict_more_parts(target, corpus, sampler)
    if more.taking:
        changes = changes or [Difference("data", "more parts are taken")]
        effects = [effect for effect in effects if effect != SAME_BATCHES]
    if more.out_of_reach:
        effects = [effect for effect in effects if effect != SAME_ROWS]
    return changes, [*more.out_of_reach, *more.taking, *effects]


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
