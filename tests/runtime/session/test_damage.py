import json

import pytest

from milepost import api
from milepost.storage.store import open_store
from milepost.storage.store.records import FORMAT_VERSION
from support.quick import in_one_process
from support.runs import (
    checkpoint_file,
    copy_files,
    entries_of,
    files_of,
    flip_a_byte,
    garbage_in,
    result_of,
    unbroken,
    write_config,
)

WEIGHTS, OPTIMIZER = "weights-00000.safetensors", "optimizer-00000.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run with checkpoints at steps 14, 21 and 28."""
    folder = tmp_path_factory.mktemp("original")
    with in_one_process():
        api.train(write_config(folder, {"chunk.steps": 7}), stop_after_steps=28)
    return folder / "run"


@pytest.fixture
def run(original, place):
    copy_files(original, place)
    return place


def delete(url, path):
    open_store(url).delete(path)


def ledger_paths(run):
    return [f"ledger/{name}" for name in open_store(str(run)).names("ledger")]


@pytest.mark.parametrize(
    ("harm", "name"), [(flip_a_byte, WEIGHTS), (delete, OPTIMIZER), (flip_a_byte, "checkpoint.json")]
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_fallen_back_from(cli, run, harm, name):
    harm(run, path := checkpoint_file(run, 28, name))
    found = cli("verify", run)
    assert (found.code, found.out.count(path)) == (1, 1)
    assert "Intact checkpoints: 14, 21." in found.out
    assert cli("sample", run).code == (0 if name == OPTIMIZER else 3)  # it reads only the weights
    assert "Rolled back to step 21" in cli("train", run).err
    assert result_of(run) == unbroken()
    assert cli("verify", run).code == 0


def test_real_processes_get_past_a_flipped_byte_a_missing_file_and_a_damaged_entry(start, tmp_path, bucket):
    # Its last entry is lost, so its holder must be a process that is gone.
    assert start("train", write_config(tmp_path, {"chunk.steps": 7}), "--stop-after-steps", 28).result().code == 0
    original = tmp_path / "run"
    copy_files(original, bucket, keep=lambda path: path != ledger_paths(original)[2])
    half_copied = start("train", bucket).result()
    assert half_copied.code == 2
    assert "incomplete copy" in half_copied.err

    copy_files(original, bucket)
    flip_a_byte(bucket, checkpoint_file(bucket, 28, WEIGHTS))
    delete(bucket, checkpoint_file(bucket, 21, OPTIMIZER))
    flip_a_byte(bucket, ledger_paths(bucket)[-1])
    result = start("train", bucket).result()
    assert result.code == 0, result.err
    assert "is damaged, and is passed over" in result.err
    assert "Rolled back to step 14" in result.err
    assert result_of(bucket) == unbroken()


def test_with_no_intact_checkpoint_nothing_is_given_up(cli, run):
    for step in (14, 21, 28):
        delete(run, checkpoint_file(run, step, WEIGHTS))
    before = files_of(f"{run}/checkpoints")
    assert "No checkpoint" in cli("train", run).err
    assert (api.status(run).step, files_of(f"{run}/checkpoints")) == (28, before)


@pytest.mark.slow
def test_any_one_damaged_entry_keeps_its_slot_and_loses_nothing(quick, original, tmp_path):
    for number, path in enumerate(ledger_paths(original)):
        copy_files(original, run := tmp_path / str(number))
        flip_a_byte(run, path)
        damaged = (run / path).read_bytes()
        assert [path in line for line in api.verify(run).damaged] == [True]
        api.train(run, take_over=True)
        assert result_of(run) == unbroken()
        assert (run / path).read_bytes() == damaged


@pytest.mark.parametrize("missing", [slice(3, 4), slice(5, None), slice(None)], ids=["gap", "tail", "all"])
def test_a_half_copied_ledger_is_refused_and_nothing_deleted(cli, original, place, missing):
    left_out = ledger_paths(original)[missing]
    copy_files(original, place, keep=lambda path: path not in left_out)
    before = files_of(place)
    for arguments in (("train", place), ("train", original.parent / "config.yaml", "--set", f"run={place}")):
        result = cli(*arguments)
        assert result.code == 2
        assert "incomplete copy" in result.err
    assert files_of(place) == before


def test_a_newer_format_is_refused(cli, run):
    store, path = open_store(run), ledger_paths(run)[-1]
    store.write(path, json.dumps(json.loads(store.read(path)) | {"format_version": FORMAT_VERSION + 1}).encode())
    for command in ("status", "train"):
        result = cli(command, run)
        assert result.code == 2
        assert "upgrade Milepost" in result.err


def test_verify_names_damaged_data_and_metrics(run):
    paths = [next(path for path in files_of(run) if path.startswith(folder)) for folder in ("metrics", "data/shards")]
    for path in paths:
        flip_a_byte(run, path)
    assert [line.split()[0] for line in api.verify(run).damaged] == [f"{run}/{path}" for path in paths]


def test_a_rollback_drops_what_came_later_and_restores_the_contract(cli, run):
    api.train(run, {"train.optimizer.lr": 0.001, "keep.last": 9}, amend=True)
    status = cli("rollback", f"{run}@21", "--json").json
    assert (status["state"], status["step"], status["checkpoints"]) == ("paused", 21, [14, 21])
    assert result_of(run)[1] == unbroken()[1][:21]
    assert garbage_in(run) == []
    api.train(run)
    assert result_of(run) == unbroken()


def test_a_rollback_to_a_damaged_checkpoint_changes_nothing(cli, run):
    flip_a_byte(run, checkpoint_file(run, 14, OPTIMIZER))
    before = files_of(run)
    assert cli("rollback", f"{run}@14").code == 3
    assert files_of(run) == before


def test_the_best_checkpoint_is_kept_and_can_be_named(quick, original, tmp_path):
    copy_files(original, run := tmp_path / "run")
    worse = {"train.optimizer.head_lr": 5.0, "train.on_divergence": "continue"}
    api.train(run, worse | {"train.steps": 56, "keep": {"last": 2, "best": 1}}, amend=True)
    losses = {
        each.step: each.evaluation.loss for entry in entries_of(run) if (each := entry.checkpoint) and each.evaluation
    }
    assert min(losses, key=losses.get) == 28
    assert api.status(run).checkpoints == (28, 49, 56)
    assert api.evaluate(f"{run}@best").loss == pytest.approx(losses[28])
