"""`Store`, through which all of Milepost reads and writes a folder or a bucket.

A back end does the raw file operations. `Store` adds what is the same for all of them: retries during an outage, hashes
that are checked on reading, and a guard against writing into a run that was deleted. A request that fails may still
have taken effect, so every operation here is safe to repeat.
"""

import copy
import hashlib
import logging
import pkgutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from ...core.errors import BadInputError, DamagedError, StoreError, UnreachableError, missing_extra
from ...core.records import Record
from . import urls
from .backend import SETTINGS_QUERY_ERRORS, Backend, Retention, TransientError
from .records import R, seal, unseal

log = logging.getLogger(__name__)

T = TypeVar("T")

BACKENDS = {"file": "folder:Folder", "s3": "s3:S3Bucket", "gs": "gcs:GoogleBucket", "az": "azure:AzureContainer"}
"""`module:class` for each scheme, imported on first use. A module that needs an extra has that extra's name."""

# How long to retry a store that has not answered yet. It outlasts a blip, and a mistyped endpoint is reported at once.
FIRST_CONTACT_SECONDS = 3.0
# One bad transfer is not damage, so a file that fails its hash is fetched a second time.
FETCH_ATTEMPTS = 2

# The wait between retries doubles from the first of these to the second.
_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 10
# No process can be frozen, taken for dead and have its run deleted in less time. So a quicker write needs no check
# afterwards, which saves a request.
_SLOW_WRITE_SECONDS = 1.0
# The run's holder may delete the probe between its two writes while it cleans up, but not this many times in a row.
_PROBE_ATTEMPTS = 3


class StoredFile(Record):
    """A reference to a file in a store, with the size and hash by which `Store.fetch` checks it."""

    path: str
    size: int
    sha256: str

    @classmethod
    def of(cls, path: str, data: bytes) -> "StoredFile":
        return cls(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class _Anchor(NamedTuple):
    """A file that must exist for any write to go ahead. `url` and `prefix` are those of the store that holds it."""

    url: str
    prefix: str
    file: StoredFile


class Store:
    """The files below `url`. Paths are relative to it."""

    def __init__(self, url: str, backend: Backend, retry_seconds: float, prefix: str = "") -> None:
        self.url = url
        self.backend = backend
        self.retry_seconds = retry_seconds
        """Seconds for which a failing request is retried."""
        self._prefix = prefix
        self._anchor: _Anchor | None = None

    def below(self, folder: str) -> "Store":
        """Returns the store for a subfolder. It inherits the anchor."""
        store = Store(f"{self.url}/{folder}", self.backend, self.retry_seconds, f"{self._prefix}{folder}/")
        store._anchor = self._anchor
        return store

    def without_retries(self) -> "Store":
        """Returns a copy of this store that never retries."""
        store = copy.copy(self)
        store.retry_seconds = 0
        return store

    def anchor_to(self, file: StoredFile | None) -> None:
        """Refuses all later writes unless `file` is still there, unchanged. None lifts the condition.

        A write creates its own folders, so a frozen process that wakes could otherwise restore part of a deleted run.
        """
        self._anchor = _Anchor(self.url, self._prefix, file) if file else None

    def require_anchor(self) -> None:
        """Raises StoreError if the anchor is gone. A retry may succeed, since it may only be unmounted."""
        if not self._anchor:
            return
        try:
            self._store_of(self._anchor).fetch(self._anchor.file)
        except DamagedError:
            raise StoreError(
                f"The run that this process held at {self._anchor.url} has vanished.",
                "If it was not deleted, check that it is mounted, and run again.",
            ) from None

    def _store_of(self, anchor: _Anchor) -> "Store":
        return Store(anchor.url, self.backend, self.retry_seconds, anchor.prefix)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Returns None if the store says that there is no such file."""
        if end is not None and end <= (start or 0):
            # HTTP cannot ask for an empty range, so only check that the file exists.
            return None if self.age(path) is None else b""
        try:
            return self._retry(lambda: self.backend.read(self._prefix + path, start, end))
        except FileNotFoundError:
            return None
        except EOFError:  # The range starts after the end of the file.
            return b""

    def write(self, path: str, data: bytes) -> None:
        with self._anchored(path):
            self._retry(lambda: self.backend.write(self._prefix + path, data))

    def create(self, path: str, data: bytes) -> bytes:
        """Writes `path` unless it exists, and returns what it then holds: `data`, if this call won."""

        def attempt() -> bytes:
            try:
                self.backend.create(self._prefix + path, data)
            except FileExistsError:
                # The winner may be our own earlier try, whose reply was lost.
                winner = self.read(path)
                if winner is None:
                    raise TransientError(f"{path} exists but cannot be read yet") from None
                return winner
            except TransientError:
                with suppress(FileNotFoundError):  # A server may hang up on a large file whose name is taken.
                    return self.backend.read(self._prefix + path)
                raise
            except NotImplementedError:
                # The server has no create-if-absent. A run gets this far only with hardware.only_writer set.
                self.backend.write(self._prefix + path, data)
            return data

        with self._anchored(path):
            return self._retry(attempt)

    def creates_exclusively(self, probe: str) -> bool:
        """Tests create-if-absent at the path `probe`. Some S3-compatible servers accept the header and ignore it."""
        is_exclusive = False
        for _ in range(_PROBE_ATTEMPTS):
            after_first = self.create(probe, b"first")
            after_second = self.create(probe, b"second")
            if after_first == after_second:
                is_exclusive = True
                break
        self.delete(probe)
        return is_exclusive

    def names(self, folder: str = "") -> list[str]:
        """Lists what is directly inside `folder`, sorted. The names of folders end in a slash."""
        path = (self._prefix + folder).rstrip("/")
        return sorted(self._retry(lambda: self.backend.names(path)))

    def sizes(self) -> dict[str, int]:
        """Returns the size of every file, sorted by path."""
        sizes = self._retry(lambda: self.backend.sizes(self._prefix.rstrip("/")))
        return dict(sorted(sizes.items()))

    def delete(self, path: str) -> None:
        self._retry(lambda: self.backend.delete(self._prefix + path))

    def delete_folder(self, folder: str) -> None:
        """Deletes everything in it, whoever wrote it. Use it only on a folder that you made under a random name."""
        for name in self.names(folder):
            if name.endswith("/"):
                self.delete_folder(f"{folder}/{name.removesuffix('/')}")
            else:
                self.delete(f"{folder}/{name}")
        self.delete(f"{folder}/")

    def age(self, path: str) -> float | None:
        """Seconds since `path` was written, by the store's clock. None if there is no such file."""
        try:
            return self._retry(lambda: self.backend.age(self._prefix + path))
        except FileNotFoundError:
            return None

    def retention(self, path: str) -> Retention | None:
        """Says for how long the store keeps a file such as `path`, which exists, once it is deleted."""
        try:
            return self.backend.retention(self._prefix + path)
        except SETTINGS_QUERY_ERRORS:
            return None

    def discard_partial_writes(self) -> None:
        self._retry(self.backend.discard_partial_writes)

    def put(self, path: str, data: bytes) -> StoredFile:
        """Writes a file, and returns the reference with which `fetch` reads and checks it."""
        self.write(path, data)
        return StoredFile.of(path, data)

    def fetch(self, file: StoredFile) -> bytes:
        """Returns the file's bytes. Raises DamagedError if it is missing or fails its hash."""
        for _ in range(FETCH_ATTEMPTS):
            data = self.read(file.path)
            if data is not None and StoredFile.of(file.path, data) == file:
                return data
        problem = "is missing" if data is None else "is damaged: it fails its hash"
        raise DamagedError(
            f"{self.url}/{file.path} {problem}.", "Restore it from a copy. `milepost verify` checks a whole run."
        )

    def copy(self, source: "Store", file: StoredFile, path: str) -> StoredFile:
        """Copies from another store. Between buckets the server does it, and the bytes are not checked on the way."""
        source_url = f"{source.url}/{file.path}"
        with self._anchored(path):
            is_copied = self._retry(lambda: self.backend.copy(source_url, self._prefix + path))
        if not is_copied:
            self.write(path, source.fetch(file))
        return file.replace(path=path)

    def fetch_record(self, file: StoredFile, kind: type[R]) -> R:
        return unseal(self.fetch(file), kind, f"{self.url}/{file.path}")

    def read_record(self, path: str, kind: type[R]) -> R | None:
        """Returns None if the record is missing, or fails its own hash in two fetches."""
        for _ in range(FETCH_ATTEMPTS):
            data = self.read(path)
            if data is None:
                return None
            try:
                return unseal(data, kind, f"{self.url}/{path}")
            except DamagedError:
                continue
        return None

    def publish(self, path: str, record: R) -> R:
        """Stores a result at a path made from its inputs. If another process was first, returns that one's."""
        data = seal(record)
        if self.create(path, data) == data:
            return record
        winner = self.read_record(path, type(record))
        if winner:
            return winner
        self.write(path, data)  # The file that is there is torn, so nobody can be using it.
        return record

    @contextmanager
    def _anchored(self, path: str) -> Iterator[None]:
        """Checks the anchor around a write to `path`.

        The process may be frozen between the check and the write, and the run deleted meanwhile. So after a slow write
        it looks again, and deletes the new file if the anchor's folder is empty.
        """
        started = time.time()  # Unlike the monotonic clock, this one also counts a machine's sleep.
        self.require_anchor()
        yield
        is_slow = time.time() - started > _SLOW_WRITE_SECONDS
        if self._anchor and is_slow:
            anchor_folder = urls.parent(self._anchor.file.path)
            if not self._store_of(self._anchor).names(anchor_folder):
                self.delete(path)
                self.require_anchor()

    def _retry(self, request: Callable[[], T]) -> T:
        def warn(state: RetryCallState) -> None:
            # A single failure is not worth a warning, and a short wait soon ends in an error of its own.
            if state.attempt_number > 1 and self.retry_seconds > FIRST_CONTACT_SECONDS and state.outcome:
                log.warning("%s does not answer (%s). Trying again.", self.url, state.outcome.exception())

        def is_out_of_time(state: RetryCallState) -> bool:
            # The limit is read each time, since another thread may lower it.
            return (state.seconds_since_start or 0) >= self.retry_seconds

        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=is_out_of_time,
            wait=wait_exponential(multiplier=_FIRST_WAIT_SECONDS, max=_LONGEST_WAIT_SECONDS),
            before_sleep=warn,
            reraise=True,
        )
        try:
            return retrying(request)
        except TransientError as error:
            raise UnreachableError(
                f"{self.url} cannot be reached: {error}",
                f"Check {error.what_to_check}, then run again. Every commit so far is intact.",
            ) from error


def open_store(url: str, retry_seconds: float = FIRST_CONTACT_SECONDS) -> Store:
    """Returns the store at a path or URL, without sending any request."""
    url = urls.absolute(url)
    scheme = "file" if urls.is_local(url) else url.partition("://")[0]
    if scheme not in BACKENDS:
        schemes = ", ".join(f"{known}://" for known in BACKENDS if known != "file")
        raise BadInputError(
            f"{url} is neither a folder nor a URL that starts with one of {schemes}.",
            "Use one of those. Most object stores have an S3 interface.",
        )
    try:
        backend_class = pkgutil.resolve_name(f"{__package__}.{BACKENDS[scheme]}")
    except ImportError:
        extra = BACKENDS[scheme].partition(":")[0]
        raise missing_extra(extra, url) from None
    return Store(url, backend_class(url), retry_seconds)
