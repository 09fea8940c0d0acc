"""Finds out whether a store can hold a run: that it is writable, how fast it is, and that it has create-if-absent.

The trial writes to a folder of its own beside the run, and deletes it afterwards, so the run's place stays unused.
"""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

from ...core.errors import MilepostError
from ...core.records import Record
from ...storage.store import Store, open_store, urls
from ...storage.store.backend import Retention

# Large enough to time an upload, and small enough not to hold up a plan.
_TRIAL_BYTES = 4 << 20


class StoreCheck(Record):
    writable: bool
    exclusive: bool
    """Whether create-if-absent works, which is what keeps two processes from forking a run."""
    upload_bytes_per_second: float | None = None
    """Measured on one small file. Checkpoints go up in parallel, and may be faster."""
    free_bytes: int | None = None
    """Null for a bucket."""
    problem: str | None = None


def check_store(run: Store, on_retention: Callable[[Retention], None] = lambda _: None) -> StoreCheck:
    """Calls `on_retention` if the store keeps files that are deleted."""
    place = _place_for_trial(run.url)
    free = run.backend.free_bytes()
    parent = open_store(place)
    name = f"milepost-plan-{secrets.token_hex(6)}"
    trial = open_store(f"{place.rstrip('/')}/{name}")
    data = secrets.token_bytes(_TRIAL_BYTES)
    started = time.perf_counter()
    try:
        trial.write("trial", data)
    except MilepostError as error:
        return StoreCheck(writable=False, exclusive=False, free_bytes=free, problem=error.cause)
    speed = _TRIAL_BYTES / (time.perf_counter() - started)
    try:
        exclusive = trial.creates_exclusively("probe")
        if retention := trial.retention("trial"):
            on_retention(retention)
    finally:
        parent.delete_folder(name)
    problem = None if exclusive else "The store ignores create-if-absent, so training needs hardware.only_writer."
    return StoreCheck(
        writable=True, exclusive=exclusive, upload_bytes_per_second=speed, free_bytes=free, problem=problem
    )


def _place_for_trial(url: str) -> str:
    """The nearest existing folder above the run, or the run's own place if that is a whole bucket or disk."""
    if not urls.is_local(url):
        is_whole_bucket = url.count("/") <= 2  # As in s3://bucket.
        return url if is_whole_bucket else urls.parent(url)
    if Path(url).is_mount():
        return url
    return str(next(folder for folder in Path(url).parents if folder.is_dir()))
