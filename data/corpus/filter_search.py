"""Looks for a `where` that leaves out some hard records, and keeps most others.

A corpus often labels its junk already, with a language, an origin or a score. The store keeps no such fields, so the
records are read again from their files, with those around them. Each short field is then tried: a field of numbers with
a limit, and any other with a list of the values to keep. Some field would part a few records by chance, so a filter
counts only if that is very unlikely. The catch is that it knows only the values of the records that were read.
"""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.config.fields import HashableDict
from ...storage.store import urls
from .documents import SkipCounter
from .files import CorpusFile
from .filters import RecordFilter
from .formats import TABLE_FORMATS
from .listing import is_unchanged
from .ranges import FileRange
from .reading import records_of
from .table_files import scalar_columns

# Reading is limited to a few seconds: this many ranges of files, and in each at most this many records.
_MOST_RANGES = 8
_MOST_RECORDS = 100_000
# A field is judged by about this many of each range's records, besides the examples.
_SAMPLED_RECORDS = 2000
# A longer value is text, and not a label.
_LONGEST_LABEL = 64
# Nobody wants a longer list of values in a config, and a longer one is unlikely to be complete.
_MOST_CHOICES = 20
# A filter must leave out this share of the hard examples, and keep this share of the ordinary ones.
_LEAST_SHARE = 0.8
# It may leave out at most this share of all records.
_MOST_LEFT_OUT = 0.5
# A filter that left out as many records at random would catch the hard ones less often than this.
_MOST_CHANCE = 1e-3

Fields = dict[str, Any]


class Example(NamedTuple):
    file: CorpusFile
    file_range: FileRange
    number: int
    """The line or row of its record, as a reader of that range counts."""
    is_hard: bool


class FoundFilter(NamedTuple):
    where: dict[str, Any]
    hard: int
    hard_left_out: int
    read: int
    left_out: int


def is_within_reach(file: CorpusFile) -> bool:
    """A server is not asked, since one that is gone would be waited for. Nor is an archive unpacked."""
    return not file.blob.archive and urls.is_local_file(file.blob.url) and is_unchanged(file.blob)


def find_filter(examples: Sequence[Example], where: Mapping[str, Any]) -> FoundFilter | None:
    """`where` is the source's present filter. The one that is found has its conditions too."""
    by_range: defaultdict[tuple[CorpusFile, FileRange], dict[int, bool]] = defaultdict(dict)
    for example in examples:
        by_range[example.file, example.file_range][example.number] = example.is_hard
    hard: list[Fields] = []
    ordinary: list[Fields] = []
    samples = []
    # The examples may come hard ones first, and ranges of both kinds are needed.
    ranges = list(by_range)
    for file, file_range in dict.fromkeys(ranges[: _MOST_RANGES // 2] + ranges[-_MOST_RANGES // 2 :]):
        labels = by_range[file, file_range]
        last = max(labels)
        sample = []
        for place, (number, fields) in enumerate(_read(file, file_range)):
            if number in labels:
                (hard if labels[number] else ordinary).append(fields)
            if place < _SAMPLED_RECORDS or number in labels:
                sample.append(fields)
            elif number > last:
                break
        samples.append(sample)
    records = list(itertools.chain(*samples))

    found = []
    for field in dict.fromkeys(itertools.chain(*hard)):
        for condition in _conditions(field, hard, ordinary, samples):
            passes = RecordFilter({field: condition}).may_pass
            caught = sum(not passes(fields) for fields in hard)
            left_out = sum(not passes(fields) for fields in records)
            share = left_out / len(records)
            catches_hard = caught >= _LEAST_SHARE * len(hard) and share**caught < _MOST_CHANCE
            keeps_others = sum(map(passes, ordinary)) >= _LEAST_SHARE * len(ordinary) and share <= _MOST_LEFT_OUT
            if catches_hard and keeps_others:
                if isinstance(condition, dict) and isinstance(where.get(field), dict):
                    condition = where[field] | condition
                found.append(FoundFilter({**where, field: condition}, len(hard), caught, len(records), left_out))
    return min(found, key=lambda each: (-each.hard_left_out, each.left_out), default=None)


def _read(file: CorpusFile, file_range: FileRange) -> Iterator[tuple[int, Fields]]:
    """Yields the number and the short fields of each record that the source's own filter passes."""
    reading = file.reading
    passes = RecordFilter(reading.where or {}).may_pass
    if reading.format in TABLE_FORMATS:  # Of a table, only the text and the columns that `where` names are read.
        columns = dict.fromkeys(scalar_columns(file.blob, reading.format)) | (reading.where or {})
        file = replace(file, reading=reading.model_copy(update={"where": HashableDict(columns)}))
    with closing(records_of(file, SkipCounter(file.blob.url, skip_bad_records=True), file_range)) as records:
        for layout, number, record in itertools.islice(records, _MOST_RECORDS):
            if isinstance(record, dict) and passes(record):
                yield number, dict(_short_fields({key: record[key] for key in record if key not in layout.fields}))


def _short_fields(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _short_fields(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_LABEL):
            yield f"{prefix}{name}", value


def _conditions(field: str, hard: list[Fields], ordinary: list[Fields], samples: list[list[Fields]]) -> Iterator[Any]:
    values = [fields.get(field) for sample in samples for fields in sample]
    numbers = _numbers(values)
    if numbers is None or len(set(values)) <= 2:
        [(commonest, _)] = Counter(fields.get(field) for fields in hard).most_common(1)
        others = [value for value in dict.fromkeys(values) if value != commonest]
        if 0 < len(others) <= _MOST_CHOICES:
            yield others if len(others) > 1 else others[0]
        return
    in_order = [_numbers([fields.get(field) for fields in sample]) or [] for sample in samples]
    if all(each == sorted(each) for each in in_order):
        return  # It is an id or a time, which says where a record is and not how good it is.
    for name, sign in (("min", 1), ("max", -1)):
        of_hard = sorted(sign * number for number in _numbers([fields.get(field) for fields in hard]) or ())
        of_ordinary = [sign * number for number in _numbers([fields.get(field) for fields in ordinary]) or numbers]
        if not (of_hard and of_ordinary):
            continue
        # The limit goes in the widest gap between most of the hard records and the typical one.
        low = of_hard[math.ceil(_LEAST_SHARE * len(of_hard)) - 1]
        high = statistics.median(of_ordinary)
        between = sorted({sign * number for number in numbers if low <= sign * number <= high})
        if len(between) > 1:
            _, limit = max(itertools.pairwise(between), key=lambda pair: pair[1] - pair[0])
            yield {name: sign * limit}


def _numbers(values: Sequence[Any]) -> list[float] | None:
    """Returns None unless every value that is there is a number. In a CSV file, those are text too."""
    try:
        numbers = [float(value) for value in values if value not in (None, "")]
    except ValueError:
        return None
    return [number for number in numbers if math.isfinite(number)]
