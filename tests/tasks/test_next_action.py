"""What a session does next, from a table. The run has 40 steps, in chunks of 15."""

import pytest

from milepost import api
from milepost.tasks.session.loop import Bounds, Budget, Progress, next_action
from support.quick import in_one_process
from support.runs import entries_of, write_config


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("next")
    with in_one_process():
        api.train(write_config(folder, {"chunk.steps": 15}), stop_after_steps=1)
    return entries_of(folder / "run")[-1].state.replace(step_seconds=1.0, upload_seconds=10.0)


def at(stored, scored=(), due=(), keep=None, **changes):
    kept = [stored.latest.replace(step=step) for step in scored]
    kept += [stored.latest.replace(step=step, evaluation=None) for step in due]
    config = stored.config.model_copy(update={"keep": stored.config.keep.model_copy(update=keep or {})})
    return stored.replace(checkpoints=tuple(kept), config=config, **changes)


@pytest.mark.parametrize(
    ("state", "progress", "budget", "expected"),
    [
        ({}, {}, {}, Bounds(0, 15, 600, 10)),
        ({"keep": {"milestones": (0,)}}, {}, {}, Bounds(0, 0)),
        ({"keep": {"milestones": (4,)}}, {}, {}, Bounds(0, 4, 600, 10)),
        ({"scored": [30]}, {}, {}, Bounds(30, 40, 600, 10)),
        ({"scored": [40]}, {}, {}, None),
        # An evaluation comes first, and the newest of them, unless it is put off or machines die in it.
        ({"due": [15, 30]}, {}, {}, 30),
        ({"due": [15], "unclean_stops": 2}, {}, {}, Bounds(15, 30, 600, 10)),
        ({"due": [40], "unclean_stops": 2}, {}, {}, 40),
        ({"due": [15]}, {"evaluations_put_off": True}, {}, Bounds(15, 30, 600, 10)),
        ({"due": [40]}, {"evaluations_put_off": True}, {}, 40),
        # A bound leaves room for the evaluation, and a signal or the time limit does not.
        ({"scored": [15]}, {"steps": 15}, {"steps": 18}, Bounds(15, 18, 600, 10)),
        ({"due": [15]}, {"steps": 15}, {"steps": 15}, 15),
        ({"scored": [15]}, {"chunks": 1}, {"chunks": 1}, None),
        ({"due": [15]}, {}, {"signalled": True}, None),
        ({"due": [15]}, {}, {"seconds_left": 0}, None),
        ({"due": [15]}, {"out_of_time": True}, {}, None),
        # The first chunk takes half of the time, so that an upload is measured.
        ({"scored": [15]}, {}, {"seconds_left": 115}, Bounds(15, 30, 50, 10)),
        ({"scored": [15]}, {"commits": 1}, {"seconds_left": 115}, Bounds(15, 30, 600, 10)),
        ({"scored": [15]}, {}, {"seconds_left": 16, "whole_seconds": 600}, None),
        ({"scored": [15]}, {}, {"seconds_left": 16, "whole_seconds": 20}, Bounds(15, 16)),
        ({"scored": [15]}, {"commits": 1}, {"seconds_left": 16, "whole_seconds": 20}, None),
        ({"scored": [15]}, {"follows_a_kill": True, "commits": 1}, {}, Bounds(15, 30, 120, 10)),
    ],
    ids=str,
)
def test_the_next_action(stored, state, progress, budget, expected):
    """A number stands for evaluating that step."""
    action = next_action(at(stored, **state), Progress(**progress), Budget(**budget))
    assert getattr(action, "step", action) == expected
