"""Keeps Prefect and the other reporters up to date with a session, and hears Cancel and Pause.

Training waits for none of it.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.runtime import flow_run as this_flow_run

from ..core.records import Evaluation, TaskEvaluation
from ..storage.run.references import Reference
from ..storage.store import urls
from ..tasks.session.session import Session
from ..tasks.tracking import names
from ..tasks.tracking.artifacts import Artifacts, describe_evaluation
from ..tasks.tracking.background import Background
from ..tasks.tracking.checkpoint_history import CheckpointHistory
from ..tasks.tracking.events import Committed, Evaluated, Event, Prepared
from ..tasks.tracking.loggers import TensorBoard, WeightsAndBiases
from .deploy.client import PrefectUnavailableError, brief_client
from .suspension import Suspension

log = logging.getLogger(__name__)

_PREFECT_SECONDS = 5
_LOGGER_RETRY_SECONDS = 60
_CATCH_UP_SECONDS = 60
_HURRIED_SECONDS = 3


def current_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def name_after(client: SyncPrefectClient, run: str) -> None:
    flow_run = current_flow_run()
    name, tags = f"{this_flow_run.flow_name} {names.label(run)}", {*flow_run.tags, f"run:{names.label(run)}"}
    client.update_flow_run(flow_run.id, name=name, tags=sorted(tags))


@contextmanager
def recording(session: Session, suspension: Suspension, after_release: ExitStack) -> Iterator[None]:
    """The reporters' last round comes after the release, which a machine that is going down needs first."""
    config, flow_run_id = session.setup.config, current_flow_run().id
    checkpoint_history = CheckpointHistory(session.store.impatient())
    artifacts, named = Artifacts(checkpoint_history, flow_run_id), False

    def hear_people(client: SyncPrefectClient) -> None:
        state = client.read_flow_run(flow_run_id).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            session.stop.cancel()
        suspension.hear(state)

    def update_prefect() -> None:
        nonlocal named
        with brief_client() as client:
            hear_people(client)  # without a worker, nobody sends a signal
            if not named:
                name_after(client, session.store.url)
                named = True
            artifacts.send(client, session.state, last=session.outcome is not None)

    def wake(event: Event) -> None:
        for reporter in reporters if isinstance(event, Prepared | Committed | Evaluated) else ():
            reporter.wake()

    def finish() -> None:
        seconds = min(_CATCH_UP_SECONDS, session.stop.spare_seconds())
        deadline = time.monotonic() + max(_HURRIED_SECONDS, seconds)
        for reporter in reporters:
            reporter.end()
        for reporter in reporters:
            reporter.join(deadline - time.monotonic())

    reporters = [Background("Prefect", update_prefect, _PREFECT_SECONDS)]
    if config.log.tensorboard:
        reporters.append(Background("TensorBoard", TensorBoard(checkpoint_history).catch_up, _LOGGER_RETRY_SECONDS))
    if config.log.wandb_project:
        wandb = WeightsAndBiases(checkpoint_history, config)
        reporters.append(Background("Weights & Biases", wandb.catch_up, _LOGGER_RETRY_SECONDS, then=wandb.close))
    session.subscribe(checkpoint_history, artifacts, wake)
    after_release.callback(finish)
    try:
        yield
    finally:
        # A worker passes Cancel on as a SIGTERM, like that of a machine going down. Only the server knows which.
        if session.stop.signal and not session.stop.paused:
            with suppress(PrefectUnavailableError), brief_client(_HURRIED_SECONDS, retries=0) as client:
                hear_people(client)


def record_evaluation(checkpoint: str, evaluation: Evaluation | TaskEvaluation) -> None:
    run = urls.absolute(Reference.parse(checkpoint).run)
    artifact = ArtifactCreate(
        key=f"score-{names.key(run)}",
        type="markdown",
        data=describe_evaluation(checkpoint, evaluation),
        flow_run_id=current_flow_run().id,
    )
    try:
        with brief_client() as client:
            name_after(client, run)
            client.create_artifact(artifact)
    except PrefectUnavailableError as error:
        log.warning("%s The result is in this log only.", error.cause)
