"""Lets users prove exact resume for themselves, on their own config, store and hardware."""

import json
import logging
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..core.config.contract import with_batch
from ..core.errors import EXIT_BAD_INPUT, EXIT_PERMANENT, BadInputError, MilepostError, TrainerError
from ..core.records import Machine, Record
from ..data.dataset.leases import SCRATCH_VARIABLE
from ..runtime.setup.target import open_target
from ..runtime.setup.trust import network_source, require_trust
from ..runtime.trainer.launchers import gpu_count
from ..storage.run import layout
from ..storage.store import Store, open_store, urls
from .inspection import metrics, status
from .training import Path

log = logging.getLogger(__name__)


class Drill(Record):
    identical: bool
    """This is true if the weights, and each step's loss, learning rate, gradient norm and tokens, all agree."""
    first_difference: int | None
    steps: int
    chunk_steps: int
    steps_lost: list[int]
    """Each number counts the steps that had to be trained again after one kill."""
    weights_sha256: str | None
    unbroken_weights_sha256: str | None
    machine: Machine | None = None
    """Both runs trained on this. On a GPU they use deterministic kernels, whatever the config says."""


def drill(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    kills: int = 3,
    chunk_steps: int = 5,
    seed: int | None = None,
    scratch: Path | None = None,
) -> Drill:
    """Trains a short copy of `target` twice: once unbroken, and once with `kills` SIGKILLs at random moments.

    Both are made in a new folder under `scratch`, which may be in a bucket, and deleted afterwards.
    """
    from ..flows.server import prefect_server

    if kills < 1 or chunk_steps < 1:
        raise BadInputError("A drill needs at least one kill, and one step a chunk.", "Give positive numbers.")
    opened, chance = open_target(os.fspath(target), overrides or {}), random.Random(seed)
    if opened.config.model.factory and not opened.names_own_code:
        require_trust(opened.store.url, trust_code=False)
    if opened.config.model.transformers:
        network_source(opened, trust_code=False, will_run=True)
    steps = 2 * chunk_steps * (kills + 2)
    with _scratch(scratch) as place, prefect_server() as api_url:
        settings = with_batch(opened.config).model_dump(mode="json")
        settings["train"] |= {"steps": steps, "tokens": None, "epochs": None, "words": None}
        settings["train"]["schedule"] |= {"anneal": None, "warmup_steps": chunk_steps, "warmup_ratio": None}
        if opened.chooses_seq_len:
            settings["train"]["seq_len"] = "auto"
        settings["evaluate"] = {"tokens": settings["train"]["batch_tokens"]}
        if gpu_count(hardware := opened.config.hardware):
            # Only these kernels repeat exactly, and a real run compiles where one this short would not.
            settings["hardware"] |= {"deterministic": True, "compile": hardware.compile is not False}
        settings["keep"], settings["log"] = {}, {"every_seconds": 0, "format": "json"}
        prepared = opened.head.state and opened.head.state.plan
        own_data = layout.data_store(opened.store, opened.config).url
        settings["data"]["store"] = own_data if prepared or opened.config.data.store else f"{place.url}/data"
        for name, chunk in (("unbroken", steps), ("killed", chunk_steps)):
            run = {"run": f"{place.url}/{name}", "chunk": settings["chunk"] | {"steps": chunk}}
            place.write(f"{name}.json", json.dumps(settings | run).encode())

        log.info("Training %d steps unbroken.", steps)
        _train(f"{place.url}/unbroken.json", api_url, kill_after_step=None, delay=0)
        killed, unbroken, lost = f"{place.url}/killed", f"{place.url}/unbroken", []
        step_seconds = min(row.seconds for row in metrics(unbroken))
        committed = 0
        for number in range(1, kills + 1):
            moment = min(steps, committed + chance.randint(1, 2 * chunk_steps))
            reached = _train(f"{killed}.json", api_url, moment, delay=chance.random() * step_seconds * 2)
            committed = status(killed).step
            lost.append(max(0, reached - committed))
            log.info("Kill %d of %d came after step %d, with step %d committed.", number, kills, reached, committed)
            if committed == steps:
                break
        _train(f"{killed}.json", api_url, kill_after_step=None, delay=0)
        return _compare(killed, unbroken, steps, chunk_steps, lost)


def _train(config: str, api_url: str, kill_after_step: int | None, delay: float) -> int:
    """Returns the last step that it reported."""
    command = [sys.executable, "-P", "-m", "milepost.cli.main", "train", config, "--trust-code"]
    environment = os.environ | {"PREFECT_API_URL": api_url, SCRATCH_VARIABLE: urls.parent(config)}
    reached, killed, lines = 0, False, []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                try:
                    record = json.loads(line)
                    reached = record.get("step", reached)
                    lines += [f"{record['message']}\n"] * (record["level"] == "error")
                except (ValueError, AttributeError, KeyError):
                    lines.append(line)
                if kill_after_step and reached >= kill_after_step and not killed:
                    time.sleep(delay)
                    os.killpg(process.pid, signal.SIGKILL)
                    killed = True
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode and not killed:
        kind = {EXIT_BAD_INPUT: BadInputError, EXIT_PERMANENT: MilepostError}.get(process.returncode, TrainerError)
        raise kind(f"The drill's run failed:\n{''.join(lines[-20:]).rstrip()}", "Mend that, then drill again.")
    return reached


def _compare(killed: str, unbroken: str, steps: int, chunk_steps: int, lost: list[int]) -> Drill:
    exact = {"loss", "lr", "grad_norm", "tokens"}
    pairs = zip(metrics(killed), metrics(unbroken), strict=True)
    first = next((a.step for a, b in pairs if a.model_dump(include=exact) != b.model_dump(include=exact)), None)
    ended = status(killed)
    weights, unbroken_weights = ended.weights_sha256, status(unbroken).weights_sha256
    return Drill(
        identical=first is None and weights == unbroken_weights,
        first_difference=first,
        steps=steps,
        chunk_steps=chunk_steps,
        steps_lost=lost,
        weights_sha256=weights,
        unbroken_weights_sha256=unbroken_weights,
        machine=ended.machine,
    )


@contextmanager
def _scratch(parent: Path | None) -> Iterator[Store]:
    above, name = (open_store(os.fspath(parent or tempfile.gettempdir())), f"milepost-drill-{secrets.token_hex(8)}")
    try:
        yield open_store(f"{above.url}/{name}")
    finally:
        above.delete_folder(name)
