"""Validation text is never trained on, is the same under any tokenizer, and is scored for each source."""

import json

import pytest
import tokenizers

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.dataset import deduplication, pieces, split
from support.datasets import opened, prepare
from support.formats import jsonl, write
from support.runs import DOCUMENTS, refused, rows_of, write_config, write_jsonl
from support.templates import write_tokenizer

pytestmark = pytest.mark.usefixtures("quick")

TEXTS = [f"The keeper of lock {number} let {7 * number} barges through." for number in range(120)]


def sides(target):
    prepared = opened(target)
    return set(prepared.texts(prepared.dataset.train)), set(prepared.texts(prepared.dataset.validation))


@pytest.mark.parametrize("deduplicate", [False, True])
def test_copies_of_validation_documents_are_taken_out_of_training(tmp_path, deduplicate):
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS[:100] + TEXTS[95:100])
    write_jsonl(tmp_path / "held.jsonl", TEXTS[90:])
    summary = prepare(tmp_path, overrides={"data.validation": "held.jsonl", "data.deduplicate": deduplicate}).summary
    assert sides(tmp_path / "run") == (set(TEXTS[:90]), set(TEXTS[90:]))
    assert summary.skipped_by_reason["copies of validation documents"] == (10 if deduplicate else 15)
    assert (summary.skipped, summary.documents, summary.validation_documents_in_training) == (15, 120, 0)


def test_a_corpus_that_is_all_in_validation_is_refused(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS[:50])
    write_jsonl(tmp_path / "held.jsonl", TEXTS)
    with pytest.raises(BadInputError, match=r"corpus\.jsonl is in data\.validation too"):
        prepare(tmp_path, overrides={"data.validation": "held.jsonl"})


def test_amendments_of_validation_keep_the_batches_and_leave_out_what_is_trained_on(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS[:80])
    write_jsonl(first := tmp_path / "first.jsonl", TEXTS[70:90])
    write_jsonl(second := tmp_path / "second.jsonl", TEXTS[60:75] + TEXTS[90:100])
    api.train(write_config(tmp_path, {"data.validation": "first.jsonl"}), stop_after_steps=2)
    planned, manifest = rows_of(run := tmp_path / "run", 1, 40), opened(run).plan.manifest

    summary = api.train(run, {"data.validation": str(second)}, amend=True, stop_after_steps=1).status.dataset
    assert rows_of(run, 1, 40) == planned
    assert sides(run) == (set(TEXTS[:70]), set(TEXTS[70:75] + TEXTS[90:100]))
    assert summary.skipped_by_reason["validation documents that are trained on"] == 10

    # A branch has to pack from its own store, and the files that join it know only the present validation text.
    first.rename(tmp_path / "gone")
    more = write_jsonl(tmp_path / "more.jsonl", TEXTS[80:110])
    api.branch(run, branch := tmp_path / "branch", {"data.train": [str(tmp_path / "corpus.jsonl"), str(more)]})
    assert sides(branch) == (set(TEXTS[:70] + TEXTS[80:90] + TEXTS[100:110]), sides(run)[1])

    (tmp_path / "gone").rename(first)
    api.prepare(run, {"data.validation": str(first)}, amend=True)
    assert opened(run).plan.manifest == manifest


def test_text_that_has_left_the_mixture_does_not_become_validation_text(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS[:60])
    api.train(write_config(tmp_path, {"data.validation": 0}), stop_after_steps=2)
    later, held = write_jsonl(tmp_path / "later.jsonl", TEXTS[70:]), write_jsonl(tmp_path / "held.jsonl", TEXTS[50:70])
    api.prepare(tmp_path / "run", {"data.train": str(later), "data.validation": str(held)}, amend=True)
    assert sides(tmp_path / "run")[1] == set(TEXTS[60:70])
    with pytest.raises(BadInputError, match="has been training on"):
        api.prepare(tmp_path / "run", {"data.validation": str(write_jsonl(held, TEXTS[:5]))}, amend=True)


@pytest.mark.parametrize("weight", [None, 1], ids=["pooled", "weighted"])
def test_a_held_out_document_whose_tokens_are_trained_on_is_not_scored(tmp_path, monkeypatch, weight):
    monkeypatch.setattr(deduplication, "BATCH_DOCUMENTS", 50)
    write_lowering_tokenizer(tmp_path / "own")
    write_jsonl(tmp_path / "lower.jsonl", TEXTS)
    write_jsonl(tmp_path / "upper.jsonl", [text.upper() for text in TEXTS[:60]])
    sources = [{"path": name, "weight": weight} for name in ("lower.jsonl", "upper.jsonl")]
    summary = prepare(tmp_path, sources, {"data.validation": 0.2}, tokenizer="own").summary
    train, validation = sides(tmp_path / "run")
    assert (len(train | validation), train & validation) == (120, set())
    assert len(validation) > 5
    assert summary.skipped_by_reason["validation documents that are trained on"] > 5
    assert summary.documents + summary.skipped == 180


def test_a_small_source_does_not_hold_out_what_a_larger_one_trains_on(tmp_path):
    write_jsonl(tmp_path / "large.jsonl", [*TEXTS, *(f"Barge {number} is late." for number in range(2000))])
    write_jsonl(tmp_path / "small.jsonl", TEXTS[:30])
    sources = [{"path": name, "weight": 1} for name in ("large.jsonl", "small.jsonl")]
    assert prepare(tmp_path, sources, {"data.validation": 0.002}).summary.skipped == 1
    train, validation = sides(tmp_path / "run")
    assert validation
    assert not train & validation


def write_lowering_tokenizer(folder):
    """It has a chat template of its own, too."""
    write_tokenizer(folder)
    lowering = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    lowering.normalizer = tokenizers.normalizers.Lowercase()
    lowering.save(str(folder / "tokenizer.json"))


def held_out_under_each_tokenizer(folder, train, share):
    write_lowering_tokenizer(folder / "own")
    settings = {"data.validation": share, "train.seq_len": 128}
    for number, tokenizer in enumerate(["bytes", {"vocab_size": 400}, "own"]):
        prepared = prepare(folder, train, settings, tokenizer=tokenizer, run=f"run-{number}")
        yield [text.lower() for text in prepared.texts(prepared.dataset.validation)]


@pytest.mark.parametrize(("count", "share"), [(120, 0.1), (30, 0.01)], ids=["drawn", "lowest draws"])
def test_every_tokenizer_holds_out_the_same_documents(tmp_path, count, share):
    write_jsonl(tmp_path / "corpus.jsonl", TEXTS[:count])
    first, *others = held_out_under_each_tokenizer(tmp_path, "corpus.jsonl", share)
    assert first
    assert [[text.removeprefix("<s>") for text in texts] for texts in others] == [first, first]


def test_every_template_holds_out_the_same_conversations(tmp_path):
    write(tmp_path, {"chats.jsonl": jsonl([{"prompt": f"lock {n};", "completion": "open"} for n in range(100)])})
    first, *others = (
        [text.partition("lock ")[2].partition(";")[0] for text in texts]
        for texts in held_out_under_each_tokenizer(tmp_path, "chats.jsonl", 0.2)
    )
    assert 8 < len(first) < 32
    assert others == [first, first]


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.slow
def test_a_single_document_gives_the_same_tail_to_every_tokenizer(tmp_path, monkeypatch, is_long):
    if is_long:  # Its tail then lies in several spans.
        monkeypatch.setattr(split, "LONG_DOCUMENT", 5000)
        monkeypatch.setattr(pieces, "SPAN_CHARACTERS", 1)
    (tmp_path / "book.txt").write_text(book := " ".join(TEXTS * 25))
    [first], *others = held_out_under_each_tokenizer(tmp_path, "book.txt", 0.4)
    assert others == [[first], [first]]
    assert book.lower().endswith(first)
    assert len(first) == pytest.approx(0.4 * len(book), abs=20)


@pytest.mark.parametrize("weight", [None, 1], ids=["pooled", "weighted"])
@pytest.mark.slow
def test_each_source_has_its_validation_loss_under_its_name(cli, tmp_path, weight):
    write_jsonl(tmp_path / "locks/a.jsonl", TEXTS[:60])
    write_jsonl(tmp_path / "locks/b.jsonl", TEXTS[60:])
    sources = [{"path": "locks", "weight": weight}, {"name": "<manual>", "path": "corpus.jsonl", "weight": weight}]
    settings = {"data.train": sources, "data.validation": 0.2, "train.steps": 4, "evaluate.tokens": "all"}
    api.train(config := write_config(tmp_path, settings | {"log.tensorboard": True}))
    prepared = opened(config)
    locks, manual = (prepared.texts([stream]) for stream in prepared.dataset.validation)
    assert set(locks) < set(TEXTS)
    assert set(manual) < set(DOCUMENTS)

    losses = json.loads(cli("status", config, "--json").out)["validation_loss_by_source"]
    for name, texts in (("locks", locks), ("<manual>", manual)):
        alone = api.evaluate(config, write_jsonl(tmp_path / "alone.jsonl", texts))
        assert losses.pop(name) == pytest.approx(alone.loss, abs=0.02)  # The file has them in another order.
    assert not losses
    assert " on <manual>" in cli("status", config).out
    api.report([config], tmp_path / "report.html")
    assert "Validation loss on &lt;manual&gt;" in (tmp_path / "report.html").read_text()
    assert api.verify(config).damaged == []

    sources[1]["name"] = "reference"  # A name is no part of the contract.
    api.prepare(write_config(tmp_path, settings))
    assert list(api.evaluate(config).loss_by_source) == ["locks", "reference"]


def test_a_single_source_is_named_too_and_two_may_not_share_a_name(cli, tmp_path):
    source = {"name": "manual", "path": "corpus.jsonl"}
    status = api.train(write_config(tmp_path, {"data.train": source, "train.steps": 1})).status
    assert status.validation_loss_by_source == {"manual": status.validation_loss}
    twice = write_config(tmp_path, {"data.train": [source, source]})
    assert "two sources have the name 'manual'" in refused(cli, tmp_path, "prepare", twice)
