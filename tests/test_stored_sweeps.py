"""Sweeps as earlier code stored them. Each test works on a copy, far from where the sweep began."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from milepost import api
from support.datasets import as_the_last_release
from support.runs import entries_of, files_of, result_of

RELEASED = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/release-*/*/expected-arms.json"))
LOSS_TOLERANCE = 2e-4  # Processors round differently.

pytestmark = pytest.mark.parametrize("fixture", RELEASED, ids=lambda path: path.parent.name)


@pytest.fixture
def sweep(fixture, tmp_path):
    return shutil.copytree(fixture / "sweep", tmp_path / "sweep")


@pytest.fixture
def expected(fixture):
    return json.loads((fixture / "expected-arms.json").read_text())


@pytest.mark.slow
def test_a_released_sweep_goes_on_as_its_release_would_have(quick, fixture, sweep, expected, tmp_path):
    stopped_at = {arm.name: arm.step for arm in api.sweep(sweep, train=False).arms}
    assert stopped_at == {arm["name"]: arm["stopped_at"] for arm in expected}
    result = api.sweep(sweep)
    assert result.complete
    for arm, wanted in zip(result.arms, expected, strict=True):
        for name in ("name", "settings", "state", "step"):
            assert getattr(arm, name) == wanted[name], name
        assert arm.validation_loss == pytest.approx(wanted["validation_loss"], rel=LOSS_TOLERANCE)
        assert [row.loss for row in api.metrics(arm.run)] == pytest.approx(wanted["losses"], rel=LOSS_TOLERANCE)
        assert api.verify(arm.run).damaged == []
        if arm.step == wanted["stopped_at"]:
            assert files_of(arm.run) == files_of(fixture / "sweep/arms" / arm.name)
    assert {entry.state.config.data.store for entry in entries_of(result.arms[1].run)} != {f"{sweep}/data"}
    assert not Path(entries_of(result.arms[1].run)[0].state.config.data.store).exists()

    (not_begun,) = [arm for arm in result.arms if not stopped_at[arm.name]]
    alone = not_begun.settings | {"run": str(tmp_path / "alone")}
    # An arm that starts late reads the corpus by the rules of the other arms.
    with as_the_last_release() if fixture.parent.name == "release-ec48590" else nullcontext():
        api.train(fixture / "config.yaml", alone, stop_after_steps=not_begun.step)
    assert result_of(not_begun.run) == result_of(tmp_path / "alone")
    assert api.report([sweep], tmp_path / "report.html").size > 0


@pytest.mark.parametrize("vary", [{"train.steps": [12, 16, 24]}, {"seed": [0]}, {"keep.best": [1]}], ids=str)
def test_a_released_sweep_gains_no_arm_from_values_that_it_has(sweep, expected, vary):
    arms = api.sweep(sweep, vary=vary, train=False).arms
    assert sorted(arm.name for arm in arms) == sorted(arm["name"] for arm in expected)
    later = api.sweep(sweep, vary={"train.steps": [20]}, train=False).arms
    assert [arm.settings["train.steps"] for arm in later if arm.state == "new"] == [20, 20]


def test_a_released_sweep_is_paused_pruned_and_deleted(quick, sweep):
    assert api.pause(sweep).state == "paused"
    assert api.sweep(sweep).complete
    assert api.prune(sweep, for_export=True, yes=True).bytes > 0
    api.delete(sweep, yes=True)
    assert not sweep.exists()
