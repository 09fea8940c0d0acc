"""Evaluations, and which checkpoint they make the best."""

import signal
from unittest.mock import patch

import pytest

from milepost import api
from milepost.tasks.trainer import evaluators
from support.runs import entries_of, write_config, write_jsonl

pytestmark = pytest.mark.usefixtures("quick")


def evaluations(run):
    return {it.step: it.evaluation for entry in entries_of(run) if (it := entry.checkpoint) and it.evaluation}


@pytest.mark.parametrize("change", ["data.validation", "evaluate.tokens"])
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
    api.train(config := write_config(tmp_path, {"data.validation": "held.jsonl", "chunk.steps": 5}))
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
