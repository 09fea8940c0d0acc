"""Decides which sources are sampled, and finds the parts that a run has stored of them.

A source that is over 1 GB is sampled if the run is new and has a fixed length. So is a smaller one that is pooled with
it, which would otherwise outweigh it. Each starts with its opening, and growth.py takes the rest. What a run has once
read whole stays whole, and what it has sampled keeps its parts.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial

from ...core.config import Config, Reading, Source
from ...core.errors import BadInputError, UnreachableError
from ...data.corpus.files import CorpusFile, Files
from ...data.corpus.inventory import Corpus, Listing
from ...data.corpus.listing import Found, find_files
from ...data.corpus.parts import Sample, SourceParts, hides_its_split, may_be_large
from ...data.corpus.rules import Rules
from ...data.corpus.selection import Selection, Use, select
from ...storage.run import layout
from ...storage.run.checkpoints import Reference
from ...storage.run.ledger import open_run
from ...storage.stages import whole_of
from ...storage.store import open_store, urls
from ...storage.sweeps import folders_around
from .target import Target


def own_folders(target: Target) -> tuple[str, ...]:
    """The run's own files are no part of a corpus that they lie in."""
    config = target.config
    all_stages = urls.parent(config.run) if target.stage_sha256 else None
    return tuple(filter(None, (config.run, config.data.store, all_stages, *folders_around(config.run))))


class Sampler:
    """Chooses the files of each source: all of them, the parts that the run has stored, or an opening."""

    def __init__(self, target: Target, stored: Corpus | None, raise_if_stopped: Callable[[], None]) -> None:
        self._raise_if_stopped = raise_if_stopped
        self._target = target
        self._stored = stored
        self.samples = {sample.key: sample for sample in stored.samples} if stored else {}
        self._matched: set[str] = set()
        self._listed: dict[Source, SourceParts | None] = {}

    def chooser(self, listing: Listing) -> Callable[[Source, list[Found], Use], Selection]:
        """Returns the function by which `survey` chooses the files of each source of `listing`."""
        return partial(self._select, cache(partial(self._pooled_opening_share, listing)))

    def _select(
        self, pooled_share: Callable[[Use], float | None], source: Source, found: list[Found], use: Use
    ) -> Selection:
        has_limit = isinstance(source.max_tokens, int)
        if has_limit and use.rules < Rules.V3:
            raise BadInputError(
                f"{source.path} has `max_tokens`, and this run is from a release that read each source whole.",
                "Leave it out, or start a new run from this one with `init_from`.",
            )
        if use.validates or use.rules < Rules.V3:
            return select(source, found, use)
        share = pooled_share(use)
        if not (self.samples or has_limit or share or may_be_large(found)):
            return select(source, found, use)
        if hides_its_split(source, found):
            if has_limit:
                raise BadInputError(
                    f"{source.path} has `max_tokens`, and its `split` may lie in any of its archives.",
                    "Unpack them, or name those that you want with a glob and leave `split` out.",
                )
            return select(source, found, use)

        parts = SourceParts(source, found, use, self._raise_if_stopped)
        chosen = self._stored_parts(source, parts)
        if not chosen and parts.total_bytes and (has_limit or self._may_sample(source, found)):
            if has_limit or parts.is_large:
                chosen = parts.opening()
            elif share:
                opening = parts.opening(share)
                chosen = None if opening[0].is_complete else opening
        if not chosen:
            return select(source, found, use)
        sample, files = chosen
        self.samples[sample.key] = sample
        self._matched.add(sample.key)
        self._listed[source] = parts
        return parts.selection(sample, files)

    def noted_in(self, corpus: Corpus) -> Corpus:
        """Returns the corpus with the samples that its files are from."""
        if not self.samples:
            return corpus
        used = {file.sample for part in (*corpus.train, *corpus.retired) for file in part}
        return corpus.replace(samples=tuple(sample for key, sample in self.samples.items() if key in used))

    def parts_of(self, source: Source, sample: Sample, corpus: Corpus) -> SourceParts | None:
        """Lists the source, unless the checks have. Returns None if it is out of reach."""
        if source not in self._listed:
            self._listed[source] = None
            with suppress(BadInputError, UnreachableError):
                found = find_files(source.path, source.storage_options, own_folders(self._target), corpus.rules)
                held_out = frozenset(file.blob.url for files in corpus.validation for file in files)
                parts = SourceParts(source, found, Use(corpus.rules, held_out=held_out), self._raise_if_stopped)
                if parts.holds(sample, corpus.files_of(sample), same_sizes=False):
                    self._listed[source] = parts
        return self._listed[source]

    def forget_listings(self) -> None:
        """A listing may have millions of files, and training has no use for it."""
        self._listed.clear()

    def of_earlier_run(self, source: Source, parts: SourceParts) -> tuple[Sample, list[CorpusFile]] | None:
        """Returns what the nearest run before this one took of the same source."""
        for _, corpus in self._earlier_runs:
            for sample in corpus.samples:
                files = corpus.files_of(sample)
                if parts.holds(sample, files, same_sizes=sample.source.path != source.path):
                    return sample, files
        return None

    def new_since_earlier_runs(self, files: Files) -> tuple[str, ...]:
        """Gives the hashes of the files that are read whole, and that the runs before this one are known to lack."""
        if not self.knows_earlier_runs:
            return ()
        known = {file.blob.sha256 for _, corpus in self._earlier_runs for file in corpus.files}
        return tuple(sorted({file.blob.sha256 for file in files if not file.sample} - known))

    @property
    def knows_earlier_runs(self) -> bool:
        return bool(self._earlier_runs)

    @cached_property
    def _earlier_runs(self) -> list[tuple[Config, Corpus]]:
        """Reads the runs that the first weights come through, the latest first, if this one has an offset.

        A stage is prepared before its source has weights, and so before it has origins. `init_from` names that source.
        """
        target = self._target
        if not (target.config.data.offset_tokens and target.config.init_from and target.start):
            return []
        waiting = [origin.source for origin in target.start.origins] or [target.config.init_from]
        runs: dict[str, tuple[Config, Corpus]] = {}
        while waiting:
            url = Reference.parse(waiting.pop(0)).run
            if url in runs:
                continue
            with suppress(BadInputError):  # The weights are a published model's, or their run is deleted.
                store = open_store(url, target.store.retry_seconds)
                _, state = open_run(store)
                data = layout.data_store(store, state.config)
                if state.plan and (corpus := data.read_record(state.plan.corpus.path, Corpus)):
                    runs[url] = state.config, corpus
                    whole = whole_of(store, state.is_stage)
                    if whole and whole.stage.source:
                        waiting.insert(0, f"{whole.store.url}/{whole.stage.source}")
                    waiting += (origin.source for origin in state.origins)
        return list(runs.values())

    def _is_behind_earlier_run(self, source: Source, parts: SourceParts, sample: Sample) -> bool:
        """Says whether the run before this one has taken more parts since this one passed over its parts."""
        known = self.of_earlier_run(source, parts) if sample.past_offset else None
        return known is not None and not set(parts.located(*known)) <= set(sample.earlier)

    def _pooled_opening_share(self, listing: Listing, use: Use) -> float | None:
        """Returns the share that the opening has of the largest sampled source, if a new run pools that with others."""
        state = self._target.head.state
        pool = listing.data.parts[0]
        if len(pool) == 1 or (state and state.checkpoints):
            return None
        shares = []
        for source in pool:
            found = listing.found.get(source, [])
            if may_be_large(found) and not hides_its_split(source, found) and self._may_sample(source, found):
                parts = SourceParts(source, found, use, self._raise_if_stopped)
                if parts.is_large:
                    shares.append(parts.opening_bytes / parts.total_bytes)
        return min(shares, default=None)

    def _may_sample(self, source: Source, found: list[Found]) -> bool:
        """Says whether `auto` allows it, whatever the source's size."""
        target = self._target
        if source.max_tokens != "auto" or not has_fixed_length(target.config):
            return False
        # A run that has read it whole goes on so, and one with an offset needs the rows of the run before.
        own = [(target.head.state.config, self._stored)] if target.head.state and self._stored else []
        return not any(_has_read_whole(*run, source, found) for run in own + self._earlier_runs)

    def _stored_parts(self, source: Source, parts: SourceParts) -> tuple[Sample, list[CorpusFile]] | None:
        """Finds the run's sample of this source, by its path or else by its files."""
        state = self._target.head.state
        if not (self._stored and state):
            return None
        config = self._target.config
        paths = {other.path for other in config.data.train}
        for sample in sorted(self._stored.samples, key=lambda sample: sample.source.path != source.path):
            has_moved = sample.source.path != source.path
            is_anothers = sample.key in self._matched or (has_moved and sample.source.path in paths)
            if is_anothers or _reading_of(sample.source) != _reading_of(source):
                continue
            # Until it trains, a run chooses anew if it asks for something else.
            is_asked_alike = _request(state.config, sample.source) == _request(config, source)
            files = self._stored.files_of(sample)
            is_bound = state.checkpoints or (is_asked_alike and not self._is_behind_earlier_run(source, parts, sample))
            if is_bound and parts.holds(sample, files, same_sizes=has_moved):
                return parts.found_again(sample, files)
        return None


def has_fixed_length(config: Config) -> bool:
    return bool(config.train.steps or config.train.tokens)


def _reading_of(source: Source) -> object:
    return source.model_dump(include={*Reading.model_fields, "split"})


def _request(config: Config, source: Source) -> object:
    return source.max_tokens, has_fixed_length(config), config.data.offset_tokens, config.tokenizer


def _has_read_whole(config: Config, corpus: Corpus, source: Source, found: list[Found]) -> bool:
    """The source is known by its path, by a file's address, or after a move by the sizes of most of its files."""
    sampled_paths = {sample.source.path for sample in corpus.samples}
    if source.path in {other.path for other in config.data.train} - sampled_paths:
        return True
    whole = {file.blob.outermost for part in (*corpus.train, *corpus.retired) for file in part if not file.sample}
    if not {blob.url for blob in whole}.isdisjoint(file.url for file in found):
        return True
    sizes = Counter(blob.size for blob in whole) & Counter(file.blob.size for file in found)
    return 2 * sum(sizes.elements()) > sum(file.blob.size for file in found)
