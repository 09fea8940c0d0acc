"""The inventory of a corpus: each file, how it is read, and the hash of its bytes."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...core.config import Data, Reading, Source
from ...core.errors import BadInputError
from ...core.records import Record
from ..store import digest_of, urls
from ..store.transfers import overlapped
from . import formats
from .listing import Found, find_files
from .streams import open_raw, read_head, text_encoding

log = logging.getLogger(__name__)

OnBytes = Callable[[int], None]
"""Told of each amount read. It may raise, to stop the work."""


class Blob(Record):
    url: str
    size: int
    stamp: str
    sha256: str = ""
    """Empty until the file is hashed."""


class CorpusFile(Record):
    blob: Blob
    reading: Reading
    mask: Blob | None = None
    index: Blob | None = None
    """Megatron's `.idx`."""

    @property
    def key(self) -> str:
        """Equal for files that yield the same documents, wherever they are."""
        hashes = [blob and blob.sha256 for blob in (self.blob, self.mask, self.index)]
        return digest_of([hashes, self.reading.model_dump(exclude_defaults=True)])

    @property
    def holds_tokens(self) -> bool:
        return self.reading.format in formats.TOKEN_FORMATS


Files = tuple[CorpusFile, ...]


class Corpus(Record):
    train: tuple[Files, ...]
    """One entry for each part of the mixture."""
    validation: tuple[Files, ...]
    passed_over: dict[str, int]

    @property
    def files(self) -> list[CorpusFile]:
        return [file for part in self.train + self.validation for file in part]

    @property
    def keys(self) -> list[list[list[str]]]:
        return [[sorted(file.key for file in part) for part in side] for side in (self.train, self.validation)]


class Listing(NamedTuple):
    """What each source of a config names, before any file is opened."""

    data: Data
    found: dict[Source, list[Found]]

    @property
    def absent(self) -> list[str]:
        return [source.path for source, files in self.found.items() if not files]


def list_sources(data: Data, outside: tuple[str, ...] = ()) -> Listing:
    return Listing(data, {source: find_files(source.path, outside) for source in data.train + data.validation_sources})


def survey(listing: Listing, known: Corpus | None = None) -> Corpus:
    """Decides how each file is read. Those that `known` has with the same size and stamp keep their hash."""
    if listing.absent:
        raise BadInputError(
            f"No file is at {', '.join(listing.absent)}.",
            "Correct the path. In a config file, a relative path starts at that file's folder.",
        )
    hashes = {
        (blob.url, blob.size, blob.stamp): blob.sha256
        for file in (known.files if known else ())
        for blob in (file.blob, file.mask, file.index)
        if blob and blob.stamp
    }
    passed_over: Counter[str] = Counter()

    def part(sources: Sequence[Source]) -> Files:
        files = (file for source in sources for file in _survey(source, listing.found[source], hashes, passed_over))
        return tuple({(file.blob.url, file.reading): file for file in files}.values())

    train = tuple(map(part, listing.data.parts))
    validation = tuple(part([source]) for source in listing.data.validation_sources)
    return Corpus(train=train, validation=validation, passed_over=passed_over)


def _survey(
    source: Source, found: list[Found], hashes: dict[tuple[str, int, str], str], passed_over: Counter[str]
) -> list[CorpusFile]:
    def blob(file: Found) -> Blob:
        return Blob(url=file.url, size=file.size, stamp=file.stamp, sha256=hashes.get(file[:3], ""))

    def beside(url: str) -> Blob | None:
        return next((blob(file) for file in find_files(url) if file.named), None)

    visible = [file for file in found if not file.hidden]
    record_bytes = sum(file.size for file in visible if formats.holds_records(file.url))
    is_dataset = record_bytes > sum(file.size for file in visible) / 2
    among_code = not is_dataset and any(formats.is_code(file.url) for file in visible)
    companions = {source.mask} | {f"{file.url[:-4]}.idx" for file in visible if file.url.endswith(".bin")}
    options = source.model_dump(include=set(Reading.model_fields))

    def classify(file: Found) -> CorpusFile | str:
        if file.hidden:
            return "hidden files"
        if is_dataset and not file.named and formats.is_dataset_note(file.url):
            return "notes on a dataset"
        head = read_head(file.url)
        format = source.format or formats.recognise(file.url, head, source.encoding, among_code=among_code)
        if source.dtype and file.named and format in (None, "text"):
            format = "bin"
        if format is None or (
            format in ("text", "json", "jsonl", "csv", "tsv") and not text_encoding(head, source.encoding)
        ):
            if file.named:
                raise BadInputError(
                    f"{file.url} is a binary file in no format that Milepost reads.",
                    "Unpack it or convert it to text; docs/data.md lists the formats. For raw tokens, set `dtype`.",
                )
            return "binary files"
        index = beside(f"{file.url[:-4]}.idx") if format in ("bin", "megatron") else None
        return CorpusFile(blob=blob(file), reading=Reading(**options | {"format": format}), index=index)

    files, strays = [], []
    wanted = [file for file in found if file.url not in companions]
    for file, result in zip(wanted, overlapped(classify, wanted, at_once=8), strict=True):
        if isinstance(result, str):
            passed_over[result] += 1
            strays.append(urls.basename(file.url))
        else:
            files.append(result)
    if strays:
        log.info("Passing over %s in %s: hidden, binary or not part of the data.", _some(strays), source.path)
    if not files:
        raise BadInputError(f"{source.path} holds no file that Milepost reads.", "docs/data.md lists the formats.")
    if source.mask:
        if len(files) > 1 or not files[0].holds_tokens:
            raise BadInputError(
                f"The mask {source.mask} needs a source that is one file of tokens.",
                "Give each such file a source of its own.",
            )
        if not (mask := beside(source.mask)):
            raise BadInputError(f"No mask is at {source.mask}.", "Correct the path.")
        files = [files[0].replace(mask=mask)]
    return files


def unhashed_bytes(corpus: Corpus) -> int:
    return sum(
        blob.size for file in corpus.files for blob in (file.blob, file.mask, file.index) if blob and not blob.sha256
    )


def with_hashes(corpus: Corpus, on_bytes: OnBytes) -> Corpus:
    def hashed(blob: Blob | None) -> Blob | None:
        if blob is None or blob.sha256:
            return blob
        digest = hashlib.sha256()
        with open_raw(blob.url) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                on_bytes(len(block))
        return blob.replace(sha256=digest.hexdigest())

    def hashed_file(file: CorpusFile) -> CorpusFile:
        return file.replace(blob=hashed(file.blob), mask=hashed(file.mask), index=hashed(file.index))

    def side(parts: tuple[Files, ...]) -> tuple[Files, ...]:
        return tuple(tuple(overlapped(hashed_file, part, at_once=4)) for part in parts)

    return corpus.replace(train=side(corpus.train), validation=side(corpus.validation))


def describe_change(stored: Corpus, wanted: Corpus) -> str | None:
    """None if both hold the same content."""
    if stored.keys == wanted.keys:
        return None
    return "; ".join(_changes(stored, wanted)) or "the same files, divided differently among the sources"


def _changes(stored: Corpus, wanted: Corpus) -> Iterator[str]:
    def only_in(corpus: Corpus, other: Corpus) -> dict[str, str]:
        extra = Counter(file.key for file in corpus.files) - Counter(file.key for file in other.files)
        return {urls.basename(file.blob.url): file.blob.sha256 for file in corpus.files if file.key in extra}

    old, new = only_in(stored, wanted), only_in(wanted, stored)
    groups = {
        "changed": [name for name in new if name in old and old[name] != new[name]],
        "now read with other options": [name for name in new if old.get(name) == new[name]],
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }
    yield from (f"{_some(names)} {what}" for what, names in groups.items() if names)


def _some(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
