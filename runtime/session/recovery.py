"""Decides how a run goes on after a fault, and records that in the ledger.

- A trainer that crashes or hangs is started again from the latest commit, at most `chunk.retries` times.
- A damaged checkpoint is dropped. If it was the latest, the run goes back to one that is intact.
- A broken machine ends the session, and leaves the run to another machine.
- Numbers that are no longer finite are a divergence, which divergence.py deals with.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ...core.errors import (
    BadInputError,
    DamagedCheckpointError,
    DivergedError,
    FencedError,
    KernelError,
    MachineError,
    MilepostError,
    TrainerError,
)
from ...core.fallbacks import fallback_for
from ...monitoring.cost import spent
from ...monitoring.goodput import with_lost_work
from ...storage.run.ledger import Writer
from ...storage.run.state import Checkpoint, RunState
from ..trainer.launchers import has_launcher
from . import divergence
from .checkpointer import Checkpointer
from .claim import HeldClaim
from .recorder import Recorder
from .rollback import fallen_back
from .trainer_proxy import TrainerProxy

log = logging.getLogger(__name__)

# More broken machines than this without a commit suggest that the fault travels with the run.
_MOST_MACHINE_FAULTS = 5


@contextmanager
def recovering(
    claim: HeldClaim, trainer: TrainerProxy, checkpointer: Checkpointer, recorder: Recorder
) -> Iterator[None]:
    """Records a fault inside the block. It is swallowed if the loop can go on from the latest commit."""
    try:
        try:
            yield
        except FencedError:
            raise
        except MilepostError:
            # A pending snapshot is committed first. If that fails, its error is the earlier one, and replaces this.
            checkpointer.finish()
            raise
    except TrainerError as error:
        _restart_trainer(error, trainer, recorder, claim.uncommitted_seconds)
    except DamagedCheckpointError as error:
        _drop_checkpoint(error, trainer.last_requested, claim.writer)
    except DivergedError as error:
        _after_non_finite(error, claim, trainer, recorder)
    except MachineError as error:
        faults = recorder.state.machine_faults + 1
        recorder.record("fault", with_lost_work(recorder.state).replace(machine_faults=faults), error.cause)
        if faults <= _MOST_MACHINE_FAULTS:
            raise
        raise MilepostError(
            f"{error.cause}\nThat makes {faults} such faults without a commit, so they may not be the machine's.",
            "Try other hardware or another build of torch, and start the run again explicitly.",
        ) from None


def _after_non_finite(error: DivergedError, claim: HeldClaim, trainer: TrainerProxy, recorder: Recorder) -> None:
    state = recorder.state
    assert state.plan
    if not state.recovers_from(trainer.vitals):
        raise divergence.failure(claim.writer.store, state, trainer.vitals, error) from None
    step = trainer.evaluating_at
    is_committed = any(checkpoint.step == step for checkpoint in state.checkpoints)
    if not is_committed or step == state.plan.total_steps:
        divergence.go_back(claim, trainer, recorder, trainer.vitals)
        return
    # Which steps are evaluated depends on the chunks. So it is left to the training loss to show a divergence.
    trainer.scoring_tasks_at = None
    kept = tuple(each.replace(evaluation_due=False) if each.step == step else each for each in state.checkpoints)
    recorder.record("plan", state.replace(checkpoints=kept), f"Step {step:,} is not evaluated. {error.cause}")
    log.warning("Step %d is not evaluated. %s", step, error.cause)


def _restart_trainer(error: TrainerError, trainer: TrainerProxy, recorder: Recorder, lost_seconds: float) -> None:
    """Records the fault, with what the next trainer is to do differently. The next command starts that trainer."""
    state = recorder.state
    retries = state.config.chunk.retries
    machine = trainer.machine
    if isinstance(error, KernelError) and error.machine:
        machine = error.machine
    fallback = fallback_for(error, machine, state.config.hardware) if machine else None
    if trainer.scoring_tasks_at is not None:  # Scoring must neither fail the run nor change how it trains.
        state = state.replace(tasks_given_up_at=trainer.scoring_tasks_at)
        how = f"without the tasks of step {trainer.scoring_tasks_at}"
        trainer.scoring_tasks_at = None
    elif fallback:  # Such as a smaller micro-batch after running out of memory. It costs no retry.
        state = state.replace(fallback=fallback.machine)
        how = fallback.how
        trainer.machine = fallback.machine  # If loading fails too, the next fallback goes on from this one.
    elif state.faults < retries:
        state = with_lost_work(state).replace(faults=state.faults + 1)
        how = f"(retry {state.faults} of {retries})"
    else:
        raise MilepostError(
            f"{error.cause}\nThe chunk has used up its retries (chunk.retries is {retries}).",
            f"{error.remedy} Schedules leave the run alone until it is started explicitly.",
        )
    # This entry also takes the slot of any upload that the trainer left unfinished.
    recorder.record("fault", spent(state, redone=lost_seconds), error.cause)
    trainer.forget_uncommitted_steps()
    if has_launcher():  # Only the launcher can start the other machines' ranks again.
        raise type(error)(error.cause, f"Start the launchers again, and the run goes on {how}.")
    log.warning("%s Starting again from step %d %s.", error.cause, state.step, how)


def _drop_checkpoint(error: DamagedCheckpointError, damaged: Checkpoint | None, writer: Writer) -> None:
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


def after_slow_tasks(state: RunState, step: int) -> RunState:
    """A job that began with the tasks of `step` has run out of time in them. The second such job gives them up."""
    if state.tasks_too_slow_at != step:
        return state.replace(tasks_too_slow_at=step)  # This job may have been unusually short.
    log.warning("The tasks do not fit the time limit, so step %d goes without. Lower evaluate.task_examples.", step)
    return state.replace(tasks_given_up_at=step)
