"""Chooses the validation tokens by the content of each document."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .tokens import Tokens

LONG_TOKENS = 1 << 20
"""A document longer than this gives its tail to validation, rather than all of itself or nothing."""

_DRAWS = 1 << 64


def _stretches(runs: Iterable[Tokens]) -> Iterator[tuple[Tokens, bool]]:
    """Cuts at the end of each document, and says whether the stretch ends one."""
    for run in runs:
        start = 0
        for stop in (np.flatnonzero(run.ends) + 1).tolist():
            yield run[start:stop], True
            start = stop
        if start < len(run):
            yield run[start:], False


class _Identity:
    """The hash of a document, whatever the stretches it arrives in."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def update(self, stretch: Tokens) -> None:
        self._hash.update(stretch.ids.astype("<u4") << 1 | stretch.targets)

    def value(self) -> int:
        return int.from_bytes(self._hash.digest())


@dataclass
class Census:
    """What one pass over the documents learns."""

    documents: int = 0
    tokens: int = 0
    content: int = 0
    """The sum of the documents' hashes, which does not depend on their order."""
    drawn_tokens: int = 0
    """In the documents whose hash falls within the share."""
    lowest: tuple[int, int] = (_DRAWS, 0)
    """The lowest draw, and the tokens of the documents that have it."""
    long_lengths: list[int] = field(default_factory=list)


def take_census(runs: Iterable[Tokens], share: float) -> Census:
    census, identity, length = Census(), _Identity(), 0
    for stretch, ends_document in _stretches(runs):
        identity.update(stretch)
        length += len(stretch)
        if not ends_document:
            continue
        census.documents += 1
        census.tokens += length
        census.content = (census.content + identity.value()) % (1 << 256)
        if length > LONG_TOKENS:
            census.long_lengths.append(length)
        else:
            draw = identity.value() % _DRAWS
            census.drawn_tokens += length * (draw < share * _DRAWS)
            if draw <= census.lowest[0]:
                census.lowest = draw, length + census.lowest[1] * (draw == census.lowest[0])
        identity, length = _Identity(), 0
    return census


class Split(NamedTuple):
    share: float
    below: float | None
    """Documents whose draw is below this are held out whole. None means that each gives its tail."""

    def tail(self, length: int) -> int:
        return min(length - 1, max(2, round(self.share * length))) if self.share else 0


def choose_split(census: Census, share: float) -> Split:
    """With few documents the draw may take nothing or far too much. Then take one document, or tails."""
    most = census.tokens * min(max(5 * share, 0.1), (1 + share) / 2)
    if not share or (census.drawn_tokens <= most and (census.drawn_tokens or census.long_lengths)):
        return Split(share, share * _DRAWS)
    draw, tokens = census.lowest
    return Split(share, draw + 1 if 0 < tokens <= most else None)


def divide(runs: Iterable[Tokens], census: Census, split: Split) -> Iterator[tuple[Tokens, bool]]:
    """The tokens in order, each stretch with whether it is for validation."""
    long_lengths = iter(census.long_lengths)
    waiting: list[Tokens] = []
    waiting_tokens = 0
    head_left = None  # of a long document, the training tokens still to come
    for stretch, ends_document in _stretches(runs):
        if head_left is None:
            waiting.append(stretch)
            waiting_tokens += len(stretch)
            if not ends_document and waiting_tokens <= LONG_TOKENS:
                continue
            stretch, length = Tokens.join(waiting), waiting_tokens
            waiting, waiting_tokens = [], 0
            if length <= LONG_TOKENS and split.below is not None:
                (identity := _Identity()).update(stretch)
                yield stretch, identity.value() % _DRAWS < split.below
                continue
            length = next(long_lengths) if length > LONG_TOKENS else length
            head_left = length - split.tail(length)
        head, tail = stretch[:head_left], stretch[head_left:]
        head_left -= len(head)
        if len(head):
            ends = head.ends.copy()
            ends[-1] |= head_left == 0
            yield Tokens(head.ids, ends, head.targets), False
        if len(tail):
            yield tail, True
        if ends_document:
            head_left = None
