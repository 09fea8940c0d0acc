import signal
import socket
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest
from prefect import get_client
from prefect.events import Event
from prefect.events.related import tags_as_related_resources
from prefect.events.worker import EventsWorker
from prefect.runtime import flow_run as this_flow_run
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings
from prefect.states import Cancelling, Running

from milepost import api, flows
from milepost.flows.deployments import AUTOMATION, crash_automation, deploy
from milepost.flows.server import await_api
from milepost.storage.store import open_store
from support.flow_runs import ask, flow_runs_of, local_trainer, press_pause, run_deployment, schedules_of
from support.processes import Command, is_gone, wait_until
from support.runs import result_of, unbroken, write_config
from support.servers import free_port
from support.trainer_faults import Fault

ROOT = Path(__file__).parents[2]
NAMES = ["pretrain/run", "continue/run", "prepare/run", "evaluate/run", "sweep/run"]
SILENCE = 10  # the least that Prefect allows
BRISK = {"PREFECT_WORKER_QUERY_SECONDS": "1", "PREFECT_WORKER_PREFETCH_SECONDS": "1"}


@pytest.fixture(scope="module")
def from_clone(tmp_path_factory):
    """Prefect's own server, set up by Prefect's own commands. Yields its address and what they deployed."""
    home, port = tmp_path_factory.mktemp("prefect"), free_port()
    url = f"http://127.0.0.1:{port}/api"
    env = {"PREFECT_HOME": str(home), "PREFECT_API_URL": url, "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "1"}
    server = Command(["prefect", "server", "start", "--no-ui", "--port", port], home / "server", env=env)
    try:
        assert await_api(url, server.process, lambda: None), server.log
        with temporary_settings({PREFECT_API_URL: url}):
            ask("create_automation", crash_automation(silence_seconds=SILENCE))
        for arguments in ("work-pool create milepost --type process", "--no-prompt deploy --all"):
            command = Command(["prefect", *arguments.split()], home / "command", env=env, cwd=ROOT)
            assert command.result().code == 0, command.log
        with temporary_settings({PREFECT_API_URL: url}):
            deployed = deployments()
        yield url, deployed
    finally:
        server.kill()


@pytest.fixture
def server(from_clone, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", from_clone[0])
    # A process sends all its events to the server that got its first, until they are drained.
    EventsWorker.drain_all(timeout=20, at_exit=False)
    with temporary_settings({PREFECT_API_URL: from_clone[0]}):
        yield from_clone[0]
        EventsWorker.drain_all(timeout=20, at_exit=False)


def deployments():
    fields = {"entrypoint", "description", "tags", "parameters", "parameter_openapi_schema", "enforce_parameter_schema"}
    fields |= {"work_pool_name", "job_variables", "concurrency_limit", "paused"}
    found = {name: ask("read_deployment_by_name", name) for name in NAMES}
    return {name: each.model_dump(include=fields) | {"pull": each.pull_steps or []} for name, each in found.items()}


def test_the_schedule_alone_finishes_a_run_whose_worker_was_killed(server, spawn, bucket, tmp_path):
    run, fault = f"{bucket}/killed", Fault(tmp_path, "wait", step=25)
    config = write_config(tmp_path, {"chunk.steps": 20, "data.train": str(tmp_path / "corpus.jsonl")}, run=run)
    open_store(bucket).write("config.yaml", config.read_bytes())
    worker = spawn("prefect", "worker", "start", "--pool", "milepost", env=BRISK | fault.env)
    assert (
        spawn("prefect", "deployment", "run", "pretrain/run", "-p", f"target={bucket}/config.yaml").result().code == 0
    )
    fault.await_strike(worker)
    api.schedule(run, cron="* * * * * */5", stop_after_chunks=1)
    for process in (victims := [psutil.Process(worker.pid), *worker.children()]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: all(map(is_gone, victims)))
    assert (api.status(run).state, api.status(run).step) == ("interrupted", 20)

    (tmp_path / "corpus.jsonl").unlink()
    worker = spawn("prefect", "worker", "start", "--pool", "milepost", "--limit", 1, env=BRISK)
    wait_until(lambda: not schedules_of(run)[0].active, explain=lambda: worker.log)
    assert api.status(run).state == "complete"
    assert result_of(run) == unbroken()
    started, *ticks = flow_runs_of(run)
    assert started.name == "pretrain killed"
    assert {(tick.name, tick.auto_scheduled) for tick in ticks} == {("continue killed", True)}


def test_every_parameter_is_described(from_clone):
    schemas = {name: each["parameter_openapi_schema"]["properties"] for name, each in from_clone[1].items()}
    assert all(field["description"] for fields in schemas.values() for field in fields.values())
    assert {"target", "overrides", "stop_after_steps", "stop_after_chunks", "time_limit"} < set(schemas["pretrain/run"])
    assert set(schemas["continue/run"]) == {"run", "stop_after_chunks", "time_limit"}


def test_deploying_again_keeps_schedules(server, spawn, tmp_path, run):
    api.schedule(write_config(tmp_path, run=run), cron="0 0 1 1 *")
    before = schedules_of(run)
    assert spawn("prefect", "--no-prompt", "deploy", "--all", cwd=ROOT).result().code == 0
    with get_client(sync_client=True) as client:
        deploy(client)
    assert schedules_of(run) == before


def beat(server, flow_run_id, tag):
    resource = {"prefect.resource.id": f"prefect.flow-run.{flow_run_id}"}
    event = Event(event="prefect.flow-run.heartbeat", resource=resource, related=tags_as_related_resources([tag]))
    httpx.post(f"{server}/events", json=[event.model_dump(mode="json")], trust_env=False).raise_for_status()


def fall_silent(server, tag):
    flow_run = ask("create_flow_run", flows.prepare, parameters={"target": "x"}, state=Running(), tags=[tag])
    beat(server, flow_run.id, tag)
    return flow_run.id


def test_silent_flow_runs_are_marked_crashed_but_only_ours(server):
    theirs, ours = fall_silent(server, "unrelated"), fall_silent(server, "milepost")
    wait_until(lambda: ask("read_flow_run", ours).state.is_crashed())
    assert ask("read_flow_run", theirs).state.is_running()


def test_a_flow_run_that_beat_again_after_pause_is_not_marked_crashed(server, tmp_path, run):
    def pause_and_beat(session):
        press_pause(this_flow_run.id)
        wait_until(lambda: session.stop.paused)
        beat(server, this_flow_run.id, "milepost")

    with local_trainer(), patch("milepost.flows.pipeline.train", pause_and_beat):
        state = run_deployment(flows.pretrain, target=str(write_config(tmp_path, run=run)))
    silent_since_later = fall_silent(server, "milepost")
    wait_until(lambda: ask("read_flow_run", silent_since_later).state.is_crashed())
    assert ask("read_flow_run", state.state_details.flow_run_id).state_name == "Suspended"


def test_serve_commits_when_stopped_and_goes_on_when_restarted(from_clone, spawn, tmp_path, run):
    port = free_port()
    env = {"PREFECT_HOME": str(tmp_path / "prefect"), "PREFECT_API_URL": None}
    config = write_config(tmp_path, {"train.steps": 10**6, "chunk.steps": 10**6}, run=run)

    def serve():
        command = spawn("milepost", "serve", "--port", port, env=env, cwd=tmp_path)
        command.await_log(f"export PREFECT_API_URL=http://127.0.0.1:{port}/api")
        return command

    def stop(command, number):
        children = command.children()
        command.signal(number, group=True)
        assert command.result().code == 0, command.log
        assert all(map(is_gone, children))
        assert "Traceback" not in command.log

    first = serve()
    login = (tmp_path / "prefect/milepost-password").read_text().strip()
    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api", PREFECT_API_AUTH_STRING: login}):
        assert "<html" in httpx.get(f"http://127.0.0.1:{port}", trust_env=False, follow_redirects=True).text
        assert deployments() == from_clone[1]
        api.schedule(config, every="1h")
        first.await_log("Step 3/")
        stop(first, signal.SIGINT)
        stopped = api.status(run)
        assert stopped.state == "stopped"  # not paused, or its schedule would leave it alone
        assert stopped.step >= 3

        second = serve()
        assert [flow_run.state_name for flow_run in flow_runs_of(run)] == ["Stopped"]
        assert len(ask("read_automations_by_name", AUTOMATION)) == 1
        [schedule] = schedules_of(run)
        assert schedule.active
        deployment = ask("read_deployment_by_name", "continue/run")
        tick = ask("create_flow_run_from_deployment", deployment.id, parameters=schedule.parameters)
        second.await_log(f"Step {stopped.step + 2}/")
        ask("set_flow_run_state", tick.id, Cancelling())
        wait_until(lambda: ask("read_flow_run", tick.id).state.is_cancelled(), explain=lambda: second.log)
        stop(second, signal.SIGTERM)
    assert api.status(run).state == "paused"
    assert api.status(run).step >= stopped.step + 2


def test_serve_names_a_port_that_is_taken_and_a_server_that_is_down(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--port", taken.getsockname()[1])
    assert (result.code, "--port" in result.err) == (2, True)
    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{free_port()}/api"}):
        result = cli("serve")
    assert (result.code, "does not answer" in result.err) == (1, True)
