"""The schedules of the `continue/run` deployment: one for each run."""

from datetime import UTC, datetime
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import DeploymentSchedule, FlowRun, StateType
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.states import Completed

from ...tasks.history import names

MISSED = "Missed"

_PAGE = 200


def put(
    client: SyncPrefectClient,
    deployment_id: UUID,
    when: CronSchedule | IntervalSchedule,
    run: str,
    bounds: dict[str, object],
) -> None:
    """Takes the place of any schedule that the run has."""
    for earlier in of_run(client, deployment_id, run):
        client.delete_deployment_schedule(deployment_id, earlier.id)
    schedule = DeploymentScheduleCreate(schedule=when, slug=names.key(run), parameters={"run": run, **bounds})
    client.create_deployment_schedules(deployment_id, [schedule])


def of_run(client: SyncPrefectClient, deployment_id: UUID, run: str) -> list[DeploymentSchedule]:
    return [each for each in client.read_deployment_schedules(deployment_id) if _run_of(each) == run]


def switch_off(client: SyncPrefectClient, deployment_id: UUID, run: str | None, own: UUID | None = None) -> bool:
    """The schedules of `run`, and the one called `own`. Returns whether any was on."""
    schedules = client.read_deployment_schedules(deployment_id)
    active = {each.id for each in schedules if each.active and (_run_of(each) == run or each.id == own)}
    for schedule_id in active:
        client.update_deployment_schedule(deployment_id, schedule_id, active=False)
    # Prefect withdraws the ticks to come, but not those that are late.
    for tick in _due_ticks(client, deployment_id) if active else ():
        if schedule_of(tick) in active:
            client.set_flow_run_state(tick.id, Completed(name=MISSED, message="The schedule was switched off."))
    return bool(active)


def drop_missed_ticks(client: SyncPrefectClient, deployment_id: UUID) -> None:
    """Of each schedule's ticks that no worker has taken, only the newest is left to run."""
    seen = set()
    for tick in _due_ticks(client, deployment_id):
        if (schedule := schedule_of(tick)) in seen:
            client.set_flow_run_state(tick.id, Completed(name=MISSED, message="A later tick is due."))
        seen.add(schedule)


def schedule_of(flow_run: FlowRun) -> UUID | None:
    """None if it was asked for by a person."""
    return flow_run.created_by.id if flow_run.created_by and flow_run.created_by.type == "SCHEDULE" else None


def _due_ticks(client: SyncPrefectClient, deployment_id: UUID) -> list[FlowRun]:
    """Newest first."""
    due = filters.FlowRunFilter(
        deployment_id=filters.FlowRunFilterDeploymentId(any_=[deployment_id]),
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=[StateType.SCHEDULED])),
        expected_start_time=filters.FlowRunFilterExpectedStartTime(before_=datetime.now(UTC)),
    )
    found: list[FlowRun] = []
    while page := client.read_flow_runs(
        flow_run_filter=due, sort=FlowRunSort.EXPECTED_START_TIME_DESC, limit=_PAGE, offset=len(found)
    ):
        found += page
    return [flow_run for flow_run in found if schedule_of(flow_run)]


def _run_of(schedule: DeploymentSchedule) -> str:
    return str(schedule.parameters.get("run")).rstrip("/")
