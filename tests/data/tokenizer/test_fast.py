"""The fast engine gives the ids of `tokenizers`, or is not used."""

import functools
import json
import logging
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.config import Data
from milepost.data.corpus.inventory import list_sources, survey
from milepost.data.tokenizer import fast
from milepost.data.tokenizer.bpe import train_bpe
from milepost.data.tokenizer.tokenizer import Tokenizer
from support.datasets import hub_tokenizer, prepare
from support.formats import TEXTS
from support.runs import DOCUMENTS, write_jsonl

PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "FacebookAI/roberta-base"]
LARGE = DOCUMENTS * (1 + fast.WORTH_LOADING_CHARACTERS // len("".join(DOCUMENTS)))
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", "</s>", "<mask>", "<|endof", "text|>"]
FRAGMENTS = [
    *SPECIALS,
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "'LL",
    "0",
    "123",
    "\u0301",
    "\u200d",
    "\xa0",
    "\x1c",
    "\u017f",
]
HOSTILE = st.lists(st.one_of(st.sampled_from(FRAGMENTS), st.text(max_size=4), st.sampled_from(TEXTS))).map("".join)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("own") / "a.jsonl", [*DOCUMENTS, *TEXTS * 9])
    return train_bpe(survey(list_sources(Data(train=str(path)))).files, 1500, lambda: None)


@pytest.mark.parametrize("name", ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in PUBLISHED)])
@pytest.mark.slow
def test_both_engines_give_the_same_ids(own, name):
    ours = Tokenizer((own if name == "own" else hub_tokenizer(name)[0]).record)
    theirs = tokenizers.Tokenizer.from_str(ours.record.definition)
    theirs.encode_special_tokens = True
    ours.encode(LARGE)

    @settings(max_examples=300)
    @given(st.lists(HOSTILE, max_size=8))
    def check(texts):
        expected = [encoding.ids for encoding in theirs.encode_batch(texts, add_special_tokens=False)]
        assert [ids.tolist() for ids in ours.encode(texts)] == expected
        assert ours.fast_encoder.in_use

    check()


def spoilt(word):
    """An engine that is wrong about any batch with that word."""
    encode = fast._encode

    def wrong(engine, texts):
        ids, stops = encode(engine, texts)
        return fast.Encoded(ids[::-1] if any(word in text for text in texts) else ids, stops)

    return patch.object(fast, "_encode", wrong)


def same(one, other):
    return all(map(np.array_equal, one, other))


def test_an_engine_that_is_wrong_about_the_corpus_is_never_relied_on(own):
    tokenizer, texts = Tokenizer(own.record), [f"zebra {text}" for text in LARGE]
    with spoilt("zebra"):
        assert same(tokenizer.encode_flat(texts), own.encode_by_reference(texts))
    assert not tokenizer.fast_encoder.in_use


def test_an_engine_that_fails_a_later_audit_is_dropped(own, caplog):
    tokenizer = Tokenizer(own.record)
    with spoilt("zebra"), caplog.at_level(logging.WARNING):
        tokenizer.encode(LARGE)
        assert tokenizer.fast_encoder.in_use
        assert same(tokenizer.encode_flat(["A zebra."]), own.encode_by_reference(["A zebra."]))
    assert "other ids" in caplog.text


def test_a_kind_that_the_engine_does_not_know_is_left_to_the_reference(own):
    definition = json.loads(own.record.definition) | {"pre_tokenizer": {"type": "BertPreTokenizer"}}
    tokenizer = Tokenizer(own.record.replace(definition=json.dumps(definition)))
    assert same(tokenizer.encode_flat(LARGE), tokenizer.encode_by_reference(LARGE))
    assert not tokenizer.fast_encoder.in_use


def test_the_engine_is_no_part_of_a_dataset(quick, tmp_path, monkeypatch):
    write_jsonl(tmp_path / "corpus.jsonl", LARGE)
    prepared = functools.partial(prepare, tmp_path, tokenizer={"vocab_size": 600})
    with patch.object(fast, "_encode", wraps=fast._encode) as used:
        with_it = prepared(run="fast")
    assert used.called
    monkeypatch.setattr(fast, "WORTH_LOADING_CHARACTERS", 10**12)
    without = prepared(run="slow")
    assert (with_it.summary, with_it.dataset) == (without.summary, without.dataset)
