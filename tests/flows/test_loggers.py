import json
import struct
from pathlib import Path
from unittest.mock import patch

import pytest

from milepost import api
from milepost.monitoring import loggers
from milepost.monitoring.events import Stepped
from support.runs import files_of, write_config
from support.scored_tasks import write_task

SETTINGS = {"chunk.steps": 10, "keep.last": 9}


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield wandb
    wandb.teardown()


def train_with_mishaps(config):
    """A chunk that nobody passed on, as after a kill just behind its commit; then steps that were lost."""

    def die(event):
        if isinstance(event, Stepped) and event.row.step == 25:
            raise KeyboardInterrupt

    with patch.object(loggers.TensorBoard, "catch_up"), patch.object(loggers.WeightsAndBiases, "catch_up"):
        api.train(config, stop_after_chunks=1)
    with pytest.raises(KeyboardInterrupt):
        api.train(config, subscribers=[die])
    api.train(config)


def tensorboard_points(run, tag):
    from tensorboardX.proto.event_pb2 import Event

    points = []
    for _, data in sorted(files_of(run, "tensorboard/").items()):
        while data:  # a length and its checksum, then the event and its checksum
            [length] = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return points


def wandb_points(folder, key):
    """By W&B run. An offline log is a header, then records in fragments that don't cross blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    points = {}
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, at, record = path.read_bytes(), 7, b""
        while (at := at + (left if (left := -at % 32768) < 7 else 0)) + 7 <= len(data):
            length, kind = struct.unpack_from("<HB", data, at + 4)
            record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                items, record = Record.FromString(record).history.item, b""
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
                if key in row:
                    points.setdefault(path.stem, []).append((row["step"], row[key]))
    return list(points.values())


def losses(run):
    return [(row.step, row.loss) for row in api.metrics(run)]


def test_tensorboard_has_each_step_once_through_kills_and_a_rollback(engine, tmp_path, run):
    config = write_config(tmp_path, SETTINGS | {"log.tensorboard": True}, run=run)
    train_with_mishaps(config)
    assert tensorboard_points(run, "train/loss") == losses(run)
    api.rollback(f"{run}@20", skip_batches=3)
    api.train(run)
    assert tensorboard_points(run, "train/loss") == losses(run)
    assert [step for step, _ in tensorboard_points(run, "layers/update_norm/block_1")] == [10, 20, 30, 40]
    validation = tensorboard_points(run, "validation/loss")
    assert [step for step, _ in validation] == [10, 20, 30, 40]
    assert validation[-1][1] == pytest.approx(api.status(run).validation_loss)


def test_wandb_has_each_step_once_and_a_new_run_after_a_rollback(engine, offline_wandb, tmp_path, run):
    train_with_mishaps(write_config(tmp_path, SETTINGS | {"log.wandb_project": "tests"}, run=run))
    before = losses(run)
    api.rollback(f"{run}@20", skip_batches=3)
    api.train(run)
    offline_wandb.teardown()
    assert wandb_points(tmp_path, "train/loss") == [before, losses(run)]
    assert [[step for step, _ in each] for each in wandb_points(tmp_path, "validation/loss")] == [[10, 20, 30, 40]] * 2


def test_task_scores_reach_both_loggers(engine, offline_wandb, tmp_path, run):
    tasks = {"evaluate.tasks": [write_task(tmp_path / "tasks", "word")], "train.steps": 5}
    config = write_config(tmp_path, tasks | {"log.tensorboard": True, "log.wandb_project": "tests"}, run=run)
    perplexity = api.train(config).status.tasks["word"]["perplexity"]
    offline_wandb.teardown()
    assert tensorboard_points(run, "validation/word/perplexity") == [(5, pytest.approx(perplexity))]
    assert wandb_points(tmp_path, "validation/word/perplexity") == [[(5, perplexity)]]


def test_a_mirror_that_fails_warns_once_and_training_goes_on(engine, tmp_path, run, caplog):
    with patch.object(loggers.TensorBoard, "catch_up", side_effect=OSError("No space left")):
        outcome = api.train(write_config(tmp_path, SETTINGS | {"log.tensorboard": True}, run=run))
    assert outcome.reason == "complete"
    assert caplog.text.count("TensorBoard is not up to date, and training goes on. No space left") == 1


def test_with_json_logs_an_error_is_an_object_too(cli, tmp_path):
    config = write_config(tmp_path, {"log.format": "json", "train.seq_len": 2**20, "train.batch_tokens": 2**20})
    last = [json.loads(line) for line in cli("train", config).err.splitlines()][-1]
    assert (last["level"], "train.seq_len" in last["message"]) == ("error", True)
