"""How many tokens a corpus has, for a plan that must not wait for all of it to be tokenized.

Once the data is prepared, its manifest has the exact count. Before that, files of all sizes are sampled from each part
of the mixture and tokenized, and the count is scaled up by bytes on disk. A long file is read only at its start, so the
estimate is off where that start is not typical. Of a sampled source, only the opening is looked at.
"""

import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...core.errors import BadInputError
from ...core.order.segments import PAST_OFFSET, StreamHashes
from ...core.records import SourceSample
from ...data.corpus.files import Blob, CorpusFile, Files
from ...data.corpus.reading import Item, read_file, skip_counter_for
from ...data.corpus.streams import open_raw
from ...data.dataset.encoding import encode, size_of
from ...data.dataset.manifest import WHOLE, Dataset, Packing, manifest_path, packs_whole
from ...data.dataset.shards import WordCounter
from ...data.dataset.tokens import Tokens
from ...data.tokenizer.bpe import train_tokenizer
from ...data.tokenizer.tokenizer import Tokenizer
from ...storage.run import layout
from ...storage.store import urls
from ..setup.checks import Setup
from ..setup.conversations import AnswerEnds, shortest_that_fits, with_seq_len
from ..setup.growth import MARGIN, Sizes, bytes_to_balance, demands, sampled_sources, shared_out
from ..setup.planning import upgraded
from ..setup.target import Target

SAMPLE_BYTES = 16 << 20
"""About this much is read of each part of the mixture."""
# Each file costs at least one request, however small it is.
_MAX_SAMPLE_FILES = 200
# The least that is read of a long file. A compressed one is read in blocks, and the block that is cut through is lost.
_MIN_PREFIX_BYTES = 2 << 20
# Tokenizing is slower than reading, so only this much of a part's sample is tokenized. The rest is counted by length.
_ENCODED_CHARACTERS = 4 << 20
# The formats in which a prefix of a file can be read without the rest.
_STREAMING_FORMATS = ("text", "json", "jsonl", "csv", "tsv", "bin")
# A prefix of a file of token ids must end between two ids, and the widest ids have this many bytes.
_WIDEST_ID_BYTES = 8


class DataSize(NamedTuple):
    seq_len: int
    """`train.seq_len`, which may have been chosen to fit the conversations."""
    part_tokens: list[int]
    """Number of training tokens in each part of the mixture."""
    words: int | None
    vocabulary: int
    manifest: str | None
    """The path of the dataset's manifest, or None for an estimate."""
    tokenizer: Tokenizer | None
    streams: tuple[StreamHashes, ...] = ()
    by_length: Mapping[int, list[int]] = {}
    """`part_tokens` for each sequence length. They differ where rows are packed with whole documents."""
    answers: Sequence[AnswerEnds] = ()
    """In an estimate, these say what each part's conversations lose to the length of a row."""
    samples: tuple[SourceSample, ...] = ()


class _SampledFile(NamedTuple):
    file: CorpusFile
    is_prefix: bool
    """It is a local copy of the start of a longer file."""


class _Count(NamedTuple):
    tokens: float
    words: float
    largest_id: int
    answers: AnswerEnds


def data_size(target: Target, setup: Setup) -> DataSize:
    size = _size_so_far(target, setup)
    return _with_parts_to_come(size, target, setup) if setup.corpus.samples else size


def _with_parts_to_come(size: DataSize, target: Target, setup: Setup) -> DataSize:
    """Adds the parts that preparing will take of sampled sources, at the tokens per byte of those taken so far."""
    config = with_seq_len(setup.config, size.seq_len)
    corpus = setup.corpus
    state = target.head.state
    if state:
        state = upgraded(state, layout.data_store(target.store, config))
    is_new = not (state and state.checkpoints)
    sizes = Sizes(size.manifest or "estimate", size.part_tokens, size.vocabulary, size.streams, size.by_length)
    sources = sampled_sources(config, corpus)
    part_tokens = list(size.part_tokens)
    streams = list(size.streams)
    samples = []
    for part, demand in enumerate(demands(config, state, sizes)):
        own = [each for each in sources if each.part == part]
        rate = max(1, part_tokens[part]) / max(1, sum(file.size for file in corpus.trained_files(part)))
        in_reach = [each for each in own if setup.sampler.parts_of(each.source, each.sample, corpus)]
        growing = [each for each in in_reach if each.grows_by_need]
        missing = demand.missing
        if growing and is_new and config.data.offset_tokens and not corpus.past_offset[part]:
            missing = math.inf
            offset = config.data.offset_tokens * config.data.weights[part] / sum(config.data.weights)
            if MARGIN * offset < rate * sum(each.sample.total_bytes for each in growing):
                missing = MARGIN * demand.needed
                part_tokens[part] = 0
                streams[part] = (streams[part][0] + PAST_OFFSET,)
        shares = shared_out(missing, [(each.sample.total_bytes, each.size, rate) for each in growing])
        to_come = {each.name: share for each, share in zip(growing, shares, strict=True)}
        if is_new:
            for name, balancing in bytes_to_balance(config, corpus, part).items():
                if name in to_come:
                    to_come[name] = max(to_come[name], balancing)
        for each in in_reach:
            if each.asks_for_other_size:
                limit = each.source.max_tokens
                to_come[each.name] = limit / rate - each.size if isinstance(limit, int) else math.inf
        for each in own:
            summary = each.summary()
            more = round(max(0, min(to_come.get(each.name, 0), summary.total_bytes - summary.taken_bytes)))
            samples.append(summary.replace(parts=None, taken_bytes=summary.taken_bytes + more) if more else summary)
            part_tokens[part] += round(more * rate)
            if more:
                streams[part] += (f"estimate#{part}",)
    if part_tokens == size.part_tokens:
        return size._replace(samples=tuple(samples))
    return size._replace(
        part_tokens=part_tokens,
        words=size.words and size.words * sum(part_tokens) // max(1, sum(size.part_tokens)),
        manifest=None,
        streams=tuple(streams),
        by_length={},
        samples=tuple(samples),
    )


def _size_so_far(target: Target, setup: Setup) -> DataSize:
    config = setup.config
    state = target.head.state
    tokenizer = setup.tokenizer
    data = layout.data_store(target.store, config)
    # A run's stored tokenizer still applies, unless the config has changed it before the first checkpoint.
    if state and state.plan and (state.checkpoints or state.config.tokenizer == config.tokenizer):
        tokenizer = tokenizer or Tokenizer.fetch(data, state.plan.tokenizer)
        path = manifest_path(setup.corpus, tokenizer.sha256 if tokenizer else None, Packing.of(config, setup.corpus))
        dataset = data.read_record(path, Dataset)
        if dataset and len(setup.seq_lens) == 1:
            return _exact_size(dataset, path, config.train.seq_len, tokenizer)
    return _estimated_size(setup, tokenizer)


def _exact_size(dataset: Dataset, manifest: str, seq_len: int, tokenizer: Tokenizer | None) -> DataSize:
    return DataSize(
        seq_len=seq_len,
        part_tokens=dataset.part_tokens(seq_len),
        words=dataset.at(seq_len).train_words,
        vocabulary=dataset.vocabulary,
        manifest=manifest,
        tokenizer=tokenizer,
        streams=dataset.streams,
        by_length={length: dataset.part_tokens(length) for length in dataset.rows},
    )


def _estimated_size(setup: Setup, tokenizer: Tokenizer | None) -> DataSize:
    config = setup.config
    corpus = setup.corpus
    with tempfile.TemporaryDirectory() as folder:
        samples = [_sample(part, Path(folder, str(number))) for number, part in enumerate(corpus.train)]
        if not tokenizer and config.tokenizer_settings.vocab_size and not corpus.holds_tokens:
            tokenizer = train_tokenizer(itertools.chain(*corpus.train), config.tokenizer_settings, lambda: None)
        counter = WordCounter(tokenizer.spellings) if tokenizer else None
        counts_by_part = []
        for sample in samples:
            max_characters = _ENCODED_CHARACTERS // len(sample)
            counts_by_part.append([_count(sampled, tokenizer, counter, max_characters) for sampled in sample])

    part_tokens = []
    words = 0.0
    answers = []
    for part, (sample, counts) in enumerate(zip(samples, counts_by_part, strict=True)):
        part_bytes = sum(file.size for file in corpus.trained_files(part))
        sample_bytes = sum(sampled.file.size for sampled in sample)
        scale = part_bytes / max(1, sample_bytes) * (1 - config.data.validation_share)
        part_tokens.append(round(sum(count.tokens for count in counts) * scale))
        words += sum(count.words for count in counts) * scale
        answers.append(sum((count.answers for count in counts), AnswerEnds()))
    largest_id = max(count.largest_id for counts in counts_by_part for count in counts)
    # The streams get made-up names. Only their kind matters, which decides what a change of length repeats.
    kinds = [WHOLE if packs_whole(config.data, part) else "" for part in corpus.train]
    kinds = [kind + PAST_OFFSET if is_past else kind for kind, is_past in zip(kinds, corpus.past_offset, strict=True)]
    return DataSize(
        seq_len=shortest_that_fits(setup.seq_lens, answers),
        answers=answers,
        part_tokens=part_tokens,
        words=round(words) or None,
        vocabulary=tokenizer.vocabulary if tokenizer else 1 + largest_id,
        manifest=None,
        tokenizer=tokenizer,
        streams=tuple((f"estimate#{number}{kind}",) for number, kind in enumerate(kinds)),
    )


def _sample(part: Files, folder: Path) -> list[_SampledFile]:
    """Sorts the part's files by size, splits them into equal groups, and takes the middle file of each."""
    bytes_per_file = max(1, sum(file.size for file in part) // len(part))
    if part.first.reading.format in _STREAMING_FORMATS:
        bytes_per_file = min(bytes_per_file, _MIN_PREFIX_BYTES)
    count = max(1, min(len(part), _MAX_SAMPLE_FILES, SAMPLE_BYTES // bytes_per_file))
    by_size = sorted(part, key=lambda file: file.size)
    chosen = [by_size[(2 * group + 1) * len(part) // (2 * count)] for group in range(count)]
    limit = max(_MIN_PREFIX_BYTES, SAMPLE_BYTES // count)
    return [_prefix_of(file, limit, folder / str(number)) for number, file in enumerate(chosen)]


def _prefix_of(file: CorpusFile, limit: int, folder: Path) -> _SampledFile:
    """Copies the first `limit` bytes into `folder`. Gives the file itself if it is short, or cannot be cut."""
    whole = _SampledFile(file, is_prefix=False)
    if file.size <= limit or file.excerpt or file.reading.format not in _STREAMING_FORMATS:
        return whole
    folder.mkdir(parents=True)
    path = folder / urls.basename(file.blob.url)
    with open_raw(file.blob) as source:
        path.write_bytes(source.read(limit - limit % _WIDEST_ID_BYTES))
    copy = CorpusFile(Blob(str(path), path.stat().st_size, stamp=""), file.reading, index=file.index)
    copy = replace(copy, holds_conversations=file.holds_conversations, rules=file.rules)
    prefix = _SampledFile(copy, is_prefix=True)
    has_a_record = next(_items(prefix), None)
    return prefix if has_a_record else whole


def _items(sampled: _SampledFile) -> Iterator[Item]:
    try:
        yield from read_file(sampled.file, skip_counter_for(sampled.file))
    except BadInputError:
        # A prefix ends in the middle of a record.
        if not sampled.is_prefix:
            raise


def _count(
    sampled: _SampledFile, tokenizer: Tokenizer | None, counter: WordCounter | None, max_characters: int
) -> _Count:
    """Tokenizes about `max_characters` of a file, and scales the counts up by the length of the rest."""
    file = sampled.file
    to_encode = []
    encoded_characters = 0
    other_characters = 0
    for item in _items(sampled):
        if encoded_characters < max_characters:
            to_encode.append(item)
            encoded_characters += size_of(item)
        else:
            other_characters += size_of(item)
    tokens = Tokens.join(list(encode(to_encode, tokenizer, skip_counter_for(file))))
    ids = tokens.ids
    answers = AnswerEnds.of(tokens, cuts_at_turns=True) if file.holds_conversations else AnswerEnds()
    words = counter.count(ids, continued=False) if counter else 0
    scale = 1 + other_characters / max(1, encoded_characters)
    return _Count(len(ids) * scale, words * scale, int(ids.max(initial=0)), answers)
