"""Short convolutions and value embeddings, in the network itself."""

import pytest
import torch
import torch.nn.functional as F

from milepost.model.network.transformer import ShortConv
from support.networks import random_batch, trainer_for
from support.runs import FAST

IDS = torch.from_numpy(random_batch(rows=2, seq_len=15)[0])


@pytest.fixture(params=[["model.short_conv"], ["model.value_embeddings"], list(FAST)], ids=["conv", "values", "both"])
def model(request):
    return trainer_for(dict.fromkeys(request.param, True)).model


def test_the_convolution_equals_torchs_own():
    torch.manual_seed(0)
    conv, x = ShortConv(8), torch.randn(2, 10, 8)
    torch.nn.init.normal_(conv.weight)
    expected = x + F.conv1d(F.pad(x.mT, (2, 0)), conv.weight.view(3, 8).T[:, None], groups=8).mT
    torch.testing.assert_close(conv(x, None, None), expected)


@pytest.mark.parametrize("position", [1, 2, 9, 15])
def test_no_position_sees_a_later_token(model, position):
    changed = IDS.clone()
    changed[:, position] += 1
    before, after = model.logits(IDS), model.logits(changed % 96)
    assert before[:, :position].equal(after[:, :position])
    assert not torch.allclose(before[:, position], after[:, position], atol=1e-3)


def test_isolated_documents_give_the_logits_that_each_has_alone(model):
    network, lengths = model.network.module, [6, 1, 2, 7]
    documents = torch.arange(4).repeat_interleave(torch.tensor(lengths)).expand(2, -1)
    alone = torch.cat([network(document) for document in IDS.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(network(IDS, documents=documents), alone, atol=2e-4, rtol=0)


@pytest.mark.parametrize("prompt", [1, 2, 5])
def test_the_cache_gives_the_logits_of_a_full_pass(model, prompt):
    caches = model.network.new_caches(16)
    cached = [model.logits(ids, caches=caches) for ids in IDS.split([prompt, *[1] * (16 - prompt)], dim=1)]
    torch.testing.assert_close(torch.cat(cached, dim=1), model.logits(IDS)[:, prompt - 1 :], atol=2e-4, rtol=0)


def test_a_new_convolution_leaves_the_network_as_it_is():
    plain, with_conv = (trainer_for({"model.short_conv": on, "model.zero_init_outputs": False}) for on in (False, True))
    for trainer in (plain, with_conv):
        trainer.initialise()
    assert with_conv.model.logits(IDS).equal(plain.model.logits(IDS))


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_moves_every_weight_and_muon_gets_no_new_one(tied):
    trainer = trainer_for(FAST | {"model.tie_embeddings": tied})
    before = {name: weight.clone() for name, weight in trainer.model.weights.items()}
    trainer.step(1, 10, *random_batch())()
    assert not [name for name, weight in trainer.model.weights.items() if weight.equal(before[name])]
    added = before.keys() - trainer_for({"model.tie_embeddings": tied}).model.weights.keys()
    assert sorted(trainer.model.network.roles()[name] for name in added) == ["embedding"] * 2 + ["vectors"] * 6


def test_the_taps_count_as_operations_and_the_tables_only_as_parameters():
    stock, fast = (trainer_for(settings).model.network for settings in ({}, FAST))
    taps, tables, mixes = 2 * 2 * 3 * 32, 2 * 96 * 16, 2 * 32
    assert fast.flops_per_token(32) - stock.flops_per_token(32) == 6 * taps
    assert fast.parameter_count - stock.parameter_count == taps + tables + mixes
