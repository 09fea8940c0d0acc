"""What a session does next, from a table. The run has 40 steps, in chunks of 15."""

import pytest

from milepost import api
from milepost.runtime.session.loop import (
    Budget,
    ChunkBounds,
    Progress,
    Snapshot,
    chunk_seconds,
    may_overlap,
    next_action,
)
from milepost.storage.run.accounts import TimeSpent
from support.quick import in_one_process
from support.runs import entries_of, write_config


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("next")
    with in_one_process():
        api.train(write_config(folder, {"chunk.steps": 15, "chunk.minutes": 10}), stop_after_steps=1)
    return entries_of(folder / "run")[-1].state.replace(step_seconds=1.0, upload_seconds=10.0)


def at(stored, scored=(), due=(), keep=None, **changes):
    kept = [stored.latest.replace(step=step) for step in scored]
    kept += [stored.latest.replace(step=step, evaluation=None) for step in due]
    config = stored.config.model_copy(update={"keep": stored.config.keep.model_copy(update=keep or {})})
    return stored.replace(checkpoints=tuple(kept), config=config, **changes)


@pytest.mark.parametrize(
    ("state", "progress", "budget", "expected"),
    [
        ({}, {}, {}, ChunkBounds(0, 15, 600, 10)),
        ({"keep": {"milestones": (0,)}}, {}, {}, ChunkBounds(0, 0)),
        ({"keep": {"milestones": (4,)}}, {}, {}, ChunkBounds(0, 4, 600, 10)),
        ({"scored": [30]}, {}, {}, ChunkBounds(30, 40, 600, 10)),
        ({"scored": [40]}, {}, {}, None),
        # An evaluation comes first, and the newest of them, unless it is put off or machines die in it.
        ({"due": [15, 30]}, {}, {}, 30),
        ({"due": [15], "unclean_stops": 2}, {}, {}, ChunkBounds(15, 30, 600, 10)),
        ({"due": [40], "unclean_stops": 2}, {}, {}, 40),
        ({"due": [15]}, {"evaluations_put_off": True}, {}, ChunkBounds(15, 30, 600, 10)),
        ({"due": [40]}, {"evaluations_put_off": True}, {}, 40),
        # A bound leaves room for the evaluation, and a signal or the time limit does not.
        ({"scored": [15]}, {"steps": 15}, {"steps": 18}, ChunkBounds(15, 18, 600, 10)),
        ({"due": [15]}, {"steps": 15}, {"steps": 15}, 15),
        ({"scored": [15]}, {"chunks": 1}, {"chunks": 1}, None),
        ({"due": [15]}, {}, {"signalled": True}, None),
        ({"due": [15]}, {}, {"seconds_left": 0}, None),
        ({"due": [15]}, {"out_of_time": True}, {}, None),
        # The first chunk takes half of the time, so that an upload is measured.
        ({"scored": [15]}, {}, {"seconds_left": 115}, ChunkBounds(15, 30, 50, 10)),
        ({"scored": [15]}, {"commits": 1}, {"seconds_left": 115}, ChunkBounds(15, 30, 600, 10)),
        ({"scored": [15]}, {}, {"seconds_left": 16, "whole_seconds": 600}, None),
        ({"scored": [15]}, {}, {"seconds_left": 16, "whole_seconds": 20}, ChunkBounds(15, 16)),
        ({"scored": [15]}, {"commits": 1}, {"seconds_left": 16, "whole_seconds": 20}, None),
        ({"scored": [15]}, {"kills_before": 1, "commits": 1}, {}, ChunkBounds(15, 30, 120, 10)),
    ],
    ids=str,
)
def test_the_next_action(stored, state, progress, budget, expected):
    """A number stands for evaluating that step."""
    action = next_action(at(stored, **state), Progress(**progress), Budget(**budget))
    assert getattr(action, "step", action) == expected


def with_chunk(state, **settings):
    return state.replace(
        config=state.config.model_copy(update={"chunk": state.config.chunk.model_copy(update=settings)})
    )


@pytest.mark.parametrize(
    ("state", "progress", "budget", "expected"),
    [
        ({"scored": [15]}, {}, {}, True),
        # Nothing would be trained meanwhile.
        ({"scored": [25]}, {}, {}, False),
        ({}, {}, {"signalled": True}, False),
        ({}, {}, {"steps": 15}, False),
        ({}, {"chunks": 1}, {"chunks": 2}, False),
        ({}, {"out_of_time": True}, {}, False),
        ({"due": [15]}, {}, {}, False),
        ({"unclean_stops": 2}, {}, {}, False),
        # Two uploads of 10 s, with their margin, must fit before the limit. The first on a machine is measured.
        ({}, {"commits": 1}, {"seconds_left": 31}, True),
        ({}, {"commits": 1}, {"seconds_left": 29}, False),
        ({}, {}, {"seconds_left": 600}, False),
    ],
    ids=str,
)
def test_when_an_upload_may_overlap(stored, state, progress, budget, expected):
    state, progress, budget = at(stored, **state), Progress(**progress), Budget(**budget)
    assert may_overlap(with_chunk(state, overlap=True), progress, budget, 15) is expected
    assert not may_overlap(state, progress, budget, 15)


@pytest.mark.parametrize(
    ("awaits_evaluation", "budget", "expected"),
    [
        (True, {}, 15),
        (False, {}, ChunkBounds(15, 30, 600, 10)),
        (False, {"steps": 18}, ChunkBounds(15, 18, 600, 10)),
        (False, {"seconds_left": 1015}, ChunkBounds(15, 30, 500, 10)),
        (True, {"signalled": True}, None),
        (False, {"seconds_left": 29}, None),
    ],
    ids=str,
)
def test_the_action_during_an_upload(stored, awaits_evaluation, budget, expected):
    action = next_action(at(stored), Progress(), Budget(**budget), Snapshot("id", 15, 15, awaits_evaluation))
    assert getattr(action, "step", action) == expected


@pytest.mark.parametrize(("minutes", "kills", "longest"), [(10, 1, 600), ("auto", 2, 262)])
def test_after_a_kill_chunks_start_at_a_minute_and_double(stored, minutes, kills, longest):
    """A save of 10 s in lives of an hour gives 262 s by Daly's rule."""
    state = with_chunk(stored.replace(time=TimeSpent(), evaluation_seconds=0), minutes=minutes)
    lengths = [chunk_seconds(state, Progress(commits=commits, kills_before=kills)) for commits in (0, 1, 2, 4, 5000)]
    assert lengths == pytest.approx([60, 120, 240, longest, longest], abs=1)
    assert chunk_seconds(state, Progress(kills_before=kills - 1)) == pytest.approx(longest, abs=1)
