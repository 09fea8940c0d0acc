"""The versions of the rules by which a source becomes documents.

A run is read by the rules under which it was first prepared, for as long as it lives, so that a new release never
changes its batches. `Corpus.rules` stores the version. A change to which files are read, or to the tokens that a file
gives, needs a new version here once the current one is released.
"""

from enum import IntEnum


class Rules(IntEnum):
    V1 = 1
    """Every file that is not hidden or binary is read."""
    V2 = 2
    """Splits, archives, placeholders and the shapes of records are recognised."""
    V3 = 3
    """These are the rules that docs/reference/data.md describes. They came with release 0.3.0."""


CURRENT_RULES = Rules.V3

# UTF-16 text in a Latin script has a zero as the high byte of most characters.
_UTF16_ZERO_SHARE = 0.8


def utf16_of_earlier_rules(head: bytes) -> str | None:
    """The first two versions took a file for UTF-16 if every other byte was zero. Their runs still read it so."""
    for name, high, low in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
        if high.count(0) > _UTF16_ZERO_SHARE * len(high) and low and min(low) >= ord("\t"):
            return name
    return None
