"""Finds the files that a config trains on: on this machine, or else by their tokens in the store."""

import fnmatch
import itertools
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...core.config import Source
from ...core.errors import BadInputError
from ...data.corpus.files import Files, abbreviate_names
from ...data.corpus.inventory import Corpus, Listing, OnSelection, Part, list_sources, survey, with_hashes
from ...data.corpus.reading import require_documents
from ...data.corpus.rules import CURRENT_RULES, Rules
from ...data.dataset.lots import hold_same_documents, in_lots, with_stand_ins
from ...storage.run import layout
from ...storage.run.ledger import read_unchecked_head
from ...storage.store import open_store, urls
from ...storage.sweeps import arm_store, folders_around, latest_definition
from .target import Target

log = logging.getLogger(__name__)

_SAME = 1 << 16


class Sources(NamedTuple):
    corpus: Corpus
    assumed: tuple[str, ...] = ()
    """Paths that lead nowhere, and were taken for stored sources by their names alone."""


def find_sources(
    target: Target,
    stored: Corpus | None,
    raise_if_stopped: Callable[[], None],
    on_selection: OnSelection,
    *,
    amend: bool,
) -> Sources:
    """Only the sources that the caller names are looked at again."""
    config, state = target.config, target.head.state
    given = target.given["data"] if isinstance(target.given.get("data"), dict) else {}
    if stored and not given.keys() & {"train", "validation"}:
        return Sources(stored)
    named = [
        *(config.data.train if "train" in given or not stored else ()),
        *(config.data.validation_sources if "validation" in given or not stored else ()),
    ]
    outside = tuple(filter(None, (config.run, config.data.store, *folders_around(config.run))))
    rules = rules_of(target, stored)
    listing = list_sources(config.data, outside, only=named, rules=rules)
    if not (stored and state and state.plan):
        return Sources(_surveyed(listing, None, {}, on_selection, rules))

    earlier = dict(zip(state.config.data.all_parts, stored.train + stored.validation, strict=True))
    kept = _stored_files(listing, earlier, by_name=bool(state.checkpoints))
    # Without a checkpoint, what amendments have arranged is undone, which takes a new look at the files.
    may_stay = bool(state.checkpoints) or not (stored.lots or stored.stand_ins or stored.earlier_validation)
    if may_stay and stored.listing_digest and stored.listing_digest == listing.digest():
        kept = earlier
    absent = [source for source in named if not listing.found[source]]
    known = {source.path for part in earlier for source in part}
    assumed = tuple(source.path for source in absent if source.path not in known)
    unmatched = any(part not in kept for part in config.data.all_parts)
    if unmatched and absent and absent == named and state.checkpoints and not amend:
        corpus = stored
    elif not state.checkpoints:
        corpus = _as_the_run_reads(listing, stored, kept, on_selection, rules)
    else:
        corpus = _as_the_run_reads(listing, stored, kept, on_selection, rules)
        corpus = with_hashes(corpus, lambda _: raise_if_stopped())
        data, file = layout.data_store(target.store, config), state.plan.tokenizer
        same = partial(hold_same_documents, data, file, raise_if_stopped)
        corpus = in_lots(with_stand_ins(corpus, stored, same), config.data, stored, state.config.data.validation_share)
    if absent:
        log.warning("No file is at %s. Continuing on the stored dataset.", ", ".join(source.path for source in absent))
    return Sources(corpus, assumed)


def rules_of(target: Target, stored: Corpus | None) -> Rules:
    state = target.head.state
    if not (state and state.plan):
        return _rules_of_sweep(target) or CURRENT_RULES
    if not stored:  # The config names another `data.store`.
        earlier = layout.data_store(target.store, state.config)
        stored = earlier.read_record(state.plan.corpus.path, Corpus)
    if not stored:
        return CURRENT_RULES
    has_trained = bool(state.checkpoints) or state.rewound
    # The release that brought the second version gave it to a run that was only prepared.
    return stored.rules if has_trained else max(stored.rules, Rules.V2)


def _rules_of_sweep(target: Target) -> Rules | None:
    """Arms are ranked together, so one that starts late reads the corpus as the others do."""
    if not folders_around(target.config.run):
        return None
    sweep = open_store(urls.parent(urls.parent(target.config.run)), target.store.retry_seconds)
    definition = latest_definition(sweep)
    data = layout.data_store(target.store, target.config)
    for arm in definition.arms if definition else ():
        state = read_unchecked_head(arm_store(sweep, arm)).state
        if state and state.plan and (corpus := data.read_record(state.plan.corpus.path, Corpus)):
            return corpus.rules
    return None


def _as_the_run_reads(
    listing: Listing, stored: Corpus, kept: dict[Part, Files], on_selection: OnSelection, rules: Rules
) -> Corpus:
    """A run keeps the rules under which it first read its corpus, and says where today's would differ."""
    corpus = _surveyed(listing, stored, kept, on_selection, rules)
    if rules < CURRENT_RULES:
        try:
            today = {(file.blob.url, file.reading) for file in survey(listing, stored, kept).files}
            differing = today ^ {(file.blob.url, file.reading) for file in corpus.files}
            names = sorted({urls.basename(url) for url, _ in differing})
            problem = names and f"A new run would pass over {abbreviate_names(names)}, or read that in another way."
        except BadInputError as error:
            problem = error.cause
        if problem:
            log.warning("%s This run goes on with its data as it has read them.", problem)
    return corpus


def _surveyed(
    listing: Listing, stored: Corpus | None, kept: dict[Part, Files], on_selection: OnSelection, rules: Rules
) -> Corpus:
    corpus = survey(listing, stored, kept, on_selection, rules=rules)
    read = {file.blob for file in stored.files} if stored else set()
    for part, files in zip(listing.data.all_parts, corpus.train + corpus.validation, strict=True):
        if not any(file.blob in read for file in files):
            require_documents(files, part[0].path)
    return corpus


def _stored_files(listing: Listing, earlier: dict[Part, Files], *, by_name: bool) -> dict[Part, Files]:
    """For each part that was not listed or is not here, and for such sources in a part that is here."""
    kept = {}
    for part in listing.data.all_parts:
        missing = [source for source in part if not listing.found.get(source)]
        if len(missing) == len(part) and (twin := _twin(part, list(earlier), by_name=by_name)):
            kept[part] = earlier[twin]
            continue
        for source in missing:
            holders = (files for old, files in earlier.items() if any(_likeness(source, it) == _SAME for it in old))
            if files := Files(file for file in next(holders, ()) if _is_under(file.blob.outermost.url, source.path)):
                kept[(source,)] = files
    return kept


def _twin(part: Part, earlier: list[Part], *, by_name: bool) -> Part | None:
    """On another machine the same config has other paths, so the one that ends most alike is taken, if one does."""
    scores = {old: min(map(_likeness, part, old)) for old in earlier if len(old) == len(part)}
    best = max(scores.values(), default=0)
    twins = [old for old, score in scores.items() if score == best]
    return twins[0] if best == _SAME or (best and by_name and len(twins) == 1) else None


def _likeness(one: Source, other: Source) -> int:
    """Counts the last names in their paths that are equal. None count if the two are read differently."""
    place = {"name", "path", "mask", "weight", "storage_options"}
    if one.model_dump(exclude=place) != other.model_dump(exclude=place):
        return 0
    if (one.path, one.mask) == (other.path, other.mask):
        return _SAME
    if urls.basename(one.mask or "") != urls.basename(other.mask or ""):
        return 0
    names = zip(reversed(one.path.split("/")), reversed(other.path.split("/")), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], names))


def _is_under(url: str, path: str) -> bool:
    return url == path or url.startswith(f"{path}/") or fnmatch.fnmatchcase(url, path)
