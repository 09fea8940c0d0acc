"""A source whose text would mostly go unused is refused, with a line that works. Sound data sets are not."""

import json
import re
import uuid

import pytest
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from milepost.core.config import Data
from milepost.core.errors import BadInputError
from milepost.data.corpus.inventory import list_sources, survey
from support.datasets import prepare, read_source
from support.formats import PICTURE, WRITERS, delimited, jsonl, notebook, parquet, wiki_articles, write
from support.quick import in_one_process

PASSAGES = [f"The river rose in week {word}, and the wheel of the mill turned faster than before." for word in "ABC"]


def following_the_remedy(path):
    """Returns the refusal, and what is read with the first setting that it gives."""
    with pytest.raises(BadInputError) as caught:
        read_source(path)
    setting = YAML(typ="safe").load(re.search(r"`(\w+: [^`]+)`", caught.value.remedy)[1])
    return caught.value, read_source(**{"path": path} | setting)


@pytest.mark.parametrize("name", ["lines.jsonl", "indented.json", "table.parquet", "file.arrow"])
@pytest.mark.parametrize(
    ("shape", "field"),
    [
        (lambda text: {"id": "a-1", "page": {"body": text}}, "page.body"),
        (lambda text: {"title": "Floods", "sections": [{"heading": "One", "words": text}]}, "sections.words"),
        (lambda text: {"text": f"Week {text[23]}", "paragraphs": [text]}, "paragraphs.*"),
        (lambda text: {"content": {"rendered": text}}, "content.rendered"),
        (lambda text: {"text": "Floods", "story": text}, "story"),
    ],
)
def test_text_beside_a_short_string_is_refused_with_its_path(tmp_path, name, shape, field):
    refusal, read = following_the_remedy(write(tmp_path, {name: WRITERS[name](list(map(shape, PASSAGES)))}))
    assert f"{field}: {sum(map(len, PASSAGES))}" in refusal.cause
    assert read == (PASSAGES, {})


@pytest.mark.parametrize(
    "whole",
    [
        {"version": "v2.0", "data": [{"title": "Mill", "paragraphs": [{"context": it} for it in PASSAGES]}]},
        {"prompt": {"replies": [{"role": "assistant", "text": it} for it in PASSAGES]}},
        {"rows": [{"text": it} for it in PASSAGES]},
        {"text": dict(enumerate(PASSAGES)), "stars": dict(enumerate([1, 2, 3]))},
        {str(uuid.UUID(int=number)): {"body": it} for number, it in enumerate(PASSAGES)},
        {"name": "Millers", "type": "group", "messages": [{"from": "Ann", "text": it} for it in PASSAGES]},
        {"guild": {"name": "Mill"}, "messages": [{"author": {"name": "Ann"}, "content": it} for it in PASSAGES]},
    ],
    ids=["squad", "tree", "wrapped", "pandas", "by id", "telegram", "discord"],
)
def test_a_file_that_is_one_object_is_refused_with_the_path_of_its_texts(tmp_path, whole):
    assert following_the_remedy(write(tmp_path, {"all.json": json.dumps(whole, indent=1)}))[1] == (PASSAGES, {})


def test_a_path_that_leads_nowhere_is_named(tmp_path):
    with pytest.raises(BadInputError, match=r"line 1: the field 'page\.boyd' is missing"):
        read_source(write(tmp_path, {"a.jsonl": jsonl([{"page": {"body": "A"}}])}), text_field="page.boyd")


TURNS = [("user", "What turns the wheel of a mill?"), ("assistant", "The water that the leat brings to it.")]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fields", [("question", "answer"), ("Problem", "Solution")], ids="+".join)
@pytest.mark.parametrize("short", [False, True])
def test_questions_and_answers_are_refused_with_the_line_that_pairs_them(tmp_path, name, fields, short):
    turns = [(role, text[:4] if short else text) for role, text in TURNS]
    path = write(tmp_path, {name: WRITERS[name]([{field: turn[1] for field, turn in zip(fields, turns, strict=True)}])})
    refusal, read = following_the_remedy(path)
    assert f"`text_field: {'+'.join(fields)}`" in refusal.remedy
    assert read == ([turns], {})


def chatgpt_export():
    def node(parent, role, content, **more):
        return {"parent": parent, "message": {"author": {"role": role}, "content": content, **more}}

    def said(text):
        return {"content_type": "text", "parts": [text]}

    mapping = {
        "answer": node("result", "assistant", said(TURNS[1][1]), recipient="all"),
        "root": {"parent": None, "message": None},
        "opening": node("root", "system", said("")),
        "question": node("opening", "user", said(TURNS[0][1])),
        "first try": node("question", "assistant", said("The wind, I think.")),
        "call": node("question", "assistant", {"content_type": "code", "text": "search()"}, recipient="web"),
        "result": node("call", "tool", said("A page on mills.")),
    }
    return [{"title": "Mills", "mapping": mapping, "current_node": "answer"}]


def claude_export():
    messages = [
        {"sender": "human", "text": TURNS[0][1], "attachments": []},
        {"sender": "assistant", "text": "", "content": [{"type": "tool_use"}, {"type": "text", "text": TURNS[1][1]}]},
    ]
    return [{"uuid": str(uuid.UUID(int=1)), "name": "Mills", "chat_messages": messages}]


@pytest.mark.parametrize(
    ("export", "field", "counts"), [(chatgpt_export, "mapping", [1, 2]), (claude_export, "chat_messages", [1])]
)
def test_a_chat_applications_export_is_refused_with_the_line_that_reads_it(tmp_path, export, field, counts):
    path = write(tmp_path, {"conversations.json": json.dumps(export())})
    refusal, (documents, skipped) = following_the_remedy(path)
    assert f"`text_field: {field}`" in refusal.remedy
    assert (documents, sorted(skipped.values())) == ([TURNS], counts)
    write(tmp_path, {"chat.html": "<p>Mills</p>" * 999} | {f"{name}.json": '{"id": "7"}' for name in "abc"})
    with pytest.raises(BadInputError, match=f"`text_field: {field}`.*`path: {path}`"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".json", '{"title": "The week of the flood", "year": 1911}'),
        (".json", '{"id": "a-1", "url": "https://example.org/1", "licence": "CC0"}'),
        (".yaml", "title: Floods\nauthor: Ann Miller\nsource: https://example.org/1\n"),
        (".xml", "<record>\n<title>Floods</title>\n<year>1911</year>\n</record>"),
    ],
)
def test_metadata_files_that_outnumber_the_documents_are_refused_with_a_glob(tmp_path, suffix, content):
    write(tmp_path, {f"texts/{number}.txt": text for number, text in enumerate(PASSAGES)})
    write(tmp_path, {f"about/{number}{suffix}": content for number in range(4)})
    refusal, read = following_the_remedy(tmp_path)
    assert "4 files that look like metadata" in refusal.cause
    assert read == (PASSAGES, {})


@pytest.mark.parametrize(
    "value", ["https://example.org/{}.html", "img_{}.jpg", "2020-01-0{} 10:00", PICTURE + "{}"], ids=range(4)
)
def test_a_guessed_field_that_is_not_text_is_refused_until_it_is_named(tmp_path, value):
    values = [value.format(number) for number in range(3)]
    refusal, read = following_the_remedy(write(tmp_path, {"a.jsonl": jsonl({"x": it, "n": 1} for it in values)}))
    assert "is not text" in refusal.cause
    assert read == (values, {})


def test_files_that_are_mostly_base_64_are_refused_until_their_format_is_set(tmp_path):
    write(tmp_path, files := {"a.svg": f'<image href="data:image/png;base64,{PICTURE}"/>', "b.txt": PASSAGES[0]})
    refusal, read = following_the_remedy(tmp_path)
    assert "a.svg is mostly base 64" in refusal.cause
    assert read == (list(files.values()), {})


def test_a_dump_in_xml_is_refused_and_a_marked_up_book_is_not(tmp_path):
    rows = "".join(f'  <row Id="{number}" Body="{text}" />\n' for number, text in enumerate(PASSAGES))
    with pytest.raises(BadInputError, match=r"Posts\.xml is mostly base 64, or XML's tags"):
        read_source(write(tmp_path, {"Posts.xml": f"<posts>\n{rows}</posts>"}))
    book = "".join(f"<p>{text}</p>\n" for text in PASSAGES)
    assert read_source(write(tmp_path, {"book.xml": book})) == ([book], {})


def test_a_repository_in_another_encoding_is_refused(tmp_path):
    files = {"a.c": "int a;", "b.c": "// André's sum of the two\nint b;"}
    write(tmp_path, {name: text.encode("cp1252") for name, text in files.items()})
    assert following_the_remedy(tmp_path)[1] == (list(files.values()), {})


def test_a_folder_of_pdfs_is_refused_unless_they_are_converted(tmp_path):
    write(tmp_path, {"pdf/a.pdf": b"%PDF-1.4" + bytes(9999), "notes.txt": "To read."})
    refusal, read = following_the_remedy(tmp_path)
    assert "a.pdf" in refusal.cause
    assert read == (["To read."], {})
    write(tmp_path, {"text/a.txt": "The paper."})
    assert read_source(tmp_path) == (["To read.", "The paper."], {"binary files": 1})


@pytest.mark.parametrize("form", [jsonl, parquet])
@pytest.mark.parametrize(
    "beside",
    [
        lambda text: {
            "id": str(uuid.uuid5(uuid.NAMESPACE_URL, text)),
            "url": f"https://example.org/{'a' * 400}{text[23]}",
        },
        lambda text: {"html": f"<div class='{'wide ' * 90}'><p>{text}</p></div>", "words": text.split()},
        lambda text: {"sentences": text.split(", "), "raw": text, "again": f" {text}\n", "once_more": f"{text} "},
        lambda text: {"signals": json.dumps({"lengths": [[0, len(text), 0.5]] * 99, "week": text[23]})},
        lambda text: {"picture": PICTURE + text[23], "date": "Wed Oct 10 20:19:24 +0000 2018"},
    ],
    ids=["ids", "markup", "copies", "scores", "picture"],
)
def test_a_sound_data_set_may_have_much_beside_its_text(tmp_path, form, beside):
    path = write(tmp_path, {"set": form([{"text": text} | beside(text) for text in PASSAGES])})
    assert read_source(path) == (PASSAGES, {})


@pytest.mark.parametrize(
    "text", ["ACGT" * 99, "CC(=O)Oc1ccccc1C(=O)O", "12+35=47", "emma", "水車が回る。" * 20, "31415" * 99], ids=range(6)
)
def test_text_need_not_be_prose(tmp_path, text):
    assert read_source(write(tmp_path, {"a.txt": text})) == ([text], {})
    assert read_source(write(tmp_path, {"a.jsonl": jsonl([{"text": text}])})) == ([text], {})


def test_many_json_files_may_be_the_documents(tmp_path):
    write(tmp_path, {f"{number}.json": json.dumps({"review": text}) for number, text in enumerate(PASSAGES)})
    write(tmp_path, {"source.txt": "From a shop."})
    assert read_source(tmp_path)[0] == [*PASSAGES, "From a shop."]


def test_a_smaller_share_of_unused_text_is_counted_unless_a_setting_leaves_it_out(quick, tmp_path):
    rows = [{"text": text, "summary": f"In short, it was a wet week {text[23]}."} for text in PASSAGES]
    path = write(tmp_path, {"a.csv": delimited(rows)})
    assert prepare(tmp_path, "a.csv", {"data.validation": 0}).summary.skipped_by_reason == {"other fields with text": 1}
    assert read_source(path, text_field="summary") == ([row["summary"] for row in rows], {})


def test_a_large_file_weighs_more_than_many_small_ones(tmp_path):
    write(tmp_path, {f"{number}.txt": text for number, text in enumerate(PASSAGES * 10)})
    records = [{"id": "a", "page": {"body": f"{PASSAGES[0]} {number}"}} for number in range(200)]
    write(tmp_path, {"pages.jsonl": jsonl(records[:2])})
    assert read_source(tmp_path)[1] == {"other fields with text": 1}
    write(tmp_path, {"pages.jsonl": jsonl(records)})
    with pytest.raises(BadInputError, match=r"page\.body"):
        read_source(tmp_path)


FIELDS = st.sampled_from(["text", "content", "title", "summary", "page", "parts"])
LENGTHS = st.sampled_from([1, 2, 12])
VALUES = st.recursive(
    LENGTHS,
    lambda inner: (
        st.dictionaries(FIELDS, inner, min_size=1, max_size=2)
        | st.tuples(st.dictionaries(FIELDS, inner, min_size=1, max_size=2))
    ),
    max_leaves=3,
)
TEXTS = st.dictionaries(st.sampled_from(["text", "text", "review"]), LENGTHS, min_size=1, max_size=1)
RECORDS = st.tuples(
    st.sampled_from(["lines.jsonl", "indented.json", "table.parquet", "file.arrow"]),
    st.builds(dict.__or__, st.dictionaries(FIELDS, VALUES, max_size=2), TEXTS),
)
TABLES = st.tuples(st.just("table.csv"), st.builds(dict.__or__, st.dictionaries(FIELDS, LENGTHS, max_size=2), TEXTS))
PLAIN = {
    "tales.txt": lambda texts: "\n<|endoftext|>\n".join(texts),
    "wiki_00": wiki_articles,
    "page.md": "\n".join,
    "cells.ipynb": lambda texts: notebook(*texts),
}
STEMS = st.sampled_from(["news", "unit-testing", "web-dev", "test"])


def prepared_or_refusal(folder):
    try:
        with in_one_process():
            return prepare(folder, "set", {"data.validation": 0, "train.seq_len": 8})
    except BadInputError as refusal:
        return refusal


@settings(max_examples=60, phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(STEMS, RECORDS | TABLES | st.tuples(st.sampled_from(list(PLAIN)), st.none())), min_size=1, max_size=4
    )
)
@pytest.mark.slow
def test_every_marked_string_is_in_the_tokens_the_counts_or_a_refusal(tmp_path_factory, files):
    folder, places = tmp_path_factory.mktemp("marked"), {}

    def filled(shape, file, path=()):
        if isinstance(shape, dict):
            return {name: filled(inner, file, (*path, name)) for name, inner in shape.items()}
        if isinstance(shape, tuple):
            return [filled(inner, file, path) for inner in shape]
        places[mark := f"<{len(places)}>"] = (str(file), ".".join(path))
        return f"Here is {mark}." + " The wheel of the mill turned." * shape

    for number, (stem, (name, shape)) in enumerate(files):
        file = folder / "set" / str(number) / f"{stem}.{name.rpartition('.')[2] if '.' in name else 'wiki'}"
        items = [filled(shape or 1, file), filled(shape or 1, file)]
        write(file.parent, {file.name: (PLAIN | WRITERS)[name](items)})

    prepared = prepared_or_refusal(folder)
    if isinstance(prepared, BadInputError):
        event("refused")
        assert str(folder / "set") in prepared.cause
        assert re.search("`(text_field|path|split|format)|docs/reference/data.md", str(prepared))
        return
    survey(list_sources(Data(train=str(folder / "set"))), on_selection=(selections := []).append)
    passed_over, tokens = selections[0].passed_over, " ".join(prepared.texts())
    assert all(prepared.summary.skipped_by_reason[reason] == len(names) for reason, names in passed_over.items())
    counted = {name for names in passed_over.values() for name in names}
    for mark, (file, field) in places.items():
        assert mark in tokens or file in counted or field in counted, (mark, file, field)
    assert "<doc" not in tokens
    assert "endoftext" not in tokens
    assert PICTURE[:40] not in tokens
