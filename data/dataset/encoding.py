"""Turns what a reader yields into token ids, with their document ends and loss mask.

A reader yields passages of text, conversations, or ids that were made elsewhere. A long document comes as several
passages, so only its first gets the BOS token and only its last the end-of-text token. Text is encoded in batches,
which the tokenizer spreads over the cores.
"""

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
# Each item counts this much besides its text, which bounds a batch of tiny ones. Stored spans are cut by these sizes.
_ITEM_OVERHEAD = 64

Kind = TypeVar("Kind", bound=Item)


def size_of(item: Item) -> int:
    """Returns the item's size in characters or tokens, with its overhead."""
    if isinstance(item, Passage):
        return _ITEM_OVERHEAD + len(item.text)
    if isinstance(item, Conversation):
        return _ITEM_OVERHEAD + sum(len(turn.content) for turn in item.turns)
    return _ITEM_OVERHEAD + len(item.ids)


def in_batches(items: Iterable[Kind], size: int) -> Iterator[list[Kind]]:
    batch = []
    filled = 0
    for item in items:
        batch.append(item)
        filled += size_of(item)
        if filled >= size:
            yield batch
            batch = []
            filled = 0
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
    text = Tokens.join([])
    edges = [0]
    if tokenizer:
        text, edges = _passage_tokens(passages, tokenizer)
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
                first = taken
                taken += sum(1 for _ in some)
                yield text[edges[first] : edges[taken]]
        if refused:
            items[:] = [item for item in items if id(item) not in refused]

    return [Tokens.join(list(tokens_of(*group))) for group in groups]


def _passage_tokens(passages: list[Passage], tokenizer: Tokenizer) -> tuple[Tokens, list[int]]:
    """Returns their tokens in one run, and the places at which one passage gives way to the next."""
    runs = []
    edges = [0]
    for batch in in_batches(passages, _BATCH_CHARACTERS):
        ids, stops = tokenizer.encode_flat(_texts_to_encode(batch, tokenizer))
        ends_document = np.array([passage.ends_document for passage in batch])
        ids = np.insert(ids.astype(dtype_for(tokenizer.vocabulary)), stops[ends_document], tokenizer.end_of_text)
        stops = stops + np.cumsum(ends_document)
        ends = np.zeros(len(ids), bool)
        ends[stops[ends_document] - 1] = True
        run = Tokens(ids, ends, np.ones(len(ids), bool))
        if tokenizer.begin:
            starts_document = np.array([passage.starts_document for passage in batch])
            starts = np.append(0, stops[:-1])
            run = _with_bos(run, starts[starts_document], *tokenizer.begin)
            stops = stops + np.cumsum(starts_document)
        runs.append(run)
        edges += (edges[-1] + stops).tolist()
    return Tokens.join(runs), edges


def _texts_to_encode(passages: Iterable[Passage], tokenizer: Tokenizer) -> list[str]:
    return [passage.text if passage.starts_document else tokenizer.continuing(passage.text) for passage in passages]


def _with_bos(run: Tokens, starts: NDArray[np.int64], bos: int) -> Tokens:
    """Inserts the BOS token before each of `starts`. The model is always given it, so it is no target."""
    return Tokens(
        ids=np.insert(run.ids, starts, bos),
        ends=np.insert(run.ends, starts, False),
        targets=np.insert(run.targets, starts, False),
    )


def _marked_passages(passages: Iterator[MarkedPassage], tokenizer: Tokenizer, url: str) -> Iterator[Tokens]:
    """Encodes text that spells out its special tokens. It may have its BOS and end-of-text tokens already."""
    end = tokenizer.name_of(tokenizer.end_of_text)
    for batch in in_batches(passages, _BATCH_CHARACTERS):
        texts = _texts_to_encode(batch, tokenizer)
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
    if run.ends is not None:
        ends = run.ends
    elif tokenizer:
        ends = run.ids == tokenizer.end_of_text
    else:
        ends = np.zeros(len(run.ids), bool)
    ends[-1] |= run.last
    targets = np.ones(len(ends), bool) if run.targets is None else run.targets
    return Tokens(run.ids.astype(np.uint32), ends, targets)
