"""What a job does next, and how it gets past a crashed trainer or a damaged checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...core.config import Config
from ...core.errors import BadInputError, DamagedCheckpointError, OutOfMemoryError, TrainerError
from ...core.records import Machine
from ...core.units import counted
from ...storage.dataset.order import first_step_with
from ...storage.run.retention import milestones_passed
from ...storage.run.state import Checkpoint, Plan
from ..trainer.protocol import Load, Loaded
from ..trainer.ranks import launched_by_torchrun
from .rollback import fallen_back
from .session import Job

log = logging.getLogger(__name__)


class Bounds(NamedTuple):
    after_step: int
    until_step: int
    seconds: float
    upload_seconds: float = 0.0
    """To set aside before a time limit."""


def has_work(job: Job) -> bool:
    job.require_claim()
    return next_chunk(job) is not None or any(unevaluated(job))


def next_chunk(job: Job) -> Bounds | None:
    state, stop = job.state, job.stop
    if state.trained or stop.reason or stop.bound_reached:
        return None
    # An evaluation that a kill cost comes first, while its weights are loaded, unless machines keep dying in it.
    if state.unclean_stops < 2 and any(unevaluated(job)):
        return None
    if not state.checkpoints and saves_initial_weights(state.config):
        return Bounds(0, 0, 0.0)
    if (seconds_left := stop.seconds_left(state.upload_seconds)) <= state.step_seconds:
        # An earlier job's times may include compiling or an outage, and would bar every job with this limit for good.
        if not job.chunks_committed and stop.is_mostly_filled_by(state.step_seconds, state.upload_seconds):
            return Bounds(state.step, state.step + 1, 0.0)
        stop.out_of_time = True
        return None
    seconds = chunk_seconds(state.config, job.chunks_committed if job.follows_a_kill else None)
    if not job.chunks_committed:
        seconds = min(seconds, seconds_left / 2)  # measures an upload from this machine while there is time
    end = chunk_end(state.config, job.plan, state.step, stop.steps_left)
    return Bounds(state.step, end, seconds, state.upload_seconds)


def unevaluated(job: Job) -> Iterator[Checkpoint]:
    """Newest first, since that is the one in memory."""
    for checkpoint in reversed(job.state.checkpoints):
        put_off = job.evaluations_put_off and not job.state.trained
        if checkpoint.awaits_evaluation and not job.stop.reason and not put_off:
            yield checkpoint


def load(job: Job, checkpoint: Checkpoint | None) -> Loaded:
    """Has the trainer hold `checkpoint`. That costs nothing when it already does."""
    state = job.state
    job.loading = checkpoint
    config = state.config.model_copy(update={"run": job.store.url})
    loaded = job.trainer.ask(Load(config, job.plan, checkpoint, job.machine or state.machine, state.origins[:1]))
    if loaded.machine != job.machine:
        job.machine = loaded.machine
        log.info("%s", describe(loaded))
        if change := machine_change(state.machine, loaded.machine):
            log.warning("%s The batches are the same, but results may differ in rounding.", change)
        elif checkpoint and loaded.machine.device != "cpu" and not loaded.machine.deterministic:
            log.info(
                "Some kernels of this device do not repeat exactly. For a bitwise resume set hardware.deterministic."
            )
    return loaded


def describe(loaded: Loaded) -> str:
    machine = loaded.machine
    team = f" ({machine.processes} processes, {machine.parallel})" if machine.parallel else ""
    return (
        f"{loaded.parameters:,} parameters on {machine.device_name}{team}, in {machine.precision}, "
        f"{counted(machine.micro_batch_rows, 'row')} a pass{', compiled' * machine.compile}."
    )


def machine_change(before: Machine | None, after: Machine) -> str:
    old, new = (before or after).model_dump(exclude={"seq_len"}), after.model_dump()
    changes = [f"{name} {old[name]!s:.40} -> {new[name]!s:.40}" for name in old if old[name] != new[name]]
    return f"Changed since the last commit: {'; '.join(changes)}." if changes else ""


@contextmanager
def recovering(job: Job) -> Iterator[None]:
    """Records a fault and swallows it, so that the loop goes on from the latest commit."""
    try:
        yield
    except TrainerError as error:
        _after_fault(job, error)
    except DamagedCheckpointError as error:
        _after_damage(job, error)


def _after_fault(job: Job, error: TrainerError) -> None:
    config, machine = job.state.config, job.machine
    if launched_by_torchrun():
        raise error  # only torchrun can start the other machines' processes again
    shrinks = isinstance(error, OutOfMemoryError) and config.hardware.micro_batch_rows == "auto"
    if shrinks and machine and machine.micro_batch_rows > 1:
        job.machine = machine.replace(micro_batch_rows=machine.micro_batch_rows // 2)
        faults, plan = job.state.faults, f"with {job.machine.micro_batch_rows} rows a pass"
    elif (faults := job.state.faults + 1) > config.chunk.retries:
        raise error
    else:
        plan = f"(retry {faults} of {config.chunk.retries})"
    log.warning("%s Starting again from step %d %s.", error.cause, job.state.step, plan)
    # This entry also takes the slot of any upload that the trainer left unfinished.
    job.writer.append("fault", job.booked(redone=job.uncommitted_seconds()).replace(faults=faults), error.cause)
    job.rows.clear()


def _after_damage(job: Job, error: DamagedCheckpointError) -> None:
    state, damaged = job.state, job.loading
    if damaged != state.latest:
        log.warning("%s That checkpoint is no longer kept.", error.cause)
        kept = tuple(checkpoint for checkpoint in state.checkpoints if checkpoint != damaged)
        job.writer.append("discard", state.replace(checkpoints=kept), error.cause)
        return
    earlier, undone, notes = fallen_back(job.store, state)
    job.writer.append("rollback", earlier, error.cause)
    log.warning("%s", " ".join([error.cause, f"Rolled back to step {earlier.step}.", *notes]))
    if undone:
        raise BadInputError(
            f"Rolling back to step {earlier.step} also undid a later --amend: {'; '.join(undone)}.",
            "Run again to continue with the earlier settings, or give the change again with --amend.",
        )


FIRST_SECONDS_AFTER_A_KILL = 60.0


def chunk_end(config: Config, plan: Plan, step: int, steps_left: float) -> int:
    """The last step of the chunk that follows `step`, unless its time runs out first."""
    ends = [plan.total_steps, step + int(min(config.chunk.steps, steps_left))]
    ends += [(step // every + 1) * every for every in (config.evaluate.every_steps, config.keep.every_steps) if every]
    end = min(ends + [milestone for milestone in config.keep.milestones if milestone > step])
    passed = milestones_passed(config.keep, plan.segments, step)
    return first_step_with(lambda later: milestones_passed(config.keep, plan.segments, later) > passed, step + 1, end)


def saves_initial_weights(config: Config) -> bool:
    """Weights from `init_from` are saved so that the run needs nothing but its own store."""
    return bool(config.init_from) or 0 in config.keep.milestones


def chunk_seconds(config: Config, chunks_since_kill: int | None) -> float:
    """After a kill chunks start short and double, so that machines with short lives still make progress."""
    seconds = config.chunk.minutes * 60
    if chunks_since_kill is None:
        return seconds
    return min(seconds, FIRST_SECONDS_AFTER_A_KILL * 2.0 ** min(chunks_since_kill, 32))


def evaluation_due(config: Config, plan: Plan, step: int) -> bool:
    every = config.evaluate.every_steps
    return plan.can_evaluate and (not every or step % every == 0 or step == plan.total_steps)
