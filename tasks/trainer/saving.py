"""Uploads a learner's state, straight from memory."""

import itertools
from collections.abc import Callable, Iterable

from ...model.training.learner import Learner
from ...model.training.state import arrays_of
from ...storage.run import layout
from ...storage.run.checkpoints import Saved
from ...storage.run.tensors import Array, WeightsHash, upload_tensors
from ...storage.store import Store, StoredFile


def save(learner: Learner, store: Store, checkpoint_id: str, on_file: Callable[[], None]) -> Saved | None:
    """None on all but the team's first process."""
    parts = [learner.weights, learner.optimizer.state, learner.average if learner.carried.averaged else {}]
    weights, optimizer, average = map(arrays_of, parts)
    if learner.team.rank:
        if learner.sharded:  # gathering each tensor takes the whole team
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
        carried=learner.carried,
    )
