"""Moves a trainer's state between its memory and the store.

Tensors travel one at a time, so that neither saving nor loading needs a second copy of the model. The exception is an
upload in the background, which first copies the whole state to host memory. Only the first rank uses the store, but
every rank takes part, since sharded tensors must be gathered. Nothing is committed here: the session does that.
"""

import dataclasses
import itertools
import logging
import math
import shlex
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core import host
from ...core.config import Config
from ...core.config.contract import differences
from ...core.errors import BadInputError, DamagedCheckpointError, DivergedError
from ...core.host import returning_freed_memory
from ...core.records import StepState
from ...core.text import format_bytes
from ...data import pretrained
from ...data.dataset.batches import Batches
from ...model.interop.new_tokens import network_with_rows, with_new_rows
from ...model.interop.weight_files import read_weight_files
from ...model.network.interface import NamedTensors
from ...model.training.state import gathered, load_state, state_arrays
from ...model.training.trainer import Trainer
from ...storage.run import layout
from ...storage.run.checkpoints import Manifest, SavedState, blaming_checkpoint
from ...storage.run.plan import Plan
from ...storage.run.state import Checkpoint, Origin
from ...storage.run.tensors import Array, WeightsHash, fetch_tensors, upload_tensors
from ...storage.store import Store, StoredFile
from ..checkpoint_reader import open_checkpoint
from .faults import trainer_error
from .protocol import Alive, Uploaded

log = logging.getLogger(__name__)


@dataclasses.dataclass
class LoadedRun:
    """The run that a trainer has in its memory, and the checkpoint that it last loaded or saved."""

    config: Config
    plan: Plan
    store: Store
    data: Store
    trainer: Trainer
    batches: Batches
    step: int
    saved_step: int
    saved_id: str | None
    """None stands for the initial weights."""
    saved_config: Config
    """A rollback to that checkpoint restores this config."""
    origins: tuple[Origin, ...] = ()
    changed: bool = False
    """A step has begun since that checkpoint."""

    def mark_saved(self, checkpoint_id: str) -> None:
        self.saved_step = self.step
        self.saved_id = checkpoint_id
        self.saved_config = self.config
        self.changed = False

    def diverged(self, step: int, cause: str) -> DivergedError:
        """Returns the error for a divergence at `step`, with the command that skips the batches up to there."""
        # A rollback counts batches in the size that it restores.
        tokens = (step - self.saved_step) * self.config.train.step_tokens
        batches = math.ceil(tokens / self.saved_config.train.step_tokens)
        target = shlex.quote(f"{self.store.url}@{self.saved_step}")
        remedy = f"To pass over that data, run: milepost rollback {target} --skip-batches {batches}"
        undone = "; ".join(str(change) for change in differences(self.saved_config, self.config))
        if undone:
            remedy += f"\nThat undoes the amendment at step {self.saved_step}, so give it again: {undone}."
        return DivergedError(
            f"Training diverged at step {step}: {cause} Step {self.saved_step} is intact.",
            f"{remedy}\nIf it diverges again, lower train.optimizer.lr with --amend.",
        )


class State(NamedTuple):
    """What a checkpoint holds."""

    weights: NamedTensors
    optimizer: NamedTensors
    average: NamedTensors
    step_state: StepState

    @classmethod
    def of(cls, trainer: Trainer) -> "State":
        """Each tensor is gathered as it is asked for, so every rank must go through all of them."""
        average = trainer.average.gathered() if trainer.step_state.averaged else iter(())
        return cls(gathered(trainer.model.weights), trainer.optimizer.gathered_state(), average, trainer.step_state)

    def drain(self) -> None:
        """Takes part in gathering the remaining tensors, and drops them."""
        for _ in itertools.chain(self.weights, self.optimizer, self.average):
            pass


def checkpoint_bytes(trainer: Trainer, *, with_average: bool) -> int:
    weights = sum(tensor.nbytes for tensor in trainer.model.weights.values())
    optimizer = sum(tensor.nbytes for tensor in trainer.optimizer.state.values())
    average = weights if with_average else 0
    return weights + optimizer + average


def upload(state: State, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> SavedState:
    def files(name: str, arrays: Iterable[tuple[str, Array]]) -> tuple[StoredFile, ...]:
        return upload_tensors(store, f"{layout.checkpoint_folder(checkpoint_id)}/{name}", arrays, on_file)

    digest = WeightsHash()
    return SavedState(
        weights=files("weights", digest.passing(state_arrays(state.weights))),
        optimizer=files("optimizer", state_arrays(state.optimizer)),
        average=files("average", state_arrays(state.average)),
        weights_sha256=digest.hexdigest(),
        carried=state.step_state,
    )


def save(trainer: Trainer, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> SavedState | None:
    """Uploads straight from memory. The ranks after the first return None."""
    state = State.of(trainer)
    try:
        if trainer.distributed.rank != 0:
            return None
        return upload(state, store, checkpoint_id, on_file)
    finally:
        state.drain()  # The other ranks go on to the end, also when the upload has failed.


class Uploader:
    """Answers the commands that save. Every rank must call the same methods."""

    def __init__(self, send: Callable[[Alive | Uploaded], None]) -> None:
        self._send = send
        self._buffers: dict[tuple[str, str], Tensor] = {}
        """These are kept between chunks, since first touching fresh memory takes longer than the copy itself."""
        self._thread: threading.Thread | None = None
        self._has_warned = False

    def save(self, run: LoadedRun, checkpoint_id: str) -> SavedState | None:
        try:
            saved = save(run.trainer, run.store, checkpoint_id, self._alive)
        except DivergedError as error:  # A tensor is not finite.
            raise run.diverged(run.step, error.cause) from None
        run.mark_saved(checkpoint_id)
        return saved

    def save_in_background(self, run: LoadedRun, checkpoint_id: str) -> bool:
        """Returns once the state is copied to host memory, or with False if there is no room for it."""
        distributed = run.trainer.distributed
        if not distributed.on_first_rank(lambda: self._has_room(run.trainer)):
            return False
        live = State.of(run.trainer)
        if distributed.rank == 0:
            copy = State(
                weights=self._copy_to_host("weights", live.weights),
                optimizer=self._copy_to_host("optimizer", live.optimizer),
                average=self._copy_to_host("average", live.average),
                step_state=live.step_state,
            )
            # The thread gets `run` as it is now, so that a divergence names the commit before this one.
            arguments = (copy, dataclasses.replace(run), checkpoint_id)
            self._thread = threading.Thread(target=self._upload, args=arguments, name="milepost-upload", daemon=True)
            self._thread.start()
        else:
            live.drain()
        run.mark_saved(checkpoint_id)
        return True

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _alive(self) -> None:
        self._send(Alive())

    def _has_room(self, trainer: Trainer) -> bool:
        size = checkpoint_bytes(trainer, with_average=bool(trainer.step_state.averaged))
        needed = size - sum(buffer.nbytes for buffer in self._buffers.values())
        available = host.available_bytes()
        if needed <= 0 or host.has_room_for(needed, available):
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "chunk.overlap needs %s of host memory and some to spare, and %s is free. Training waits for uploads.",
                format_bytes(needed),
                format_bytes(available),
            )
        return False

    def _copy_to_host(self, part: str, tensors: NamedTensors) -> NamedTensors:
        """This copies on a CPU too, where a checkpoint's arrays would be views of tensors that are about to change."""
        copies = []
        for name, tensor in tensors:
            buffer = self._buffers.get((part, name))
            if buffer is None or buffer.shape != tensor.shape:
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype)
                self._buffers[part, name] = buffer
            copies.append((name, buffer.copy_(tensor.detach())))
            self._alive()
        return copies

    def _upload(self, copy: State, run: LoadedRun, checkpoint_id: str) -> None:
        try:
            report = Uploaded(upload(copy, run.store, checkpoint_id, self._alive))
        except DivergedError as error:
            report = Uploaded(run.diverged(run.step, error.cause))
        except Exception as error:
            report = Uploaded(trainer_error(error))
        self._send(report)


def restore(trainer: Trainer, store: Store, checkpoint: Checkpoint, on_file: Callable[[], None]) -> Manifest:
    distributed = trainer.distributed

    def fetch(files: tuple[StoredFile, ...]) -> Iterator[tuple[str, Array | Tensor]]:
        return distributed.from_first_rank(fetch_tensors(store, files, on_file))

    with blaming_checkpoint(store, checkpoint), returning_freed_memory():
        manifest = distributed.on_first_rank(lambda: store.fetch_record(checkpoint.manifest, Manifest))
        load_state(trainer.model.weights, fetch(manifest.saved.weights))
        trainer.optimizer.load_state(fetch(manifest.saved.optimizer))
        if manifest.saved.average:
            load_state(trainer.average.state, fetch(manifest.saved.average))
    trainer.step_state = manifest.saved.carried
    return manifest


def load_origin(trainer: Trainer, origin: Origin, source: bytes | None, on_file: Callable[[], None]) -> None:
    """Loads the weights that `init_from` names, with rows for any new tokens. `source` is the network's own code."""
    new = origin.new_tokens

    def read() -> Iterator[tuple[str, Array | Tensor]]:
        if pretrained.is_pretrained(origin.source):
            theirs = read_weight_files(pretrained.weight_files(origin.source))
            network = network_with_rows(trainer.config, new.rows_before, source) if new else trainer.model.network
            yield from network.from_foreign(theirs, origin.source)
            return
        try:
            with open_checkpoint(origin.source) as opened:
                if opened.weights_identity != origin.sha256:
                    raise BadInputError(f"{origin.source} changed while this run was starting.", "Run again.")
                yield from opened.weights(on_file)
        except DamagedCheckpointError as error:
            raise BadInputError(error.cause, error.remedy) from None  # It is not this run's to fall back from.

    weights = with_new_rows(read(), new, trainer.config, source) if new else read()
    with returning_freed_memory():
        load_state(trainer.model.weights, trainer.distributed.from_first_rank(weights))
