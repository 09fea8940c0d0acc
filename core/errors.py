"""Expected failures. Each names its cause and a remedy, and carries the command line's exit code."""

RUN_AGAIN = 75  # EX_TEMPFAIL, which batch systems and supervisors read as "retry"


class MilepostError(Exception):
    exit_code = 1
    may_pass = False
    """Such a failure may be gone at a later try, or on another machine, so a schedule tries again."""
    on_every_rank = False
    """Every rank meets such an error at the same point, so the ranks stay in step."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class BadInputError(MilepostError):
    """The request cannot be met as written, or would change a run's contract."""

    exit_code = 2


class BusyError(MilepostError):
    """Another process holds the run."""

    exit_code = RUN_AGAIN


class FencedError(BusyError):
    """Another process took the run from this one."""


class StoreError(MilepostError):
    """The store refused a request, or is full."""

    may_pass = True


class UnreachableError(StoreError):
    """The store did not answer. This says nothing about what it holds."""


class DamagedError(MilepostError):
    """A stored file is missing or fails its hash."""


class DamagedCheckpointError(DamagedError):
    """The damaged file belongs to a checkpoint, so an earlier one may serve."""

    on_every_rank = True


class DivergedError(MilepostError):
    """Training produces numbers that are not finite, or spikes, and does not recover."""

    on_every_rank = True


class DeviceError(MilepostError):
    """The machine has an accelerator that does not start."""

    may_pass = True


class MachineError(MilepostError):
    """The hardware, its driver or its links have failed, so another machine should take the run."""

    exit_code = RUN_AGAIN
    may_pass = True


class DoesNotFitError(MilepostError):
    """No choice that `auto` may make lets a step fit the device."""

    on_every_rank = True


class TrainerError(MilepostError):
    """The trainer process crashed or hung. Another try may succeed."""


class KilledError(TrainerError):
    """The trainer was sent SIGKILL, as the system does when memory runs short."""


class OutOfMemoryError(TrainerError):
    """The trainer ran out of memory."""


class CompileError(TrainerError):
    """torch.compile failed."""


def missing_extra(extra: str, purpose: str) -> BadInputError:
    return BadInputError(
        f"{purpose} needs Milepost's `{extra}` extra, which is not installed.",
        f"Install it from a clone of Milepost: pip install '.[{extra}]'",
    )
