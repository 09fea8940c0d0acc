"""Runs a Prefect server, for as long as it is needed, when no other is configured.

Prefect would start one by itself, but that one dies of a Ctrl-C meant for the run, outlives a killed parent, and is
stopped before it has recorded the last task runs. So the server is a child process of ours. It gets a socket that is
already bound, and is killed only once it has the history.
"""

import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from ...core.errors import BadInputError
from ...core.processes import spawn
from ...tasks.stage import recent_task_runs
from .client import PrefectUnavailableError
from .password import logged_in, server_password

NO_ANALYTICS = {"DO_NOT_TRACK": "1", "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}

_START_SECONDS = 300
"""The first start creates the database, which is slow on a busy machine or a network disk."""
_RECORD_SECONDS = 20
"""The longest wait for each part of the history, so that a stuck server cannot keep a command from exiting."""
_POLL_SECONDS = 0.1
_AWAITED_TASK_RUNS = 100
"""Only the latest task runs are waited for. Earlier ones have had time to be recorded."""
_SHOWN_OUTPUT_CHARACTERS = 1500
"""The end of a failed server's output, which is where its error is."""


@contextmanager
def prefect_server(raise_if_stopped: Callable[[], None] = lambda: None, *, port: int | None = None) -> Iterator[str]:
    """Yields the address of the API. The history stays in Prefect's usual database.

    With a `port`, the server is a full one, with the UI, the scheduler and automations.
    """
    settings = get_current_settings()
    if settings.api.url:
        with logged_in():
            yield settings.api.url
        return
    password = server_password()
    with _listen(port or 0) as listener, tempfile.TemporaryFile() as output:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        url = f"{origin}/api"
        environment = {"PREFECT_SERVER_CORS_ALLOWED_ORIGINS": origin}  # Prefect's default lets any web page in.
        if port is not None:
            environment |= _full_server_environment(settings.home)
        environment |= settings.to_environment_variables(exclude_unset=True) | NO_ANALYTICS
        environment["PREFECT_SERVER_API_AUTH_STRING"] = password
        server = spawn("milepost.flows.server_process", listener.fileno(), environment, output)
        listener.close()  # Otherwise a dead server's port would go on accepting connections.
        try:
            if not await_api(url, server, raise_if_stopped):
                output.seek(0)
                last_output = output.read().decode(errors="replace")[-_SHOWN_OUTPUT_CHARACTERS:]
                raise PrefectUnavailableError(
                    f"Prefect's server did not start:\n{last_output}",
                    "Set PREFECT_HOME to a new folder on a local disk, or PREFECT_API_URL to a running server.",
                )
            with temporary_settings({PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: password}), _awaiting_history():
                yield url
        finally:
            server.kill()  # SQLite has committed everything that the server reported.
            server.wait()


@contextmanager
def _awaiting_history() -> Iterator[None]:
    """On the way out, waits until the task runs are recorded. After a KeyboardInterrupt or an exit it does not."""
    task_runs: deque[str] = deque(maxlen=_AWAITED_TASK_RUNS)
    token = recent_task_runs.set(task_runs)
    try:
        yield
    except Exception:
        _await_history(task_runs)
        raise
    finally:
        recent_task_runs.reset(token)
    _await_history(task_runs)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise BadInputError(
            f"Port {port} cannot be used: {str(error).partition(' (')[0]}.",
            f"Give another with --port. If Prefect is there already: export PREFECT_API_URL=http://127.0.0.1:{port}/api",
        ) from None


def _full_server_environment(home: Path) -> dict[str, str]:
    """Returns defaults, which the user's own settings override."""
    return {
        "MILEPOST_WHOLE_SERVER": "1",
        "PREFECT_SERVER_UI_API_URL": "/api",  # relative, so that the UI also works through an SSH tunnel
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),  # the default, in site-packages, may be read-only
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
    }


def await_api(url: str, server: subprocess.Popen[bytes], raise_if_stopped: Callable[[], None]) -> bool:
    """Returns False if the server dies, or does not answer in time."""
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(timeout=1, trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            raise_if_stopped()
            with suppress(httpx.HTTPError):
                if client.get(f"{url}/health").is_success:
                    return True
            time.sleep(_POLL_SECONDS)
    return False


def _await_history(task_runs: deque[str]) -> None:
    """The server learns of task runs from events, which are sent and recorded in the background."""
    APILogWorker.drain_all(timeout=_RECORD_SECONDS, at_exit=False)
    EventsWorker.drain_all(timeout=_RECORD_SECONDS, at_exit=False)
    wanted = TaskRunFilter(id=TaskRunFilterId(any_=[UUID(run) for run in task_runs]))
    deadline = time.monotonic() + _RECORD_SECONDS
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while task_runs and time.monotonic() < deadline:
            runs = client.read_task_runs(task_run_filter=wanted)
            ended = [run for run in runs if run.state and run.state.is_final()]
            if len(ended) == len(task_runs):
                return
            time.sleep(_POLL_SECONDS)
