"""Counts the words that a stream of tokens spells, without decoding it."""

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
        joined = traits[:-1] & traits[1:] >> 1 & 1
        return int((traits[int(continued) :] >> 2).sum()) - int(np.count_nonzero(joined))


def _traits_of(text: bytes) -> int:
    """From the lowest bit: whether it closes inside a word, whether it opens inside one, and its number of words."""
    return bool(text[-1:].strip()) | bool(text[:1].strip()) << 1 | len(text.split()) << 2
