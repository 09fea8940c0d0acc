"""A run whose loss rises for good stops with its last healthy checkpoint. One whose loss heals trains on."""

import random
import re
import shlex
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.records import StepRow
from milepost.storage.run.formats import with_stability
from milepost.storage.run.health_summary import HealthSummary, Scale, afresh, after_step
from support.poison import poisoned
from support.runs import DOCUMENTS, entries_of, result_of, unbroken, write_config, write_jsonl

ADAMW = {"train.optimizer": {"name": "adamw", "lr": 3e-3}, "train.steps": 160, "model.layers": 1, "keep.last": 2}
RUINOUS = {"train.optimizer.lr": 5}


def follow(cli, advice):
    commands = re.findall(r"(?m)^  milepost (.*)", advice)
    assert [cli(*shlex.split(command)).code for command in commands] == [0, 0]


@pytest.mark.parametrize(
    "settings",
    [{"chunk.steps": 1, "data.validation": 0}, {"chunk.steps": 1000}, {"chunk.steps": 10, "chunk.overlap": True}],
    ids=str,
)
@pytest.mark.slow
def test_a_divergence_stops_the_run_whatever_its_chunks_and_says_how_to_go_on(cli, tmp_path, settings):
    api.train(write_config(tmp_path, ADAMW | settings), stop_after_steps=40)
    failure = cli("train", run := tmp_path / "run", "--amend", "--set", "train.optimizer.lr=5")
    status = api.status(run)
    assert (failure.code, status.state, status.step) == (3, "failed", 100)
    assert 40 in status.checkpoints
    assert [finding.kind for finding in status.health] == ["diverged"]
    assert f"export {run}@40" in cli("export", run, tmp_path / "out").err

    assert (cli("train", run).code, api.status(run).step) == (3, 100)
    assert cli("prepare", run).code == 0
    assert (api.status(run).state, api.status(run).error) == ("failed", status.error)

    follow(cli, failure.err)
    assert result_of(run) == unbroken(ADAMW | {"data.validation": settings.get("data.validation", 0.05)})


def test_a_real_trainer_is_halted_in_the_middle_of_its_chunk(real_trainer, tmp_path):
    config = write_config(tmp_path, ADAMW | RUINOUS | {"train.steps": 10**5, "chunk.minutes": 60})
    with patch("milepost.storage.run.health_summary._LONGEST_PERIOD_STEPS", 30), pytest.raises(api.DivergedError):
        api.train(config)
    assert 60 <= api.status(config).step < 10**4


@pytest.mark.slow
def test_a_run_that_diverges_at_its_very_end_is_not_complete(cli, tmp_path):
    api.train(write_config(tmp_path, ADAMW | {"train.steps": 48, "data.validation": 0}), stop_after_steps=40)
    assert cli("train", run := tmp_path / "run", "--amend", "--set", "train.optimizer.lr=5").code == 3
    assert cli("train", run).code == 3
    assert (api.status(run).state, api.status(run).step) == ("failed", 48)
    assert cli("train", run, "--set", "train.on_divergence=continue", "--json").json["state"] == "complete"


@pytest.mark.slow
def test_a_run_that_trains_on_still_keeps_its_last_healthy_checkpoint(quick, tmp_path):
    settings = ADAMW | {"chunk.steps": 10, "data.validation": 0, "train.on_divergence": "continue"}
    api.train(write_config(tmp_path, settings), stop_after_steps=40)
    status = api.train(run := tmp_path / "run", RUINOUS, amend=True).status
    assert (status.state, status.checkpoints) == ("complete", (40, 150, 160))
    api.prune(run, for_export=True, yes=True)
    assert api.status(run).checkpoints == (40, 160)


@pytest.mark.slow
def test_the_advice_works_for_a_run_that_was_never_healthy(cli, tmp_path):
    follow(cli, cli("train", write_config(tmp_path, ADAMW | RUINOUS)).err)
    assert api.status(tmp_path / "run").state == "complete"


@pytest.mark.slow
def test_the_advice_changes_something_where_no_amendment_was_the_cause(cli, tmp_path):
    ramp = {"train.optimizer.lr": 3, "train.schedule": {"name": "constant", "warmup_steps": 600}, "chunk.steps": 5}
    advice = cli("train", write_config(tmp_path, ADAMW | ramp | {"train.steps": 300})).err
    assert "--skip-batches" in advice
    follow(cli, advice)
    assert api.status(tmp_path / "run").state == "complete"


@pytest.mark.slow
def test_the_advice_lowers_the_rates_of_the_embedding_and_the_head_too(cli, tmp_path):
    muon = {"train.optimizer": {"name": "muon", "lr": 0.01, "embedding_lr": 0.1, "head_lr": 30}}
    follow(cli, cli("train", write_config(tmp_path, ADAMW | muon)).err)
    assert api.status(tmp_path / "run").state == "complete"
    optimizer = entries_of(tmp_path / "run")[-1].state.config.train.optimizer
    assert (optimizer.lr, optimizer.embedding_lr, optimizer.head_lr) == (0.005, 0.05, 0.0073)


def test_the_advice_says_that_it_takes_a_branch_back_to_its_parents_data(cli, tmp_path):
    api.train(write_config(tmp_path, ADAMW), stop_after_steps=20)
    other = write_jsonl(tmp_path / "other.jsonl", DOCUMENTS[:40])
    api.branch(tmp_path / "run", tmp_path / "child", RUINOUS | {"data.train": str(other), "train.steps": 30})
    assert "undoes the amendment (the change of data)" in cli("train", tmp_path / "child").err


@pytest.mark.slow
def test_steps_that_turn_non_finite_after_a_rise_lead_back_to_before_it(cli, tmp_path):
    with poisoned(config := write_config(tmp_path, ADAMW | {"chunk.steps": 10}), range(71, 90)):
        api.train(config, stop_after_steps=40)
        advice = cli("train", config, "--amend", "--set", "train.optimizer.lr=5").err
    assert "10 steps in a row were skipped" in advice
    assert f"milepost rollback {tmp_path}/run@40\n" in advice


@pytest.mark.slow
def test_a_real_rise_that_heals_is_no_divergence(quick, tmp_path):
    api.train(write_config(tmp_path, ADAMW | {"train.steps": 250, "chunk.steps": 20}), stop_after_steps=60)
    api.train(run := tmp_path / "run", {"train.optimizer.lr": 0.5}, amend=True, stop_after_steps=3)
    status = api.train(run, {"train.optimizer.lr": 3e-3}, amend=True).status
    losses = [row.loss for row in api.metrics(run)]
    assert min(losses[63:73]) > losses[59] + 1.5
    assert status.state == "complete"


@pytest.mark.parametrize("settings", [{}, {"train.spike_sigmas": 4}], ids=str)
@pytest.mark.slow
def test_an_amendment_to_harder_data_is_neither_a_divergence_nor_a_spike_at_every_step(quick, tmp_path, settings):
    chance = random.Random(0)
    noise = ["".join(chr(chance.randrange(0x400, 0x800)) for _ in range(100)) for _ in range(200)]
    api.train(write_config(tmp_path, ADAMW | settings), stop_after_steps=60)
    harder = {"data.train": str(write_jsonl(tmp_path / "noise.jsonl", noise))}
    status = api.train(run := tmp_path / "run", harder, amend=True).status
    rows = list(api.metrics(run))
    assert min(row.loss for row in rows[60:70]) > rows[59].loss + 1.5
    assert status.state == "complete"
    assert sum(bool(row.skipped) for row in rows) == 5 * bool(settings)


def test_a_run_of_format_2_that_is_diverging_keeps_the_checkpoint_before_the_rise(quick, tmp_path):
    api.train(write_config(tmp_path, ADAMW | {"chunk.steps": 10}), stop_after_steps=40)
    api.train(tmp_path / "run", RUINOUS, amend=True, stop_after_steps=20)
    state = entries_of(tmp_path / "run")[-1].state
    vitals = HealthSummary.model_validate(with_stability(state.vitals.model_dump(mode="json", exclude={"stability"})))
    assert (state.replace(vitals=vitals).last_healthy.step, vitals.stability.is_high) == (40, True)


def judged(levels, sigma=0.05, total_steps=2000, amended_at=None):
    """Lays noise on these losses of a model with 32,768 tokens. Returns the step that diverged, and the healthy one."""
    chance, vitals, scale = random.Random(0), HealthSummary(), Scale(10.4, 7.0, total_steps)
    for step, level in enumerate(levels, 1):
        row = StepRow.model_construct(
            step=step, loss=level + chance.gauss(0, sigma), lr=min(step, 100), seq_len=8, targets=8, skipped=None
        )
        vitals = after_step(vitals, row, scale)
        if vitals.stability.diverged_at:
            return step, vitals.stability.healthy_step
        if step == amended_at:
            vitals = afresh(vitals, step)
    return None


def falling(start, end, steps):
    return [end + (start - end) * 0.01 ** (step / steps) for step in range(steps)]


LEARNING = falling(10.4, 3, 200) + [3] * 100


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (LEARNING + [7] * 200, (360, 299)),
        (LEARNING + falling(500, 100, 2000), (360, 299)),
        (falling(10.4, 4, 50) + [7.2] * 200, (110, 49)),
        (LEARNING + [12] * 40 + [3] * 200, None),
        (LEARNING + falling(12, 3, 600), None),
        (falling(10.4, 6, 30) + falling(25, 4, 150) + [4] * 100, None),
        (LEARNING + [3.8] * 500, None),
    ],
    ids=["collapse", "blow-up", "in the warm-up", "short", "heals slowly", "heals in the warm-up", "small"],
)
def test_a_rise_is_a_divergence_only_if_it_is_large_and_does_not_heal(levels, expected):
    assert judged(levels) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (LEARNING + falling(3, 0.1, 20) + [0.1] * 100 + falling(8, 3, 40) + [3] * 200, None),
        (LEARNING + ([0.3] * 50 + [3] * 100) * 3, None),
        (LEARNING + [0.3] * 50 + [7] * 200, (410, 349)),
        (LEARNING + [0.3] * 400 + [3] * 200, (760, 699)),
        (falling(10.4, 6.9, 40) + [6.8] * 10 + falling(6.2, 4, 100) + [7.2] * 200, (210, 149)),
    ],
    ids=["one line repeated", "again and again", "and then a collapse", "a gain that had lasted", "fast learning"],
)
def test_a_stretch_of_easy_text_does_not_make_the_usual_loss_a_divergence(levels, expected):
    assert judged(levels) == expected


def test_a_long_run_waits_longer_for_a_rise_to_heal():
    levels = LEARNING + [8] * 300 + [3] * 500
    assert (judged(levels), judged(levels, total_steps=20_000)) == ((360, 299), None)


def test_other_data_sets_a_new_level_but_excuses_no_rise_that_has_begun():
    levels = LEARNING + [6] * 200
    assert (judged(levels, amended_at=300), judged(levels, amended_at=320)) == (None, (380, 299))


@pytest.mark.parametrize("sigma", [0.01, 0.3, 1.0])
@pytest.mark.parametrize("level", [2.5, 6.9])
def test_noise_alone_is_never_a_divergence(sigma, level):
    assert judged([level] * 5000, sigma, total_steps=5000) is None


@pytest.mark.parametrize(
    ("after_the_shift", "diverges"),
    [
        ([3.0, 6.5] * 50, False),
        ([3.0, 6.5, 6.5] * 33, False),
        ([4.0] + [30.0] * 99, True),
        ([4.0] * 20 + [8.0] * 80, True),
    ],
    ids=["a row of each in turn", "the easy row first", "blow-up at once", "collapse later"],
)
def test_a_shift_of_the_mixture_excuses_harder_text_and_no_more(after_the_shift, diverges):
    vitals = HealthSummary()
    scale = Scale(10.4, 7.0, 50 + len(after_the_shift), mixture_shifts=frozenset([50]))
    for step, loss in enumerate([3.0] * 50 + after_the_shift, 1):
        row = StepRow.model_construct(step=step, loss=loss, lr=0.01, seq_len=8, targets=8, skipped=None)
        vitals = after_step(vitals, row, scale)
    assert bool(vitals.stability.diverged_at) == diverges
