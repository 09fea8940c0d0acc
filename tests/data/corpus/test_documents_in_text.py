"""Files that only look like one plain text: joined stories, WikiExtractor's output, notebooks and nameless dumps."""

import bz2
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import BadInputError
from milepost.data.corpus import ranges, text_files
from support.datasets import prepare, read_source
from support.formats import PICTURE, jsonl, notebook, wiki_articles, write

MARKER = "<|endoftext|>"
STORIES = ["A fox ran home.", 'Then it said, "Good night."', "The end!"]


@pytest.mark.parametrize("name", ["tales.txt", "tales"])
@pytest.mark.parametrize("joint", [f"\n{MARKER}\n", f"\r\n{MARKER}\r\n", f"{MARKER}\n", f"\n{MARKER}", MARKER])
def test_the_end_of_text_marker_stands_between_documents(tmp_path, name, joint):
    assert read_source(write(tmp_path, {name: joint.join(STORIES) + joint})) == (STORIES, {})


def test_markers_are_found_between_spaces_far_down_and_among_code(tmp_path):
    long = "Word " * 9999 + "end"
    assert read_source(write(tmp_path, {"a.txt": f" {MARKER} ".join(STORIES)}))[0] == [
        f"{STORIES[0]} ",
        f" {STORIES[1]} ",
        f" {STORIES[2]}",
    ]
    code = {f"{number}.py": f'END = """\n{MARKER}\n"""' for number in range(3)}
    write(tmp_path / "repo", code | {"tales.txt": f"{long}{MARKER}Next"})
    assert read_source(tmp_path / "repo")[0] == [*code.values(), long, "Next"]


@pytest.mark.parametrize(
    "mention", [f"The {MARKER} token", f"Add `{MARKER}` there", f'eos="{MARKER}"\n', f"({MARKER})"]
)
def test_a_marker_that_is_only_mentioned_stays_text(tmp_path, mention):
    assert read_source(write(tmp_path, {"a.txt": f"One.\n{MARKER}\n{mention} Two."}))[0] == ["One.", f"{mention} Two."]


def test_a_marker_stays_text_in_a_record_and_beside_another_separator(tmp_path):
    text = f"One.\n{MARKER}\nTwo."
    assert read_source(write(tmp_path, {"a.jsonl": jsonl([{"text": text}])}))[0] == [text]
    assert read_source(write(tmp_path, {"a.txt": f"{text}\n%\nThree."}), separator="%")[0] == [text, "Three."]


@given(st.lists(st.sampled_from(["a", " ", "\n", ".", '"', MARKER]), max_size=12), st.integers(1, 9))
@pytest.mark.slow
def test_markers_do_not_depend_on_the_size_of_each_read(tmp_path_factory, parts, size):
    path = write(tmp_path_factory.getbasetemp(), {"markers.txt": "Start" + "".join(parts)})
    expected = read_source(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_READ_CHARACTERS", size)
        assert read_source(path) == expected


def test_a_file_that_is_read_in_ranges_has_the_same_documents(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 70)
    stories = [f"Story {number} of a busy\nmill. " for number in range(30)]
    write(tmp_path, {"tales.txt": MARKER.join(stories)})
    assert prepare(tmp_path, "tales.txt", {"data.validation": 0}).texts() == stories


ARTICLES = ["Weir\n\nA weir is a low dam.\nIt has a <b>crest</b>.", "Leat\n\nA leat feeds a mill."]


def test_wikiextractors_output_gives_its_articles(tmp_path):
    write(tmp_path, {"AA/wiki_00": wiki_articles(ARTICLES), "AB/wiki_00.bz2": bz2.compress(wiki_articles(ARTICLES))})
    assert read_source(tmp_path) == (ARTICLES * 2, {})
    assert read_source(tmp_path / "AA", format="text")[0] == [wiki_articles(ARTICLES).decode()]


def test_an_article_that_is_cut_short_is_a_bad_record(tmp_path):
    path = write(tmp_path, {"wiki_00": wiki_articles(ARTICLES)[:-20]})
    with pytest.raises(BadInputError, match="line 8: this article has no </doc>"):
        read_source(path)
    assert read_source(path, bad_records="skip") == (ARTICLES[:1], {"bad records": 1})


@pytest.mark.parametrize("beside", [{}, {f"z{number}.py": "x = 1" for number in range(5)}], ids=["alone", "among code"])
def test_a_notebook_gives_its_cells_without_outputs_and_pictures(tmp_path, beside):
    cells = [f"# Flow\n![gauge](data:image/png;base64,{PICTURE})", "level = 3\nplot(level)"]
    write(tmp_path, {"flow.ipynb": notebook(*cells)} | beside)
    assert read_source(tmp_path) == (
        ["# Flow\n![gauge]()\n\nlevel = 3\nplot(level)", *beside.values()],
        {"outputs of notebook cells": 1, "pictures in notebooks": 1},
    )


def test_an_old_notebook_is_read_and_a_broken_one_is_named(tmp_path):
    cells = [{"cell_type": "markdown", "source": "Old."}, {"cell_type": "code", "input": ["x = ", "1"]}]
    assert read_source(write(tmp_path, {"a.ipynb": json.dumps({"worksheets": [{"cells": cells}]})}))[0] == [
        "Old.\n\nx = 1"
    ]
    with pytest.raises(BadInputError, match=r"b\.ipynb, line 1: the field 'cells' is missing"):
        read_source(write(tmp_path, {"b.ipynb": '{"nbformat": 4}'}))


def test_a_notebook_beside_a_data_set_is_a_note(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl([{"text": "Words. " * 999}]), "explore.ipynb": notebook("A look", "x = 1")})
    assert read_source(tmp_path) == (["Words. " * 999], {"notes on a dataset": 1})


def test_records_without_a_suffix_are_not_read_as_raw_json(tmp_path):
    path = write(tmp_path, {"RC_2015-01.bz2": bz2.compress(jsonl({"author": "a", "body": it} for it in STORIES))})
    assert read_source(path) == (STORIES, {})
