"""What tokenize, pack and fingerprint make of a corpus."""

import os
import shutil

import pytest
import tokenizers

from milepost import api
from milepost.data.dataset import shards
from support.datasets import hub_tokenizer, prepare
from support.runs import DOCUMENTS, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")


def test_bytes_are_packed_with_an_end_of_text_token_after_each_document(tmp_path, place):
    prepared = prepare(tmp_path, run=place)
    assert sorted(prepared.documents()) == sorted([*text.encode(), 256] for text in DOCUMENTS)
    summary = prepared.summary
    assert summary.documents == len(DOCUMENTS)
    assert summary.train_tokens + summary.validation_tokens == sum(len(text.encode()) + 1 for text in DOCUMENTS)
    assert 0 < summary.validation_tokens < summary.train_tokens / 5


def test_a_trained_tokenizer_has_the_size_asked_for_and_loses_nothing(tmp_path):
    prepared = prepare(tmp_path, tokenizer={"vocab_size": 600})
    assert prepared.dataset.vocabulary == 600
    assert sorted(prepared.texts()) == sorted(DOCUMENTS)
    assert prepared.summary.train_tokens < len("".join(DOCUMENTS)) / 2
    assert prepare(tmp_path, tokenizer={"vocab_size": 600}, run="again").summary == prepared.summary


@pytest.mark.parametrize("name", ["own", "own/tokenizer.json"])
def test_a_local_tokenizer_gives_its_own_ids(tmp_path, name):
    own = tokenizers.ByteLevelBPETokenizer()
    own.train_from_iterator(DOCUMENTS, vocab_size=400, special_tokens=["<pad>", "</s>"], show_progress=False)
    (tmp_path / "own").mkdir()
    own.save(str(tmp_path / "own/tokenizer.json"))
    expected = sorted([*own.encode(text).ids, 1] for text in DOCUMENTS)
    assert sorted(prepare(tmp_path, tokenizer=name).documents()) == expected


@pytest.mark.slow
def test_a_hub_tokenizer_gives_the_ids_of_transformers(tmp_path):
    _, reference = hub_tokenizer(name := "HuggingFaceTB/SmolLM2-135M")
    expected = sorted([*reference.encode(text), reference.eos_token_id] for text in DOCUMENTS)
    assert sorted(prepare(tmp_path, tokenizer=name).documents()) == expected


def test_a_corpus_of_one_document_is_split_too(tmp_path):
    (tmp_path / "book.txt").write_bytes(book := "\n".join(DOCUMENTS).encode())
    train, validation = prepare(tmp_path, "book.txt").documents()
    assert train + validation == [*book, 256]
    share = round(0.05 * (len(book) + 1))
    assert bytes(validation[:-1]) == book[book.rindex(b" ", 0, len(book) + 2 - share) :]  # It starts at a word.


def test_validation_sources_are_kept_apart_and_nothing_else_is_held_out(tmp_path):
    write_jsonl(tmp_path / "held.jsonl", ["First held text.", "Second held text."])
    prepared = prepare(tmp_path, overrides={"data.validation": "held.jsonl"})
    assert prepared.texts(prepared.dataset.train) == DOCUMENTS
    assert prepared.texts(prepared.dataset.validation) == ["First held text.", "Second held text."]


def test_moving_renaming_or_touching_files_changes_neither_fingerprint_nor_shards(tmp_path):
    for name, texts in {"a": DOCUMENTS[:50], "b": DOCUMENTS[50:]}.items():
        write_jsonl(tmp_path / f"here/{name}.jsonl", texts)
    before = prepare(tmp_path, "here")
    shutil.move(tmp_path / "here", tmp_path / "there")
    (tmp_path / "there/a.jsonl").rename(tmp_path / "there/z.jsonl")
    os.utime(tmp_path / "there/b.jsonl", (1, 1))
    after = prepare(tmp_path, "there", run="other")
    assert after.summary.fingerprint == before.summary.fingerprint
    assert after.dataset.shards == before.dataset.shards


@pytest.mark.slow
def test_the_fingerprint_changes_with_a_letter_a_copy_the_tokenizer_or_the_split(tmp_path):
    write_jsonl(tmp_path / "edited.jsonl", [DOCUMENTS[0] + "x", *DOCUMENTS[1:]])
    write_jsonl(tmp_path / "copied.jsonl", [DOCUMENTS[0], *DOCUMENTS])
    prepared = [
        prepare(tmp_path),
        prepare(tmp_path, "edited.jsonl"),
        prepare(tmp_path, "copied.jsonl"),
        prepare(tmp_path, tokenizer={"vocab_size": 300}),
        prepare(tmp_path, overrides={"data.validation": 0.1}),
    ]
    assert len({each.summary.fingerprint for each in prepared}) == 5


def test_preparing_again_writes_nothing(tmp_path):
    prepare(tmp_path)
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "run/data").rglob("*.*")}
    prepare(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run/data").rglob("*.*")} == written


@pytest.mark.parametrize("tokenizer", ["bytes", {"vocab_size": 500}], ids=str)
def test_each_stream_counts_its_words(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 100)
    write_jsonl(tmp_path / "corpus.jsonl", [*DOCUMENTS, " déjà\tvu \n\n 漢字 "])
    prepared = prepare(tmp_path, tokenizer=tokenizer)
    for stream in prepared.dataset.train + prepared.dataset.validation:
        assert stream.words == sum(len(text.encode().split()) for text in prepared.texts([stream])) > 0


def test_a_mixture_trains_by_its_weights_and_reports_the_loss_of_each_source(tmp_path):
    write_jsonl(tmp_path / "digits.jsonl", [str(7**power) for power in range(100, 200)])
    write_jsonl(tmp_path / "letters.jsonl", ["".join(filter(str.isalpha, text)) for text in DOCUMENTS])
    sources = [{"path": "digits.jsonl", "weight": 3}, {"path": "letters.jsonl", "weight": 1}]
    api.train(config := write_config(tmp_path, {"data.train": sources, "train.steps": 20}))
    rows = [text for step in range(1, 6) for text in api.batch(config, step).texts]
    assert sum(any(map(str.isdigit, text)) for text in rows) == 15
    losses = api.evaluate(tmp_path / "run").loss_by_source
    assert losses["digits.jsonl"] < losses["letters.jsonl"]
