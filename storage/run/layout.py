"""The names of a run's files. Whatever does not match one of these, Milepost did not write."""

import re

from ...core.config import Config
from ..store import Store, open_store

LEDGER, CHECKPOINTS, METRICS, HEARTBEATS, DATA = "ledger", "checkpoints", "metrics", "heartbeats", "data"
CONTROL, ALERTS, SCORES, TENSORBOARD = "control", "alerts", "scores", "tensorboard"
FOLDERS = {LEDGER, CHECKPOINTS, METRICS, HEARTBEATS, DATA, CONTROL, ALERTS, SCORES, TENSORBOARD}
SWEEP = "sweep"
"""A prefix that has this folder is a sweep."""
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


def data_store(run: Store, config: Config) -> Store:
    return open_store(config.data.store, run.patience) if config.data.store else run.below(DATA)
