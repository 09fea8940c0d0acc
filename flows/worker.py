"""A process worker that outlasts an outage, and lets its flows commit before it stops.

`prefect worker start` kills its flows when it is stopped, and when it gives up on the server.
"""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker

from .deploy.client import API_ERRORS, PrefectUnavailableError, brief_client
from .deployments import POOL, continuation
from .schedules import drop_missed_ticks

log = logging.getLogger(__name__)

_QUERY_SECONDS = 2
_TICK_SECONDS = 0.1
_HOOKS = {"cancellation", "crashed"}  # Prefect runs these in short processes of their own, which end by themselves


async def work(stopping: threading.Event, hurrying: threading.Event, on_ready: Callable[[], None]) -> None:
    """Returns when `stopping` is set and its flows have ended. With `hurrying`, they are killed."""
    others = set(psutil.Process().children())
    settings = get_current_settings().worker
    # A tick that is fetched early only waits in its process, where it holds memory.
    async with ProcessWorker(work_pool_name=POOL, prefetch_seconds=_QUERY_SECONDS) as worker:
        on_ready()
        polling = asyncio.create_task(_poll(worker, settings.heartbeat_seconds))
        while not stopping.is_set() and not polling.done():
            await asyncio.sleep(_TICK_SECONDS)
        polling.cancel()
        ending = asyncio.create_task(_end_flows(others, hurrying))
        while _flows(others):
            await asyncio.sleep(_TICK_SECONDS)
    # Leaving the worker waits for flows that it was still starting, so they must hear of the stop too.
    ending.cancel()
    with suppress(asyncio.CancelledError):
        await polling


async def _poll(worker: ProcessWorker, heartbeat_seconds: float) -> None:
    synced, failing = time.monotonic(), False
    while True:
        try:
            if time.monotonic() - synced > heartbeat_seconds:
                await worker.sync_with_backend()
                synced = time.monotonic()
            await asyncio.to_thread(_drop_missed_ticks)
            await worker.get_and_submit_flow_runs()
            failing = False
        except (*API_ERRORS, PrefectUnavailableError):
            if not failing:
                log.warning("The Prefect server does not answer. Flows that are running go on.")
            failing = True
        await asyncio.sleep(_QUERY_SECONDS)


def _drop_missed_ticks() -> None:
    """Before they are fetched, since each would start a process."""
    with brief_client() as client:
        for deployment_id in filter(None, (continuation(client), continuation(client, of_sweeps=True))):
            drop_missed_ticks(client, deployment_id)


def _flows(others: set[psutil.Process]) -> set[psutil.Process]:
    return set(psutil.Process().children()) - others


async def _end_flows(others: set[psutil.Process], hurrying: threading.Event) -> None:
    warned: set[psutil.Process] = set()
    while True:
        for flow in _flows(others):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if hurrying.is_set():
                    os.killpg(flow.pid, signal.SIGKILL)  # the worker gives each flow a process group
                elif flow not in warned and not _HOOKS.intersection(flow.cmdline()):
                    if not warned:
                        log.info("Waiting for running flows to commit. Press Ctrl-C again to kill them.")
                    flow.terminate()
                    warned.add(flow)
        await asyncio.sleep(_TICK_SECONDS)
