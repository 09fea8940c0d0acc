"""Evaluations, and which checkpoint they make the best."""

import itertools
import signal
from unittest.mock import patch

import pytest

from milepost import api
from milepost.runtime.evaluation import evaluators
from milepost.storage.run.retention import MOST_AWAITING_EVALUATION
from support.runs import entries_of, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")


def evaluations(run):
    return {it.step: it.evaluation for entry in entries_of(run) if (it := entry.checkpoint) and it.evaluation}


@pytest.mark.parametrize("change", ["data.validation", "evaluate.tokens"])
@pytest.mark.slow
def test_only_losses_on_the_same_text_are_ranked_together(tmp_path, change):
    easy, hard = "the value of the object is the value of the ", "Zq#X~j|K^" * 30
    write_jsonl(tmp_path / "held.jsonl", [easy + hard])
    write_jsonl(tmp_path / "hard.jsonl", [hard])
    settings = {"data.validation": "held.jsonl", "evaluate.tokens": 32, "train.steps": 60, "chunk.steps": 5}
    api.train(write_config(tmp_path, settings | {"keep": {"last": 2, "best": 1}}), stop_after_steps=20)
    value = str(tmp_path / "hard.jsonl") if change == "data.validation" else "all"
    status = api.train(run := tmp_path / "run", {change: value}, amend=True).status

    losses = {step: evaluation.loss for step, evaluation in evaluations(run).items()}
    old, new = (min(steps, key=losses.get) for steps in (range(5, 21, 5), range(25, 61, 5)))
    assert losses[old] < losses[new]
    assert new < 55
    assert status.checkpoints == (old, new, 55, 60)
    assert api.export(f"{run}@best", tmp_path / "best").step == new
    assert api.evaluate(f"{run}@{old}").tokens == evaluations(run)[new].tokens
    assert api.evaluate(f"{run}@{old}").loss > losses[old]


def test_a_limit_that_takes_all_of_the_text_either_way_keeps_one_ranking(tmp_path):
    settings = {"evaluate.tokens": "1M", "chunk.steps": 10, "keep": {"last": 2, "best": 1}}
    api.train(config := write_config(tmp_path, settings), stop_after_steps=20)
    assert api.train(config, {"evaluate.tokens": "all"}).status.checkpoints == (30, 40)


def test_a_best_step_that_is_gone_is_named_with_how_to_keep_it(cli, tmp_path):
    write_jsonl(tmp_path / "held.jsonl", ["Zq#X~j|K^" * 30])
    api.train(config := write_config(tmp_path, {"data.validation": "held.jsonl", "chunk.steps": 5, "keep.best": 0}))
    losses = {step: evaluation.loss for step, evaluation in evaluations(tmp_path / "run").items()}
    best = min(losses, key=losses.get)
    assert best not in api.status(config).checkpoints
    printed = cli("export", f"{config}@best", tmp_path / "best").err
    assert f"The best step was {best}, with validation loss {losses[best]:.4f}" in printed
    assert "keep.best" in printed


def test_a_best_step_that_a_rollback_dropped_is_not_named(cli, tmp_path):
    api.train(config := write_config(tmp_path, {"chunk.steps": 10}))
    api.rollback(f"{config}@20")
    result = cli("export", f"{config}@best", tmp_path / "best", "--json")
    assert (result.json["step"], result.err) == (20, "")


def test_a_signal_during_sampling_leaves_the_evaluation_due(tmp_path):
    config = write_config(tmp_path, {"train.steps": 4, "evaluate": {"prompts": ["a", "b"], "sample_tokens": 2}})
    sample = evaluators.continuation

    def warned(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return sample(*arguments)

    with patch.object(evaluators, "continuation", warned):
        assert api.train(config).reason == "signal"
    assert api.train(config).reason == "complete"
    assert [sample.prompt for sample in evaluations(tmp_path / "run")[4].samples] == ["a", "b"]


def test_an_evaluation_that_is_due_lapses_with_the_validation_text(tmp_path):
    write_jsonl(tmp_path / "held.jsonl", ["Some text to score."])
    config = write_config(tmp_path, {"data.validation": "held.jsonl"})

    def warn(event):
        if getattr(getattr(event, "row", None), "step", None) == 5:
            signal.raise_signal(signal.SIGTERM)

    assert api.train(config, subscribers=[warn]).status.validation_loss is None
    assert api.train(config, {"data.validation": 0}, amend=True).reason == "complete"


@pytest.fixture
def overfitted(quick, tmp_path):
    """The validation text is unlike the corpus, so its loss is lowest at the first checkpoint."""
    write_jsonl(tmp_path / "held.jsonl", ["Zq#X~j|K^" * 30])
    api.train(write_config(tmp_path, {"data.validation": "held.jsonl", "chunk.steps": 5}))
    return tmp_path / "run"


def test_the_best_is_kept_by_default_and_named_when_the_last_is_clearly_worse(cli, overfitted, tmp_path):
    losses = {step: evaluation.loss for step, evaluation in evaluations(overfitted).items()}
    assert min(losses, key=losses.get) == 5
    status = api.status(overfitted)
    assert (status.checkpoints, status.best_step, status.best_validation_loss) == ((5, 30, 35, 40), 5, losses[5])
    assert "Step 5 is clearly better than the last" in cli("status", overfitted).out
    assert f"Export {overfitted}@best" in cli("export", overfitted, tmp_path / "last").err
    best = cli("export", f"{overfitted}@best", tmp_path / "best", "--json")
    assert (best.json["step"], best.err) == (5, "")


def test_a_run_that_ends_at_its_best_says_nothing_of_it(cli, tmp_path):
    api.train(config := write_config(tmp_path, {"chunk.steps": 10}))
    assert "clearly" not in cli("status", config).out + cli("export", config, tmp_path / "last").err


@pytest.mark.slow
def test_checkpoints_that_never_get_their_evaluation_do_not_pile_up(tmp_path):
    config, counts = write_config(tmp_path, {"chunk.steps": 2, "keep.last": 2}), []

    def count(event):
        if isinstance(event, api.Committed):
            counts.append(len(api.status(config).checkpoints))

    with patch("milepost.runtime.trainer.worker.run_evaluators", return_value=None):
        waiting = api.train(config, subscribers=[count]).status.checkpoints
    assert max(counts) <= MOST_AWAITING_EVALUATION + 1
    assert max(later - earlier for earlier, later in itertools.pairwise((0, *waiting))) <= 16
    assert api.train(config).status.state == "complete"
    assert tuple(sorted(evaluations(tmp_path / "run"))) == waiting
