"""Asks a cloud's metadata service whether this machine is about to be taken away."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from .config import PreemptionNotice

if TYPE_CHECKING:
    from httpx import Client

log = logging.getLogger(__name__)

POLL_SECONDS = 2.0  # Google and Azure give 30 s of notice.
_TIMEOUT_SECONDS = 5.0
_FAILURES_BEFORE_WARNING = 3
_AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")  # A Freeze only pauses the machine for seconds.
# An event is announced up to seven days ahead. Training goes on until this long before it, which leaves time to upload.
_AZURE_LEAD_SECONDS = 300


def _aws(client: "Client") -> bool:
    token = client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}).raise_for_status()
    action = client.get("/latest/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token.text})
    return action.status_code != 404 and "action" in action.raise_for_status().json()


def _gcp(client: "Client") -> bool:
    preempted = client.get("/computeMetadata/v1/instance/preempted", headers={"Metadata-Flavor": "Google"})
    return preempted.raise_for_status().text.strip() == "TRUE"


def _ends_soon(event: dict[str, Any]) -> bool:
    if event["EventType"] not in _AZURE_ENDINGS:
        return False
    try:
        not_before = parsedate_to_datetime(event.get("NotBefore", ""))
    except ValueError:  # It is empty once the event has started.
        return True
    return not_before.timestamp() - time.time() <= _AZURE_LEAD_SECONDS


def _azure(client: "Client") -> bool:
    """Every machine of a scale set is told of the events of all, so each looks for its own name."""
    headers, version = {"Metadata": "true"}, {"api-version": "2020-07-01"}
    events = client.get("/metadata/scheduledevents", params=version, headers=headers).raise_for_status().json()
    ending = [name for event in events["Events"] if _ends_soon(event) for name in event["Resources"]]
    if not ending:
        return False
    as_text = {"api-version": "2021-02-01", "format": "text"}
    return (
        client.get("/metadata/instance/compute/name", params=as_text, headers=headers).raise_for_status().text in ending
    )


_PROVIDERS = {
    "aws": (_aws, "http://169.254.169.254"),
    "gcp": (_gcp, "http://metadata.google.internal"),
    "azure": (_azure, "http://169.254.169.254"),
}


@contextmanager
def watching_for(notice: PreemptionNotice | None, on_notice: Callable[[], None]) -> Iterator[None]:
    """Polls from a thread that nothing waits for, so a slow or absent service delays nothing."""
    ended = threading.Event()
    if notice:
        threading.Thread(target=_poll, args=(notice, on_notice, ended), name="milepost-notice", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _poll(notice: PreemptionNotice, on_notice: Callable[[], None], ended: threading.Event) -> None:
    import httpx

    (ask, url), failures = _PROVIDERS[notice.provider], 0
    # A proxy would answer for its own machine.
    with httpx.Client(base_url=notice.url or url, timeout=_TIMEOUT_SECONDS, trust_env=False) as client:
        while not ended.is_set():
            try:
                is_ending, failures = ask(client), 0
            except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
                is_ending, failures = False, failures + 1
                if failures == _FAILURES_BEFORE_WARNING:
                    log.warning(
                        "The %s metadata service does not answer as it should (%s), so a preemption may go unnoticed. "
                        "Check hardware.preemption_notice.",
                        notice.provider,
                        type(error).__name__,
                    )
            if is_ending and not ended.is_set():
                log.warning("%s is about to take this machine away.", notice.provider)
                return on_notice()
            ended.wait(POLL_SECONDS)
