"""Counts the words that a stream of tokens spells, without decoding it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class WordCounter:
    """Words are separated by ASCII white space, and by tokens that spell nothing, such as end-of-text."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._words = np.array([len(text.split()) for text in spellings], np.int32)
        self._opens_in_word = np.array([bool(text[:1].strip()) for text in spellings])
        self._closes_in_word = np.array([bool(text[-1:].strip()) for text in spellings])

    def count(self, ids: NDArray[Any], *, continued: bool) -> int:
        """With `continued`, the first id was counted already, and only says whether a word is under way."""
        joined = self._closes_in_word[ids[:-1]] & self._opens_in_word[ids[1:]]
        return int(self._words[ids[int(continued) :]].sum()) - int(np.count_nonzero(joined))
