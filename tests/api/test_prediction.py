from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from milepost import api
from milepost.runtime.sweeps.scaling import Point, fit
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
def test_the_part_for_noise_holds_a_run_of_ten_times_the_compute_where_the_form_is_right():
    random, target, inside, widths = np.random.default_rng(1), (1e9, 1.5e10), 0, []
    for _ in range(60):
        low, high = fit(noisy(random, 0.005), resamples=80).noise_interval(*target)
        inside += low <= noisy(random, 0.005, [target])[0].loss <= high
        widths.append((high - low) / chinchilla(*target))
    print(inside, np.median(widths))
    assert inside >= 52  # An honest interval holds fewer less than once in a hundred.
    assert np.median(widths) < 0.08


# Validation losses of real runs: 2 layers at widths of 16, 24, 40 and 64, a BPE of 384, and steps of 16 rows of 64
# tokens. A row of the table is one length. The texts are WikiText-2's validation split and Tiny Shakespeare.
REAL_SIZES, REAL_LENGTHS = (19_056, 33_576, 72_600, 156_096), (50_176, 100_352, 200_704, 400_384)
REAL_LOSSES = {
    "wikitext": (
        [4.1035, 3.8734, 3.6613, 3.5496],
        [3.6994, 3.5726, 3.4381, 3.3206],
        [3.4766, 3.326, 3.1577, 3.0051],
        [3.3067, 3.094, 2.8523, 2.6864],
    ),
    "shakespeare": (
        [4.1386, 3.8845, 3.6451, 3.5147],
        [3.6637, 3.5122, 3.381, 3.2609],
        [3.4229, 3.2807, 3.1335, 2.9939],
        [3.2532, 3.0815, 2.8572, 2.704],
    ),
}
AT_WIDTH_96 = {"wikitext": Point(314_016, 600_064, 2.4472), "shakespeare": Point(314_016, 600_064, 2.4891)}


@pytest.mark.parametrize("text", REAL_LOSSES)
def test_the_errors_on_held_out_arms_cover_the_errors_on_larger_real_runs(text):
    table = zip(REAL_LENGTHS, REAL_LOSSES[text], strict=True)
    runs = [Point(size, length, loss) for length, row in table for size, loss in zip(REAL_SIZES, row, strict=True)]
    arms = [run for run in runs if run.parameters < REAL_SIZES[-1] and run.tokens < REAL_LENGTHS[-1]]
    found = fit(arms, resamples=0)
    without_noise = found._replace(refits=(found.law,), noises=(0.0,))
    for parameters, tokens, loss in {*runs, AT_WIDTH_96[text]} - set(arms):
        assert without_noise.interval(parameters, tokens)[0] < loss < without_noise.interval(parameters, tokens)[1]
    assert found.drift(REAL_SIZES[1], REAL_LENGTHS[1]) == 0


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
    with patch.object(api, "predict", return_value=api.Prediction.model_validate(found)):  # Each fit takes seconds.
        shown = cli("predict", config, larger).out
    assert ("held-out arms" in shown, "95%:" in shown) == (True, False)
    best = api.predict(config, budget=found["operations"])
    assert (best.loss <= found["loss"], best.operations) == (True, pytest.approx(found["operations"]))
    assert api.predict(config, budget="2m").operations == pytest.approx(2 * api.predict(config, budget="1m").operations)
    assert "is no budget" in refused(cli, tmp_path / "run", "predict", config, "--budget", "10")
    assert "another tokenizer" in refused(
        cli, tmp_path / "run", "predict", config, "--set", "tokenizer={vocab_size: 300}"
    )
    assert "Residuals" in Path(api.report(config, tmp_path / "report.html").path).read_text()
