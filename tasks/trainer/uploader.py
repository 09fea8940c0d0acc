"""Uploads a copy of the trainer's state from host memory, while training goes on."""

import dataclasses
import logging
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from ...core import host_memory
from ...core.errors import DivergedError
from ...core.units import format_bytes
from ...model.network.interface import NamedTensors
from .checkpointing import State, checkpoint_bytes, upload
from .faults import trainer_error
from .held import Held
from .protocol import Alive, Uploaded

log = logging.getLogger(__name__)


class Uploader:
    def __init__(self, send: Callable[[Alive | Uploaded], None]) -> None:
        self._send = send
        self._buffers: dict[tuple[str, str], Tensor] = {}
        """These are kept between chunks, since first touching fresh memory takes longer than the copy itself."""
        self._thread: threading.Thread | None = None
        self._has_warned = False

    def begin(self, held: Held, checkpoint_id: str) -> bool:
        """Returns once the copy is made, or with False if there is no room for it. Every rank must call this."""
        trainer = held.trainer
        if not trainer.distributed.on_first_rank(lambda: self._has_room(held)):
            return False
        live = State.of(trainer)
        if trainer.distributed.rank:
            live.skip()
        else:
            parts = {name: self._copied(name, getattr(live, name)) for name in ("weights", "optimizer", "average")}
            arguments = State(**parts, step_state=live.step_state), dataclasses.replace(held), checkpoint_id
            self._thread = threading.Thread(target=self._upload, args=arguments, name="milepost-upload", daemon=True)
            self._thread.start()
        held.mark_saved(checkpoint_id)
        return True

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _has_room(self, held: Held) -> bool:
        size = checkpoint_bytes(held.trainer, with_average=bool(held.trainer.step_state.averaged))
        more, available = size - sum(buffer.nbytes for buffer in self._buffers.values()), host_memory.available_bytes()
        if more <= 0 or host_memory.has_room_for(more, available):
            return True
        if not self._has_warned:
            log.warning(
                "chunk.overlap needs %s of host memory and some to spare, and %s is free. Training waits for uploads.",
                format_bytes(more),
                format_bytes(available),
            )
        self._has_warned = True
        return False

    def _copied(self, part: str, tensors: NamedTensors) -> NamedTensors:
        """The live tensors will change, also on a CPU, where a checkpoint's arrays would be views of them."""
        copies = []
        for name, tensor in tensors:
            if (buffer := self._buffers.get((part, name))) is None or buffer.shape != tensor.shape:
                buffer = self._buffers[part, name] = torch.empty(tensor.shape, dtype=tensor.dtype)
            copies.append((name, buffer.copy_(tensor.detach())))
            self._send(Alive())
        return copies

    def _upload(self, state: State, held: Held, checkpoint_id: str) -> None:
        """`held` is as it was before the snapshot, so a divergence names the commit before this one."""
        try:
            report = Uploaded(upload(state, held.store, checkpoint_id, lambda: self._send(Alive())))
        except DivergedError as error:
            report = Uploaded(held.diverged(held.step, error.cause))
        except Exception as error:
            report = Uploaded(trainer_error(error))
        self._send(report)
