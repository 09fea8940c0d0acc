import io
import itertools
import shutil
import sys
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pytest

from milepost import api
from milepost.runtime.session.opening import open_session
from milepost.runtime.setup.request import Request
from milepost.storage.store import open_store
from milepost.storage.store.s3 import S3Bucket
from support.crashes import noting_contents
from support.full_disk import disk_with_room
from support.quick import in_one_process
from support.runs import (
    DOCUMENTS,
    checkpoint_file,
    copy_files,
    files_of,
    flip_a_byte,
    refused,
    result_of,
    unbroken,
    write_config,
    write_jsonl,
)

KEEPS_ALL = {"chunk.steps": 10, "keep.last": 10}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with in_one_process():
        api.train(write_config(folder := tmp_path_factory.mktemp("finished"), KEEPS_ALL))
    return folder / "run"


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def size_of(url, but=()):
    return sum(len(data) for path, data in files_of(url).items() if not path.startswith(but))


def test_prune_shows_what_would_go_then_frees_exactly_that(cli, finished, place):
    copy_files(finished, place)
    before = files_of(place)
    shown = cli("prune", place, "--set", "keep.last=2", "--dry-run", "--json").json
    unconfirmed = cli("prune", place, "--set", "keep.last=2")
    assert (unconfirmed.code, "--yes" in unconfirmed.err, files_of(place)) == (2, True, before)
    assert "checkpoints that go    10, 20" in unconfirmed.out
    assert cli("prune", place, "--set", "keep.last=2", "--yes", "--json").json == shown | {"done": True}
    assert size_of(finished, but="ledger") - size_of(place, but="ledger") == shown["bytes"] > 0
    status = api.status(place)
    assert (status.state, status.checkpoints, api.verify(place).damaged) == ("complete", (30, 40), [])
    assert result_of(place) == unbroken()
    assert api.prune(place, yes=True).files == 0


@pytest.mark.slow
def test_a_pruned_run_goes_on_exactly_and_a_dataset_that_was_never_used_goes(quick, tmp_path):
    config = write_config(tmp_path, KEEPS_ALL)
    api.prepare(config, {"data.train": str(write_jsonl(tmp_path / "first.jsonl", DOCUMENTS[:30]))})
    api.train(config, stop_after_steps=30)
    (tmp_path / "corpus.jsonl").unlink()
    run = tmp_path / "run"
    assert set(api.prune(run, {"keep.last": 2}, yes=True).bytes_by_kind) == {"checkpoints", "data"}
    api.branch(run, tmp_path / "branch", {"data.validation": 0.1})
    api.train(run)
    assert (result_of(run), api.status(run).checkpoints, api.verify(run).damaged) == (unbroken(), (30, 40), [])


def test_a_run_reduced_for_export_still_exports_and_says_why_it_cannot_train(cli, run, tmp_path):
    api.export(run, tmp_path / "before/model")
    loss, size = api.evaluate(run).loss, size_of(run, but="ledger")
    assert api.prune(run, for_export=True, yes=True).bytes == size - size_of(run, but="ledger") > 0.8 * size
    api.export(run, tmp_path / "after/model")
    assert files_of(tmp_path / "after") == files_of(tmp_path / "before")
    assert (api.evaluate(run).loss, api.verify(run).damaged, result_of(run)) == (loss, [], unbroken())
    for command in (["train", run], ["rollback", run], ["branch", run, tmp_path / "b"], ["batch", run, 1]):
        assert "pruned for export" in refused(cli, run, *command)
    new = write_config(tmp_path / "new", {"train.steps": 2}, init_from=str(run))
    assert api.train(new).reason == "complete"


def test_prune_refuses_what_would_lose_a_run(cli, run, tmp_path):
    assert "only `keep`" in refused(cli, run, "prune", run, "--set", "train.steps=5", "--yes")
    flip_a_byte(run, checkpoint_file(run, 40, "weights-00000.safetensors"))
    before = files_of(run)
    assert (cli("prune", run, "--for-export", "--yes").code, files_of(run)) == (3, before)
    api.rollback(f"{run}@30")
    assert "is not complete" in refused(cli, run, "prune", run, "--for-export", "--yes")


@pytest.mark.parametrize("command", ["prune", "delete"])
def test_a_live_run_is_refused(cli, run, command):
    with open_session(Request(target=str(run), overrides={"train.steps": 1000}, amend=True)):
        before, result = files_of(f"{run}/checkpoints"), cli(command, run, "--yes")
        assert (result.code, "milepost pause" in result.err, files_of(f"{run}/checkpoints")) == (75, True, before)


@pytest.mark.parametrize(("answer", "is_gone"), [("y\n", True), ("\n", False), ("", False)])
def test_on_a_terminal_it_asks(cli, run, answer, is_gone):
    with patch("sys.stdin", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})(answer)):
        assert "[y/N]" in cli("delete", run).err
    assert run.exists() != is_gone


@pytest.mark.slow
def test_delete_leaves_what_is_not_the_runs_own(cli, finished, place):
    copy_files(finished, f"{place}/run")
    copy_files(finished, f"{place}/run-2")
    copy_files(finished, f"{place}/run/inner")
    for path in ("run/notes.txt", "run/data/corpus.txt", "run/checkpoints/mine.safetensors", "run/ledger/a.json"):
        open_store(place).write(path, b"mine")
    others = {
        path: data for path, data in files_of(place).items() if path.removeprefix("run/") not in files_of(finished)
    }
    assert cli("delete", f"{place}/run", "--yes", "--json").json["bytes"] == size_of(finished)
    assert files_of(place) == others
    assert "There is no run" in refused(cli, place, "delete", place, "--yes")


def test_delete_follows_no_link_and_takes_a_half_copied_run(run, tmp_path):
    (run / "data").rename(tmp_path / "moved")
    (run / "data").symlink_to(tmp_path / "moved")
    (run / "ledger/000000000002.json").unlink()
    before = files_of(tmp_path / "moved")
    api.delete(run, yes=True)
    assert (files_of(tmp_path / "moved"), [path.name for path in run.iterdir()]) == (before, ["data"])


@pytest.mark.parametrize(
    "free",
    [
        lambda run: api.delete(run, yes=True),
        lambda run: api.prune(run, {"keep.last": 2}, yes=True),
        lambda run: api.prune(run, for_export=True, yes=True),
    ],
    ids=["delete", "prune", "for export"],
)
@pytest.mark.parametrize("tokens", ["its own", "shared", "lent"])
@pytest.mark.slow
def test_a_kill_at_any_store_operation_is_finished_by_running_again(quick, tmp_path, free, tokens):
    """The tokens of `lent` are in the run's own folder, and another run uses them."""
    root, small = tmp_path / "root", {"train.steps": 4, "chunk.steps": 1, "keep.last": 4, "evaluate.every_steps": 4}
    stores = {"its own": (None, None), "shared": ["root/tokens"] * 2, "lent": (None, "root/run/data")}[tokens]
    for name, store in zip(("run", "run-2"), stores, strict=True):
        api.train(write_config(tmp_path, small | {"data.store": store}, run=f"root/{name}"))
    api.branch(root / "run", root / "branch", {"train.steps": 5})
    outside = {path: data for path, data in files_of(root).items() if not path.startswith("run/")}
    with noting_contents(root) as contents:
        is_deleted = not free(root / "run").kept_steps
    expected = {path for path in files_of(root) if "/ledger/" not in path}
    assert len(contents) > 8

    for files in contents.values():
        shutil.rmtree(root / "run", ignore_errors=True)
        for path in (root / path for path in files if path.startswith("run/")):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[str(path.relative_to(root))])
        assert {path: data for path, data in files.items() if not path.startswith("run/")} == outside
        assert api.verify(root / "run-2").damaged == api.verify(root / "branch").damaged == []
        if any(path.startswith("run/ledger") for path in files):
            assert is_deleted or api.verify(root / "run").damaged == []
            with patch("milepost.storage.run.control.process_exists", return_value=False):
                free(root / "run")
        assert {path for path in files_of(root) if "/ledger/" not in path} == expected
        assert is_deleted != any(path.startswith("ledger/") for path in files_of(root / "run"))


@pytest.mark.slow
@pytest.mark.parametrize("free", [api.delete, partial(api.prune, for_export=True)], ids=["delete", "for export"])
def test_on_a_bucket_many_broken_off_tries_free_what_one_whole_try_does(finished, bucket, free):
    for name in ("run", "run-2", "whole"):
        copy_files(finished, f"{bucket}/{name}")
    free(f"{bucket}/whole", yes=True)

    def finishes_within(deletions, real=S3Bucket.delete):
        count = itertools.count()

        def delete(self, path):
            real(self, path) if next(count) < deletions else sys.exit()

        with patch.object(S3Bucket, "delete", delete), suppress(SystemExit):
            return free(f"{bucket}/run", yes=True)
        return not files_of(f"{bucket}/run")

    with patch("milepost.storage.run.control.process_exists", return_value=False):
        assert next(deletions for deletions in range(100) if finishes_within(deletions)) > 3
    left, expected = ({path.partition("ledger/")[0] for path in files_of(f"{bucket}/{it}")} for it in ("run", "whole"))
    assert left == expected
    assert files_of(f"{bucket}/run-2") == files_of(finished)


def test_a_partly_deleted_run_neither_trains_nor_hides_that(cli, run):
    with (
        patch("milepost.runtime.cleanup.removal.overlapped", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        api.delete(run, yes=True)
    assert "partly deleted" in refused(cli, run, "train", run)
    assert "partly deleted" in api.list_runs(run)[0].error
    api.delete(run, yes=True)
    (run / "ledger").mkdir(parents=True)  # A kill after the last file leaves this.
    assert (cli("delete", run, "--yes").code, run.exists()) == (0, False)


def test_tokens_that_a_run_of_format_1_borrows_without_a_mark_stay(quick, run, tmp_path):
    api.train(borrower := write_config(tmp_path, {"data.store": "run/data", "train.steps": 2}, run="borrower"))
    shutil.rmtree(run / "data/leases")
    api.delete(run, yes=True)
    assert api.verify(borrower).damaged == []


def test_a_run_that_is_gone_has_nothing_to_delete_and_the_message_says_so(cli, finished, place):
    copy_files(finished, place)
    assert cli("delete", place, "--yes", "--json").json["found"]
    for options in ([], ["--yes"]):
        again = cli("delete", place, *options)
        assert (again.code, "There is no run or sweep at" in again.out, files_of(place)) == (0, True, {})
    assert not api.delete(place, yes=True).found
    open_store(place).write("data/corpus.txt", b"mine")
    assert "There is no run" in refused(cli, place, "delete", place, "--yes", "--shared-tokens")


@pytest.mark.parametrize("when", ["with the run", "afterwards", "for export"])
def test_tokens_with_a_mark_that_names_nobody_go_only_on_the_users_word(cli, run, when):
    """A drill of release 0.2.0 left this mark. So does a run that is far away and needs the tokens."""
    open_store(str(run)).write("data/leases/shared", b"released")
    command = ["prune", run, "--for-export"] if when == "for export" else ["delete", run]
    tokens = files_of(run / "data")
    for _ in range(0 if when == "with the run" else 2):
        result = cli(*command, "--yes")
        assert (result.code, "--shared-tokens" in result.out, files_of(run / "data")) == (0, True, tokens)
    assert cli(*command, "--yes", "--shared-tokens").code == 0
    if when == "for export":
        assert size_of(run / "data") < sum(map(len, tokens.values())) / 2
        assert api.verify(run).damaged == []
        api.delete(run, yes=True)
    assert not run.exists()


def test_the_users_word_does_not_free_tokens_that_a_run_nearby_uses(cli, run, tmp_path):
    api.prepare(write_config(tmp_path, {"data.store": "run/data"}, run="borrower"))
    assert "borrower uses the tokens" in refused(cli, run, "delete", run, "--shared-tokens", "--yes")


@pytest.mark.slow
def test_a_run_that_filled_its_disk_is_pruned_there_and_goes_on_exactly(cli, tmp_path):
    settings = {"chunk.steps": 5, "keep.last": 10}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=25)
    with disk_with_room(tmp_path, 100_000):
        assert "milepost prune" in cli("train", config).err
        with disk_with_room(tmp_path):
            assert cli("prune", tmp_path / "run", "--set", "keep.last=2", "--yes").code == 0
        assert api.verify(config).damaged == []
        assert cli("train", tmp_path / "run").code == 0
    assert result_of(config) == unbroken()


@pytest.mark.parametrize(
    "free",
    [api.delete, partial(api.prune, overrides={"keep.last": 3}), partial(api.prune, for_export=True)],
    ids=["delete", "prune", "for export"],
)
@pytest.mark.slow
def test_on_a_full_disk_a_kill_while_making_room_is_finished_by_running_again(run, tmp_path, free):
    with disk_with_room(tmp_path), noting_contents(tmp_path) as contents:
        kept = free(run, yes=True).kept_steps
    expected = {path for path in files_of(run) if not path.startswith("ledger/")}
    entries = {path for path in next(iter(contents.values())) if "/ledger/" in path}
    before_any_entry = [files for files in contents.values() if {it for it in files if "/ledger/" in it} == entries]
    assert len(before_any_entry) > 1
    for files in before_any_entry:
        shutil.rmtree(run, ignore_errors=True)
        for path, data in files.items():
            open_store(str(tmp_path)).write(path, data)
        with disk_with_room(tmp_path), patch("milepost.storage.run.control.process_exists", return_value=False):
            free(run, yes=True)
        assert {path for path in files_of(run) if not path.startswith("ledger/")} == expected
        assert not kept or api.verify(run).intact_steps == list(kept)


def test_delete_works_on_a_disk_that_never_has_room_again(run, tmp_path):
    with disk_with_room(tmp_path, -(10**9)):
        api.delete(run, yes=True)
    assert not run.exists()
