"""The store seam: the few operations that a store is built from."""

from typing import NamedTuple, Protocol

from ...core.errors import MilepostError


class TransientError(Exception):
    """The request failed in a way that may pass. It may or may not have taken effect."""

    what_to_check = "that it is mounted"


UNANSWERED = (MilepostError, TransientError, OSError, NotImplementedError)
"""A question about a bucket's settings may end in these. Training needs no permission to ask, and no answer."""


class Retention(NamedTuple):
    """A bucket's rule that keeps files after they are deleted. They are billed meanwhile."""

    feature: str
    """The provider's name for it."""
    days: float | None
    """This is None if no rule that we can see removes them."""
    remedy: str


class Backend(Protocol):
    """Paths are relative to the store. A file is visible whole or not at all."""

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError only when the store itself says so."""

    def write(self, path: str, data: bytes) -> None: ...

    def create(self, path: str, data: bytes) -> None:
        """Raises FileExistsError if `path` is taken."""

    def copy(self, url: str, path: str) -> bool:
        """Has the server copy the file at `url`. False if it cannot."""

    def names(self, folder: str) -> list[str]:
        """Lists what is directly inside `folder`. The names of folders end in a slash."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Gives the size of each file below `folder`, at any depth. It follows no link to another folder."""

    def delete(self, path: str) -> None:
        """Does nothing if `path` is not there."""

    def age(self, path: str) -> float:
        """Seconds since `path` was written, by the store's clock."""

    def discard_partial_writes(self) -> None: ...

    def free_bytes(self) -> int | None:
        """Returns None where the store has no known limit."""

    def retention(self, path: str) -> Retention | None:
        """Says what becomes of the file at `path`, which exists, once it is deleted. None if it is gone at once."""
