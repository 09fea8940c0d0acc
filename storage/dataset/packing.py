"""Joins tokenized files into a dataset."""

from collections.abc import Callable, Iterator

from ...core.errors import BadInputError
from ..corpus.files import CorpusFile, in_packing_order
from ..corpus.inventory import Corpus
from ..store import Store
from ..store.transfers import one_ahead
from ..tokenizer.tokenizer import Tokenizer
from .manifest import Dataset
from .pieces import Pieces, StoredSpan, count_skipped
from .shards import SHARD_FOLDER, Stream, StreamWriter
from .split import Census, divide, take_census
from .tokens import Tokens, dtype_for, regrouped
from .words import WordCounter

_RUN_TOKENS = 1 << 20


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
    parts = [[span for file in in_packing_order(files) for span in _spans(data, pieces, file)] for files in sources]
    spans = [stored for part in parts for stored in part]
    vocabulary = tokenizer.vocabulary if tokenizer else 1 + max(stored.piece.largest_id for stored in spans)
    stored_shards = set(data.names(SHARD_FOLDER))
    counter = WordCounter(tokenizer.spellings) if tokenizer else None
    done, total = 0, 2 * sum(stored.span.tokens for stored in spans)  # one pass to count, one to write

    def runs(part: list[StoredSpan]) -> Iterator[Tokens]:
        nonlocal done
        for run in one_ahead(regrouped(pieces.tokens(part), _RUN_TOKENS)):
            yield run
            on_progress(done := min(done + len(run), total), total)

    def pack_part(number: int) -> tuple[Census, Stream, Stream]:
        census = take_census(lambda: runs(parts[number]), validation_share)
        words = None if any(file.holds_tokens for file in sources[number]) else counter
        train, validation = (StreamWriter(data, dtype_for(vocabulary), stored_shards, words) for _ in range(2))
        for kept, held_out in divide(runs(parts[number]), census.held_out):
            train.add(kept)
            validation.add(held_out)
        return census, train.finish(), validation.finish()

    # With validation sources the share is 0, and they are the parts after those for training.
    censuses, kept, held_out = zip(*map(pack_part, range(len(parts))), strict=True)
    return Dataset(
        tokenizer=tokenizer.save(data) if tokenizer else None,
        tokenizer_sha256=tokenizer.sha256 if tokenizer else None,
        vocabulary=vocabulary,
        train=kept[: len(corpus.train)],
        validation=kept[len(corpus.train) :] or held_out,
        validation_share=validation_share,
        contents=tuple(f"{census.content:064x}" for census in censuses),
        documents=sum(census.documents for census in censuses),
        skipped=count_skipped(spans),
    )


def _spans(data: Store, pieces: Pieces, file: CorpusFile) -> list[StoredSpan]:
    if (spans := pieces.of_file(file)) is None:
        raise BadInputError(
            f"{data.url} lacks the tokens of {file.blob.url}, so it is an incomplete copy.",
            "Finish copying it, or run its config where the corpus is.",
        )
    return spans
