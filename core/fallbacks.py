"""What `auto` tries next, when a step has run out of memory or could not be compiled."""

from typing import NamedTuple

from .config import Hardware
from .errors import CompileError, OutOfMemoryError
from .records import Machine
from .units import counted

FIT_AGAIN = 0
"""As `micro_batch_rows`, this asks for a new estimate."""


class Fallback(NamedTuple):
    machine: Machine
    how: str


def fallback_for(error: Exception, machine: Machine, hardware: Hardware) -> Fallback | None:
    """Returns the cheapest remedy that is left. A setting that a person has made is never overruled."""
    if isinstance(error, CompileError) and machine.compile and hardware.compile == "auto":
        return Fallback(machine.replace(compile=False, micro_batch_rows=FIT_AGAIN), "uncompiled")
    if not isinstance(error, OutOfMemoryError):
        return None
    if hardware.micro_batch_rows == "auto" and (rows := machine.micro_batch_rows // 2):
        return Fallback(machine.replace(micro_batch_rows=rows), f"with micro-batches of {counted(rows, 'row')}")
    machine = machine.replace(micro_batch_rows=FIT_AGAIN)
    if hardware.activation_checkpointing == "auto" and not machine.activation_checkpointing:
        return Fallback(machine.replace(activation_checkpointing=True), "with activation checkpointing")
    if hardware.parallel == "auto" and machine.parallel == "ddp":
        return Fallback(machine.replace(parallel="fsdp"), "with FSDP")
    return None
