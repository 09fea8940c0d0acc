"""A dataset: packed streams of tokens, and their identity."""

from ...core.config import Data
from ...core.errors import DamagedError
from ...core.records import DatasetSummary, Record
from ..corpus.inventory import Corpus
from ..store import Store, StoredFile, digest_of
from .order import Ancestry
from .shards import Stream, stored_shards

EARLIER_SPLIT = "documents of the earlier validation split"
COPIES = "copies of documents"


class Packing(Record):
    """These settings decide what becomes of a corpus's tokens."""

    validation_share: float
    deduplicate: bool

    @classmethod
    def of(cls, data: Data) -> "Packing":
        return cls(validation_share=data.validation_share, deduplicate=data.deduplicate)


class Dataset(Record):
    tokenizer: StoredFile | None
    tokenizer_sha256: str | None
    vocabulary: int
    train: tuple[Stream, ...]
    """There is a stream for each part of the mixture."""
    validation: tuple[Stream, ...]
    """There is a stream for each part, or for each validation source."""
    validation_share: float
    contents: tuple[str, ...]
    """A hash of the documents of each part and validation source, in any order."""
    documents: int
    skipped: dict[str, int]
    left_out: tuple[Stream, ...] = ()
    """Copies and earlier splits are kept here, so that the corpus can be packed in another way without its files."""
    validation_documents_in_training: int | None = None

    @property
    def shards(self) -> list[StoredFile]:
        return [shard for stream in self.train + self.validation + self.left_out for shard in stream.shards]

    @property
    def streams(self) -> tuple[Ancestry, ...]:
        return tuple(stream.ancestry for stream in self.train)

    @property
    def train_words(self) -> int | None:
        """The count is None if some of the tokens were made elsewhere."""
        counts = [part.words for part in self.train]
        return None if None in counts else sum(filter(None, counts))

    def validation_text(self, most_tokens: int | str) -> str:
        """Returns a hash that is equal where evaluations under that limit score the same tokens."""
        binds = isinstance(most_tokens, int) and most_tokens < sum(stream.tokens for stream in self.validation)
        return digest_of([sorted(stream.identity for stream in self.validation), most_tokens if binds else "all"])

    def missing_shards(self, data: Store) -> list[StoredFile]:
        present = stored_shards(data)
        return [shard for shard in self.shards if shard.path not in present]


def summarise(dataset: Dataset, passed_over: dict[str, int]) -> DatasetSummary:
    """The fingerprint covers the documents, the tokenizer and the split, but no file's name, time or format."""
    skipped = dataset.skipped | passed_over
    identity: list[object] = [dataset.tokenizer_sha256, dataset.contents, len(dataset.train), dataset.validation_share]
    return DatasetSummary(
        fingerprint=digest_of(identity + ([skipped[EARLIER_SPLIT]] if EARLIER_SPLIT in skipped else [])),
        documents=dataset.documents,
        train_tokens=sum(stream.tokens for stream in dataset.train),
        validation_tokens=sum(stream.tokens for stream in dataset.validation),
        skipped=sum(skipped.values()),
        skipped_by_reason=skipped,
        validation_documents_in_training=dataset.validation_documents_in_training,
    )


def manifest_path(corpus: Corpus, tokenizer_sha256: str | None, packing: Packing) -> str:
    """Where the dataset made from these inputs is published."""
    inputs = [corpus.keys, tokenizer_sha256, packing.validation_share, *corpus.lots]
    return f"datasets/{digest_of(inputs + ['deduplicate'] * packing.deduplicate)}.json"


def read_manifest(data: Store, path: str) -> Dataset:
    if not (dataset := data.read_record(path, Dataset)):
        raise DamagedError(
            f"{data.url}/{path} is missing or damaged.", "Run `milepost prepare` on the run to rebuild it."
        )
    return dataset
