"""A rollup is only a quicker way to the same history, so a run is read with its rollups and again without."""

import random
import shutil
from unittest.mock import patch

import pytest

from milepost import api
from milepost.monitoring.report.history import read_run_history
from milepost.storage.run import history, layout, rollups
from milepost.storage.run.ledger import Writer, entries, open_run
from milepost.storage.run.rollups import RollupWriter
from milepost.storage.store import Store, open_store
from milepost.storage.store.backend import TransientError
from support.quick import in_one_process
from support.runs import files_of, write_config

BLOCK = 24


@pytest.fixture(scope="module", autouse=True)
def short_blocks():
    with patch.object(rollups, "BLOCK_SLOTS", BLOCK):
        yield


@pytest.fixture(scope="module")
def trained(tmp_path_factory, short_blocks):
    """Chunks of one step, with an amendment, and a rollback to the middle of a block that is rolled up."""
    folder = tmp_path_factory.mktemp("rollups")
    config = write_config(folder, {"chunk.steps": 1, "keep.milestones": [20], "train.steps": 45})
    with in_one_process():
        api.train(config, stop_after_steps=26)
        api.rollback(f"{config}@20")
        api.train(config, {"train.clip_norm": 2}, amend=True)
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def all_that_is_read(run):
    store = open_store(str(run))
    story = read_run_history(store, "step")
    curves = {name: [values.tolist() for values in curve] for name, curve in story.curves.items()}
    return history.lineage(store, open_run(store)[0]), list(api.metrics(run)), curves, story.sessions, story.marks


def paths_read(run):
    with patch.object(Store, "read", autospec=True, side_effect=Store.read) as read:
        assert [row.step for row in api.metrics(run)] == list(range(1, 46))
    return [call.args[1] for call in read.call_args_list]


@pytest.mark.slow
def test_training_rolls_up_each_full_block_and_readers_then_leave_its_files_alone(run):
    store = open_store(str(run))
    blocks = range(0, open_run(store)[0].next_slot - BLOCK, BLOCK)
    assert len(blocks) == 4
    assert store.names("rollups") == [f"{first:012}.{suffix}" for first in blocks for suffix in ("json", "jsonl")]
    in_first_block = [path for path in paths_read(run) if path.split("/")[1] < f"{BLOCK:012}"]
    assert sorted(in_first_block) == [layout.entry_path(BLOCK - 1), layout.rollup_path(0), layout.pack_path(0)]

    with_rollups = all_that_is_read(run)
    shutil.rmtree(run / "rollups")
    assert all_that_is_read(run) == with_rollups


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "harm"), [("json", "torn"), ("json", "misplaced"), ("jsonl", "missing"), ("jsonl", "flipped")]
)
def test_a_harmed_rollup_changes_nothing_that_is_read(run, suffix, harm):
    expected = all_that_is_read(run)
    path = run / f"rollups/{BLOCK:012}.{suffix}"
    data = path.read_bytes()
    path.unlink()
    other = (run / f"rollups/{0:012}.{suffix}").read_bytes()
    harmed = {"torn": data[: len(data) // 2], "flipped": data.replace(b'"step":', b'"stop":', 3), "misplaced": other}
    if harm != "missing":
        path.write_bytes(harmed[harm])
    assert all_that_is_read(run) == expected


@pytest.mark.slow
def test_a_run_without_rollups_gains_one_at_each_commit_but_none_of_a_damaged_block(quick, run):
    written = {path.name: path.read_bytes() for path in (run / "rollups").iterdir()}
    shutil.rmtree(run / "rollups")
    (run / layout.entry_path(2 * BLOCK + 5)).write_text("{}")
    store = open_store(str(run))
    writer = RollupWriter(store)
    counts = []
    for _ in range(5):
        writer.write_one(4 * BLOCK)
        counts.append(len(store.names("rollups")) // 2)
    assert counts == [1, 1, 2, 3, 3]
    assert all(store.read(f"rollups/{name}") == written[name] for name in store.names("rollups"))


@pytest.mark.slow
def test_an_outage_costs_only_the_rollup(run):
    shutil.rmtree(run / "rollups")
    store = open_store(str(run), retry_seconds=600)
    with patch.object(store.backend, "write", side_effect=TransientError("down")) as write:
        RollupWriter(store).write_one(BLOCK)
    assert (write.call_count, store.names("rollups")) == (1, [])


@pytest.mark.slow
def test_verify_checks_the_originals_and_delete_takes_the_rollups_too(run):
    first = min((run / "metrics").iterdir())
    first.unlink()
    assert [line for line in api.verify(run).damaged if first.name in line]
    api.prune(run, yes=True)
    assert len(list((run / "rollups").iterdir())) == 8
    api.delete(run, yes=True)
    assert not run.exists() or not files_of(run)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_rollups_miss_no_chunk_no_late_evaluation_and_no_other_entry(run, seed):
    store = open_store(str(run))
    head, state = open_run(store)
    writer, rollup_writer, template = Writer(store, head), RollupWriter(store), state.latest
    choices = random.Random(seed)
    for kind in choices.choices(["commit", "evaluation", "claim", "fault", "rollback"], [10, 6, 1, 1, 1], k=100):
        state = writer.state
        due = [kept for kept in state.checkpoints if kept.awaits_evaluation]
        if kind == "evaluation" and due:
            scored = due[0].replace(evaluation=template.evaluation.replace(loss=choices.random()))
            kept = tuple(scored if each.id == scored.id else each for each in state.checkpoints)
            writer.append(kind, state.replace(checkpoints=kept), checkpoint=scored)
        elif kind in ("commit", "evaluation"):
            name, parent = writer.new_checkpoint_id(), state.latest
            new = {"id": name, "parent": parent.id, "step": parent.step + 1, "evaluation": None}
            writer.commit(template.replace(metrics=history.save_rows(store, name, []), **new), state)
            rollup_writer.write_one(writer.entry.slot + 1)
        elif kind == "rollback":
            writer.append(kind, state.replace(checkpoints=state.checkpoints[:-1] or state.checkpoints))
        else:
            writer = Writer(store, open_run(store)[0]) if kind == "claim" else writer
            writer.append(kind, state)
    head = open_run(store)[0]
    outline, whole = list(rollups.ledger_outline(store, head)), list(entries(store, head))
    assert history.lineage(store, head) == history.lineage(store, head, whole)
    assert {read.entry.kind for read in whole if read not in outline} == {"commit", "evaluation"}
