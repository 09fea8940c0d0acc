"""What a report shows of a divergence: the abandoned steps, each recovery, and the heat map of the layers."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from milepost import api
from milepost.core.records import LayerStats
from milepost.monitoring.curves import NOT_FINITE
from milepost.monitoring.report.history import read_run_history
from milepost.monitoring.report.layers import LayerBinner
from milepost.monitoring.report.stages import describe_stages
from milepost.storage.run import history
from milepost.storage.run.ledger import Writer, open_run
from milepost.storage.stages import read_stages
from milepost.storage.store import open_store
from support.browser import PHONE, browsing, pixels_of, place_of, tapped
from support.planted import BATCH_ROWS, SEQ_LEN, write_planted
from support.processes import wait_until
from support.quick import in_one_process
from support.runs import write_config

FIRST_STAGE_STEPS = 20
SETTINGS = {"train.steps": 130, "chunk.steps": 70, "log.layers_every_steps": 5, "hardware.price_per_hour": 3600}
GREY = "#949ba3"


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    """Its second stage meets junk from step 61 on, and recovers."""
    config = write_planted(tmp_path_factory.mktemp("staged"), range(61, 181), SETTINGS)
    stages = [{"name": "first", "train": {"steps": FIRST_STAGE_STEPS}}, {"name": "second"}]
    config.write_text(json.dumps(json.loads(config.read_text()) | {"stages": stages}))
    with in_one_process():
        return Path(api.train(config).status.run)


@pytest.fixture
def browse():
    with browsing() as call:
        yield call


def rows_of(run):
    """Returns the rows of the run and those that it abandoned, by step."""
    store = open_store(str(run))
    head, state = open_run(store)
    files = (history.metrics_files(store, head), [state.recoveries[-1].metrics])
    return [{row.step: row for row in history.rows_with_layers(store, some)} for some in files]


@pytest.mark.slow
def test_a_recovery_is_one_mark_and_one_note_and_its_steps_move_with_their_stage(staged):
    [recovery] = api.status(staged).recoveries
    store = open_store(str(staged))
    _, second = describe_stages(store, read_stages(store), "tokens")[0]
    step_tokens = BATCH_ROWS * SEQ_LEN
    place = (FIRST_STAGE_STEPS + recovery.step) * step_tokens
    assert second.marks == [(place, recovery.step, "recovery", str(recovery))]
    notes = [note for session in second.sessions for note in session.notes]
    assert notes == [f"Recovery at step {recovery.last_step}, back to step {recovery.step}."]

    [steps], rows = second.abandoned, rows_of(staged / "second")[1].values()
    assert steps.curves["loss"].mean.tolist() == [row.loss for row in rows]
    assert steps.curves["loss"].x.tolist() == [(FIRST_STAGE_STEPS + row.step) * step_tokens for row in rows]
    assert steps.layers.x.tolist() == [(FIRST_STAGE_STEPS + row.step) * step_tokens for row in rows if row.layers]


@pytest.mark.slow
def test_an_amendment_that_a_recovery_goes_back_over_is_marked_where_it_now_applies(staged, tmp_path):
    store = open_store(str(shutil.copytree(staged / "second", tmp_path / "run")))
    head, state = open_run(store)
    writer, earlier = Writer(store, head), state.checkpoints[-2]
    writer.append("amend", state, "A person's change.")
    second = state.recoveries[0].replace(slot=writer.next_slot, step=125, checkpoint_step=earlier.step)
    writer.append("rollback", state.replace(checkpoints=state.checkpoints[:-1], recoveries=(*state.recoveries, second)))
    marks = [(mark.step, mark.kind) for mark in read_run_history(store, "step").marks]
    assert marks == [(state.recoveries[0].step, "recovery"), (earlier.step, "amendment"), (125, "recovery")]


@pytest.mark.slow
def test_a_phone_shows_the_abandoned_losses_the_recovery_and_each_layer_of_a_stage(staged, browse, tmp_path):
    [recovery] = api.status(staged).recoveries
    kept, abandoned = rows_of(staged / "second")
    page = browse(api.report(staged, tmp_path / "report.html").path, **PHONE)
    assert tapped(page, FIRST_STAGE_STEPS + 80).splitlines() == [
        f"second: {kept[80].loss:.5g} at step 100",
        f"second, abandoned in recovery 1: {abandoned[80].loss:.5g} at step 100",
    ]
    assert str(recovery) in tapped(page, FIRST_STAGE_STEPS + recovery.step)
    listed = page.locator(".recoveries").inner_text()
    assert f"1 recovery cost {recovery.last_step - recovery.checkpoint_step} steps" in listed
    assert str(recovery) in listed

    def cell(step, row):
        page.locator("#layers .plot").scroll_into_view_if_needed()
        return tapped(page, FIRST_STAGE_STEPS + step, "heatMap", -row).splitlines()

    page.get_by_label("Steps").select_option(label="second")
    assert cell(80, 1) == [f"block 0: {kept[80].layers.grad_norm[1]:.5g} at step 100"]
    page.get_by_label("Statistic").select_option(label="Weight norm")
    assert cell(40, 2) == [f"head: {kept[40].layers.weight_norm[2]:.5g} at step 60"]
    page.get_by_label("Zoom to recovery 1").tap()
    page.get_by_label("Statistic").select_option(label="Largest attention and output logits")
    assert cell(80, 1) == [f"output: {abandoned[80].layers.max_output_logit:.5g} at step 100", "Abandoned"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_huge_and_missing_losses_beyond_the_last_step_leave_the_curve_its_room(staged, browse, tmp_path):
    store = open_store(str(shutil.copytree(staged / "second", tmp_path / "run")))
    head, state = open_run(store)
    writer, kept = Writer(store, head), rows_of(store.url)[0]
    blown_up = kept[5].layers.replace(step=190, grad_norm=(1e30, math.nan, 0.0))
    losses = dict.fromkeys(range(121, 150), 4.0) | dict.fromkeys(range(150, 180), 1e30) | dict.fromkeys(range(180, 201))
    rows = [kept[1].replace(step=step, loss=loss, layers=None) for step, loss in losses.items()]
    rows[190 - 121] = rows[190 - 121].replace(layers=blown_up)
    metrics = history.save_rows(store, writer.new_checkpoint_id(), rows)
    writer.append("plan", state.replace(recoveries=(state.recoveries[0].replace(step=120, metrics=metrics),)))

    page = browse(api.report(store.url, tmp_path / "report.html").path)
    healthy = [row.loss for row in kept.values()]
    bottom, top, end = page.evaluate("[charts[0].plot.y_range.start, charts[0].plot.y_range.end, xRange.end]")
    assert (max(healthy) - min(healthy) > 0.6 * (top - bottom), end > 200) == (True, True)
    wait_until(lambda: pixels_of(page, GREY) > 50, 60)
    for step, value in ((160, "1.00e+30"), (195, "not finite")):
        page.mouse.move(*place_of(page, step))
        assert page.locator(".readout:visible").inner_text() == f"Abandoned in recovery 1: {value} at step {step}"

    page.get_by_label("Zoom to recovery 1").click()
    assert page.evaluate("xRange.start") == 120 - 80  # It shows as many steps before them as were abandoned.
    page.locator("#layers .plot").scroll_into_view_if_needed()
    page.mouse.move(*place_of(page, 190, "heatMap", -1))
    assert page.locator(".readout:visible").inner_text().startswith("block 0: not finite at step 190")
    largest = max(max(row.layers.grad_norm) for row in kept.values() if row.layers)
    assert math.exp(page.evaluate("heatMap.mapper.high")) <= 1000 * largest
    wait_until(lambda: pixels_of(page, "#fde725", "#layers") > 200, 60)  # The top of viridis.

    store.delete(metrics.path)
    assert "1 recovery cost" in Path(api.report(store.url, tmp_path / "report.html").path).read_text()


@pytest.mark.slow
def test_a_run_without_statistics_or_recoveries_has_neither_section(quick, tmp_path):
    api.train(config := write_config(tmp_path, {"train.steps": 12, "log.layers_every_steps": "off"}))
    assert read_run_history(open_store(str(tmp_path / "run")), "step").layers is None
    page = Path(api.report(config, tmp_path / "report.html").path).read_text()
    assert ("<h2>Layers" in page, "<h2>Recoveries" in page, "Abandoned steps</li>" in page) == (False, False, False)


def test_a_cell_keeps_the_largest_value_and_tells_a_nan_from_what_was_not_measured():
    binner = LayerBinner(last_x=80, points=160)  # That makes eight columns of ten steps.
    for step, grad_norm in {3: (1.0, 5.0), 7: (2.0, 4.0), 75: (math.nan, 3.0)}.items():
        figures = {"weight_norm": (4.0, 2.0), "update_norm": (1.0, 1.0), "activation_rms": (None, None)}
        logits = {"max_attention_logit": (None, step), "max_output_logit": 9}
        binner.add(step, LayerStats(step=step, names=("a", "b"), grad_norm=grad_norm, **figures, **logits))
    x, counts, figures = binner.map()
    assert (x.tolist(), counts.tolist(), "activation_rms" in figures) == ([5, 75], [2, 1], False)
    assert figures["grad_norm"].values.tolist() == [[2, 5], [NOT_FINITE, 3]]
    assert np.array_equal(figures["update_ratio"].values, [[0.25, 0.5]] * 2)
    assert (figures["max_logit"].names, figures["max_logit"].values.tolist()) == (("b", "output"), [[7, 9], [75, 9]])
