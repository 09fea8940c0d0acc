"""Sends the alert for a start that fails before it has claimed the run.

The ledger knows nothing of such a start, and on a machine that has just rebooted nobody reads the log. A supervisor
may repeat it every minute, so each refusal is sent once. The mark of that goes into the run, where every machine sees
it, or into this machine's cache when the run cannot be read.
"""

import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...core.caches import cache_folder
from ...core.errors import BusyError, MilepostError
from ...core.redaction import redact_url
from ...storage.run.ledger import open_run
from ...storage.store import digest_of, open_store
from ..setup.request import Request
from ..setup.target import run_of
from ..tracking.alerts import VARIABLE, alert_of_refusal, alerting


@contextmanager
def alerting_if_refused(request: Request) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise  # The run is in other hands, or was left alone on purpose.
    except MilepostError as error:
        if os.environ.get(VARIABLE) and request.purpose != "prepare":
            _send(request, error)
        raise


def forget_refusals(request: Request) -> None:
    """After a start that got through, the same refusal is news again."""
    if os.environ.get(VARIABLE):
        shutil.rmtree(_own_marks(request), ignore_errors=True)


def _send(request: Request, error: MilepostError) -> None:
    url = redact_url(request.target)
    marks = open_store(str(_own_marks(request)))
    slot = 0
    with suppress(MilepostError):  # The config or the run may be what was refused.
        store = run_of(request.target, request.overrides)
        url = store.url
        slot = open_run(store)[0].next_slot
        marks = store
    alert = alert_of_refusal(url, error, slot)
    with alerting(marks, lambda: [alert], lambda: math.inf):
        pass  # Its last round sends the alert.


def _own_marks(request: Request) -> Path:
    return cache_folder() / "refusals" / digest_of(request.target)
