import base64
import re
import signal
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt
from prefect.states import Cancelling

from milepost import api, flows
from milepost.monitoring import names
from milepost.monitoring.events import Stepped
from milepost.monitoring.progress import RecentSteps
from support.flow_runs import artifacts_of, ask, flow_runs_of, logs_of, task_runs_of
from support.planted import write_planted
from support.processes import wait_until
from support.relay import Relay
from support.runs import result_of, unbroken, write_config
from support.scored_tasks import write_task
from support.servers import free_port
from support.trainer_faults import Fault

HOSTILE = "```\n<img src=x onerror=alert(1)> ![a](http://127.0.0.1:9/a) \x1b[2J"
CHAIN = ["tokenize", "pack", "fingerprint", "train-chunk 0-20", "checkpoint-upload 20", "evaluate 20"]
CHAIN += ["train-chunk 20-40", "checkpoint-upload 40", "evaluate 40"]


def at_step(step, action):
    return [lambda event: isinstance(event, Stepped) and event.row.step == step and action()]


def test_a_flow_run_has_its_tasks_in_a_chain_with_their_logs_and_artifacts(engine, tmp_path, run):
    settings = {"chunk.steps": 20, "evaluate.prompts": [HOSTILE], "evaluate.sample_tokens": 4}
    status = flows.pretrain(str(write_config(tmp_path, settings, run=run))).status
    [flow_run] = flow_runs_of(run)
    name = run.rpartition("/")[2]
    assert (flow_run.name, flow_run.state_name) == (f"pretrain {name}", "Completed")
    assert set(flow_run.tags) == {"milepost", f"run:{name}"}

    tasks = task_runs_of(flow_run, len(CHAIN) + 1)
    for before, after in pairwise(CHAIN):
        assert tasks[before].id in {each.id for inputs in tasks[after].task_inputs.values() for each in inputs}
        assert not tasks[after].tags  # each would make it ask the server before it starts
    [line] = wait_until(lambda: [each for each in logs_of(flow_run) if each.message.startswith("Step 30/40")])
    assert line.task_run_id == tasks["train-chunk 20-40"].id

    artifacts = artifacts_of(flow_run)
    assert set(artifacts) == {"dataset", "progress", "checkpoints", "evaluations", "samples", "loss"}
    assert artifacts["progress"].data == 100
    assert f"{status.dataset.train_tokens:,}" in artifacts["dataset"].data
    assert status.weights_sha256[:12] in artifacts["checkpoints"].data
    assert f"| 40 | {status.validation_loss:.4f} |" in artifacts["evaluations"].data
    assert "step 40" in artifacts["loss"].description
    assert base64.b64decode(re.search("base64,(.*)\\)", artifacts["loss"].data)[1]).startswith(b"\x89PNG")
    [block] = MarkdownIt().parse(artifacts["samples"].data)
    assert block.type == "fence"
    assert block.content.startswith(HOSTILE.replace("\x1b", "\\x1b"))


def test_a_run_that_diverges_gets_a_health_artifact(engine, tmp_path, run):
    settings = {"train.optimizer": {"name": "adamw", "lr": 3}, "train.on_divergence": "continue"}
    flows.pretrain(str(write_config(tmp_path, settings, run=run)))
    health = artifacts_of(flow_runs_of(run)[0])["health"]
    assert health.description == "Needs a look: diverged."
    [block] = MarkdownIt().parse(health.data)
    assert block.content.split() == api.status(run).health[0].message.split()


def test_a_run_that_recovers_gets_an_artifact_with_the_cost_and_a_curve_of_what_it_kept(engine, tmp_path, run):
    flows.pretrain(str(write_planted(tmp_path, range(41, 141), {"train.steps": 140, "chunk.steps": 60, "run": run})))
    artifacts = artifacts_of(flow_runs_of(run)[0])
    [recovery] = api.status(run).recoveries
    assert artifacts["recoveries"].description.startswith("1 recovery from a divergence, which cost")
    assert artifacts["recoveries"].data == f"- {recovery}"
    assert re.findall(r"(?m)^\| (\d+) ", artifacts["evaluations"].data) == ["140", "89", "29"]


def test_stages_that_are_found_in_the_store_are_marked(engine, tmp_path, run):
    flows.prepare(str(write_config(tmp_path, run=run)))
    assert flows.pretrain(run, stop_after_steps=2).reason == "bound"
    prepared, trained = flow_runs_of(run)
    assert {task.state_name for task in task_runs_of(prepared, 4).values()} == {"Completed"}
    states = {name: task.state_name for name, task in task_runs_of(trained, 6).items()}
    assert [name for name in CHAIN if states.get(name) == "Reused"] == CHAIN[:3]
    assert (trained.state_name, states["train-chunk 0-2"]) == ("Stopped", "Completed")

    score = flows.evaluate(f"{run}@2", tokens=256)
    assert f"{score.loss:.4f}" in artifacts_of(flow_runs_of(run)[-1])["score"].data


@pytest.mark.parametrize("validation", [{}, {"data.validation": 0}])
def test_the_evaluate_flow_scores_tasks_with_or_without_validation_text(engine, tmp_path, run, validation):
    api.train(write_config(tmp_path, {"train.steps": 2} | validation, run=run))
    options = {"tasks": str(write_task(tmp_path / "tasks", "word")), "task_examples": 5, "task_shots": 1}
    score = flows.evaluate(run, **options)
    assert type(score) is (api.TaskEvaluation if validation else api.Evaluation)
    assert score == api.evaluate(run, **options)
    shown = artifacts_of(flow_runs_of(run)[-1])["score"].data
    assert f"| {score.tasks['word']['perplexity']:.4g} " in shown
    assert "5 examples, 1-shot" in shown


def test_an_expected_error_is_logged_without_a_traceback(engine, run):
    state = flows.pretrain(run, return_state=True)
    assert state.is_failed()
    flow_run = ask("read_flow_run", state.state_details.flow_run_id)
    [line] = wait_until(lambda: [each for each in logs_of(flow_run) if each.message.startswith("There is no run")])
    assert "Traceback" not in line.message


@pytest.mark.parametrize("signalled", [True, False], ids=["through a worker", "without one"])
def test_cancel_commits_and_pauses(engine, tmp_path, run, signalled):
    def cancel():
        [flow_run] = wait_until(lambda: flow_runs_of(run))
        ask("set_flow_run_state", flow_run.id, Cancelling())
        if signalled:
            signal.raise_signal(signal.SIGTERM)

    config = write_config(tmp_path, {"train.steps": 10**6, "chunk.steps": 10**6, "log.every_seconds": 10}, run=run)
    outcome = api.train(config, subscribers=at_step(5, cancel))
    assert (outcome.reason, outcome.status.state) == ("paused", "paused")
    assert outcome.status.step == 5 if signalled else outcome.status.step >= 5
    assert flow_runs_of(run)[0].state.is_cancelled()


def test_a_plain_sigterm_commits_without_pausing(engine, tmp_path, run):
    outcome = api.train(write_config(tmp_path, run=run), subscribers=at_step(5, lambda: signal.raise_signal(15)))
    assert (outcome.status.state, outcome.status.step) == ("stopped", 5)
    assert flow_runs_of(run)[0].state_name == "Stopped"


def test_training_goes_on_while_prefect_answers_nothing(start, prefect, tmp_path, run):
    relay, fault = Relay(prefect), Fault(tmp_path, "wait", step=3)
    # Patient enough that any request on the way to the next step would hold the run up for good.
    patient = {"PREFECT_API_URL": relay.url, "PREFECT_API_REQUEST_TIMEOUT": "3600", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    command = start("train", write_config(tmp_path, {"chunk.steps": 5}, run=run), env=fault.env | patient)
    fault.await_strike(command)
    relay.freeze()
    fault.go()
    wait_until(lambda: api.status(run).state == "complete", explain=lambda: command.log)
    relay.cut()
    assert command.result().code == 0, command.log
    assert "Traceback" not in command.log
    assert result_of(run) == unbroken()


@pytest.mark.parametrize("configured", [False, True], ids=["no server", "a dead server"])
def test_without_a_server_training_is_quiet_and_its_whole_history_is_kept(spawn, prefect, tmp_path, run, configured):
    # The shared server reads the same database, as the next `milepost serve` would.
    url = f"http://user:hunter2@127.0.0.1:{free_port()}/api" if configured else None
    result = spawn("milepost", "train", write_config(tmp_path, run=run), env={"PREFECT_API_URL": url}).result()
    assert result.code == 0, result.err
    ours = re.compile(r"\d\d:\d\d:\d\d (Step |Dataset |[\d,]+ parameters |tokenize: |pack: |read: )")
    ours = re.compile(rf"{ours.pattern}|\d\d:\d\d:\d\d data.train: |  (uses|fields|begins) ")
    others = [line for line in result.err.splitlines() if not ours.match(line)]
    assert ["Training goes on" in line for line in others] == [True] * configured, others
    assert "hunter2" not in result.err

    [flow_run] = flow_runs_of(run)
    tasks = task_runs_of(flow_run, 7)
    assert {name.split()[0] for name in tasks} == {name.split()[0] for name in CHAIN} | {"tokenize-piece"}
    assert {task.state_name for task in tasks.values()} == {"Completed"}


@pytest.mark.parametrize("url", ["/runs/My_Run", "s3://bucket/模型", "/a/" + "long-" * 40, "/demo/run"])
def test_any_run_has_a_key_that_prefect_accepts(url):
    assert re.fullmatch("[a-z0-9][a-z0-9-]{5,59}", names.key(url))
    assert names.key(url) != names.key(f"/elsewhere{url}")


def test_a_step_that_compiles_does_not_skew_the_speed_or_the_time_left(quick, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=2)
    pace = RecentSteps()
    for row, seconds in zip(api.metrics(config), (160, 2), strict=True):
        pace.add(Stepped(row.replace(seconds=seconds, tokens_per_second=1000 / seconds), total_steps=32))
    assert {"500 tok/s", "1m00s left"} < set(pace.figures())
