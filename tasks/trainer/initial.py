"""Reads the weights that `init_from` names."""

from collections.abc import Callable, Iterable

from torch import Tensor

from ...core.config import Config
from ...core.errors import BadInputError, DamagedCheckpointError
from ...model.interop.hf_weights import read_weight_files, to_ours
from ...storage import pretrained
from ...storage.run.checkpoints import reading
from ...storage.run.references import Reference, find_checkpoint
from ...storage.run.state import Origin
from ...storage.run.tensors import Array, fetch_tensors
from ..control.start import identity_of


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
