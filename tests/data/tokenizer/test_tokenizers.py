import json
import pickle
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, processors

from milepost.core.errors import BadInputError
from milepost.data.corpus.documents import SkipCounter, passages
from milepost.data.dataset.encoding import encode
from milepost.data.dataset.shards import WordCounter
from milepost.data.dataset.tokens import Tokens
from milepost.data.tokenizer.loading import load_tokenizer
from milepost.data.tokenizer.tokenizer import Tokenizer
from milepost.storage.store import open_store
from support.datasets import hub_tokenizer
from support.formats import TEXTS, write
from support.runs import DOCUMENTS
from support.vocabularies import byte_level, sentencepiece_model

BOOK = "\n\n".join(DOCUMENTS * 3)
BYTES = load_tokenizer("bytes")


def loaded(folder, tokenizer, **settings):
    write(folder, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)})
    return load_tokenizer(str(folder))


def ids_of(tokenizer, text):
    """As preparation encodes a document: in passages, with an end-of-text token."""
    counter = SkipCounter("text", skip_bad_records=False)
    return Tokens.join(list(encode(passages([text], counter), tokenizer, counter))).ids.tolist()


@given(st.text())
def test_bytes_are_utf8_and_decode_to_the_text(text):
    assert BYTES.encode([text])[0].tolist() == BYTES.encode_with_offsets([text])[0][0] == list(text.encode())
    assert BYTES.decode(list(text.encode())) == text


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
@pytest.mark.slow
def test_a_hub_tokenizer_gives_the_ids_of_transformers(name):
    ours, theirs = hub_tokenizer(name)
    for text in [*TEXTS, BOOK]:
        assert ids_of(ours, text) == [*theirs.encode(text, add_special_tokens=False), theirs.eos_token_id]
    assert theirs.eos_token_id not in ours.encode([f"Write {theirs.eos_token} to end."])[0]
    assert ours.vocabulary == len(theirs)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_gives_the_ids_of_its_library(tmp_path, kind):
    ours = load_tokenizer(str(write(tmp_path, {"tokenizer.model": sentencepiece_model(kind)})))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind))
    for text in [*TEXTS, "Write </s> to end.", BOOK]:
        assert ids_of(ours, text) == [*theirs.encode(text), theirs.eos_id()]
        assert ours.decode(ids_of(ours, text)) == text
        assert WordCounter(ours.spellings).count(ours.encode([text])[0], continued=False) == len(text.encode().split())
    assert (ours.vocabulary, ours.sha256) == (500, load_tokenizer(str(tmp_path)).sha256)


def test_a_tokenizer_that_puts_a_space_in_front_does_so_once_in_a_long_document(tmp_path):
    theirs = byte_level()
    theirs.normalizer = normalizers.Prepend(" ")
    assert ids_of(loaded(tmp_path, theirs), BOOK) == [*theirs.encode(BOOK).ids, 0]


def test_stored_truncation_padding_dropout_and_wrapping_are_switched_off(tmp_path):
    theirs = byte_level()
    expected = [theirs.encode(text).ids for text in DOCUMENTS]
    theirs.enable_truncation(8)
    theirs.enable_padding(length=999)
    theirs.model.dropout = 0.5
    theirs.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    assert [ids.tolist() for ids in loaded(tmp_path, theirs).encode(DOCUMENTS)] == expected


def test_text_that_spells_a_special_token_stays_text_in_a_stored_copy_too(tmp_path):
    ours, text = loaded(tmp_path, byte_level(["<|endoftext|>", "<pad>"])), "Write <|endoftext|> or <pad>."
    data = open_store(str(tmp_path / "data"))
    for tokenizer in (ours, Tokenizer.fetch(data, pickle.loads(pickle.dumps(ours.save(data))))):
        assert not {0, 1} & set(ids := tokenizer.encode([text])[0].tolist())
        assert tokenizer.decode(ids) == text


def test_a_unigram_model_does_not_find_special_tokens_in_text(tmp_path):
    theirs = tokenizers.Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>")], 0))
    theirs.add_special_tokens(["<unk>", "</s>"])
    assert ids_of(ours := loaded(tmp_path, theirs), "</s>") == [2, 3, 4, 5, 1]
    assert ours.special_tokens == {"<unk>": 0, "</s>": 1}


@pytest.mark.parametrize("special", [[], ["abc"]])
@pytest.mark.parametrize("merges", [[("b", "c")], [("b", "c"), ("a", "b"), ("ab", "c")]])
def test_a_word_that_its_merges_do_not_reach_stays_in_parts(tmp_path, merges, special):
    pieces = ["a", "b", "c", "bc", "abc", *(["ab"] if len(merges) > 1 else [])]
    theirs = tokenizers.Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    theirs.add_special_tokens(special)
    assert loaded(tmp_path, theirs).encode(["abc"])[0].tolist() == [0, 3]


@pytest.mark.slow
def test_added_tokens_count_toward_the_vocabulary(tmp_path):
    theirs = tokenizers.Tokenizer(models.WordLevel({f"w{number}": number for number in range(65_536)}, "w0"))
    theirs.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    theirs.add_tokens(["née"])
    ours = loaded(tmp_path, theirs)  # it has no end-of-text token, and is given one
    assert (ours.vocabulary, ids_of(ours, "w65535 née")) == (65_538, [65_535, 65_536, 65_537])


def test_the_settings_name_the_end_of_text_token(tmp_path):
    theirs = byte_level(["<|endoftext|>", "<stop>"])
    assert loaded(tmp_path, theirs, eos_token={"content": "<stop>"}).end_of_text == 1


def test_each_id_knows_its_bytes(tmp_path):
    theirs = byte_level()
    theirs.add_tokens(["漢字"])
    ours = loaded(tmp_path, theirs)
    ids = np.array(ids_of(ours, text := " ".join(TEXTS)))
    assert b"".join(ours.spellings[token] for token in ids) == text.encode()
    assert ours.byte_lengths[ids].sum() == len(text.encode())


@pytest.mark.parametrize("content", ["", "{", '{"a": 1}', "some text"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    with pytest.raises(BadInputError, match="Give `bytes`, a Hugging Face name"):
        load_tokenizer(str(write(tmp_path, {"tokenizer.json": content})))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path, {"tokenizer.model": sentencepiece_model()})
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(BadInputError, match="`sentencepiece` extra"):
        load_tokenizer(str(path))
