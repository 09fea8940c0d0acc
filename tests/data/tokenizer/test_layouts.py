"""However a folder declares its tokens, text and conversations get the ids of transformers' `AutoTokenizer`."""

import json
import subprocess
import sys
from collections import Counter

import fsspec
import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from milepost.core.errors import BadInputError
from milepost.data.corpus.documents import Conversation, Turn
from milepost.data.corpus.rules import Rules
from milepost.data.tokenizer import auto, chat
from milepost.data.tokenizer.loading import load_tokenizer
from milepost.storage.store import open_store
from support.datasets import hub_tokenizer
from support.formats import write
from support.runs import DOCUMENTS
from support.vocabularies import byte_level, sentencepiece_model

TEXTS = [DOCUMENTS[0], " It's  12345 O'Clock,\n\n\tnai\u0308ve 漢字  9 ", "A widget, and Widgets."]
MESSAGES = [{"role": "user", "content": "Is the widget  2 cm?"}, {"role": "assistant", "content": " It is."}]
TEMPLATE = "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }} <|halt|> {% endfor %}{{ eos_token }}"
MARKERS = ["<|go|>", "<|halt|>"]

BPE = byte_level().to_str()
PLAIN = {"tokenizer.json": BPE}
MODEL = json.loads(BPE)["model"]
MERGES = {"vocab.json": MODEL["vocab"], "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, MODEL["merges"])])}
PIECES = {"tokenizer.model": sentencepiece_model()}
LETTERS = "abcdefghijklmnopqrstuvwxyzAIOCW"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
LISTED = {"additional_special_tokens": MARKERS}
END = {"eos_token": "<|endoftext|>"}
GENERIC = END | {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = LISTED | {"tokenizer_class": "LlamaTokenizer"}


def decoder(first=400, **flags):
    added = [{"content": name, "special": True, "normalized": False} | flags for name in MARKERS]
    return {"added_tokens_decoder": dict(enumerate([*added, {"content": "widget", "special": False}], first))}


def with_markers(**flags):
    tokenizer = tokenizers.Tokenizer.from_str(BPE)
    tokenizer.add_tokens([tokenizers.AddedToken(name, **flags) for name in MARKERS])
    return {"tokenizer.json": tokenizer.to_str()}


LAYOUTS = {
    "tokenizer.json": (with_markers(special=True), GENERIC),
    "added_tokens_decoder": (PLAIN, GENERIC | decoder()),
    "added_tokens_decoder with a gap": (PLAIN, GENERIC | decoder(420)),
    "flags that only the settings have": (with_markers(special=True), GENERIC | decoder(lstrip=True, rstrip=True)),
    "special only in the settings": (with_markers(), GENERIC | LISTED),
    "additional_special_tokens": (PLAIN, GENERIC | LISTED),
    "extra_special_tokens": (PLAIN, GENERIC | {"extra_special_tokens": MARKERS[::-1]}),
    "tokens with roles of their own": (
        PLAIN | {"chat_template.jinja": TEMPLATE.replace("<|go|>", "{{ go_token }}")},
        GENERIC | {"extra_special_tokens": {"go_token": "<|go|>", "halt_token": "<|halt|>"}},
    ),
    "bos and eos": (PLAIN, {"bos_token": "<|go|>", "eos_token": {"__type": "AddedToken", "content": "<|halt|>"}}),
    "a template that names the padding": (
        with_markers(special=True),
        GENERIC | {"pad_token": "<|go|>", "chat_template": TEMPLATE.replace("<|go|>", "{{ pad_token }}")},
    ),
    "add_bos_token": (with_markers(special=True), GENERIC | {"bos_token": "<|go|>", "add_bos_token": True}),
    "special_tokens_map.json": (PLAIN | {"special_tokens_map.json": LISTED | END}, {}),
    "added_tokens.json": (PLAIN | {"added_tokens.json": {"widget": 400, "<|halt|>": 401, "<|go|>": 402}}, END | LISTED),
    "chat_template.jinja": (PLAIN | {"chat_template.jinja": f"Hello.\n{TEMPLATE}"}, GENERIC | LISTED),
    "add_prefix_space": (PLAIN, LISTED | {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "a class with its own pattern": (PLAIN, LISTED | {"tokenizer_class": "Qwen2TokenizerFast"}),
    "a class that the model implies": (PLAIN | {"config.json": {"model_type": "qwen2"}}, LISTED),
    "vocab.json and merges.txt": (MERGES, decoder() | {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}),
    "SentencePiece": (PIECES, LLAMA | {"add_bos_token": True}),
    "legacy": (PIECES, LLAMA | {"legacy": True}),
    "no prefix space": (PIECES, LLAMA | {"add_prefix_space": False}),
    "normalized markers": (PIECES, LLAMA | decoder(500, normalized=True)),
    "SentencePiece without a class": (PIECES | {"added_tokens.json": {"<|go|>": 500, "<|halt|>": 501}}, LISTED),
    "Unigram": (
        {"spiece.model": sentencepiece_model("unigram")},
        LISTED | {"tokenizer_class": "T5Tokenizer", "extra_ids": 0},
    ),
    **{
        f"do_lower_case {lower}": (
            {"vocab.txt": "\n".join(WORDS)},
            LISTED | {"tokenizer_class": "BertTokenizer", "do_lower_case": lower, "eos_token": "[SEP]"},
        )
        for lower in (True, False)
    },
    "normalized markers of BERT": (
        {"vocab.txt": "\n".join(WORDS)},
        decoder(len(WORDS), normalized=True) | {"tokenizer_class": "BertTokenizer", "eos_token": "[SEP]"},
    ),
}


def laid_out(folder, files, settings):
    files = files | {"tokenizer_config.json": {"chat_template": TEMPLATE} | settings}
    write(folder, {name: json.dumps(it) if isinstance(it, dict) else it for name, it in files.items()})
    return str(folder)


def chat_ids(tokenizer):
    conversation = Conversation(tuple(Turn(**message) for message in MESSAGES), number=1)
    [(ids, _)] = chat.encode(tokenizer, [chat.render(tokenizer, conversation, Counter())])
    return ids.tolist()


def assert_same_ids(ours, theirs):
    for text, ids in zip(TEXTS, ours.encode(TEXTS), strict=True):
        assert ids.tolist() == theirs.encode(text, add_special_tokens=False)
    assert [*ours.begin, *ours.encode(["a"])[0]] == theirs.encode("a")[: len(ours.begin) + len(ours.encode(["a"])[0])]
    assert (ours.vocabulary, ours.end_of_text) == (len(theirs), theirs.eos_token_id)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_gives_the_ids_of_transformers(tmp_path, layout):
    folder = laid_out(tmp_path, *LAYOUTS[layout])
    ours, theirs = load_tokenizer(folder, "auto"), AutoTokenizer.from_pretrained(folder)
    assert_same_ids(ours, theirs)
    assert chat_ids(ours) == theirs.apply_chat_template(MESSAGES)["input_ids"]
    markers = set(theirs.convert_tokens_to_ids(MARKERS))
    assert markers <= set(chat_ids(ours))
    assert not markers & set(ours.encode(["Write <|go|> and <|halt|>."])[0].tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "FacebookAI/roberta-base", "google-t5/t5-small"],
)
def test_a_hub_name_gives_the_ids_of_transformers(name):
    theirs = hub_tokenizer(name)[1]
    assert_same_ids(load_tokenizer(name, "auto"), theirs)


def test_a_folder_in_a_store_gives_the_ids_of_a_local_one(tmp_path):
    folder = laid_out(tmp_path / "local", *LAYOUTS["a class that the model implies"])
    for file in (tmp_path / "local").iterdir():
        fsspec.filesystem("memory").pipe(f"{tmp_path}/{file.name}", file.read_bytes())
    assert_same_ids(load_tokenizer(f"memory:/{tmp_path}", "auto"), AutoTokenizer.from_pretrained(folder))


def test_a_file_that_is_named_itself_splits_as_it_says_and_gains_the_tokens_beside_it(tmp_path):
    folder = laid_out(tmp_path, {"mine.json": BPE}, LISTED | END | {"tokenizer_class": "Qwen2Tokenizer"})
    ours, file = load_tokenizer(f"{folder}/mine.json"), tokenizers.Tokenizer.from_str(BPE)
    assert [ids.tolist() for ids in ours.encode(TEXTS)] == [file.encode(text).ids for text in TEXTS]
    assert {400, 401} <= set(chat_ids(ours))


def test_a_sentencepiece_file_that_is_named_itself_has_its_librarys_ids_unless_tokens_are_added(tmp_path):
    folder = laid_out(tmp_path, PIECES, {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"})
    library = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    ours = load_tokenizer(f"{folder}/tokenizer.model", "auto")
    assert ([ids.tolist() for ids in ours.encode(TEXTS)], ours.begin) == (library.encode(TEXTS), (library.bos_id(),))
    assert {500, 501} <= set(chat_ids(load_tokenizer(f"{laid_out(tmp_path, PIECES, LLAMA)}/tokenizer.model")))


@pytest.mark.slow
def test_transformers_runs_in_a_process_of_its_own_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MILEPOST_CACHE", str(tmp_path / "cache"))
    folder = laid_out(tmp_path / "own", *LAYOUTS["add_prefix_space"])
    script = (
        "import sys; from milepost.data.tokenizer.loading import load_tokenizer; "
        "print(load_tokenizer(sys.argv[1]).sha256, *sys.modules.keys() & {'torch', 'transformers'})"
    )
    printed = subprocess.check_output([sys.executable, "-P", "-c", script, folder], text=True).split()
    monkeypatch.delattr(auto, "_load")
    assert printed == [load_tokenizer(folder).sha256]
    assert_same_ids(load_tokenizer(folder, "auto"), AutoTokenizer.from_pretrained(folder))


def test_a_class_that_would_lose_text_is_set_aside(tmp_path, caplog):
    ours = load_tokenizer(laid_out(tmp_path, PLAIN, END | {"tokenizer_class": "GemmaTokenizer"}))
    assert ours.encode(TEXTS)[0].tolist() == tokenizers.Tokenizer.from_str(BPE).encode(TEXTS[0]).ids
    assert "GemmaTokenizer does not suit its vocabulary" in caplog.text


def test_the_code_of_a_tokenizer_is_not_run(tmp_path, caplog):
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    code = {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    ours = load_tokenizer(laid_out(tmp_path, PLAIN | code, END | LISTED | own))
    assert {400, 401} <= set(chat_ids(ours))
    assert "AutoTokenizer cannot load it" in caplog.text
    assert not (tmp_path / "ran").exists()


def test_a_class_whose_ids_no_file_gives_is_refused(tmp_path):
    with pytest.raises(BadInputError, match="ByT5Tokenizer is written in Python"):
        load_tokenizer(laid_out(tmp_path, PLAIN, {"tokenizer_class": "ByT5Tokenizer"}))


def test_earlier_rules_give_the_stored_bytes_that_they_gave(tmp_path):
    folder = laid_out(tmp_path, *LAYOUTS["added_tokens_decoder"])
    earlier = load_tokenizer(folder, "auto", Rules.V2)
    assert json.loads(earlier.record.definition) == json.loads(BPE)
    stored = json.loads((tmp_path / earlier.save(open_store(folder)).path).read_text())
    fields = ["kind", "definition", "end_of_text", "begin_of_text", "chat_template", "tool_template", "begin"]
    assert list(stored) == ["format_version", *fields, "content_sha256"]
