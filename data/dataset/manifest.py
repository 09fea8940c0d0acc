"""The manifest of a dataset: the record that lists its packed streams of tokens.

A manifest's path is a hash of everything that went into it, so a run finds a dataset that is packed already without
reading any text. The fingerprint is another hash, of the documents themselves, which no file's name or format affects.
Stored runs hold both hashes, so a new input may enter one only where it is in use.
"""

from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import Field

from ...core.config import Config, Data, Source
from ...core.errors import DamagedError
from ...core.order.segments import PAST_OFFSET, StreamHashes
from ...core.records import DatasetSummary, Funnel, Record
from ...storage.store import Store, StoredFile, digest_of
from ..corpus.files import CorpusFile
from ..corpus.inventory import Corpus
from ..corpus.rules import Rules
from .shards import Stream, stored_shards

# Reasons for which documents are left out. They are stored as keys of `Dataset.skipped`.
EARLIER_SPLIT = "documents of the earlier validation split"
COPIES = "copies of documents"
NEAR_COPIES = "near copies of documents"
CONTAMINATED = "documents that overlap with validation or tasks"
CONTAMINATED_PASSAGES = "passages that overlap with validation or tasks"
VALIDATION_PASSAGES_TRAINED_ON = "validation passages that are trained on"
COPIES_OF_VALIDATION = "copies of validation documents"
VALIDATION_TRAINED_ON = "validation documents that are trained on"
AFTER_OPENING = "documents that the split draws after a sample's opening"
OF_EARLIER_RUN = "documents that data.offset_tokens passes over"
WHOLE = " whole"
"""This is appended to a stream's identity where its rows hold whole documents."""

# A longer list of sources without weights or names is taken for the shards of one corpus.
_MOST_UNNAMED_SOURCES = 20


class Packing(Record):
    """These settings decide what becomes of a corpus's tokens."""

    validation_share: float
    deduplicate: bool | Literal["near"]
    decontaminate: bool = False
    whole: tuple[bool, ...] = ()
    """For each part and validation source, this says whether its rows hold whole documents."""
    seq_lens: tuple[int, ...] = ()
    """Such rows are packed for each of these lengths."""
    cuts_text: bool = False
    """A document that is too long for such a row is cut, and not left out."""
    pooled_sources: int = 0
    """This many sources share one part, and each gets a validation stream of its own."""

    @classmethod
    def of(cls, config: Config, corpus: Corpus) -> "Packing":
        data = config.data
        packing = cls(
            validation_share=data.validation_share, deduplicate=data.deduplicate, decontaminate=data.decontaminate
        )
        if corpus.rules >= Rules.V3 and _scores_pooled_sources_apart(data):
            # Files that stand in for others keep the number that their source had then.
            last_source = max(file.source for file in corpus.train[0])
            if last_source < len(data.train):
                packing = packing.replace(pooled_sources=len(data.train))
        whole = tuple(packs_whole(data, part) for part in corpus.train + corpus.validation)
        if not any(whole):
            return packing
        seq_lens = tuple(sorted(set(config.train.seq_lens)))
        return packing.replace(whole=whole, seq_lens=seq_lens, cuts_text=data.packing == "auto")


def _scores_pooled_sources_apart(data: Data) -> bool:
    is_pooled = len(data.parts) < len(data.train)
    return bool(is_pooled and are_told_apart(data.train) and data.validation_share)


def are_told_apart(sources: Sequence[Source]) -> bool:
    return len(sources) <= _MOST_UNNAMED_SOURCES or any(source.name for source in sources)


def packs_whole(data: Data, files: Iterable[CorpusFile]) -> bool:
    return data.packing == "whole" or (data.packing == "auto" and any(file.holds_conversations for file in files))


class Rows(Record):
    """The streams for one row length. A part that is not packed whole has its usual stream here."""

    train: tuple[Stream, ...]
    validation: tuple[Stream, ...]
    too_long: int
    shortened: int = 0
    """This many conversations lost their last turns."""
    cut: tuple[bool, ...]
    """For each part, this says whether long text was cut to fit."""
    padding_tokens: int
    windows: tuple[tuple[tuple[int, int], ...], ...] = ()
    """For each part, the first row and the first token of each group of documents that was packed together."""


class Dataset(Record):
    rules: Rules = Rules.V2
    """The version of its corpus's rules. The first two versions pack and order a dataset alike."""
    tokenizer: StoredFile | None
    tokenizer_sha256: str | None
    vocabulary: int
    train: tuple[Stream, ...]
    """There is a stream for each part of the mixture."""
    validation: tuple[Stream, ...]
    """There is a stream for each validation source, or else for each source of the training text."""
    validation_share: float
    contents: tuple[str, ...]
    """A hash of the documents of each part and validation source, in any order."""
    documents: int
    skipped: dict[str, int]
    funnels: tuple[tuple[Funnel, ...], ...] = ()
    """For each part and validation source, this says what became of the documents of its sources."""
    left_out: tuple[Stream, ...] = ()
    """Copies and earlier splits are kept here, so that the corpus can be packed in another way without its files."""
    validation_documents_in_training: int | None = None
    rows: dict[int, Rows] = Field(default_factory=dict)
    """Where documents are kept whole, each length has rows of its own."""
    past_offset: tuple[int, ...] = ()
    """These parts hold nothing of what `data.offset_tokens` passes over."""

    def at(self, seq_len: int) -> "Dataset":
        """Gives the dataset with the streams that rows of this length are read from."""
        rows = self.rows.get(seq_len)
        return self.replace(train=rows.train, validation=rows.validation) if rows else self

    def part_tokens(self, seq_len: int) -> list[int]:
        return [stream.length_in_rows for stream in self.at(seq_len).train]

    @property
    def shards(self) -> list[StoredFile]:
        streams = [*self.train, *self.validation, *self.left_out]
        for rows in self.rows.values():
            streams += [stream for stream in rows.train + rows.validation if stream.row_tokens]
        return [shard for stream in streams for shard in stream.shards]

    @property
    def validation_shards(self) -> list[StoredFile]:
        streams = list(self.validation)
        for rows in self.rows.values():
            streams += rows.validation
        return [shard for stream in streams for shard in stream.shards]

    @property
    def streams(self) -> tuple[StreamHashes, ...]:
        """The hashes by which each part is recognized. Packed whole, it has other rows and counts as another stream."""
        packed = self.at(min(self.rows, default=0)).train
        ancestries = []
        for part, (stream, packed_stream) in enumerate(zip(self.train, packed, strict=True)):
            suffix = WHOLE if packed_stream.row_tokens else ""
            if any(rows.cut[part] for rows in self.rows.values()):
                suffix += " and cut"
            if part in self.past_offset:
                suffix += PAST_OFFSET
            ancestries.append(tuple(identity + suffix for identity in stream.ancestry))
        return tuple(ancestries)

    @property
    def train_words(self) -> int | None:
        """The count is None if some of the tokens were made elsewhere."""
        counts = [part.words for part in self.train]
        return None if None in counts else sum(filter(None, counts))

    def validation_text(self, most_tokens: int | str) -> str:
        """Returns a hash that is equal where evaluations under that limit score the same tokens."""
        streams = self.at(max(self.rows, default=0)).validation
        is_limited = isinstance(most_tokens, int) and most_tokens < sum(stream.tokens for stream in streams)
        return digest_of([sorted(stream.identity for stream in streams), most_tokens if is_limited else "all"])

    def missing_shards(self, data: Store) -> list[StoredFile]:
        present = stored_shards(data)
        return [shard for shard in self.shards if shard.path not in present]


def summarise(dataset: Dataset, passed_over: dict[str, int], seq_len: int) -> DatasetSummary:
    """The fingerprint covers the documents, the tokenizer and the split, but no file's name, time or format."""
    skipped = dataset.skipped | passed_over
    for length, its_rows in dataset.rows.items():
        if its_rows.too_long:
            skipped[f"documents too long for a row of {length:,}"] = its_rows.too_long
        if its_rows.shortened:
            skipped[f"ends of conversations too long for a row of {length:,}"] = its_rows.shortened
    rows = dataset.rows.get(seq_len)
    row_tokens = sum(stream.tokens for stream in dataset.at(seq_len).train)
    identity: list[object] = [dataset.tokenizer_sha256, dataset.contents, len(dataset.train), dataset.validation_share]
    identity += [skipped[reason] for reason in (EARLIER_SPLIT, AFTER_OPENING, OF_EARLIER_RUN) if reason in skipped]
    return DatasetSummary(
        fingerprint=digest_of(identity),
        documents=dataset.documents,
        train_tokens=sum(stream.tokens for stream in dataset.train),
        validation_tokens=sum(stream.tokens for stream in dataset.validation),
        skipped=sum(skipped.values()),
        skipped_by_reason=skipped,
        validation_documents_in_training=dataset.validation_documents_in_training,
        padding=rows.padding_tokens / max(1, row_tokens) if rows else None,
    )


def manifest_path(corpus: Corpus, tokenizer_sha256: str | None, packing: Packing) -> str:
    """Where the dataset made from these inputs is published."""
    inputs: list[object] = [corpus.keys, tokenizer_sha256, packing.validation_share, *corpus.lots]
    if packing.deduplicate:
        inputs.append("deduplicate" if packing.deduplicate is True else "deduplicate near")
    if packing.decontaminate:
        inputs += ["decontaminate", sorted(corpus.task_texts.values())]
    if packing.whole:
        inputs += [packing.whole, packing.seq_lens, packing.cuts_text]
    if packing.pooled_sources:
        inputs += [packing.pooled_sources, sorted((file.key, file.source) for file in corpus.train[0])]
    if corpus.earlier_validation:
        for parts in (corpus.train, corpus.retired):
            noted = (file for part in parts for file in part if file.earlier_validation)
            inputs.append(sorted((file.key, file.lot, file.earlier_validation) for file in noted))
    if corpus.samples and corpus.opening.keys != corpus.keys:
        inputs += [corpus.opening.keys, corpus.past_offset, sorted(it.new_beside for it in corpus.samples)]
    return f"datasets/{digest_of(inputs)}.json"


def read_manifest(data: Store, path: str) -> Dataset:
    dataset = data.read_record(path, Dataset)
    if not dataset:
        raise DamagedError(
            f"{data.url}/{path} is missing or damaged.", "Run `milepost prepare` on the run to rebuild it."
        )
    return dataset
