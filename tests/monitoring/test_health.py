import random
from pathlib import Path
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.errors import DivergedError
from milepost.monitoring.health import Activity, findings
from milepost.storage.run.health_summary import HealthSummary, after_chunk
from milepost.storage.run.history import with_health_summary
from milepost.storage.run.ledger import open_run
from milepost.storage.store import open_store
from support.oversight import killed_holder
from support.poison import poisoned
from support.quick import in_one_process
from support.runs import DOCUMENTS, write_config, write_jsonl

FAR_TOO_HIGH = {"train.optimizer": {"name": "adamw", "lr": 3}, "train.on_divergence": "continue"}


def kinds(run):
    return [finding.kind for finding in api.status(run).health]


def every_finding(config, **options):
    """Trains, and looks at the run after each commit and evaluation."""
    found = set()

    def look(event):
        if isinstance(event, api.Committed | api.Evaluated):
            found.update(kinds(config))

    api.train(config, subscribers=[look], **options)
    return found


def test_a_run_with_a_rate_of_3_is_not_just_complete(cli, tmp_path):
    config = write_config(tmp_path, FAR_TOO_HIGH)
    assert "Warning: The loss has diverged" in cli("train", config).out
    [finding] = cli("status", config, "--json").json["health"]
    assert (set(finding), finding["kind"]) == ({"kind", "message"}, "diverged")
    assert "lower train.optimizer.lr" in finding["message"]
    assert "The loss has diverged" in cli("status", config).out
    assert "The loss has diverged" in cli("list", tmp_path).out


@pytest.mark.slow
def test_a_rate_that_is_far_too_low_is_no_better_than_guessing(quick, tmp_path):
    settings = {"train.steps": 160, "train.optimizer": {"name": "adamw", "lr": 1e-6}}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=100)
    assert kinds(config) == []
    api.train(config)
    assert kinds(config) == ["guessing"]


@pytest.mark.slow
def test_many_skipped_steps_are_named_and_a_failure_from_them_is_divergence(quick, tmp_path):
    with poisoned(config := write_config(tmp_path), range(2, 40, 3)):
        api.train(config)
    assert kinds(config) == ["skipping"]
    with poisoned(config := write_config(tmp_path, run="other"), range(5, 30)), pytest.raises(DivergedError):
        api.train(config)
    assert "diverged" in kinds(config)


@pytest.mark.slow
def test_a_small_corpus_is_repeated_and_memorised(quick, tmp_path):
    write_jsonl(tmp_path / "few.jsonl", DOCUMENTS[:3])
    write_jsonl(tmp_path / "held.jsonl", DOCUMENTS[20:40])
    data = {"train": "few.jsonl", "validation": "held.jsonl"}
    settings = {"train.steps": 200, "chunk.steps": 25, "evaluate.tokens": 2000}
    api.train(config := write_config(tmp_path, settings, data=data))
    assert kinds(config) == ["overfitting", "repetition"]


def test_the_repeated_source_of_a_mixture_is_named_and_epochs_that_were_asked_for_are_not(quick, tmp_path):
    write_jsonl(tmp_path / "few.jsonl", ["six rows" * 25])
    sources = [{"path": "corpus.jsonl", "weight": 1}, {"path": "few.jsonl", "weight": 1}]
    api.train(config := write_config(tmp_path, data={"train": sources, "validation": 0}))
    [finding] = api.status(config).health
    assert finding.message.startswith(f"{tmp_path}/few.jsonl has been trained on 13 times")
    data = {"train": "few.jsonl", "validation": 0}
    api.train(config := write_config(tmp_path, {"train.steps": None, "train.epochs": 12}, data=data, run="meant"))
    assert kinds(config) == []


def test_machines_that_die_before_they_commit_are_noticed_until_one_does(quick, tmp_path):
    api.prepare(config := write_config(tmp_path))
    for expected in ([], [], ["dying"]):
        with killed_holder(tmp_path / "run"):
            pass
        assert kinds(config) == expected
    api.train(config, stop_after_steps=1)
    assert kinds(config) == []


def test_a_rollback_takes_a_finding_back(quick, tmp_path):
    api.train(config := write_config(tmp_path, {"chunk.steps": 20, "train.steps": 80}), stop_after_steps=20)
    before = open_run(open_store(str(tmp_path / "run")))[1].vitals
    api.train(config, {"train.optimizer.head_lr": 30}, amend=True, stop_after_steps=40)
    assert kinds(config) == ["diverged"]
    assert "Roll back to step 20" in api.status(config).health[0].message
    api.rollback(f"{config}@20")
    assert (kinds(config), open_run(open_store(str(tmp_path / "run")))[1].vitals) == ([], before)


def test_a_run_that_recorded_no_vitals_is_judged_from_its_history(quick, tmp_path):
    api.train(write_config(tmp_path, FAR_TOO_HIGH | {"chunk.steps": 10}))
    head, state = open_run(store := open_store(str(tmp_path / "run")))
    assert with_health_summary(store, head, state.replace(vitals=None)) == state


@pytest.mark.parametrize(
    "settings",
    [
        {"train.steps": 6, "chunk.steps": 1},
        {"train.steps": 400, "chunk.steps": 20, "train.seq_len": 8, "train.batch_tokens": 8, "evaluate.tokens": 64},
        {"train.steps": 200, "chunk.steps": 20, "train.optimizer": {"name": "adamw", "lr": 3e-3}},
        {"train.steps": 160, "chunk.steps": 20, "train.seq_len_schedule": [{"after_steps": 80, "seq_len": 2}]},
    ],
    ids=["short", "noisy", "adamw", "shorter rows"],
)
@pytest.mark.slow
def test_nothing_fires_at_any_point_of_a_sound_run(quick, tmp_path, settings):
    assert every_finding(write_config(tmp_path, settings)) == set()


@pytest.mark.slow
def test_nothing_fires_across_amendments(quick, tmp_path):
    config = write_config(tmp_path, {"train.steps": 100, "chunk.steps": 20})
    found = every_finding(config)
    code = Path(random.__file__).read_text().split("\n\n")
    harder = {"data.train": str(write_jsonl(tmp_path / "code.jsonl", code)), "train.steps": 200}
    found |= every_finding(config, overrides=harder, amend=True)
    assert (found, api.status(config).step) == (set(), 200)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """The state and a row of a real run, on which a history can be laid."""
    config = write_config(folder := tmp_path_factory.mktemp("health"), {"train.steps": 10**6})
    with in_one_process():
        api.train(config, stop_after_steps=1)
    return open_run(open_store(str(folder / "run")))[1], next(api.metrics(config))


def replayed(template, losses, rates=None, machines=None, warmup=1):
    """Gives the kinds that are found after each hundred steps."""
    (state, row), vitals, found = template, HealthSummary(), []
    rates = rates or [100.0] * len(losses)
    for start in range(0, len(losses), 100):
        steps = range(start, min(start + 100, len(losses)))
        rows = [
            row.replace(
                step=i + 1, lr=min(i + 1, warmup), loss=losses[i], seconds=100 / rates[i], tokens_per_second=rates[i]
            )
            for i in steps
        ]
        machine = state.machine.replace(device_name=machines[start] if machines else "A")
        vitals = after_chunk(vitals, rows, machine, state.scale)
        now = state.replace(vitals=vitals, checkpoints=(state.latest.replace(step=rows[-1].step),))
        with patch("milepost.monitoring.health._MANY_EPOCHS", 10**9):
            found.append([finding.kind for finding in findings("run", now, Activity())])
    return found


def noisy(levels, sigma=0.05):
    noise = random.Random(0)
    return [level + noise.gauss(0, sigma) for level in levels]


def test_a_spike_counts_only_while_it_has_not_recovered(template):
    assert replayed(template, noisy([2.0] * 180 + [9] * 3 + [4] * 15 + [2.0] * 102)) == [[]] * 3
    assert replayed(template, noisy([2.0] * 200 + [2.7] * 100 + [2.05] * 100)) == [[], [], ["spike"], []]
    assert replayed(template, noisy([2.0] * 200 + [4.5] * 100))[-1] == ["diverged"]


@pytest.mark.parametrize("sigma", [0.01, 0.1, 0.6])
@pytest.mark.slow
def test_no_window_of_a_long_and_level_run_is_taken_for_a_spike(template, sigma):
    assert not any(replayed(template, noisy([2.0] * 20_000, sigma)))


def test_speed_is_compared_only_on_the_same_hardware(template):
    losses, rates = noisy([2.0] * 500), [100.0] * 200 + [45.0] * 200 + [95.0] * 100
    assert replayed(template, losses, rates) == [[], [], ["slow"], ["slow"], []]
    assert not any(replayed(template, losses, rates, machines=["A"] * 200 + ["B"] * 300))
    assert not any(replayed(template, losses, [100.0 if step % 100 else 0.2 for step in range(500)]))


def test_an_amendment_does_not_make_a_diverged_run_well(quick, tmp_path):
    api.train(config := write_config(tmp_path, FAR_TOO_HIGH))
    api.train(config, {"train.steps": 50}, amend=True)
    assert kinds(config) == ["diverged"]


def test_a_loss_that_rises_with_a_warm_up_is_no_spike(template):
    losses = noisy([2 + step / 200 for step in range(100)] + [2.5] * 100)
    assert replayed(template, losses, warmup=100) == [[], []]
    assert replayed(template, losses)[-1] == ["spike"]
