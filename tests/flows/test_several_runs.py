"""One process can hold several runs, with Prefect and real trainers."""

import contextvars
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from milepost import api
from support.flow_runs import flow_runs_of, logs_of
from support.processes import wait_until
from support.runs import result_of, unbroken, write_config


def test_two_runs_train_from_two_threads(prefect, tmp_path):
    both_training = threading.Barrier(2, timeout=240)

    def meet(event):
        if isinstance(event, api.Stepped) and event.row.step == 1:
            both_training.wait()

    settings = [{"seed": 0, "train.steps": 30}, {"seed": 1, "train.steps": 31}]
    configs = [write_config(tmp_path / f"thread-{each['seed']}", each) for each in settings]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(contextvars.copy_context().run, api.train, it, subscribers=[meet]) for it in configs]
    assert [future.result().reason for future in futures] == ["complete"] * 2
    assert list(map(result_of, configs)) == list(map(unbroken, settings))

    [flow_run] = flow_runs_of(tmp_path / "thread-0/run")
    lines = wait_until(lambda: [log.message for log in logs_of(flow_run) if "has validation" in log.message])
    assert [line.partition(" has")[0] for line in lines] == ["Step 30"]


@pytest.mark.parametrize("harness", ["quick", pytest.param("prefect", marks=pytest.mark.slow)])
def test_a_subscriber_can_prepare_another_run(request, tmp_path, harness):
    request.getfixturevalue(harness)
    outer, inner = (write_config(tmp_path / name, {"chunk.steps": 20}) for name in ("outer", "inner"))
    outcomes = []

    def prepare_the_other(event):
        if isinstance(event, api.Committed):
            outcomes.append(api.prepare(inner))

    assert api.train(outer, subscribers=[prepare_the_other]).reason == "complete"
    assert [(each.reason, each.status.run) for each in outcomes] == [("prepared", f"{tmp_path}/inner/run")] * 2
    assert result_of(outer) == unbroken()


def test_a_signal_during_a_subscribers_call_stops_both_runs(quick, tmp_path):
    outer, inner = (write_config(tmp_path / name, {"chunk.steps": 5}) for name in ("outer", "inner"))

    def warn(event):
        if isinstance(event, api.Advanced):
            signal.raise_signal(signal.SIGTERM)

    def prepare_the_other(event):
        if isinstance(event, api.Committed):
            assert api.prepare(inner, subscribers=[warn]).reason == "signal"

    outcome = api.train(outer, subscribers=[prepare_the_other])
    assert (outcome.reason, outcome.status.step) == ("signal", 5)
