"""The interface that each kind of store implements.

A back end offers a few file operations and never retries. It raises `TransientError` where another try may succeed, and
`Store` does the retrying. The operation that needs most care is `create`: of two writers exactly one must win, because
that is all that keeps two processes from forking a run.
"""

from typing import NamedTuple, Protocol

from ...core.errors import MilepostError


class TransientError(Exception):
    """A request failed, and another try may succeed. The failed request may still have taken effect."""

    what_to_check = "that it is mounted"
    """Completes the remedy "Check ..." if the retries fail too."""


SETTINGS_QUERY_ERRORS = (MilepostError, TransientError, OSError, NotImplementedError)
"""Errors to ignore when asking for a bucket's settings. Training needs neither the answer nor permission to ask."""


class Retention(NamedTuple):
    """A bucket's rule that keeps files after they are deleted. They are billed meanwhile."""

    feature: str
    """The provider's name for it."""
    days: float | None
    """How long deleted files are kept. None if no rule that we can see ever removes them."""
    remedy: str


class Backend(Protocol):
    """Paths are relative to the store. A file is visible whole or not at all."""

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Returns the bytes from `start` up to, but not including, `end`.

        Raises FileNotFoundError only when the store itself says that there is no such file.
        """

    def write(self, path: str, data: bytes) -> None: ...

    def create(self, path: str, data: bytes) -> None:
        """Writes a new file. Raises FileExistsError if `path` is taken."""

    def copy(self, url: str, path: str) -> bool:
        """Asks the server to copy the file at `url` to `path`. Returns False if it cannot."""

    def names(self, folder: str) -> list[str]:
        """Lists what is directly inside `folder`. The names of folders end in a slash."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Gives the size of each file below `folder`, at any depth. It follows no link to another folder."""

    def delete(self, path: str) -> None:
        """Does nothing if `path` is not there."""

    def age(self, path: str) -> float:
        """Seconds since `path` was written, by the store's clock."""

    def discard_partial_writes(self) -> None:
        """Deletes the temporary files of writes that were interrupted."""

    def free_bytes(self) -> int | None:
        """Returns None where the store has no known limit."""

    def retention(self, path: str) -> Retention | None:
        """Says what becomes of the file at `path`, which exists, once it is deleted. None if it is gone at once."""
