import copy
import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from milepost.core.config import Optimizer, Schedule
from milepost.core.records import RunningMoments, StepState
from milepost.model.training.muon import Muon
from milepost.model.training.optimizer import UPDATE_RULES
from milepost.model.training.schedule import lr_multiplier
from milepost.model.training.state import gathered, load_state, state_arrays
from milepost.model.training.step_guard import check_step, will_skip
from support.networks import in_transformers_names, random_batch, trainer_for, transformers_twin

ADAMW = {"train.optimizer": {"name": "adamw", "lr": 1e-3, "eps": 1e-4}, "train.schedule.warmup_steps": 0}
each_optimizer = pytest.mark.parametrize("name", UPDATE_RULES)


def step(trainer, batch, number=1):
    return trainer.step(number, 100, *batch)()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("micro_batch_rows", [1, 4])
def test_accumulation_equals_one_large_batch(micro_batch_rows, masked):
    sized = ADAMW | {"train.batch_tokens": 6 * 32}
    whole = trainer_for(sized | {"hardware.micro_batch_rows": 6})
    cut = trainer_for(sized | {"hardware.micro_batch_rows": micro_batch_rows})
    batch = random_batch(rows=6, masked=masked)
    assert step(cut, batch)[:4] == pytest.approx(step(whole, batch)[:4], rel=1e-5)
    # After one step, AdamW's first moment is the gradient times a constant.
    torch.testing.assert_close(cut.optimizer.state, whole.optimizer.state, atol=1e-8, rtol=1e-4)


def test_adamw_steps_equal_those_of_torch_on_transformers():
    trainer = trainer_for(ADAMW | {"train.schedule.name": "constant"})
    twin = transformers_twin(trainer)
    decayed = [weight for name, weight in twin.named_parameters() if "proj" in name]
    others = [weight for name, weight in twin.named_parameters() if "proj" not in name]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-4)
    for number in range(1, 4):
        batch = random_batch(seed=number)
        rows, targets, _ = map(torch.from_numpy, batch)
        F.cross_entropy(twin(rows[:, :-1]).logits.flatten(0, 1), targets.flatten()).backward()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert step(trainer, batch, number).grad_norm == pytest.approx(float(norm), rel=1e-5)
        assert norm > 1
    ours = in_transformers_names(trainer.model.weights, trainer.config.model)
    torch.testing.assert_close(ours, dict(twin.named_parameters()), atol=1e-6, rtol=0)


def test_muon_on_a_fused_matrix_follows_that_of_torch_on_its_parts():
    torch.manual_seed(0)
    fused = torch.zeros(40, 16)
    parts = [torch.zeros(32, 16), torch.zeros(8, 16)]
    settings, network = Optimizer(name="muon", momentum=0.95), SimpleNamespace(matrix_parts={"w": [32, 8]}.get)
    ours = Muon({"w": fused}, settings, network, trainer_for().machine)
    theirs = torch.optim.Muon(parts, lr=0.02, momentum=0.95, weight_decay=0.5)
    for _ in range(3):
        fused.grad = torch.randn(40, 16)
        parts[0].grad, parts[1].grad = fused.grad.clone().split([32, 8])
        ours.step(lr=0.02, weight_decay=0.5, grad_scale=torch.tensor(1.0), skip=torch.tensor(False))
        theirs.step()
    assert (fused - torch.cat(parts)).norm() < 0.03 * fused.norm()  # torch iterates in bf16


def test_a_batch_without_targets_changes_nothing():
    trainer, (rows, targets, documents) = trainer_for(), random_batch()
    assert step(trainer, (rows, targets * 0 - 100, documents)).skipped == "no targets"
    torch.testing.assert_close(trainer.model.weights, trainer_for().model.weights, atol=0, rtol=0)


def cosine(x):
    return (1 + math.cos(math.pi * x)) / 2


W, T, R, D = 10, 200, 0.1, 160


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"name": "constant"}, lambda s: 1),
        ({"name": "linear"}, lambda s: max(R, 1 - (s - W) / (T - W) * (1 - R))),
        ({"name": "cosine"}, lambda s: R + (1 - R) * cosine((s - W) / (T - W))),
        ({"decay_ratio": 0.2, "decay_shape": "cosine"}, lambda s: R + (1 - R) * cosine(max(0, s - D) / (T - D))),
        ({"decay_ratio": 0.9}, lambda s: 1 - (1 - R) * max(0, s - 20) / 180),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup_steps": W}, {"warmup_ratio": W / T}])
def test_each_schedule_equals_its_formula(settings, formula, warmup):
    schedule = Schedule(min_lr_ratio=R, **warmup, **settings)
    expected = [(s + 1) / W if s < W else formula(s) for s in range(T)]
    assert [lr_multiplier(schedule, s + 1, T) for s in range(T)] == pytest.approx(expected, abs=1e-12)


def after_steady_steps(train):
    state = StepState()
    for number in range(30):
        state, skipped = check_step(state, train, 3 + 0.1 * (number % 2), 1 + 0.1 * (number % 3), scaled=False)
        assert skipped is None
    return state


def test_spikes_are_skipped_only_on_request_and_a_huge_one_does_not_hide_the_next():
    train = trainer_for({"train.spike_sigmas": 6}).config.train
    state = after_steady_steps(train)
    after, skipped = check_step(state, train, 9e6, 1.0, scaled=False)
    assert (skipped, after.skipped_in_a_row, after.loss.count) == ("loss spike", 1, 31)
    assert check_step(after, train, 4.0, 1.0, scaled=False)[1] == "loss spike"
    assert check_step(state, train, 3.0, 50.0, scaled=False)[1] == "gradient spike"
    assert check_step(state, trainer_for().config.train, 9.0, 50.0, scaled=False)[1] is None


@pytest.mark.parametrize("sigmas", [2, 6])
@pytest.mark.parametrize("level", [3.6, 5, 5000])
def test_a_lasting_shift_costs_at_most_five_steps(sigmas, level):
    train = trainer_for({"train.spike_sigmas": sigmas}).config.train
    state, skips = after_steady_steps(train), []
    for number in range(60):
        loss = torch.tensor(level + 0.1 * (number % 2))
        on_device = bool(will_skip(state, train, loss, torch.tensor(1.1)))
        state, skipped = check_step(state, train, float(loss), 1.1, scaled=False)
        assert bool(skipped) == on_device
        skips.append(on_device)
    assert skips[0]
    assert not any(skips[5:])


def test_the_device_and_the_host_agree_on_every_skip_even_at_the_limit():
    train, recent = trainer_for({"train.spike_sigmas": 6}).config.train, RunningMoments(count=30, mean=0.1, variance=2)
    state, limit = StepState(loss=recent, grad_norm=recent), torch.tensor(0.1 + 6 * 2**0.5)
    values = [limit, *(limit.nextafter(limit * factor) for factor in (0, 2))]
    values += map(torch.tensor, (math.nan, math.inf, -math.inf))
    pairs = [(loss, norm) for loss in values for norm in values]
    on_host = [bool(check_step(state, train, float(loss), float(norm), scaled=False)[1]) for loss, norm in pairs]
    assert [bool(will_skip(state, train, *pair)) for pair in pairs] == on_host
    assert on_host.count(False) == 4


@each_optimizer
@pytest.mark.parametrize("fault", ["non-finite gradient", "gradient spike"])
def test_a_skipped_step_changes_no_weight_and_no_optimizer_state(name, fault):
    trainer = trainer_for({"train.optimizer": {"name": name, "weight_decay": 0.1}, "train.spike_sigmas": 6})
    step(trainer, random_batch())
    before = copy.deepcopy((trainer.model.weights, trainer.optimizer.state))
    trainer.step_state = trainer.step_state.replace(grad_norm=RunningMoments(count=30, mean=100, variance=1))
    factor = 1e6 if "spike" in fault else math.nan
    trainer.model.weights["blocks.0.ffn.down.weight"].register_hook(lambda gradient: gradient * factor)
    assert step(trainer, random_batch(seed=1), 2).skipped == fault
    torch.testing.assert_close((trainer.model.weights, trainer.optimizer.state), before, atol=0, rtol=0)


@each_optimizer
def test_the_host_reads_nothing_until_the_whole_step_is_queued(name):
    trainer, calls = trainer_for({"train.optimizer.name": name, "hardware.micro_batch_rows": 2}), []

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **kwargs or {})

    with Recording():
        step(trainer, random_batch())
    reads = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__"}
    order = [call for call in calls if call in reads | {"_fused_adamw_", "_foreach_add_"}]
    assert order[-1] == "tolist"
    assert set(order[:-1]) == {"_fused_adamw_", "_foreach_add_"}


@each_optimizer
def test_an_optimizer_lowers_the_loss_and_its_named_state_is_all_that_a_resume_needs(name):
    first, resumed = (trainer_for({"train.optimizer.name": name}) for _ in range(2))
    losses = [step(first, random_batch(), number).loss for number in range(1, 4)]
    load_state(resumed.model.weights, state_arrays(gathered(first.model.weights)))
    resumed.optimizer.load_state(state_arrays(first.optimizer.gathered_state()))
    for trainer in (first, resumed):
        losses.append(step(trainer, random_batch(), 4).loss)
    assert losses[:4] == sorted(set(losses), reverse=True)
    assert {key.rpartition(".")[0] for key in first.optimizer.state} == set(first.model.weights)
    torch.testing.assert_close(resumed.model.weights, first.model.weights, atol=0, rtol=0)


@each_optimizer
def test_an_optimizer_divides_the_gradients_by_their_scale(name):
    plain, scaled = (trainer_for({"train.optimizer.name": name}) for _ in range(2))
    for trainer, scale in ((plain, 1.0), (scaled, 8.0)):
        for weight in trainer.model.weights.values():
            weight.grad = weight.detach().sin() * scale
        trainer.optimizer.step(1.0, torch.tensor(scale), skip=torch.tensor(False))
    torch.testing.assert_close(scaled.optimizer.state, plain.optimizer.state, atol=0, rtol=0)


def test_an_fp16_overflow_halves_the_scale_without_counting_as_divergence():
    state, skipped = check_step(StepState(), trainer_for().config.train, 3.0, math.inf, scaled=True)
    assert (skipped, state.loss_scale, state.skipped_in_a_row) == ("fp16 overflow", 2**15, 0)


@pytest.mark.parametrize(
    ("decay", "word"),
    [("matrices", "blocks.*(qkv|out|up|down)"), ("embedding", "embed"), ("head", "head"), ("vectors", "norm")],
)
def test_weight_decay_reaches_only_the_chosen_weights(decay, word):
    plain, decayed = (trainer_for(ADAMW | {"train.optimizer.decay": roles}) for roles in ([], decay))
    for trainer in (plain, decayed):
        step(trainer, random_batch())
    changed = [
        name for name in plain.model.weights if not torch.equal(plain.model.weights[name], decayed.model.weights[name])
    ]
    assert changed == [name for name in plain.model.weights if re.search(word, name)]
