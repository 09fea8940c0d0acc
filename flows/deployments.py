"""Sets a Prefect server up for Milepost: a deployment for each flow, a work pool, and an automation.

A machine that vanishes cannot tell Prefect, so its flow run would stay Running for ever. The automation marks it as
crashed once its heartbeats stop. `prefect.yaml` describes the same deployments, so a change here belongs there too.
"""

from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.objects import StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from .harness import HEARTBEAT_SECONDS, TAG
from .pipeline import continue_run, prepare, pretrain
from .scoring import evaluate
from .sweeping import sweep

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
