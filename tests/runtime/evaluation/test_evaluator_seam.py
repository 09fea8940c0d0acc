"""What every evaluator must do, and that a new one reaches the reporters with no other change."""

import copy
import math
from unittest.mock import patch

import numpy as np
import pytest
import torch

from milepost import api
from milepost.data.dataset.tokens import Tokens
from milepost.data.tokenizer.loading import load_tokenizer
from milepost.monitoring.artifacts import describe_evaluation
from milepost.runtime.checkpoint_reader import Usage
from milepost.runtime.evaluation import evaluators
from milepost.runtime.evaluation.evaluators import EVALUATORS, Findings, Subject
from milepost.runtime.evaluation.task_definitions import definition_of
from milepost.runtime.setup.scored_tasks import fetch_task
from support.networks import trainer_for
from support.runs import entries_of, write_config
from support.scored_tasks import write_task

each_evaluator = pytest.mark.parametrize("evaluator", EVALUATORS, ids=lambda evaluator: evaluator.__name__)


@pytest.fixture
def subject(tmp_path):
    model = trainer_for({"model.vocab_size": 320, "evaluate": {"prompts": ["A"], "sample_tokens": 4}}).model
    row = Tokens(np.arange(33), np.zeros(33, bool), np.ones(33, bool))
    name = str(write_task(tmp_path, "choice"))
    fetched = fetch_task(name, definition_of(name), None)
    return Subject(
        model, load_tokenizer("bytes"), 32, {"text": [row]}, tasks={name: lambda: fetched}, usage=Usage(32, {})
    )


@each_evaluator
def test_an_evaluator_finds_the_same_each_time_and_leaves_training_as_it_was(subject, evaluator):
    before = copy.deepcopy(subject.model.weights), torch.get_rng_state()
    findings = evaluator(subject)
    assert findings == evaluator(subject) != Findings()
    assert all(map(math.isfinite, findings.metrics.values()))
    torch.testing.assert_close((subject.model.weights, torch.get_rng_state()), before, atol=0, rtol=0)


@each_evaluator
def test_an_evaluator_that_must_stop_gives_nothing(subject, evaluator):
    assert evaluator(subject._replace(may_go_on=lambda: False)) is None


def test_the_metric_of_a_new_evaluator_is_stored_and_reported(cli, tmp_path):
    with patch.object(evaluators, "EVALUATORS", (*EVALUATORS, lambda _: Findings({"rhyme_score": 0.25}))):
        log = cli("train", config := write_config(tmp_path, {"train.steps": 2})).err
    api.export(config, tmp_path / "exported")
    evaluation = entries_of(tmp_path / "run")[-1].state.latest.evaluation
    assert evaluation.metrics["rhyme_score"] == 0.25
    for report in (log, (tmp_path / "exported/README.md").read_text(), describe_evaluation("run", evaluation)):
        assert ("rhyme score" in report.lower(), "0.2500" in report) == (True, True)
