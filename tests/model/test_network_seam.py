"""What every kind of network must do. A new kind adds its settings to EXAMPLES."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from milepost.core.errors import BadInputError
from milepost.core.records import FAST_PATHS, Sampling
from milepost.model.network.build import NETWORKS, build_network
from milepost.model.training.state import load_state
from support.families import config_of
from support.networks import generated, gradients_of, random_batch, trainer_for, without_a_compiler

ROUTED = {"factory": "routed_ffn.py:build", "options": {"width": 16, "layers": 1, "heads": 2, "experts": 2}}
EXAMPLES = {
    "BuiltInNetwork": ({}, None),
    "WrappedNetwork": ({"model.transformers": config_of("qwen2", vocab_size=96).to_diff_dict()}, None),
    "CustomNetwork": (
        {f"model.{key}": value for key, value in ROUTED.items()},
        (Path(__file__).parents[2] / "examples/routed_ffn.py").read_bytes(),
    ),
}


@pytest.fixture(params=NETWORKS, ids=lambda kind: kind.__name__)
def example(request):
    return EXAMPLES[request.param.__name__]


@pytest.fixture
def model(example):
    return trainer_for(*example).model


def test_the_loss_is_the_summed_cross_entropy_of_the_logits(model):
    rows, targets, _ = map(torch.from_numpy, random_batch(masked=True))
    expected = F.cross_entropy(model.logits(rows[:, :-1]).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(model.network(rows[:, :-1], targets)[0], expected)


def test_with_every_fast_path_that_it_takes_a_step_has_the_plain_gradients(example):
    settings, source = example
    batch = random_batch(masked=True)
    with without_a_compiler():
        fast = trainer_for(settings | {"hardware.compile": True, "hardware.fast_paths": FAST_PATHS}, source)
        found = gradients_of(fast, batch)
    assert "compiled_update" in fast.machine.fast_paths
    torch.testing.assert_close(found, gradients_of(trainer_for(settings, source), batch), atol=1e-5, rtol=1e-4)


def test_generation_gives_the_likeliest_token_of_a_full_pass(model):
    ids = [5, 9, 2]
    for token in generated(model, ids[:], Sampling(max_tokens=8, temperature=0), context=32):
        assert token == model.logits(torch.tensor([ids]))[0, -1].argmax()
        ids.append(token)


def test_every_weight_has_a_role_and_one_is_the_head(model):
    roles = model.network.roles()
    assert list(roles) == [name for name, _ in model.network.module.named_parameters()]
    assert list(roles.values()).count("head") == 1
    assert {id(block) for block in model.network.blocks} < {id(module) for module in model.network.modules()}


def test_the_meta_device_gives_the_cost_without_the_memory(example, model):
    built, planned = model.network, build_network(model.config, "meta", example[1])
    assert all(weight.is_meta for weight in planned.parameters())
    assert planned.parameter_count == sum(weight.numel() for weight in built.parameters())
    assert planned.flops_per_token(32) == built.flops_per_token(32)
    assert planned.activation_bytes_per_token(model.machine) == built.activation_bytes_per_token(model.machine) > 0


def test_the_seed_alone_decides_the_first_weights(example, model):
    def first_weights(seed):
        network = build_network(model.config.model_copy(update={"seed": seed}), "cpu", example[1])
        weights = dict(network.initial_weights() or network.module.named_parameters())
        return torch.cat([weight.flatten() for weight in weights.values()])

    assert first_weights(1).equal(first_weights(1))
    assert not first_weights(1).equal(first_weights(2))


def test_weights_come_back_from_their_foreign_names(model):
    network, before = model.network, {name: weight.clone() for name, weight in model.weights.items()}
    theirs = {}
    for name, parts in network.counterparts().items():
        theirs |= zip(parts, before[name].split([shape[0] for shape in parts.values()]), strict=True)
    load_state(model.weights, ((name, 0 * weight) for name, weight in before.items()))
    load_state(model.weights, network.from_foreign(theirs, "here"))
    torch.testing.assert_close(model.weights, before, atol=0, rtol=0)


def test_an_export_has_every_value_or_names_the_way_that_works(model):
    def export():
        weights = model.weights.items()
        return model.network.to_transformers(model.config.model, weights, context=32, end_of_text=0, dtype="float32")

    if model.config.model.factory:
        with pytest.raises(BadInputError, match="--raw"):
            export()
    else:
        assert sum(tensor.numel() for _, tensor in export()[1]) == model.network.parameter_count


def test_the_built_in_network_counts_its_operations_by_the_usual_formula():
    matrices = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 64) + 32 * 96
    assert trainer_for().model.network.flops_per_token(100) == 6 * matrices + 12 * 2 * 32 * 100


def test_a_factory_that_reads_its_tensors_is_measured_too():
    source = b"import torch\ndef build(vocab_size):\n    return torch.nn.Embedding(vocab_size, int(torch.tensor(96)))"
    assert trainer_for({"model.factory": "own.py:build"}, source).model.network.parameter_count == 96 * 96


def test_the_losses_of_the_tokens_are_the_cross_entropy_of_the_logits(model):
    batch = random_batch(masked=True)
    rows, targets, _ = map(torch.from_numpy, batch)
    expected = F.cross_entropy(model.logits(rows[:, :-1]).transpose(1, 2), targets, reduction="none")
    torch.testing.assert_close(torch.from_numpy(model.token_losses(*batch)), expected)


@pytest.mark.parametrize("kind", ["BuiltInNetwork", "WrappedNetwork"])
def test_an_isolated_document_has_the_token_losses_that_it_would_have_alone(kind):
    model = trainer_for(EXAMPLES[kind][0] | {"data.isolate_documents": True}).model
    rows, targets, documents = random_batch()
    documents[:, 10:] = 1
    alone = model.logits(torch.from_numpy(rows[:, 10:-1])).transpose(1, 2)
    expected = F.cross_entropy(alone, torch.from_numpy(targets[:, 10:]), reduction="none")
    found = torch.from_numpy(model.token_losses(rows, targets, documents))
    torch.testing.assert_close(found[:, 10:], expected, atol=1e-4, rtol=1e-4)
