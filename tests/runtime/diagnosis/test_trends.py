"""Which steps are called bad, on made-up curves whose faults are known."""

import numpy as np
import pytest

from milepost.runtime.diagnosis.trends import Losses, Trend, severity

STEPS = np.arange(1, 2001)


def curve(sigma=0.03):
    return 3 + 7 * np.exp(-STEPS / 100) + np.random.default_rng(0).normal(0, sigma, len(STEPS))


def troubles(losses, new_levels=(), skipped=None):
    trend = Trend(Losses(STEPS[: len(losses)], losses, skipped or {}), new_levels, None)
    return [(each.first_step, each.last_step, each.kind) for each in sorted(trend.troubles, key=severity, reverse=True)]


@pytest.mark.parametrize("sigma", [0, 0.03, 0.3])
@pytest.mark.parametrize("steps", [1, 2, 7, 15, 2000])
def test_a_sound_run_has_no_bad_step_not_even_its_first(sigma, steps):
    assert troubles(curve(sigma)[:steps]) == []


def test_spikes_are_ranked_by_their_height_above_the_trend_and_not_by_their_loss():
    losses = curve()
    losses[[49, 1499, 1999]] += [0.8, 2, 1]
    assert troubles(losses) == [(1500, 1500, "spike"), (2000, 2000, "spike"), (50, 50, "spike")]


def test_a_long_stretch_is_one_entry_with_exact_ends():
    losses = curve()
    losses[999:1300] += 2
    losses[1100] -= 2
    assert troubles(losses) == [(1000, 1300, "rise")]


def test_a_rise_that_creeps_up_and_stays_is_a_divergence():
    losses = curve()
    losses[1000:] += np.linspace(0, 6, 1000)
    [(first, last, kind)] = troubles(losses)
    assert (last, kind) == (2000, "divergence")
    assert 1030 < first < 1070  # The rise passes a tenth of the loss at step 1,050.


def test_a_loss_that_blows_up_at_once_is_a_divergence():
    assert troubles(np.array([5.5] + [40.0] * 59)) == [(2, 60, "divergence")]


def test_harder_data_sets_a_new_level():
    losses = curve()
    losses[1000:] += 2
    assert (troubles(losses, new_levels=[1000]), troubles(losses)) == ([], [(1001, 2000, "divergence")])


def test_steps_that_are_not_finite_come_first_and_steps_without_targets_are_not_bad():
    losses = curve()
    losses[[300, 301, 600]] = [np.inf, np.inf, np.nan]
    losses[900] += 5
    skipped = {301: "non-finite loss", 302: "non-finite loss", 1200: "fp16 overflow"}
    assert troubles(losses, skipped=skipped) == [(301, 302, "skipped"), (901, 901, "spike"), (1200, 1200, "skipped")]
