"""What `chunk.overlap` would gain and need.

With it, training goes on while a copy of the state is uploaded. That saves the wait for each upload, and costs host
memory the size of a checkpoint.
"""

from typing import TYPE_CHECKING

from ...core.host import has_room_for
from ...core.records import Record
from ...monitoring.goodput import WORTHWHILE_GAIN, overlap_gain
from ...storage.run.state import RunState
from .store_check import StoreCheck

if TYPE_CHECKING:
    from ...runtime.trainer.protocol import Measurement


class OverlapPlan(Record):
    upload_seconds: float
    """The time of the run's latest upload, or else an estimate from the store's speed."""
    gain: float
    """The run would end sooner by about this share of its training time."""
    host_bytes: int
    host_bytes_free: int
    fits: bool
    recommended: bool


def plan_overlap(state: RunState, measured: "Measurement", store: StoreCheck, seconds: float) -> OverlapPlan | None:
    """`seconds` is the time of the remaining steps. Returns None if the store's speed is unknown."""
    if not store.upload_bytes_per_second:
        return None
    upload_seconds = state.upload_seconds or measured.checkpoint_bytes / store.upload_bytes_per_second
    gain = overlap_gain(state.replace(upload_seconds=upload_seconds, step_seconds=measured.step_seconds), seconds)
    fits = has_room_for(measured.checkpoint_bytes, measured.host_bytes_free)
    return OverlapPlan(
        upload_seconds=upload_seconds,
        gain=gain,
        host_bytes=measured.checkpoint_bytes,
        host_bytes_free=measured.host_bytes_free,
        fits=fits,
        recommended=fits and gain >= WORTHWHILE_GAIN,
    )
