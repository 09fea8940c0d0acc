"""Each source keeps its place, or the amendment says what will repeat."""

import gzip
import json
import re
import shutil

import numpy as np
import pytest

from milepost import api
from support.runs import entries_of, refused, result_of, rows_of, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")


def write_source(folder, letter, documents=200, first=0):
    """Every stretch of 8 characters names its source and its place, so no two rows are equal by chance."""
    numbers = range(10 * first, 10 * (first + documents), 10)
    texts = ["".join(f"{letter}{number + word:06} " for word in range(10)) for number in numbers]
    return write_jsonl(folder / f"{letter}{first or ''}.jsonl", texts)


def mixture(**weights):
    return [{"path": f"{letter}.jsonl", "weight": weight} for letter, weight in weights.items()]


def of_source(letter, rows):
    return [row for row in rows if ord(letter) in row]


def words_in(rows):
    return [word for row in rows for word in re.findall(rb"[a-z]\d{6}", bytes(token % 256 for token in row[:-1]))]


class Run:
    """At step 20 of 100, with `planned` the rows that it would go on with."""

    def __init__(self, folder, cli, settings):
        for letter in "abcvw":
            write_source(folder, letter)
        self.folder, self.url, self._cli = folder, folder / "run", cli
        self._settings = {"data.train": "a.jsonl", "train.steps": 100} | settings
        end = api.train(self.config(), stop_after_steps=20).status.total_steps
        self.seen, self.planned = rows_of(self.url, 1, 20), rows_of(self.url, 21, min(end, 100))

    def config(self, changes=None):
        self._settings |= changes or {}
        return write_config(self.folder, self._settings)

    def amend(self, changes=None, steps=1):
        """Returns what it prints."""
        result = self._cli("train", self.config(changes), "--amend", "--stop-after-steps", steps)
        assert result.code == 0, result.err
        assert rows_of(self.url, 1, 20) == self.seen
        return result.err

    def rest(self, first=21, last=100):
        return rows_of(self.url, first, last)


@pytest.fixture
def halfway(tmp_path, cli):
    return lambda settings=None: Run(tmp_path / "here", cli, settings or {})


@pytest.mark.parametrize("validation", [0.05, 0, "w.jsonl"])
@pytest.mark.parametrize("train", ["a.jsonl", mixture(a=2, b=1)], ids=["one", "mixture"])
@pytest.mark.slow
def test_another_validation_file_leaves_the_batches_as_they_were(halfway, train, validation):
    run = halfway({"data.train": train, "data.validation": validation})
    assert "The batches stay the same" in run.amend({"data.validation": "v.jsonl"})
    assert run.rest() == run.planned
    dataset = api.status(run.url).dataset
    assert dataset.validation_tokens == 200 * 81
    assert bool(dataset.skipped) == (validation == 0.05)


def test_naming_only_the_validation_file_does_not_look_at_the_training_folder(halfway, tmp_path):
    write_source(tmp_path / "here/folder", "a")
    run = halfway({"data.train": "folder"})
    write_source(tmp_path / "here/folder", "b")
    api.prepare(run.url, {"data.validation": str(run.folder / "v.jsonl")}, amend=True)
    assert run.rest() == run.planned


@pytest.mark.parametrize("before", ["a.jsonl", mixture(a=1, b=1)], ids=["one", "mixture"])
@pytest.mark.slow
def test_old_sources_go_on_and_an_added_one_starts(halfway, before):
    run = halfway({"data.train": before})
    printed = run.amend({"data.train": mixture(c=2, a=1, b=1)})
    for letter in "ab" if isinstance(before, list) else "a":
        assert of_source(letter, run.rest()) == of_source(letter, run.planned)[:80]
    assert len(set(of_source("c", run.rest()))) == 160
    assert "a.jsonl goes on from where it stood" in printed
    assert "c.jsonl starts from its first row" in printed
    assert "repeat" not in printed


@pytest.mark.slow
def test_a_source_keeps_its_place_while_it_is_moved_removed_and_added_again(halfway):
    run = halfway({"data.train": mixture(a=1, b=1)})
    assert "another order" in run.amend({"data.train": mixture(b=1, a=1)}, steps=5)
    assert "a.jsonl is left out" in run.amend({"data.train": mixture(b=1)}, steps=5)
    run.amend({"data.train": mixture(b=1, a=1)})
    assert of_source("a", run.rest(26, 30)) == []
    assert of_source("a", run.rest(21, 60)) == of_source("a", run.planned)[:70]
    assert of_source("b", run.rest(21, 60)) == of_source("b", run.planned)[:90]


@pytest.mark.parametrize("train", ["folder", ["folder", "c.jsonl"]], ids=["in a folder", "pooled"])
@pytest.mark.slow
def test_added_files_join_the_rows_that_are_left_of_the_epoch(halfway, tmp_path, train):
    write_source(tmp_path / "here/folder", "a", 60)
    run = halfway({"data.train": "folder", "train.epochs": 2})
    write_source(tmp_path / "here/folder", "b", 30)
    assert "new tokens are mixed into the rest of that epoch" in run.amend({"data.train": train})
    status = api.train(run.url).status
    rows, epoch = run.seen + run.rest(21, status.step), (status.dataset.train_tokens - 1) // 32
    assert len(set(rows[:epoch])) == epoch
    assert sorted(rows[epoch:]) == sorted(rows[:epoch])
    assert of_source("b", run.rest(21, 30))


def test_files_added_to_a_finished_epoch_are_trained_on_alone(cli, tmp_path):
    write_source(tmp_path / "folder", "a", 20)
    config = write_config(tmp_path, {"data.train": "folder", "train.epochs": 1, "data.validation": 0})
    end = api.train(config).status.step
    write_source(tmp_path / "folder", "b", 20)
    words = words_in(rows_of(config, 1, api.train(config, amend=True).status.step))
    assert len(set(words)) == len(words) > 300
    assert api.status(config).step == 2 * end


@pytest.mark.slow
def test_the_same_documents_in_other_files_are_no_change(halfway, tmp_path, cli):
    files = [write_source(tmp_path / "here/folder", "a", 50, first) for first in (0, 50, 100, 150)]
    run = halfway({"data.train": "folder"})
    lines = [line for file in files for line in file.read_bytes().splitlines(keepends=True)]
    shutil.rmtree(run.folder / "folder")
    (run.folder / "folder").mkdir()
    for number in range(3):
        (run.folder / f"folder/{number}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[number::3])))
    first, second = (cli("train", run.config(), "--stop-after-steps", 1) for _ in range(2))
    assert (first.code, second.code) == (0, 0)
    assert ("Comparing" in first.err, "Comparing" in second.err) == (True, False)
    assert run.rest() == run.planned
    assert "amend" not in [entry.kind for entry in entries_of(run.url)]


@pytest.mark.parametrize("kept", [slice(1, None), slice(None)], ids=["one fewer", "one twice"])
@pytest.mark.slow
def test_a_gzipped_file_with_other_documents_is_a_change(halfway, cli, kept):
    run = halfway()
    lines = (run.folder / "a.jsonl").read_bytes().splitlines(keepends=True)
    (run.folder / "a.jsonl.gz").write_bytes(gzip.compress(b"".join(lines[kept] + lines[:1] * (kept == slice(None)))))
    message = refused(cli, run.folder, "train", run.config({"data.train": "a.jsonl.gz"}))
    assert "a.jsonl.gz starts from its first row, so whatever of its text is trained on already will repeat" in message


def elsewhere(run, tmp_path, changes):
    """The run and its config on a machine without the corpus."""
    config = run.config(changes)
    shutil.copytree(run.url, tmp_path / "there/run")
    shutil.copy(config, tmp_path / "there")
    shutil.rmtree(run.folder)
    return tmp_path / "there/config.yaml"


@pytest.mark.parametrize("weights", [{"a": 3, "b": 1}, {"b": 1, "a": 3}, {"a": 1}], ids=str)
@pytest.mark.slow
def test_a_mixture_changes_on_a_machine_without_the_corpus(halfway, tmp_path, weights):
    run = halfway({"data.train": mixture(a=1, b=1)})
    api.train(config := elsewhere(run, tmp_path, {"data.train": mixture(**weights)}), amend=True, stop_after_steps=1)
    assert of_source("a", rows_of(config, 21, 30)) == of_source("a", run.planned)[: 30 if "b" in weights else 40]


@pytest.mark.parametrize("train", [mixture(a=1, d=1), ["a.jsonl", "d.jsonl"]], ids=["weighted", "pooled"])
@pytest.mark.slow
def test_a_source_is_added_where_the_old_one_is_gone(halfway, train):
    run = halfway()
    (run.folder / "a.jsonl").unlink()
    write_source(run.folder, "d")
    assert "No file is at" in run.amend({"data.train": train})
    assert of_source("d", run.rest())
    assert [row for row in run.rest() if ord("d") not in row][:100] == run.planned[:100]


def test_a_branch_drops_a_source_without_the_corpus(halfway, tmp_path):
    run = halfway({"data.train": mixture(a=1, b=1)})
    for letter in "ab":
        (run.folder / f"{letter}.jsonl").unlink()
    api.branch(run.url, tmp_path / "child", {"data.train": str(run.folder / "b.jsonl")})
    assert rows_of(tmp_path / "child", 21, 30) == of_source("b", run.planned)[:40]


def test_an_amendment_to_a_path_that_leads_nowhere_is_refused(halfway, cli):
    run = halfway()
    for path in ("version-2/a.jsonl", "missing.jsonl"):
        assert "No file is at" in refused(cli, run.folder, "train", run.config({"data.train": path}), "--amend")


@pytest.mark.slow
def test_another_seed_shuffles_the_rows_that_are_left(halfway):
    run = halfway({"train.steps": 300})
    epoch = (api.status(run.url).dataset.train_tokens - 1) // 32
    assert "none repeats" in run.amend({"seed": 1}, steps=10)
    run.amend({"seed": 2})
    rows = run.seen + run.rest(21, 300)
    assert len(set(rows[:epoch])) == len(set(rows[epoch : 2 * epoch])) == epoch
    assert len(set(run.rest(21, 30)) & set(run.planned[:40])) < 15


@pytest.mark.parametrize("seq_len", [16, 64])
@pytest.mark.parametrize("more", [{}, {"data.train": ["a.jsonl", "b.jsonl"]}, {"seed": 1}], ids=str)
@pytest.mark.slow
def test_another_seq_len_goes_on_with_unseen_text(halfway, cli, seq_len, more):
    run = halfway({"train.epochs": 1})
    refusal = refused(cli, run.folder, "train", run.config({"train.seq_len": seq_len} | more))
    assert ("None repeats" in refusal) == ("data.train" not in more)  # New files are not tokenized yet.
    assert "None repeats" in run.amend()
    status = api.status(run.url)
    batches = [api.batch(run.url, step) for step in range(21, status.total_steps + 1)]
    # Where two stretches are joined, a space keeps their halves from spelling a word.
    later = [
        np.where([True, *is_target], row, 32)
        for it in batches
        for row, is_target in zip(it.rows, it.is_target, strict=True)
    ]
    words = words_in(run.seen + [row.tolist() for row in later])
    assert len(set(words)) == len(words)
    assert 20 * 128 + len(later) * seq_len == pytest.approx(status.dataset.train_tokens, abs=3 * 64)


def test_a_later_length_that_is_added_says_what_it_does(halfway):
    printed = halfway().amend({"train.seq_len_schedule": [{"after_steps": 30, "seq_len": 64}]})
    assert "After step 30, a.jsonl is cut into rows of 64 tokens. None repeats. Text between rows" in printed


def test_whole_documents_at_another_seq_len_say_how_much_will_repeat(halfway, cli):
    run = halfway({"train.epochs": 1, "data.packing": "whole", "train.seq_len": 128, "train.batch_tokens": 512})
    said = re.search(r"About ([\d,]+) tokens of this epoch will repeat", run.amend({"train.seq_len": 256}))
    later = run.rest(21, api.status(run.url).total_steps)
    repeated_share = len(set(words_in(later)) & set(words_in(run.seen))) / len(words_in(later))
    assert int(said[1].replace(",", "")) == pytest.approx(repeated_share * len(later) * 256, rel=0.3)


def test_another_validation_share_says_what_will_repeat(halfway, cli):
    run = halfway()
    assert "will repeat" in refused(cli, run.folder, "train", run.config({"data.validation": 0.1}))
    printed = run.amend()
    assert "the earlier a.jsonl, of which 2,560 tokens are trained on, will repeat" in printed
    assert "may hold documents that are trained on already" in printed


@pytest.mark.slow
def test_taking_files_away_says_what_will_repeat(halfway):
    run = halfway()
    run.amend({"data.train": ["a.jsonl", "b.jsonl"]}, steps=10)
    assert "of which 3,840 tokens are trained on, will repeat" in run.amend({"data.train": "a.jsonl"})


@pytest.mark.parametrize("change", [{"seed": 1}, {"train.seq_len": 128}, {"data.train": mixture(b=1, c=1)}], ids=str)
@pytest.mark.slow
def test_an_amendment_that_is_taken_back_before_a_step_leaves_no_trace(cli, tmp_path, change):
    settings = {"data.train": mixture(a=2, b=1), "train.steps": 30, "train.seq_len": 32, "seed": 0}
    for name in ("whole", "changed"):
        for letter in "abc":
            write_source(tmp_path / name, letter)
        api.train(write_config(tmp_path / name, settings), stop_after_steps=11)
    api.prepare(write_config(tmp_path / "changed", settings | change | {"train.steps": 60}), amend=True)
    api.train(write_config(tmp_path / "changed", settings), amend=True)
    api.train(tmp_path / "whole/run")
    assert result_of(tmp_path / "changed/run") == result_of(tmp_path / "whole/run")


@pytest.mark.slow
def test_a_length_stage_stays_begun_when_added_data_lowers_the_epochs(halfway):
    stages = [{"after_epochs": 0.1, "seq_len": 64}]
    run = halfway({"train.seq_len_schedule": stages})
    run.amend({"data.train": mixture(a=1, b=1, c=1)})
    api.train(run.url, stop_after_steps=1)
    assert [row.seq_len for row in api.metrics(run.url)][-3:] == [64] * 3


@pytest.mark.parametrize("store", ["ftp://host/tokens", "corpus.jsonl", "corpus.jsonl/tokens"])
def test_a_bad_data_store_is_refused_before_the_run_is_made(cli, tmp_path, store):
    assert store in refused(cli, tmp_path, "train", write_config(tmp_path, {"data.store": store}))
    assert not (tmp_path / "run").exists()


def test_a_missing_bucket_as_data_store_makes_no_run(cli, tmp_path, bucket):
    result = cli("train", write_config(tmp_path, {"data.store": "s3://no-such-bucket/tokens"}))
    assert (result.code != 0, "no-such-bucket" in result.err) == (True, True)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_plan_says_what_an_amendment_would_do(halfway):
    run = halfway()
    warnings = json.dumps(api.plan(run.config({"train.seq_len": 64})).warnings)
    assert "a.jsonl is cut into rows of 64 tokens. None repeats." in warnings
