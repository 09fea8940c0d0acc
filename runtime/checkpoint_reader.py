"""Opens a checkpoint by a name such as `RUN@best`, for commands that read a run without holding it.

Opening reads only the ledger's head and the manifest. The weights and the tokenizer are fetched when they are asked
for. Nothing is locked, so a run that is training may delete the checkpoint meanwhile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from ..data.pretrained import SourceFiles
from ..storage.run import layout
from ..storage.run.checkpoints import Manifest, reading
from ..storage.run.ledger import Head, open_run
from ..storage.run.references import Reference
from ..storage.run.state import Checkpoint, RunState
from ..storage.store import Store, StoredFile, digest_of, open_store

if TYPE_CHECKING:
    from ..data.tokenizer.tokenizer import Tokenizer
    from ..storage.run.tensors import Array


class OpenedCheckpoint(NamedTuple):
    reference: Reference
    store: Store
    head: Head
    run: RunState
    """The run as it is now. The manifest says how it was at this checkpoint."""
    checkpoint: Checkpoint
    manifest: Manifest

    @property
    def data(self) -> Store:
        return layout.data_store(self.store, self.manifest.config)

    @property
    def weight_files(self) -> tuple[StoredFile, ...]:
        """The files of the weights, or of their average if the reference names that."""
        return self.reference.weights_in(self.manifest)

    @property
    def weights_identity(self) -> str:
        return digest_of([file.sha256 for file in self.weight_files])

    def weights(self, on_file: Callable[[], None] = lambda: None) -> Iterator[tuple[str, "Array"]]:
        from ..storage.run.tensors import fetch_tensors  # Imported late, or `milepost status` would wait for NumPy.

        return fetch_tensors(self.store, self.weight_files, on_file)

    def tokenizer(self) -> "Tokenizer | None":
        from ..data.tokenizer.tokenizer import Tokenizer

        return Tokenizer.fetch(self.data, self.manifest.plan.tokenizer)

    def source_files(self) -> SourceFiles:
        file = self.manifest.plan.source_files
        return self.store.fetch_record(file, SourceFiles) if file else SourceFiles()

    def network_source(self) -> bytes | None:
        file = self.manifest.plan.network_source
        return self.store.fetch(file) if file else None


@contextmanager
def open_checkpoint(name: str, store_of: Callable[[str], Store] = open_store) -> Iterator[OpenedCheckpoint]:
    """`name` is as in `RUN@best`. Damage that is found inside the block is reported as this checkpoint's."""
    reference = Reference.parse(name)
    store = store_of(reference.run)
    head, run = open_run(store)
    # The store has answered, so its URL is right. A long download should now outlast an outage.
    store.patience = run.config.chunk.outage_minutes * 60
    checkpoint = reference.choose(store, head)
    with reading(store, checkpoint) as manifest:
        yield OpenedCheckpoint(reference, store, head, run, checkpoint, manifest)
