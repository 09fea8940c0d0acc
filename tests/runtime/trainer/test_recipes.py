import json
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from milepost import api
from milepost.core.config import Config, Model
from milepost.core.config.loading import merge, nest, parse_settings
from milepost.model.network.transformer import Transformer
from support.runs import DOCUMENTS, FAST, TINY, result_of, unbroken, write_config, write_jsonl

EXAMPLES = Path(__file__).parents[3] / "examples"
SHORT_CORPUS = DOCUMENTS[:12]


def example(name):
    return parse_settings((EXAMPLES / f"{name}.yaml").read_text(), name)


def parameters(settings):
    return sum(weight.numel() for weight in Transformer.empty(Model(**settings), "meta").parameters())


def test_the_examples_have_the_sizes_they_state():
    assert parameters(example("any-hardware-135m")["model"] | {"vocab_size": 49_152}) == 134_515_008  # SmolLM2's
    stage_1 = {"size": "small", "vocab_size": 32_768, "tie_embeddings": True, "qk_norm": False}
    assert parameters(stage_1) == example("longer-context-stage")["model"]["expected_parameters"]


SMALL = TINY["model"] | {"expected_parameters": None}
TEXT = {"data.train": "corpus.jsonl", "tokenizer": "bytes", "model": SMALL}
TOKENS = {"init_from": "first/run", "tokenizer": "bytes", "model.expected_parameters": None}
STEPS = {"train.steps": 12, "train.seq_len": 32, "train.schedule.warmup_steps": 2}


@pytest.mark.parametrize(
    ("name", "scaled_down"),
    [
        ("any-hardware-135m", TEXT | STEPS | {"data.validation": 0.05}),
        ("controlled-experiment", TEXT | {"train.words": 900, "train.seq_len": 16, "train.batch_tokens": 512}),
        ("masked-finetune-500m", TOKENS | STEPS),
        ("wsd-with-samples", TEXT | STEPS | {"evaluate.sample_tokens": 4, "data.validation": 0.2}),
        ("longer-context-stage", TOKENS | STEPS | {"train.seq_len": 64, "hardware.compile": False}),
        ("routed-ffn", STEPS | TEXT | {"model": {"options": {"width": 16, "layers": 1}}}),
    ],
)
@pytest.mark.slow
def test_each_example_runs_scaled_down_and_resumes_exactly(quick, tmp_path, name, scaled_down):
    Config.model_validate(example(name))
    write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS[:4])
    shutil.copy(EXAMPLES / "routed_ffn.py", tmp_path)
    if "init_from" in scaled_down:
        api.train(write_config(tmp_path / "first", {"train.steps": 3}))
        ids = np.frombuffer(" ".join(DOCUMENTS).encode(), np.uint8)
        (tmp_path / "tokens").mkdir()
        files = {"train": ids.astype("<u4"), "mask": (ids > 100).astype("u1"), "validation": ids[:500].astype("<u2")}
        for stem, array in (files | {"train-1": ids[500:].astype("<u2"), "train-2": ids[900:].astype("<u2")}).items():
            array.tofile(tmp_path / f"tokens/{stem}.bin")
    settings = merge(example(name), nest({"train.batch_tokens": 128, "hardware.device": "cpu"} | scaled_down))

    def config(run):
        path = tmp_path / f"{run}.json"
        path.write_text(json.dumps(settings | {"run": run}))
        return path

    assert api.train(config("whole")).reason == "complete"
    while api.train(config("cut"), stop_after_steps=5).reason == "bound":
        pass
    assert result_of(tmp_path / "cut") == result_of(tmp_path / "whole")
    assert api.status(tmp_path / "cut").validation_loss < 5.7
    assert api.status(tmp_path / "cut").health == ()


@pytest.fixture
def short(quick, tmp_path):
    """Trains on a corpus of a few steps an epoch."""
    write_jsonl(tmp_path / "corpus.jsonl", SHORT_CORPUS)

    def train(overrides, **options):
        api.train(write_config(tmp_path, {"data.validation": 0, "train.batch_tokens": 512} | overrides), **options)
        return tmp_path / "run"

    return train


def test_a_length_in_tokens_is_rounded_up(short):
    assert api.status(short({"train.tokens": 1025})).step == 3


@pytest.mark.slow
def test_exact_epochs_see_every_row_once_and_are_kept(short):
    run = short({"train.epochs": 3, "keep": {"last": 2, "epochs": True, "milestones": [0]}, "chunk.steps": 2})
    rows = (api.status(run).dataset.train_tokens - 1) // 32
    steps = -(-rows // 16)
    assert rows % 16
    epochs = [
        [tuple(row) for step in range(1, steps + 1) for row in api.batch(run, epoch * steps + step).rows]
        for epoch in range(3)
    ]
    assert len(set(epochs[0])) == len(epochs[0]) == rows
    assert Counter(epochs[0]) == Counter(epochs[1]) == Counter(epochs[2])
    assert api.status(run).tokens == 3 * rows * 32
    assert {0, steps, 2 * steps, 3 * steps} <= set(api.status(run).checkpoints)
    assert len(api.status(run).checkpoints) == 5


def test_a_budget_in_words_gives_that_many_epochs(short):
    words = sum(len(text.split()) for text in SHORT_CORPUS)
    last = list(api.metrics(short({"train.words": 2 * words})))[-1]
    assert last.epochs == 2
    assert last.words == pytest.approx(2 * words, rel=0.02)


def test_the_length_changes_by_epoch_while_tokens_a_step_stay(short):
    stages = [{"after_epochs": 1, "seq_len": 64}, {"after_epochs": 2, "seq_len": 16}]
    rows = list(api.metrics(short({"train.epochs": 3, "train.seq_len_schedule": stages})))
    assert {(np.ceil(row.epochs), row.seq_len) for row in rows} == {(1, 32), (2, 64), (3, 16)}
    assert {row.targets for row in rows if row.epochs % 1} == {512}


def test_token_milestones_are_kept(short):
    run = short({"train.steps": 9, "keep": {"last": 2, "token_milestones": [1025]}, "chunk.steps": 2})
    assert api.status(run).checkpoints == (3, 7, 9)


SCHEDULED = {
    "train.ffn_dropout": [0.0, 0.39],
    "train.seq_len_schedule": [{"after_steps": 15, "seq_len": 64}],
    "train.average": {"every_steps": 5, "last_ratio": 0.3},
}


@pytest.mark.slow
def test_dropout_the_length_schedule_and_the_average_resume_bitwise(quick, tmp_path):
    whole = write_config(tmp_path / "whole", SCHEDULED | {"keep.every_steps": 5})
    api.train(whole)
    cut = write_config(tmp_path / "cut", SCHEDULED)
    while api.train(cut, stop_after_steps=11).reason == "bound":
        pass
    assert result_of(cut) == result_of(whole)
    assert [row.dropout for row in api.metrics(cut)] == pytest.approx([step / 100 for step in range(40)])
    assert [row.seq_len for row in api.metrics(cut)] == [32] * 15 + [64] * 25
    without_dropout = unbroken(SCHEDULED | {"train.ffn_dropout": 0})
    assert result_of(cut)[1][0] == without_dropout[1][0]
    assert result_of(cut)[1][14] != without_dropout[1][14]

    def weights(run, which):
        folder = api.export(f"{tmp_path}/{run}/run@{which}", tmp_path / f"{run}-{which}", raw=True).folder
        return load_file(f"{folder}/model.safetensors")

    average, copies = weights("cut", "average"), [weights("whole", step) for step in (30, 35, 40)]
    torch.testing.assert_close(average, weights("whole", "average"), atol=0, rtol=0)
    torch.testing.assert_close(average, {name: sum(each[name] for each in copies) / 3 for name in average})
    with pytest.raises(api.BadInputError, match="no optimizer state"):
        api.rollback(f"{tmp_path}/cut/run@average")


@pytest.mark.slow
def test_activation_checkpointing_changes_nothing_even_with_dropout(quick):
    assert unbroken(SCHEDULED | {"hardware.activation_checkpointing": True}) == unbroken(SCHEDULED)


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        ({"model.expected_parameters": 1000}, 2, "has 39,136 parameters"),
        ({"hardware.max_memory_gb": 0.01}, 3, "hardware.max_memory_gb is 0.01"),
    ],
)
def test_a_broken_expectation_fails_the_run(cli, tmp_path, overrides, code, message):
    result = cli("train", config := write_config(tmp_path, overrides))
    assert (result.code, api.status(config).state) == (code, "failed")
    assert message in result.err


def test_changed_code_is_announced_and_on_request_refused(cli, tmp_path, monkeypatch):
    cli("train", config := write_config(tmp_path), "--stop-after-steps", 5)
    for module in ("milepost.model.training.hardware", "milepost.runtime.setup.trust"):
        monkeypatch.setattr(f"{module}.code_sha256", lambda: "edited")
    refusal = cli("train", config, "--set", "hardware.strict_code=true")
    way_on = re.search("with (--set .* 1)\\.", refusal.err)[1].split()
    assert refusal.code == 2
    assert "-> edited" in cli("train", config, *way_on, "--set", "chunk.steps=5").err
    assert cli("train", config, "--set", "hardware.strict_code=true").code == 0


@pytest.mark.slow
def test_a_run_continues_across_precisions(quick, tmp_path):
    config = write_config(tmp_path)
    for precision in ("fp32", "fp16", "bf16", "fp16", "fp32"):
        outcome = api.train(config, {"hardware.precision": precision}, stop_after_steps=8)
        assert outcome.status.machine.precision == precision
    assert [row[1] for row in result_of(config)[1]] == pytest.approx([row[1] for row in unbroken()[1]], abs=0.05)


def test_without_a_compiler_the_network_runs_uncompiled(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no compiler" in cli("train", config := write_config(tmp_path, {"hardware.compile": True})).err
    assert result_of(config) == unbroken()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.slow
def test_a_run_continues_across_compile_on_and_off_and_resumes_bitwise_under_it(quick, tmp_path):
    for name, cuts in (("whole", [20]), ("cut", [7, 13])):
        api.train(config := write_config(tmp_path / name), stop_after_steps=10)
        for steps in cuts:
            assert api.train(config, {"hardware.compile": True}, stop_after_steps=steps).status.machine.compile
        assert not api.train(config, {"hardware.compile": False}).status.machine.compile
    assert result_of(config) == result_of(tmp_path / "whole/run") != unbroken()
    assert [row[1] for row in result_of(config)[1]] == pytest.approx([row[1] for row in unbroken()[1]], abs=1e-3)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"])
@pytest.mark.slow
def test_the_fast_recipe_resumes_bitwise(quick, tmp_path, compiled):
    recipe = FAST | {"data.isolate_documents": True, "data.packing": "whole", "train.steps": 12, "train.seq_len": 128}
    for name, cuts in (("whole", [12]), ("cut", [5, 7])):
        config = write_config(tmp_path / name, recipe | {"hardware.compile": compiled})
        for steps in cuts:
            api.train(config, stop_after_steps=steps)
    assert result_of(config) == result_of(tmp_path / "whole/run")
    assert [row[1] for row in result_of(config)[1]] == pytest.approx([row[1] for row in unbroken(recipe)[1]], abs=1e-3)
