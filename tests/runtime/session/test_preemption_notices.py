"""Every test here names the stand-in's URL, so that no cloud's own address is ever asked."""

import threading
import time
from email.utils import formatdate

import pytest

from milepost import api
from milepost.core import preemption
from milepost.core.config import Hardware, PreemptionNotice
from support.metadata import MetadataService
from support.processes import wait_until
from support.runs import refused, result_of, unbroken, write_config


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(preemption, "POLL_SECONDS", 0.01)
    with MetadataService() as service:
        yield service


def is_watching():
    return any(thread.name == "milepost-notice" for thread in threading.enumerate())


@pytest.mark.parametrize("provider", ["aws", "gcp", "azure"])
@pytest.mark.slow
def test_a_notice_costs_no_step(quick, service, tmp_path, monkeypatch, provider):
    def preempt(event):
        if isinstance(event, api.Stepped) and event.row.step == 7:
            wait_until(lambda: service.polls > 2)
            assert is_watching()
            service.preempted = True
            wait_until(lambda: not is_watching())

    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    config, notice = write_config(tmp_path), {"provider": provider, "url": service.url}
    outcome = api.train(config, {"hardware.preemption_notice": notice}, subscribers=[preempt])
    assert (outcome.reason, outcome.cut_short, outcome.status.state, outcome.status.step) == (
        "signal",
        True,
        "stopped",
        7,
    )
    api.train(tmp_path / "run", {"hardware.preemption_notice": None})
    assert result_of(config) == unbroken()


@pytest.mark.parametrize(
    ("seconds_ahead", "is_heeded"), [(7 * 86_400, False), (900, False), (240, True), (-60, True), (None, True)]
)
def test_an_azure_event_is_heeded_only_shortly_before_it_may_start(service, seconds_ahead, is_heeded):
    has_started = seconds_ahead is None
    service.announced = [("Redeploy", "" if has_started else formatdate(time.time() + seconds_ahead, usegmt=True))]
    heard = threading.Event()
    with preemption.watching_for_preemption(PreemptionNotice(provider="azure", url=service.url), heard.set):
        wait_until(lambda: heard.is_set() or service.polls > 2)
    wait_until(lambda: not is_watching())
    assert heard.is_set() == is_heeded


def test_a_service_that_hangs_delays_nothing(quick, service, tmp_path, monkeypatch):
    monkeypatch.setattr(preemption, "_TIMEOUT_SECONDS", 10**6)
    service.may_answer.clear()
    config = write_config(tmp_path, {"hardware.preemption_notice": {"provider": "gcp", "url": service.url}})
    assert api.train(config).reason == "complete"
    assert is_watching()
    service.may_answer.set()
    wait_until(lambda: not is_watching())


def test_a_service_that_refuses_is_named_once(quick, service, tmp_path, caplog):
    def await_warning(event):
        if isinstance(event, api.Prepared):
            wait_until(lambda: "may go unnoticed" in caplog.text)

    notice = {"provider": "aws", "url": f"{service.url}/elsewhere"}
    config = write_config(tmp_path, {"hardware.preemption_notice": notice})
    assert api.train(config, subscribers=[await_warning]).reason == "complete"
    assert caplog.text.count("may go unnoticed") == 1


def test_it_is_off_by_default_and_a_name_is_enough():
    assert Hardware().preemption_notice is None
    assert Hardware(preemption_notice="azure").preemption_notice.model_dump() == {"provider": "azure", "url": None}


@pytest.mark.parametrize(
    "notice",
    ["amazon", {"provider": "aws", "url": "127.0.0.1:9"}, {"provider": "aws", "url": "http://a:hunter2@127.0.0.1:9"}],
)
def test_a_bad_setting_is_refused(cli, tmp_path, notice):
    message = refused(cli, tmp_path, "train", write_config(tmp_path, {"hardware.preemption_notice": notice}))
    assert ("hardware.preemption_notice" in message, "hunter2" in message) == (True, False)
