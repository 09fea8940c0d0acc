"""Turns what a reader yields into tokens."""

import itertools
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from ...core.errors import BadInputError
from ..corpus.documents import BadRecordError, Conversation, Passage, Tally
from ..corpus.reading import Item
from ..corpus.token_files import ForeignTokens
from ..tokenizer.chat import encode_conversation
from ..tokenizer.tokenizer import Tokenizer
from .tokens import Tokens

MAX_VOCABULARY = 1 << 22
"""Without a tokenizer to check against, a larger id means that the file's `dtype` is wrong."""

# An encoding takes about 100 bytes a token until it is an array, so batches stay small.
_BATCH_CHARACTERS = 1 << 20


def size_of(item: Item) -> int:
    """In characters, or tokens."""
    if isinstance(item, Passage):
        return len(item.text)
    return sum(len(turn.content) for turn in item.turns) if isinstance(item, Conversation) else len(item.ids)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    batch, filled = [], 0
    for item in items:
        batch.append(item)
        # Each item also costs memory of its own, which matters when they are tiny.
        if (filled := filled + size_of(item) + 64) >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def encode(items: Iterable[Item], tokenizer: Tokenizer | None, tally: Tally) -> Iterator[Tokens]:
    """Each document ends with the end-of-text token."""
    for kind, group in itertools.groupby(items, type):
        if kind is ForeignTokens:
            yield from (_checked(cast(ForeignTokens, run), tokenizer, tally.url) for run in group)
        elif tokenizer is None:
            raise BadInputError(
                f"{tally.url} holds text, and this run has no tokenizer.",
                "Set `tokenizer` to the one that made its files of tokens.",
            )
        elif kind is Conversation:
            yield from _encode_conversations(cast(Iterator[Conversation], group), tokenizer, tally)
        else:
            for batch in in_batches(group, _BATCH_CHARACTERS):
                yield _encode_passages(cast(list[Passage], batch), tokenizer)


def _encode_passages(passages: list[Passage], tokenizer: Tokenizer) -> Tokens:
    encoded = tokenizer.encode([passage.text for passage in passages])
    last = np.cumsum([len(ids) for ids in encoded])[[passage.ends_document for passage in passages]]
    ids = np.insert(np.concatenate(encoded), last, tokenizer.end_of_text)
    ends = np.zeros(len(ids), bool)
    ends[last + np.arange(len(last))] = True
    return Tokens(ids, ends, np.ones(len(ids), bool))


def _encode_conversations(
    conversations: Iterator[Conversation], tokenizer: Tokenizer, tally: Tally
) -> Iterator[Tokens]:
    for conversation in conversations:
        try:
            ids, targets = encode_conversation(tokenizer, conversation)
        except BadRecordError as error:
            tally.bad_record(conversation.where, error)
        else:
            yield Tokens(ids, np.arange(len(ids)) == len(ids) - 1, targets)


def _checked(run: ForeignTokens, tokenizer: Tokenizer | None, url: str) -> Tokens:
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
