"""2,000 random sequences of changes to a run, each beside a plain model of what should hold."""

import pytest
from hypothesis import seed, settings
from hypothesis.stateful import run_state_machine_as_test

from support.changing_runs import ChangingRuns


@pytest.mark.parametrize("number", range(20))
def test_a_hundred_sequences(number):
    machine = seed(number)(type("Seeded", (ChangingRuns,), {}))
    run_state_machine_as_test(machine, settings=settings(max_examples=100, stateful_step_count=10, database=None))
