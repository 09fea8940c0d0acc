"""Expected failures. Each names its cause and a remedy, and carries the command line's exit code."""

RUN_AGAIN = 75  # EX_TEMPFAIL, which batch systems and supervisors read as "retry"


class MilepostError(Exception):
    exit_code = 1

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


class UnreachableError(StoreError):
    """The store did not answer. This says nothing about what it holds."""


class DamagedError(MilepostError):
    """A stored file is missing or fails its hash."""


class DamagedCheckpointError(DamagedError):
    """The damaged file belongs to a checkpoint, so an earlier one may serve."""


class DivergedError(MilepostError):
    """Training produces numbers that are not finite, or spikes, and does not recover."""


class TrainerError(MilepostError):
    """The trainer process crashed or hung. Another try may succeed."""


class KilledError(TrainerError):
    """The trainer was sent SIGKILL, as the system does when memory runs short."""


class OutOfMemoryError(TrainerError):
    """The trainer ran out of memory."""


def is_out_of_memory(error: Exception) -> bool:
    """torch has no one class for it that covers the CPU and every device."""
    signs = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def missing_extra(extra: str, purpose: str) -> BadInputError:
    return BadInputError(
        f"{purpose} needs Milepost's `{extra}` extra, which is not installed.",
        f"Install it from a clone of Milepost: pip install '.[{extra}]'",
    )
