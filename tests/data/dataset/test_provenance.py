"""Each document of a batch is traced to its record. The expected place comes from searching the files for its text."""

import csv
import json
import random
import re
import shutil
import string
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from milepost import api
from milepost.data.corpus import parts, ranges
from milepost.data.dataset import pieces, rows
from support.runs import write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")

END = "<|endoftext|>"
WIDE = {"train.seq_len": 64, "train.batch_tokens": 64 * 24}
# A shorter piece of random letters could be in any record.
TELLING_LETTERS = 8


def texts(count, seed=0, longest=90):
    chance = random.Random(seed)
    return ["".join(chance.choices(string.ascii_lowercase, k=chance.randrange(20, longest))) for _ in range(count)]


@pytest.fixture
def small_pieces(monkeypatch):
    """A small file then has several ranges, each of several spans."""
    monkeypatch.setattr(ranges, "RANGE_BYTES", 6000)
    monkeypatch.setattr(pieces, "SPAN_CHARACTERS", 5000)
    monkeypatch.setattr(pieces, "_RUN_TOKENS", 3000)


def traced(config, steps=(1,)):
    """Yields each document that is long enough to be searched for, with its letters."""
    count = 0
    for step in steps:
        for row in api.diagnose(config, step, top=1000).rows:
            for document in row.documents:
                letters = max(document.text.replace(END, " ").split() or [""], key=len)
                if len(letters) >= TELLING_LETTERS:
                    count += 1
                    yield document, letters
    assert count >= 10


def prepared(folder, train, overrides=None):
    api.prepare(config := write_config(folder, WIDE | {"data.train": train} | (overrides or {})))
    return config


def line_of(document):
    return Path(document.file).read_bytes()[document.from_byte :].decode().split("\n")[document.line - 1]


@pytest.mark.usefixtures("small_pieces")
def test_lines_are_right_past_filtered_bad_empty_copied_and_held_out_records(tmp_path):
    for seed in range(2):
        lines = [json.dumps({"text": text, "keep": number % 3 > 0}) for number, text in enumerate(texts(200, seed))]
        lines[10:10] = ["", "{broken", json.dumps({"text": "", "keep": True}), lines[4], lines[5]]
        (tmp_path / "web").mkdir(exist_ok=True)
        (tmp_path / f"web/{seed}.jsonl").write_text("\n".join(lines))
    source = {"path": "web", "where": {"keep": True}, "bad_records": "skip"}
    config = prepared(tmp_path, source, {"data.deduplicate": True, "data.validation": 0.2})
    found = list(traced(config, [1, 2]))
    assert [letters for document, letters in found if letters not in line_of(document)] == []
    assert {Path(document.file).name for document, _ in found} == {"0.jsonl", "1.jsonl"}
    assert max(document.line for document, _ in found) > 150


def test_each_source_of_a_mixture_has_its_own_kind_of_place(tmp_path):
    tables, sheets, notes, zipped = (texts(60, seed) for seed in range(4))
    pyarrow.parquet.write_table(pyarrow.table({"text": tables}), tmp_path / "table.parquet", row_group_size=7)
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(sheets)])
    (tmp_path / "notes.txt").write_text(f"\n{END}\n".join(notes))
    with zipfile.ZipFile(tmp_path / "pack.zip", "w") as archive:
        archive.writestr("inner.json", json.dumps([{"text": text} for text in zipped]))
    names = ["table.parquet", "sheet.csv", "notes.txt", "pack.zip"]
    config = prepared(tmp_path, [{"path": name, "weight": 1} for name in names])
    for name in names:
        (tmp_path / name).unlink()

    seen = set()
    for document, letters in traced(config):
        seen.add(document.source)
        assert document.file.startswith(f"{tmp_path}/{document.source}")
        if document.source == "table.parquet":
            assert letters in tables[document.row - 1]
        elif document.source == "sheet.csv":
            assert letters in sheets[document.line - 2]
        elif document.source == "notes.txt":
            assert letters in notes[document.document - 1]
            assert "?".join(notes)[document.token :].startswith(letters)
        else:
            assert (document.file.endswith("inner.json"), document.line) == (True, 1)
            assert letters in zipped[document.document - 1]
    assert seen == set(names)


@pytest.mark.parametrize("has_windows", [True, False], ids=["new", "as earlier releases stored it"])
def test_rows_of_whole_documents_are_traced_through_cuts_and_lost_turns(tmp_path, monkeypatch, has_windows):
    monkeypatch.setattr(rows, "_WINDOW_ROWS", 8)
    if not has_windows:
        stored = rows.Rows
        monkeypatch.setattr(rows, "Rows", lambda **fields: stored(**fields | {"windows": ()}))
    (tmp_path / "mixed").mkdir()
    write_jsonl(tmp_path / "mixed/text.jsonl", texts(40, longest=400))
    words = iter(texts(1000, seed=1, longest=30))
    with (tmp_path / "mixed/chats.jsonl").open("w") as file:
        for number in range(80):
            roles = ["user", "assistant"] * (1 + number % 3)
            print(json.dumps({"messages": [{"role": role, "content": next(words)} for role in roles]}), file=file)
    config = prepared(
        tmp_path, "mixed", {"train.seq_len": 192, "train.batch_tokens": 192 * 32, "data.max_lost_targets": 1}
    )
    assert any("ends of conversations" in reason for reason in api.status(config).dataset.skipped_by_reason)
    found = list(traced(config))
    assert [letters for document, letters in found if letters.strip("⟦⟧") not in line_of(document)] == []
    assert {"⟦" in document.text for document, _ in found} == {True, False}


@pytest.mark.slow
def test_a_sampled_source_counts_lines_from_the_part_that_was_taken(tmp_path, monkeypatch):
    for name, value in {"WHOLE_BYTES": 200_000, "_PLACES": 16, "_SLICES": 4}.items():
        monkeypatch.setattr(parts, name, value)
    write_jsonl(tmp_path / "large.jsonl", texts(5000))
    found = list(traced(prepared(tmp_path, "large.jsonl", {"train.steps": 4})))
    assert [letters for document, letters in found if letters not in line_of(document)] == []
    assert any(document.from_byte for document, _ in found)


def test_tokens_without_a_tokenizer_are_shown_as_ids_with_their_place(tmp_path):
    ids = np.random.default_rng(0).integers(0, 200, 5000).astype(np.uint16)
    np.save(tmp_path / "ids.npy", ids)
    api.prepare(config := write_config(tmp_path, {"data.train": "ids.npy"}, tokenizer={"vocab_size": 300}))
    for row in api.diagnose(config, 3).rows:
        [document] = row.documents
        assert document.text == " ".join(map(str, ids[document.token :][:33]))


@pytest.mark.slow
def test_each_step_is_traced_in_the_data_that_it_had_across_amendments(tmp_path):
    for seed, name in enumerate(["first/a", "second/b"]):
        write_jsonl(tmp_path / f"{name}.jsonl", texts(150, seed))
    api.train(write_config(tmp_path, WIDE | {"data.train": "first", "train.steps": 12}), stop_after_steps=2)
    run = tmp_path / "run"
    sources = [{"path": str(tmp_path / name), "weight": 1} for name in ("second", "first")]
    api.train(run, {"data.train": sources, "train.seq_len": 96}, amend=True, stop_after_steps=1)
    for steps, names in ([2], {"first"}), (range(3, 12), {"first", "second"}):
        found = list(traced(run, steps))
        assert [letters for document, letters in found if letters not in line_of(document)] == []
        assert {(document.source, Path(document.file).parent.name) for document, _ in found} == {(n, n) for n in names}


FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("name", ["mixture", "conversations", "amended"])
def test_a_run_of_the_last_release_knows_files_and_documents_but_no_lines(tmp_path, name):
    folder = shutil.copytree(FIXTURES / "release-ec48590" / name, tmp_path / name)
    documents = [each for row in api.diagnose(folder / "run", 2, top=100).rows for each in row.documents]
    assert documents
    for document in documents:
        record = (
            (folder / Path(document.file).name).read_text().replace("===\n", "").splitlines()[document.document - 1]
        )
        longest = max(re.split(r"<\|\w+\|>|User:|Assistant:|[⟦⟧\n]", document.text), key=len).strip()
        assert document.line is None
        assert longest in record


def test_a_run_of_the_first_release_says_what_it_cannot_show(tmp_path):
    folder = shutil.copytree(FIXTURES / "release-d87e25e/mixture", tmp_path / "mixture")
    found = api.diagnose(folder / "run", 2)
    assert all(document.source and document.document is None for row in found.rows for document in row.documents)
    assert "An earlier release prepared this data" in found.notes[-1]
