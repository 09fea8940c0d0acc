"""`chunk.overlap`. Each test holds the upload of the second chunk, steps 6 to 10, until the third is under way."""

import math
import os
import signal
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core import host
from milepost.core.errors import DivergedError, FencedError, StoreError, TrainerError
from milepost.model.training.trainer import Trainer
from milepost.runtime.trainer import checkpointing
from milepost.storage.run.ledger import Writer, open_run
from milepost.storage.store import open_store
from support.processes import wait_until
from support.runs import entries_of, garbage_in, result_of, unbroken, write_config
from support.trainer_faults import Fault

OVERLAP = {"chunk": {"steps": 5, "overlap": True}}


@contextmanager
def second_upload_held(then=lambda trainer: None, failure=None, before_step=13):
    """`then` is called before `before_step`, with that upload still unstarted."""
    real_upload, real_step, go, uploads = checkpointing.upload, Trainer.step, threading.Event(), []

    def upload(*arguments):
        uploads.append(arguments)
        if len(uploads) == 2:
            assert go.wait(60), "training waited for the upload"
            if failure:
                raise failure
        return real_upload(*arguments)

    def step(trainer, number, *arguments):
        if number == before_step and not go.is_set():
            try:
                then(trainer)
            finally:
                go.set()
        return real_step(trainer, number, *arguments)

    with patch.object(checkpointing, "upload", upload), patch.object(Trainer, "step", step):
        yield


def history(run):
    return [(entry.kind, entry.checkpoint.step) for entry in entries_of(run) if entry.checkpoint]


@pytest.mark.slow
def test_the_snapshot_is_that_of_its_step_though_training_goes_on(quick, tmp_path):
    recipe = {"train.average": {"every_steps": 2, "last_ratio": 1}, "keep.every_steps": 5}
    config, blocking = write_config(tmp_path, OVERLAP | recipe), tmp_path / "blocking"
    with second_upload_held():
        api.train(config)
    api.train(config, {"run": str(blocking), "chunk.overlap": False})
    assert history(tmp_path / "run") == [(kind, step) for step in range(5, 41, 5) for kind in ("commit", "evaluation")]
    ours, theirs = (entries_of(run)[-1].state.checkpoints for run in (tmp_path / "run", blocking))
    assert [(it.weights_sha256, it.evaluation) for it in ours] == [(it.weights_sha256, it.evaluation) for it in theirs]
    api.rollback(f"{config}@10")
    api.train(config)
    assert result_of(config) == result_of(blocking) == unbroken(recipe)
    assert api.evaluate(f"{config}@average") == api.evaluate(f"{blocking}@average")


def test_a_snapshot_is_committed_without_waiting_for_the_next_chunk(quick, tmp_path):
    real_step = Trainer.step

    def step(trainer, number, *arguments):
        if number == 14:
            wait_until(lambda: ("evaluation", 10) in history(tmp_path / "run"), seconds=60)
        return real_step(trainer, number, *arguments)

    with patch.object(Trainer, "step", step):
        assert api.train(write_config(tmp_path, OVERLAP), stop_after_chunks=3).status.step == 15


@pytest.mark.slow
def test_a_warning_commits_the_upload_and_the_steps_since(quick, tmp_path):
    config = write_config(tmp_path, OVERLAP)
    with second_upload_held(lambda _: os.kill(os.getpid(), signal.SIGTERM)):
        assert api.train(config).reason == "signal"
    assert history(tmp_path / "run")[2:] == [("commit", 10), ("evaluation", 10), ("commit", 13)]
    api.train(config)
    assert result_of(config) == unbroken()


def test_a_time_limit_commits_the_upload_and_the_steps_since(quick, tmp_path):
    config, stepped, ahead = write_config(tmp_path, OVERLAP), [], [0]
    clock = SimpleNamespace(time=lambda: time.time() + ahead[0])
    with patch("milepost.runtime.session.stop.time", clock), second_upload_held(lambda _: ahead.insert(0, 36_000)):
        outcome = api.train(config, time_limit="10h", subscribers=[stepped.append])
    assert (outcome.reason, outcome.status.step) == ("time_limit", 15)
    assert sum(isinstance(event, api.Stepped) for event in stepped) == 15


@pytest.mark.slow
def test_a_failed_upload_stops_training_and_leaves_the_commit_before(quick, tmp_path):
    config, full = write_config(tmp_path, OVERLAP), StoreError("The store is full.", "")
    with second_upload_held(failure=full), pytest.raises(StoreError, match="full"):
        api.train(config)
    assert (api.status(config).state, history(tmp_path / "run")[-1]) == ("failed", ("evaluation", 5))
    api.train(config)
    assert (result_of(config), garbage_in(tmp_path / "run")) == (unbroken(), [])


def test_an_upload_that_crashes_is_trained_again(quick, tmp_path):
    config = write_config(tmp_path, OVERLAP)
    with second_upload_held(failure=RuntimeError("crash")):
        assert api.train(config, stop_after_steps=20).status.step == 20
    assert [entry.state.step for entry in entries_of(tmp_path / "run") if entry.kind == "fault"] == [5]
    assert result_of(config)[1] == unbroken()[1][:20]


@pytest.mark.slow
def test_a_fault_in_the_next_chunk_does_not_cost_the_upload(quick, tmp_path):
    def crash(_):
        raise TrainerError("It crashed.", "")

    with second_upload_held(crash):
        api.train(config := write_config(tmp_path, OVERLAP))
    assert [entry.state.step for entry in entries_of(tmp_path / "run") if entry.kind == "fault"] == [10]
    assert result_of(config) == unbroken()


def test_a_fence_commits_nothing_and_leaves_no_upload(quick, tmp_path):
    def take_over(_):
        head, state = open_run(store := open_store(str(tmp_path / "run")))
        Writer(store, head).append("release", state.replace(claim=None))

    with second_upload_held(take_over), pytest.raises(FencedError):
        api.train(config := write_config(tmp_path, OVERLAP))
    assert (api.status(config).step, garbage_in(tmp_path / "run")) == (5, [])


def poison(trainer):
    trainer.model.weights["norm.weight"].data[0] = math.nan


def test_a_divergence_names_the_upload_that_it_let_finish(quick, tmp_path):
    config = write_config(tmp_path, OVERLAP | {"train.max_skipped_steps": 2})
    with second_upload_held(poison), pytest.raises(DivergedError, match="Step 10 is intact"):
        api.train(config)
    assert (api.status(config).step, api.verify(config).damaged) == (10, [])


def test_a_snapshot_that_is_not_finite_is_never_committed(quick, tmp_path):
    with second_upload_held(poison, before_step=10), pytest.raises(DivergedError, match="Step 5 is intact"):
        api.train(config := write_config(tmp_path, OVERLAP))
    assert (api.status(config).step, garbage_in(tmp_path / "run")) == (5, [])


@pytest.mark.slow
def test_only_the_wait_counts_as_saving(quick, tmp_path):
    """The clock jumps by an hour while the upload is held, and that hour is a step's."""
    ahead, monotonic, perf_counter = [0], time.monotonic, time.perf_counter
    with (
        patch("time.monotonic", lambda: monotonic() + ahead[0]),
        patch("time.perf_counter", lambda: perf_counter() + ahead[0]),
        second_upload_held(lambda _: ahead.insert(0, 3600)),
    ):
        seconds = api.train(write_config(tmp_path, OVERLAP)).status.seconds
    assert max(entry.state.upload_seconds for entry in entries_of(tmp_path / "run")) > 3600
    assert entries_of(tmp_path / "run")[-1].state.snapshot_seconds < 600  # The last save blocks, and leaves this.
    assert (seconds.steps > 3600, seconds.total - seconds.steps < 600) == (True, True)


@pytest.mark.slow
def test_without_the_memory_it_says_so_once_and_waits(cli, tmp_path):
    with patch.object(host, "available_bytes", return_value=1000):
        result = cli("train", config := write_config(tmp_path, OVERLAP))
    assert result.err.count("Training waits for uploads") == 1
    assert not any(entry.state.snapshot_seconds for entry in entries_of(tmp_path / "run"))
    assert result_of(config) == unbroken()


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_memory_is_that_of_the_tightest_cgroup(tmp_path, monkeypatch, membership, folder, limit, used):
    (tmp_path / "membership").write_text(f"2:cpu:/other\n{membership}\n")
    for level, most in {"job": "5000", "job/step": "max"}.items():
        (group := tmp_path / folder / level).mkdir(parents=True)
        (group / limit).write_text(most)
        (group / "memory.stat").write_text(f"{used} 2000\nfile 2900\n")
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    assert host.available_bytes() == 3000


def test_prefect_shows_two_ranks_training_during_an_upload(start, tmp_path):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    fault = Fault(tmp_path, "wait in upload", times=1)
    ranks = {"hardware.processes": 2, "hardware.parallel": "fsdp", "train.steps": 12}
    config = write_config(tmp_path, OVERLAP | ranks, run="overlapping")
    command = start("train", config, env=fault.env)
    command.await_log("Step 10/12")
    assert api.status(config).step == 0
    fault.go()
    assert command.result().code == 0
    assert start("train", config, "--set", f"run={tmp_path / 'whole'}", "--set", "chunk.steps=12").result().code == 0
    assert result_of(config) == result_of(tmp_path / "whole")

    def task_runs():
        with get_client(sync_client=True) as client:
            found = client.read_task_runs(flow_run_filter=FlowRunFilter(name={"like_": "overlapping"}))
        return sum(run.state.is_completed() for run in found) >= 12 and {run.name: run for run in found}

    runs = wait_until(task_runs)
    assert runs["train-chunk 5-10"].start_time < runs["checkpoint-upload 5"].end_time
    # Prefect links values by their addresses, and so adds other tasks, in any order, where an address is reused.
    assert runs["train-chunk 0-5"].id in {each.id for each in runs["checkpoint-upload 5"].task_inputs["chunk"]}
