"""Moves a trainer's state between its memory and the store."""

import itertools
from collections.abc import Callable, Iterable

from ...core.errors import BadInputError, DamagedCheckpointError
from ...model.interop.weight_files import read_weight_files
from ...model.training.state import load_state, state_arrays
from ...model.training.trainer import Trainer
from ...storage import pretrained
from ...storage.run import layout
from ...storage.run.checkpoints import Saved
from ...storage.run.reader import open_checkpoint
from ...storage.run.state import Origin
from ...storage.run.tensors import Array, WeightsHash, fetch_tensors, upload_tensors
from ...storage.store import Store, StoredFile


def save(trainer: Trainer, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> Saved | None:
    """Uploads straight from memory. Only the first rank does, and the others return None."""
    weights, optimizer = state_arrays(trainer.model.weights), trainer.optimizer.state_arrays()
    average = state_arrays(trainer.average if trainer.step_state.averaged else {})
    if trainer.distributed.rank:
        if trainer.model.sharded:  # Gathering a tensor takes every rank.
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


def restore(trainer: Trainer, store: Store, saved: Saved, on_file: Callable[[], None]) -> None:
    load_state(trainer.model.weights, fetch_tensors(store, saved.weights, on_file))
    trainer.optimizer.load_state(fetch_tensors(store, saved.optimizer, on_file))
    if saved.average:
        load_state(trainer.average, fetch_tensors(store, saved.average, on_file))
    trainer.step_state = saved.carried


def load_origin(trainer: Trainer, origin: Origin, on_file: Callable[[], None]) -> None:
    """Loads the weights that `init_from` names."""
    model = trainer.model
    if pretrained.is_pretrained(origin.source):
        theirs = read_weight_files(pretrained.weight_files(origin.source))
        return load_state(model.weights, model.network.from_foreign(theirs, origin.source))
    try:
        with open_checkpoint(origin.source) as opened:
            if opened.weights_identity != origin.sha256:
                raise BadInputError(f"{origin.source} changed while this run was starting.", "Run again.")
            load_state(model.weights, opened.weights(on_file))
    except DamagedCheckpointError as error:
        raise BadInputError(error.cause, error.remedy) from None  # It is not this run's to fall back from.
