import errno
import re
import shlex
import time
from multiprocessing.connection import wait
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from milepost import api
from milepost.core.errors import OutOfMemoryError
from milepost.model.training.optimizer import Optimizer
from milepost.runtime.trainer.protocol import Loaded
from milepost.runtime.trainer.worker import Worker
from milepost.storage.store import folder
from milepost.storage.store.backend import TransientError
from support.networks import trainer_for
from support.poison import poisoned
from support.runs import entries_of, garbage_in, result_of, unbroken, write_config
from support.stores import S3Server
from support.trainer_faults import Fault


@pytest.mark.parametrize(
    ("fault", "cause"),
    [({"kind": "crash", "step": 10}, "crashed with exit code 3"), ({"kind": "crash in upload"}, "crashed")],
)
def test_a_crashed_trainer_is_retried_from_the_last_commit(real_trainer, tmp_path, monkeypatch, fault, cause):
    Fault(tmp_path, times=1, **fault).install(monkeypatch)
    api.train(config := write_config(tmp_path, {"chunk.steps": 7}))
    (entry,) = [entry for entry in entries_of(tmp_path / "run") if entry.kind == "fault"]
    assert cause in entry.note
    assert result_of(config) == unbroken()
    assert garbage_in(tmp_path / "run") == []


def test_a_hung_trainer_is_killed_and_retried(real_trainer, tmp_path, monkeypatch):
    fault = Fault(tmp_path, "wait", step=10, times=1).install(monkeypatch)
    config = write_config(tmp_path, {"chunk.steps": 7, "chunk.stall_minutes": 3})

    hung = []

    def without_retries(connections, seconds):
        if fault.strikes and not hung:
            hung.extend(connections)
        return wait(connections, 0 if connections == hung else seconds)  # its three minutes pass at once

    with patch("milepost.runtime.trainer.client.wait", without_retries):
        api.train(config)
    (entry,) = [entry for entry in entries_of(tmp_path / "run") if entry.kind == "fault"]
    assert "no progress for 3m00s" in entry.note
    assert result_of(config) == unbroken()


def test_retries_are_bounded(real_trainer, tmp_path, monkeypatch):
    fault = Fault(tmp_path, "crash", step=10).install(monkeypatch)
    with pytest.raises(api.MilepostError, match="crashed") as caught:
        api.train(config := write_config(tmp_path, {"chunk.steps": 7, "chunk.retries": 1}))
    status = api.status(config)
    assert (fault.strikes, status.state, status.step) == (2, "failed", 7)
    assert "crashed with exit code 3" in status.error
    assert caught.value.exit_code == 3


def test_running_out_of_memory_halves_an_automatic_micro_batch(real_trainer, tmp_path, monkeypatch):
    Fault(tmp_path, "out of memory").install(monkeypatch)
    outcome = api.train(write_config(tmp_path, {"train.batch_tokens": 64, "chunk.retries": 0}))
    assert (outcome.reason, outcome.status.machine.micro_batch_rows) == ("complete", 1)


def test_fallbacks_come_to_an_end_when_loading_runs_out_of_memory_too(quick, tmp_path):
    config, full = write_config(tmp_path, {"chunk.retries": 1}), OutOfMemoryError("It is full.", "")
    with (
        patch.object(Worker, "handle", side_effect=[Loaded(trainer_for().machine, 1), *[full] * 20]),
        pytest.raises(api.MilepostError, match=r"It is full.\n.*used up its retries"),
    ):
        api.train(config)
    tried = [entry.state.fallback for entry in entries_of(tmp_path / "run") if entry.kind == "fault"]
    assert [(it.micro_batch_rows, it.activation_checkpointing) for it in tried] == [
        (2, False),
        (1, False),
        *[(0, True)] * 2,
    ]


@pytest.mark.skipif(not S3Server.is_minio, reason="needs MinIO on PATH: moto forgets its files")
def test_a_store_that_restarts_during_an_upload_costs_no_step(start, tmp_path, monkeypatch):
    (tmp_path / "s3").mkdir()
    with S3Server(tmp_path / "s3") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        fault, run = Fault(tmp_path, "wait in upload", times=1), f"s3://{server.bucket}/run"
        config = write_config(tmp_path, {"chunk.steps": 20, "chunk.outage_minutes": 4}, run=run)
        command = start("train", config, env=fault.env)
        fault.await_strike(command)
        server.kill()
        fault.go()
        command.await_log("does not answer")
        server.start()
        assert command.result().code == 0
        assert re.findall(r"Step (\d+)/40", command.log) == [str(step) for step in range(1, 41)]
        assert result_of(run) == unbroken()


@pytest.mark.slow
def test_a_full_disk_fails_clearly_and_loses_no_commit(cli, tmp_path):
    config, write = write_config(tmp_path, {"chunk.steps": 7}), folder._write_new
    cli("train", config, "--stop-after-chunks", 1)

    def room_for_small_files(path, data):
        if len(data) > 50_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with patch.object(folder, "_write_new", room_for_small_files):
        result = cli("train", config)
    assert (result.code, api.status(config).state, api.status(config).step) == (1, "failed", 7)
    assert "is full" in result.err
    assert cli("train", config).code == 0
    assert result_of(config) == unbroken()


@pytest.mark.slow
def test_a_non_finite_step_is_skipped_and_logged_and_replays_exactly(cli, tmp_path):
    whole, cut = write_config(tmp_path / "whole"), write_config(tmp_path / "cut", {"chunk.steps": 1, "keep.last": 40})
    with poisoned(whole, [12, 13]):
        assert "Step 12 was skipped: non-finite loss" in cli("train", whole).err
        cli("train", cut, "--stop-after-steps", 12)
        cli("train", cut)
    assert result_of(whole) == result_of(cut)
    assert [(row.step, row.loss) for row in api.metrics(cut) if row.skipped] == [(12, None), (13, None)]
    weights = {kept.step: kept.weights_sha256 for kept in entries_of(tmp_path / "cut/run")[-1].state.checkpoints}
    assert weights[10] != weights[11] == weights[12] == weights[13] != weights[14]


@pytest.mark.parametrize("first_bad", [2, 10])
@pytest.mark.slow
def test_lasting_divergence_fails_with_the_command_that_gets_past_it(cli, tmp_path, first_bad):
    config = write_config(tmp_path, {"chunk.steps": 7, "train.max_skipped_steps": 3})
    with poisoned(config, range(first_bad, first_bad + 3)):
        next_good = api.batch(config, first_bad + 3).rows
        failure, committed = cli("train", config), first_bad // 7 * 7
        assert (failure.code, api.status(config).state, api.status(config).step) == (3, "failed", committed)
        assert cli(*shlex.split(re.search("milepost (rollback .*)", failure.err)[1])).code == 0
        assert api.status(config).state == "paused"
        assert cli("train", config).code == 0
    assert api.batch(config, committed + 1).rows == next_good
    assert not any(row.skipped for row in api.metrics(config))


def test_weights_that_are_not_finite_are_never_committed(cli, tmp_path):
    config, step = write_config(tmp_path, {"chunk.steps": 1}), Optimizer.step
    cli("train", config, "--stop-after-steps", 3)

    def overflowing(optimizer, *arguments):
        step(optimizer, *arguments)
        next(iter(optimizer.state.values())).fill_(torch.inf)

    with patch.object(Optimizer, "step", overflowing):
        assert "is no longer finite" in cli("train", config).err
    assert api.status(config).step == 3
    assert garbage_in(tmp_path / "run") == []


@pytest.mark.parametrize("command", ["evaluate", "export", "verify", "init_from"])
@pytest.mark.slow
def test_a_download_outlasts_an_outage(quick, tmp_path, monkeypatch, command):
    api.train(config := write_config(tmp_path), stop_after_steps=1)
    now, failures, read = [time.monotonic()], [TransientError("gone")] * 2, folder.Folder.read

    def flaky(backend, path, *stretch):
        if "weights" in path and failures:
            now[0] += 10  # The first contact retries for less than this, and the run for more than twice it.
            raise failures.pop()
        return read(backend, path, *stretch)

    monkeypatch.setattr(folder.Folder, "read", flaky)
    monkeypatch.setattr("tenacity.time", SimpleNamespace(monotonic=lambda: now[0]))
    if command == "init_from":
        api.train(config, {"run": str(tmp_path / "next"), "init_from": f"{tmp_path}/run@1"}, stop_after_steps=1)
    else:
        getattr(api, command)(config, *[tmp_path / "exported"] * (command == "export"))
    assert failures == []
