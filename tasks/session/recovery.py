"""Decides how a run goes on after a fault, and records that."""

import logging

from ...core.errors import BadInputError, DamagedCheckpointError, MachineError, MilepostError, TrainerError
from ...core.fallbacks import fallback_for
from ...core.records import Machine
from ...storage.run.goodput import with_lost_work
from ...storage.run.state import Checkpoint, RunState
from ...storage.run.writer import Writer
from .rollback import fallen_back

log = logging.getLogger(__name__)

_MOST_MACHINE_FAULTS = 5


def after_trainer_fault(
    state: RunState, error: TrainerError, machine: Machine | None, scoring_tasks_at: int | None = None
) -> tuple[RunState, str]:
    """Returns the state to go on with, and says how. Fails the run once the retries are used up."""
    if scoring_tasks_at is not None:  # Scoring must neither fail the run nor change how it trains.
        return state.replace(tasks_given_up_at=scoring_tasks_at), f"without the tasks of step {scoring_tasks_at}"
    config = state.config
    if fallback := machine and fallback_for(error, machine, config.hardware):
        return state.replace(fallback=fallback.machine), fallback.how
    faults = state.faults + 1
    if faults > config.chunk.retries:
        raise MilepostError(
            f"{error.cause}\nThe chunk has used up its retries (chunk.retries is {config.chunk.retries}).",
            f"{error.remedy} Schedules leave the run alone until it is started explicitly.",
        )
    return with_lost_work(state).replace(faults=faults), f"(retry {faults} of {config.chunk.retries})"


def after_machine_fault(state: RunState, error: MachineError) -> tuple[RunState, MilepostError]:
    """Returns the state to leave to another machine, and the error to end with."""
    count = state.machine_faults + 1
    state = with_lost_work(state).replace(machine_faults=count)
    if count <= _MOST_MACHINE_FAULTS:
        return state, error
    return state, MilepostError(
        f"{error.cause}\nThat makes {count} such faults without a commit, so they may not be the machine's.",
        "Try other hardware or another build of torch, and start the run again explicitly.",
    )


def after_slow_tasks(state: RunState, step: int) -> RunState:
    """A job that began with these tasks has run out of time in them. That job may have been unusually short."""
    if state.tasks_too_slow_at != step:
        return state.replace(tasks_too_slow_at=step)
    log.warning("The tasks do not fit the time limit, so step %d goes without. Lower evaluate.task_examples.", step)
    return state.replace(tasks_given_up_at=step)


def pass_over(writer: Writer, damaged: Checkpoint | None, error: DamagedCheckpointError) -> None:
    """Lets go of a damaged checkpoint. If it is the latest, the run goes back to one that is intact."""
    state = writer.state
    if damaged != state.latest:
        log.warning("%s That checkpoint is no longer kept.", error.cause)
        kept = tuple(checkpoint for checkpoint in state.checkpoints if checkpoint != damaged)
        writer.append("discard", state.replace(checkpoints=kept), error.cause)
        return
    earlier, undone, notes = fallen_back(writer.store, state)
    writer.append("rollback", earlier, error.cause)
    log.warning("%s", " ".join([error.cause, f"Rolled back to step {earlier.step}.", *notes]))
    if undone:
        raise BadInputError(
            f"Rolling back to step {earlier.step} also undid a later --amend: {'; '.join(undone)}.",
            "Run again to continue with the earlier settings, or give the change again with --amend.",
        )
