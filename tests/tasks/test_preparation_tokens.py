"""The ids of a source do not depend on its format, and a source that its tokenizer would spoil is refused."""

import pytest
from transformers import PreTrainedTokenizerFast

from milepost.core.config import Data
from milepost.core.errors import BadInputError
from milepost.data.corpus import ranges
from milepost.data.corpus.inventory import list_sources, survey
from milepost.data.corpus.rules import CURRENT_RULES, Rules
from milepost.data.tokenizer import bpe
from support.datasets import prepare
from support.formats import WRITERS, jsonl, records_of, write
from support.runs import DOCUMENTS
from support.templates import TEMPLATES, write_tokenizer

SETTINGS = {"tokenizer": "./tokenizer", "data.validation": 0}


def with_call(name, argument, value):
    tool = {"name": name, "parameters": {"type": "object", "properties": {argument: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: value}}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"tools": [{"type": "function", "function": tool}], "messages": messages}


@pytest.mark.parametrize("name", ["lines.jsonl", "table.parquet", "file.arrow"])
def test_a_tool_call_has_only_its_own_arguments_in_every_format(quick, tmp_path, name):
    write_tokenizer(tmp_path / "tokenizer", TEMPLATES["tools"])
    records = [
        with_call("open", "sluice", "east"),
        with_call("weigh", "sacks", {"rye": 2}),
        with_call("rest", "hours", 0),
    ]
    write(tmp_path, {name: WRITERS[name](records)})
    prepared = prepare(tmp_path, name, SETTINGS | {"data.packing": "stream"})
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "tokenizer")
    expected = [theirs.apply_chat_template(it["messages"], tools=it["tools"])["input_ids"] for it in records]
    assert prepared.documents() == [[*ids, theirs.eos_token_id] for ids in expected]


@pytest.mark.parametrize("family", ["byte-level", "unigram", "stripping"])
@pytest.mark.parametrize("template", ["trims", "ends the text"])
def test_text_in_the_template_is_refused_until_its_markers_are_tokens(quick, tmp_path, template, family):
    write_tokenizer(tmp_path / "tokenizer", TEMPLATES[template], family)
    theirs = PreTrainedTokenizerFast.from_pretrained(tmp_path / "tokenizer")
    chats = [[{"role": "user", "content": "Go on."}, {"role": "assistant", "content": it}] for it in DOCUMENTS[:5]]
    texts = theirs.apply_chat_template(chats, tokenize=False)
    write(tmp_path, {"ready.jsonl": jsonl(records_of(texts))})
    with pytest.raises(BadInputError, match=r"(?s)ready\.jsonl is already in .*`special_tokens: true`"):
        prepare(tmp_path, ["corpus.jsonl", "ready.jsonl"], SETTINGS)

    prepared = prepare(tmp_path, {"path": "ready.jsonl", "special_tokens": True}, SETTINGS)
    expected = theirs.apply_chat_template(chats)["input_ids"]
    if template == "trims":  # It writes the first token, and the other template writes the last.
        assert prepared.documents() == [[*ids, theirs.eos_token_id] for ids in expected]
    else:
        assert prepared.documents() == [[theirs.bos_token_id, *ids] for ids in expected]
    assert (~prepared.tokens(prepared.dataset.train[0]).targets[1:]).sum() == len(chats) - 1

    spelt = prepare(tmp_path, {"path": "ready.jsonl", "special_tokens": False}, SETTINGS, run="spelt")
    assert theirs.convert_tokens_to_ids("<start>") not in spelt.documents()[0]


def test_a_marker_that_a_few_documents_mention_stays_text(quick, tmp_path):
    start = write_tokenizer(tmp_path / "tokenizer").special_tokens["<start>"]
    write(tmp_path, {"a.jsonl": jsonl(records_of(["A turn opens with <start>.", *(f"{it}</s>" for it in DOCUMENTS)]))})
    assert not any(start in ids for ids in prepare(tmp_path, "a.jsonl", SETTINGS).documents())


@pytest.mark.parametrize("family", ["unigram", "metaspace-first"])
def test_text_that_becomes_unk_is_counted_and_a_large_share_is_refused(quick, tmp_path, family):
    write_tokenizer(tmp_path / "tokenizer", family=family)
    write(tmp_path, {"a.jsonl": jsonl(records_of([*DOCUMENTS[:9], "a ж b ж c <unk>"]))})
    assert list(prepare(tmp_path, "a.jsonl", SETTINGS).summary.skipped_by_reason.items()) == [
        ("pieces of text that the tokenizer has no token for", 2)
    ]
    write(tmp_path, {"b.jsonl": jsonl(records_of(["a жжж"] * 20))})
    with pytest.raises(BadInputError, match=r"no token for 75% of the characters in .*b\.jsonl, such as ж\."):
        prepare(tmp_path, "b.jsonl", SETTINGS, run="other")


@pytest.mark.parametrize(("sample", "range_bytes"), [(3000, 10**6), (1000, 5000)], ids=["one range", "several"])
def test_our_bpe_learns_from_the_end_of_a_sorted_file(tmp_path, monkeypatch, sample, range_bytes):
    monkeypatch.setattr(bpe, "SAMPLE_CHARACTERS", sample)
    monkeypatch.setattr(ranges, "RANGE_BYTES", range_bytes)
    texts = ["the mill wheel turns " * 4] * 100 + ["das Rad klappert am Bach " * 4] * 100
    listing = list_sources(Data(train=str(write(tmp_path, {"a.jsonl": jsonl({"text": text} for text in texts)}))))

    def tokens_of_a_late_word(rules):
        return len(bpe.train_bpe(survey(listing, rules=rules).files, 300, lambda: None).encode([" klappert"])[0])

    assert tokens_of_a_late_word(CURRENT_RULES) == 1
    assert tokens_of_a_late_word(Rules.V2) == len(" klappert")
