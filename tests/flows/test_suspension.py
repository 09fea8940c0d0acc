"""Pause and Resume in Prefect's UI."""

import threading
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from prefect import get_client
from prefect.runtime import flow_run as this_flow_run

from milepost import api, flows
from milepost.flows.deployments import deploy
from milepost.flows.device_queue import turn
from milepost.runtime.session.opening import open_session
from milepost.runtime.session.session import Session
from milepost.runtime.setup.request import Request
from support.flow_runs import ask, flow_runs_of, late_ticks, press_pause, run_deployment, run_tick, take
from support.processes import wait_until
from support.runs import result_of, unbroken, write_config


@pytest.fixture(autouse=True)
def deployed(engine, monkeypatch):
    monkeypatch.setattr("milepost.flows.reporters._PREFECT_POLL_SECONDS", 0.2)
    with get_client(sync_client=True) as client:
        deploy(client)


@contextmanager
def pausing_at(step):
    """Presses Pause after that step, and holds training there until the session has heard."""

    def with_a_subscriber(session, *arguments, real=Session.__init__):
        def pause(event):
            if isinstance(event, api.Stepped) and event.row.step == step:
                press_pause(this_flow_run.id)
                wait_until(lambda: session.stop.paused, seconds=30)

        real(session, *arguments)
        session.recorder.subscribe(pause)

    with patch.object(Session, "__init__", with_a_subscriber):
        yield


def press_resume(state):
    ask("resume_flow_run", state.state_details.flow_run_id)
    resumed = ask("read_flow_run", state.state_details.flow_run_id)
    assert resumed.state.is_scheduled()
    return resumed


@pytest.mark.parametrize("overlap", [False, True])
def test_pause_commits_every_step_and_resume_goes_on_to_the_same_bits(tmp_path, run, overlap):
    config = write_config(tmp_path, {"chunk.steps": 20, "chunk.overlap": overlap}, run=run)
    with pausing_at(25):
        state = run_deployment(flows.pretrain, target=str(config))
    assert (state.name, api.status(run).state, api.status(run).step) == ("Suspended", "paused", 25)
    assert take(flows.pretrain, press_resume(state)).name == "Completed"
    assert result_of(run) == unbroken()


def test_ticks_leave_a_paused_tick_alone_and_resume_lifts_the_pause(tmp_path, run):
    api.schedule(write_config(tmp_path, run=run), cron="0 3 * * *")
    older, _ = late_ticks(run, days=2)
    with pausing_at(5), patch("milepost.flows.schedules._claimed_since_due", return_value=False):
        state = take(flows.continue_run, older)
    resumed = press_resume(state)
    assert (run_tick(run).name, api.status(run).step) == ("RunPaused", 5)
    assert ask("read_flow_run", resumed.id).state_name == "Resuming"  # A later tick does not replace it.
    assert take(flows.continue_run, resumed).name == "Completed"
    assert result_of(run) == unbroken()


def test_a_quick_resume_waits_for_the_process_that_is_still_committing(tmp_path, run):
    with pausing_at(5):
        state = run_deployment(flows.pretrain, target=str(write_config(tmp_path, run=run)))
    holds, was_refused = threading.Event(), threading.Event()

    def hold():
        with open_session(Request(target=run)):
            holds.set()
            was_refused.wait(60)

    def opening(request):
        if attempts.call_count > 1:
            was_refused.set()
        return open_session(request)

    threading.Thread(target=hold, daemon=True).start()
    wait_until(holds.is_set)
    with patch("milepost.flows.harness.open_session", side_effect=opening) as attempts:
        assert take(flows.pretrain, press_resume(state)).name == "Completed"
    assert was_refused.is_set()


def test_a_paused_sweep_commits_its_arm_and_is_finished_by_resume(tmp_path, run):
    api.sweep(write_config(tmp_path, {"train.steps": 8}, run=run), vary={"seed": [0, 1]}, train=False)
    with pausing_at(5):
        state = run_deployment(flows.sweep, run=run)
    assert (state.name, [api.status(f"{run}/arms/seed={seed}").step for seed in (0, 1)]) == ("Suspended", [5, 0])
    assert take(flows.sweep, press_resume(state)).name == "Completed"
    assert result_of(f"{run}/arms/seed=0") == unbroken({"train.steps": 8, "seed": 0})


def test_a_command_that_is_paused_commits_and_is_not_started_again_by_its_supervisor(tmp_path, run):
    with pausing_at(5):
        outcome = api.train(write_config(tmp_path, run=run))
    assert (outcome.status.state, outcome.status.step, outcome.should_run_again) == ("paused", 5, False)
    assert flow_runs_of(run)[0].state_name == "RunPaused"


def test_a_flow_run_that_is_paused_while_it_waits_for_the_devices_leaves_the_queue(tmp_path, run):
    def pause_and_queue(*arguments, **options):
        press_pause(this_flow_run.id)
        return turn(*arguments, **options)

    with turn("/other", lambda: None), patch("milepost.flows.harness.turn", pause_and_queue):
        state = run_deployment(flows.pretrain, target=str(write_config(tmp_path, run=run)))
    assert (state.name, Path(run).exists()) == ("Suspended", False)
