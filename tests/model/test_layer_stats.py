"""The statistics of each layer: their values, and that taking them changes nothing."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from milepost.core.config import Config
from milepost.core.config.loading import merge, nest
from milepost.model.network.attention import largest_logit
from milepost.model.training import layer_stats
from support.networks import (
    CPU_FAST_PATHS,
    VOCABULARY,
    random_batch,
    trainer_for,
    transformers_twin,
    with_machine,
    without_a_compiler,
)
from support.runs import FAST, TINY

ALWAYS = {"log.layers_every_steps": 1}
ROUTED = {"model.factory": "net.py:build", "model.options": {"width": 16, "layers": 2, "heads": 2, "experts": 2}}
ROUTED_SOURCE = (Path(__file__).parents[2] / "examples/routed_ffn.py").read_bytes()
GPT2 = {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}

ODD_SOURCE = b"""
import torch
from torch import nn

class Counting(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.blocks = 3
        self.embedding, self.mix = nn.Embedding(vocab_size, 8), nn.Linear(8, 8)
        self.head, self.positions = nn.Linear(8, vocab_size), nn.Parameter(torch.zeros(32, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.head(self.mix(self.embedding(ids) + self.positions) + self.calls.sin())

class TrainingOnly(Counting):
    def forward(self, ids):
        assert self.training, "not outside training"
        return super().forward(ids)
"""


def measure(trainer, batch=None):
    return trainer.step(1, 100, *(batch or random_batch()))().layers


def norm_of(tensors):
    return float(torch.cat([tensor.detach().flatten() for tensor in tensors]).norm())


@pytest.mark.slow
def test_the_figures_are_those_of_the_same_model_in_transformers(monkeypatch):
    from transformers.models.qwen3 import modeling_qwen3

    trainer = trainer_for(ALWAYS | {"hardware.micro_batch_rows": 2})
    batch = random_batch()
    rows, targets, _ = map(torch.from_numpy, batch)
    before = transformers_twin(trainer)
    F.cross_entropy(before(rows[:, :-1]).logits.flatten(0, 1), targets.flatten()).backward()
    stats = measure(trainer, batch)
    after = transformers_twin(trainer)

    def by_layer(twin):
        last = [twin.model.norm.weight, twin.lm_head.weight]
        return [[twin.model.embed_tokens.weight], *(list(block.parameters()) for block in twin.model.layers), last]

    assert stats.names == ("embedding", "block 0", "block 1", "head")
    assert stats.weight_norm == pytest.approx([norm_of(layer) for layer in by_layer(before)], rel=1e-3)
    gradients = [norm_of(weight.grad for weight in layer) for layer in by_layer(before)]
    assert stats.grad_norm == pytest.approx(gradients, rel=1e-3)
    updates = [norm_of(map(torch.sub, old, new)) for old, new in zip(by_layer(before), by_layer(after), strict=True)]
    assert stats.update_norm == pytest.approx(updates, rel=1e-3)

    largest, attend = [], modeling_qwen3.eager_attention_forward

    def noting(module, query, key, *rest, scaling, **options):
        scores = query @ modeling_qwen3.repeat_kv(key, module.num_key_value_groups).mT * scaling
        largest.append(float(scores.tril().abs().max()))
        return attend(module, query, key, *rest, scaling=scaling, **options)

    monkeypatch.setattr(modeling_qwen3, "eager_attention_forward", noting)
    after.set_attn_implementation("eager")
    outputs = []
    for module in (after.model.embed_tokens, *after.model.layers, after.lm_head):
        module.register_forward_hook(lambda _, __, output: outputs.append(output))
    with torch.no_grad():
        logits = after(rows[:1, :-1]).logits
    assert stats.activation_rms == pytest.approx([float(each.square().mean().sqrt()) for each in outputs], rel=1e-3)
    assert stats.max_attention_logit == (None, *(pytest.approx(value, rel=1e-3) for value in largest), None)
    assert stats.max_output_logit == pytest.approx(float(logits.abs().max()), rel=1e-3)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_large_update_is_estimated_to_within_a_few_percent(optimizer):
    shape = {"layers": 1, "hidden": 128, "ffn": 512, "vocab_size": 2048}
    trainer = trainer_for(ALWAYS | {"model": shape, "train.optimizer.name": optimizer})
    before = {name: weight.detach().clone() for name, weight in trainer.model.weights.items()}
    stats = measure(trainer)
    moved = {name: weight - before[name] for name, weight in trainer.model.weights.items()}
    starts = ("embedding", "blocks", ("norm", "head"))
    exact = [norm_of(update for name, update in moved.items() if name.startswith(start)) for start in starts]
    assert stats.update_norm == pytest.approx(exact, rel=0.03)


def test_the_largest_logit_of_a_long_row_leaves_out_later_keys():
    q, k = torch.zeros(1, 4, 300, 4), torch.zeros(1, 2, 300, 4)
    q[0, 3, 200, 0] = 2
    k[0, 1, 200, 0] = -5
    k[0, 1, 201, 0] = 100
    k[0, 0, 100, 0] = 100  # The first two heads of queries have this key.
    assert largest_logit(q, k) == 2 * 5 / math.sqrt(4)


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({"train.ffn_dropout": 0.2, "hardware.micro_batch_rows": 1}, None),
        ({"train.optimizer.name": "adamw", "model.tie_embeddings": True, "hardware.precision": "fp16"}, None),
        (FAST | {"hardware.precision": "bf16", "data.isolate_documents": True, "model.attention_softcap": 1}, None),
        pytest.param({"hardware.activation_checkpointing": True}, None, marks=pytest.mark.slow),
        pytest.param({"model.transformers": GPT2}, None, marks=pytest.mark.slow),
        (ROUTED, ROUTED_SOURCE),
        ({"model.factory": "net.py:Counting"}, ODD_SOURCE),
    ],
    ids=["dropout", "AdamW in fp16", "fast paths", "checkpointing", "transformers", "routed", "changing buffer"],
)
def test_measuring_changes_no_bit_and_every_kind_of_network_is_measured(settings, source):
    trainers = [trainer_for(settings | {"log.layers_every_steps": every}, source) for every in ("off", 1)]
    if "model.short_conv" in settings:
        trainers = [with_machine(trainer, fast_paths=CPU_FAST_PATHS) for trainer in trainers]
    for trainer in trainers:
        trainer.step_state = trainer.step_state.replace(loss_scale=64.0)
    for step in range(1, 4):
        with without_a_compiler():
            plain, measured = (trainer.step(step, 100, *random_batch(seed=step))() for trainer in trainers)
        assert plain == measured._replace(layers=None)
    torch.testing.assert_close(trainers[0].model.weights, trainers[1].model.weights, rtol=0, atol=0)

    stats = measured.layers
    assert min(*stats.weight_norm, *stats.update_norm, stats.max_output_logit) > 0
    if source == ODD_SOURCE:
        assert stats.names == ("embedding", "body", "head")
    else:
        assert min(*stats.activation_rms, *stats.max_attention_logit[1:-1]) > 0
        assert max(stats.max_attention_logit[1:-1]) <= settings.get("model.attention_softcap", math.inf)
    if not settings.keys() & {"model.tie_embeddings", "model.transformers"}:  # A tied matrix counts twice.
        assert math.hypot(*stats.grad_norm) == pytest.approx(measured.grad_norm, rel=1e-3)


def test_under_fp16_the_gradients_are_without_the_loss_scale():
    half = trainer_for(ALWAYS | {"hardware.precision": "fp16"})
    half.step_state = half.step_state.replace(loss_scale=64.0)
    assert measure(half).grad_norm == pytest.approx(measure(trainer_for(ALWAYS)).grad_norm, rel=0.02)


def test_a_network_that_fails_when_it_is_probed_trains_on_with_its_norms(caplog):
    trainer = trainer_for(ALWAYS | {"model.factory": "net.py:TrainingOnly"}, ODD_SOURCE)
    for _ in range(2):
        stats = measure(trainer)
    assert min(stats.update_norm) > 0
    assert (stats.activation_rms, stats.max_output_logit) == ((None,) * 3, None)
    assert caplog.text.count("not outside training") == 1


def test_weights_that_are_not_finite_show_as_such():
    trainer = trainer_for(ALWAYS)
    trainer.model.weights["blocks.1.ffn.down.weight"].data[0, 0] = math.nan
    stats = measure(trainer)
    assert [math.isnan(value) for value in stats.weight_norm] == [False, False, True, False]
    assert [math.isnan(value) for value in stats.activation_rms] == [False, False, True, True]


@pytest.mark.parametrize(
    ("setting", "counts"), [("auto", [30, 210, 5660]), (100, [3, 50, 10_000]), ("off", [0, 0, 0]), (False, [0, 0, 0])]
)
def test_a_short_run_is_measured_often_and_a_long_one_seldom(setting, counts):
    config = Config.model_validate(merge(TINY, nest({"log.layers_every_steps": setting})))
    machine = trainer_for().machine
    steps = [step for step in range(10, 10**6 + 1, 10) if layer_stats.is_measured(step, config, machine)]
    assert [sum(step <= last for step in steps) for last in (300, 5000, 10**6)] == counts
