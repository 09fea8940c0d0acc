"""The learning rate, dropout and the average go on from where they stand."""

import itertools
import json

import pytest

from milepost import api
from support.runs import entries_of, refused, unbroken, write_config

pytestmark = pytest.mark.usefixtures("quick")

AVERAGE = {"every_steps": 2, "last_ratio": 0.2}


def column(run, name):
    return [getattr(row, name) for row in api.metrics(run)]


def largest_rise(rates):
    return max(later - earlier for earlier, later in itertools.pairwise(rates))


@pytest.mark.parametrize("schedule", ["wsd", "cosine"])
@pytest.mark.parametrize("at", [30, 150])
@pytest.mark.slow
def test_a_larger_batch_gives_each_share_of_the_tokens_the_rate_that_it_had(cli, tmp_path, schedule, at):
    settings = {"train.tokens": 38_400, "train.schedule.name": schedule, "model.layers": 1}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=at)
    printed = cli("train", config, "--amend", "--set", "train.batch_tokens=384").err
    planned = [row[2] for row in unbroken(settings)[1]]
    assert column(config, "lr") == pytest.approx(planned[:at] + planned[at::3])
    assert f"The learning rate goes on from {planned[at]:.3g}" in printed
    assert f"The run ends at step {at + (300 - at) // 3}, in place of 300" in printed


@pytest.mark.slow
def test_a_batch_change_and_an_extension_keep_the_schedule_in_tokens(tmp_path):
    api.train(config := write_config(tmp_path, {"train.tokens": 5120}), stop_after_steps=10)
    api.train(config, {"train.batch_tokens": 256}, amend=True, stop_after_steps=2)
    api.train(tmp_path / "run", {"train.tokens": 10_240}, amend=True)
    planned = [row[2] for row in unbroken({"train.tokens": 10_240})[1]]
    assert column(config, "lr")[12:] == pytest.approx(planned[14::2])


def test_a_finished_run_warms_up_again_and_names_a_better_way(cli, tmp_path):
    api.train(config := write_config(tmp_path, {"keep.milestones": [15]}))
    printed = cli("train", config, "--amend", "--set", "train.steps=200", "--stop-after-steps", 20).err
    rates = column(config, "lr")
    assert rates[39:50] == pytest.approx([rates[39] + (0.02 - rates[39]) * step / 10 for step in range(11)])
    assert rates[50:] == [0.02] * 10
    assert "warms up from 0.000833 to 0.02 at step 50" in printed
    assert "decayed since step 16. A branch from before the decay" in printed
    assert f"milepost branch {tmp_path}/run@15 " in printed


def test_an_annealed_branch_warms_up_again(cli, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 100}), stop_after_steps=20)
    api.branch(tmp_path / "run", child := tmp_path / "child", anneal=24)
    api.train(child)
    printed = cli("train", child, "--amend", "--set", "train.steps=200", "--stop-after-steps", 15).err
    assert 0 < largest_rise(column(child, "lr")) < 0.002
    assert "decayed since step 20. A branch from before the decay" in printed


def test_a_longer_branch_of_a_finished_run_warms_up_again(cli, tmp_path):
    api.train(write_config(tmp_path))
    assert "warms up" in cli("branch", tmp_path / "run", tmp_path / "child", "--set", "train.steps=200").err
    api.train(tmp_path / "child", stop_after_steps=12)
    assert largest_rise([0.02 / 24, *column(tmp_path / "child", "lr")]) < 0.002


@pytest.mark.slow
def test_an_extension_before_the_decay_is_the_longer_run(cli, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=10)
    printed = cli("train", config, "--amend", "--set", "train.steps=60").err
    assert api.status(config).weights_sha256 == unbroken({"train.steps": 60})[0]
    assert "The learning rate goes on from 0.02" in printed
    assert "branch" not in printed


def test_another_schedule_keeps_the_warm_up_and_the_floor(tmp_path):
    api.train(write_config(tmp_path, {"train.schedule.min_lr_ratio": 0.5}), stop_after_steps=10)
    api.train(tmp_path / "run", {"train.schedule.name": "linear"}, amend=True)
    assert column(tmp_path / "run", "lr")[10:] == pytest.approx([0.02 - 0.01 * done / 36 for done in range(6, 36)])


@pytest.mark.parametrize("length", ["train.tokens=4000", "train.epochs=0.1", "train.words=500"])
@pytest.mark.slow
def test_a_length_that_the_run_has_passed_is_refused(cli, tmp_path, length):
    api.train(config := write_config(tmp_path, {"train.tokens": 38_400, "model.layers": 1}), stop_after_steps=150)
    assert "is at step 150 already" in refused(cli, tmp_path, "train", config, "--amend", "--set", length)
    assert "is at step 150 already" in refused(cli, tmp_path, "branch", config, tmp_path / "child", "--set", length)


@pytest.mark.parametrize(
    ("key", "value", "off"),
    [("train.average", AVERAGE, None), ("model.rope_scaling", {"factor": 2}, None)],
    ids=["average", "rope_scaling"],
)
@pytest.mark.parametrize("target", ["config.yaml", "run"])
@pytest.mark.slow
def test_null_switches_a_nested_setting_off(cli, tmp_path, key, value, off, target):
    api.train(write_config(tmp_path, {key: value}), stop_after_steps=35)
    assert key in refused(cli, tmp_path, "train", tmp_path / target, "--set", f"{key}=null")
    assert cli("train", tmp_path / target, "--amend", "--set", f"{key}=null").code == 0
    section, name = key.split(".")
    assert getattr(getattr(entries_of(tmp_path / "run")[-1].state.config, section), name) is off
    assert cli("evaluate", f"{tmp_path}/run@average").code == 2


def test_null_ends_an_anneal(tmp_path):
    api.train(write_config(tmp_path, {"train.schedule.name": "constant"}), stop_after_steps=10)
    api.branch(tmp_path / "run", tmp_path / "child", anneal=10)
    api.train(tmp_path / "child", {"train.schedule.anneal": None}, amend=True)
    assert column(tmp_path / "child", "lr") == [0.02] * 10


@pytest.mark.parametrize("key", ["train.schedule", "train.optimizer", "keep"])
def test_null_for_a_section_that_cannot_be_off_is_refused(cli, tmp_path, key):
    api.train(config := write_config(tmp_path), stop_after_steps=5)
    message = refused(cli, tmp_path, "train", config, "--amend", "--set", f"{key}=null")
    assert f"{key} cannot be switched off" in message


def test_an_amendment_that_changes_nothing_says_so(cli, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=38)
    assert "nothing to amend" in cli("train", config, "--amend", "--set", "train.batch_tokens=auto").err


@pytest.mark.slow
def test_an_extension_keeps_the_finished_model_and_its_average(cli, tmp_path):
    api.train(config := write_config(tmp_path, {"train.average": AVERAGE, "chunk.steps": 10}))
    losses = [api.evaluate(f"{config}@{which}").loss for which in ("40", "average")]
    printed = cli("train", config, "--amend", "--set", "train.steps=100", "--stop-after-steps", 35).err
    assert "The finished model is kept as @40, and its average as @40:average" in printed
    meanwhile = cli("evaluate", f"{config}@average", "--json")
    assert (meanwhile.json["loss"], "the average of step 40" in meanwhile.err) == (losses[1], True)
    assert api.train(tmp_path / "run").status.checkpoints == (40, 85, 95, 100)
    assert [api.evaluate(f"{config}@{which}").loss for which in ("40", "40:average")] == losses
    assert api.evaluate(f"{config}@average").loss < losses[1]
    assert api.train(tmp_path / "run", {"keep.finished": False}).status.checkpoints == (85, 95, 100)


@pytest.mark.slow
def test_dropout_goes_on_from_where_it_is(tmp_path):
    api.train(config := write_config(tmp_path, {"train.ffn_dropout": [0, 0.39]}), stop_after_steps=20)
    api.branch(config, tmp_path / "annealed", anneal=5)
    api.branch(config, tmp_path / "longer", {"train.steps": 60})
    api.train(config)
    api.train(config, {"train.steps": 50}, amend=True)
    for name in ("annealed", "longer"):
        api.train(tmp_path / name)
    assert column(config, "dropout")[39:] == pytest.approx([0.39] * 11)
    assert column(tmp_path / "annealed", "dropout") == pytest.approx([0.23, 0.27, 0.31, 0.35, 0.39])
    assert column(tmp_path / "longer", "dropout") == pytest.approx([0.19 + step / 200 for step in range(1, 41)])


NETWORK = """
import torch

class Network(torch.nn.Embedding):
    def set_progress(self, share):
        with open({log!r}, "a") as log:
            print(share, file=log)

def build(vocab_size, **options):
    return Network(vocab_size, vocab_size)
"""


@pytest.fixture
def own_network(tmp_path):
    (tmp_path / "network.py").write_text(NETWORK.format(log=str(tmp_path / "progress")))
    return {"model.factory": "network.py:build", "train.steps": 10}


def test_the_progress_of_a_users_network_never_goes_back(tmp_path, own_network):
    api.train(config := write_config(tmp_path, own_network), stop_after_steps=5)
    api.train(config, {"train.steps": 30}, amend=True)
    shares = list(map(json.loads, (tmp_path / "progress").read_text().split()))
    assert shares == sorted(shares)
    assert shares[-3:] == pytest.approx([0.96, 0.98, 1])


def test_null_takes_the_options_of_a_users_network_away(tmp_path, own_network):
    api.train(config := write_config(tmp_path, own_network | {"model.options": {"a": 1}}), stop_after_steps=5)
    api.train(config, {"model.options": None}, amend=True)
    assert entries_of(tmp_path / "run")[-1].state.config.model.options == {}
