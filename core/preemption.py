"""Watches for a cloud's notice that this machine is about to be preempted.

AWS, Google Cloud and Azure announce it through a metadata service, and a signal may come too late to save a checkpoint.
So a thread polls that service, and calls back when the notice is there. Nothing is polled unless
`hardware.preemption_notice` names a provider. A service that does not answer gets a warning, and training goes on.
"""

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
_TIMEOUT_SECONDS = 5.0  # The service is local, so a slower request is better given up and sent again.
_FAILURES_BEFORE_WARNING = 3  # A single failed request is not worth a warning.
_AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")  # A Freeze only pauses the machine for seconds.
# An event is announced up to seven days ahead. Training goes on until this long before it, which leaves time to upload.
_AZURE_LEAD_SECONDS = 300


def _aws_has_notice(client: "Client") -> bool:
    token = client.put("/latest/api/token", headers={"X-aws-ec2-metadata-token-ttl-seconds": "60"}).raise_for_status()
    reply = client.get("/latest/meta-data/spot/instance-action", headers={"X-aws-ec2-metadata-token": token.text})
    if reply.status_code == 404:  # The path exists only once there is a notice.
        return False
    return "action" in reply.raise_for_status().json()


def _gcp_has_notice(client: "Client") -> bool:
    reply = client.get("/computeMetadata/v1/instance/preempted", headers={"Metadata-Flavor": "Google"})
    return reply.raise_for_status().text.strip() == "TRUE"


def _ends_soon(event: dict[str, Any]) -> bool:
    if event["EventType"] not in _AZURE_ENDINGS:
        return False
    try:
        not_before = parsedate_to_datetime(event.get("NotBefore", ""))
    except ValueError:  # It is empty once the event has started.
        return True
    return not_before.timestamp() - time.time() <= _AZURE_LEAD_SECONDS


def _azure_has_notice(client: "Client") -> bool:
    headers = {"Metadata": "true"}
    reply = client.get("/metadata/scheduledevents", params={"api-version": "2020-07-01"}, headers=headers)
    ending_machines = []
    for event in reply.raise_for_status().json()["Events"]:
        if _ends_soon(event):
            ending_machines += event["Resources"]
    if not ending_machines:
        return False
    # Every machine of a scale set is told of the events of all, so each looks for its own name.
    as_text = {"api-version": "2021-02-01", "format": "text"}
    own_name = client.get("/metadata/instance/compute/name", params=as_text, headers=headers).raise_for_status().text
    return own_name in ending_machines


# For each provider, the function that asks, and the address of its metadata service.
_PROVIDERS = {
    "aws": (_aws_has_notice, "http://169.254.169.254"),
    "gcp": (_gcp_has_notice, "http://metadata.google.internal"),
    "azure": (_azure_has_notice, "http://169.254.169.254"),
}


@contextmanager
def watching_for_preemption(notice: PreemptionNotice | None, on_notice: Callable[[], None]) -> Iterator[None]:
    """Calls `on_notice` once, from another thread, if a notice comes while the block runs.

    Nothing waits for that thread, so a slow or absent service delays nothing.
    """
    ended = threading.Event()
    if notice:
        threading.Thread(target=_poll, args=(notice, on_notice, ended), name="milepost-notice", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _poll(notice: PreemptionNotice, on_notice: Callable[[], None], ended: threading.Event) -> None:
    import httpx

    has_notice, default_url = _PROVIDERS[notice.provider]
    failures = 0
    # The environment's proxy is ignored, since it would answer for its own machine.
    with httpx.Client(base_url=notice.url or default_url, timeout=_TIMEOUT_SECONDS, trust_env=False) as client:
        while not ended.is_set():
            try:
                is_ending = has_notice(client)
                failures = 0
            except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
                is_ending = False
                failures += 1
                if failures == _FAILURES_BEFORE_WARNING:
                    log.warning(
                        "The %s metadata service does not answer as it should (%s), so a preemption may go unnoticed. "
                        "Check hardware.preemption_notice.",
                        notice.provider,
                        type(error).__name__,
                    )
            if is_ending and not ended.is_set():
                log.warning("%s is about to take this machine away.", notice.provider)
                on_notice()
                return
            ended.wait(POLL_SECONDS)
