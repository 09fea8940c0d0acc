"""Joins tokenized files into a dataset."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from ...core.errors import BadInputError
from ..corpus.files import CorpusFile, Files, in_packing_order
from ..corpus.inventory import Corpus
from ..store import Store
from ..store.transfers import one_ahead
from ..tokenizer.tokenizer import Tokenizer
from .manifest import EARLIER_SPLIT, Dataset
from .pieces import Pieces, StoredSpan, count_skipped
from .shards import SHARD_FOLDER, Stream, StreamWriter
from .split import divide, split_stats_of
from .tokens import Tokens, dtype_for, regrouped
from .words import WordCounter

_RUN_TOKENS = 1 << 20


class _Lot(NamedTuple):
    """Each lot is split by itself, so that a later one changes nothing about those before it."""

    spans: list[StoredSpan]
    held_out: float


def pack(
    data: Store,
    corpus: Corpus,
    tokenizer: Tokenizer | None,
    validation_share: float,
    on_progress: Callable[[int, int], None],
) -> Dataset:
    """Files follow each other in the order of their hashes, so their names make no difference.

    `on_progress` hears the work done and its total, and may raise to stop.
    """
    pieces = Pieces(data, tokenizer.sha256 if tokenizer else None).refresh()
    sources = corpus.train + corpus.validation
    parts = [_lots(data, pieces, files) for files in sources]
    spans = [stored for part in parts for lot in part for stored in lot.spans]
    vocabulary = tokenizer.vocabulary if tokenizer else 1 + max(stored.piece.largest_id for stored in spans)
    stored_shards = set(data.names(SHARD_FOLDER))
    counter = WordCounter(tokenizer.spellings) if tokenizer else None
    done, total = 0, 2 * sum(stored.span.tokens for stored in spans)  # one pass to count, one to write

    def runs(part: list[StoredSpan]) -> Iterator[Tokens]:
        nonlocal done
        for run in one_ahead(regrouped(pieces.tokens(part), _RUN_TOKENS)):
            yield run
            on_progress(done := min(done + len(run), total), total)

    skipped, split_stats = count_skipped(spans), []

    def pack_part(number: int) -> tuple[int, Stream, Stream]:
        words = None if any(file.holds_tokens for file in sources[number]) else counter
        train, validation = (StreamWriter(data, dtype_for(vocabulary), stored_shards, words) for _ in range(2))
        content = 0
        for lot in parts[number]:
            if lot is not parts[number][0]:
                train.mark_prefix()
            split_stats.append(stats := split_stats_of(partial(runs, lot.spans), lot.held_out or validation_share))
            content += stats.content
            for kept, held_out in divide(runs(lot.spans), stats.held_out):
                train.add(kept)
                if not lot.held_out:
                    validation.add(held_out)
            if lot.held_out and len(stats.held_out):
                skipped[EARLIER_SPLIT] += len(stats.held_out) // 2
        return content % (1 << 256), train.finish(), validation.finish()

    # With validation sources the share is 0, and they are the parts after those for training.
    contents, kept, held_out = zip(*map(pack_part, range(len(parts))), strict=True)
    return Dataset(
        tokenizer=tokenizer.save(data) if tokenizer else None,
        tokenizer_sha256=tokenizer.sha256 if tokenizer else None,
        vocabulary=vocabulary,
        train=kept[: len(corpus.train)],
        validation=kept[len(corpus.train) :] or held_out,
        validation_share=validation_share,
        contents=tuple(f"{content:064x}" for content in contents),
        documents=sum(stats.documents for stats in split_stats),
        skipped=skipped,
    )


def _lots(data: Store, pieces: Pieces, files: Files) -> list[_Lot]:
    groups = itertools.groupby(in_packing_order(files), lambda file: (file.lot, file.held_out))
    return [_Lot([span for file in lot for span in _spans(data, pieces, file)], share) for (_, share), lot in groups]


def _spans(data: Store, pieces: Pieces, file: CorpusFile) -> list[StoredSpan]:
    if (spans := pieces.of_file(file)) is None:
        raise BadInputError(
            f"{data.url} lacks the tokens of {file.blob.url}, so it is an incomplete copy.",
            "Finish copying it, or run its config where the corpus is.",
        )
    return spans
