"""Conversations lose next to nothing to the length of a row, and do not attend to each other."""

import json
import re
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost import api
from milepost.core.errors import BadInputError
from milepost.data.dataset.rows import RowPacker
from milepost.data.dataset.tokens import Tokens
from milepost.runtime.setup.conversations import AnswerEnds
from support.formats import jsonl, write
from support.runs import entries_of, files_of, write_config

pytestmark = pytest.mark.usefixtures("quick")

DEFAULT_ROWS = {"data.train": "chats.jsonl", "train.seq_len": "auto", "train.batch_tokens": "auto"}
ONE_EPOCH = {"train.steps": None, "train.epochs": 1, "data.validation": 0}


def chat(number, padding, turns=1):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Q{number}.{turn} {'x' * padding}"})
        messages.append({"role": "assistant", "content": f"A{number}.{turn}"})
    return {"messages": messages}


def write_chats(folder, chats):
    write(folder, {"chats.jsonl": jsonl(chats)})


def answers_in(run):
    rows = (row for step in range(1, api.status(run).total_steps + 1) for row in api.batch(run, step).marked)
    return sorted(answer for row in rows for answer in re.findall(r"⟦ A(\d+\.\d+)", row))


def config_of(run):
    return entries_of(run)[-1].state.config


def test_the_default_length_fits_the_conversations_wherever_the_long_ones_are(tmp_path):
    write_chats(tmp_path, [chat(number, 10 if number < 30 else 700) for number in range(34)])
    status = api.prepare(config := write_config(tmp_path, DEFAULT_ROWS | ONE_EPOCH)).status
    assert config_of(tmp_path / "run").train.seq_len == 1024
    assert answers_in(config) == sorted(f"{number}.0" for number in range(34))
    assert status.dataset.skipped == 0
    before = files_of(tmp_path / "run")
    api.prepare(config)
    assert files_of(tmp_path / "run") == before


def test_short_conversations_and_plain_text_keep_the_length_of_the_model(tmp_path):
    write_chats(tmp_path, [chat(number, 10) for number in range(34)])
    api.prepare(write_config(tmp_path, DEFAULT_ROWS))
    api.prepare(write_config(tmp_path, DEFAULT_ROWS | {"data.train": "corpus.jsonl"}, run="text"))
    chats, text = config_of(tmp_path / "run"), config_of(tmp_path / "text")
    assert chats.train.seq_len == text.train.seq_len == 256
    assert (chats.data.isolates, text.data.isolates) == (True, False)


def test_a_run_that_was_stopped_before_its_plan_still_chooses_from_its_url(tmp_path):
    write_chats(tmp_path, [chat(number, 400) for number in range(20)])
    with patch("milepost.data.dataset.packing.pack", side_effect=KeyError), pytest.raises(KeyError):
        api.prepare(write_config(tmp_path, DEFAULT_ROWS))
    api.train(tmp_path / "run", stop_after_steps=1)
    assert [row.seq_len for row in api.metrics(tmp_path / "run")] == [512]
    assert api.train(tmp_path / "config.yaml", stop_after_steps=1).status.step == 2


def test_the_length_stays_within_the_context_of_the_model_that_is_continued(tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 1, "train.seq_len": 128}, run="base"))
    write_chats(tmp_path, [chat(number, 400) for number in range(20)])
    settings = {"run": "tuned", "init_from": "base", "data": {"train": "chats.jsonl"}, "train": {"epochs": 1}}
    (config := tmp_path / "tuned.yaml").write_text(json.dumps(settings))
    with pytest.raises(BadInputError, match=r"100.0% of the answers' tokens .* a row of 128 tokens") as refusal:
        api.prepare(config)
    assert "Set train.seq_len to 512" in refusal.value.remedy
    with pytest.raises(BadInputError, match=r"Set train\.seq_len to 512 and train\.batch_tokens to 512\."):
        api.prepare(config, {"train.batch_tokens": 256})
    assert api.prepare(config, {"train.seq_len": 512}).status.dataset.skipped == 0


def test_what_is_still_too_long_is_cut_at_a_turn_and_a_large_loss_is_refused(tmp_path):
    write_chats(tmp_path, [*(chat(number, 10) for number in range(3)), chat(9, 20, turns=4)])
    config = write_config(tmp_path, DEFAULT_ROWS | ONE_EPOCH | {"train.seq_len": 128})
    with pytest.raises(BadInputError, match=r"in chats\.jsonl would never be trained on") as refusal:
        api.prepare(config)
    allowed = re.search(r"`data.max_lost_targets: (.*)`", refusal.value.remedy)[1]
    status = api.prepare(config, {"data.max_lost_targets": float(allowed)}).status
    assert answers_in(config) == ["0.0", "1.0", "2.0", "9.0", "9.1"]
    assert status.dataset.skipped_by_reason == {"ends of conversations too long for a row of 128": 1}


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=30), min_size=1), st.booleans())
def test_the_loss_that_is_foreseen_is_what_the_rows_lack(masks, cuts_at_turns):
    targets = np.array([flag for mask in masks for flag in (False, False, *mask)])
    ends = np.array([place == len(mask) + 1 for mask in masks for place in range(len(mask) + 2)])
    tokens, rows = Tokens(np.ones(len(ends), np.uint32), ends, targets), []
    packer = RowPacker(16, 0, rows.append, cuts_text=False, cuts_at_turns=cuts_at_turns)
    packer.add(tokens)
    packer.flush()
    lost = targets.sum() - sum(row.targets.sum() for row in rows)
    assert AnswerEnds.of(tokens, cuts_at_turns=cuts_at_turns).share_lost(16) == lost / max(1, targets.sum())


def test_a_conversation_has_the_same_loss_beside_others_as_alone(tmp_path):
    write_chats(tmp_path, chats := [chat(number, 5 * number) for number in range(8)])
    api.train(config := write_config(tmp_path, DEFAULT_ROWS | {"train.steps": 6, "train.batch_tokens": 256}))
    together, alone = api.evaluate(config, tmp_path / "chats.jsonl"), []
    for one in chats:
        write(tmp_path, {"one.jsonl": jsonl([one])})
        alone.append(api.evaluate(config, tmp_path / "one.jsonl"))
    assert together.loss == pytest.approx(sum(it.loss * it.tokens for it in alone) / together.tokens, abs=1e-5)


def test_conversations_that_an_amendment_brings_are_isolated_unless_that_is_switched_off(tmp_path):
    write_chats(tmp_path, [chat(number, 10) for number in range(34)])
    for run, setting in (("auto", "auto"), ("off", False)):
        config = write_config(tmp_path, {"train.seq_len": 128, "data.isolate_documents": setting}, run=run)
        api.train(config, stop_after_steps=1)
        api.prepare(tmp_path / run, {"data.train": str(tmp_path / "chats.jsonl")}, amend=True)
    assert [config_of(tmp_path / run).data.isolates for run in ("auto", "off")] == [True, False]
