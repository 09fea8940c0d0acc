"""Runs as earlier code stored them. Add a fixture for each new format, and never change one that is released."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from milepost import api
from support.runs import entries_of, files_of, write_config
from support.stored_runs import batch_hash

RELEASED = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/release-*/*/expected.json"))
BEFORE_FORMAT_3 = ("release-d87e25e", "release-ec48590")

# Processors round differently. Another batch typically changes a loss by about 1%.
LOSS_TOLERANCE = 2e-4


def name_of(fixture):
    return f"{fixture.parent.name}-{fixture.name}"


each_released_run = pytest.mark.parametrize("fixture", RELEASED, ids=name_of)


@pytest.mark.parametrize("fixture", sorted(Path(__file__).parent.glob("fixtures/format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_continues(quick, tmp_path, fixture):
    expected = json.loads((fixture / "expected.json").read_text())
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    status = api.status(run)
    assert (status.step, status.weights_sha256) == (expected["step"], expected["weights_sha256"])
    assert api.verify(run).damaged == []

    assert api.train(run).status.dataset.fingerprint == expected["fingerprint"]
    assert api.batch(run, len(expected["losses"])).rows[-1] == expected["last_row"]
    assert [row.loss for row in api.metrics(run)] == pytest.approx(expected["losses"], rel=1e-4)
    assert api.evaluate(f"{run}@average").loss == pytest.approx(expected["average_loss"], rel=1e-4)
    assert api.report([run], tmp_path / "report.html").size > 0


def column(steps, name):
    return [step[name] for step in steps]


def amendments(run):
    return [entry.slot for entry in entries_of(run) if entry.kind == "amend"]


@each_released_run
@pytest.mark.slow
def test_a_released_run_opens_as_it_was_left(quick, tmp_path, fixture):
    expected = json.loads((fixture / "expected.json").read_text())
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    status = api.status(run)
    for name in ("state", "step", "tokens", "weights_sha256"):
        assert getattr(status, name) == expected[name], name
    assert status.dataset.fingerprint == expected["fingerprint"]
    # Skipped batches shorten a run that is counted in epochs, which a release may notice only when it next trains.
    steps = expected["steps"]
    assert status.total_steps in (expected["total_steps"], steps[-1]["step"])

    verification = api.verify(run)
    assert verification.damaged == []
    assert verification.intact_steps == list(status.checkpoints) == expected["checkpoints"]
    losses = [api.evaluate(f"{run}@{step}").loss for step in status.checkpoints]
    assert losses == pytest.approx(expected["checkpoint_losses"], rel=LOSS_TOLERANCE)
    assert [row.loss for row in api.metrics(run)] == [step["loss"] for step in steps if step["step"] <= status.step]
    assert [batch_hash(run, step) for step in column(steps, "step")] == column(steps, "batch")


@each_released_run
@pytest.mark.parametrize("at_hand", ["url", "config", "config and corpus"])
@pytest.mark.slow
def test_a_released_run_goes_on_as_its_release_would_have(quick, tmp_path, fixture, at_hand):
    expected = json.loads((fixture / "expected.json").read_text())
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    for file in fixture.iterdir():
        if file.is_file() and (at_hand == "config and corpus" or (at_hand, file.name) == ("config", "config.yaml")):
            shutil.copy(file, tmp_path)
    target, amended = (run if at_hand == "url" else tmp_path / "config.yaml"), amendments(run)

    # The second start reads what today's code wrote on top of the release's files.
    api.train(target, stop_after_steps=1)
    status = api.train(target).status
    assert (status.state, status.dataset.fingerprint) == ("complete", expected["fingerprint"])
    assert amendments(run) == amended

    steps, rows = expected["steps"], [row.model_dump() for row in api.metrics(run)]
    assert [batch_hash(run, row["step"]) for row in rows] == column(steps, "batch")
    for name in ("step", "tokens", "seq_len", "targets"):
        assert column(rows, name) == column(steps, name), name
    for name in ("lr", "dropout"):  # A cosine's last bit depends on the C library.
        assert column(rows, name) == pytest.approx(column(steps, name), rel=1e-12, abs=0), name
    assert column(rows, "loss") == pytest.approx(column(steps, "loss"), rel=LOSS_TOLERANCE)
    assert status.validation_loss == pytest.approx(expected["validation_loss"], rel=LOSS_TOLERANCE)
    if expected["average_loss"]:
        assert api.evaluate(f"{run}@average").loss == pytest.approx(expected["average_loss"], rel=LOSS_TOLERANCE)
    assert api.verify(run).damaged == []
    assert api.report([run], tmp_path / "report.html").size > 0


@pytest.mark.parametrize(
    "fixture", [path for path in RELEASED if path.name in ("mixture", "conversations")], ids=name_of
)
def test_a_released_run_that_is_rolled_back_to_its_start_keeps_its_batches(quick, tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    api.rollback(f"{folder}/run@0")
    api.train(folder / "config.yaml", stop_after_steps=1)
    assert batch_hash(folder / "run", 3) == json.loads((fixture / "expected.json").read_text())["steps"][2]["batch"]


@pytest.mark.parametrize("fixture", [path for path in RELEASED if path.parent.name in BEFORE_FORMAT_3], ids=name_of)
def test_a_released_run_keeps_its_best_until_its_user_says_otherwise(quick, tmp_path, fixture):
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    assert json.loads(max(run.glob("ledger/*")).read_text())["state"]["config"]["keep"]["best"] == 0
    assert entries_of(run)[-1].state.config.keep.best == 1
    api.prepare(run, {"keep.best": 0})
    assert entries_of(run)[-1].state.config.keep.best == 0


def test_a_released_branch_is_found_again_by_its_command(quick, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 4}), stop_after_steps=2)
    with patch("milepost.runtime.starts.branches.digest_of", return_value=None):  # Format 2 recorded no command.
        api.branch(tmp_path / "run", tmp_path / "child", {"seed": 1})
    before = files_of(tmp_path / "child")
    assert api.branch(tmp_path / "run", tmp_path / "child", {"seed": 1}).step == 2
    assert files_of(tmp_path / "child") == before
