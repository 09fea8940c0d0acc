"""Tells people that a run is complete, has failed or is unwell, through Apprise.

The URLs are secrets. They are named by their place in the list, and never by their text or a hash of it.
"""

import os
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...core.errors import MilepostError
from ...core.text import printable
from ...core.units import format_count
from ...storage.run import layout
from ...storage.run.state import RunState
from ...storage.run.status import Status
from ...storage.store import Store
from .background import Background
from .events import Committed, Evaluated, Event
from .names import label
from .notifying import notify

VARIABLE = "MILEPOST_NOTIFY"

_FAREWELL_SECONDS = 30
_RETRY_SECONDS = 60
_LONGEST_BODY = 1500


class Alert(NamedTuple):
    key: str
    """An alert with this key is sent once."""
    level: str
    title: str
    body: str


def alerts_for(status: Status, state: RunState) -> list[Alert]:
    name, alerts = label(status.run), []
    for finding in status.health:
        if not (status.state == "failed" and state.diverged):  # The failure's own message says more.
            key = f"{finding.kind}-{state.revised_slot * (finding.kind != 'repetition')}-{finding.episode}"
            alerts.append(Alert(key, "warning", f"{name}: {finding.kind}", finding.message))
    if status.state == "complete" and state.latest:
        loss = "" if status.validation_loss is None else f", with validation loss {status.validation_loss:.4f}"
        body = " ".join(
            [f"{status.step:,} steps and {format_count(status.tokens)} tokens{loss}.", *(it.body for it in alerts)]
        )
        level = "warning" if alerts else "success"
        alerts.append(Alert(f"complete-{layout.slot_of(state.latest.id)}", level, f"{name} is complete", body))
    # A machine that broke down is replaced, as one that was preempted is.
    if status.state == "failed" and not (state.machine_faults and state.error_may_pass):
        key = f"{'failing' if state.error_may_pass else 'failed'}-{state.revised_slot}-{state.step}"
        alerts.append(Alert(key, "failure", f"{name} has failed at step {status.step:,}", status.error or ""))
    return [
        alert._replace(body=f"{printable(alert.body)[:_LONGEST_BODY]}\n{printable(status.run)}") for alert in alerts
    ]


def alert_of_refusal(url: str, error: MilepostError, slot: int) -> Alert:
    """Tells of a start that failed before its claim. It is sent again once the ledger has moved on from `slot`."""
    body = f"{printable(str(error))[:_LONGEST_BODY]}\n{printable(url)}"
    # The text of an outage differs from try to try.
    kind = type(error).__name__ if error.may_pass else zlib.crc32(body.encode())
    return Alert(f"refused-{slot}-{kind}", "failure", f"{label(url)} cannot go on", body)


@contextmanager
def alerting(
    store: Store, look: Callable[[], list[Alert]], spare_seconds: Callable[[], float]
) -> Iterator[Callable[[Event | None], None]]:
    """Sends what `look` finds, on a thread for each URL: now, after each commit and at the end.

    It gives a subscriber, for which None also starts a round. Only the last round is waited for.
    """
    urls = filter(None, re.split(r"[\s,]+(?=[\w+.-]+://)", os.environ.get(VARIABLE, "").strip(" ,\r\n")))
    impatient = store.impatient()
    senders = [
        Background(f"URL {number} of {VARIABLE}", _Recipient(impatient, number, url, look).catch_up, _RETRY_SECONDS)
        for number, url in enumerate(urls, 1)
    ]

    def wake(event: Event | None) -> None:
        for sender in senders if isinstance(event, Committed | Evaluated | None) else ():
            sender.wake()

    try:
        yield wake
    finally:
        deadline = time.monotonic() + min(_FAREWELL_SECONDS, spare_seconds())
        for sender in senders:
            sender.end()
        for sender in senders:
            sender.join(deadline - time.monotonic())


class _Recipient:
    """Each delivery leaves a mark in the store. One that fails is tried again, also by a later process."""

    def __init__(self, store: Store, number: int, url: str, look: Callable[[], list[Alert]]) -> None:
        self._store, self._number, self._url, self._look = store, number, url, look
        self._sent: set[str] = set()
        self._marked: set[str] = set()
        self._is_readable: bool | None = None

    def catch_up(self) -> None:
        if due := {f"{alert.key}.{self._number}": alert for alert in self._look()}:
            with suppress(MilepostError):  # That the store has failed is the news most worth sending.
                self._marked = set(self._store.names(layout.ALERTS))
        for name, alert in due.items():
            if name not in self._sent | self._marked:
                if not notify(self._url, alert.body, alert.title, alert.level):
                    self._require_readable()
                    raise ConnectionError("It did not take an alert, which will be tried again.")
                self._sent.add(name)
                self._is_readable = True
            if name not in self._marked:
                with suppress(MilepostError):
                    self._store.write(f"{layout.ALERTS}/{name}", b"")
        self._require_readable()  # A typing error then shows at the start, and not when the run has failed.

    def _require_readable(self) -> None:
        if self._is_readable is None:
            self._is_readable = notify(self._url)
        if not self._is_readable:
            raise ValueError("It is not a URL that Apprise knows.")
