import signal
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from milepost import api
from milepost.model.training.trainer import Trainer
from milepost.monitoring.events import Advanced, Stepped
from milepost.runtime.session import claim
from milepost.storage.run.ledger import Writer
from milepost.storage.store import Store
from support.processes import is_gone
from support.quick import in_one_process
from support.runs import entries_of, garbage_in, result_of, unbroken, write_config
from support.trainer_faults import Fault

# With nothing to end it early, a trainer that is let go needs a moment to hear of the warning.
ENDLESS = {"train.steps": 10**6, "chunk.steps": 10**6}


@pytest.mark.parametrize(
    ("warning", "group", "state"),
    [
        (signal.SIGTERM, True, "stopped"),
        (signal.SIGINT, True, "paused"),
        (signal.SIGUSR1, False, "stopped"),
        (signal.SIGUSR2, True, "stopped"),
    ],
)
def test_a_warning_commits_every_step_and_exits_75(start, tmp_path, warning, group, state):
    fault = Fault(tmp_path, "wait", step=5)
    command = start("train", config := write_config(tmp_path, ENDLESS), env=fault.env)
    fault.await_strike(command)
    children = command.children()
    command.signal(warning, group=group)
    command.await_log("finishing the step")
    fault.go()
    result = command.result()

    status = api.status(config)
    assert (result.code, status.state, status.validation_loss) == (75, state, None)
    assert status.step == result.err.count("/1000000") >= 5
    assert "Traceback" not in result.err
    assert all(map(is_gone, children))
    with in_one_process():
        api.train(config, stop_after_steps=3)
        api.train(other := write_config(tmp_path / "other", ENDLESS), stop_after_steps=status.step + 3)
    assert result_of(config) == result_of(other)
    assert all(kept.evaluation for kept in entries_of(tmp_path / "run")[-1].state.checkpoints)  # made up later


def test_a_second_ctrl_c_leaves_at_once(start, tmp_path):
    fault = Fault(tmp_path, "wait", step=10)
    command = start("train", config := write_config(tmp_path, {"chunk.steps": 7}), env=fault.env)
    fault.await_strike(command)
    trainers = command.trainers()
    command.signal(signal.SIGINT, group=True)
    command.await_log("Ctrl-C again")
    command.signal(signal.SIGINT, group=True)
    assert command.result().code == 75
    assert (api.status(config).state, api.status(config).step) == ("paused", 7)
    assert all(map(is_gone, trainers))


@pytest.mark.parametrize("stage", ["read", "tokenize", "pack"])
@pytest.mark.slow
def test_a_warning_stops_preparation(quick, tmp_path, stage):
    def warn(event):
        if isinstance(event, Advanced) and event.stage == stage:
            signal.raise_signal(signal.SIGTERM)

    outcome = api.train(config := write_config(tmp_path), subscribers=[warn])
    assert (outcome.reason, outcome.status.state, outcome.status.dataset) == ("signal", "stopped", None)
    api.train(tmp_path / "run")
    assert result_of(config) == unbroken()


@contextmanager
def virtual_time(step_seconds, upload_seconds, claim_seconds=0):
    """Time passes only in steps, uploads and claiming the run. Yields the times of the commits."""
    now, commits = [float(int(time.time()))], []

    def taking(seconds, function):
        def call(*arguments, **options):
            now[0] += seconds(*arguments)
            return function(*arguments, **options)

        return call

    with (
        patch.multiple("time", time=lambda: now[0], monotonic=lambda: now[0], perf_counter=lambda: now[0]),
        patch.object(Trainer, "step", taking(lambda *_: step_seconds, Trainer.step)),
        patch.object(Store, "put", taking(lambda _, path, __: upload_seconds * ("weights" in path), Store.put)),
        patch.object(claim, "_claim", taking(lambda *_: claim_seconds, claim._claim)),
        patch.object(Writer, "commit", taking(lambda *_: commits.append(now[0]) or 0, Writer.commit)),
    ):
        yield commits


@pytest.mark.parametrize("through", ["option", "slurm"])
@pytest.mark.slow
def test_the_last_commit_lands_shortly_before_the_time_limit(cli, tmp_path, monkeypatch, through):
    config, steps = write_config(tmp_path, {"train.steps": 400}), []
    with virtual_time(step_seconds=5, upload_seconds=40) as commits:
        limit = time.time() + 600
        if through == "slurm":
            monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(limit)))
        options = {"time_limit": "10m"} if through == "option" else {}
        outcome = api.train(config, subscribers=[lambda event: steps.append(isinstance(event, Stepped))], **options)
    assert (outcome.reason, outcome.cut_short) == ("time_limit", True)
    assert limit - 40 < commits[-1] < limit
    assert outcome.status.step == sum(steps) > 90
    assert garbage_in(tmp_path / "run") == []


@pytest.mark.parametrize(("step_seconds", "upload_seconds"), [(900, 1), (1, 900)], ids=["step", "upload"])
@pytest.mark.slow
def test_one_slow_step_or_upload_does_not_bar_later_jobs(quick, tmp_path, step_seconds, upload_seconds):
    config = write_config(tmp_path)
    with virtual_time(step_seconds, upload_seconds):
        api.train(config, stop_after_steps=1)
    with virtual_time(step_seconds=1, upload_seconds=1):
        api.train(config, time_limit="10m")
    assert result_of(config) == unbroken()


def test_a_job_that_starts_late_begins_no_upload_that_would_overrun(quick, tmp_path):
    config = write_config(tmp_path)
    with virtual_time(step_seconds=1, upload_seconds=100, claim_seconds=540):
        api.train(config, stop_after_steps=1)
        outcome = api.train(config, time_limit="10m")
    assert (outcome.reason, outcome.status.step) == ("time_limit", 1)


def test_a_limit_that_has_passed_exits_75(cli, tmp_path):
    assert cli("train", write_config(tmp_path), "--time-limit", "1s").code == 75
