"""Turns what a reader yields into tokens."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ...core.errors import BadInputError
from ..corpus.documents import BadRecordError, Conversation, MarkedPassage, Passage, SkipCounter
from ..corpus.reading import Item
from ..corpus.token_files import PretokenizedIds
from ..tokenizer import chat
from ..tokenizer.tokenizer import Tokenizer
from .tokens import Tokens, dtype_for

MAX_VOCABULARY = 1 << 22
"""Without a tokenizer to check against, a larger id means that the file's `dtype` is wrong."""

# An encoding takes about 100 bytes a token until it is an array, so batches are only as large as the cores need.
_BATCH_CHARACTERS = min(max(os.cpu_count() or 1, 4), 16) << 18

Kind = TypeVar("Kind", bound=Item)


def size_of(item: Item) -> int:
    """In characters or tokens, plus something for the item itself, which matters when they are tiny."""
    if isinstance(item, Passage):
        return 64 + len(item.text)
    return 64 + (sum(len(turn.content) for turn in item.turns) if isinstance(item, Conversation) else len(item.ids))


def in_batches(items: Iterable[Kind], size: int) -> Iterator[list[Kind]]:
    batch, filled = [], 0
    for item in items:
        batch.append(item)
        if (filled := filled + size_of(item)) >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def encode(items: Iterable[Item], tokenizer: Tokenizer | None, counter: SkipCounter) -> Iterator[Tokens]:
    for batch in in_batches(items, _BATCH_CHARACTERS):
        yield from encode_groups([(batch, counter)], tokenizer)


def encode_groups(groups: Sequence[tuple[list[Item], SkipCounter]], tokenizer: Tokenizer | None) -> list[Tokens]:
    """The tokens of each group of items. Each document ends with the end-of-text token.

    Text is encoded across the groups, so that small files too keep every core busy. A conversation that the template
    refuses is counted as a bad record, and taken out of its group.
    """
    passages = [item for items, _ in groups for item in items if type(item) is Passage]
    text, edges = _passage_tokens(passages, tokenizer) if tokenizer else (Tokens.join([]), [0])
    taken = 0

    def tokens_of(items: list[Item], counter: SkipCounter) -> Iterator[Tokens]:
        nonlocal taken
        refused: set[int] = set()
        for kind, some in itertools.groupby(items, type):
            if kind is PretokenizedIds:
                yield from (_checked(cast(PretokenizedIds, run), tokenizer, counter.url) for run in some)
            elif tokenizer is None:
                raise BadInputError(
                    f"{counter.url} holds text, and this run has no tokenizer.",
                    "Set `tokenizer` to the one that made its files of tokens.",
                )
            elif kind is Conversation:
                yield from _conversations(cast(Iterator[Conversation], some), tokenizer, counter, refused)
            elif kind is MarkedPassage:
                yield from _marked_passages(cast(Iterator[MarkedPassage], some), tokenizer, counter.url)
            else:
                first, taken = taken, taken + sum(1 for _ in some)
                yield text[edges[first] : edges[taken]]
        if refused:
            items[:] = [item for item in items if id(item) not in refused]

    return [Tokens.join(list(tokens_of(*group))) for group in groups]


def _passage_tokens(passages: list[Passage], tokenizer: Tokenizer) -> tuple[Tokens, list[int]]:
    """Returns their tokens in one run, and the places at which one passage gives way to the next."""
    runs, edges = [], [0]
    for batch in in_batches(passages, _BATCH_CHARACTERS):
        texts = [it.text if it.starts_document else tokenizer.continuing(it.text) for it in batch]
        ids, stops = tokenizer.encode_flat(texts)
        ends_document = np.array([passage.ends_document for passage in batch])
        ids = np.insert(ids.astype(dtype_for(tokenizer.vocabulary)), stops[ends_document], tokenizer.end_of_text)
        stops, ends = stops + np.cumsum(ends_document), np.zeros(len(ids), bool)
        ends[stops[ends_document] - 1] = True
        run = Tokens(ids, ends, np.ones(len(ids), bool))
        if tokenizer.begin:
            opens = np.array([passage.starts_document for passage in batch])
            run, stops = _begun(run, np.append(0, stops[:-1])[opens], *tokenizer.begin), stops + np.cumsum(opens)
        runs.append(run)
        edges += (edges[-1] + stops).tolist()
    return Tokens.join(runs), edges


def _begun(run: Tokens, starts: NDArray[np.int64], bos: int) -> Tokens:
    """The BOS token is always given, so it is no target."""
    flags = (np.insert(each, starts, False) for each in (run.ends, run.targets))
    return Tokens(np.insert(run.ids, starts, bos), *flags)


def _marked_passages(passages: Iterator[MarkedPassage], tokenizer: Tokenizer, url: str) -> Iterator[Tokens]:
    """A template may have put the first and the last token of a document there already."""
    end = tokenizer.name_of(tokenizer.end_of_text)
    for batch in in_batches(passages, _BATCH_CHARACTERS):
        texts = [it.text if it.starts_document else tokenizer.continuing(it.text) for it in batch]
        try:
            encoded = chat.marked_ids(tokenizer, texts)
        except BadRecordError as error:
            raise BadInputError(f"{url}: {error}.", "Remove it, or leave `special_tokens` out.") from None
        for passage, ids in zip(batch, encoded, strict=True):
            begin = tokenizer.begin if passage.starts_document else ()
            if tuple(ids[: len(begin)]) != begin:
                ids = [*begin, *ids]
            if passage.ends_document and not passage.text.rstrip().endswith(end):
                ids.append(tokenizer.end_of_text)
            places = np.arange(len(ids))
            ends = (places == len(ids) - 1) & passage.ends_document
            yield Tokens(np.array(ids, np.uint32), ends, places >= len(begin))


def _conversations(
    conversations: Iterator[Conversation], tokenizer: Tokenizer, counter: SkipCounter, refused: set[int]
) -> Iterator[Tokens]:
    for batch in in_batches(conversations, _BATCH_CHARACTERS):
        rendered = []
        for conversation in batch:
            try:
                rendered.append(chat.render(tokenizer, conversation, counter.skipped))
            except BadRecordError as error:
                counter.bad_record(conversation.number, error)
                refused.add(id(conversation))
        for ids, targets in chat.encode(tokenizer, rendered):
            yield Tokens(ids, np.arange(len(ids)) == len(ids) - 1, targets)


def _checked(run: PretokenizedIds, tokenizer: Tokenizer | None, url: str) -> Tokens:
    limit = tokenizer.vocabulary if tokenizer else MAX_VOCABULARY
    for value in (int(run.ids.min()), int(run.ids.max())):
        if not 0 <= value < limit:
            raise BadInputError(
                f"{url} holds the id {value:,}, but ids must be from 0 to {limit - 1:,}.",
                "Check the source's `dtype`, and that `tokenizer` is the one that made the file.",
            )
    if (ends := run.ends) is None:
        ends = run.ids == tokenizer.end_of_text if tokenizer else np.zeros(len(run.ids), bool)
    ends[-1] |= run.last
    return Tokens(run.ids.astype(np.uint32), ends, np.ones(len(ends), bool) if run.targets is None else run.targets)
