"""Every format, and the ways in which people save it, gives the same documents."""

import codecs
import json
import sys

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import BadInputError
from milepost.data.corpus import documents, json_files, text_files
from support.datasets import read_source
from support.formats import COMPRESSORS, TEXTS, WRITERS, delimited, jsonl, parquet, records_of, write

RECORDS = records_of(TEXTS)
STORIES = "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS).encode()
AS_TEXT = {name: WRITERS[name](RECORDS) for name in WRITERS if name.endswith(("json", "jsonl", "sv"))}
SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no last line end": lambda text: text.removesuffix("\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    return lambda name, content, **options: read_source(write(tmp_path, {name: content}), **options)


@pytest.mark.parametrize("suffix", ["", *COMPRESSORS])
@pytest.mark.parametrize("name", WRITERS)
def test_each_format_and_compression_is_recognised(read, name, suffix):
    assert read(name + suffix, COMPRESSORS.get(suffix, bytes)(WRITERS[name](RECORDS))) == (TEXTS, {})


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", [*AS_TEXT, "stories.txt"])
def test_encodings_and_line_ends_make_no_difference(read, name, saved):
    content = SAVED[saved](AS_TEXT.get(name, STORIES).decode())
    assert read(name.upper(), content, separator="<|endoftext|>") == (TEXTS, {})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("no-suffix", jsonl(RECORDS)),
        ("no-suffix", parquet(RECORDS)),
        ("not-named-gz.jsonl", COMPRESSORS[".gz"](jsonl(RECORDS))),
        ("already-unpacked.jsonl.gz", jsonl(RECORDS)),
        ("frames.jsonl.zst", COMPRESSORS[".zst"](jsonl(RECORDS[:2])) + COMPRESSORS[".zst"](jsonl(RECORDS[2:]))),
        ("array.jsonl", json.dumps(RECORDS)),
        ("strings.json", json.dumps(TEXTS)),
        ("blank.jsonl", b"\n\n" + jsonl(RECORDS).replace(b"}\n", b"}\n \n")),
        ("cat.jsonl", b"".join(codecs.BOM_UTF8 + jsonl([record]) for record in RECORDS)),
        ("objects.json", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("upper.jsonl", jsonl({"ID": "x", "Text": text} for text in TEXTS)),
        ("content.jsonl", jsonl({"path": "x", "content": text} for text in TEXTS)),
        ("only-string.jsonl", jsonl({"stars": 5, "review": text} for text in TEXTS)),
        ("only-string.parquet", parquet([{"stars": 5, "review": text} for text in TEXTS])),
        ("semicolons.csv", delimited(RECORDS, ";")),
        ("tabs.csv", delimited(RECORDS, "\t")),
        ("upper.csv", delimited([{"Id": 1, " TEXT ": text} for text in TEXTS])),
        ("spaced.csv", "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS)),
        ("one-column.csv", delimited([{"text": text} for text in TEXTS])),
        ("blank.csv", b"\n" + delimited(RECORDS) + b"\n\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_content_counts_for_more_than_names(read, name, content):
    assert read(name, content) == (TEXTS, {})


def test_the_space_after_a_delimiter_is_dropped_where_the_header_has_one(read):
    assert read("mixed.csv", 'id, text\n1,"a, b"\n2, c\n') == (["a, b", "c"], {})


def test_a_zstd_file_with_a_long_window_is_read(read):
    # A frame header that asks for a window of 2 GiB, then one block that is stored as it is.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (5 << 3 | 1).to_bytes(3, "little") + b"hello"
    assert read("long.txt.zst", frame) == (["hello"], {})


def test_titles_and_repeated_headers_are_left_out_and_counted(read):
    content = b"sep=;\nExport of 1 May;;\n\n" + delimited(RECORDS[:2], ";") + delimited(RECORDS[2:], ";")
    assert read("export.csv", content) == (TEXTS, {"lines above a header": 2, "repeated headers": 1})


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_without_a_header_needs_its_column_named(read, delimiter):
    content = delimited(records_of([*TEXTS, "story"]), delimiter, header=False)
    with pytest.raises(BadInputError, match="If it has no header, set `text_column`"):
        read("bare.csv", content)
    assert read("bare.csv", content, text_column=3) == ([*TEXTS, "story"], {})
    with pytest.raises(BadInputError, match="has 3 columns, so no column 4"):
        read("bare.csv", content, text_column=4)


def test_quotes_can_be_ordinary_text(read):
    content = 'id\ttext\n1\t"Stop," he said.\n2\t"Why?"\n'
    with pytest.raises(BadInputError, match=r"(?s)line 2: a quote.*`quoted: false`"):
        read("raw.tsv", content)
    assert read("raw.tsv", content, quoted=False) == (['"Stop," he said.', '"Why?"'], {})


@pytest.mark.parametrize("name", WRITERS)
def test_an_ambiguous_field_is_asked_for(read, name):
    content = WRITERS[name]([{"question": "Why?", "answer": "Because."}])
    with pytest.raises(BadInputError, match=r"(?s)'question', 'answer'.*`text_field`"):
        read(name, content)
    with pytest.raises(BadInputError, match="there is no field 'reply'"):
        read(name, content, text_field="reply")
    assert read(name, content, text_field="Answer") == (["Because."], {})


@pytest.mark.parametrize("name", WRITERS)
def test_empty_and_null_texts_are_counted(read, name):
    assert read(name, WRITERS[name](records_of([None, "One.", "", " \n", "Two."]))) == (
        ["One.", "Two."],
        {"empty texts": 3},
    )


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "table.csv", "table.parquet"])
def test_a_record_larger_than_any_book_is_read(read, name):
    texts = ["Before.", 'He said "well",\nand left. ' * 200_000, "After."]
    assert read(name, WRITERS[name](records_of(texts))) == (texts, {})


def test_text_is_kept_as_it_is_with_a_stray_nul_or_unusual_letters(read):
    text = "Fixed-width exports leave a NUL.\0 Cafe\u0301 is not normalised, nor is\xa0this space or \x1b[32mcolour. "
    assert read("odd.txt", text) == ([text], {})


@pytest.mark.parametrize("name", [*AS_TEXT, "stories.txt"])
def test_utf16_without_a_mark_is_refused_with_the_setting_that_reads_it(read, tmp_path, name):
    content = AS_TEXT.get(name, STORIES).decode().encode("utf-16-le")
    with pytest.raises(BadInputError, match="`encoding: utf-16-le`"):
        read(name, content)
    assert read(name, content, encoding="utf-16-le") == (TEXTS, {})
    write(tmp_path, {"book.txt": "A whole book. " * 99})
    with pytest.raises(BadInputError, match=f"{name} is a binary file, or text"):
        read_source(tmp_path)


def test_a_file_of_markup_is_one_document_and_an_unused_separator_is_pointed_out(read, caplog):
    assert read("stories.md", STORIES) == ([STORIES.decode()], {})
    assert "separator: <|endoftext|>" in caplog.text


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis"])
def test_another_encoding_is_asked_for(read, encoding):
    text = "Fine.\n" + {"cp1252": "Déjà vu", "shift_jis": "漢字"}[encoding]
    with pytest.raises(BadInputError, match=r"old.txt, line 2: .*set `encoding`"):
        read("old.txt", text.encode(encoding))
    assert read("old.txt", text.encode(encoding), encoding=encoding) == ([text], {})


def test_a_separator_of_escapes_that_yaml_did_not_read_is_refused(read):
    with pytest.raises(ValueError, match="only in double quotes"):
        read("lines.txt", "One.\nTwo.", separator="\\n")


def test_a_missing_extra_is_named(read, monkeypatch):
    content = parquet(RECORDS)
    monkeypatch.setitem(sys.modules, pyarrow.__name__, None)
    with pytest.raises(BadInputError, match="`arrow` extra"):
        read("table.parquet", content)


@given(st.lists(st.text("ab \n", min_size=1, max_size=40).filter(str.strip), min_size=1), st.integers(1, 20))
def test_the_size_of_each_read_makes_no_difference(tmp_path_factory, texts, size):
    folder = tmp_path_factory.getbasetemp()
    files = {"reads.txt": "\n<end>\n".join(texts), "reads.json": json.dumps(records_of(texts), indent=1)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_READ_CHARACTERS", size)
        patch.setattr(json_files, "_READ_CHARACTERS", size)
        patch.setattr(documents, "PASSAGE_CHARACTERS", 4)
        patch.setattr(documents, "LONGEST_PASSAGE_CHARACTERS", 12)
        for name, content in files.items():
            assert read_source(write(folder, {name: content}), separator="<end>") == (texts, {})


ASKED = [("system", "Be brief."), ("user", "Add.\n\n1 and 1"), ("assistant", "2")]
MESSAGES = [{"role": role, "content": content} for role, content in ASKED]


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "table.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in ASKED]},
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": ASKED[1][1]}, {"from": "gpt", "value": "2"}],
        },
        {"system": "Be brief.", "instruction": "Add.", "input": "1 and 1", "output": "2", "text": "All joined."},
    ],
    ids=["messages", "parts", "conversations", "instruction"],
)
def test_each_shape_of_chat_gives_the_same_turns(read, name, record):
    assert read(name, WRITERS[name]([record])) == ([ASKED], {})


def test_what_a_conversation_loses_is_counted(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    records = [{"chosen": MESSAGES[:2]}, {"chosen": [MESSAGES[1], call, MESSAGES[2]]}]
    assert read("chat.jsonl", jsonl(records), text_field="chosen") == (
        [[ASKED[1], ("assistant", ""), ASKED[2]]],
        {"conversations without an assistant's text": 1},
    )
