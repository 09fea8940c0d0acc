"""The length of `auto` chunks, and what `status` advises."""

import math

import pytest

from milepost import api
from milepost.core.config import Config
from milepost.core.config.loading import merge, nest
from milepost.monitoring import goodput
from milepost.storage.run.accounts import TimeSpent
from milepost.storage.run.state import RunState
from support.runs import TINY, entries_of, write_config

HOUR = 3600


def state_with(settings=None, time=None, **fields):
    config = Config.model_validate(merge(TINY, nest(settings or {})))
    return RunState(config=config, time=TimeSpent(**time or {}), step_seconds=1, **fields)


@pytest.mark.parametrize(("cost", "life"), [(2, HOUR), (107, 4 * HOUR), (300, HOUR), (600, 900)])
def test_the_rule_finds_the_least_expected_time(cost, life):
    """Under exponential failures, a second of work takes this long on average."""
    best = min(range(1, 10_000), key=lambda length: math.expm1((length + cost) / life) / length)
    assert goodput.young_daly_seconds(cost, life) == pytest.approx(best, rel=0.02)


def lived(*lives, **fields):
    state = state_with(**fields)
    for seconds in lives:
        state = goodput.with_lost_work(state.replace(time=state.time.plus(steps=seconds)))
    return state


def test_the_mean_life_starts_at_a_prior_and_follows_the_latest_machines():
    assert goodput.mean_life_seconds(lived()) == HOUR
    assert goodput.mean_life_seconds(lived(3 * HOUR)) == 2 * HOUR
    assert goodput.mean_life_seconds(lived(*[100 * HOUR] * 20, *[180] * 8)) == (HOUR + 8 * 180) / 9


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, 60),
        ({"upload_seconds": 8, "evaluation_seconds": 2}, 262),
        ({"upload_seconds": 10, "evaluation_seconds": 50, "settings": {"evaluate.every_steps": 1000}}, 262),
        ({"upload_seconds": 100, "snapshot_seconds": 10}, 262),
        ({"upload_seconds": 400, "snapshot_seconds": 10}, 500),
        ({"upload_seconds": 100, "time": {"steps": 1000 * HOUR}}, HOUR),
    ],
    ids=str,
)
def test_the_length_of_an_automatic_chunk(fields, seconds):
    assert goodput.best_chunk_seconds(state_with(**fields)) == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize(
    ("settings", "time", "fields", "named"),
    [
        ({}, {"saving": 100}, {"upload_seconds": 2}, None),
        ({}, {"saving": 4000}, {"upload_seconds": 107}, "chunk.overlap"),
        (
            {"chunk.steps": 10},
            {"saving": 4000, "evaluation": 4000},
            {"upload_seconds": 1, "evaluation_seconds": 1},
            "auto",
        ),
        ({}, {"redone": 3000}, {"lost_at": (9000, 20_000)}, "preemption_notice"),
        ({}, {"evaluation": 3000}, {"evaluation_seconds": 100}, "evaluate.tokens"),
        ({}, {"start_up": 3000}, {"starts": 20}, "less often"),
        ({}, {"start_up": 3000}, {"starts": 1}, None),
        ({"chunk.overlap": True}, {"saving": 4000}, {"upload_seconds": 4000, "snapshot_seconds": 2}, "faster store"),
    ],
    ids=str,
)
def test_the_advice_names_the_largest_loss_that_a_change_would_cure(settings, time, fields, named):
    advice = goodput.advice(state_with(settings, {"steps": 10 * HOUR} | time, **fields))
    assert named in advice.change if named else advice is None


def test_status_shows_goodput(cli, tmp_path):
    cli("train", config := write_config(tmp_path))
    found = cli("status", config, "--json").json
    assert found["goodput"] == pytest.approx(found["seconds"]["steps"] / sum(found["seconds"].values()))
    assert f"{found['goodput']:.1%} of that time" in cli("status", config).out


@pytest.mark.parametrize(
    ("first", "later"),
    [({}, ("auto", "auto")), ({"steps": 500, "minutes": 10}, (500, 10)), ({"steps": 500}, (500, "auto"))],
)
def test_a_run_keeps_its_kind_of_chunk_when_the_file_names_none(quick, tmp_path, first, later):
    api.train(config := write_config(tmp_path), {"chunk": first}, stop_after_steps=1)
    api.train(config, stop_after_steps=1)
    chunk = entries_of(tmp_path / "run")[-1].state.config.chunk
    assert (chunk.steps, chunk.minutes) == later


@pytest.mark.parametrize("minutes", ["0", "-1", "true", "soon", ".inf", ".nan"])
def test_minutes_are_a_positive_number_or_auto(cli, tmp_path, minutes):
    result = cli("train", write_config(tmp_path), "--set", f"chunk.minutes={minutes}")
    assert (result.code, "a positive number or `auto`" in result.err) == (2, True)
