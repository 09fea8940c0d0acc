"""What the rest of Milepost asks of a folder or a bucket, with retries and hashes."""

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
from .backend import UNANSWERED, Backend, Retention, TransientError
from .sealed import R, seal, unseal

log = logging.getLogger(__name__)

T = TypeVar("T")

BACKENDS = {"file": "folder:Folder", "s3": "s3:S3Bucket", "gs": "gcs:GoogleBucket", "az": "azure:AzureContainer"}
"""The back end for each scheme. It is imported on first use, and one whose client is an extra has that extra's name."""

# Long enough for a blip, and short enough that a mistyped endpoint is reported at once.
FIRST_CONTACT_SECONDS = 3.0
# No process is frozen, found silent and deleted in less. Quicker writes are spared a second request.
_SLOW_WRITE_SECONDS = 1.0


class StoredFile(Record):
    path: str
    size: int
    sha256: str

    @classmethod
    def of(cls, path: str, data: bytes) -> "StoredFile":
        return cls(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class _Anchor(NamedTuple):
    url: str
    prefix: str
    file: StoredFile


class Store:
    def __init__(self, url: str, backend: Backend, patience: float, prefix: str = "") -> None:
        self.url = url
        self.backend = backend
        self.patience = patience
        """Seconds for which a failing request is retried."""
        self._prefix = prefix
        self._anchor: _Anchor | None = None

    def below(self, folder: str) -> "Store":
        store = Store(f"{self.url}/{folder}", self.backend, self.patience, f"{self._prefix}{folder}/")
        store._anchor = self._anchor
        return store

    def impatient(self) -> "Store":
        """The same store, for requests that are not worth retrying."""
        store = copy.copy(self)
        store.patience = 0
        return store

    def anchor_to(self, file: StoredFile | None) -> None:
        """From now on, nothing is written unless `file` is still there as it is. None lifts that.

        A write makes its own folders, so a process that was frozen would else bring a deleted run back in part.
        """
        self._anchor = _Anchor(self.url, self._prefix, file) if file else None

    def require_anchor(self) -> None:
        """An unmounted folder looks as a deleted one does, so another try may succeed."""
        if not self._anchor:
            return
        try:
            self._at(self._anchor).fetch(self._anchor.file)
        except DamagedError:
            raise StoreError(
                f"The run that this process held at {self._anchor.url} has vanished.",
                "If it was not deleted, check that it is mounted, and run again.",
            ) from None

    def _at(self, anchor: _Anchor) -> "Store":
        return Store(anchor.url, self.backend, self.patience, anchor.prefix)

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """Returns None if the store says that there is no such file."""
        if end is not None and end <= (start or 0):  # HTTP has no empty range.
            return None if self.age(path) is None else b""
        try:
            return self._retry(lambda: self.backend.read(self._prefix + path, start, end))
        except FileNotFoundError:
            return None
        except EOFError:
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
                if (winner := self.read(path)) is None:
                    raise TransientError(f"{path} exists but cannot be read yet") from None
                return winner
            except TransientError:
                with suppress(FileNotFoundError):  # A server may hang up on a large file whose name is taken.
                    return self.backend.read(self._prefix + path)
                raise
            except NotImplementedError:  # reached only under hardware.only_writer
                self.backend.write(self._prefix + path, data)
            return data

        with self._anchored(path):
            return self._retry(attempt)

    def creates_exclusively(self, probe: str) -> bool:
        """Some S3-compatible servers accept the create-if-absent header and ignore it."""
        # A holder that is cleaning up may delete the probe between its two writes, but not every time.
        exclusive = any(self.create(probe, b"first") == self.create(probe, b"second") for _ in range(3))
        self.delete(probe)
        return exclusive

    def names(self, folder: str = "") -> list[str]:
        """Lists what is directly inside `folder`, sorted. The names of folders end in a slash."""
        return sorted(self._retry(lambda: self.backend.names((self._prefix + folder).rstrip("/"))))

    def sizes(self) -> dict[str, int]:
        """Gives the size of every file, by its path."""
        return dict(sorted(self._retry(lambda: self.backend.sizes(self._prefix.rstrip("/"))).items()))

    def delete(self, path: str) -> None:
        self._retry(lambda: self.backend.delete(self._prefix + path))

    def delete_folder(self, folder: str) -> None:
        """With everything in it, so only for a folder that the caller made under a random name."""
        for name in self.names(folder):
            self.delete_folder(f"{folder}/{name[:-1]}") if name.endswith("/") else self.delete(f"{folder}/{name}")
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
        except UNANSWERED:
            return None

    def discard_partial_writes(self) -> None:
        self._retry(self.backend.discard_partial_writes)

    def put(self, path: str, data: bytes) -> StoredFile:
        self.write(path, data)
        return StoredFile.of(path, data)

    def fetch(self, file: StoredFile) -> bytes:
        """The file's bytes, checked. One bad transfer is not damage, so a failed check fetches again."""
        for _ in range(2):
            data = self.read(file.path)
            if data is not None and StoredFile.of(file.path, data) == file:
                return data
        problem = "is missing" if data is None else "is damaged: it fails its hash"
        raise DamagedError(
            f"{self.url}/{file.path} {problem}.", "Restore it from a copy. `milepost verify` checks a whole run."
        )

    def copy(self, source: "Store", file: StoredFile, path: str) -> StoredFile:
        """Copies from another store. Between buckets the server does it, and the bytes are not checked on the way."""
        origin, target = f"{source.url}/{file.path}", self._prefix + path
        with self._anchored(path):
            is_copied = self._retry(lambda: self.backend.copy(origin, target))
        if not is_copied:
            self.write(path, source.fetch(file))
        return file.replace(path=path)

    def fetch_record(self, file: StoredFile, kind: type[R]) -> R:
        return unseal(self.fetch(file), kind, f"{self.url}/{file.path}")

    def read_record(self, path: str, kind: type[R]) -> R | None:
        """Returns None if the record is missing, or fails its own hash in two fetches."""
        for _ in range(2):
            if (data := self.read(path)) is None:
                return None
            try:
                return unseal(data, kind, f"{self.url}/{path}")
            except DamagedError:
                continue
        return None

    def publish(self, path: str, record: R) -> R:
        """Stores a result under the key of its inputs. If another's is there first, that one is returned."""
        if self.create(path, data := seal(record)) == data:
            return record
        if winner := self.read_record(path, type(record)):
            return winner
        self.write(path, data)  # what is there is torn, so nobody can be using it
        return record

    @contextmanager
    def _anchored(self, path: str) -> Iterator[None]:
        """Goes around a write. One that took long may have been frozen after the check, and is then taken back."""
        started = time.time()  # Unlike the monotonic clock, this one also counts a machine's sleep.
        self.require_anchor()
        yield
        is_slow = time.time() - started > _SLOW_WRITE_SECONDS
        if self._anchor and is_slow and not self._at(self._anchor).names(urls.parent(self._anchor.file.path)):
            self.delete(path)
            self.require_anchor()

    def _retry(self, request: Callable[[], T]) -> T:
        def announce(state: RetryCallState) -> None:
            if state.attempt_number > 1 and self.patience > FIRST_CONTACT_SECONDS and state.outcome:
                log.warning("%s does not answer (%s). Trying again.", self.url, state.outcome.exception())

        retrying = Retrying(
            retry=retry_if_exception_type(TransientError),
            stop=lambda state: (state.seconds_since_start or 0) >= self.patience,  # Another thread may lower it.
            wait=wait_exponential(multiplier=0.1, max=10),
            before_sleep=announce,
            reraise=True,
        )
        try:
            return retrying(request)
        except TransientError as error:
            raise UnreachableError(
                f"{self.url} cannot be reached: {error}",
                f"Check {error.what_to_check}, then run again. Every commit so far is intact.",
            ) from error


def open_store(url: str, patience: float = FIRST_CONTACT_SECONDS) -> Store:
    url = urls.absolute(url)
    if not (backend := BACKENDS.get("file" if urls.is_local(url) else url.partition("://")[0])):
        schemes = ", ".join(f"{scheme}://" for scheme in BACKENDS if scheme != "file")
        raise BadInputError(
            f"{url} is neither a folder nor a URL that starts with one of {schemes}.",
            "Use one of those. Most object stores have an S3 interface.",
        )
    try:
        kind = pkgutil.resolve_name(f"{__package__}.{backend}")
    except ImportError:
        raise missing_extra(backend.partition(":")[0], url) from None
    return Store(url, kind(url), patience)
