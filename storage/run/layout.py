"""The names of the folders and files in a run.

A ledger entry is named by its slot, which is its number. A checkpoint's id is `<slot>-<random>`, with the slot of the
entry that is meant to commit it. A run's folder may also hold a user's files, so whatever does not match a name here
is never deleted. Stored runs have these names, and they cannot change.
"""

import re

from ...core.config import Config
from ..store import Store, open_store, urls
from .state import Entry

LEDGER = "ledger"
CHECKPOINTS = "checkpoints"
METRICS = "metrics"
ROLLUPS = "rollups"
HEARTBEATS = "heartbeats"
DATA = "data"
CONTROL = "control"
ALERTS = "alerts"
SCORES = "scores"
TENSORBOARD = "tensorboard"
FOLDERS = {LEDGER, CHECKPOINTS, METRICS, ROLLUPS, HEARTBEATS, DATA, CONTROL, ALERTS, SCORES, TENSORBOARD}
"""The folders at the top of a run."""
SWEEP = "sweep"
"""A prefix that has this folder is a sweep."""
ARMS = "arms"
"""A sweep's runs are in this folder."""
STAGES = "stages"
"""A prefix that has this folder is a run with stages, each of which is a run beside that folder."""
DATA_FOLDERS = {"corpora", "datasets", "leases", "pieces", "shards", "tokenizers"}
"""The folders at the top of a store of tokens."""

ENTRY_NAME = re.compile(r"(\d{12})\.json")
UPLOAD_NAME = re.compile(r"(\d{12})-[0-9a-f]{12}/")
CHECKPOINT_FILE_NAME = re.compile(r"checkpoint\.json|(weights|optimizer|average)-\d{5}\.safetensors")
METRICS_PATH = re.compile(rf"{METRICS}/(?P<slot>\d{{12}})-[0-9a-f]{{12}}\.json")
ROLLUP_NAME = re.compile(r"\d{12}\.(json|jsonl)")
HEARTBEAT_NAME = re.compile(r"[0-9a-f]{32}\.(json|probe)")
PAUSE_NAME = re.compile(r"pause-[0-9a-f]{32}")


def entry_path(slot: int) -> str:
    return f"{LEDGER}/{slot:012}.json"


def checkpoint_folder(checkpoint_id: str) -> str:
    return f"{CHECKPOINTS}/{checkpoint_id}"


def metrics_path(checkpoint_id: str) -> str:
    return f"{METRICS}/{checkpoint_id}.json"


def rollup_path(first_slot: int) -> str:
    return f"{ROLLUPS}/{first_slot:012}.json"


def pack_path(first_slot: int) -> str:
    return f"{ROLLUPS}/{first_slot:012}.jsonl"


def heartbeat_path(token: str) -> str:
    return f"{HEARTBEATS}/{token}.json"


def slot_of(checkpoint_id: str) -> int:
    return int(checkpoint_id.partition("-")[0])


def enclosing_sweep(run: str) -> str | None:
    """Returns the URL of the sweep that `run` would be an arm of, going by its path alone."""
    root, _, folder = urls.parent(run).rpartition("/")
    return root if folder == ARMS else None


def data_store(run: Store, config: Config) -> Store:
    """Returns the store that holds the run's tokens: `data.store` if that is set, or else its own `data` folder."""
    if not config.data.store:
        return run.below(DATA)
    url = _tokens_of_copied_sweep(run, config.data.store) or config.data.store
    return open_store(url, run.retry_seconds)


def _tokens_of_copied_sweep(run: Store, configured_url: str) -> str | None:
    """If `run` is an arm of a sweep that was copied, returns the URL of the copy's tokens.

    An arm's `data.store` is an absolute URL, so after a copy it still points into the original sweep.
    """
    sweep = enclosing_sweep(run.url)
    if not sweep or configured_url == f"{sweep}/{DATA}" or urls.basename(configured_url) != DATA:
        return None
    # Both entries are from the arm's first start, so either will do if the other is damaged.
    # They are not upgraded here, which is safe only because `run` means the same in every format.
    first = run.read_record(entry_path(0), Entry) or run.read_record(entry_path(1), Entry)
    original_sweep = enclosing_sweep(first.state.config.run) if first else None
    if configured_url != f"{original_sweep}/{DATA}":
        return None
    if not open_store(sweep, run.retry_seconds).names(SWEEP):  # The arm was copied without its sweep.
        return None
    return f"{sweep}/{DATA}"
