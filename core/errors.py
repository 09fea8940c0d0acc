"""Expected failures. Each names its cause and a remedy, and carries the command line's exit code."""

from .redaction import redact_text

MAY_PASS = 1  # Python exits with this too, after an error that nobody expected.
BAD_INPUT = 2
WILL_NOT_PASS = 3
RUN_AGAIN = 75  # EX_TEMPFAIL, which batch systems and supervisors read as "retry"


class MilepostError(Exception):
    """Another try will not cure this failure, unless its kind says otherwise."""

    exit_code = WILL_NOT_PASS
    on_every_rank = False
    """Every rank meets such an error at the same point, so the ranks stay in step."""

    def __init__(self, cause: str, remedy: str) -> None:
        # An error goes to the log, the ledger and Prefect, and a library's text in it may quote a signed URL.
        self.cause = redact_text(cause)
        self.remedy = redact_text(remedy)
        super().__init__(self.cause, self.remedy)

    @property
    def may_pass(self) -> bool:
        """Says whether a schedule tries again. It follows from the exit code, so that supervisors do the same."""
        return self.exit_code in (MAY_PASS, RUN_AGAIN)

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}"


class BadInputError(MilepostError):
    """The request cannot be met as written, or would change a run's contract."""

    exit_code = BAD_INPUT


class BusyError(MilepostError):
    """Another process holds the run."""

    exit_code = RUN_AGAIN


class FencedError(BusyError):
    """Another process took the run from this one."""


class StoreError(MilepostError):
    """The store refused a request, or is full."""

    exit_code = MAY_PASS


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

    exit_code = MAY_PASS


class MachineError(MilepostError):
    """The hardware, its driver or its links have failed, so another machine should take the run."""

    exit_code = RUN_AGAIN


class DoesNotFitError(MilepostError):
    """No choice that `auto` may make lets a step fit the device."""

    on_every_rank = True


class TrainerError(MilepostError):
    """The trainer process crashed or hung. Another try may succeed."""

    exit_code = MAY_PASS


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
