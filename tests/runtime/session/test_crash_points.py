"""A killed writer leaves the store as it was at that moment. So one run is watched, the store's content is
noted before and after every operation, and a restart is tried from each content that occurred."""

import pytest

from milepost import api
from milepost.storage.store import open_store
from support.crashes import noting_contents
from support.runs import entries_of, files_of, garbage_in, result_of, write_config

SETTINGS = {"train.steps": 10, "chunk.steps": 2, "keep.last": 2, "evaluate.tokens": 32, "model.layers": 1}


def finish(config, run):
    """Trains to step 8, rolls back to 6 past one batch, and trains to the end, from wherever the run is."""

    def train(**options):
        return api.train(config, {"run": run}, take_over=True, **options)

    if "rollback" not in [entry.kind for entry in entries_of(run)]:
        step = entries_of(run)[-1].state.step if entries_of(run) else 0
        if step < 8:
            train(stop_after_steps=8 - step)
        api.rollback(f"{run}@6", skip_batches=1, take_over=True)
    status = train().status
    return result_of(run), status.state, status.checkpoints, status.validation_loss


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True], ids=["blocking", "overlap"])
def test_a_crash_around_any_store_operation_changes_nothing_in_the_end(quick, tmp_path, place, overlap):
    config, watched = write_config(tmp_path, SETTINGS | {"chunk.overlap": overlap}), tmp_path / "watched"
    with noting_contents(watched) as contents:
        expected = finish(config, str(watched))
    assert expected[1:3] == ("complete", (8, 10))
    assert {entry.kind for entry in entries_of(watched)} >= {"plan", "commit", "evaluation", "rollback", "release"}
    assert len(contents) > 60
    assert any(entry.state.snapshot_seconds for entry in entries_of(watched)) == overlap

    # Every content is tried on a folder. A bucket is slower, and gets every sixth.
    for number, files in enumerate(list(contents.values())[:: 6 if place.startswith("s3") else 1]):
        store = open_store(run := f"{place}/{number}")
        for path, data in files.items():
            store.write(path, data)
        assert finish(config, run) == expected, sorted(files)
        assert garbage_in(run) == []
        assert len([path for path in files_of(run) if path.startswith("data/pieces")]) == 2
