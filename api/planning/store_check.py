"""Tries the store out beside a run, and leaves nothing there."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path

from ...core.errors import MilepostError
from ...core.records import Record
from ...storage.store import Store, open_store, urls
from ...storage.store.backend import Retention

_TRIAL_BYTES = 4 << 20


class StoreCheck(Record):
    writable: bool
    exclusive: bool
    """This says whether create-if-absent works, which is what keeps two processes from forking a run."""
    upload_bytes_per_second: float | None = None
    """It is measured on one small file. Checkpoints go up in parallel, and may be faster."""
    free_bytes: int | None = None
    """This is null for a bucket."""
    problem: str | None = None


def check_store(run: Store, on_retention: Callable[[Retention], None] = lambda _: None) -> StoreCheck:
    """Calls `on_retention` if the store keeps files that are deleted."""
    place, free = _beside(run.url), run.backend.free_bytes()
    parent, name = open_store(place), f"milepost-plan-{secrets.token_hex(6)}"
    trial = open_store(f"{place.rstrip('/')}/{name}")
    try:
        data, started = secrets.token_bytes(_TRIAL_BYTES), time.perf_counter()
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


def _beside(url: str) -> str:
    """Inside, where the run is a whole bucket or disk and there is no beside."""
    if not urls.is_local(url):
        return urls.parent(url) if url.count("/") > 2 else url
    return url if Path(url).is_mount() else str(next(folder for folder in Path(url).parents if folder.is_dir()))
