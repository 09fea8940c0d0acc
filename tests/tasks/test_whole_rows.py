"""Rows of whole documents, and the token that starts a document."""

import re

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.dataset.rows import whole_rows
from milepost.data.dataset.tokens import Tokens
from support.datasets import opened, prepare
from support.formats import jsonl, write
from support.runs import DOCUMENTS, result_of, rows_of, write_config, write_jsonl
from support.templates import definition, write_tokenizer

pytestmark = pytest.mark.usefixtures("quick")

CHATS = {"data.train": "chats.jsonl", "train.seq_len": 128, "train.batch_tokens": 512}
ONE_EPOCH = {"train.steps": None, "train.epochs": 1, "data.validation": 0}


def write_chats(path, numbers=range(60)):
    records = [{"prompt": f"Q{number} {'why ' * (number % 9)}", "completion": f"A{number}."} for number in numbers]
    write(path.parent, {path.name: jsonl(records)})


def questions_in(run, first, last):
    """Checks that each answer stands behind its question, and is all that is trained on."""
    found = []
    for row in (row for step in range(first, last + 1) for row in api.batch(run, step).marked):
        whole = r"User: Q(\d+) (?:why )*\n\nAssistant:⟦ A\1\.<\|endoftext\|>⟧"
        assert re.fullmatch(rf"(?:{whole})+(<\|endoftext\|>| \(and \d+ tokens of padding\))?", row)
        found += map(int, re.findall(whole, row))
    return sorted(found)


def test_conversations_are_kept_whole_by_default_and_those_too_long_are_counted(cli, tmp_path):
    write_chats(path := tmp_path / "chats.jsonl")
    path.write_bytes(path.read_bytes() + jsonl([{"prompt": "Why " * 40, "completion": "Far."}]))
    status = api.prepare(config := write_config(tmp_path, CHATS | ONE_EPOCH)).status
    assert status.dataset.skipped_by_reason == {"documents too long for a row of 128": 1}
    assert questions_in(config, 1, status.total_steps) == list(range(60))
    assert "Assistant:⟦ A" in cli("batch", config, 1).out
    with pytest.raises(BadInputError, match=r"Every document of .* is too long for a row of 16"):
        api.prepare(config, {"train.seq_len": 16, "data.max_lost_targets": 1})


@pytest.mark.slow
def test_a_run_of_whole_rows_resumes_exactly_and_scores_every_answer(tmp_path):
    write_chats(tmp_path / "chats.jsonl")
    write_chats(tmp_path / "held.jsonl", range(100, 110))
    settings = CHATS | {"train.steps": 8, "data.validation": "held.jsonl", "evaluate.tokens": "all"}
    api.train(unbroken := write_config(tmp_path, settings, "unbroken.yaml", run="unbroken"))
    api.train(config := write_config(tmp_path, settings), stop_after_steps=3)
    api.train(tmp_path / "run")
    assert result_of(config) == result_of(unbroken)
    own, other = api.evaluate(config), api.evaluate(config, tmp_path / "held.jsonl")
    assert own.tokens == other.tokens == 10 * (len(" A100.") + 1)
    assert own.loss == pytest.approx(other.loss)
    assert api.verify(config).damaged == []


def test_added_files_leave_the_earlier_rows_and_each_comes_once_an_epoch(tmp_path):
    write_chats(tmp_path / "chats/a.jsonl")
    api.train(config := write_config(tmp_path, CHATS | ONE_EPOCH | {"data.train": "chats"}), stop_after_steps=2)
    write_chats(tmp_path / "chats/b.jsonl", range(60, 90))
    assert questions_in(config, 1, api.prepare(config, amend=True).status.total_steps) == list(range(90))


def test_each_length_has_its_own_rows_in_a_schedule_an_amendment_and_a_branch(tmp_path):
    write_chats(tmp_path / "chats.jsonl")
    stages = {"train.steps": 6, "train.seq_len_schedule": [{"seq_len": 256, "after_steps": 2}]}
    api.train(config := write_config(tmp_path, CHATS | stages), stop_after_steps=3)
    api.branch(config, branch := tmp_path / "branch", {"train.seq_len_schedule": [], "train.seq_len": 512})
    api.prepare(config, {"train.seq_len_schedule": [], "train.seq_len": 64}, amend=True)
    assert [len(rows_of(config, step, step)[0]) for step in (2, 3, 4)] == [129, 257, 65]
    assert len(rows_of(branch, 4, 4)[0]) == 513
    assert questions_in(config, 1, 6)
    assert questions_in(branch, 4, 6)


def test_text_beside_conversations_is_cut_and_only_whole_leaves_it_out(tmp_path):
    write_chats(tmp_path / "both/chats.jsonl")
    write_jsonl(tmp_path / "both/texts.jsonl", [long := "a" * 1000])
    settings = CHATS | ONE_EPOCH | {"data.train": "both"}
    status = api.prepare(config := write_config(tmp_path, settings)).status
    batches = [api.batch(config, step) for step in range(1, status.total_steps + 1)]
    targets = np.concatenate([np.array(batch.rows)[:, 1:][np.array(batch.is_target)] for batch in batches])
    assert (targets == ord("a")).sum() == len(long) - 1
    assert api.prepare(config, {"data.packing": "whole"}).status.dataset.skipped == 1


def packed(lengths, seq_len, run_length):
    ids = np.repeat(np.arange(1, len(lengths) + 1), lengths)
    tokens = Tokens(ids, np.diff(ids, append=0) != 0, np.ones(len(ids), bool))
    runs, too_long = (tokens[at : at + run_length] for at in range(0, len(ids), run_length)), []
    return np.array([row.ids for row in whole_rows(runs, seq_len, too_long.append, cuts_text=False)]), *too_long


@given(st.lists(st.integers(1, 24), min_size=1), st.integers(1, 50))
def test_each_document_is_in_one_row_or_is_counted(lengths, run_length):
    rows, too_long = packed(lengths, 16, run_length)
    assert too_long == sum(length > 17 for length in lengths)
    for number, length in enumerate(lengths, 1):
        assert [count for row in rows if (count := (row == number).sum())] == [length] * (length <= 17)
    assert np.array_equal(rows, packed(lengths, 16, 10**6)[0])


def test_lengths_like_those_of_instructions_leave_little_padding():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.7, 20_000).astype(int) + 20
    assert (packed(lengths, 1024, 10**6)[0] == 0).mean() < 0.03


@pytest.mark.parametrize(("bos", "adds"), [("auto", True), (False, False)])
def test_a_document_starts_as_its_tokenizer_would_start_it(tmp_path, bos, adds):
    write_tokenizer(tmp_path / "own")
    write_jsonl(tmp_path / "corpus.jsonl", texts := [*DOCUMENTS, " ".join(DOCUMENTS * 2)])
    prepared = prepare(tmp_path, overrides={"data.bos": bos, "data.validation": 0}, tokenizer="own")
    theirs = tokenizers.Tokenizer.from_str(definition("byte-level"))
    assert prepared.documents() == [[*theirs.encode(text, add_special_tokens=adds).ids, 2] for text in texts]
    tokens = prepared.tokens(prepared.dataset.train[0])
    assert np.array_equal(~tokens.targets, tokens.ids == 1)


def test_bos_can_be_asked_for_and_is_fixed_once_the_run_has_trained(cli, tmp_path):
    plain = tokenizers.Tokenizer.from_str(definition("byte-level"))
    write_tokenizer(tmp_path / "own")
    plain.post_processor = None
    plain.save(str(tmp_path / "own/tokenizer.json"))
    assert prepare(tmp_path, tokenizer="own").documents()[0][0] != 1
    api.train(tmp_path / "run", {"data.bos": True}, stop_after_steps=1)
    assert opened(tmp_path / "run").documents()[0][0] == 1
    assert "cannot change" in cli("train", tmp_path / "run", "--set", "data.bos=false", "--amend").err
    assert "no BOS token" in cli("prepare", write_config(tmp_path, {"data.bos": True}, run="bytes")).err


def test_leaving_out_text_that_was_cut_starts_the_source_again(tmp_path):
    write_chats(tmp_path / "both/chats.jsonl")
    write_jsonl(tmp_path / "both/texts.jsonl", ["a" * 3000])
    settings = CHATS | {"data.train": "both", "data.validation": 0, "train.steps": 30}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=1)
    api.prepare(config, {"data.packing": "whole"}, amend=True)
    assert set(questions_in(config, 2, 30)) == set(range(60))


def test_a_few_conversations_give_one_of_them_to_validation_and_not_their_ends(tmp_path):
    write_chats(tmp_path / "chats.jsonl", range(5))
    prepared = prepare(tmp_path, "chats.jsonl", CHATS | {"data.validation": 0.01})
    assert [ids[-1] for ids in prepared.documents()] == [256] * 5
    assert len(prepared.documents(prepared.dataset.validation)) == 1
