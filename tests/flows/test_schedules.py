import threading
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
from prefect.client.schemas.schedules import CronSchedule, RRuleSchedule

from milepost import api, flows
from milepost.core.errors import BusyError, DeviceError, DivergedError, MachineError, StoreError, TrainerError
from milepost.flows.device_queue import turn
from milepost.flows.schedules import longest_gap
from milepost.runtime.session.opening import open_session
from milepost.runtime.setup.request import Request
from support.flow_runs import ask, late_ticks, run_deployment, run_tick, schedules_of, take
from support.oversight import Webhook, killed_holder, make_older
from support.processes import wait_until
from support.runs import DOCUMENTS, files_of, result_of, unbroken, write_config, write_jsonl


@pytest.fixture
def scheduled(engine, tmp_path, run):
    api.schedule(write_config(tmp_path, {"chunk.steps": 20}, run=run), cron="0 3 * * *", stop_after_chunks=1)
    return run


def is_on(run):
    [schedule] = schedules_of(run)
    return schedule.active


def test_ticks_train_a_slice_each_and_the_last_ends_the_schedule(scheduled):
    assert (run_tick(scheduled).name, api.status(scheduled).step, is_on(scheduled)) == ("Stopped", 20, True)
    assert (run_tick(scheduled).name, is_on(scheduled)) == ("Completed", False)
    assert result_of(scheduled) == unbroken()
    again = api.schedule(scheduled)
    assert (again.complete, again.active) == (True, False)


def test_a_server_that_is_busy_for_a_moment_still_has_its_schedule_switched_off(scheduled):
    send, refusals = httpx.HTTPTransport.handle_request, [httpx.Response(503, headers={"Retry-After": "0"})]

    def busy_once(transport, request):
        switching = request.method == "PATCH" and "/schedules/" in request.url.path
        return refusals.pop() if switching and refusals else send(transport, request)

    api.train(scheduled)
    with patch.object(httpx.HTTPTransport, "handle_request", busy_once):
        run_tick(scheduled)
    assert (refusals, is_on(scheduled)) == ([], False)


def test_a_tick_leaves_a_paused_run_alone(scheduled):
    with pytest.raises(KeyboardInterrupt), open_session(Request(target=scheduled)):
        raise KeyboardInterrupt
    before, state = files_of(scheduled), run_tick(scheduled)
    assert (state.name, state.is_completed(), is_on(scheduled)) == ("RunPaused", True, True)
    assert files_of(scheduled) == before


def test_a_tick_leaves_a_live_run_alone(scheduled):
    with open_session(Request(target=scheduled)):
        before, state = files_of(f"{scheduled}/ledger"), run_tick(scheduled)
        assert files_of(f"{scheduled}/ledger") == before
    assert (state.name, state.is_completed(), is_on(scheduled)) == ("RunBusy", True, True)


@pytest.mark.parametrize(
    ("error", "goes_on"),
    [
        *((kind("a", "b"), False) for kind in (DivergedError, TrainerError)),  # The second uses up its retries.
        *((kind("a", "b"), True) for kind in (StoreError, DeviceError, MachineError)),
    ],
)
def test_only_a_failure_that_will_not_pass_ends_the_schedule(scheduled, error, goes_on):
    with patch("milepost.model.training.trainer.Trainer.step", side_effect=error):
        assert run_tick(scheduled).is_failed()
    assert is_on(scheduled) == goes_on
    assert (run_tick(scheduled).name, api.status(scheduled).step) == (("Stopped", 20) if goes_on else ("RunFailed", 0))


def test_ticks_that_no_worker_took_do_not_pile_into_work(scheduled):
    ticks = late_ticks(scheduled, days=6)
    run_tick(scheduled)
    assert [ask("read_flow_run", tick.id).state_name for tick in ticks] == ["Missed"] * 5 + ["Scheduled"]
    assert (take(flows.continue_run, ticks[-1]).name, api.status(scheduled).step) == ("Missed", 20)


def test_switching_a_schedule_off_withdraws_its_late_ticks(scheduled):
    [tick] = late_ticks(scheduled, days=1)
    api.unschedule(scheduled)
    assert ask("read_flow_run", tick.id).state_name == "Missed"


def test_a_run_has_one_schedule_and_others_keep_theirs(engine, cli, tmp_path, run):
    other = f"{run}-other"
    api.schedule(write_config(tmp_path, run=other), cron="0 22 * * *", timezone="Europe/Paris")
    config = write_config(tmp_path, run=run)
    assert cli("schedule", config, "--json").json["time_limit"] == "27m"
    assert "No worker is online" in cli("schedule", run, "--every", "2h", "--time-limit", "1h").out
    [schedule] = schedules_of(run)
    assert schedule.schedule.interval == timedelta(hours=2)
    assert schedule.parameters == {"run": run, "time_limit": "1h", "stop_after_chunks": None}
    assert cli("schedule", config, "--off").code == 0
    assert (is_on(run), is_on(other)) == (False, True)


def test_settings_given_to_schedule_reach_the_ticks(scheduled):
    run_tick(scheduled)
    api.schedule(scheduled, {"chunk.steps": 3}, cron="0 3 * * *", stop_after_chunks=1)
    run_tick(scheduled)
    assert api.status(scheduled).step == 23
    with pytest.raises(api.BadInputError, match="seed"):
        api.schedule(scheduled, {"seed": 1})


@pytest.mark.parametrize(
    "options",
    [
        ["--every", "30"],
        ["--every", "0s"],
        ["--cron", "often"],
        ["--cron", "0 0 31 2 *"],
        ["--cron", "0 3 * * *", "--timezone", "Mars/Olympus"],
        ["--every", "1h", "--cron", "0 3 * * *"],
        ["--time-limit", "soon"],
        ["--stop-after-chunks", "0"],
        ["--off", "--every", "1h"],
        ["--off"],
    ],
    ids=" ".join,
)
def test_a_bad_schedule_is_refused_before_a_run_is_made(prefect, cli, tmp_path, run, options):
    assert cli("schedule", write_config(tmp_path, run=run), *options).code == 2
    assert not Path(run).exists()


@pytest.mark.parametrize("relative", [{"target": "config.yaml"}, {"overrides": {"run": "here"}}], ids=str)
def test_a_deployment_refuses_a_path_in_the_workers_temporary_folder(scheduled, tmp_path, monkeypatch, relative):
    monkeypatch.chdir(tmp_path)
    state = run_deployment(flows.pretrain, **{"target": str(tmp_path / "config.yaml")} | relative)
    assert state.is_failed()
    assert "is a relative path" in state.message


def test_a_tick_waits_for_the_run_that_has_the_devices(scheduled, caplog):
    entered, steps = threading.Event(), []

    def other_run():
        with turn("/other", lambda: None):
            entered.set()
            wait_until(lambda: "Waiting for this machine's devices" in caplog.text)
            steps.append(api.status(scheduled).step)

    threading.Thread(target=other_run, daemon=True).start()
    entered.wait()
    assert run_tick(scheduled).name == "Stopped"
    assert [*steps, api.status(scheduled).step] == [0, 20]


def test_turns_come_in_order_and_a_run_queues_once(monkeypatch):
    order, threads = [], []

    def queue(run, waiting):
        with turn(run, waiting.set):
            order.append(run)

    with turn("/a", lambda: None):
        for run in ("/d", "/b", "/c"):
            threads.append(threading.Thread(target=queue, args=(run, waiting := threading.Event())))
            threads[-1].start()
            waiting.wait()
        for run in ("/a", "/b"):
            with pytest.raises(BusyError), turn(run, lambda: None):
                pass
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
        with turn("/on-other-devices", pytest.fail):
            assert order == []
    for thread in threads:
        thread.join()
    assert order == ["/d", "/b", "/c"]


def test_a_tick_leaves_a_run_alone_whose_holder_died_before_it_could_pause(scheduled):
    with killed_holder(scheduled):
        api.pause(scheduled)
    assert (run_tick(scheduled).name, api.status(scheduled).state, is_on(scheduled)) == ("RunPaused", "paused", True)


def test_a_tick_tells_once_of_a_run_that_its_schedule_does_not_advance(scheduled, monkeypatch):
    run_tick(scheduled)
    with (
        Webhook(monkeypatch) as hook,
        patch("milepost.flows.pipeline.train", side_effect=MachineError("ECC.", "Move.")),
    ):
        make_older(scheduled, days=2.9)
        assert api.status(scheduled).health == ()
        make_older(scheduled, days=0.2)
        run_tick(scheduled)
        run_tick(scheduled)
    assert [title for title in hook.titles if "stalled" in title] == [f"{Path(scheduled).name}: stalled"]
    api.unschedule(scheduled)
    assert api.status(scheduled).health == ()


def test_a_run_is_not_stalled_while_it_is_paused_or_just_after(scheduled):
    api.pause(scheduled)
    make_older(scheduled, days=30)
    assert api.status(scheduled).health == ()
    with open_session(Request(target=scheduled)):
        assert api.status(scheduled).health == ()


def test_a_weekend_is_no_stall():
    assert longest_gap(CronSchedule(cron="*/5 9-17 * * 1-5")) == (2 * 24 + 15) * 3600 + 300
    assert longest_gap(RRuleSchedule(rrule="FREQ=WEEKLY")) == 7 * 86_400


def test_a_tick_that_is_refused_before_its_claim_says_so(scheduled, monkeypatch):
    refusal = patch("milepost.runtime.session.opening.check", side_effect=api.BadInputError("Untrusted.", "Trust it."))
    with Webhook(monkeypatch) as hook, refusal:
        assert run_tick(scheduled).is_failed()
    assert (hook.titles, is_on(scheduled)) == ([f"{Path(scheduled).name} cannot go on"], False)


def test_a_refused_deployment_says_so_once(scheduled, monkeypatch):
    with Webhook(monkeypatch) as hook:
        for _ in range(2):
            assert run_deployment(flows.pretrain, target=scheduled, overrides={"sead": 1}).is_failed()
    assert hook.titles == [f"{Path(scheduled).name} cannot go on"]


def test_a_secret_in_a_deployments_parameters_is_refused_and_erased(scheduled):
    state = run_deployment(flows.pretrain, target="https://hunter2@127.0.0.1:9?code=hunter2")
    flow_run = ask("read_flow_run", state.state_details.flow_run_id)
    assert ("holds a password" in state.message, "hunter2" in flow_run.model_dump_json()) == (True, False)


@pytest.mark.parametrize("below", ["runs/first", "first", "."], ids=["deep in it", "at its top", "the share itself"])
def test_a_schedule_outlasts_a_share_that_is_not_mounted(engine, tmp_path, run, monkeypatch, below):
    share, elsewhere = Path(run), tmp_path / "elsewhere"
    url = api.schedule(write_config(tmp_path, run=share / below), cron="0 3 * * *").run
    share.rename(elsewhere)
    share.mkdir()  # This is the bare mount point.
    with Webhook(monkeypatch) as hook:
        assert ["may not be mounted" in run_tick(url).message for _ in range(2)] == [True, True]
    assert (is_on(url), len(hook.titles), list(share.iterdir())) == (True, 1, [])
    monkeypatch.delenv("MILEPOST_NOTIFY")
    elsewhere.rename(share)
    assert run_tick(url).name == "Completed"


@pytest.mark.parametrize("part", ["corpus", "data.store"])
def test_a_schedule_outlasts_the_share_that_has_its_data(engine, tmp_path, run, part):
    share = tmp_path / "share"
    write_jsonl(share / "texts/a.jsonl", DOCUMENTS)
    config = write_config(tmp_path, {"data.train": share / "texts/*.jsonl", "data.store": share / "tokens"}, run=run)
    api.schedule(config, cron="0 3 * * *")
    if part == "data.store":
        api.prepare(run)
    share.rename(tmp_path / "elsewhere")
    assert ("may not be mounted" in run_tick(run).message, is_on(run)) == (True, True)


def test_the_schedule_of_a_deleted_run_ends_without_an_alert(engine, tmp_path, run, monkeypatch):
    url = api.schedule(write_config(tmp_path, run=f"{run}/only"), cron="0 3 * * *").run
    api.delete(url, yes=True)
    with Webhook(monkeypatch) as hook:
        assert run_tick(url).is_failed()
    assert (is_on(url), hook.titles, Path(url).exists()) == (False, [], False)


def test_the_schedule_of_a_sweep_outlasts_its_share_too(engine, tmp_path, run):
    api.sweep(write_config(tmp_path, run=f"{run}/sweep"), vary={"seed": [0, 1]}, train=False)
    api.schedule(f"{run}/sweep", cron="0 3 * * *")
    Path(run).rename(tmp_path / "elsewhere")
    with patch("milepost.flows.sweeping.end_schedule") as end_schedule:
        assert "may not be mounted" in run_deployment(flows.sweep, run=f"{run}/sweep").message
    end_schedule.assert_not_called()


def test_a_schedule_finishes_a_sweep_and_then_ends(engine, tmp_path, run):
    api.sweep(write_config(tmp_path, {"train.steps": 5}, run=run), vary={"seed": [0, 1]}, train=False)
    api.schedule(run, cron="0 3 * * *")

    def own():
        return [it for it in ask("read_deployment_by_name", "sweep/run").schedules if it.parameters["run"] == run]

    assert run_deployment(flows.sweep, run=run, time_limit="1s").name == "Stopped"
    assert (own()[0].active, run_deployment(flows.sweep, **own()[0].parameters).name) == (True, "Completed")
    assert (own()[0].active, result_of(f"{run}/arms/seed=0")) == (False, unbroken({"train.steps": 5, "seed": 0}))


@pytest.mark.parametrize("tasks", ["piqa, mine.yaml", ["piqa", "mine.yaml"]], ids=str)
def test_the_evaluate_deployment_refuses_a_relative_task_file_but_not_a_name(scheduled, tmp_path, run, tasks):
    state = run_deployment(flows.evaluate, checkpoint=run, tasks=tasks)
    assert state.is_failed()
    assert "mine.yaml is a relative path" in state.message
