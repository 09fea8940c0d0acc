"""Exact copies of documents: within training, and between training and validation."""

import random
import signal
import time

import pytest

from milepost import api
from support.datasets import as_the_last_release, opened, prepare
from support.runs import DOCUMENTS, rows_of, write_config, write_jsonl

ON = {"data.deduplicate": True}
FIRST, SHARED, SECOND = DOCUMENTS[:40], DOCUMENTS[40:60], DOCUMENTS[60:100]


def weighted(*names):
    return [{"path": name, "weight": 1} for name in names]


def test_one_copy_stays_and_the_rest_are_counted(quick, tmp_path):
    write_jsonl(tmp_path / "twice/a.jsonl", [*DOCUMENTS, *DOCUMENTS[:9], DOCUMENTS[0] + " "])
    write_jsonl(tmp_path / "twice/b.jsonl", DOCUMENTS[5:25])
    write_jsonl(tmp_path / "once.jsonl", [DOCUMENTS[0] + " ", *DOCUMENTS])
    prepared, clean = prepare(tmp_path, "twice", ON), prepare(tmp_path, "once.jsonl", run="clean")
    assert sorted(prepared.texts()) == sorted(clean.texts())
    assert prepared.summary.skipped_by_reason == {"copies of documents": 29}
    assert prepared.summary.replace(skipped=0, skipped_by_reason={}) == clean.summary
    assert prepare(tmp_path, "twice", run="all").summary.documents == len(DOCUMENTS) + 30


def test_the_order_of_sources_does_not_decide_which_keeps_a_copy(quick, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", FIRST + SHARED)
    write_jsonl(tmp_path / "b.jsonl", SHARED + SECOND)
    one = prepare(tmp_path, weighted("a.jsonl", "b.jsonl"), ON)
    other = prepare(tmp_path, weighted("b.jsonl", "a.jsonl"), ON, run="other")
    assert sorted(one.texts()) == sorted(DOCUMENTS[:100])
    assert one.dataset.train == other.dataset.train[::-1]


@pytest.mark.parametrize(("old", "new"), ["ab", "ba"])
def test_a_source_that_is_added_takes_nothing_from_one_that_is_in_training(quick, tmp_path, old, new):
    write_jsonl(tmp_path / "a.jsonl", FIRST + SHARED)
    write_jsonl(tmp_path / "b.jsonl", SHARED + SECOND)
    api.train(config := write_config(tmp_path, ON | {"data.train": weighted(f"{old}.jsonl")}), stop_after_steps=2)
    before = opened(config).dataset.train[0]
    api.prepare(write_config(tmp_path, ON | {"data.train": weighted(f"{new}.jsonl", f"{old}.jsonl")}), amend=True)
    assert opened(config).dataset.train[1] == before
    assert sorted(opened(config).texts()) == sorted(DOCUMENTS[:100])


def test_switching_it_is_an_amendment_that_needs_no_corpus(cli, tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS * 2)
    api.train(write_config(tmp_path, ON), stop_after_steps=2)
    (tmp_path / "corpus.jsonl").unlink()
    trained = rows_of(run := tmp_path / "run", 1, 2)
    refusal = cli("prepare", run, "--set", "data.deduplicate=false")
    assert (refusal.code, "regains copies" in refusal.err) == (2, True)
    api.prepare(run, {"data.deduplicate": False}, amend=True)
    assert sorted(opened(run).texts()) == sorted(DOCUMENTS * 2)
    assert rows_of(run, 1, 2) == trained


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_run_of_the_last_release_counts_the_validation_documents_that_it_trains_on(cli, tmp_path, deduplicate):
    write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS + DOCUMENTS[:2])
    write_jsonl(tmp_path / "held.jsonl", [*DOCUMENTS[:3], DOCUMENTS[0], "Only here."])
    config = write_config(tmp_path, {"data.validation": "held.jsonl", "data.deduplicate": deduplicate})
    with as_the_last_release():
        api.prepare(config)
    assert "4 validation documents also in training" in cli("prepare", config).out
    assert cli("prepare", config, "--json").json["validation_documents_in_training"] == 4


def test_an_earlier_split_does_not_count_as_training(quick, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=1)
    before = opened(config)
    write_jsonl(
        tmp_path / "held.jsonl", before.texts(before.dataset.validation) + before.texts(before.dataset.train)[:1]
    )
    api.prepare(write_config(tmp_path, {"data.validation": "held.jsonl"}), amend=True)
    after = opened(config)
    assert after.summary.skipped_by_reason["validation documents that are trained on"] == 1
    assert after.texts(after.dataset.validation) == before.texts(before.dataset.validation)


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_preparation_that_is_killed_at_random_moments_ends_the_same(start, tmp_path, deduplicate):
    chance = random.Random(deduplicate)
    for file in range(4):
        numbers = (chance.randrange(100_000) for _ in range(50_000))
        write_jsonl(tmp_path / f"corpus/{file}.jsonl", [f"{n} {DOCUMENTS[n % len(DOCUMENTS)]}" for n in numbers])
    settings = {"data.train": "corpus", "data.deduplicate": deduplicate, "tokenizer": "bytes"}
    unbroken = start("prepare", write_config(tmp_path, settings, "unbroken.yaml", run="unbroken"), "--json").result()
    config, killed = write_config(tmp_path, settings), 0
    for stage in ("read", "tokenize", "pack", "pack"):
        command = start("prepare", config)
        command.await_log(f"{stage}: ")
        time.sleep(chance.uniform(0, 0.2))  # Any moment must do, so nothing is waited for.
        killed += command.process.poll() is None
        command.signal(signal.SIGKILL, group=True)
        command.result()
        if (tmp_path / "run/data/datasets").exists():
            break
    assert killed
    assert start("prepare", config, "--json").result().json["fingerprint"] == unbroken.json["fingerprint"]
    assert opened(config).dataset == opened(tmp_path / "unbroken").dataset
    assert not list(tmp_path.glob("run/data/pieces/*/*.bin"))
