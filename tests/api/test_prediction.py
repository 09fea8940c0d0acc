from pathlib import Path

import numpy as np
import pytest

from milepost import api
from milepost.tasks.sweeping.scaling import Point, fit
from support.runs import refused, write_config

SIZES, LENGTHS = (1e7, 3e7, 1e8, 3e8), (2e8, 1e9, 5e9)


def chinchilla(parameters, tokens):
    """This is the law of Hoffmann et al. (2022), approach 3."""
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def noisy(random, sigma, pairs=tuple((size, length) for size in SIZES for length in LENGTHS)):
    return [Point(*pair, chinchilla(*pair) * np.exp(random.normal(0, sigma))) for pair in pairs]


def test_a_known_law_and_its_best_size_are_recovered():
    law = fit(noisy(np.random.default_rng(0), 1e-4), resamples=5).law
    assert (law.floor, law.alpha, law.beta) == pytest.approx((1.69, 0.34, 0.28), rel=0.02)
    sizes = np.geomspace(1e8, 1e10, 2000)
    assert law.best_parameters(1e21) == pytest.approx(sizes[chinchilla(sizes, 1e21 / 6 / sizes).argmin()], rel=0.03)


def test_a_coupled_law_is_recovered_too():
    def kaplan(parameters, tokens):
        """This is equation 1.5 of Kaplan et al. (2020)."""
        return ((8.8e13 / parameters) ** (0.076 / 0.095) + 5.4e13 / tokens) ** 0.095

    law = fit([Point(size, length, kaplan(size, length)) for size in SIZES for length in LENGTHS], resamples=1).law
    assert (law.floor, law.gamma, law.loss(1e10, 1e11)) == pytest.approx((0, 0.095, kaplan(1e10, 1e11)), rel=1e-3)


@pytest.mark.slow
def test_the_intervals_hold_a_run_of_ten_times_the_compute_about_as_often_as_they_say():
    random, target, inside, widths = np.random.default_rng(1), (1e9, 1.5e10), 0, []
    for _ in range(60):
        low, high = fit(noisy(random, 0.005), resamples=80).interval(*target)
        inside += low <= noisy(random, 0.005, [target])[0].loss <= high
        widths.append((high - low) / chinchilla(*target))
    print(inside, np.median(widths))
    assert inside >= 52  # An honest interval holds fewer less than once in a hundred.
    assert np.median(widths) < 0.08


@pytest.mark.parametrize(
    ("points", "reason"),
    [
        (noisy(np.random.default_rng(0), 0)[:6], "a fit needs 7"),
        (noisy(np.random.default_rng(0), 0, [(size, 1e8 * k) for size in SIZES[:2] for k in (1, 2, 4, 8)]), "3 sizes"),
        (noisy(np.random.default_rng(0), 0, [(1e7 * 2**k, 2e8 * 2**k) for k in range(8)]), "change together"),
        (noisy(np.random.default_rng(0), 0.15), "miss the best law"),
        ([Point(size, length, chinchilla(1e7, length)) for size in SIZES for length in LENGTHS], "fall with the size"),
    ],
)
def test_arms_that_cannot_support_a_law_are_refused_with_the_reason(points, reason):
    with pytest.raises(api.BadInputError, match=reason):
        fit(points, resamples=1)


@pytest.mark.slow
def test_a_ladder_predicts_a_target_and_a_budget_and_its_report_plots_the_fit(cli, tmp_path):
    config = write_config(tmp_path, {"model.layers": 1, "evaluate.tokens": "all"})
    api.sweep(config, vary={"model.hidden": [8, 12], "train.steps": [40, 60, 90]})
    assert "a fit needs 7" in refused(cli, tmp_path / "run", "predict", config)
    api.sweep(config, vary={"model.hidden": [20]})
    larger = write_config(tmp_path, {"model.layers": 1, "model.hidden": 24, "train.steps": 120}, name="l.yaml", run="l")
    found = cli("predict", config, larger, "--json").json
    assert (found["parameters"], found["tokens"]) == (api.plan(larger).parameters, 120 * 128)
    assert found == cli("predict", config, "--set", "model.hidden=24", "--set", "train.steps=120", "--json").json
    assert found["interval"][0] < found["loss"] < found["interval"][1]
    best = api.predict(config, budget=found["operations"])
    assert (best.loss <= found["loss"], best.operations) == (True, pytest.approx(found["operations"]))
    assert api.predict(config, budget="2m").operations == pytest.approx(2 * api.predict(config, budget="1m").operations)
    assert "is no budget" in refused(cli, tmp_path / "run", "predict", config, "--budget", "10")
    assert "another tokenizer" in refused(
        cli, tmp_path / "run", "predict", config, "--set", "tokenizer={vocab_size: 300}"
    )
    assert "Residuals" in Path(api.report(config, tmp_path / "report.html").path).read_text()
