"""Tells people that a run is complete, has failed or is unhealthy, through Apprise.

Alerts are worked out from the run's status, so any process can send one that another was killed before sending. Each
has a key, and each delivery leaves a mark under that key in the store, so that it is not sent again.

The URLs are secrets. They are named by their place in the list, and never by their text or a hash of it.
"""

import os
import re
import shlex
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..core.errors import MilepostError
from ..core.text import counted, format_cost, format_count, printable
from ..storage.run import layout
from ..storage.run.state import RunState
from ..storage.store import Store
from .apprise_process import notify
from .events import Committed, Evaluated, Event, WentBack
from .names import label
from .reporters import BackgroundReporter
from .status import Status

NOTIFY_VARIABLE = "MILEPOST_NOTIFY"
"""The environment variable that lists the Apprise URLs."""

_LAST_ALERTS_SECONDS = 30
"""The longest that the end of a session waits for its last alerts."""
_RETRY_SECONDS = 60
"""A failed delivery is tried again after this long, unless a commit comes first."""
_MAX_BODY_CHARACTERS = 1500
"""Chat services limit the length of a message, and the run's URL must still fit after the body."""
_BETWEEN_URLS = re.compile(r"[\s,]+(?=[\w+.-]+://)")
"""A URL may have commas of its own, so only one before a scheme separates two."""


class Alert(NamedTuple):
    key: str
    """An alert with this key is sent once."""
    level: str
    title: str
    body: str


def alerts_for(status: Status, state: RunState) -> list[Alert]:
    """Returns every alert that applies now, whether or not it has been sent."""
    name = label(status.run, is_stage=state.is_stage)
    alerts = _health_alerts(name, status, state)
    if status.state == "complete" and state.latest:
        alerts.append(_completion_alert(name, status, layout.slot_of(state.latest.id), warnings=alerts))
    for recovery in state.recoveries:
        title = f"{name} has diverged, and went back to step {recovery.step:,}"
        body = f"{recovery} To see the cause: milepost diagnose {shlex.quote(status.run)} {recovery.onset_step}"
        alerts.append(Alert(f"recovered-{recovery.slot}", "warning", title, body))
    # A machine that broke down is replaced, as one that was preempted is, so nobody needs to act.
    if status.state == "failed" and not (state.machine_faults and state.error_may_pass):
        kind = "failing" if state.error_may_pass else "failed"
        title = f"{name} has failed at step {status.step:,}"
        alerts.append(Alert(f"{kind}-{state.revised_slot}-{state.step}", "failure", title, status.error or ""))
    return [alert._replace(body=_body(alert.body, status.run)) for alert in alerts]


def alerts_for_stages(whole: Status) -> list[Alert]:
    """Each stage sends its own alerts. This is the one that says that all are complete."""
    if whole.state != "complete":
        return []
    models = zlib.crc32(repr([stage.weights_sha256 for stage in whole.stages]).encode())
    alert = _completion_alert(label(whole.run), whole, models, warnings=[])
    names = ", ".join(str(stage.name) for stage in whole.stages)
    cost = "" if whole.cost is None else f" They cost {format_cost(whole.cost)}."
    return [alert._replace(body=_body(f"Its stages are {names}: {alert.body}{cost}", whole.run))]


def _health_alerts(name: str, status: Status, state: RunState) -> list[Alert]:
    if status.state == "failed" and state.diverged:  # The failure's own message says more.
        return []
    alerts = []
    for finding in status.health:
        # Once the run is revised, a finding is news again. That the data repeats is not.
        revision = 0 if finding.kind == "repetition" else state.revised_slot
        key = f"{finding.kind}-{revision}-{finding.episode}"
        alerts.append(Alert(key, "warning", f"{name}: {finding.kind}", finding.message))
    return alerts


def _completion_alert(name: str, status: Status, number: int, warnings: list[Alert]) -> Alert:
    """`number` tells this end of the run from a later one."""
    summary = f"{status.step:,} steps and {format_count(status.tokens)} tokens"
    if status.validation_loss is not None:
        summary += f", with validation loss {status.validation_loss:.4f}"
    if status.recoveries:
        summary += f", after {counted(len(status.recoveries), 'recovery', 'recoveries')} from a divergence"
    body = " ".join([f"{summary}.", *(warning.body for warning in warnings)])
    level = "warning" if warnings else "success"
    return Alert(f"complete-{number}", level, f"{name} is complete", body)


def _body(text: str, run: str) -> str:
    return f"{printable(text)[:_MAX_BODY_CHARACTERS]}\n{printable(run)}"


def refusal_alert(url: str, error: MilepostError, slot: int) -> Alert:
    """Tells of a start that failed before its claim. It is sent again once the ledger has moved on from `slot`."""
    body = _body(str(error), url)
    # The text of an outage differs from try to try, so its key goes by the type of the error.
    kind = type(error).__name__ if error.is_transient else zlib.crc32(body.encode())
    return Alert(f"refused-{slot}-{kind}", "failure", f"{label(url)} cannot go on", body)


@contextmanager
def alerting(
    store: Store, find_alerts: Callable[[], list[Alert]], spare_seconds: Callable[[], float]
) -> Iterator[Callable[[Event | None], None]]:
    """Sends what `find_alerts` finds, on a thread for each URL: now, after each commit and at the end.

    It yields a subscriber, which may also be called with None to start a round. Only the last round is waited for.
    """
    listed = os.environ.get(NOTIFY_VARIABLE, "").strip(" ,\r\n")
    urls = [url for url in _BETWEEN_URLS.split(listed) if url]
    impatient_store = store.without_retries()
    senders = []
    for number, url in enumerate(urls, 1):
        recipient = _Recipient(impatient_store, number, url, find_alerts)
        senders.append(BackgroundReporter(f"URL {number} of {NOTIFY_VARIABLE}", recipient.catch_up, _RETRY_SECONDS))

    def wake(event: Event | None) -> None:
        if isinstance(event, Committed | Evaluated | WentBack | None):
            for sender in senders:
                sender.wake()

    try:
        yield wake
    finally:
        deadline = time.monotonic() + min(_LAST_ALERTS_SECONDS, spare_seconds())
        for sender in senders:
            sender.end()
        for sender in senders:
            sender.join(deadline - time.monotonic())


class _Recipient:
    """One URL. Each delivery leaves a mark in the store. One that fails is tried again, also by a later process."""

    def __init__(self, store: Store, number: int, url: str, find_alerts: Callable[[], list[Alert]]) -> None:
        self._store = store
        self._number = number
        self._url = url
        self._find_alerts = find_alerts
        self._sent: set[str] = set()
        """What this process has sent, also if the store did not take the mark."""
        self._marked: set[str] = set()
        self._url_is_valid: bool | None = None

    def catch_up(self) -> None:
        due = {f"{alert.key}.{self._number}": alert for alert in self._find_alerts()}
        if due:
            with suppress(MilepostError):  # An alert must go out even if the store is down, which may be its news.
                self._marked = set(self._store.names(layout.ALERTS))
        for name, alert in due.items():
            if name in self._marked:
                continue
            if name not in self._sent:
                self._send(alert)
                self._sent.add(name)
            with suppress(MilepostError):
                self._store.write(f"{layout.ALERTS}/{name}", b"")
        self._require_valid_url()  # A typing error then shows at the start, and not when the run has failed.

    def _send(self, alert: Alert) -> None:
        if not notify(self._url, alert.body, alert.title, alert.level):
            self._require_valid_url()
            raise ConnectionError("It did not take an alert, which will be tried again.")
        self._url_is_valid = True

    def _require_valid_url(self) -> None:
        if self._url_is_valid is None:
            self._url_is_valid = notify(self._url)
        if not self._url_is_valid:
            raise ValueError("It is not a URL that Apprise knows.")
