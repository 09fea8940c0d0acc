"""Refuses a source if most of its text would go unused, or if what would be used is mostly not text.

Either means that the source was misread, and training would go on without a word. The shares are estimated from the
first records of a few files, so that the answer comes before anything is tokenized. What a setting, a split or an
ignore file leaves out was meant, and does not count.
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
from ..store import urls
from ..store.transfers import overlapped
from . import formats
from .chat_exports import export_field
from .fields import Layout, paired_fields, text_field_line
from .files import Blob, CorpusFile, some_names
from .nested_fields import are_turns, encoded_length, is_identifier, strings_in, text_in
from .reading import whole_records
from .streams import open_text

_SAMPLE_FILES = 16
_SAMPLE_RECORDS = 500
_SAMPLE_CHARACTERS = 100_000
_MOST_TEXTS_IN_A_RECORD = 1000
"""One record may be the whole file."""

_DOUBT_BESIDE_A_USUAL_NAME = 1 / 3
"""Sound data sets keep drafts and sources beside a field named `text`. So there, three quarters must go unused."""
_TEXT_IN_A_DOCUMENT = 0.05
"""About this share of the bytes of a PDF or Word file is text."""
_FEWEST_METADATA_FILES = 3
"""A file or two, such as a config, describe the folder and not its documents."""

_METADATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".xml", ".rdf", ".opf", ".meta", ".md5", ".sha256")
_KEY = re.compile(r"\A\s*[\w-]+ *[:=] *")
_XML_TAG = re.compile(r"\s*<[^<>]*>")
_LAST_RESORT = "To read the files as they are, add `format: text`."


@dataclass
class _Sample:
    """These count characters at the start of one file."""

    file: CorpusFile
    read: int = 0
    used: int = 0
    not_text: int = 0
    """They are a part of `used`."""
    unused: Counter[str] = field(default_factory=Counter)
    """Each field's path has the text that it holds."""
    layout: Layout | None = None
    first_record: Any = None

    @property
    def has_usual_name(self) -> bool:
        return bool(self.layout and self.layout.shape != "only text" and self.used)


def require_text_is_used(
    source: Source, files: Sequence[CorpusFile], *, not_utf8: Sequence[Blob], binary: Sequence[Blob], among_code: bool
) -> list[str]:
    """Returns the fields with text that go unused. `not_utf8` and `binary` are files that were passed over."""
    weighted = _sampled(source, files, among_code=among_code)
    samples = [sample for sample, _ in weighted]
    _refuse_exports(source, samples)
    if not (among_code or source.format or source.text_field):
        _refuse_metadata(source, files)

    used = sum(weight * sample.used for sample, weight in weighted)
    in_fields = sum(weight * sample.unused.total() * _doubt(sample) for sample, weight in weighted)
    in_other_encodings = sum(blob.size for blob in not_utf8)
    documents = [] if among_code else _unconverted(binary, files)
    in_documents = _TEXT_IN_A_DOCUMENT * sum(blob.size for blob in documents)
    if in_fields + in_other_encodings + in_documents > used:
        if in_fields >= max(in_other_encodings, in_documents):
            worst, _ = max(weighted, key=lambda pair: pair[1] * pair[0].unused.total())
            raise _unused_fields(source, worst)
        if in_other_encodings >= in_documents:
            remedy = "Set `encoding` on this source, as in `encoding: cp1252`, or save them as UTF-8."
            raise _unused_files(source, not_utf8, "files that are not UTF-8", remedy)
        remedy = f"Convert them to text. To train without them, {_glob_for(source, files)}."
        raise _unused_files(source, documents, "documents that Milepost does not read", remedy)
    if not source.format and sum(weight * sample.not_text for sample, weight in weighted) > used / 2:
        worst, _ = max(weighted, key=lambda pair: pair[1] * pair[0].not_text)
        raise _not_text(source, worst)
    return sorted({name for sample in samples for name in sample.unused})


def _doubt(sample: _Sample) -> float:
    return _DOUBT_BESIDE_A_USUAL_NAME if sample.has_usual_name else 1.0


def spread_over(files: Sequence[CorpusFile]) -> list[tuple[CorpusFile, float]]:
    """Chooses files at even steps through the bytes of all. Each comes with the bytes that it stands for."""
    if len(files) <= _SAMPLE_FILES:
        return [(file, file.blob.size) for file in files]
    ends = list(itertools.accumulate(file.blob.size for file in files))
    step = ends[-1] / _SAMPLE_FILES
    chosen = Counter(bisect.bisect_left(ends, (place + 0.5) * step) for place in range(_SAMPLE_FILES))
    return [(files[number], times * step) for number, times in chosen.items()]


def _sampled(source: Source, files: Sequence[CorpusFile], *, among_code: bool) -> list[tuple[_Sample, float]]:
    """Gives each sample with the bytes of the source that one of its characters stands for."""
    chosen = spread_over(files)
    samples = _samples_of(source, [file for file, _ in chosen], among_code=among_code)
    return [(sample, size / sample.read) for sample, (_, size) in zip(samples, chosen, strict=True)]


def _samples_of(source: Source, files: Iterable[CorpusFile], *, among_code: bool) -> list[_Sample]:
    return list(
        overlapped(
            lambda file: _sample_of(source, file, among_code), files, at_once=1 if urls.is_local(source.path) else 8
        )
    )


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
    if not sample.read:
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
                sample.layout, sample.first_record = layout, record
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

    _add_unused(sample, {name: value for name, value in record.items() if name not in taken}, used, seen)


def _add_unused(sample: _Sample, fields: dict[str, Any], used: list[str], seen: set[str]) -> None:
    parts = list(map(_one_line, used))
    whole, compared = " ".join(parts), 0
    for path, string in strings_in(fields):
        if string in seen:
            continue
        seen.add(string)
        sample.read += len(string)
        if not (text := _one_line(text_in(string))):
            continue
        # Many data sets have their text twice: whole and in parts, or with and without its markup.
        copied = len(text) if text in whole else sum(len(part) for part in parts if part in text)
        if copied < len(text):
            sample.unused[".".join(path)] += len(text) - copied
        compared += 1
        if compared == _MOST_TEXTS_IN_A_RECORD:
            return


def _is_readable(value: Any) -> bool:
    """A field may have a usual name and still hold no text or turns, as the `messages` of a messenger's export."""
    return not isinstance(value, dict | list) or not value or are_turns(value)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _refuse_exports(source: Source, samples: Sequence[_Sample]) -> None:
    """Such an export comes with other files, among which its conversations would not stand out."""
    for sample in samples:
        if isinstance(sample.first_record, dict) and (name := export_field(list(sample.first_record))):
            if sample.has_usual_name or (name == "chat_messages" and sample.layout and not sample.unused):
                continue
            url, remedy = sample.file.blob.url, f"Add {text_field_line(name)} to this source"
            if sample.file.blob.archive:
                remedy += f". Unpack the archive, and give only {urls.basename(url)} as the `path`"
            elif len(samples) > 1:
                remedy += f", and set `path: {url}`"
            raise BadInputError(f"{url} is the export of a chat application.", f"{remedy}.")


def _refuse_metadata(source: Source, files: Sequence[CorpusFile]) -> None:
    """Where each document has a file that describes it, half of what is read would be such descriptions."""
    described, documents = [], []
    for file in files:
        if formats.suffix_of(file.blob.url) in _METADATA_SUFFIXES:
            described.append(file)
        elif not formats.is_dataset_note(file.blob.url, file.rules):
            documents.append(file)
    if not documents or len(described) < max(len(documents), _FEWEST_METADATA_FILES):
        return
    samples = _samples_of(source, described[:: max(1, len(described) // _SAMPLE_FILES)], among_code=False)
    if sum(sample.has_usual_name for sample in samples) > len(samples) / 2:
        return
    text = sum(map(_text_in_metadata, samples)) * len(described) / len(samples)
    if text < sum(file.blob.size for file in documents):
        raise BadInputError(
            f"{source.path} has {len(described):,} files that look like metadata, such as "
            f"{_names(file.blob for file in described)}, and only {len(documents):,} of other kinds.",
            f"To read only the documents, {_glob_for(source, documents)}. {_LAST_RESORT}",
        )


def _text_in_metadata(sample: _Sample) -> float:
    """Estimates the characters of text in the whole file."""
    if sample.file.reading.format == "text":
        text = sum(len(text_in(_KEY.sub("", line)).strip()) for line in _start_of(sample.file).split("\n"))
    else:
        text = sample.used - sample.not_text + sample.unused.total()
    return text * sample.file.blob.size / sample.read if sample.read >= _SAMPLE_CHARACTERS else text


def _unconverted(binary: Sequence[Blob], files: Sequence[CorpusFile]) -> list[Blob]:
    """Lists the PDF and Word files that have no text file of the same name."""
    documents = [blob for blob in binary if formats.suffix_of(blob.url) in formats.DOCUMENT_SUFFIXES]
    if not documents:
        return []
    stems = {_stem(file.blob.url) for file in files}
    return [blob for blob in documents if not stems & {_stem(blob.url), urls.basename(blob.url)}]


def _stem(url: str) -> str:
    return posixpath.splitext(urls.basename(url))[0]


def _names(blobs: Iterable[Blob]) -> str:
    return ", ".join(urls.basename(blob.url) for blob in itertools.islice(blobs, 3))


def _glob_for(source: Source, files: Sequence[CorpusFile]) -> str:
    [(suffix, _)] = Counter(posixpath.splitext(file.blob.url)[1] for file in files).most_common(1)
    if files[0].blob.archive:
        return "unpack the archive and name the files that you want with a glob"
    if suffix and files[0].blob.url.startswith(f"{source.path}/"):
        return f"set `path: {source.path}/**/*{suffix}`"
    return "name the files that you want with a glob in `path`"


def _unused_files(source: Source, blobs: Sequence[Blob], kind: str, remedy: str) -> BadInputError:
    names = some_names([urls.basename(blob.url) for blob in blobs])
    return BadInputError(f"Most of the text in {source.path} would go unused. It is in {kind}: {names}.", remedy)


def _unused_fields(source: Source, sample: _Sample) -> BadInputError:
    listed = "".join(f"\n  {name[:80]}: {count:,}" for name, count in sample.unused.most_common(5))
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


def _not_text(source: Source, sample: _Sample) -> BadInputError:
    name = urls.basename(sample.file.blob.url)
    if sample.layout:
        taken = sample.layout.fields[0]
        found = f"In {name} it is the field `{taken}`, which holds ids, addresses or encoded data."
        remedy = f"Name the field with `text_field`. To read this one all the same, add {text_field_line(taken)}."
    else:
        found = f"{name} is mostly base 64, or XML's tags."
        remedy = f"Extract the text, or name the files that you want with a glob in `path`. {_LAST_RESORT}"
    return BadInputError(f"Most of what would be read from {source.path} is not text. {found}", remedy)
