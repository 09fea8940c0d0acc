"""Decides how many parts of its sampled sources a run takes.

The checks take only a large source's opening. Once that is packed, it shows how many tokens a byte really gives, after
filters, the split and the removal of copies. More parts are then taken until no row would repeat. They join as files do
that an amendment adds, behind the earlier ones, so a run that has trained keeps its rows.

Pooled sources are trained on in proportion to their sizes. Where one has given too much, as a file that cannot be cut
does, a new run takes more of the others than it needs.

Rows are shuffled over all that was taken, so an offset cannot lead past those of an earlier run with other parts. A run
with `data.offset_tokens` therefore passes over the earlier run's parts, and starts at its own first row.
"""

import bisect
import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core.config import Config, Source
from ...core.config.data import source_names
from ...core.errors import BadInputError
from ...core.order.segments import segment_of
from ...core.records import SourceSample
from ...core.text import format_count
from ...data.corpus.files import CorpusFile, Files
from ...data.corpus.inventory import Corpus
from ...data.corpus.parts import Sample
from ...data.corpus.rules import Rules
from ...data.dataset.manifest import Dataset, Packing, manifest_path, read_manifest
from ...data.dataset.pieces import Pieces
from ...storage.run import layout
from ...storage.run.state import RunState
from ...storage.store import Store, StoredFile
from .conversations import with_seq_len
from .planning import resolve_plan, upgraded
from .sampling import Sampler, has_fixed_length
from .target import Target

log = logging.getLogger(__name__)

MARGIN = 1.1
"""A run takes this many times the tokens that it needs, since parts differ and a rollback may skip batches."""
# Parts are taken for this many times what a number of `max_tokens` lacks, so that one round is usually enough.
_OVERSHOOT = 1.05
# An earlier run whose parts are unknown may have taken more than its length suggests, if they gave few tokens.
_EARLIER_SLACK = 2
# A pooled source may have this many times its share by size, and this much more. An exact share could take all the text
# of the others, since compressed files come whole.
_POOLED_SHARE_FACTOR = 1.1
_POOLED_SHARE_SLACK = 0.01
# Shares of a source are worked out in this many steps, which is finer than a part of the largest.
_SHARE_STEPS = 1 << 40


class Demand(NamedTuple):
    """What the rest of a run asks of one part of its mixture, in tokens."""

    needed: int
    unseen: int
    """The present epoch has this many left."""

    @property
    def missing(self) -> float:
        """What to take more of, margin included. It is 0 as long as no row would repeat."""
        return MARGIN * self.needed - self.unseen if self.needed > self.unseen else 0


class Sizes(NamedTuple):
    """What `resolve_plan` needs to know of a dataset."""

    manifest: str
    part_tokens: Sequence[int]
    vocabulary: int
    streams: Sequence[tuple[str, ...]]
    by_length: Mapping[int, Sequence[int]]

    @classmethod
    def of(cls, dataset: Dataset, manifest: str, seq_len: int) -> "Sizes":
        by_length = {length: dataset.part_tokens(length) for length in dataset.rows}
        return cls(manifest, dataset.part_tokens(seq_len), dataset.vocabulary, dataset.streams, by_length)


def demands(config: Config, state: RunState | None, sizes: Sizes) -> list[Demand]:
    """Lays the run out on these sizes, so that every schedule, skip and earlier step counts."""
    if not has_fixed_length(config):
        return [Demand(0, 0) for _ in sizes.part_tokens]
    plan = state.plan if state and state.checkpoints else None
    step = state.step if state and plan else 0
    one_row = max(config.train.seq_lens) + 1  # A part with less would be refused, and more of it may be coming.

    def padded(part_tokens: Sequence[int]) -> list[int]:
        return [max(one_row, tokens) for tokens in part_tokens]

    _, segments, total = resolve_plan(
        config,
        plan.segments if plan else (),
        step,
        sizes.manifest,
        padded(sizes.part_tokens),
        None,
        sizes.vocabulary,
        sizes.streams,
        plan.skips if plan else (),
        {length: padded(part_tokens) for length, part_tokens in sizes.by_length.items()},
        rules=Rules.V3,
    )
    first = segment_of(segments, step + 1)
    last = segment_of(segments, max(total, step + 1))
    found = []
    for part, tokens in enumerate(sizes.part_tokens):
        # Rows may change their length on the way, so positions are compared in epochs.
        start = first.positions_after(step)[part] / first.epoch_rows[part]
        end = last.positions_after(max(total, step))[part] / last.epoch_rows[part]
        epoch_tokens = last.epoch_rows[part] * last.seq_len
        epoch_end = max(1, math.ceil(start)) if plan else start + 1
        unseen = round((epoch_end - start) * epoch_tokens) if tokens >= one_row else 0
        found.append(Demand(max(round((end - start) * epoch_tokens), 0 if plan else one_row), unseen))
    return found


class Sampled(NamedTuple):
    """A source of the config of which the corpus has parts."""

    source: Source
    name: str
    part: int
    """The number of its part of the mixture."""
    sample: Sample
    files: list[CorpusFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def grows_by_need(self) -> bool:
        return self.source.max_tokens == "auto" and not self.sample.is_complete

    @property
    def asks_for_other_size(self) -> bool:
        """Says whether its `max_tokens` is `all` or a number, and is not met yet."""
        if self.source.max_tokens == "all":
            return not self.sample.is_complete
        return self.source.max_tokens not in ("auto", self.sample.limit)

    def summary(self) -> SourceSample:
        total = self.sample.total_bytes
        is_all = self.sample.is_complete and not self.sample.past_offset  # A Parquet file's footer is in no part.
        size = total if is_all else min(total, self.size)
        return SourceSample(name=self.name, parts=len(self.files), taken_bytes=size, total_bytes=total)


def sampled_sources(config: Config, corpus: Corpus) -> list[Sampled]:
    if not corpus.samples:
        return []
    samples = {sample.key: sample for sample in corpus.samples}
    names = iter(source_names(config.data.train))
    found = []
    for part, (sources, files) in enumerate(zip(config.data.parts, corpus.train, strict=True)):
        by_source: dict[int, list[CorpusFile]] = {}
        for file in files:
            if file.sample:
                by_source.setdefault(file.source, []).append(file)
        for number, source in enumerate(sources):
            name = next(names)
            if own := by_source.get(number):
                found.append(Sampled(source, name, part, samples[own[0].sample], own))
    return found


def shared_out(tokens: float, sources: Sequence[tuple[int, float, float]]) -> list[float]:
    """Returns the bytes to take of each pooled source for this many tokens, so that all reach one share of their size.

    Each source is given as its total bytes, the bytes that are taken, and its tokens per byte.
    """

    def sizes(steps: int) -> list[float]:
        return [max(0.0, total * steps / _SHARE_STEPS - taken) for total, taken, _ in sources]

    def tokens_at(steps: int) -> float:
        return sum(size * rate for size, (_, _, rate) in zip(sizes(steps), sources, strict=True))

    steps = bisect.bisect_left(range(_SHARE_STEPS), tokens, key=tokens_at)
    return sizes(steps) if steps < _SHARE_STEPS else [math.inf for _ in sources]


def bytes_to_balance(config: Config, corpus: Corpus, part: int) -> dict[str, float]:
    """Returns what to take of each pooled source, by name, so that none has much more than its share by size.

    A source whose `max_tokens` is not `auto` gives what it was told to, and is left out of the comparison.
    """
    sources = config.data.parts[part]
    growing = [each for each in sampled_sources(config, corpus) if each.part == part and each.grows_by_need]
    if not growing:
        return {}
    taken: Counter[int] = Counter()
    for file in corpus.trained_files(part):
        if sources[file.source].max_tokens == "auto":
            taken[file.source] += file.size
    totals = dict(taken) | {each.files[0].source: each.sample.total_bytes for each in growing}
    pool_bytes = sum(totals.values())
    allowed = {
        number: _POOLED_SHARE_FACTOR * total / pool_bytes + _POOLED_SHARE_SLACK for number, total in totals.items()
    }
    enough = max(taken[number] / share for number, share in allowed.items())
    known = [(each.sample.total_bytes, float(taken[each.files[0].source]), 1.0) for each in growing]
    sizes = shared_out(enough - taken.total(), known)
    return {each.name: size for each, size in zip(growing, sizes, strict=True) if size}


class MoreParts(NamedTuple):
    """What an amendment does to the sampled sources."""

    taking: list[str]
    """A sentence for each source of which more is taken."""
    out_of_reach: list[str]


def predict_more_parts(target: Target, corpus: Corpus, sampler: Sampler) -> MoreParts:
    """For a run that has trained. If the amendment brings other files too, their tokens decide, and are not known."""
    state = target.head.state
    config = target.config
    if not (corpus.samples and state and state.plan):
        return MoreParts([], [])
    data = layout.data_store(target.store, config)
    manifest = manifest_path(corpus, state.plan.tokenizer_sha256, Packing.of(config, corpus))
    dataset = data.read_record(manifest, Dataset)
    wanted = []
    if dataset:
        wanted = demands(config, upgraded(state, data), Sizes.of(dataset, manifest, config.train.seq_len))
    found = MoreParts([], [])
    for each in sampled_sources(config, corpus):
        is_short = wanted and wanted[each.part].missing and each.grows_by_need
        if not (is_short or each.asks_for_other_size):
            continue
        if not sampler.parts_of(each.source, each.sample, corpus):
            found.out_of_reach.append(_out_of_reach(each, wanted[each.part] if is_short else None))
        elif is_short:
            found.taking.append(f"More parts of {each.name} are taken before any of its text repeats.")
        else:
            found.taking.append(f"{each.name} keeps the parts that it has, and takes any more that max_tokens allows.")
    return found


def _out_of_reach(each: Sampled, demand: Demand | None) -> str:
    repeats = f", and about {format_count(demand.needed - demand.unseen)} tokens will repeat" if demand else ""
    return (
        f"{each.source.path} is out of reach, so no more of its parts can be taken{repeats}. "
        "To take them, run this with --amend where the corpus is, or give its new path."
    )


class Growth:
    """Takes more parts during one preparation. Each method returns a larger corpus to prepare, or None."""

    def __init__(self, config: Config, sampler: Sampler, state: RunState, data: Store, *, is_amended: bool) -> None:
        self._config = config
        self._sampler = sampler
        self._state = state
        self._data = data
        self._may_grow = bool(sampler.samples) and (is_amended or not state.checkpoints)
        self._warned: set[str] = set()
        self._first_lot: int | None = None

    def to_max_tokens(self, inventory: StoredFile, tokenizer_sha256: str | None) -> Corpus | None:
        """Meets each `max_tokens` that is `all` or a number. The corpus is tokenized."""
        if not self._may_grow:
            return None
        corpus = self._data.fetch_record(inventory, Corpus)
        waiting = [each for each in sampled_sources(self._config, corpus) if each.asks_for_other_size]
        if not waiting:
            return None
        pieces = Pieces(self._data, tokenizer_sha256).refresh()
        lot = self._first_lot = self._first_lot or _next_lot(corpus)
        grown = corpus
        for each in waiting:
            limit = math.inf if isinstance(each.source.max_tokens, str) else each.source.max_tokens
            counts = [_tokens_in(pieces, [file]) for file in each.files]
            tokens = sum(counts)
            if tokens < limit and not each.sample.is_complete:
                size = _OVERSHOOT * (limit - tokens) * each.size / tokens if tokens else each.size
                grown = self._with_more(grown, each, size, lot, None)
                continue
            files = list(each.files)
            while tokens > limit and files[-1].lot == lot:
                files.pop()
                tokens -= counts.pop()
            is_complete = each.sample.is_complete and len(files) == len(each.files)
            grown = _with_files(grown, each, each.sample.replace(limit=limit, is_complete=is_complete), files)
        return None if grown is corpus else grown

    def to_need(self, inventory: StoredFile, manifest: str, seq_len: int) -> Corpus | None:
        """Takes more of each `auto` source that would repeat, or that its pool outweighs. `manifest` is packed."""
        if not self._may_grow:
            return None
        config = with_seq_len(self._config, seq_len)
        corpus = self._data.fetch_record(inventory, Corpus)
        growing = [each for each in sampled_sources(config, corpus) if each.grows_by_need]
        if not growing:
            return None
        dataset = read_manifest(self._data, manifest)
        sizes = Sizes.of(dataset, manifest, seq_len)
        wanted = demands(config, upgraded(self._state, self._data), sizes)
        is_new = not self._state.checkpoints
        pieces = None
        lot = _next_lot(corpus)
        grown = corpus
        for part, demand in enumerate(wanted):
            sources = [each for each in growing if each.part == part]
            lacks_offset = is_new and config.data.offset_tokens and not corpus.past_offset[part]
            if not (sources and (demand.missing or lacks_offset)):
                continue
            pieces = pieces or Pieces(self._data, dataset.tokenizer_sha256).refresh()
            kept_share = sizes.part_tokens[part] / max(1, _tokens_in(pieces, corpus.trained_files(part)))
            rates = [kept_share * _tokens_in(pieces, each.files) / each.size for each in sources]
            missing = demand.missing
            if lacks_offset:
                weights = config.data.weights
                share = max(weights[part] / sum(weights), demand.needed / max(1, sum(it.needed for it in wanted)))
                missing = MARGIN * demand.needed
                sources = self._past_offset(corpus, sources, rates, share * config.data.offset_tokens, missing)
                if not sources[0].sample.past_offset:
                    missing = math.inf
            for each, size in zip(sources, _sizes_for(missing, sources, rates), strict=True):
                grown = self._with_more(grown, each, size, lot, demand)
        if is_new:
            for part in {each.part for each in growing}:
                grown = _in_one_lot_if_complete(config, self._balanced(config, grown, part, lot), part)
        return None if grown == corpus else grown

    def _balanced(self, config: Config, corpus: Corpus, part: int, lot: int) -> Corpus:
        """A source may give more than it is asked for, so this can take several rounds."""
        while sizes := bytes_to_balance(config, corpus, part):
            before = corpus
            for each in sampled_sources(config, before):
                if each.name in sizes:
                    corpus = self._with_more(corpus, each, sizes[each.name], lot, None)
            if corpus == before:  # The sources are out of reach.
                break
        return corpus

    def _past_offset(
        self, corpus: Corpus, sources: list[Sampled], rates: list[float], offset: float, needed: float
    ) -> list[Sampled]:
        """Notes the parts that earlier runs took. If they took all, the sources stay as they are, for the same rows."""
        fresh = [(each.sample.total_bytes, 0.0, rate) for each, rate in zip(sources, rates, strict=True)]
        estimates = zip(sources, shared_out(MARGIN * offset, fresh), shared_out(needed, fresh), strict=True)
        found = []
        took_all = True
        new_beside = self._sampler.new_since_earlier_runs(corpus.train[sources[0].part])
        for each, assumed, own in estimates:
            parts = self._sampler.parts_of(each.source, each.sample, corpus)
            if not parts:
                raise BadInputError(
                    f"{each.source.path} is out of reach, and data.offset_tokens needs other parts of it.",
                    "Run the config where the corpus is.",
                )
            sample = each.sample.replace(past_offset=True, new_beside=new_beside)
            if known := self._sampler.of_earlier_run(each.source, parts):
                earlier, files = known
                took_all = took_all and earlier.is_complete and not earlier.past_offset
                stretches = (*earlier.earlier, *parts.located(earlier, files))
                sample = sample.replace(earlier=stretches, earlier_bytes=earlier.earlier_bytes)
            elif self._sampler.knows_earlier_runs:
                took_all = False  # The source is new, so there is nothing to pass over.
            else:
                total = sample.total_bytes
                took_all = took_all and assumed >= total
                cautious = min(_EARLIER_SLACK * max(assumed, each.size), total - MARGIN * own)
                sample = sample.replace(earlier_bytes=round(min(total, max(assumed, cautious))))
            found.append(each._replace(sample=sample))
        return sources if took_all else found

    def _with_more(self, corpus: Corpus, each: Sampled, size: float, lot: int, demand: Demand | None) -> Corpus:
        parts = self._sampler.parts_of(each.source, each.sample, corpus)
        if not parts:
            if each.sample.key not in self._warned:
                self._warned.add(each.sample.key)
                log.warning("%s", _out_of_reach(each, demand))
            return corpus
        sample, files = parts.take(each.sample, each.files, size)
        if sample.repeats_earlier and not each.sample.repeats_earlier:
            log.warning(
                "%s has too few parts that earlier runs did not take, so some of their text repeats.", each.name
            )
        number = each.files[0].source
        return _with_files(corpus, each, sample, each.files + [replace(it, lot=lot, source=number) for it in files])


def _sizes_for(tokens: float, sources: list[Sampled], rates: list[float]) -> list[float]:
    if not any(rates) and tokens < math.inf:  # Nothing has come of their parts so far, so as many again are tried.
        return [each.size for each in sources]
    known = []
    for each, rate in zip(sources, rates, strict=True):
        trained = (file for file in each.files if not (each.sample.past_offset and file.validates))
        known.append((each.sample.total_bytes, float(sum(file.size for file in trained)), rate))
    return shared_out(tokens, known)


def _tokens_in(pieces: Pieces, files: Iterable[CorpusFile]) -> int:
    return sum(stored.span.tokens for stored in pieces.of_files(files))


def _next_lot(corpus: Corpus) -> int:
    """Of two copies the one in the older lot stays, so new parts are younger than every file."""
    return 1 + max(file.lot for file in corpus.files)


def _with_files(corpus: Corpus, each: Sampled, sample: Sample, files: list[CorpusFile]) -> Corpus:
    """Puts `sample` and `files` in place of those that the source had."""
    others = [file for file in corpus.train[each.part] if file.sample != sample.key]
    in_order = sorted(others + files, key=lambda file: file.source)  # The next start lists them so.
    passed_over = Counter(corpus.passed_over)
    for reason, names in sample.passed_over.items():
        passed_over[reason] += len(names) - len(each.sample.passed_over.get(reason, ()))
    samples = tuple(sample if other.key == sample.key else other for other in corpus.samples)
    return _with_part(corpus, each.part, Files(in_order)).replace(samples=samples, passed_over=dict(passed_over))


def _with_part(corpus: Corpus, part: int, files: Files) -> Corpus:
    return corpus.replace(train=(*corpus.train[:part], files, *corpus.train[part + 1 :]))


def _in_one_lot_if_complete(config: Config, corpus: Corpus, part: int) -> Corpus:
    """Runs that take all parts get the same rows, in however many rounds they took them. An offset counts on that."""
    if not all(each.sample.is_complete for each in sampled_sources(config, corpus) if each.part == part):
        return corpus
    return _with_part(corpus, part, Files(replace(file, lot=min(1, file.lot)) for file in corpus.train[part]))
