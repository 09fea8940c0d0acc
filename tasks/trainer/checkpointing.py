"""Uploads a trainer's state, straight from memory."""

import itertools
from collections.abc import Callable, Iterable

from torch import Tensor

from ...core.config import Config
from ...core.errors import BadInputError, DamagedCheckpointError
from ...model.interop.hf_weights import read_weight_files, to_ours
from ...model.training.state import state_arrays
from ...model.training.trainer import Trainer
from ...storage import pretrained
from ...storage.run import layout
from ...storage.run.checkpoints import Saved, reading
from ...storage.run.references import Reference, find_checkpoint
from ...storage.run.state import Origin
from ...storage.run.tensors import Array, WeightsHash, fetch_tensors, upload_tensors
from ...storage.store import Store, StoredFile
from ..setup.init_from import identity_of


def save(trainer: Trainer, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> Saved | None:
    """None on all but the distributed's first process."""
    parts = [trainer.weights, trainer.optimizer.state, trainer.average if trainer.step_state.averaged else {}]
    weights, optimizer, average = map(state_arrays, parts)
    if trainer.distributed.rank:
        if trainer.sharded:  # gathering each tensor takes the whole distributed
            for _ in itertools.chain(weights, optimizer, average):
                pass
        return None

    def upload(name: str, arrays: Iterable[tuple[str, Array]]) -> tuple[StoredFile, ...]:
        return upload_tensors(store, f"{layout.checkpoint_folder(checkpoint_id)}/{name}", arrays, on_file)

    digest = WeightsHash()
    return Saved(
        weights=upload("weights", digest.passing(weights)),
        optimizer=upload("optimizer", optimizer),
        average=upload("average", average),
        weights_sha256=digest.hexdigest(),
        carried=trainer.step_state,
    )


def initial_weights(
    config: Config, origin: Origin, on_file: Callable[[], None]
) -> Iterable[tuple[str, Array | Tensor]]:
    if pretrained.is_pretrained(origin.source):
        yield from to_ours(read_weight_files(pretrained.weight_files(origin.source)), config.model, origin.source)
        return
    store, checkpoint = find_checkpoint(origin.source)
    try:
        with reading(store, checkpoint) as manifest:
            if identity_of(files := Reference.parse(origin.source).weights_in(manifest)) != origin.sha256:
                raise BadInputError(f"{origin.source} changed while this run was starting.", "Run again.")
            yield from fetch_tensors(store, files, on_file)
    except DamagedCheckpointError as error:
        raise BadInputError(error.cause, error.remedy) from None  # it is not this run's to fall back from
