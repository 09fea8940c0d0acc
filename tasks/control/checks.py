"""Everything that can be refused before the run is touched: missing inputs, and changes to its contract."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from ...core.config import Config, TrainedTokenizer
from ...core.config.contract import Difference, differences, require_vocabulary_fits
from ...core.errors import BadInputError
from ...storage.corpus.inventory import Corpus, describe_change, list_sources, survey, with_hashes
from ...storage.corpus.listing import find_files
from ...storage.corpus.reading import require_documents
from ...storage.run import layout
from ...storage.run.state import Origin, Plan, RunState
from ...storage.tokenizer.loading import is_path, load_tokenizer
from ...storage.tokenizer.tokenizer import Tokenizer
from ..history.mirrors import require_extras
from .planning import require_future
from .request import Request
from .start import init_change
from .target import Target
from .trust import network_source, require_same_code

log = logging.getLogger(__name__)


class Setup(NamedTuple):
    config: Config
    corpus: Corpus
    tokenizer: Tokenizer | None
    """None if the run's stored tokenizer serves, or one is still to be trained."""
    changes: list[Difference]
    """To the contract of a run that has checkpoints."""
    origins: tuple[Origin, ...]
    network_source: bytes | None
    """None if there is no `model.factory`, or the stored source serves."""


def check(target: Target, request: Request, keep_going: Callable[[], None]) -> Setup:
    """Until its first checkpoint a run has nothing to drift from, so any change is accepted."""
    config, state, amend = target.config, target.head.state, request.amend
    if "log" in target.given:
        require_extras(config.log)
    origins = _origins(target, request)
    plan = state.plan if state else None
    bound = state if state and state.checkpoints else None
    changes = differences(bound.config, config) if bound else []
    if bound and bound.config.data.store != config.data.store:
        changes.append(Difference("data.store", f"{bound.config.data.store} -> {config.data.store}"))

    if bound and (change := init_change(bound, config)):
        changes.append(change)

    if target.start:
        target.start.require_fit(config)
    tokenizer = target.start.tokenizer_for(config) if target.start else _tokenizer(config, state)
    if bound and plan and (change := _tokenizer_change(bound, plan, config, tokenizer)):
        changes.append(change)

    stored = None
    if state and plan and state.config.data.store == config.data.store:
        stored = layout.data_store(target.store, config).fetch_record(plan.corpus, Corpus)
    corpus = _corpus(target, stored, amend=amend)
    if bound and stored and corpus is not stored:
        corpus = with_hashes(corpus, lambda _: keep_going())
        if described := describe_change(stored, corpus):
            changes.append(Difference("data", described))

    if bound:
        require_allowed(changes, bound, amend=amend)
        require_future(config.train.steps, bound.step)
    if tokenizer:
        require_vocabulary_fits(config, tokenizer.vocabulary)
    source = network_source(target, trust_code=request.trust_code, will_run=request.purpose != "prepare")
    if bound and config.hardware.strict_code:
        require_same_code(bound, source)
    return Setup(config, corpus, tokenizer, changes, origins, source)


def _origins(target: Target, request: Request) -> tuple[Origin, ...]:
    state = target.head.state
    if request.origin:
        require_no_checkpoint(state)
        return (request.origin,)
    if state and state.starts_midway and not state.checkpoints:
        raise BadInputError(
            f"The {state.origins[0].kind} of {state.origins[0].source} into {target.store.url} did not finish.",
            f"Run `milepost {state.origins[0].kind}` again.",
        )
    return target.start.origins if target.start else ()


def require_no_checkpoint(state: RunState | None) -> None:
    if state and state.checkpoints:
        raise BadInputError(
            f"There is a run at {state.config.run} already.", "Choose a new place. Nothing was changed."
        )


def require_allowed(changes: list[Difference], state: RunState, *, amend: bool) -> None:
    fixed = [change.key for change in changes if not change.amendable]
    if not changes or (amend and not fixed):
        return
    listed = "".join(f"\n  {change}" for change in changes)
    if fixed:
        remedy = f"{', '.join(fixed)} cannot change within a run. Undo that, or set `run` to a new place."
    else:
        remedy = f"To apply it from step {state.step + 1}, add --amend. Else undo it, or set `run` to a new place."
    raise BadInputError(f"This differs from what {state.config.run} has trained with so far:{listed}", remedy)


def _tokenizer(config: Config, state: RunState | None) -> Tokenizer | None:
    name = config.tokenizer
    if isinstance(name, TrainedTokenizer):
        return None
    if state and state.plan:
        if config.init_from and name == state.config.tokenizer:
            return None  # it came with the weights
        # A Hub name is not looked up again, so that resuming needs no network and never follows an update.
        if name == state.config.tokenizer and not is_path(name):
            return None
        if is_path(name) and not find_files(name) and (state.checkpoints or name == state.config.tokenizer):
            return None
    return load_tokenizer(name)


def _tokenizer_change(state: RunState, plan: Plan, config: Config, tokenizer: Tokenizer | None) -> Difference | None:
    before, after = state.config.tokenizer, config.tokenizer
    if tokenizer and tokenizer.sha256 != plan.tokenizer_sha256:
        return Difference("tokenizer", f"the content of {after} is not that of the stored one")
    if isinstance(after, TrainedTokenizer) and after != before:
        return Difference("tokenizer", f"{before} -> {after}")
    return None


def _corpus(target: Target, stored: Corpus | None, *, amend: bool) -> Corpus:
    config = target.config
    named = isinstance(given := target.given.get("data"), dict) and given.keys() & {"train", "validation"}
    if stored and not named:
        return stored
    listing = list_sources(config.data, outside=tuple(filter(None, (config.run, config.data.store))))
    state = target.head.state
    if stored and state and len(listing.absent) == len(listing.found):
        unchanged = config.data == state.config.data
        if unchanged or (state.checkpoints and not amend):
            log.warning("No file is at %s. Continuing on the stored dataset.", ", ".join(listing.absent))
            return stored
    corpus = survey(listing, stored)
    if corpus != stored:
        names = [part[0].path for part in config.data.parts] + [
            source.path for source in config.data.validation_sources
        ]
        for name, files in zip(names, corpus.train + corpus.validation, strict=True):
            require_documents(files, name)
    return corpus
