"""How many tokens a corpus has: exactly once it is prepared, and before that from a sample."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...core.config import TrainedTokenizer
from ...core.errors import BadInputError
from ...core.order.segments import Ancestry
from ...data.corpus.files import Blob, CorpusFile, Files
from ...data.corpus.inventory import Corpus
from ...data.corpus.reading import Item, read_file, skip_counter_for
from ...data.corpus.streams import open_raw
from ...data.dataset.encoding import encode, size_of
from ...data.dataset.manifest import WHOLE, Dataset, Packing, manifest_path, packs_whole
from ...data.dataset.tokens import Tokens
from ...data.dataset.words import WordCounter
from ...data.tokenizer.bpe import train_bpe
from ...data.tokenizer.tokenizer import Tokenizer
from ...runtime.setup.checks import Setup
from ...runtime.setup.conversations import AnswerEnds, shortest_that_fits
from ...runtime.setup.target import Target
from ...storage.run import layout
from ...storage.store import urls

SAMPLE_BYTES = 16 << 20
"""This much is read of each part of the mixture."""
_SAMPLE_FILES = 200
_SMALLEST_START = 2 << 20  # compressed files are read in blocks, and the last one of a start is lost
_ENCODED_CHARACTERS = 4 << 20
_STREAMS = ("text", "json", "jsonl", "csv", "tsv", "bin")


class DataSize(NamedTuple):
    seq_len: int
    """This is `train.seq_len`, which may have been chosen to fit the conversations."""
    part_tokens: list[int]
    words: int | None
    vocabulary: int
    manifest: str | None
    """An estimate has no manifest."""
    streams: tuple[Ancestry, ...] = ()
    by_length: Mapping[int, list[int]] = {}
    """Rows of whole documents come to other `part_tokens` at each length."""


class _Count(NamedTuple):
    tokens: float
    words: float
    largest_id: int
    answers: AnswerEnds


def data_size(target: Target, setup: Setup) -> DataSize:
    config, state, corpus = setup.config, target.head.state, setup.corpus
    data, tokenizer = layout.data_store(target.store, config), setup.tokenizer
    if state and (plan := state.plan) and (state.checkpoints or state.config.tokenizer == config.tokenizer):
        tokenizer = tokenizer or Tokenizer.fetch(data, plan.tokenizer)
        path = manifest_path(corpus, tokenizer.sha256 if tokenizer else None, Packing.of(config, corpus))
        dataset = data.read_record(path, Dataset)
        if dataset and len(setup.seq_lens) == 1:
            seq_len = config.train.seq_len
            return DataSize(
                seq_len=seq_len,
                part_tokens=dataset.part_tokens(seq_len),
                words=dataset.at(seq_len).train_words,
                vocabulary=dataset.vocabulary,
                manifest=path,
                streams=dataset.streams,
                by_length={length: dataset.part_tokens(length) for length in dataset.rows},
            )
    with tempfile.TemporaryDirectory() as folder:
        samples = [_sample(part, Path(folder, str(number))) for number, part in enumerate(corpus.train)]
        if not tokenizer and isinstance(config.tokenizer, TrainedTokenizer) and not _holds_tokens(corpus):
            tokenizer = train_bpe(itertools.chain(*corpus.train), config.tokenizer.vocab_size, lambda: None)
        counter = WordCounter(tokenizer.spellings) if tokenizer else None
        counts = [
            [_count(*file, tokenizer, counter, _ENCODED_CHARACTERS // len(sample)) for file in sample]
            for sample in samples
        ]
    part_tokens, words = [], 0.0
    for part, sample, counted in zip(corpus.train, samples, counts, strict=True):
        scale = sum(file.blob.size for file in part) / max(1, sum(file.blob.size for file, _ in sample))
        scale *= 1 - config.data.validation_share
        part_tokens.append(round(sum(count.tokens for count in counted) * scale))
        words += sum(count.words for count in counted) * scale
    largest_id = max(count.largest_id for counted in counts for count in counted)
    vocabulary = tokenizer.vocabulary if tokenizer else 1 + largest_id
    answers = [sum((count.answers for count in counted), AnswerEnds()) for counted in counts]
    seq_len = shortest_that_fits(setup.seq_lens, answers)
    # The kind of a stream decides what a change of length repeats.
    kinds = [WHOLE if packs_whole(config.data, part) else "" for part in corpus.train]
    streams = tuple((f"estimate#{number}{kind}",) for number, kind in enumerate(kinds))
    return DataSize(seq_len, part_tokens, round(words) or None, vocabulary, None, streams)


def _holds_tokens(corpus: Corpus) -> bool:
    return any(file.holds_tokens for file in corpus.files)


def _sample(part: Files, folder: Path) -> list[tuple[CorpusFile, bool]]:
    """Files from all over the part. A long one stands in as a copy of its start, and is marked as cut."""
    mean_size = max(1, sum(file.blob.size for file in part) // len(part))
    cost = min(mean_size, _SMALLEST_START) if part.first.reading.format in _STREAMS else mean_size
    count = max(1, min(len(part), _SAMPLE_FILES, SAMPLE_BYTES // cost))
    by_size = sorted(part, key=lambda file: file.blob.size)
    chosen = [by_size[(2 * place + 1) * len(part) // (2 * count)] for place in range(count)]
    limit = max(_SMALLEST_START, SAMPLE_BYTES // count)
    return [_start_of(file, limit, folder / str(number)) for number, file in enumerate(chosen)]


def _start_of(file: CorpusFile, limit: int, folder: Path) -> tuple[CorpusFile, bool]:
    if file.blob.size <= limit or file.reading.format not in _STREAMS:
        return file, False
    folder.mkdir(parents=True)
    with open_raw(file.blob) as source:
        (copy := folder / urls.basename(file.blob.url)).write_bytes(source.read(limit - limit % 8))
    start = CorpusFile(Blob(str(copy), copy.stat().st_size, stamp=""), file.reading, index=file.index)
    start = replace(start, holds_conversations=file.holds_conversations, rules=file.rules)
    return (start, True) if next(_items(start, cut=True), None) else (file, False)


def _items(file: CorpusFile, cut: bool) -> Iterator[Item]:
    with suppress(*[BadInputError] * cut):  # a start ends in mid-record
        yield from read_file(file, skip_counter_for(file))


def _count(
    file: CorpusFile, cut: bool, tokenizer: Tokenizer | None, counter: WordCounter | None, most_characters: int
) -> _Count:
    """Beyond `most_characters`, text is only measured."""
    encoded, characters, rest = [], 0, 0
    for item in _items(file, cut):
        if characters < most_characters:
            encoded.append(item)
            characters += size_of(item)
        else:
            rest += size_of(item)
    tokens = Tokens.join(list(encode(encoded, tokenizer, skip_counter_for(file))))
    ids = tokens.ids
    answers = AnswerEnds.of(tokens, cuts_at_turns=True) if file.holds_conversations else AnswerEnds()
    words = counter.count(ids, continued=False) if counter else 0
    scale = 1 + rest / max(1, characters)
    return _Count(len(ids) * scale, words * scale, int(ids.max(initial=0)), answers)
