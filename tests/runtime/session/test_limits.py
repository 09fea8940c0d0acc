"""Runs that shorten themselves for `train.finish_by` and `train.max_cost`, on a clock that only steps advance."""

import re
import shutil
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from milepost import api
from milepost.core.config.loading import nest, parse_overrides, parse_settings, validate
from milepost.core.errors import BadInputError
from milepost.flows import pipeline
from milepost.monitoring.alerts import alerts_for
from milepost.runtime.session.limits import Moment, bounded_chunk, new_ending
from milepost.runtime.session.loop import ChunkBounds
from milepost.runtime.session.opening import open_session
from milepost.runtime.setup import shortening
from milepost.runtime.setup.request import Request
from milepost.runtime.trainer.step_loop import StepLoop
from milepost.runtime.trainer.worker import Worker
from milepost.storage.run.accounts import TimeSpent, Waits
from support.planted import write_planted
from support.quick import in_one_process
from support.runs import DOCUMENTS, TINY, entries_of, refused, result_of, unbroken, write_config, write_jsonl
from support.stages import steps_of, write_stages

START = datetime(2030, 1, 1, tzinfo=UTC)
# A step takes an hour and costs 1, beside which the time that the test really takes is nothing.
HOUR = 3600
STAGE_SETTINGS = {"chunk.steps": 6, "hardware.price_per_hour": 1, "evaluate": {"every_steps": 1000, "tokens": 32}}
SETTINGS = STAGE_SETTINGS | {"train.steps": 60}


def after(hours):
    return (START + timedelta(hours=hours)).isoformat()


class Clock:
    hours = 0.0

    def now(self):
        return START.timestamp() + HOUR * self.hours


@pytest.fixture
def clock(quick, monkeypatch):
    clock = Clock()
    measured_row = StepLoop._row

    def row(loop, run, queued):
        clock.hours += 1
        speed = run.config.train.step_tokens / HOUR
        return measured_row(loop, run, queued).replace(seconds=HOUR, tokens_per_second=speed)

    monkeypatch.setattr(StepLoop, "_row", row)
    monkeypatch.setattr(shortening, "now", clock.now)
    return clock


def rates_of(run):
    rates = [row.lr for row in api.metrics(run)]
    return [rate / max(rates) for rate in rates]


def decisions_of(run):
    return [entry for entry in entries_of(run) if entry.kind == "amend"]


def replayed(run, folder, settings):
    """Trains a run without limits, and gives it each recorded decision as an amendment."""
    folder.mkdir()
    api.prepare(config := write_config(folder, settings))
    asked = entries_of(folder / "run")[-1].state.config.train
    asked_length = {f"train.{key}": getattr(asked, key) for key in ("steps", "tokens", "epochs") if getattr(asked, key)}
    for entry in decisions_of(run):
        if steps := entry.state.step - api.status(config).step:
            api.train(folder / "run", stop_after_steps=steps)
        recorded = parse_overrides(re.findall(r"train\.[\w.]+=\S+", entry.note)) or asked_length
        api.prepare(folder / "run", {"train.schedule.anneal": None} | recorded, amend=True)
    api.train(folder / "run")
    return result_of(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"train.finish_by": after(40)}, {"train.max_cost": 40}], ids=str)
def test_a_run_ends_decayed_evaluated_and_exported_within_its_limit(clock, cli, tmp_path, monkeypatch, limit):
    loads = []
    read = Worker._read
    monkeypatch.setattr(Worker, "_read", lambda worker, command: loads.append(command) or read(worker, command))
    config = write_config(tmp_path, SETTINGS | limit | {"export": "model"})
    api.train(config, stop_after_steps=12)
    api.train(tmp_path / "run", stop_after_steps=6)
    status = api.train(config).status

    assert (status.state, status.shortened_from, status.exports[0].state) == ("complete", 60, "exported")
    assert 36 < clock.hours <= 40
    assert status.validation_loss is not None
    assert len(loads) == 3
    # It was decided before the decay, so it is the very run that asks for that length.
    assert result_of(config) == unbroken({"train.steps": status.step})
    assert f"{status.step} of {status.step} (shortened from 60)" in cli("status", config).out
    alerts = alerts_for(status, entries_of(tmp_path / "run")[-1].state)
    assert f"shortened to {status.step} of its 60 steps" in alerts[0].body
    assert entries_of(tmp_path / "run")[-1].state.revised_slot == 0

    clock.hours = 100
    entries = len(entries_of(tmp_path / "run"))
    assert cli("train", config).code == 0
    assert len(entries_of(tmp_path / "run")) == entries


MIXTURE = {
    "data.train": [{"name": "a", "path": "corpus.jsonl", "weight": 3}, {"name": "b", "path": "b.jsonl", "weight": 1}],
    "data.weight_schedule": [{"after_ratio": 0.8, "weights": {"a": 1, "b": 3}}],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"chunk.overlap": True, "train.average": {"every_steps": 2}, "train.ffn_dropout": [0, 0.2]},
        {"train.schedule.name": "cosine", "train.steps": None, "train.tokens": 60 * 128} | MIXTURE,
        {"train.schedule.name": "linear", "train.steps": None, "train.epochs": 2.5, "data.train": "b.jsonl"},
        {"train.schedule.name": "constant"},
        {"train.schedule.warmup_steps": 50},
    ],
    ids=["wsd", "cosine in tokens", "linear in epochs", "constant", "long warm-up"],
)
def test_the_recorded_amendments_give_the_same_bits(clock, tmp_path, settings):
    small = write_jsonl(tmp_path / "b.jsonl", [text[:100] for text in DOCUMENTS[:36]])
    settings = SETTINGS | settings
    if "data.weight_schedule" in settings:
        settings["data.train"] = [MIXTURE["data.train"][0], MIXTURE["data.train"][1] | {"path": str(small)}]
    elif "data.train" in settings:
        settings["data.train"] = str(small)
    config = write_config(tmp_path, settings | {"train.finish_by": after(48)})
    api.train(config, stop_after_steps=20)
    clock.hours += 12
    status = api.train(config).status

    assert len(decisions_of(tmp_path / "run")) >= 2
    assert 44 <= clock.hours <= 48
    rates = rates_of(config)
    assert rates[-1] < 0.2
    assert all(-0.2 < later - earlier <= 0 for earlier, later in pairwise(rates[-6:]))
    assert replayed(tmp_path / "run", tmp_path / "again", settings) == result_of(config)
    plan = entries_of(tmp_path / "run")[-1].state.plan
    if "data.weight_schedule" in settings:
        assert plan.segments[-1].after_step == pytest.approx(0.8 * status.step, abs=1)
    if "train.average" in settings:
        assert entries_of(tmp_path / "run")[-1].state.latest.has_average


@pytest.mark.slow
def test_a_run_that_recovers_from_a_divergence_still_keeps_its_deadline(clock, tmp_path):
    settings = {"train.finish_by": after(330), "chunk.steps": 40, "evaluate.every_steps": 1000}
    status = api.train(config := write_planted(tmp_path, range(61, 181), settings)).status
    assert (status.state, status.shortened_from, len(status.recoveries)) == ("complete", 300, 1)
    assert 0.9 * 330 < clock.hours <= 330
    assert rates_of(config)[-1] < 0.05


@pytest.mark.slow
def test_a_machine_that_comes_back_too_late_does_the_shortest_decay(clock, tmp_path):
    config = write_config(tmp_path, SETTINGS | {"train.finish_by": after(100)})
    api.train(config, stop_after_steps=12)
    assert not decisions_of(tmp_path / "run")
    clock.hours = 200
    status = api.train(config).status
    assert rates_of(config)[12:] == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
    assert "too late to keep train.finish_by" in status.health[-1].message


@pytest.mark.slow
def test_a_run_grows_back_with_its_limit_but_not_past_its_length(clock, tmp_path):
    config = write_config(tmp_path, SETTINGS | {"train.max_cost": 20})
    first_end = api.train(config).status.step
    assert 18 <= first_end <= 20
    assert 36 < api.train(tmp_path / "run", {"train.max_cost": 40}).status.cost <= 40
    status = api.train(tmp_path / "run", {"train.max_cost": None}).status
    assert (status.step, status.shortened_from, status.health) == (60, None, ())
    assert first_end in status.checkpoints
    assert replayed(tmp_path / "run", tmp_path / "again", SETTINGS) == result_of(config)


@pytest.mark.slow
def test_rollback_amendment_and_branch_of_a_shortened_run(clock, tmp_path):
    run = tmp_path / "run"
    config = write_config(tmp_path, SETTINGS | {"train.finish_by": after(30), "keep.every_steps": 12})
    first_end = api.train(config).status.step

    api.branch(f"{run}@12", tmp_path / "branch")
    branch = entries_of(tmp_path / "branch")[-1].state
    assert (branch.plan.total_steps, branch.config.train.finish_by) == (60, None)

    api.rollback(f"{run}@12")
    assert api.status(run).total_steps == first_end
    clock.hours = 12
    api.train(config)
    assert 27 <= clock.hours <= 30
    assert rates_of(run)[-1] < 0.1
    expected = result_of(run)

    clock.hours = 50
    assert api.train(run, {"train.clip_norm": 2}, amend=True).status.state == "complete"
    assert result_of(run) == expected


@pytest.mark.slow
def test_the_time_between_machines_is_a_wait_unless_a_person_chose_it(quick, tmp_path, monkeypatch):
    config = write_config(tmp_path, SETTINGS | {"train.finish_by": "2999-01-01T00:00Z"})
    api.train(config, stop_after_steps=1)
    api.train(config, stop_after_steps=1)
    assert entries_of(tmp_path / "run")[-1].state.waits == Waits()

    tomorrow = entries_of(tmp_path / "run")[-1].time + 24 * HOUR
    tick = Request(target=str(tmp_path / "run"), purpose="continue", stop_after_steps=1)
    with monkeypatch.context() as patched:
        patched.setattr("time.time", lambda: tomorrow)
        with open_session(tick.replace(asked_at=tomorrow)) as session:
            pipeline.train(session)
    state = entries_of(tmp_path / "run")[-1].state
    assert state.waits.seconds == pytest.approx(24 * HOUR)
    assert state.spending.cost < 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    with in_one_process():
        api.train(write_config(folder, SETTINGS | {"train.steps": 100_000}), stop_after_steps=1)
    return entries_of(folder / "run")[-1].state


def at_step_1000(state, limit, **fields):
    """It has taken 1,000 steps of a second each, and has lost no time."""
    settings = state.config.model_dump(mode="json")
    settings["train"] |= limit
    fields = {"time": TimeSpent(steps=1000), "step_seconds": 1, "upload_seconds": 0, "first_start_seconds": 0} | fields
    return state.replace(
        config=validate(settings, ""),
        checkpoints=(state.latest.replace(step=1000),),
        spending=state.spending.replace(cost=1000 / HOUR),
        evaluation_seconds=1e-9,
        **fields,
    )


@pytest.mark.slow
def test_waiting_counts_against_a_deadline_and_costs_no_money(trained):
    waits = Waits(seconds=1000, longest_seconds=10)
    moment = Moment(START.timestamp(), 1000)
    deadline = at_step_1000(trained, {"finish_by": after(8000 / HOUR)}, waits=waits)
    cost = at_step_1000(trained, {"max_cost": 10_000 / HOUR}, waits=waits)
    # Each limit is 10,000 s in all, of which 300 are the margin. Half of the time before the deadline is waiting.
    assert new_ending(deadline, moment).step == pytest.approx(1000 + 7700 / 2, abs=1)
    assert new_ending(cost, moment).step == pytest.approx(9700, abs=1)


@pytest.mark.slow
def test_a_long_run_that_gets_a_near_deadline_keeps_it(trained):
    state = at_step_1000(trained, {"finish_by": after(100 / HOUR)}, time=TimeSpent(steps=90_000))
    ending = new_ending(state, Moment(START.timestamp(), 39_000))
    assert 39_050 < ending.step < 39_100
    assert not ending.is_late


@pytest.mark.slow
def test_time_is_set_aside_for_exports_and_tasks(trained):
    state = at_step_1000(trained, {"max_cost": 10_000 / HOUR}, upload_seconds=100)
    moment = Moment(START.timestamp(), 1000)
    exporting = state.replace(config=validate(state.config.model_dump(mode="json") | {"export": "/model"}, ""))
    task = {"name": "a", "shots": 0, "definition": state.plan.corpus, "data": state.plan.corpus.replace(size=128 * 200)}
    scoring = state.replace(plan=state.plan.model_validate(dict(state.plan) | {"tasks": [task]}))
    plain, with_export, with_tasks = (new_ending(each, moment).step for each in (state, exporting, scoring))
    assert plain <= 9700 - 100
    assert with_export <= plain - 300
    assert with_tasks <= plain - 200


@pytest.mark.slow
def test_a_long_chunk_ends_before_the_decay_must_begin(trained):
    state = at_step_1000(trained, {"finish_by": after(1)})
    a_day = ChunkBounds(1000, 100_000, 24 * HOUR)
    assert bounded_chunk(a_day, state, Moment(START.timestamp(), 1000)) == ChunkBounds(1000, 1900, 900)

    # One slow step, which may have compiled the network, decides nothing.
    first = state.replace(checkpoints=trained.checkpoints, step_seconds=600)
    assert new_ending(first, Moment(START.timestamp(), 1)) is None
    assert bounded_chunk(a_day, first, Moment(START.timestamp(), 1)).seconds == 60


@pytest.mark.parametrize(
    "written",
    ["2030-01-01T01:00+01:00", "2030-01-01T01:00:00+01:00", "2029-12-31 19:00:00 -5", "'2030-01-01 00:00:00Z'"],
)
def test_a_deadline_is_the_same_moment_however_it_is_written(written):
    from_file = parse_settings(f"train:\n  finish_by: {written}", "")["train"]
    from_set = nest(parse_overrides([f"train.finish_by={written}"]))["train"]
    for train in (from_file, from_set):
        config = validate(TINY | {"train": TINY["train"] | train}, "")
        assert validate(config.model_dump(mode="json"), "").train.finish_by == START


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("finish_by=2999-01-08T17:00", "no time zone"),
        ("finish_by=2999-01-08 17:00:00", "no time zone"),
        ("finish_by=2999-01-08", "a date, a time and a zone"),
        ("finish_by=1900000000", "a date, a time and a zone"),
        ("finish_by=Friday", "a date, a time and a zone"),
        ("finish_by=2020-01-08T17:00Z", "in the past"),
        ("max_cost=50", "hardware.price_per_hour"),
        ("max_cost=0", "greater than 0"),
    ],
)
@pytest.mark.parametrize("write", [write_config, write_stages])
def test_a_limit_that_cannot_be_kept_to_is_refused(cli, tmp_path, write, setting, cause):
    assert cause in refused(cli, tmp_path, "train", write(tmp_path), "--set", f"train.{setting}")


def test_a_sweep_takes_no_limit(cli, tmp_path):
    config = write_config(tmp_path, SETTINGS | {"train.max_cost": 50})
    assert "another length" in refused(cli, tmp_path, "sweep", config, "--vary", "seed=1,2")


LONG_STAGES = {"pretrain": {"train.steps": 60}, "longer": {"train.steps": 30}, "chat": {"train.steps": 30}}


@pytest.mark.slow
def test_stages_share_the_limit_of_the_whole_and_keep_their_own(clock, tmp_path):
    stages = LONG_STAGES | {"longer": {"train.steps": 30, "train.max_cost": 14}}
    config = write_stages(tmp_path, shared=STAGE_SETTINGS | {"train.max_cost": 80}, **stages)
    status = api.train(config).status
    pretrain, longer, _ = steps_of(config)
    assert 36 <= pretrain <= 40
    assert 12 <= longer <= 14
    assert 72 < status.cost <= 80
    assert (status.state, status.shortened_from) == ("complete", 120)

    api.train(tmp_path / "run", {"train.max_cost": None})
    assert steps_of(config) == [pretrain, longer, 30]


@pytest.mark.slow
def test_stages_end_after_their_deadline_on_a_machine_with_only_the_store(clock, tmp_path):
    (home := tmp_path / "home").mkdir()
    stages = LONG_STAGES | {"chat": {"train.steps": 30, "train.finish_by": after(70)}}
    api.train(write_stages(home, shared=STAGE_SETTINGS | {"train.finish_by": after(80)}, **stages), stop_after_steps=12)
    shutil.move(home / "run", tmp_path / "run")
    shutil.rmtree(home)
    clock.hours = 100
    assert api.train(tmp_path / "run").status.state == "complete"
    assert steps_of(tmp_path / "run") == [22, 10, 10]
    with pytest.raises(BadInputError, match="in the past"):
        api.train(tmp_path / "run", {"stages.chat.train.finish_by": after(90)})


@pytest.mark.slow
def test_a_trainer_in_its_own_process_follows_the_new_end(real_trainer, tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(shortening, "now", clock.now)

    def pass_the_deadline(event):
        if isinstance(event, api.Stepped) and event.row.step == 12:
            clock.hours = 200

    config = write_config(tmp_path, SETTINGS | {"train.finish_by": after(100), "chunk.overlap": True})
    api.train(config, subscribers=[pass_the_deadline])
    assert rates_of(config)[12:] == pytest.approx([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])
