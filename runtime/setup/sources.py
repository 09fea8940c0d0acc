"""Finds the files that a config trains on: on this machine, or else by their tokens in the store.

A run that is prepared needs no corpus, so it can resume on a machine where the files are missing or have other paths.
A source that is absent is therefore matched with a stored one, by its path or by how its path ends. Files that are
present are compared with the stored ones by content. A run keeps the version of the rules by which it first read them.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...core.config import Source
from ...core.errors import BadInputError
from ...data.corpus.files import Files, abbreviate_names, is_under
from ...data.corpus.filter_checks import require_filter_fits
from ...data.corpus.inventory import Corpus, Listing, OnSelection, Part, list_sources, survey, with_hashes
from ...data.corpus.listing import find_files
from ...data.corpus.reading import require_documents
from ...data.corpus.rules import CURRENT_RULES, Rules
from ...data.corpus.selection import Selection
from ...data.dataset.corpus_changes import hold_same_documents, with_equivalent_files, with_new_files_last
from ...storage.run import layout
from ...storage.run.ledger import read_unchecked_head
from ...storage.store import open_store, urls
from ...storage.sweeps import arm_store, folders_around, latest_definition
from .sampling import Sampler, own_folders
from .target import Target

log = logging.getLogger(__name__)

# The likeness of two sources with the same path. It is more than any count of names in a path.
_SAME_PATH = 1 << 16


class Sources(NamedTuple):
    corpus: Corpus
    assumed: tuple[str, ...] = ()
    """Paths that lead nowhere, and were taken for stored sources by their names alone."""


def find_sources(
    target: Target,
    stored: Corpus | None,
    sampler: Sampler,
    raise_if_stopped: Callable[[], None],
    on_selection: OnSelection,
    *,
    amend: bool,
) -> Sources:
    """Returns the corpus of the config. Of a `stored` one, only the sources that the caller names are listed again."""
    config = target.config
    state = target.head.state
    given = target.given["data"] if isinstance(target.given.get("data"), dict) else {}
    if stored and "train" not in given and "validation" not in given:
        return Sources(stored)
    named: list[Source] = []
    if "train" in given or not stored:
        named += config.data.train
    if "validation" in given or not stored:
        named += config.data.validation_sources
    rules = rules_of(target, stored)
    on_selection = partial(_check_new_filter, target, on_selection)
    listing = list_sources(config.data, own_folders(target), only=named, rules=rules)
    if not (stored and state and state.plan):
        return Sources(sampler.noted_in(_surveyed(listing, None, {}, sampler, on_selection, rules)))

    earlier = dict(zip(state.config.data.all_parts, stored.train + stored.validation, strict=True))
    # A later stage is prepared long before it begins, and the whole may go on elsewhere meanwhile. But where its files
    # are still in their place, another path that leads nowhere is a mistake.
    is_elsewhere = state.is_stage and not any(_is_still_here(source) for part in earlier for source in part)
    kept = _stored_files(listing, earlier, by_name=bool(state.checkpoints) or is_elsewhere)
    # Without a checkpoint, what amendments have arranged is undone, which takes a new look at the files.
    may_stay = bool(state.checkpoints) or not (stored.lots or stored.stand_ins or stored.earlier_validation)
    if may_stay and stored.listing_digest and stored.listing_digest == listing.digest():
        kept = earlier
    absent = [source for source in named if not listing.found[source]]
    known = {source.path for part in earlier for source in part}
    assumed = tuple(source.path for source in absent if source.path not in known)
    unmatched = any(part not in kept for part in config.data.all_parts)
    if unmatched and absent and absent == named and state.checkpoints and not amend:
        corpus = stored  # None of the sources is on this machine, so there is nothing to compare.
    else:
        corpus = _as_the_run_reads(listing, stored, kept, sampler, on_selection, rules)
        if state.checkpoints:
            # The run has trained, so its files must keep their rows, whatever has joined them.
            corpus = with_hashes(corpus, lambda _: raise_if_stopped())
            data = layout.data_store(target.store, config)
            have_same_documents = partial(hold_same_documents, data, state.plan.tokenizer, raise_if_stopped)
            corpus = with_equivalent_files(corpus, stored, have_same_documents)
            corpus = with_new_files_last(corpus, config.data, stored, state.config.data.validation_share)
    if absent:
        log.warning("No file is at %s. Continuing on the stored dataset.", ", ".join(source.path for source in absent))
    return Sources(sampler.noted_in(corpus), assumed)


def _check_new_filter(target: Target, on_selection: OnSelection, selection: Selection) -> None:
    """The first record that passes may be far into a source, so a filter that is prepared is not tried again."""
    state = target.head.state
    prepared = state.config.data.train + state.config.data.validation_sources if state and state.plan else ()
    if selection.source not in prepared:
        require_filter_fits(selection.source, selection.files)
    on_selection(selection)


def _is_still_here(source: Source) -> bool:
    return urls.is_local(source.path) and bool(find_files(source.path))


def rules_of(target: Target, stored: Corpus | None) -> Rules:
    """Returns the version of the rules by which this run reads its corpus."""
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
        corpus = data.read_record(state.plan.corpus.path, Corpus) if state and state.plan else None
        if corpus:
            return corpus.rules
    return None


def _as_the_run_reads(
    listing: Listing, stored: Corpus, kept: dict[Part, Files], sampler: Sampler, on_selection: OnSelection, rules: Rules
) -> Corpus:
    """A run keeps the rules under which it first read its corpus, and says where today's would differ."""
    corpus = _surveyed(listing, stored, kept, sampler, on_selection, rules)
    if rules < CURRENT_RULES:
        difference = _difference_today(listing, stored, kept, corpus)
        if difference:
            log.warning("%s This run goes on with its data as it has read them.", difference)
    return corpus


def _difference_today(listing: Listing, stored: Corpus, kept: dict[Part, Files], corpus: Corpus) -> str | None:
    """Says how the current rules would read the files of `corpus` otherwise, or why they would refuse them."""
    try:
        today = {(file.blob.url, file.reading) for file in survey(listing, stored, kept).files}
    except BadInputError as error:
        return error.cause
    differing = today ^ {(file.blob.url, file.reading) for file in corpus.files}
    if not differing:
        return None
    names = sorted({urls.basename(url) for url, _ in differing})
    return f"A new run would pass over {abbreviate_names(names)}, or read that in another way."


def _surveyed(
    listing: Listing,
    stored: Corpus | None,
    kept: dict[Part, Files],
    sampler: Sampler,
    on_selection: OnSelection,
    rules: Rules,
) -> Corpus:
    """Surveys the listing, and refuses a new part that holds no document."""
    corpus = survey(listing, stored, kept, on_selection, rules=rules, choose=sampler.chooser(listing))
    read = {file.blob for file in stored.files} if stored else set()
    for part, files in zip(listing.data.all_parts, corpus.train + corpus.validation, strict=True):
        if not any(file.blob in read for file in files):
            require_documents(files, part[0].path)
    return corpus


def _stored_files(listing: Listing, earlier: dict[Part, Files], *, by_name: bool) -> dict[Part, Files]:
    """Returns the stored files of each part that is absent or was not listed, and of such sources in other parts."""
    kept = {}
    for part in listing.data.all_parts:
        missing = [source for source in part if not listing.found.get(source)]
        match = _matching_part(part, list(earlier), by_name=by_name) if len(missing) == len(part) else None
        if match:
            kept[part] = earlier[match]
            continue
        for source in missing:
            if files := _stored_files_of(source, earlier):
                kept[(source,)] = files
    return kept


def _stored_files_of(source: Source, earlier: dict[Part, Files]) -> Files:
    for part, files in earlier.items():
        if any(_likeness(source, old) == _SAME_PATH for old in part):
            return Files(file for file in files if is_under(file, source.path))
    return Files()


def _matching_part(part: Part, earlier: list[Part], *, by_name: bool) -> Part | None:
    """Finds the stored part with the same paths. `by_name` also accepts the only one whose paths end most alike.

    That is for another machine, where the same config has other paths.
    """
    scores = {old: min(map(_likeness, part, old)) for old in earlier if len(old) == len(part)}
    best = max(scores.values(), default=0)
    closest = [old for old, score in scores.items() if score == best]
    if best == _SAME_PATH or (best and by_name and len(closest) == 1):
        return closest[0]
    return None


def _likeness(one: Source, other: Source) -> int:
    """Counts the last names in their paths that are equal. None count if the two are read differently."""
    place = {"name", "path", "mask", "weight", "max_tokens", "storage_options"}
    if one.model_dump(exclude=place) != other.model_dump(exclude=place):
        return 0
    if (one.path, one.mask) == (other.path, other.mask):
        return _SAME_PATH
    if urls.basename(one.mask or "") != urls.basename(other.mask or ""):
        return 0
    equal_names = 0
    for ours, theirs in zip(reversed(one.path.split("/")), reversed(other.path.split("/")), strict=False):
        if ours != theirs:
            break
        equal_names += 1
    return equal_names
