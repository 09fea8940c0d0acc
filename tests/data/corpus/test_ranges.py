"""A large file read in ranges gives what it gives in one go."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.config import Data
from milepost.core.errors import BadInputError
from milepost.data.corpus import ranges
from milepost.data.corpus.inventory import list_sources, survey
from milepost.data.corpus.reading import read_file, skip_counter_for
from support.formats import COMPRESSORS, WRITERS, jsonl, records_of, write
from support.runs import DOCUMENTS


def read_in_portions(path, size, **options):
    [file] = survey(list_sources(Data(train={"path": str(path), **options}))).files
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "RANGE_BYTES", size)
        parts = ranges.ranges_of(file)
    texts = [""]
    for file_range in parts:
        for passage in read_file(file, skip_counter_for(file, file_range), file_range):
            assert passage.starts_document == (not texts[-1])
            texts[-1] += passage.text
            texts += [""] * passage.ends_document
    return texts[:-1], len(parts)


@pytest.mark.parametrize("name", WRITERS)
def test_formats_that_can_be_entered_midway_are_divided(tmp_path, name):
    path = write(tmp_path, {name: WRITERS[name](records_of(DOCUMENTS))})
    texts, count = read_in_portions(path, 5000)
    assert texts == DOCUMENTS
    assert (count > 5) if name in ("lines.jsonl", "c4.json", "table.parquet") else (count == 1)


@pytest.mark.parametrize("save", [COMPRESSORS[".gz"], lambda data: data.decode().encode("utf-16")])
def test_archives_and_wide_encodings_are_read_in_one_go(tmp_path, save):
    path = write(tmp_path, {"a.jsonl": save(jsonl(records_of(DOCUMENTS)))})
    assert read_in_portions(path, 500) == (DOCUMENTS, 1)


def test_a_book_is_divided_and_stays_one_document(tmp_path):
    book = "\n".join(DOCUMENTS)
    texts, count = read_in_portions(write(tmp_path, {"a.txt": "\ufeff" + book.replace("\n", "\r\n")}), 5000)
    assert texts == [book]
    assert count > 5


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b b", "é", " ", "\n", "<"]), min_size=1).map("".join).filter(str.strip),
        min_size=1,
    ),
    st.sampled_from(["<s>", "- c -"]),
    st.integers(1, 30),
)
def test_no_cut_disturbs_a_separator(tmp_path_factory, texts, separator, size):
    path = write(tmp_path_factory.getbasetemp(), {"ranges.txt": f"\n{separator}\n".join(texts)})
    assert read_in_portions(path, size, separator=separator)[0] == texts


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("a.jsonl", b'{"text": "a b"}', b"{"), ("a.txt", b"a b", b"a b\xff")]
)
def test_an_error_in_a_later_portion_gives_its_line_in_the_file(tmp_path, name, good, bad):
    path = write(tmp_path, {name: b"\n".join([good] * 499 + [bad] + [good] * 50)})
    with pytest.raises(BadInputError, match="line 500: "):
        read_in_portions(path, 300)


def test_a_later_portion_keeps_the_field_that_the_file_began_with(tmp_path):
    records = [{"content": "Kept."}, *[{"content": "Kept.", "text": "Other."}] * 50]
    assert read_in_portions(write(tmp_path, {"a.jsonl": jsonl(records)}), 300)[0] == ["Kept."] * 51
