"""Keeps Prefect, TensorBoard and Weights & Biases up to date with a session, and polls Prefect for Cancel and Pause.

Training must not wait for any of them, so each has a reporter on a thread of its own, which catches up from the store
when it is woken. Only the last round is waited for, and only for as long as the machine can spare.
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
from ..monitoring import names
from ..monitoring.artifacts import Artifacts, describe_evaluation
from ..monitoring.events import Committed, Evaluated, Event, Prepared, WentBack
from ..monitoring.loggers import TensorBoard, WeightsAndBiases
from ..monitoring.reporters import BackgroundReporter, CheckpointHistory
from ..runtime.session.session import Session
from ..runtime.session.stop import Stop
from ..storage.run.checkpoints import Reference
from ..storage.store import urls
from .server import PrefectUnavailableError, short_timeout_client
from .suspension import Suspension

log = logging.getLogger(__name__)

_PREFECT_POLL_SECONDS = 5
"""Seconds between two polls, and so about the longest that Cancel or Pause goes unnoticed."""
_LOGGER_RETRY_SECONDS = 60
"""Each commit wakes a logger, so this only sets how soon it tries again after a failure."""
_LAST_ROUND_SECONDS = 60
"""The longest that the end of a session waits for the reporters."""
_HURRIED_SECONDS = 3
"""What they get even on a machine that is going down, which is enough for a request or two."""


def current_flow_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def name_flow_run_after(client: SyncPrefectClient, run: str, *, is_stage: bool = False) -> None:
    """Names and tags the current flow run after `run`."""
    flow_run = current_flow_run()
    label = names.label(run, is_stage=is_stage)
    tags = {*flow_run.tags, f"run:{label}"}
    client.update_flow_run(flow_run.id, name=f"{this_flow_run.flow_name} {label}", tags=sorted(tags))


class _FlowRunWatch:
    """Polls the current flow run for Cancel and Pause, for which nobody sends a signal if there is no worker."""

    def __init__(self, run: str, stop: Stop, suspension: Suspension) -> None:
        self.flow_run_id = current_flow_run().id
        self._run = run
        self._stop = stop
        self._suspension = suspension
        self._is_named = False

    def update(self, client: SyncPrefectClient, *, is_stage: bool = False) -> None:
        """Polls. The first call that reaches the server also names the flow run."""
        self._poll(client)
        if not self._is_named:
            name_flow_run_after(client, self._run, is_stage=is_stage)
            self._is_named = True

    def ask_why_signalled(self) -> None:
        """A worker passes Cancel on as a SIGTERM, like that of a machine going down. Only the server knows which."""
        if self._stop.signal and not self._stop.paused:
            with suppress(PrefectUnavailableError), short_timeout_client(_HURRIED_SECONDS, retries=0) as client:
                self._poll(client)

    def _poll(self, client: SyncPrefectClient) -> None:
        state = client.read_flow_run(self.flow_run_id).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            self._stop.cancel()
        self._suspension.hear(state)


@contextmanager
def recording(session: Session, suspension: Suspension, after_release: ExitStack) -> Iterator[None]:
    """Runs the reporters. Their last round is left to `after_release`, since releasing the claim is more urgent."""
    config = session.setup.config
    watch = _FlowRunWatch(session.store.url, session.stop, suspension)
    checkpoint_history = CheckpointHistory(session.store.without_retries())
    artifacts = Artifacts(checkpoint_history, watch.flow_run_id)

    def update_prefect() -> None:
        with short_timeout_client() as client:
            watch.update(client, is_stage=session.state.is_stage)
            artifacts.send(client, session.state, last=session.outcome is not None)

    def wake(event: Event) -> None:
        if isinstance(event, Prepared | Committed | Evaluated | WentBack):
            for reporter in reporters:
                reporter.wake()

    def finish() -> None:
        seconds = min(_LAST_ROUND_SECONDS, session.stop.spare_seconds())
        deadline = time.monotonic() + max(_HURRIED_SECONDS, seconds)
        for reporter in reporters:
            reporter.end()
        for reporter in reporters:
            reporter.join(deadline - time.monotonic())

    reporters = [BackgroundReporter("Prefect", update_prefect, _PREFECT_POLL_SECONDS)]
    if config.log.tensorboard:
        reporters.append(
            BackgroundReporter("TensorBoard", TensorBoard(checkpoint_history).catch_up, _LOGGER_RETRY_SECONDS)
        )
    if config.log.wandb_project:
        wandb = WeightsAndBiases(checkpoint_history, config)
        reporters.append(
            BackgroundReporter("Weights & Biases", wandb.catch_up, _LOGGER_RETRY_SECONDS, then=wandb.close)
        )
    session.recorder.subscribe(checkpoint_history, artifacts, wake)
    after_release.callback(finish)
    try:
        yield
    finally:
        watch.ask_why_signalled()


@contextmanager
def recording_stages(run: str, stop: Stop, suspension: Suspension) -> Iterator[None]:
    """Names the flow run of a run with stages, and polls it for Cancel and Pause. Its subflows record the rest."""
    watch = _FlowRunWatch(run, stop, suspension)

    def update_prefect() -> None:
        with short_timeout_client() as client:
            watch.update(client)

    reporter = BackgroundReporter("Prefect", update_prefect, _PREFECT_POLL_SECONDS)
    try:
        yield
    finally:
        reporter.end()
        reporter.join(_HURRIED_SECONDS)
        watch.ask_why_signalled()


def record_evaluation(checkpoint: str, evaluation: Evaluation | TaskEvaluation) -> None:
    run = urls.absolute(Reference.parse(checkpoint).run)
    artifact = ArtifactCreate(
        key=f"score-{names.key(run)}",
        type="markdown",
        data=describe_evaluation(checkpoint, evaluation),
        flow_run_id=current_flow_run().id,
    )
    try:
        with short_timeout_client() as client:
            name_flow_run_after(client, run)
            client.create_artifact(artifact)
    except PrefectUnavailableError as error:
        log.warning("%s The result is in this log only.", error.cause)
