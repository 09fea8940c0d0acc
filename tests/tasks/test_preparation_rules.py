"""A run keeps the version of the reading rules under which it was prepared."""

import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from milepost import api
from milepost.data.corpus.rules import CURRENT_RULES, Rules
from support.datasets import as_the_last_release, opened, prepare
from support.formats import jsonl, write
from support.runs import DOCUMENTS, rows_of, write_config, write_jsonl

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_shards(folder):
    for number in range(6):
        write_jsonl(folder / f"{number}.jsonl", DOCUMENTS[number::6])


@pytest.mark.parametrize(("release", "rules"), [("d87e25e", Rules.V1), ("ec48590", Rules.V2)])
def test_a_released_run_keeps_its_rules_when_it_starts_over_with_another_data_store(quick, tmp_path, release, rules):
    folder = shutil.copytree(FIXTURES / f"release-{release}/mixture", tmp_path / "copy")
    before = opened(folder / "run").corpus
    assert before.rules == rules
    api.rollback(f"{folder}/run@0")
    api.prepare(folder / "config.yaml", {"data.store": str(tmp_path / "tokens")})
    after = opened(folder / "run").corpus
    assert (after.rules, after.keys) == (rules, before.keys)


def test_runs_with_different_rules_share_no_tokens_and_order_an_ordinary_corpus_alike(quick, tmp_path):
    write_shards(tmp_path / "set")
    settings = {"data.store": "tokens", "tokenizer": "bytes", "data.validation": 0}
    with as_the_last_release():
        old = prepare(tmp_path, "set", settings, run="old")
    with patch("milepost.data.dataset.tokenizing.read_file", side_effect=LookupError), pytest.raises(LookupError):
        prepare(tmp_path, "set", settings, run="new")
    new = prepare(tmp_path, "set", settings, run="new")
    assert (old.corpus.rules, new.corpus.rules) == (Rules.V2, CURRENT_RULES)
    assert old.plan.manifest != new.plan.manifest
    assert rows_of(tmp_path / "old", 1, 5) == rows_of(tmp_path / "new", 1, 5)


def test_files_that_join_a_run_are_read_by_its_rules(quick, tmp_path):
    write_shards(tmp_path / "set")
    config = write_config(tmp_path, {"data.train": "set"})
    with as_the_last_release():
        api.train(config, stop_after_steps=1)
    write_jsonl(tmp_path / "set/later.jsonl", ["A later document."])
    api.train(config, amend=True, stop_after_steps=1)
    corpus = opened(config).corpus
    assert [file.rules for file in corpus.files] == [corpus.rules] * 7 == [Rules.V2] * 7


MISREAD = {
    "tales.txt": "\n<|endoftext|>\n".join(DOCUMENTS[:20]),
    "wiki_00": f'<doc id="1" url="u" title="A">\n{DOCUMENTS[20]}\n</doc>\n',
    "unmarked.txt": DOCUMENTS[21].encode("utf-16-le"),
    "secrets.yaml": "password: dummy",
}


@pytest.mark.parametrize("change", ["none", "amendment", "rollback"])
@pytest.mark.slow
def test_a_run_goes_on_reading_files_that_a_new_run_would_read_otherwise(quick, tmp_path, caplog, change):
    write(tmp_path / "set", MISREAD | {"unit-testing.jsonl": jsonl([{"text": "A test."}])})
    config = write_config(tmp_path, {"data.train": "set", "data.validation": 0})
    with as_the_last_release():
        api.train(config, stop_after_steps=1)
    rows = rows_of(config, 1, 5)
    if change == "rollback":
        api.rollback(f"{tmp_path}/run@0")
    api.train(config, {"train.steps": 50} if change == "amendment" else {}, amend=True, stop_after_steps=1)
    assert "This run goes on with its data as it has read them" in caplog.text
    assert rows_of(config, 1, 5) == rows
    texts = MISREAD | {"unmarked.txt": DOCUMENTS[21], "unit-testing.jsonl": "A test."}
    assert sorted(opened(config).texts()) == sorted(texts.values())


def test_a_new_run_does_not_take_tokens_that_the_old_rules_misread(quick, tmp_path):
    write(tmp_path, {"tales.txt": MISREAD["tales.txt"]})
    settings = {"data.store": "tokens", "data.validation": 0}
    with as_the_last_release():
        assert prepare(tmp_path, "tales.txt", settings, run="old").texts() == [MISREAD["tales.txt"]]
    assert prepare(tmp_path, "tales.txt", settings, run="new").texts() == DOCUMENTS[:20]


@pytest.mark.slow
def test_an_arm_that_joins_a_sweep_reads_as_the_others_do(quick, tmp_path):
    write(tmp_path, {"tales.txt": MISREAD["tales.txt"]})
    config = write_config(tmp_path, {"data.train": "tales.txt", "train.steps": 5})
    with as_the_last_release():
        api.sweep(config, vary={"seed": [1]})
    api.sweep(config, vary={"seed": [2]})
    first, second = (opened(arm) for arm in (tmp_path / "run/arms").iterdir())
    assert second.corpus.rules == first.corpus.rules == Rules.V2
    assert second.plan.manifest == first.plan.manifest
