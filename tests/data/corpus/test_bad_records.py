import json
import re

import pytest

from milepost.core.errors import BadInputError
from milepost.data.corpus import csv_files, documents, fields, json_files
from support.datasets import read_source
from support.formats import COMPRESSORS, WRITERS, jsonl, records_of, write

BAD_LINES = {
    "not valid JSON": b'{"text": "cut short',
    "'text' is missing": b'{"id": "7"}',
    "expected text, not int": b'{"text": 7}',
    "expected an object": b"7",
    "surrogate": b'{"text": "\\ud83d"}',
    "not valid UTF-8": b'{"text": "caf\xe9"}',
    "nested too deeply": b"[" * 100_000,
    "not text": b'{"text": [{"role": "user", "content": [{"type": "image"}]}]}',
    "'content' is missing": b'{"text": [{"role": "user", "message": "Hello"}]}',
}
BAD_FILES = {
    **{
        problem: ("a.jsonl", b'{"text": "One."}\n\n%s\n{"text": "Two."}\n' % line)
        for problem, line in BAD_LINES.items()
    },
    "3 cells": ("a.csv", b"id,text\n1,One.\n2,with, a comma\n3,Two.\n"),
    "1 cells": ("a.csv", b"id,text\n1,One.\ncut short\n3,Two.\n"),
    "quote": ("a.csv", b'id,text\n1,One.\n2,"a "b" c"\n3,Two.\n'),
    "`encoding`": ("a.txt", b"One.\n%\ncaf\xe9\nTwo."),
    "several fields": ("a.jsonl", b'{"a": "One."}\n\n{"a": "7", "b": "Text."}\n{"a": "Two."}'),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_record_stops_with_file_and_line_or_is_skipped_and_counted(tmp_path, problem):
    path = write(tmp_path, dict([BAD_FILES[problem]]))
    with pytest.raises(BadInputError, match=f"{re.escape(str(path))}, line 3: .*{problem}"):
        read_source(path, separator="%")
    assert read_source(path, separator="%", bad_records="skip") == (["One.", "Two."], {"bad records": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text\nOne.\n"open\nTwo.\nThree.\n', "line 3: a quote is not closed"),
        ("a.json", '[\n{"text": "One."},\n{"text": oops},\n{"text": "Two."}]', "line 3: this is not valid JSON"),
        ("a.json", '[\n{"text": "One."},\n{"text": "Two."}', "line 3: .*ends before its array does"),
        ("a.jsonl", '{"a": "x", "b": "y"}\n' * 3, "line 1: no field is clearly the text"),
        ("a.csv", "text,Text\nOne.,Two.\n", "several columns named"),
        ("a.txt", "One.\nTwo.".encode("utf-16")[:-1], "not valid utf-16"),
    ],
)
def test_damage_whose_extent_is_unknown_is_never_skipped(tmp_path, name, content, message):
    with pytest.raises(BadInputError, match=message):
        read_source(write(tmp_path, {name: content}), bad_records="skip")


@pytest.mark.parametrize("lost", [1, 1000])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_archive_stops_with_file_and_line(tmp_path, suffix, lost):
    content = jsonl(records_of(str(7**power) for power in range(1000, 1400)))
    archive = COMPRESSORS[suffix](content) * 2
    with pytest.raises(BadInputError, match=f"a.jsonl{suffix} is a truncated or damaged archive") as refusal:
        read_source(write(tmp_path, {f"a.jsonl{suffix}": archive[:-lost]}), bad_records="skip")
    assert 380 < int(re.search(r"up to line (\d+)", str(refusal.value))[1]) <= 801


@pytest.mark.parametrize("name", ["table.parquet", "file.arrow", "stream.arrow"])
def test_a_truncated_table_is_refused(tmp_path, name):
    with pytest.raises(BadInputError, match=f"{name} is truncated or damaged"):
        read_source(write(tmp_path, {name: WRITERS[name](records_of(["Some text."] * 9))[:-30]}))


@pytest.fixture
def low_limit(monkeypatch):
    for module in (csv_files, documents, fields, json_files):
        monkeypatch.setattr(module, "MAX_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", 100)


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize("name", WRITERS)
def test_a_record_past_the_limit_is_refused(tmp_path, name):
    with pytest.raises(BadInputError, match=r"(line|row) \d+: .*limit of 1,000 characters"):
        read_source(write(tmp_path, {name: WRITERS[name](records_of(["Short.", "x" * 5000]))}))


@pytest.mark.usefixtures("low_limit")
@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", '{"text": "'), ("a.json", '["'), ("a.csv", 'text\n"')])
def test_an_endless_record_is_refused_without_reading_it_all(tmp_path, name, opening):
    truncated = COMPRESSORS[".gz"](opening.encode() + b"x" * 1_000_000)[:-5]  # reading to its end would say so
    with pytest.raises(BadInputError, match="limit of 1,000 characters"):
        read_source(write(tmp_path, {f"{name}.gz": truncated}))


@pytest.mark.usefixtures("low_limit")
def test_a_long_line_can_be_skipped_and_plain_text_has_no_limit(tmp_path):
    lines = write(tmp_path, {"a.jsonl": jsonl(records_of(["x" * 5000, "Short."]))})
    assert read_source(lines, bad_records="skip") == (["Short."], {"bad records": 1})
    assert read_source(write(tmp_path, {"a.txt": "x" * 600_000})) == (["x" * 600_000], {})


def test_a_conversation_has_a_limit_of_its_own(tmp_path):
    record = json.dumps({"instruction": "Go on.", "output": "x" * 4_000_000})
    with pytest.raises(BadInputError, match=r"line 1: .*limit of 4,000,000 characters"):
        read_source(write(tmp_path, {"a.jsonl": record}))
