"""Has Prefect continue a run on a schedule."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..core.errors import BadInputError, MilepostError
from ..core.records import Record
from ..core.text import parse_duration
from ..runtime.session.stop import Stop
from ..runtime.setup.request import Request
from ..runtime.setup.target import open_target, run_of
from ..storage.run import control
from ..storage.run.ledger import open_run
from ..storage.run.state import RunState
from ..storage.store import open_store
from ..storage.store.folder import note_mounted
from ..storage.sweeps import latest_definition, read_pause
from .training import Path, prepare

if TYPE_CHECKING:
    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

_DEFAULT_EVERY = "30m"
_SLICE_SHARE = 0.9  # of the time between ticks, so that one has ended when the next looks at the run
_SHORTEST_SLICE_SECONDS = 300  # start-up would take most of a shorter one


class Schedule(Record):
    run: str
    active: bool
    every: str | None = None
    cron: str | None = None
    time_limit: str | None = None
    stop_after_chunks: int | None = None
    paused: bool = False
    """This says whether the run is paused, in which case ticks leave it alone."""
    worker_online: bool = False
    complete: bool = False
    """The run is complete, so no schedule was made."""


def schedule(
    target: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    every: str | None = None,
    cron: str | None = None,
    timezone: str | None = None,
    time_limit: str | None = None,
    stop_after_chunks: int | None = None,
) -> Schedule:
    """Has Prefect continue the run, a slice at each tick, until it is complete. An interval starts now."""
    every = every if every is not None or cron is not None else _DEFAULT_EVERY
    request = Request.of({"target": target, "overrides": overrides}, purpose="prepare")
    Stop(request.replace(time_limit=time_limit, stop_after_chunks=stop_after_chunks))  # refuses bad bounds
    when, gap_seconds = _timetable(every, cron, timezone)
    if time_limit is None and stop_after_chunks is None:
        time_limit = f"{max(_SHORTEST_SLICE_SECONDS, _SLICE_SHARE * gap_seconds) / 60:.10g}m"
    bounds: dict[str, Any] = {"time_limit": time_limit, "stop_after_chunks": stop_after_chunks}
    is_sweep = _is_sweep(request)
    if is_sweep and (stop_after_chunks or overrides):
        raise BadInputError("A sweep's schedule takes neither --stop-after-chunks nor --set.", "Use --time-limit.")
    if is_sweep:
        store = run_of(request.target, request.overrides)
        run, paused = store.url, read_pause(store) is not None
    else:
        run, state = _register(request)
        paused = state.phase == "paused"
        if state.finished:
            return Schedule(run=run, active=False, complete=True)
    bounds = {"time_limit": time_limit} if is_sweep else bounds
    note_mounted(run)

    from ..flows import deployments, schedules
    from ..flows.server import prefect_server, short_timeout_client

    with prefect_server(), short_timeout_client(30) as client:
        if not deployments.continuation(client, of_sweeps=is_sweep):
            deployments.deploy(client)
        deployment_id = deployments.continuation(client, of_sweeps=is_sweep)
        assert deployment_id
        schedules.put(client, deployment_id, when, run, bounds)
        if not is_sweep:
            control.note_schedule(open_store(run), schedules.longest_gap(when))
        if every:
            client.create_flow_run_from_deployment(deployment_id, parameters={"run": run, **bounds})
        pool = client.read_work_pool(client.read_deployment(deployment_id).work_pool_name or deployments.POOL)
    online = pool.status is not None and pool.status.value == "READY"
    return Schedule(run=run, active=True, every=every, cron=cron, paused=paused, worker_online=online, **bounds)


def unschedule(target: Path, overrides: Mapping[str, Any] | None = None) -> Schedule:
    """Switches the run's schedule off. A tick that is training goes on to its bound."""
    run = (store := run_of(os.fspath(target), overrides)).url
    with suppress(MilepostError):  # A run that is out of reach, or gone, can still lose its schedule.
        control.forget_schedule(store)

    from ..flows import deployments, schedules
    from ..flows.server import prefect_server, short_timeout_client

    with prefect_server(), short_timeout_client(30) as client:
        both = filter(None, (deployments.continuation(client, of_sweeps=kind) for kind in (False, True)))
        if not (deployment_id := next((each for each in both if schedules.of_run(client, each, run)), None)):
            raise BadInputError(f"{run} has no schedule on this Prefect server.", "Check the path and PREFECT_API_URL.")
        schedules.switch_off(client, deployment_id, run)
    return Schedule(run=run, active=False)


def _timetable(
    every: str | None, cron: str | None, timezone: str | None
) -> "tuple[CronSchedule | IntervalSchedule, float]":
    """Returns Prefect's schedule, and the shortest time between two of its ticks."""
    if every is not None and (cron is not None or timezone):
        raise BadInputError("--every was given with --cron or --timezone.", "Give --every, or else --cron.")
    from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

    if every is not None:
        try:
            if not 1 <= (seconds := parse_duration(every)) <= 366 * 86_400:
                raise ValueError(f"{every!r} is not between a second and a year")
        except ValueError as error:
            raise BadInputError(f"The interval {error}.", "Write it as in --every 30m.") from None
        return IntervalSchedule(interval=timedelta(seconds=seconds), anchor_date=datetime.now(UTC)), seconds

    from croniter import croniter

    try:
        when = CronSchedule(cron=str(cron), timezone=timezone or "UTC")
        ticks = croniter(str(cron), datetime.now(UTC))
        return when, min(after - before for before, after in pairwise(ticks.get_next(float) for _ in range(50)))
    except ValueError:
        raise BadInputError(
            f"{cron!r} in the time zone {timezone or 'UTC'} is not a schedule.",
            "Give five fields, as in --cron '0 22 * * *', and a zone such as Europe/Paris.",
        ) from None


def _is_sweep(request: Request) -> bool:
    return latest_definition(run_of(request.target, request.overrides)) is not None


def _register(request: Request) -> tuple[str, RunState]:
    """Ticks know only the run's URL, so what the caller asks for goes into the store first.

    Returns that URL, and the run's state.
    """
    from ..runtime.session.opening import open_session
    from ..runtime.setup.checks import check

    target = open_target(request.target, request.overrides)
    run, state = target.store.url, target.head.state
    if not state or (target.given and not state.plan):
        with open_session(request):
            pass  # the first tick prepares the data, on the worker
    elif target.given:
        check(target, request, raise_if_stopped=lambda: None)
        free: Any = dict.fromkeys(["chunk", "hardware", "evaluate", "keep", "log"], True) | {"train": {"on_divergence"}}
        if not state.checkpoints or target.config.model_dump(include=free) != state.config.model_dump(include=free):
            prepare(request.target, request.overrides)
    head, state = open_run(target.store)
    state = control.with_pause(target.store, head, state)
    if state.phase == "failed" and not state.error_may_pass and not state.claim:
        raise BadInputError(f"{run} has failed: {state.error}", f"Then start it explicitly: milepost train {run}")
    return run, state
