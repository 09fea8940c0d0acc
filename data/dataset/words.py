"""Counts the words that a stream of tokens spells, without decoding it.

Each token has a number of words of its own. Where one token ends inside a word and the next starts inside one, the two
have counted the same word, so one is taken off.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class WordCounter:
    """Words are separated by ASCII white space, and by tokens that spell nothing, such as end-of-text."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        # One table, since looking an id up costs far more than taking its bits apart.
        self._traits = np.array([_traits_of(text) for text in spellings], np.uint32)

    def count(self, ids: NDArray[Any], *, continued: bool) -> int:
        """With `continued`, the first id was counted already, and only says whether a word is under way."""
        traits = self._traits.take(ids)
        ends_in_word = traits[:-1] & 1
        next_starts_in_word = traits[1:] >> 1
        shared_words = int(np.count_nonzero(ends_in_word & next_starts_in_word))
        new = traits[1:] if continued else traits
        return int((new >> 2).sum()) - shared_words


def _traits_of(text: bytes) -> int:
    """From the lowest bit: whether it ends inside a word, whether it starts inside one, and its number of words."""
    traits = len(text.split()) << 2
    if text[-1:].strip():
        traits |= 1
    if text[:1].strip():
        traits |= 2
    return traits
