"""The names of a run's files. Whatever does not match one of these, Milepost did not write."""

import re

from ...core.config import Config
from ..store import Store, open_store, urls
from .state import Entry

LEDGER, CHECKPOINTS, METRICS, HEARTBEATS, DATA = "ledger", "checkpoints", "metrics", "heartbeats", "data"
CONTROL, ALERTS, SCORES, TENSORBOARD = "control", "alerts", "scores", "tensorboard"
FOLDERS = {LEDGER, CHECKPOINTS, METRICS, HEARTBEATS, DATA, CONTROL, ALERTS, SCORES, TENSORBOARD}
SWEEP = "sweep"
"""A prefix that has this folder is a sweep."""
ARMS = "arms"
"""A sweep's runs are in this folder."""
DATA_FOLDERS = {"corpora", "datasets", "leases", "pieces", "shards", "tokenizers"}

ENTRY_NAME = re.compile(r"(\d{12})\.json")
UPLOAD_NAME = re.compile(r"(\d{12})-[0-9a-f]{12}/")
CHECKPOINT_FILE_NAME = re.compile(r"checkpoint\.json|(weights|optimizer|average)-\d{5}\.safetensors")
HEARTBEAT_NAME = re.compile(r"[0-9a-f]{32}\.(json|probe)")
PAUSE_NAME = re.compile(r"pause-[0-9a-f]{32}")


def entry_path(slot: int) -> str:
    return f"{LEDGER}/{slot:012}.json"


def checkpoint_folder(checkpoint_id: str) -> str:
    return f"{CHECKPOINTS}/{checkpoint_id}"


def metrics_path(checkpoint_id: str) -> str:
    return f"{METRICS}/{checkpoint_id}.json"


def heartbeat_path(token: str) -> str:
    return f"{HEARTBEATS}/{token}.json"


def slot_of(checkpoint_id: str) -> int:
    return int(checkpoint_id.partition("-")[0])


def sweep_around(run: str) -> str | None:
    """The URL of the sweep that `run` would be an arm of, going by its path alone."""
    root, _, folder = urls.parent(run).rpartition("/")
    return root if folder == ARMS else None


def data_store(run: Store, config: Config) -> Store:
    if not config.data.store:
        return run.below(DATA)
    return open_store(_tokens_of_copied_sweep(run, config.data.store) or config.data.store, run.patience)


def _tokens_of_copied_sweep(run: Store, named: str) -> str | None:
    """An arm names its sweep's tokens by the URL at which it began. In a copy of the sweep it uses the copy's."""
    sweep = sweep_around(run.url)
    if not sweep or named == f"{sweep}/{DATA}" or urls.basename(named) != DATA:
        return None
    # Both of these entries are from the arm's first start, so one of them may be damaged.
    first = run.read_record(entry_path(0), Entry) or run.read_record(entry_path(1), Entry)
    began_in = sweep_around(first.state.config.run) if first else None
    if named != f"{began_in}/{DATA}" or not open_store(sweep, run.patience).names(SWEEP):
        return None
    return f"{sweep}/{DATA}"
