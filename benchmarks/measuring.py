"""What the benchmarks share: running a command under watch, and writing a config."""

import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from milepost.core.config.loading import nest
from milepost.storage.store import Store, open_store

MILEPOST = [sys.executable, "-P", "-m", "milepost.cli.main"]
TINY = {
    "tokenizer": "bytes",
    "model": {"layers": 1, "hidden": 32, "heads": 2, "ffn": 64},
    "train.seq_len": 32,
    "train.batch_tokens": 32,
    "evaluate.tokens": 32,
}

_SAMPLE_SECONDS = 0.2


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int
    """The sum of the peak resident memory of the command and of each descendant that lives at the same time."""
    output: str
    log: str


def run_measured(command: Sequence[object], *, keep_output: bool = True) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)), stdout=output if keep_output else subprocess.DEVNULL, stderr=log
        )
        ended = threading.Event()
        threading.Thread(target=lambda: (process.wait(), ended.set())).start()
        while not ended.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess, OSError):
                peak = max(peak, sum(map(_peak_bytes, (process, *process.children(recursive=True)))))
        seconds = time.perf_counter() - started
        output.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-4000:]}")
        return Finished(seconds, peak, output.read(), log.read())


def _peak_bytes(process: psutil.Process) -> int:
    """Linux remembers a peak that falls between two samples."""
    if sys.platform != "linux":
        return process.memory_info().rss
    peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
    return 1024 * int(peak[0]) if peak else 0


def write_config(folder: Path, settings: Mapping[str, Any]) -> Path:
    """Unless the settings name others, the run is beside it and its text is Python's language reference."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "text.txt").write_text("\n".join(topics.values()), "utf-8")
    settings = nest({"run": "run", "data.train": "text.txt", **settings})
    (folder / "config.json").write_text(json.dumps(settings, default=str))
    return folder / "config.json"


@contextmanager
def prefect_running() -> Iterator[None]:
    """For this process and the commands that it starts."""
    from milepost.flows.server import prefect_server

    with prefect_server() as url, patch.dict(os.environ, PREFECT_API_URL=url):
        yield


@contextmanager
def scratch(url: str) -> Iterator[Store]:
    """A new folder under `url`, which is deleted afterwards. Prefect is running meanwhile."""
    above, name = open_store(url, retry_seconds=60), secrets.token_hex(8)
    try:
        with prefect_running():
            yield open_store(f"{above.url}/{name}", retry_seconds=60)
    finally:
        above.delete_folder(name)


def spread(values: Sequence[float], style: str = ".2f") -> str:
    """The median, and the range."""
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
