"""Moves a trainer's state between its memory and the store, a tensor at a time. Only the first rank uses the store."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from ...core.allocator import returning_freed_memory
from ...core.errors import BadInputError, DamagedCheckpointError
from ...core.records import StepState
from ...model.interop.weight_files import read_weight_files
from ...model.network.interface import NamedTensors
from ...model.training.state import gathered, load_state, state_arrays
from ...model.training.trainer import Trainer
from ...storage import pretrained
from ...storage.run import layout
from ...storage.run.checkpoints import Manifest, Saved, blaming
from ...storage.run.reader import open_checkpoint
from ...storage.run.state import Checkpoint, Origin
from ...storage.run.tensors import Array, WeightsHash, fetch_tensors, upload_tensors
from ...storage.store import Store, StoredFile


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

    def skip(self) -> None:
        for _ in itertools.chain(self.weights, self.optimizer, self.average):
            pass


def checkpoint_bytes(trainer: Trainer, *, with_average: bool) -> int:
    weights = sum(tensor.nbytes for tensor in trainer.model.weights.values())
    return weights * (1 + with_average) + sum(tensor.nbytes for tensor in trainer.optimizer.state.values())


def upload(state: State, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> Saved:
    def files(name: str, arrays: Iterable[tuple[str, Array]]) -> tuple[StoredFile, ...]:
        return upload_tensors(store, f"{layout.checkpoint_folder(checkpoint_id)}/{name}", arrays, on_file)

    digest = WeightsHash()
    return Saved(
        weights=files("weights", digest.passing(state_arrays(state.weights))),
        optimizer=files("optimizer", state_arrays(state.optimizer)),
        average=files("average", state_arrays(state.average)),
        weights_sha256=digest.hexdigest(),
        carried=state.step_state,
    )


def save(trainer: Trainer, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> Saved | None:
    """Uploads straight from memory. The ranks after the first return None."""
    state = State.of(trainer)
    try:
        return None if trainer.distributed.rank else upload(state, store, checkpoint_id, on_file)
    finally:
        state.skip()  # The other ranks go on to the end, also when the upload has failed.


def restore(trainer: Trainer, store: Store, checkpoint: Checkpoint, on_file: Callable[[], None]) -> Manifest:
    distributed = trainer.distributed

    def fetch(files: tuple[StoredFile, ...]) -> Iterator[tuple[str, Array | Tensor]]:
        return distributed.from_first_rank(fetch_tensors(store, files, on_file))

    with blaming(store, checkpoint), returning_freed_memory():
        manifest = distributed.on_first_rank(lambda: store.fetch_record(checkpoint.manifest, Manifest))
        load_state(trainer.model.weights, fetch(manifest.saved.weights))
        trainer.optimizer.load_state(fetch(manifest.saved.optimizer))
        if manifest.saved.average:
            load_state(trainer.average.state, fetch(manifest.saved.average))
    trainer.step_state = manifest.saved.carried
    return manifest


def load_origin(trainer: Trainer, origin: Origin, on_file: Callable[[], None]) -> None:
    """Loads the weights that `init_from` names."""

    def read() -> Iterator[tuple[str, Array | Tensor]]:
        if pretrained.is_pretrained(origin.source):
            theirs = read_weight_files(pretrained.weight_files(origin.source))
            yield from trainer.model.network.from_foreign(theirs, origin.source)
            return
        try:
            with open_checkpoint(origin.source) as opened:
                if opened.weights_identity != origin.sha256:
                    raise BadInputError(f"{origin.source} changed while this run was starting.", "Run again.")
                yield from opened.weights(on_file)
        except DamagedCheckpointError as error:
            raise BadInputError(error.cause, error.remedy) from None  # It is not this run's to fall back from.

    with returning_freed_memory():
        load_state(trainer.model.weights, trainer.distributed.from_first_rank(read()))
