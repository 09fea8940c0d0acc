import shutil
import signal

import pytest

from milepost import api
from milepost.core.host import cache_folder
from support.processes import is_gone, wait_until
from support.runs import copy_files, result_of, unbroken, write_config
from support.trainer_faults import Fault

ADAMW = {"train.optimizer.name": "adamw", "train.optimizer.lr": 0.003, "model.tie_embeddings": True}


def test_training_lowers_the_loss():
    losses = [loss for _, loss, *_ in unbroken()[1]]
    assert losses[0] > 5.5  # ln(320) is 5.77
    assert max(losses[-5:]) < 3.6


def test_the_seed_changes_the_result():
    assert unbroken({"seed": 1})[0] != unbroken()[0]


@pytest.mark.parametrize("chunk_steps", [40, 7])
@pytest.mark.slow
def test_chunks_of_any_size_give_the_same_result(quick, tmp_path, place, chunk_steps):
    api.train(write_config(tmp_path, {"chunk.steps": chunk_steps}, run=place))
    assert result_of(place) == unbroken()
    assert api.status(place).checkpoints == ((40,) if chunk_steps == 40 else (28, 35, 40))


def test_a_sigkill_and_a_restart_from_the_url_alone_give_the_same_result(start, tmp_path, place):
    home = tmp_path / "home"
    fault = Fault(tmp_path, "wait", step=18)
    first = start("train", write_config(home, {"chunk.steps": 7}, run=place), env=fault.env)
    fault.await_strike(first)
    trainers = first.trainers()
    first.signal(signal.SIGKILL)
    assert first.result().code == -signal.SIGKILL
    wait_until(lambda: all(map(is_gone, trainers)))
    status = api.status(place)
    assert status.state == "interrupted"
    assert status.step == 14

    shutil.rmtree(home)
    shutil.rmtree(cache_folder(), ignore_errors=True)
    assert start("train", place, "--json").result().json["state"] == "complete"
    assert result_of(place) == unbroken()


@pytest.mark.parametrize("recipe", [{}, ADAMW, {"hardware.precision": "fp16"}, {"train.spike_sigmas": 0.5}], ids=str)
@pytest.mark.slow
def test_a_restart_after_every_chunk_gives_the_same_result(quick, tmp_path, recipe):
    config = write_config(tmp_path, recipe | {"chunk.steps": 9})
    while api.train(config, stop_after_chunks=1).reason == "bound":
        pass
    assert result_of(config) == unbroken(recipe)


def test_a_copy_continues_somewhere_else(quick, tmp_path, place):
    api.train(write_config(tmp_path / "home"), stop_after_steps=13)
    copy_files(tmp_path / "home/run", place)
    shutil.rmtree(tmp_path / "home")
    api.train(place)
    assert result_of(place) == unbroken()


def test_another_micro_batch_is_announced_and_stays_within_rounding(cli, tmp_path):
    config = write_config(tmp_path)
    cli("train", config, "--stop-after-steps", 20)
    resumed = cli("train", config, "--set", "hardware.micro_batch_rows=3")
    assert "micro_batch_rows 4 -> 3" in resumed.err
    assert api.status(config).machine.micro_batch_rows == 3
    assert [row[1] for row in result_of(config)[1]] == pytest.approx([row[1] for row in unbroken()[1]], abs=1e-3)


def test_a_chunk_ends_when_its_minutes_are_up(quick, tmp_path):
    config = write_config(tmp_path, {"chunk.minutes": 1e-9, "keep.last": 9})
    api.train(config, stop_after_chunks=3)
    assert api.status(config).checkpoints == (1, 2, 3)


def test_chunks_end_at_every_step_that_is_evaluated_or_kept(quick, tmp_path):
    settings = {"evaluate.every_steps": 15, "keep.every_steps": 18, "keep.milestones": [7], "keep.last": 9}
    api.train(config := write_config(tmp_path, settings))
    assert api.status(config).checkpoints == (7, 15, 18, 30, 36, 40)


def test_a_complete_run_is_not_trained_again(cli, tmp_path):
    config = write_config(tmp_path)
    first = cli("train", config, "--json").json
    again = cli("train", config, "--json")
    assert again.json["weights_sha256"] == first["weights_sha256"]
    assert "Step" not in again.err


def test_resuming_takes_no_more_memory_than_a_fresh_start(real_trainer, tmp_path):
    wide = {"model": {"layers": 6, "hidden": 384, "heads": 6, "ffn": 1024, "vocab_size": 16_384}}
    config = write_config(tmp_path, wide | {"train.optimizer.name": "adamw", "data.validation": 0})
    for _ in range(2):
        api.train(config, stop_after_steps=3)
    peaks = [row.peak_memory_bytes for row in api.metrics(config)]
    # Two fresh starts differ by some 30 MB, and the buffers of this download come to over 200 MB.
    assert peaks[-1] < peaks[2] + 100e6
