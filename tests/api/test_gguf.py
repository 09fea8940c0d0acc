"""GGUF exports, read by the `gguf` library and run by llama.cpp."""

import sys
from contextlib import contextmanager, suppress

import gguf
import httpx
import pytest
import torch

from milepost import api
from milepost.tasks.inference import load_checkpoint
from support.families import continuing, publish
from support.formats import jsonl, write
from support.processes import Command, wait_until
from support.runs import DOCUMENTS, write_config
from support.servers import free_port
from support.stores import require
from support.templates import TEMPLATES, write_tokenizer
from support.vocabularies import sentencepiece_model

TEXT = "It's 12345 o'clock,  naïve 漢字 🙂\n\n\tdef f(x):  return  9"
PROMPT = "The class is"


@contextmanager
def llama_server(model):
    """llama.cpp's other programs print from a thread that they do not wait for, so under load they lose text."""
    require("llama-server")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1, "--ctx-size", 256]
    options = ["--host", "127.0.0.1", "--port", port := free_port(), "--parallel", 1, "--offline", "--no-warmup"]
    server = Command(["llama-server", "--model", model, *exact, *options], model.with_suffix(".log"))

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            wait_until(is_ready, explain=lambda: server.log)
            yield lambda path, **request: client.post(path, json=request).raise_for_status().json()
    finally:
        server.kill()


def assert_same_in_llama_cpp(run, file, prompt=PROMPT):
    tokenizer = load_checkpoint(str(run)).tokenizer
    with llama_server(file) as ask:
        for text in (TEXT, DOCUMENTS[0]):
            ids = ask("/tokenize", content=text, add_special=True)["tokens"]
            assert ids == [*tokenizer.begin, *tokenizer.encode([text])[0].tolist()]
        theirs = ask("/completion", prompt=prompt, temperature=0, n_predict=16)["content"]
    ours = api.sample(run, prompt, max_tokens=16, temperature=0)
    assert ours.strip()
    assert theirs == ours


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer": {"vocab_size": 600}},
        {"tokenizer": "bytes", "model.qk_norm": False, "model.tie_embeddings": True, "model.head_dim": 8},
        {
            "tokenizer": "tokenizer.model",
            "data.bos": True,
            "model.qk_norm": False,
            "model.rope_scaling": {"factor": 8, "original_max_position_embeddings": 16},
        },
    ],
    ids=["our BPE", "bytes", "SentencePiece"],
)
def test_llama_cpp_gives_our_ids_and_our_greedy_text(quick, tmp_path, settings):
    write(tmp_path, {"tokenizer.model": sentencepiece_model()})
    api.train(config := write_config(tmp_path, settings | {"train.steps": 150, "train.seq_len": 64}))
    api.export(config, file := tmp_path / "model.gguf")
    assert_same_in_llama_cpp(config, file)


@pytest.mark.slow
def test_smollm2_is_the_same_in_llama_cpp(quick, tmp_path):
    config = continuing(tmp_path, "HuggingFaceTB/SmolLM2-135M", {"train.steps": 1, "train.batch_tokens": 32})
    api.train(config)
    api.export(config, file := tmp_path / "model.gguf")
    assert_same_in_llama_cpp(config, file, "The capital of France is")


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 0), ("float16", 1e-3), ("bfloat16", 4e-3), ("q8_0", 1e-2)]
)
def test_each_type_holds_the_weights_with_the_template_and_the_stop_ids(cli, tmp_path, dtype, tolerance):
    write_tokenizer(tmp_path / "own")
    write(tmp_path, {"chats.jsonl": jsonl([{"prompt": "Why?", "completion": "So."}] * 9)})
    api.train(config := write_config(tmp_path, {"data.train": "chats.jsonl", "train.steps": 2}, tokenizer="own"))
    assert cli("export", config, tmp_path / "a.gguf", "--dtype", dtype, "--json").json["files"] == ["a.gguf"]
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    [head] = (tensor for tensor in reader.tensors if tensor.name == "output.weight")
    assert head.tensor_type.name == {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}[dtype]
    expected = load_checkpoint(str(config)).model.weights["head.weight"][:500]
    found = torch.tensor(gguf.dequantize(head.data, head.tensor_type))
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
    names = ["chat_template", "ggml.eos_token_id", "ggml.eot_token_id", "ggml.add_bos_token"]
    assert [reader.fields[f"tokenizer.{name}"].contents() for name in names] == [TEMPLATES["turns"], 2, 4, True]
    other_type = "float16" if dtype == "float32" else "float32"
    assert cli("export", config, tmp_path / "a.gguf", "--dtype", other_type).code == 2


def test_what_has_no_gguf_is_refused_with_the_way_that_works(cli, tmp_path, monkeypatch):
    publish(tmp_path / "source", "gpt2")
    write_tokenizer(tmp_path / "pieces", family="unigram")
    configs = {
        "convert_hf_to_gguf.py": continuing(tmp_path / "wrapped", tmp_path / "source"),
        "model.attention_gate": write_config(tmp_path / "gated", {"model.attention_gate": True}),
        "model.short_conv": write_config(tmp_path / "conv", {"model.short_conv": True}),
        "model.value_embeddings": write_config(tmp_path / "values", {"model.value_embeddings": True}),
        "split text": write_config(tmp_path, tokenizer="pieces"),
    }
    for message, config in configs.items():
        api.train(config, stop_after_steps=1)
        result = cli("export", config, tmp_path / "out/a.gguf")
        assert (result.code, message in result.err) == (2, True)
    assert ".gguf" in cli("export", config, tmp_path / "out/a", "--dtype", "q8_0").err
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "`gguf` extra" in cli("export", config, tmp_path / "out/a.gguf").err
    assert not list((tmp_path / "out").iterdir())
