import logging
import signal
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.errors import DivergedError, MachineError, UnreachableError
from milepost.runtime.session.opening import open_session
from milepost.runtime.setup.request import Request
from milepost.storage.store.backend import TransientError
from milepost.storage.store.folder import Folder
from support.oversight import SECRET, Webhook
from support.poison import poisoned
from support.processes import wait_until
from support.runs import files_of, result_of, unbroken, write_config
from support.servers import free_port


@pytest.fixture
def hook(monkeypatch):
    with Webhook(monkeypatch) as hook:
        yield hook


def test_each_alert_comes_once_through_a_run_with_three_kills(start, hook, tmp_path):
    settings = {"train.optimizer": {"name": "adamw", "lr": 3}, "train.steps": 600, "chunk.steps": 20}
    settings["train.on_divergence"] = "continue"
    config = write_config(tmp_path, settings | {"train.seq_len": 8, "train.batch_tokens": 16})
    for _ in range(3):
        (command := start("train", config)).await_log("is committed")
        wait_until(lambda: list(tmp_path.glob("run/alerts/diverged*")), explain=lambda: command.log)
        command.signal(signal.SIGKILL, group=True)
        assert command.result().code == -signal.SIGKILL
    results = [start("train", config).result() for _ in range(2)]
    assert ([result.code for result in results], hook.titles) == ([0, 0], ["run: diverged", "run is complete"])
    assert "The loss has diverged" in hook.messages[-1]["message"]
    assert not any(SECRET in result.err + result.out for result in results)


@pytest.mark.slow
def test_a_stop_and_a_broken_machine_are_worth_no_message_and_each_end_is(quick, hook, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=5)
    broken = patch(
        "milepost.runtime.session.trainer_proxy.TrainerProxy.train", side_effect=MachineError("ECC.", "Move.")
    )
    with broken, pytest.raises(MachineError):
        api.train(config)
    assert hook.titles == []
    api.train(config)
    api.train(config, {"train.steps": 45}, amend=True)
    assert [message["message"].split()[0] for message in hook.messages] == ["40", "45"]


@pytest.mark.slow
def test_a_failure_is_sent_once_with_its_cause(quick, hook, tmp_path):
    with poisoned(config := write_config(tmp_path), range(5, 30)):
        for price in (1, 2):  # A supervisor starts it again, on another machine.
            with pytest.raises(DivergedError) as caught:
                api.train(config, {"hardware.price_per_hour": price})
    [failure] = [message for message in hook.messages if message["type"] == "failure"]
    assert caught.value.cause in failure["message"]


@pytest.mark.slow
def test_a_failure_of_the_store_itself_is_sent(quick, hook, tmp_path):
    config, broken = (
        write_config(tmp_path, {"chunk.outage_minutes": 0}),
        patch.object(Folder, "create", side_effect=TransientError("gone")),
    )
    try:
        with pytest.raises(UnreachableError):
            api.train(
                config,
                subscribers=[lambda event: isinstance(event, api.Stepped) and event.row.step == 1 and broken.start()],
            )
    finally:
        broken.stop()
    assert hook.titles == ["run has failed at step 0"]


@pytest.mark.slow
def test_an_alert_that_one_url_refused_goes_to_that_one_alone_later(quick, hook, monkeypatch, tmp_path):
    with Webhook(monkeypatch) as second:
        second.status = 500
        api.train(config := write_config(tmp_path))
        assert (hook.titles, second.titles) == (["run is complete"], [])
        second.status = 200
        api.train(config)
        assert hook.titles == second.titles == ["run is complete"]


@pytest.mark.slow
def test_dead_webhooks_change_nothing_and_their_urls_are_written_nowhere(quick, hook, monkeypatch, tmp_path, caplog):
    hook.answering.clear()
    urls = [f"json://user:{SECRET}@127.0.0.1:{free_port()}/{SECRET}", f"nonsense://{SECRET}", hook.url]
    monkeypatch.setenv("MILEPOST_NOTIFY", ",".join(urls))
    monkeypatch.setattr("milepost.monitoring.alerts._LAST_ALERTS_SECONDS", 0)
    settings = {"train.optimizer": {"name": "adamw", "lr": 3}, "train.on_divergence": "continue", "chunk.steps": 10}
    caplog.set_level(logging.DEBUG)
    assert api.train(config := write_config(tmp_path, settings)).reason == "complete"
    assert (hook.titles, result_of(config)) == ([], unbroken(settings))
    lines = [
        f"URL {number} of MILEPOST_NOTIFY is not up to date, and training goes on. {cause}"
        for number, cause in [(1, "It did not take"), (2, "It is not a URL")]
    ]
    wait_until(lambda: all(line in caplog.text for line in lines))
    assert SECRET not in caplog.text + repr(files_of(tmp_path / "run"))


@pytest.mark.slow
def test_a_refused_train_is_sent_once_and_again_when_the_run_has_moved_on(cli, hook, tmp_path):
    config = write_config(tmp_path)
    for sent in (1, 2):
        api.train(config, stop_after_steps=1)
        assert [cli("train", config, "--set", "train.steps=50").code for _ in range(2)] == [2, 2]
        assert hook.titles == ["run cannot go on"] * sent
    assert "add --amend" in hook.messages[0]["message"]


@pytest.mark.slow
def test_a_train_that_finds_no_store_is_sent_once_and_is_worth_another_start(cli, hook, tmp_path):
    share, elsewhere, run = tmp_path / "share", tmp_path / "elsewhere", tmp_path / "share/first"
    api.prepare(write_config(tmp_path, run=run))
    for sent in (1, 2):
        share.rename(elsewhere)
        assert [cli("train", run).code for _ in range(2)] == [1, 1]
        assert (hook.titles, share.exists()) == (["first cannot go on"] * sent, False)
        elsewhere.rename(share)
        assert cli("train", run, "--stop-after-steps", 1).code == 0


@pytest.mark.slow
def test_a_busy_run_is_no_refusal_and_a_refusal_repeats_no_secret(cli, hook, tmp_path):
    with open_session(Request(target=str(config := write_config(tmp_path)))):
        assert cli("train", config).code == 75
    assert cli("train", "s3://key:hunter2@bucket/first").code == 2
    assert (hook.titles, "hunter2" in repr(hook.messages)) == (["first cannot go on"], False)
