"""Joins tokenized files into a dataset."""

from collections.abc import Callable, Iterator

from ...core.errors import BadInputError
from ..corpus.inventory import Corpus
from ..store import Store
from ..tokenizer.tokenizer import Tokenizer
from .manifest import Dataset
from .pieces import Pieces, count_skipped
from .shards import SHARD_FOLDER, Stream, StreamWriter
from .split import Census, divide, take_census
from .tokens import Tokens, dtype_for
from .words import WordCounter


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
    pieces = Pieces(data, tokenizer.sha256 if tokenizer else None)
    if missing := [file.blob.url for file in corpus.files if not pieces.has(file.key)]:
        raise BadInputError(
            f"{data.url} lacks the tokens of {missing[0]}, so it is an incomplete copy.",
            "Finish copying it, or run its config where the corpus is.",
        )
    spans = list(pieces.spans(file.key for file in corpus.files))
    vocabulary = tokenizer.vocabulary if tokenizer else 1 + max(piece.largest_id for piece, _ in spans)
    stored = set(data.names(SHARD_FOLDER))
    done, total = 0, 2 * sum(span.stop - span.start for _, span in spans)  # one pass to count, one to write

    def runs(keys: list[str]) -> Iterator[Tokens]:
        nonlocal done
        for run in pieces.tokens(keys):
            yield run
            on_progress(done := min(done + len(run), total), total)

    counter = WordCounter(tokenizer.spellings) if tokenizer else None
    foreign = {file.key for file in corpus.files if file.holds_tokens}

    def pack_part(keys: list[str], share: float) -> tuple[Census, Stream, Stream]:
        census = take_census(lambda: runs(keys), share)
        words = counter if foreign.isdisjoint(keys) else None
        train, validation = (StreamWriter(data, dtype_for(vocabulary), stored, words) for _ in range(2))
        for kept, held_out in divide(runs(keys), census.held_out):
            train.add(kept)
            validation.add(held_out)
        return census, train.finish(), validation.finish()

    train_keys, validation_keys = corpus.keys
    parts = [pack_part(keys, validation_share) for keys in train_keys]
    given = [pack_part(keys, 0.0) for keys in validation_keys]
    return Dataset(
        tokenizer=tokenizer.save(data) if tokenizer else None,
        tokenizer_sha256=tokenizer.sha256 if tokenizer else None,
        vocabulary=vocabulary,
        train=tuple(kept for _, kept, _ in parts),
        validation=tuple(kept for _, kept, _ in given) or tuple(held_out for _, _, held_out in parts),
        validation_share=validation_share,
        contents=tuple(f"{census.content:064x}" for census, _, _ in parts + given),
        documents=sum(census.documents for census, _, _ in parts + given),
        skipped=count_skipped(spans),
    )
