"""Refuses a source if most of its text would go unused, or if what would be used is mostly not text.

Either means that the source was misread, and training would go on without a warning. The shares are estimated from the
first records of a few files, so that the answer comes before anything is tokenized. Text that a setting, a split or an
ignore file leaves out was left out on purpose, and does not count.
"""

import bisect
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from ...core.config import Source
from ...core.errors import BadInputError
from ...storage.store import urls
from ...storage.store.transfers import overlapped
from . import formats
from .conversations import export_field
from .fields import (
    Layout,
    are_turns,
    encoded_length,
    is_identifier,
    paired_fields,
    strings_in,
    text_field_line,
    text_in,
)
from .files import Blob, CorpusFile, abbreviate_names
from .reading import whole_records
from .streams import open_text

# The sample is small enough to read at each start, also from a server.
_SAMPLE_FILES = 16
_SAMPLE_RECORDS = 500
_SAMPLE_CHARACTERS = 100_000
_MAX_TEXTS_PER_RECORD = 1000
"""Bounds the work on one record, which may be the whole file."""
_REMOTE_FILES_AT_ONCE = 8

_UNUSED_WEIGHT_BESIDE_A_USUAL_NAME = 1 / 3
"""Good data sets keep drafts and sources beside a field named `text`. So there, three quarters must go unused."""
_TEXT_SHARE_OF_DOCUMENTS = 0.05
"""About this share of the bytes of a PDF or Word file is text."""
_MIN_METADATA_FILES = 3
"""A file or two, such as a config, describe the folder and not its documents."""

# An error names only a few, so that it stays readable.
_SHOWN_FILES = 3
_SHOWN_FIELDS = 5

_METADATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".xml", ".rdf", ".opf", ".meta", ".md5", ".sha256")
_KEY_PREFIX = re.compile(r"\A\s*[\w-]+ *[:=] *")
_XML_TAG = re.compile(r"\s*<[^<>]*>")
_READ_AS_TEXT_REMEDY = "To read the files as they are, add `format: text`."


@dataclass
class _Sample:
    """What the start of one file holds. The counts are in characters."""

    file: CorpusFile
    read: int = 0
    used: int = 0
    """What would be trained on."""
    not_text: int = 0
    """The part of `used` that is ids, base 64 or markup."""
    unused: Counter[str] = field(default_factory=Counter)
    """The text that would not be trained on, by the path of its field."""
    layout: Layout | None = None
    first_record: Any = None
    weight: float = 1.0
    """The bytes of the source that each character here stands for."""

    @property
    def has_usual_name(self) -> bool:
        """Whether the text was found by the name of its field, and not guessed."""
        return bool(self.layout and self.layout.shape != "only text" and self.used)


def require_text_is_used(
    source: Source, files: Sequence[CorpusFile], *, not_utf8: Sequence[Blob], binary: Sequence[Blob], among_code: bool
) -> list[str]:
    """Raises if the source seems misread. Otherwise returns the fields with text that go unused.

    `not_utf8` and `binary` are the files that were skipped for those reasons. `among_code` says that the source is a
    repository of code.
    """
    samples = _weighted_samples(source, files, among_code=among_code)
    _refuse_exports(source, samples)
    if not (among_code or source.format or source.text_field):
        _refuse_metadata(source, files)

    # These are estimates for the whole source, in bytes.
    used = sum(sample.weight * sample.used for sample in samples)
    in_fields = sum(sample.weight * sample.unused.total() * _unused_weight(sample) for sample in samples)
    in_other_encodings = sum(blob.size for blob in not_utf8)
    documents = [] if among_code else _unconverted(binary, files)
    in_documents = _TEXT_SHARE_OF_DOCUMENTS * sum(blob.size for blob in documents)
    if in_fields + in_other_encodings + in_documents > used:
        # The error is about the largest of the three losses.
        if in_fields >= max(in_other_encodings, in_documents):
            worst = max(samples, key=lambda sample: sample.weight * sample.unused.total())
            raise _unused_fields_error(source, worst)
        if in_other_encodings >= in_documents:
            remedy = "Set `encoding` on this source, as in `encoding: cp1252`, or save them as UTF-8."
            raise _unused_files_error(source, not_utf8, "files that are not UTF-8", remedy)
        remedy = f"Convert them to text. To train without them, {_glob_for(source, files)}."
        raise _unused_files_error(source, documents, "documents that Milepost does not read", remedy)

    not_text = sum(sample.weight * sample.not_text for sample in samples)
    if not source.format and not_text > used / 2:
        worst = max(samples, key=lambda sample: sample.weight * sample.not_text)
        raise _not_text_error(source, worst)
    return sorted({name for sample in samples for name in sample.unused})


def _unused_weight(sample: _Sample) -> float:
    return _UNUSED_WEIGHT_BESIDE_A_USUAL_NAME if sample.has_usual_name else 1.0


def sample_files_by_size(files: Sequence[CorpusFile]) -> list[tuple[CorpusFile, float]]:
    """Samples files at even steps through the bytes of all. Each comes with the bytes that it stands for."""
    if len(files) <= _SAMPLE_FILES:
        return [(file, file.blob.size) for file in files]
    ends = list(itertools.accumulate(file.blob.size for file in files))
    step = ends[-1] / _SAMPLE_FILES
    midpoints = [(index + 0.5) * step for index in range(_SAMPLE_FILES)]
    hits_by_file = Counter(bisect.bisect_left(ends, offset) for offset in midpoints)
    return [(files[index], hits * step) for index, hits in hits_by_file.items()]


def _weighted_samples(source: Source, files: Sequence[CorpusFile], *, among_code: bool) -> list[_Sample]:
    chosen = sample_files_by_size(files)
    samples = _samples_of(source, [file for file, _ in chosen], among_code=among_code)
    for sample, (_, size) in zip(samples, chosen, strict=True):
        sample.weight = size / sample.read
    return samples


def _samples_of(source: Source, files: Iterable[CorpusFile], *, among_code: bool) -> list[_Sample]:
    at_once = 1 if urls.is_local(source.path) else _REMOTE_FILES_AT_ONCE
    return list(overlapped(lambda file: _sample_of(source, file, among_code), files, at_once=at_once))


def _sample_of(source: Source, file: CorpusFile, among_code: bool) -> _Sample:
    sample = _Sample(file)
    with suppress(BadInputError):  # What cannot be read is left for the reader to report, with its line.
        if file.reading.format == "text":
            text = _start_of(file)
            sample.read = sample.used = len(text)
            sample.not_text = encoded_length(text)
            if not among_code and formats.suffix_of(file.blob.url) == ".xml":
                sample.not_text = sum(map(len, _XML_TAG.findall(text)))
        elif file.reading.format in formats.RECORD_FORMATS and not (source.text_field or source.text_column):
            _add_records(sample)
    if not sample.read:  # A file that was not sampled counts as used in full.
        sample.read = sample.used = 1
    return sample


def _start_of(file: CorpusFile) -> str:
    with open_text(file.blob, file.reading.encoding) as stream:
        return stream.read(_SAMPLE_CHARACTERS)


def _add_records(sample: _Sample) -> None:
    seen: set[str] = set()  # A licence or a prompt that every record repeats is one text.
    with closing(whole_records(sample.file)) as records:
        for layout, record in itertools.islice(records, _SAMPLE_RECORDS):
            if sample.first_record is None:
                sample.layout = layout
                sample.first_record = record
            if isinstance(record, dict):
                _add_record(sample, record, layout, seen)
            if sample.read > _SAMPLE_CHARACTERS:
                return


def _add_record(sample: _Sample, record: dict[str, Any], layout: Layout | None, seen: set[str]) -> None:
    wanted = {name.strip().lower() for name in layout.fields} if layout else set()
    taken = {name: value for name, value in record.items() if name.strip().lower() in wanted}
    if layout and not taken:
        return  # The reader reports or counts such a record.
    if layout and layout.shape == "named" and len(wanted) == 1 and not any(map(_is_readable, taken.values())):
        taken = {}
    used = [string for _, string in strings_in(taken)]
    is_guessed = bool(layout and layout.shape == "only text")
    for string in set(used) - seen:
        sample.read += len(string)
        sample.used += len(string)
        if is_guessed and is_identifier(string):
            sample.not_text += len(string)
        else:
            sample.not_text += encoded_length(string)
    seen.update(used)

    other_fields = {name: value for name, value in record.items() if name not in taken}
    _add_unused(sample, other_fields, used, seen)


def _add_unused(sample: _Sample, fields: dict[str, Any], used: list[str], seen: set[str]) -> None:
    used_parts = list(map(_collapse_spaces, used))
    used_text = " ".join(used_parts)
    compared = 0
    for path, string in strings_in(fields):
        if string in seen:
            continue
        seen.add(string)
        sample.read += len(string)
        text = _collapse_spaces(text_in(string))
        if not text:
            continue
        # Many data sets have their text twice: whole and in parts, or with and without its markup.
        if text not in used_text:
            copied = sum(len(part) for part in used_parts if part in text)
            if copied < len(text):
                sample.unused[".".join(path)] += len(text) - copied
        compared += 1
        if compared == _MAX_TEXTS_PER_RECORD:
            return


def _is_readable(value: Any) -> bool:
    """A field may have a usual name and still hold no text or turns, as the `messages` of a messenger's export."""
    return not isinstance(value, dict | list) or not value or are_turns(value)


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def _refuse_exports(source: Source, samples: Sequence[_Sample]) -> None:
    """A chat application's export comes with other files, so the check of shares would miss its conversations."""
    for sample in samples:
        if not isinstance(sample.first_record, dict):
            continue
        name = export_field(list(sample.first_record))
        if not name or sample.has_usual_name:
            continue
        if name == "chat_messages" and sample.layout and not sample.unused:
            continue
        url = sample.file.blob.url
        remedy = f"Add {text_field_line(name)} to this source"
        if sample.file.blob.archive:
            remedy += f". Unpack the archive, and give only {urls.basename(url)} as the `path`"
        elif len(samples) > 1:
            remedy += f", and set `path: {url}`"
        raise BadInputError(f"{url} is the export of a chat application.", f"{remedy}.")


def _refuse_metadata(source: Source, files: Sequence[CorpusFile]) -> None:
    """Refuses a folder in which each document has a metadata file, since half of what is read would be metadata."""
    metadata = []
    documents = []
    for file in files:
        if formats.suffix_of(file.blob.url) in _METADATA_SUFFIXES:
            metadata.append(file)
        elif not formats.is_dataset_note(file.blob.url, file.rules):
            documents.append(file)
    if not documents or len(metadata) < max(len(documents), _MIN_METADATA_FILES):
        return

    # Files with these suffixes are the data itself if most have a text field, or they hold more text than the rest.
    stride = max(1, len(metadata) // _SAMPLE_FILES)
    samples = _samples_of(source, metadata[::stride], among_code=False)
    if sum(1 for sample in samples if sample.has_usual_name) > len(samples) / 2:
        return
    text_in_metadata = sum(map(_text_in_metadata, samples)) * len(metadata) / len(samples)
    if text_in_metadata < sum(file.blob.size for file in documents):
        examples = ", ".join(urls.basename(file.blob.url) for file in metadata[:_SHOWN_FILES])
        raise BadInputError(
            f"{source.path} has {len(metadata):,} files that look like metadata, such as "
            f"{examples}, and only {len(documents):,} of other kinds.",
            f"To read only the documents, {_glob_for(source, documents)}. {_READ_AS_TEXT_REMEDY}",
        )


def _text_in_metadata(sample: _Sample) -> float:
    """Estimates the characters of text in the whole file."""
    if sample.file.reading.format == "text":
        values = [_KEY_PREFIX.sub("", line) for line in _start_of(sample.file).split("\n")]
        characters = sum(len(text_in(value).strip()) for value in values)
    else:
        characters = sample.used - sample.not_text + sample.unused.total()
    if sample.read < _SAMPLE_CHARACTERS:  # The sample is the whole file.
        return characters
    return characters * sample.file.blob.size / sample.read


def _unconverted(binary: Sequence[Blob], files: Sequence[CorpusFile]) -> list[Blob]:
    """Lists the PDF and Word files that have no text file of the same name."""
    documents = [blob for blob in binary if formats.suffix_of(blob.url) in formats.DOCUMENT_SUFFIXES]
    if not documents:
        return []
    stems = {_stem(file.blob.url) for file in files}
    # The text of a.pdf may be in a.txt or in a.pdf.txt.
    return [blob for blob in documents if stems.isdisjoint((_stem(blob.url), urls.basename(blob.url)))]


def _stem(url: str) -> str:
    return posixpath.splitext(urls.basename(url))[0]


def _glob_for(source: Source, files: Sequence[CorpusFile]) -> str:
    """Returns the remedy that reads only files like these."""
    suffixes = Counter(posixpath.splitext(file.blob.url)[1] for file in files)
    suffix, _ = suffixes.most_common(1)[0]
    if files[0].blob.archive:
        return "unpack the archive and name the files that you want with a glob"
    if suffix and files[0].blob.url.startswith(f"{source.path}/"):
        return f"set `path: {source.path}/**/*{suffix}`"
    return "name the files that you want with a glob in `path`"


def _unused_files_error(source: Source, blobs: Sequence[Blob], kind: str, remedy: str) -> BadInputError:
    names = abbreviate_names([urls.basename(blob.url) for blob in blobs])
    return BadInputError(f"Most of the text in {source.path} would go unused. It is in {kind}: {names}.", remedy)


def _unused_fields_error(source: Source, sample: _Sample) -> BadInputError:
    listed = "".join(f"\n  {name[:80]}: {count:,}" for name, count in sample.unused.most_common(_SHOWN_FIELDS))
    taken = sample.layout.fields[0] if sample.layout and sample.used else None
    if taken:
        found = f"`{taken}` would be read, which has {sample.used:,} characters in the first records"
    else:
        found = "no field is clearly the text"
    best = paired_fields(sample.first_record) or sample.unused.most_common(1)[0][0]
    remedy = f"Add {text_field_line(best)} to this source, or name another field there."
    if taken and sample.layout and sample.layout.shape in ("named", "only text"):
        remedy += f" To read `{taken}` all the same, add {text_field_line(taken)}."
    return BadInputError(
        f"Most of the text in {source.path} would go unused. In {urls.basename(sample.file.blob.url)}, {found}. "
        f"The characters in the unused fields of those records are:{listed}",
        remedy,
    )


def _not_text_error(source: Source, sample: _Sample) -> BadInputError:
    name = urls.basename(sample.file.blob.url)
    if sample.layout:
        taken = sample.layout.fields[0]
        found = f"In {name} it is the field `{taken}`, which holds ids, addresses or encoded data."
        remedy = f"Name the field with `text_field`. To read this one all the same, add {text_field_line(taken)}."
    else:
        found = f"{name} is mostly base 64, or XML's tags."
        remedy = f"Extract the text, or name the files that you want with a glob in `path`. {_READ_AS_TEXT_REMEDY}"
    return BadInputError(f"Most of what would be read from {source.path} is not text. {found}", remedy)
