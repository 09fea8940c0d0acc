"""Kills a short copy of a run at random moments, and compares it with a copy that was never killed.

Both copies are trained by the real `milepost train`, in child processes, and the kills are SIGKILLs. They keep the
user's model, data and hardware, and differ from the user's run in their length and in what a short run needs to be
comparable. The catch is on a GPU, where both use deterministic kernels whatever the config says.
"""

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core.config.contract import with_batch
from ..core.config.loading import Settings
from ..core.config.recipe import LIMIT_KEYS
from ..core.errors import EXIT_BAD_INPUT, EXIT_PERMANENT, BadInputError, MilepostError, TrainerError
from ..core.records import Machine, Record, StepRow
from ..data.dataset.leases import SCRATCH_VARIABLE
from ..monitoring.alerts import NOTIFY_VARIABLE
from ..monitoring.status import Status, status_of
from ..storage.run import history, layout
from ..storage.run.ledger import open_run
from ..storage.store import Store, open_store, urls
from .setup.target import Target, run_of
from .setup.trust import network_source, require_trust
from .trainer.launchers import gpu_count

log = logging.getLogger(__name__)

# These must agree at every step. Timings never do.
_EXACT_METRICS = {"loss", "lr", "grad_norm", "tokens"}
# The end of a failed run's output holds its error.
_ERROR_LINES_SHOWN = 20
_ERROR_BY_EXIT_CODE = {EXIT_BAD_INPUT: BadInputError, EXIT_PERMANENT: MilepostError}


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


def require_trusted_code(target: Target) -> None:
    """The copies are trained with --trust-code, so code that the user has not vouched for is refused here."""
    if target.config.model.factory and not target.factory_is_in_own_config:
        require_trust(target.store.url, trust_code=False)
    if target.config.model.transformers:
        network_source(target, trust_code=False, will_run=True)


@contextmanager
def scratch_folder(parent_url: str | None) -> Iterator[Store]:
    parent = open_store(parent_url or tempfile.gettempdir())
    name = f"milepost-drill-{secrets.token_hex(8)}"
    try:
        yield open_store(f"{parent.url}/{name}")
    finally:
        parent.delete_folder(name)


def run_drill(
    target: Target, folder: Store, api_url: str, *, kills: int, chunk_steps: int, chance: random.Random
) -> Drill:
    # Each kill comes within two chunks of the last commit, so that a run of this length has steps left after the last.
    steps = 2 * chunk_steps * (kills + 2)
    settings = _settings_of_copy(target, folder, steps, chunk_steps)
    unbroken = _write_config(folder, "unbroken", settings, chunk_steps=steps)
    killed = _write_config(folder, "killed", settings, chunk_steps=chunk_steps)

    log.info("Training %d steps unbroken.", steps)
    _train(unbroken, api_url, kill_after_step=None, delay=0)
    step_seconds = min(row.seconds for row in _metrics(unbroken))

    committed = 0
    steps_lost = []
    for number in range(1, kills + 1):
        kill_after_step = min(steps, committed + chance.randint(1, 2 * chunk_steps))
        reached = _train(killed, api_url, kill_after_step, delay=chance.random() * step_seconds * 2)
        committed = _status(killed).step
        steps_lost.append(max(0, reached - committed))
        log.info("Kill %d of %d came after step %d, with step %d committed.", number, kills, reached, committed)
        if committed == steps:
            break
    _train(killed, api_url, kill_after_step=None, delay=0)
    return _compare(killed, unbroken, steps, chunk_steps, steps_lost)


def _settings_of_copy(target: Target, folder: Store, steps: int, chunk_steps: int) -> Settings:
    config = target.config
    settings = with_batch(config).model_dump(mode="json")
    settings["train"] |= dict.fromkeys(LIMIT_KEYS)  # They would let timing change the two runs.
    settings["train"] |= {"steps": steps, "tokens": None, "epochs": None, "words": None}
    settings["train"]["schedule"] |= {"anneal": None, "warmup_steps": chunk_steps, "warmup_ratio": None}
    if target.chooses_seq_len:
        settings["train"]["seq_len"] = "auto"
    settings["evaluate"] = {"tokens": settings["train"]["batch_tokens"]}
    if gpu_count(config.hardware):
        # Only these kernels repeat exactly, and a real run compiles where one this short would not.
        settings["hardware"] |= {"deterministic": True, "compile": config.hardware.compile is not False}
    settings["keep"] = {}
    settings["export"] = []  # The targets are for the real model.
    settings["log"] = {"every_seconds": 0, "format": "json"}  # `_train` reads each step from the log.

    is_prepared = target.head.state and target.head.state.plan
    if is_prepared or config.data.store:
        settings["data"]["store"] = layout.data_store(target.store, config).url
    else:
        settings["data"]["store"] = f"{folder.url}/data"
    return settings


def _write_config(folder: Store, name: str, settings: Settings, chunk_steps: int) -> str:
    """Returns the URL of the config file."""
    own = {"run": f"{folder.url}/{name}", "chunk": settings["chunk"] | {"steps": chunk_steps}}
    folder.write(f"{name}.json", json.dumps(settings | own).encode())
    return f"{folder.url}/{name}.json"


def _train(config: str, api_url: str, kill_after_step: int | None, delay: float) -> int:
    """Runs `milepost train`, and kills it `delay` seconds after that step. Returns the last step that it reported."""
    command = [sys.executable, "-P", "-m", "milepost.cli.main", "train", config, "--trust-code"]
    environment = os.environ | {"PREFECT_API_URL": api_url, SCRATCH_VARIABLE: urls.parent(config)}
    environment.pop(NOTIFY_VARIABLE, None)  # Nobody is to hear that a scratch run is complete.
    reached = 0
    killed = False
    error_lines = []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                try:
                    record = json.loads(line)
                    reached = record.get("step", reached)
                    message = record["message"]
                    if record["level"] == "error":
                        error_lines.append(f"{message}\n")
                except (ValueError, AttributeError, KeyError):
                    error_lines.append(line)  # It is no line of our log, and may be part of a traceback.
                if kill_after_step and reached >= kill_after_step and not killed:
                    time.sleep(delay)
                    os.killpg(process.pid, signal.SIGKILL)
                    killed = True
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode and not killed:
        kind = _ERROR_BY_EXIT_CODE.get(process.returncode, TrainerError)
        output = "".join(error_lines[-_ERROR_LINES_SHOWN:]).rstrip()
        raise kind(f"The drill's run failed:\n{output}", "Mend that, then drill again.")
    return reached


def _compare(killed: str, unbroken: str, steps: int, chunk_steps: int, steps_lost: list[int]) -> Drill:
    first_difference = None
    for row, expected in zip(_metrics(killed), _metrics(unbroken), strict=True):
        if row.model_dump(include=_EXACT_METRICS) != expected.model_dump(include=_EXACT_METRICS):
            first_difference = row.step
            break
    status = _status(killed)
    unbroken_weights = _status(unbroken).weights_sha256
    return Drill(
        identical=first_difference is None and status.weights_sha256 == unbroken_weights,
        first_difference=first_difference,
        steps=steps,
        chunk_steps=chunk_steps,
        steps_lost=steps_lost,
        weights_sha256=status.weights_sha256,
        unbroken_weights_sha256=unbroken_weights,
        machine=status.machine,
    )


def _status(config: str) -> Status:
    store = run_of(config)
    head, state = open_run(store)
    return status_of(store, head, state)


def _metrics(config: str) -> Iterator[StepRow]:
    store = run_of(config)
    head, _ = open_run(store)
    return history.rows_in(history.chunk_columns(store, history.metrics_files(store, head)))
