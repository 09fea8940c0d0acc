"""From a published model, through training on conversations, to `chat` and an export."""

import io
import json
import shutil
from pathlib import Path

import pytest
import transformers

from milepost import api
from support.families import continuing, publish
from support.formats import jsonl, write
from support.runs import write_config
from support.templates import write_tokenizer

COLOURS = {"grass": "Green.", "snow": "Wh漢te.", "coal": "Black."}
CHATS = {"data.train": "chats.jsonl", "data.validation": 0, "train.seq_len": 64, "train.batch_tokens": 256}


def write_chats(folder):
    write(folder, {"chats.jsonl": jsonl([{"prompt": it, "completion": text} for it, text in COLOURS.items()] * 20)})


def read(folder, name):
    return json.loads((Path(folder) / name).read_text())


def their_answer(folder, messages, tokens=20):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
    stops = model.generation_config.eos_token_id
    return tokenizer.decode(
        [token for token in written if token not in (stops if isinstance(stops, list) else [stops])]
    )


@pytest.mark.parametrize("tokenizer", ["own", "bytes"])
@pytest.mark.slow
def test_a_model_that_we_trained_answers_and_stops_here_and_in_transformers(cli, tmp_path, monkeypatch, tokenizer):
    write_chats(tmp_path)
    write_tokenizer(tmp_path / "own")
    api.train(config := write_config(tmp_path, CHATS | {"train.steps": 150}, tokenizer=tokenizer))
    assert cli("chat", config, "--message", "snow", "--temperature", 0).out == "Wh漢te.\n"
    assert "".join(pieces := list(api.chat(config, temperature=0).stream("snow"))) == "Wh漢te."
    assert len(pieces) > 1
    api.export(config, tmp_path / "out")
    assert their_answer(tmp_path / "out", [{"role": "user", "content": "coal"}]).strip() == "Black."

    monkeypatch.setattr("sys.stdin", io.StringIO("grass\n\nsnow\n"))
    messages = cli("chat", config, "--json", "--temperature", 0).json["messages"]
    assert [message["content"] for message in messages[:3]] == ["grass", "Green.", "snow"]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.slow
def test_a_conversation_has_its_history_and_says_what_generate_says(quick, tmp_path, family):
    publish(source := tmp_path / "source", family, vocab_size=500)
    write(source, {"generation_config.json": json.dumps({"eos_token_id": [2, 4], "repetition_penalty": 1.3})})
    api.train(config := continuing(tmp_path, source, {"train.steps": 1}))
    api.export(config, tmp_path / "out")
    conversation = api.chat(config, system="Be brief.", max_tokens=20, temperature=0)
    for message in ("What is a class?", "And why?"):
        said = conversation.say(message)
        assert said == their_answer(tmp_path / "out", conversation.messages[:-1]).lstrip(" ")
    assert [message["role"] for message in conversation.messages] == ["system", *["user", "assistant"] * 2]


def test_the_oldest_exchanges_give_way_and_a_message_beyond_the_context_is_refused(quick, tmp_path, caplog):
    api.train(config := write_config(tmp_path, {"train.steps": 1, "train.seq_len": 64}))
    conversation = api.chat(config, max_tokens=8)
    with caplog.at_level("INFO"):
        conversation.say("First of all.")
        conversation.say("And second.")
    assert "no longer sees the first 1 exchange" in caplog.text
    with pytest.raises(api.BadInputError, match="context is 64"):
        conversation.say("Long. " * 20)
    assert len(conversation.messages) == 4


def test_an_export_keeps_what_training_did_not_change_also_through_other_runs(quick, tmp_path):
    publish(source := tmp_path / "source", "llama", max_position_embeddings=8192, eos_token_id=[2, 5])
    write(source, {"generation_config.json": json.dumps({"eos_token_id": [2, 5], "bos_token_id": 1, "top_k": 7})})
    templates = [{"name": "default", "template": "{{ messages }}"}, {"name": "tool_use", "template": "{{ tools }}"}]
    write_tokenizer(source, templates, pad_token="<unk>", padding_side="left", model_max_length=8192)
    api.train(continuing(tmp_path / "first", source))
    api.train(continuing(tmp_path / "second", tmp_path / "first/run"))
    api.branch(tmp_path / "second/run", tmp_path / "third")
    for folder in ("first", "second"):
        shutil.rmtree(tmp_path / folder)
    api.export(tmp_path / "third", out := tmp_path / "out")
    assert read(out, "config.json") == read(source, "config.json") | {"vocab_size": 500}  # The rest was padding.
    assert read(out, "generation_config.json") == read(source, "generation_config.json")
    assert read(out, "tokenizer_config.json").items() >= read(source, "tokenizer_config.json").items()
    assert transformers.AutoTokenizer.from_pretrained(out)("a").input_ids[0] == 1


def test_an_export_has_what_training_did_change(quick, tmp_path):
    publish(source := tmp_path / "source", "llama", max_position_embeddings=32)
    write_chats(tmp_path)
    api.train(config := continuing(tmp_path, source, CHATS | {"data.bos": False}), {"model.rope_theta": 500})
    api.export(config, out := tmp_path / "out", dtype="bfloat16")
    exported = transformers.AutoConfig.from_pretrained(out)
    assert (exported.max_position_embeddings, exported.rope_parameters["rope_theta"]) == (64, 500)
    assert (read(out, "config.json")["dtype"], read(out, "generation_config.json")["eos_token_id"]) == (
        "bfloat16",
        [2, 4],
    )
    assert 1 not in transformers.AutoTokenizer.from_pretrained(out)("a").input_ids


def test_a_released_run_exports_and_chats(quick, tmp_path):
    run = Path(__file__).parents[1] / "fixtures/release-d87e25e/mixture/run"
    api.export(run, out := tmp_path / "out")
    assert read(out, "generation_config.json") == dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 256)
    said = api.chat(run, max_tokens=5, temperature=0).say("The field")
    assert said == their_answer(out, [{"role": "user", "content": "The field"}], 5).lstrip(" ")


def test_an_export_is_told_from_a_run(cli, tmp_path):
    publish(tmp_path / "exported", "llama")
    result = cli("chat", tmp_path / "exported", "--message", "Hello")
    assert (result.code, "a model in Hugging Face's format" in result.err) == (2, True)
