"""Sets a Prefect server up for Milepost, and runs the worker that takes its flow runs.

Each flow has a deployment, which `prefect.yaml` describes too. A machine that vanishes cannot tell Prefect, so an
automation marks its flow run as crashed once its heartbeats stop.

`prefect worker start` kills its flows when it is stopped, and when it gives up on the server. Either would lose a chunk
of training. So Prefect's worker is driven here by a loop that never gives up, and a stop sends each flow a SIGTERM and
waits for it.
"""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from .harness import HEARTBEAT_SECONDS, TAG
from .pipeline import continue_run, prepare, pretrain
from .schedules import drop_missed_ticks
from .scoring import evaluate
from .server import API_ERRORS, PrefectUnavailableError, short_timeout_client
from .sweeping import sweep

log = logging.getLogger(__name__)

POOL = "milepost"
AUTOMATION = "milepost: mark flow runs of dead machines as crashed"

_CRASHED_AFTER_SECONDS = 3 * HEARTBEAT_SECONDS
"""A heartbeat or two may be late or lost on a machine that is alive."""


def deploy(client: SyncPrefectClient) -> None:
    """May be repeated. It keeps schedules, and leaves alone a pool or an automation that is there."""
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    for flow in (pretrain, continue_run, prepare, evaluate, sweep):
        RunnerDeployment.from_flow(
            flow,
            name="run",
            tags=[TAG],
            work_pool_name=POOL,
            job_variables={"env": {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS)}},
            entrypoint_type=EntrypointType.MODULE_PATH,
        ).apply()
    if not client.read_automations_by_name(AUTOMATION):
        client.create_automation(crash_automation())


def crash_automation(silence_seconds: float = _CRASHED_AFTER_SECONDS) -> AutomationCore:
    trigger = EventTrigger.model_validate(
        {
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            # Other flows on the server beat less often, and would be taken for dead.
            "match_related": {"prefect.resource.id": f"prefect.tag.{TAG}"},
            "after": {"prefect.flow-run.heartbeat"},
            "expect": {"prefect.flow-run.*"},
            "for_each": {"prefect.resource.id"},
            "posture": Posture.Proactive,
            "within": timedelta(seconds=silence_seconds),
        }
    )
    message = "Its machine has gone silent. The run is intact up to its latest commit."
    action = ChangeFlowRunState(state=StateType.CRASHED, message=message)
    return AutomationCore(name=AUTOMATION, trigger=trigger, actions=[action])


def continuation(client: SyncPrefectClient, *, of_sweeps: bool = False) -> UUID | None:
    """Returns the id of the deployment that carries the schedules of runs, or of sweeps, if it exists."""
    try:
        return client.read_deployment_by_name("sweep/run" if of_sweeps else "continue/run").id
    except ObjectNotFound:
        return None


_QUERY_SECONDS = 2
"""How often the server is asked for flow runs."""
_WATCH_SECONDS = 0.1
"""How often the stop events and the flows' processes are looked at."""
_HOOKS = {"cancellation", "crashed"}
"""Prefect runs these hooks in short processes of their own, which end by themselves."""


async def work(stopping: threading.Event, hurrying: threading.Event, on_ready: Callable[[], None]) -> None:
    """Returns when `stopping` is set and its flows have ended. With `hurrying`, they are killed."""
    earlier_children = set(psutil.Process().children())
    settings = get_current_settings().worker
    # A tick that is fetched early only waits in its process, where it holds memory.
    async with ProcessWorker(work_pool_name=POOL, prefetch_seconds=_QUERY_SECONDS) as worker:
        on_ready()
        polling = asyncio.create_task(_poll(worker, settings.heartbeat_seconds))
        while not stopping.is_set() and not polling.done():
            await asyncio.sleep(_WATCH_SECONDS)
        polling.cancel()
        ending = asyncio.create_task(_end_flows(earlier_children, hurrying))
        while _flow_processes(earlier_children):
            await asyncio.sleep(_WATCH_SECONDS)
    # Leaving the worker waits for flows that it was still starting, so they must hear of the stop too.
    ending.cancel()
    with suppress(asyncio.CancelledError):
        await polling


async def _poll(worker: ProcessWorker, heartbeat_seconds: float) -> None:
    last_sync = time.monotonic()
    failing = False
    while True:
        try:
            if time.monotonic() - last_sync > heartbeat_seconds:
                await worker.sync_with_backend()
                last_sync = time.monotonic()
            await asyncio.to_thread(_drop_missed_ticks)
            await worker.get_and_submit_flow_runs()
            failing = False
        except (*API_ERRORS, PrefectUnavailableError):
            if not failing:
                log.warning("The Prefect server does not answer. Flows that are running go on.")
            failing = True
        await asyncio.sleep(_QUERY_SECONDS)


def _drop_missed_ticks() -> None:
    """This comes before the ticks are fetched, since each would start a process."""
    with short_timeout_client() as client:
        for deployment_id in (continuation(client), continuation(client, of_sweeps=True)):
            if deployment_id:
                drop_missed_ticks(client, deployment_id)


def _flow_processes(earlier_children: set[psutil.Process]) -> set[psutil.Process]:
    return set(psutil.Process().children()) - earlier_children


async def _end_flows(earlier_children: set[psutil.Process], hurrying: threading.Event) -> None:
    """Sends each flow one SIGTERM, on which it commits and ends. It runs until it is cancelled."""
    terminated: set[psutil.Process] = set()
    while True:
        for flow in _flow_processes(earlier_children):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                if hurrying.is_set():
                    os.killpg(flow.pid, signal.SIGKILL)  # The worker gives each flow a process group.
                elif flow not in terminated and not _HOOKS.intersection(flow.cmdline()):
                    if not terminated:
                        log.info("Waiting for running flows to commit. Press Ctrl-C again to kill them.")
                    flow.terminate()
                    terminated.add(flow)
        await asyncio.sleep(_WATCH_SECONDS)
