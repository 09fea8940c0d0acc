import threading
from unittest.mock import patch

import pytest

from milepost import api
from milepost.monitoring.cost import overhead, spent
from milepost.runtime.session.opening import NotResumableError, open_session
from milepost.runtime.session.stop import Stop
from milepost.runtime.setup.request import Request
from milepost.storage.run import control
from milepost.storage.run.accounts import TimeSpent
from milepost.storage.store.folder import Folder
from support.oversight import killed_holder
from support.runs import copy_files, entries_of, files_of, flip_a_byte, garbage_in, result_of, unbroken, write_config


def test_list_finds_runs_at_any_depth_and_a_damaged_one_hides_none(cli, tmp_path, place):
    api.train(write_config(tmp_path, {"chunk.steps": 10, "data.store": f"{place}/tokens"}), stop_after_steps=20)
    for name in ("a", "deep/er/b\x1b[2J", "a/inner", "torn", "half"):
        copy_files(tmp_path / "run", f"{place}/{name}", keep=lambda path: name != "half" or "01.json" not in path)  # noqa: B023
    for path in files_of(f"{place}/torn", "ledger/"):
        flip_a_byte(f"{place}/torn", path)
    found = {run["run"].removeprefix(f"{place}/"): run for run in cli("list", place, "--json").json}
    states = {"a": "stopped", "a/inner": "stopped", "deep/er/b\x1b[2J": "stopped", "half": "damaged", "torn": "damaged"}
    assert {name: run["state"] for name, run in found.items()} == states
    assert found["a"] == cli("status", f"{place}/a", "--json").json | {"bytes": None}
    table = cli("list", place).out
    assert table.splitlines()[1].split()[:4] == ["a", "stopped", "20/40", "50%"]
    assert ("incomplete copy" in table, "\x1b" in table) == (True, False)
    assert [run.run for run in api.list_runs(f"{place}/a/inner")] == [f"{place}/a/inner"]


def test_list_enters_no_checkpoints_or_data_and_follows_no_loop(cli, tmp_path):
    api.train(write_config(tmp_path, {"data.store": "tokens"}))
    api.train(write_config(tmp_path, run="own"))
    (tmp_path / "loop").symlink_to(tmp_path)
    with patch.object(Folder, "names", autospec=True, side_effect=Folder.names) as names:
        assert len(api.list_runs(tmp_path)) == 2
    assert {call.args[1] for call in names.call_args_list} == {"", "own", "run", "tokens", "own/ledger", "run/ledger"}
    assert cli("list", tmp_path / "absent").code == 2
    assert cli("list", tmp_path / "tokens").out.startswith("There is no run")


def test_a_run_is_paused_by_a_process_that_shares_only_its_bucket(start, bucket, tmp_path):
    settings = {"train.steps": 100_000, "chunk.steps": 100_000, "log.every_seconds": 1}
    (holder := start("train", write_config(tmp_path, settings, run=bucket))).await_log("Step 1/")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    alone = {"PREFECT_API_URL": None, "HOME": str(elsewhere), "PREFECT_HOME": str(elsewhere), "MILEPOST_CACHE": None}
    paused = start("pause", bucket, "--wait", "--json", env=alone, cwd=elsewhere).result().json
    assert (holder.result().code, paused["state"], paused["seconds"]["redone"]) == (0, "paused", 0)
    assert "Asked to pause" in holder.log
    assert [row.step for row in api.metrics(bucket)] == list(range(1, paused["step"] + 1))
    assert start("train", bucket, "--stop-after-steps", 2, "--json").result().json["step"] == paused["step"] + 2


def test_a_pause_loses_no_step_and_does_not_stop_the_next_start(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(control, "BEAT_SECONDS", 0.02)
    config, trained = write_config(tmp_path), []

    def ask(event):
        if isinstance(event, api.Stepped):
            trained.append(event.row.step)
            if event.row.step == 7:
                assert api.pause(config).pause_asked
                assert heard.wait(60)

    heard, real = threading.Event(), Stop.pause
    with patch.object(Stop, "pause", lambda stop: (real(stop), heard.set())):
        outcome = api.train(config, subscribers=[ask])
    assert (outcome.reason, outcome.status.state, outcome.status.step) == ("paused", "paused", trained[-1])
    assert trained[-1] < 40
    assert api.train(config).reason == "complete"
    assert (result_of(config), garbage_in(tmp_path / "run")) == (unbroken(), [])


def test_a_request_that_comes_as_the_holder_leaves_still_pauses(quick, tmp_path):
    config = write_config(tmp_path)
    api.train(config, stop_after_steps=3, subscribers=[lambda it: isinstance(it, api.Evaluated) and api.pause(config)])
    assert entries_of(tmp_path / "run")[-1].state.phase == "paused"


@pytest.mark.parametrize("holder", ["none", "dead", "dies before it hears"])
@pytest.mark.slow
def test_a_run_that_nobody_holds_is_paused_for_schedules_alone(cli, tmp_path, holder):
    api.train(config := write_config(tmp_path), stop_after_steps=5)
    if holder != "none":
        with killed_holder(tmp_path / "run"):
            assert holder == "dead" or cli("pause", config).out.startswith("Asked process")
    assert holder == "dies before it hears" or cli("pause", config).out.startswith("Paused at step 5.")
    assert api.status(config).state == api.list_runs(tmp_path)[0].state == "paused"
    with pytest.raises(NotResumableError), open_session(Request(target=str(config), purpose="continue")):
        pass
    assert api.prepare(config).status.state == "paused"
    assert api.train(config).reason == "complete"
    before = files_of(tmp_path / "run")
    assert ("nothing to pause" in cli("pause", config).out, files_of(tmp_path / "run")) == (True, before)


def test_each_machine_is_charged_at_its_own_price(cli, tmp_path):
    config, totals = write_config(tmp_path), [0.0]
    for price in (None, 3600, 7200):
        totals.append(api.train(config, {"hardware.price_per_hour": price}, stop_after_steps=5).status.seconds.total)
    status = cli("status", config, "--json").json
    assert status["cost"] == pytest.approx((totals[2] - totals[1]) + 2 * (totals[3] - totals[2]))
    assert (status["unpriced_seconds"], status["cost_of_preemptions"]) == (pytest.approx(totals[1], abs=0.01), 0)
    assert "so far, of which preemptions wasted 0%." in cli("status", config).out


def test_a_preemption_wastes_the_lost_steps_at_the_old_price_and_the_next_start_at_the_new(quick, tmp_path):
    api.train(config := write_config(tmp_path, {"hardware.price_per_hour": 3600}), stop_after_steps=5)
    max((tmp_path / "run/ledger").iterdir()).unlink()  # A kill just before the release leaves it so.
    before = api.status(config)
    with patch.object(
        control, "last_heartbeat", return_value=control.Heartbeat(count=1, step=9, uncommitted_seconds=100)
    ):
        after = api.train(config, {"hardware.price_per_hour": 7200}, take_over=True).status
    assert after.cost_of_preemptions == pytest.approx(100 + 2 * (after.seconds.start_up - before.seconds.start_up))
    assert after.cost - before.cost == pytest.approx(100 + 2 * (after.seconds.total - before.seconds.total - 100))


def test_the_time_left_counts_the_overheads_that_come_again(quick, tmp_path):
    events = []
    api.train(config := write_config(tmp_path), stop_after_steps=10, subscribers=[events.append])
    state, rows = entries_of(tmp_path / "run")[-1].state, list(api.metrics(config))
    usual = sorted(row.seconds for row in rows)[4:6]
    assert usual[0] <= api.status(config).seconds_left / 30 / (1 + overhead(state)) <= usual[1]
    assert any(isinstance(event, api.Paced) and event.overhead > 0 for event in events)
    state = state.replace(starts=2, time=TimeSpent(steps=1000, start_up=60, preparation=9999, saving=150, redone=1000))
    assert overhead(spent(state, preempted=True, redone=20)) == pytest.approx((30 + 150 + 20) / 2000)
    unprepared = spent(state.replace(plan=None), preempted=True, start_up=3600)
    assert (overhead(unprepared), unprepared.spending.preempted_seconds) == (overhead(state), 0)
    assert api.train(config).status.seconds_left == 0


def test_status_counts_the_runs_own_bytes(quick, tmp_path, place):
    api.train(write_config(tmp_path, run=place))
    size = sum(map(len, files_of(place).values()))
    copy_files(tmp_path, f"{place}/notes", keep=lambda path: path == "config.yaml")
    assert api.status(place).bytes == size
