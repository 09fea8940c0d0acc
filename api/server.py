"""Runs a Prefect server, Milepost's deployments and a worker in one command.

The first signal lets running chunks commit before it stops. Signals are caught from before Prefect is imported, which
takes seconds, so that an early one also ends it cleanly.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..core.records import Record
from ..runtime.session.stop import StoppedError


class Serving(Record):
    api_url: str
    ui_url: str
    own_server: bool
    password_file: str | None = None
    """This holds the password of an own server, unless PREFECT_SERVER_API_AUTH_STRING has set one."""


def serve(port: int = 4200, *, on_ready: Callable[[Serving], None] = lambda _: None) -> None:
    """Runs a worker until SIGINT or SIGTERM, with a server on `port` unless one is configured."""
    with _stop_signals() as (stopping, hurrying), suppress(StoppedError):
        import asyncio

        from prefect.settings import get_current_settings

        from ..flows.deployments import deploy, work
        from ..flows.server import configured_password, password_file, prefect_server, short_timeout_client, shown

        def raise_if_stopped() -> None:
            if stopping.is_set():
                raise StoppedError("signal")

        settings = get_current_settings()
        with prefect_server(raise_if_stopped, port=port) as url:
            with short_timeout_client(30) as client:
                deploy(client)
            ui_url = (settings.api.url and settings.ui_url) or url.removesuffix("/api")
            serving = Serving(api_url=shown(url), ui_url=shown(ui_url), own_server=not settings.api.url)
            if serving.own_server and not configured_password():
                serving = serving.replace(password_file=str(password_file()))
            raise_if_stopped()
            asyncio.run(work(stopping, hurrying, lambda: on_ready(serving)))


@contextmanager
def _stop_signals() -> Iterator[tuple[threading.Event, threading.Event]]:
    """Yields two events. Any signal sets `stopping`, and a Ctrl-C after that sets `hurrying`."""
    stopping = threading.Event()
    hurrying = threading.Event()

    def handle(number: int, _frame: object) -> None:
        if stopping.is_set() and number == signal.SIGINT:
            hurrying.set()
        else:
            stopping.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield stopping, hurrying
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
