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
    """A source whose text would mostly go unused is refused. docs/data.md describes these rules."""


CURRENT_RULES = Rules.V3
