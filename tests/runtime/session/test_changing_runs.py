"""Random sequences of changes, beside a plain model. `scripts/check changes` tries many more."""

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from support.changing_runs import ChangingRuns


@pytest.mark.slow
def test_a_run_that_is_changed_at_random_does_what_a_plain_model_does():
    run_state_machine_as_test(ChangingRuns, settings=settings(max_examples=20, stateful_step_count=10))
