"""The share of a spot machine's time that ends up in committed steps.

    python benchmarks/goodput.py simulate
    python benchmarks/goodput.py overlap s3://BUCKET
    python benchmarks/goodput.py real s3://BUCKET [--overlap] [--notice SECONDS]

`real` and `overlap` put a slow link before AWS_ENDPOINT_URL, which must be plain HTTP.
"""

import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import cyclopts
from goodput_model import Seconds, simulate
from measuring import MILEPOST, TINY, prefect_running, run_measured, scratch, write_config

from milepost import api
from milepost.monitoring import goodput
from milepost.runtime.session import loop
from milepost.storage.run.ledger import open_run
from milepost.storage.run.state import RunState
from milepost.storage.store import open_store

app = cyclopts.App(help=__doc__)

ENDLESS = {"train.steps": 10**9, "train.schedule.name": "constant", "hardware": {"threads": 1, "compile": False}}
SMALL = TINY | ENDLESS | {"model": {"size": "nano"}, "train.seq_len": 128, "train.batch_tokens": 1024}
LINK_BYTES_PER_SECOND = 2e6
SCALE = 20
"""The real runs are this many times quicker than life, and so are the policy's own bounds."""

# These are a checkpoint's gigabytes, and the seconds of a step and of an evaluation. They are assumed, not measured.
SIZES = {"126M": (1.2, 0.3, 1.0), "1.3B": (10.7, 10.0, 7.0), "3B": (25.0, 23.0, 16.0)}
START_SECONDS, COPY_BYTES_PER_SECOND = 120, 2e9
POLICIES: dict[str, tuple[dict[str, Any], float]] = {
    "500 steps or 10 minutes": ({"steps": 500, "minutes": 10}, 0),
    "`auto`": ({}, 0),
    "With overlap": ({"overlap": True}, 0),
    "With a notice": ({}, 120),
    "With both": ({"overlap": True}, 120),
}


def state_of(run: object) -> RunState:
    return open_run(open_store(str(run), retry_seconds=60))[1]


def with_chunk(state: RunState, settings: dict[str, Any]) -> RunState:
    chunk = state.config.chunk.model_copy(update=settings)
    return state.replace(config=state.config.model_copy(update={"chunk": chunk}))


def lives(count: int, mean: float, seed: int) -> list[float]:
    chance = random.Random(seed)
    return [chance.expovariate(1 / mean) for _ in range(count)]


@app.command(name="simulate")
def simulate_sizes(*, hours: float = 4, machines: int = 300) -> None:
    """The sizes that need a GPU, on machines whose lives are exponential with a mean of `hours`."""
    with tempfile.TemporaryDirectory() as folder, prefect_running():
        api.prepare(write_config(Path(folder), TINY | ENDLESS))
        state = state_of(f"{folder}/run")
    drawn = lives(machines, 3600 * hours, seed=0)
    print(f"| Simulated | {' | '.join(POLICIES)} |\n|{'---|' * (len(POLICIES) + 1)}")
    for name, (gigabytes, step, evaluation) in SIZES.items():
        for megabytes in (100, 500):
            upload, copy = 1000 * gigabytes / megabytes, 1e9 * gigabytes / COPY_BYTES_PER_SECOND
            seconds, spans = Seconds(step, upload, copy, evaluation), [(START_SECONDS + upload, it) for it in drawn]
            shares = [simulate(with_chunk(state, chunk), seconds, spans, notice) for chunk, notice in POLICIES.values()]
            print(f"| {name} at {megabytes} MB/s | {' | '.join(f'{share:.1%}' for share in shares)} |")


@contextmanager
def slow_link() -> Iterator[None]:
    """Points this process and its children at a relay, whose connections share one rate in each direction."""
    server, free_at, lock = urlsplit(os.environ["AWS_ENDPOINT_URL"]), [0.0, 0.0], threading.Lock()

    def pass_on(source: socket.socket, sink: socket.socket, direction: int) -> None:
        with suppress(OSError):
            while data := source.recv(16_384):
                with lock:
                    due = max(free_at[direction], time.monotonic()) + len(data) / LINK_BYTES_PER_SECOND
                    free_at[direction] = due
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection((server.hostname, server.port or 80))
                for direction, (source, sink) in enumerate((pair, pair[::-1])):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    threading.Thread(target=pass_on, args=(source, sink, direction), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        with patch.dict(os.environ, AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}"):
            yield


@app.command
def overlap(url: str, *, chunks: int = 6) -> None:
    """The time that training waits for uploads, with and without `chunk.overlap`."""
    waits = []
    with scratch(url) as place, tempfile.TemporaryDirectory() as folder, slow_link():
        for overlaps in (False, True):
            chunk = {"run": f"{place.url}/{overlaps}", "chunk": {"minutes": 0.1, "overlap": overlaps}}
            config = write_config(Path(folder), SMALL | chunk)
            run_measured([*MILEPOST, "train", config, "--stop-after-chunks", chunks])
            waits.append(api.status(config).seconds.saving)
    print(f"Training waited {waits[0]:.1f} s, and {waits[1]:.1f} s with overlap: {waits[1] / waits[0]:.2f} of it.")


def scale_the_policy() -> None:
    """Young and Daly's rule is the same at any scale. Only its prior and its bounds are in seconds."""
    for module, names in (
        (goodput, ("SHORTEST_SECONDS", "LONGEST_SECONDS", "PRIOR_LIFE_SECONDS")),
        (loop, ("FIRST_SECONDS_AFTER_A_KILL",)),
    ):
        for name in names:
            setattr(module, name, getattr(module, name) / SCALE)


@app.command(show=False)
def machine(config: str) -> None:
    """Trains as `milepost train` does, at the benchmark's scale, and prints the time at which each step began."""

    def note(event: api.Event) -> None:
        if isinstance(event, api.Stepped):
            print(time.time() - event.row.seconds, flush=True)

    scale_the_policy()
    api.train(config, subscribers=[note])


def live(config: Path, life: float, notice: float) -> float:
    """Runs one machine until it is taken away. Returns the seconds before its first step."""
    with tempfile.TemporaryFile("w+") as output:
        born, command = time.time(), [sys.executable, __file__, "machine", str(config)]
        with subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, start_new_session=True) as process:
            for number, moment in ((signal.SIGTERM, life - notice), (signal.SIGKILL, life))[not notice :]:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(born + moment - time.time())
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)
        output.seek(0)
        return float(output.readline() or "inf") - born


@app.command
def real(
    url: str, *, overlap: bool = False, notice: float = 0, machines: int = 6, life: float = 60, seed: int = 0
) -> None:
    """A real run under random preemptions, beside the simulation of the same lives.

    The simulation gets the costs of four chunks before them. It also gets each machine's real start-up time, which
    varies by seconds, enough to decide whether a chunk is committed.
    """
    scale_the_policy()
    drawn = lives(machines, life, seed)
    with scratch(url) as place, tempfile.TemporaryDirectory() as folder, slow_link():
        config = write_config(Path(folder), SMALL | {"run": f"{place.url}/run", "chunk.overlap": overlap})
        run_measured([*MILEPOST, "train", config, "--set", "chunk.minutes=0.1", "--stop-after-chunks", 4])
        before = with_chunk(state_of(f"{place.url}/run"), {"minutes": "auto"})
        step = statistics.median(row.seconds for row in api.metrics(config))
        starts = [live(config, each, notice) for each in drawn]
        committed = state_of(f"{place.url}/run").time.steps - before.time.steps
    seconds = Seconds(step, before.upload_seconds, before.snapshot_seconds or 0, before.evaluation_seconds)
    predicted = simulate(before, seconds, list(zip(starts, drawn, strict=True)), notice)
    print("Start-up:", ", ".join(f"{start:.0f} of {each:.0f} s" for start, each in zip(starts, drawn, strict=True)))
    print(f"{seconds}\nReal: {committed / sum(drawn):.1%}. Simulated: {predicted:.1%}.")


if __name__ == "__main__":
    app()
