"""Reads Prefect's history, and runs a deployment's flow run as a worker would, but in this process."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from prefect import get_client
from prefect.client.schemas import filters
from prefect.exceptions import Pause
from prefect.flow_engine import run_flow
from prefect.states import Pending, Suspended

from milepost.flows import continue_run
from milepost.monitoring.names import label

from .processes import wait_until
from .quick import LocalTrainer


def local_trainer():
    return patch("milepost.runtime.session.trainer_proxy.TrainerClient", LocalTrainer)


def ask(method, *arguments, **options):
    with get_client(sync_client=True) as client:
        return getattr(client, method)(*arguments, **options)


def flow_runs_of(run):
    """Oldest first."""
    tagged = filters.FlowRunFilter(tags=filters.FlowRunFilterTags(all_=[f"run:{label(str(run))}"]))
    return sorted(ask("read_flow_runs", flow_run_filter=tagged), key=lambda flow_run: flow_run.start_time)


def within(flow_run):
    return {"flow_run_filter": filters.FlowRunFilter(id=filters.FlowRunFilterId(any_=[flow_run.id]))}


def task_runs_of(flow_run, count):
    """By name, once the server has recorded the end of `count`."""

    def recorded():
        found = ask("read_task_runs", **within(flow_run))
        return sum(each.state.is_final() for each in found if each.state) >= count and found

    return {each.name: each for each in wait_until(recorded, seconds=60)}


def artifacts_of(flow_run):
    return {each.key.partition("-")[0]: each for each in ask("read_artifacts", **within(flow_run))}


def logs_of(flow_run):
    return ask("read_logs", log_filter=filters.LogFilter(flow_run_id=filters.LogFilterFlowRunId(any_=[flow_run.id])))


def schedules_of(run):
    deployment = ask("read_deployment_by_name", "continue/run")
    return [each for each in deployment.schedules if each.parameters["run"] == str(run)]


def run_deployment(flow, **parameters):
    """Returns the state in which it ended."""
    deployment = ask("read_deployment_by_name", f"{flow.name}/run")
    return take(flow, ask("create_flow_run_from_deployment", deployment.id, parameters=parameters))


def take(flow, flow_run):
    ask("set_flow_run_state", flow_run.id, Pending())
    with suppress(Pause):  # A worker's process exits with 0 on this.
        run_flow(flow, ask("read_flow_run", flow_run.id), parameters=flow_run.parameters, return_type="state")
    return ask("read_flow_run", flow_run.id).state


def press_pause(flow_run_id):
    """Sends what the button in Prefect's UI does."""
    ask("set_flow_run_state", flow_run_id, Suspended(timeout_seconds=300), force=True)


def run_tick(run):
    [schedule] = schedules_of(run)
    return run_deployment(continue_run, **schedule.parameters)


def late_ticks(run, days):
    """Has the server make the ticks of the last `days`, as if no worker had been up. Oldest first."""
    deployment, now = ask("read_deployment_by_name", "continue/run"), datetime.now(UTC)
    period = {"start_time": (now - timedelta(days)).isoformat(), "end_time": now.isoformat(), "min_runs": days}
    ask("request", "POST", f"/deployments/{deployment.id}/schedule", json=period)
    made = filters.FlowRunFilter(created_by=filters.FlowRunFilterCreatedBy(id_=[schedules_of(run)[0].id]))
    return sorted(ask("read_flow_runs", flow_run_filter=made), key=lambda tick: tick.expected_start_time)
