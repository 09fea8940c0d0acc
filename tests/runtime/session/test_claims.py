import errno
import os
import shutil
import signal
import time
from unittest.mock import patch

import pytest

from milepost import api
from milepost.storage.run import control, ledger
from milepost.storage.run.ledger import Writer
from milepost.storage.store import open_store, seal
from milepost.storage.store.folder import Folder
from support.crashes import after_a_kill
from support.poison import poisoned
from support.processes import wait_until
from support.quick import in_one_process
from support.runs import entries_of, files_of, garbage_in, result_of, unbroken, write_config, write_jsonl
from support.trainer_faults import Fault


def test_of_two_starters_one_trains_and_the_other_exits_75(start, tmp_path, place):
    fault, config = Fault(tmp_path, "wait", step=10), write_config(tmp_path, {"chunk.steps": 7}, run=place)
    starters = [start("train", config, env=fault.env) for _ in range(2)]
    (loser,) = wait_until(lambda: [each for each in starters if each.process.poll() is not None])
    assert loser.result().code == 75
    assert "is in use by process" in loser.log
    assert api.status(place).state in ("preparing", "running")
    fault.go()
    assert sorted(each.result().code for each in starters) == [0, 75]
    assert result_of(place) == unbroken()
    assert len({entry.writer for entry in entries_of(place)}) == 1


def test_a_frozen_holder_that_is_taken_over_wakes_up_harmless(start, tmp_path, place):
    fault = Fault(tmp_path, "wait in upload", times=1)
    holder = start("train", write_config(tmp_path, {"chunk.steps": 7}, run=place), env=fault.env)
    fault.await_strike(holder)
    holder.signal(signal.SIGSTOP, group=True)
    with in_one_process():
        api.train(place, take_over=True)
    before = files_of(place)

    fault.go()
    holder.signal(signal.SIGCONT, group=True)
    assert holder.result().code == 75
    assert "has taken over" in holder.log
    assert files_of(place) == before
    assert result_of(place) == unbroken()
    assert garbage_in(place) == []


def test_a_frozen_upload_writes_nothing_into_a_run_that_was_deleted(start, tmp_path, place):
    fault = Fault(tmp_path, "wait in upload", times=1)
    holder = start("train", write_config(tmp_path, {"chunk.steps": 7}, run=place), env=fault.env)
    fault.await_strike(holder)
    holder.signal(signal.SIGSTOP, group=True)
    with after_a_kill():  # This saves waiting for a minute of silence.
        api.delete(place, yes=True)

    fault.go()
    holder.signal(signal.SIGCONT, group=True)
    assert holder.result().code == 1
    assert "has vanished" in holder.log
    assert files_of(place) == {}


@pytest.mark.parametrize("event", [api.Surveyed, api.Prepared, api.Stepped, api.Committed])
@pytest.mark.parametrize("made_anew", [False, True])
def test_a_holder_whose_run_is_deleted_writes_nothing_there(quick, tmp_path, event, made_anew):
    config, run, left = write_config(tmp_path, {"train.steps": 4, "chunk.steps": 2}), tmp_path / "run", []

    def delete(seen):
        if isinstance(seen, event) and not left:
            with after_a_kill():
                api.delete(run, yes=True)
            if made_anew:
                api.prepare(config, {"seed": 1})
            left.append(files_of(run))

    with pytest.raises((api.StoreError, api.BusyError)):
        api.train(config, subscribers=[delete])
    assert (files_of(run), run.exists()) == (left[0], made_anew)


def test_a_write_that_was_frozen_while_the_run_was_deleted_is_taken_back(tmp_path):
    store = open_store(str(tmp_path / "run"))
    store.anchor_to(store.put("ledger/0", b"claim"))

    def frozen(folder, path, data, write=Folder.write):
        shutil.rmtree(tmp_path / "run")
        clock.return_value += 60
        write(folder, path, data)

    with (
        patch("time.time", return_value=0) as clock,
        patch.object(Folder, "write", frozen),
        pytest.raises(api.StoreError, match="has vanished"),
    ):
        store.below("data").write("tokens", b"late")
    assert files_of(tmp_path / "run") == {}


@pytest.mark.slow
def test_prepare_lifts_neither_a_failure_nor_a_pause_whether_or_not_it_succeeds(cli, tmp_path):
    with poisoned(config := write_config(tmp_path, {"chunk.steps": 5}), range(6, 20)):
        cli("train", config)
    bad = write_jsonl(tmp_path / "bad.jsonl", [f"Text {number}." for number in range(9000)])
    bad.write_text(bad.read_text() + "{broken\n")

    def prepare_in_every_way():
        before = api.status(config)
        changes = ["keep.last=4", f"data.train={bad}", f"seed={len(entries_of(tmp_path / 'run'))}"]
        assert [cli("prepare", tmp_path / "run", "--amend", "--set", change).code for change in changes] == [0, 2, 0]
        assert (api.status(config).state, api.status(config).error) == (before.state, before.error)
        return before.state

    assert prepare_in_every_way() == "failed"
    api.rollback(config)
    assert prepare_in_every_way() == "paused"


@pytest.fixture
def held_elsewhere(quick, tmp_path):
    """A half-done run, claimed a moment ago from another host."""
    api.train(write_config(tmp_path), stop_after_steps=20)
    store = open_store(str(tmp_path / "run"))
    writer = Writer(store, ledger.read_head(store))
    writer.append("claim", writer.state.replace(claim=control.claim_for(writer.token).replace(host="elsewhere")))
    return writer


def test_a_holder_on_another_host_is_left_alone_while_it_beats(held_elsewhere):
    store, beat = held_elsewhere.store, seal(control.Heartbeat(count=1, step=25, uncommitted_seconds=1))
    beats_meanwhile = patch("time.sleep", lambda _: store.write(f"heartbeats/{held_elsewhere.token}.json", beat))
    with beats_meanwhile, pytest.raises(api.BusyError, match="on elsewhere"):
        api.train(store.url)
    assert (api.status(store.url).state, api.status(store.url).live_step) == ("running", 25)


@pytest.mark.slow
def test_a_holder_that_is_silent_for_a_minute_loses_the_run(held_elsewhere, tmp_path):
    waits = []

    def time_passes(_):
        for path in (tmp_path / "run/ledger").iterdir():
            os.utime(path, (time.time() - 25 * (len(waits) + 1),) * 2)
        waits.append(api.status(tmp_path / "run").state)

    with patch("time.sleep", time_passes):
        api.train(tmp_path / "run")
    assert waits == ["running", "running", "interrupted"]
    assert result_of(tmp_path / "run") == unbroken()


def test_a_store_that_ignores_create_if_absent_is_refused_unless_accepted(cli, tmp_path):
    config = write_config(tmp_path)
    with patch.object(Folder, "create", Folder.write):
        refusal = cli("train", config)
        assert (refusal.code, files_of(tmp_path / "run")) == (2, {})
        assert "hardware.only_writer" in refusal.err
        assert cli("train", config, "--set", "hardware.only_writer=true").code == 0
    assert result_of(config) == unbroken()


def test_a_mount_without_hard_links_holds_a_run(quick, tmp_path):
    with patch("os.link", side_effect=OSError(errno.EPERM, "Operation not permitted")):
        api.train(config := write_config(tmp_path, {"chunk.steps": 7}))
    assert result_of(config) == unbroken()


def test_cleaning_up_touches_nothing_that_is_not_this_runs_own(quick, tmp_path, place):
    store = open_store(place)
    api.train(write_config(tmp_path, {"chunk.steps": 5, "keep.last": 2}, run=f"{place}/run"), stop_after_steps=5)
    (first,) = store.names("run/checkpoints")
    theirs = [f"run/checkpoints/{first}notes.txt", "run/checkpoints/mine/a", "run/heartbeats/a", "run-2/checkpoints/a"]
    for path in theirs:
        store.write(path, b"precious")
    api.train(f"{place}/run")
    assert store.names(f"run/checkpoints/{first}") == ["notes.txt"]
    assert [store.read(path) for path in theirs] == [b"precious"] * 4
