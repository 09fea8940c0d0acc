import shutil
from unittest.mock import patch

import pytest

from milepost import api
from milepost.monitoring.events import Committed
from milepost.storage.run import ledger
from milepost.storage.store import open_store
from milepost.storage.store.s3 import S3Bucket
from support.runs import entries_of, files_of, refused, result_of, unbroken, write_config, write_jsonl


@pytest.fixture
def parent(quick, tmp_path):
    api.train(write_config(tmp_path / "parent", {"chunk.steps": 10}), stop_after_steps=30)
    return tmp_path / "parent/run"


@pytest.mark.slow
def test_a_branch_without_changes_repeats_its_parent_and_outlives_it(cli, parent, place):
    before = files_of(parent)
    assert cli("branch", f"{parent}@20", place).code == 0
    assert files_of(parent) == before
    shutil.rmtree(parent.parent)
    api.train(place)
    weights, rows = unbroken()
    assert result_of(place) == (weights, rows[20:])
    assert api.verify(place).damaged == []
    assert f"{parent}" in cli("status", place).out


def test_a_branch_follows_what_its_parent_amended_and_skipped_at_that_step(parent, tmp_path):
    api.rollback(f"{parent}@30", skip_batches=2)
    api.train(parent, {"train.optimizer.lr": 0.01}, amend=True)
    api.branch(f"{parent}@30", tmp_path / "child")
    assert api.train(tmp_path / "child").status.weights_sha256 == api.status(parent).weights_sha256


def test_a_branch_follows_the_kept_history_and_reads_no_entry_before_its_checkpoint(parent, tmp_path):
    api.rollback(f"{parent}@20", skip_batches=2)
    api.train(parent, stop_after_steps=10)
    with patch.object(ledger, "read_entry", wraps=ledger.read_entry) as reads:
        api.branch(f"{parent}@20", tmp_path / "child")
    slots = [slot for (store, slot), _ in reads.call_args_list if store.url == str(parent)]
    commits = [entry for entry in entries_of(parent) if entry.kind == "commit"]
    assert min(slots) == next(entry.slot for entry in commits if entry.state.step == 20)
    assert api.batch(tmp_path / "child", 21).rows == api.batch(parent, 21).rows


def test_between_buckets_the_server_copies(quick, tmp_path, bucket):
    api.train(write_config(tmp_path, run=f"{bucket}/parent"), stop_after_steps=20)
    with patch.object(S3Bucket, "write", autospec=True, side_effect=S3Bucket.write) as write:
        api.branch(f"{bucket}/parent", f"{bucket}/child")
    assert not [call for call in write.call_args_list if call.args[1].endswith((".bin", ".safetensors"))]
    open_store(bucket).delete_folder("parent")
    assert api.train(f"{bucket}/child").status.weights_sha256 == unbroken()[0]


@pytest.mark.slow
def test_a_parent_that_is_training_is_not_disturbed(quick, tmp_path):
    def branch(event):
        if isinstance(event, Committed) and event.checkpoint.step == 10:
            api.branch(tmp_path / "run", tmp_path / "child")

    api.train(config := write_config(tmp_path, {"chunk.steps": 5, "keep.last": 2}), subscribers=[branch])
    assert result_of(config) == unbroken()
    assert api.train(tmp_path / "child").status.weights_sha256 == unbroken()[0]


def test_annealing_falls_from_the_present_rate_in_a_straight_line(parent, tmp_path):
    api.branch(parent, tmp_path / "short", anneal=4)
    assert api.train(tmp_path / "short").status.step == 34
    now = unbroken()[1][30][2]
    assert [row.lr for row in api.metrics(tmp_path / "short")] == pytest.approx([now, now * 0.75, now / 2, now / 4])


def test_annealing_from_a_rate_of_zero_is_refused(cli, parent, tmp_path):
    api.train(parent)
    result = cli("branch", parent, tmp_path / "short", "--anneal", "4")
    assert (result.code, "already fallen to zero" in result.err) == (2, True)
    assert not (tmp_path / "short").exists()


def test_changes_apply_and_the_lineage_grows(parent, tmp_path):
    corpus = write_jsonl(tmp_path / "new.jsonl", ["z" * number for number in range(200, 240)])
    api.branch(parent, tmp_path / "child", {"data.train": str(corpus), "train.optimizer.lr": 0.01})
    status = api.branch(tmp_path / "child", tmp_path / "grandchild")
    assert [(each.source, each.step) for each in status.lineage] == [(str(tmp_path / "child"), 30), (str(parent), 30)]
    assert status.lineage[1].notes == ("train.optimizer.lr: 0.02 -> 0.01",)
    assert set(api.batch(tmp_path / "grandchild", 31).rows[0]) <= {ord("z"), 256}


@pytest.mark.parametrize("setting", ["model.layers=3", "train.steps=5", "data.train=missing.txt", "tokenizer=gpt2"])
@pytest.mark.slow
def test_a_change_that_cannot_work_creates_no_run(cli, parent, tmp_path, setting):
    assert cli("branch", parent, tmp_path / "child", "--set", setting).code == 2
    assert not (tmp_path / "child").exists()


def test_a_branch_never_overwrites(cli, parent, tmp_path):
    api.branch(parent, child := tmp_path / "child")
    before = files_of(tmp_path)
    others = [(f"{parent}@20", child), (parent, child, "--set", "seed=1"), (parent, parent), (parent, parent.parent)]
    assert [cli("branch", *arguments).code for arguments in others] == [2] * 4
    assert files_of(tmp_path) == before


def test_a_finished_branch_has_nothing_to_do_unless_its_step_has_other_weights_now(cli, parent, tmp_path):
    command = "branch", f"{parent}@30", tmp_path / "child", "--anneal", 4
    cli(*command)
    api.train(tmp_path / "child")
    before = files_of(tmp_path / "child")
    assert cli(*command).code == 0
    api.rollback(f"{parent}@20", skip_batches=1)
    api.train(parent, stop_after_steps=10)
    assert cli(*command).code == 2
    shutil.rmtree(parent)
    assert cli(*command).code == 0
    assert files_of(tmp_path / "child") == before


@pytest.mark.parametrize("remedy", ["mend the file", "name another"])
@pytest.mark.slow
def test_a_branch_that_meets_a_bad_record_never_trains_on_its_parents_corpus(cli, parent, tmp_path, remedy):
    corpus, child = write_jsonl(tmp_path / "new.jsonl", ["z" * (200 + number) for number in range(900)]), tmp_path / "a"
    sound = corpus.read_text()
    corpus.write_text(sound + "{broken\n")
    assert cli("branch", parent, child, "--set", f"data.train={corpus}").code == 2
    assert "did not finish" in api.status(child).error
    assert cli("prepare", child).code == 0
    assert "Run `milepost branch` again" in refused(cli, child, "train", child)
    assert "did not finish" in refused(cli, child, "branch", child, tmp_path / "b")

    corpus = corpus if remedy == "mend the file" else tmp_path / "other.jsonl"
    corpus.write_text(sound)
    assert cli("branch", parent, child, "--set", f"data.train={corpus}").code == 0
    assert api.train(child).status.error is None
    assert set(api.batch(child, 31).rows[0]) <= {ord("z"), 256}
