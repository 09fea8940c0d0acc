"""Tells what kind of fault an exception in the trainer is."""

import re
import traceback

from ...core.errors import CompileError, MachineError, MilepostError, OutOfMemoryError, TrainerError
from .launchers import has_launcher

# These are CUDA's and NCCL's own words for faults that no program causes.
_MACHINE_FAULT = re.compile(
    r"(?:CUDA|HIP) error: .*(?:uncorrectable|busy or unavailable|unspecified launch failure|unknown error|"
    r"system not yet initialized|driver shutting down).*|NCCL .*(?:unhandled (?:system|cuda) error|network error).*"
)
# These are gloo's. Among ranks that Milepost started itself, the client knows which one died, and why.
_LOST_PEER = re.compile("Connection (?:closed|reset) by peer")


def trainer_error(error: Exception) -> MilepostError:
    """Gives any exception in the trainer a kind and a remedy."""
    if isinstance(error, MilepostError):
        return error
    # torch has no one class for this that covers the CPU and every device.
    signs = ("out of memory", "can't allocate memory", "RESOURCE_EXHAUSTED")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
        return OutOfMemoryError(
            f"The trainer ran out of memory: {str(error).partition('. ')[0]}",
            "Lower hardware.micro_batch_rows or train.seq_len, or use a machine with more memory.",
        )
    if fault := _MACHINE_FAULT.search(str(error)) or (has_launcher() and _LOST_PEER.search(str(error))):
        return MachineError(f"The machine has failed: {fault[0]}", "Run again, on another machine if you can.")
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        lines = str(error).splitlines() or [type(error).__name__]
        return CompileError(
            f"Compiling failed: {next((line for line in lines if 'error: ' in line), lines[0]).strip()[:300]}.",
            "Install a C++ compiler and Python's headers (python3-dev), or set hardware.compile to false.",
        )
    return TrainerError(
        f"The trainer failed:\n{''.join(traceback.format_exception(error, limit=-8)).rstrip()}",
        "Run again to continue from the latest commit.",
    )
