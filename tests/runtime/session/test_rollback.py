"""A rollback restores all of its target, and what was skipped stays skipped."""

import re
import shlex
import shutil
from unittest.mock import patch

import pytest

from milepost import api
from milepost.monitoring.report.history import read_run_history
from milepost.storage.run.ledger import Writer, read_head
from milepost.storage.store import open_store
from support.poison import poisoned
from support.runs import (
    checkpoint_file,
    files_of,
    flip_a_byte,
    refused,
    result_of,
    rows_of,
    unbroken,
    write_config,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("quick")

KEEPING = {"chunk.steps": 10, "keep.last": 9}


@pytest.fixture
def run(quick, tmp_path):
    """At step 20 of 40."""
    api.train(write_config(tmp_path, KEEPING), stop_after_steps=20)
    return tmp_path / "run"


@pytest.fixture
def planned(run):
    """The rows of each step without a skip."""
    return {step: rows_of(run, step, step) for step in range(1, 41)}


@pytest.mark.parametrize(
    "change", [{"train.batch_tokens": 64}, {"train.batch_tokens": 384}, {"train.seq_len": 64}, {"seed": 3}], ids=str
)
@pytest.mark.parametrize("target", [20, 10, 0])
@pytest.mark.slow
def test_a_rollback_past_an_amendment_gives_the_unbroken_run(cli, run, change, target):
    api.train(run, change, amend=True, stop_after_steps=5)
    printed = cli("rollback", f"{run}@{target}").err
    api.train(run)
    assert result_of(run) == unbroken()
    assert f"undid a later --amend: {next(iter(change))}" in printed


@pytest.mark.slow
def test_a_skip_holds_when_the_run_falls_back_from_damage(cli, run, planned):
    api.rollback(f"{run}@20", skip_batches=10)
    api.train(run, stop_after_steps=10)
    flip_a_byte(run, checkpoint_file(run, 30, "weights-00000.safetensors"))
    printed = cli("train", run).err
    assert rows_of(run, 21, 21) == planned[31]
    assert "Rolled back to step 20. Step 21 trains on the batch that was that of step 31" in printed


def test_a_second_skip_adds_to_the_first_and_says_which_batch_comes_next(cli, run, planned):
    assert "that of step 31: 10 batches" in cli("rollback", f"{run}@20", "--skip-batches", 10).err
    assert "that of step 35: 14 batches" in cli("rollback", f"{run}@20", "--skip-batches", 4).err
    assert rows_of(run, 21, 21) == planned[35]
    api.rollback(f"{run}@20")
    assert rows_of(run, 21, 21) == planned[35]


@pytest.mark.slow
def test_skips_add_up_in_a_mixture_whose_batches_lack_some_sources(tmp_path):
    for power in (3, 7):
        write_jsonl(tmp_path / f"{power}.jsonl", [str(power**exponent) for exponent in range(100, 200)])
    weights = {"corpus.jsonl": 2, "3.jsonl": 2, "7.jsonl": 3}
    sources = [{"path": path, "weight": weight} for path, weight in weights.items()]
    api.train(config := write_config(tmp_path, {"data.train": sources, "train.batch_tokens": 64}), stop_after_steps=3)
    expected, skipped = rows_of(config, 4, 40), 0
    for batches in (1, 3, 1, 1, 2, 1):
        api.rollback(f"{config}@3", skip_batches=batches)
        skipped += batches
        assert rows_of(config, 4, 8) == expected[2 * skipped :][:10]


@pytest.mark.parametrize("target", [10, 0])
@pytest.mark.slow
def test_a_skip_holds_after_a_rollback_to_before_it(cli, tmp_path, target):
    write_jsonl(tmp_path / "digits.jsonl", [str(7**power) for power in range(100, 200)])
    sources = [{"path": "corpus.jsonl", "weight": 6}, {"path": "digits.jsonl", "weight": 1}]
    api.train(config := write_config(tmp_path, KEEPING | {"data.train": sources}), stop_after_steps=20)
    expected = rows_of(config, 1, 20) + rows_of(config, 24, 40)
    api.rollback(f"{config}@20", skip_batches=3)
    api.train(config)
    first = result_of(config)
    api.branch(f"{config}@10", tmp_path / "child")
    assert "skipped after step 20 stay skipped" in cli("rollback", f"{config}@{target}").err
    api.train(config)
    assert rows_of(config, 1, 37) == expected
    assert result_of(config) == first
    assert api.train(tmp_path / "child").status.weights_sha256 == first[0]


def test_a_skip_that_lies_ahead_holds_under_another_batch_size(run, planned):
    api.rollback(f"{run}@20", skip_batches=3)
    api.rollback(f"{run}@10")
    api.prepare(run, {"train.batch_tokens": 96}, amend=True)
    rows = rows_of(run, 11, 40)
    assert not set(rows) & {*planned[21], *planned[22], *planned[23]}
    assert {*planned[19], *planned[24]} <= set(rows)


def test_an_amendment_that_loses_a_skip_says_so(cli, run, planned):
    api.rollback(f"{run}@20", skip_batches=3)
    assert "skipped may come again" not in cli("prepare", run, "--amend", "--set", "seed=1").err
    assert not set(rows_of(run, 21, 40)) & {*planned[21], *planned[22], *planned[23]}
    api.rollback(f"{run}@10")
    assert "skipped may come again" in cli("prepare", run, "--amend", "--set", "seed=1").err


@pytest.mark.slow
def test_a_skip_in_a_run_of_epochs_does_not_move_the_rate(tmp_path):
    api.train(config := write_config(tmp_path, {"train.epochs": 0.2}), stop_after_steps=30)
    api.rollback(f"{config}@30", skip_batches=8)
    api.train(config, stop_after_steps=1)
    assert result_of(config)[1][30][2] == pytest.approx(unbroken({"train.epochs": 0.2})[1][30][2])


def advised(cli, *arguments):
    failure = cli("train", *arguments)
    assert failure.code == 3
    assert cli(*shlex.split(re.search("milepost (rollback .*)", failure.err)[1])).code == 0
    return failure.err


def test_the_advice_on_a_divergence_is_right_the_second_time(cli, tmp_path):
    config = write_config(tmp_path, KEEPING | {"train.max_skipped_steps": 2})
    with poisoned(config, [27, 28, 31, 32]):
        next_good = rows_of(config, 33, 33)
        assert "--skip-batches 8" in advised(cli, config)
        assert "--skip-batches 4" in advised(cli, config)
        assert cli("train", config).code == 0
    assert rows_of(config, 21, 21) == next_good


def test_the_advice_names_an_amendment_that_it_undoes_and_counts_in_the_restored_batches(cli, tmp_path):
    config = write_config(tmp_path, KEEPING | {"train.max_skipped_steps": 2})
    with poisoned(config, [23, 24, 25, 26]):
        next_good = rows_of(config, 27, 27)
        api.train(config, stop_after_steps=20)
        printed = advised(cli, config, "--amend", "--set", "train.batch_tokens=256")
    assert "undoes the amendment at step 20, so give it again: train.batch_tokens: 128 -> 256" in printed
    assert rows_of(config, 21, 21) == next_good


@pytest.fixture
def continuing(run, tmp_path):
    """Started from the best checkpoint of `run`, with its step 0 pruned."""
    settings = {"init_from": f"{run}@best", "chunk.steps": 2, "train.steps": 8}
    api.train(config := write_config(tmp_path / "second", settings))
    assert 0 not in api.status(config).checkpoints
    return config


@pytest.mark.parametrize("target", ["config.yaml", "run"])
@pytest.mark.slow
def test_a_rollback_to_the_start_gives_the_first_weights_though_best_has_moved(run, continuing, target):
    first = result_of(continuing)
    api.train(run)
    api.rollback(f"{continuing}@0")
    api.train(continuing.parent / target)
    assert result_of(continuing) == first


def test_a_rollback_to_first_weights_that_are_gone_is_refused(cli, run, continuing):
    shutil.rmtree(run)
    assert "no longer holds the weights" in refused(cli, continuing.parent, "rollback", f"{continuing}@0")


@pytest.mark.parametrize("which", ["@best", "@20", "@latest"])
@pytest.mark.slow
def test_a_config_stands_for_its_run_in_init_from(run, tmp_path, which):
    settings = {"init_from": f"config.yaml{which}", "run": "second"}
    api.train(config := write_config(tmp_path, settings, name="second.yaml"), stop_after_steps=1)
    assert api.status(config).lineage[0].source == f"{run}@20"
    assert api.train(config, stop_after_steps=1).status.step == 2


def test_init_from_a_run_that_is_not_complete_must_name_its_step(cli, run, tmp_path):
    config = write_config(tmp_path, {"init_from": "config.yaml", "run": "second"}, name="second.yaml")
    assert f"init_from: {run}@20" in refused(cli, tmp_path, "train", config)
    api.train(run)
    assert api.train(config, stop_after_steps=1).status.lineage[0].source == f"{run}@40"


@pytest.mark.parametrize("target", [10, 0])
@pytest.mark.slow
def test_a_mistyped_rollback_is_undone(cli, run, target):
    before = api.train(run).status
    assert f"milepost rollback {run} --undo" in cli("rollback", f"{run}@{target}", "--skip-batches", 3).out
    assert api.status(run).set_aside == tuple(step for step in before.checkpoints if step > target)

    assert cli("rollback", run, "--undo").code == 0
    same = {"state", "checkpoints", "validation_loss", "total_steps", "training_loss", "set_aside"}
    assert api.status(run).model_dump(include=same) == before.model_dump(include=same)
    assert api.status(run).seconds.steps == pytest.approx(before.seconds.steps)
    assert (result_of(run), api.verify(run).intact_steps) == (unbroken(), [10, 20, 30, 40])

    files = files_of(run)
    assert (cli("rollback", run, "--undo").code, files_of(run)) == (0, files)


def test_the_same_rollback_again_changes_nothing_and_can_still_be_undone(cli, run):
    api.rollback(f"{run}@10")
    files = files_of(run)
    assert (cli("rollback", f"{run}@10").code, files_of(run)) == (0, files)
    assert api.rollback(run, undo=True).step == 20


@pytest.mark.slow
def test_an_undo_restores_amendments_and_sets_aside_what_was_trained_since(cli, run, tmp_path):
    api.train(run, {"seed": 3}, amend=True, stop_after_steps=10)
    expected = api.train(shutil.copytree(run, tmp_path / "copy")).status.weights_sha256
    api.rollback(f"{run}@10")
    api.train(run, {"chunk.steps": 15, "keep.last": 2})

    status = api.rollback(run, undo=True)
    assert (status.state, status.checkpoints, status.set_aside) == ("paused", (20, 30), (25, 40))
    assert f"milepost rollback {run}@40" in refused(cli, tmp_path, "export", f"{run}@40", tmp_path / "out")
    assert api.train(shutil.copytree(run, tmp_path / "restored")).status.weights_sha256 == expected
    marks = read_run_history(open_store(str(run)), "step").marks
    assert [(mark.step, mark.kind) for mark in marks] == [(20, "amendment"), (30, "rollback")]

    api.rollback(f"{run}@40")
    assert result_of(run) == unbroken()


def test_a_step_that_an_earlier_rollback_set_aside_can_be_named(run):
    api.train(run)
    api.rollback(f"{run}@20")
    api.rollback(f"{run}@10")
    assert api.rollback(run, undo=True).checkpoints == (10, 20)
    status = api.rollback(f"{run}@30")
    assert (status.checkpoints, status.set_aside) == ((10, 20, 30), (40,))
    api.train(run)
    assert result_of(run) == unbroken()


def test_prune_frees_what_is_set_aside(cli, run):
    api.rollback(f"{run}@10")
    assert api.prune(run, yes=True).dropped_steps == (20,)
    assert len(list(run.glob("checkpoints/*"))) == 1
    assert "no rollback to undo" in cli("rollback", run, "--undo").err
    assert api.status(run).checkpoints == (10,)


def test_an_undo_to_a_damaged_checkpoint_changes_nothing(run):
    weights = checkpoint_file(run, 20, "weights-00000.safetensors")
    api.rollback(f"{run}@10")
    flip_a_byte(run, weights)
    files = files_of(run)
    with pytest.raises(api.DamagedError, match="Step 20 cannot be used"):
        api.rollback(run, undo=True)
    assert files_of(run) == files


def test_a_rollback_that_is_taken_over_as_it_ends_skips_its_batches_once(run, planned):
    append, rivals = Writer.append, []

    def then_a_rival(writer, kind, *rest):
        append(writer, kind, *rest)
        if kind == "rollback" and not rivals:
            store = open_store(str(run))
            rivals.append(Writer(store, read_head(store)))
            append(rivals[0], "release", writer.state.replace(claim=None))

    with patch.object(Writer, "append", then_a_rival), pytest.raises(api.BusyError):
        api.rollback(f"{run}@20", skip_batches=2)
    assert rows_of(run, 21, 21) == planned[23]
