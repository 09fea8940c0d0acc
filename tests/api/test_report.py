import base64
import json
import math
import random
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from milepost import api
from milepost.monitoring.curves import COLOURS, CurveBinner
from milepost.monitoring.report.history import read_run_history
from milepost.monitoring.report.page import points_per_run, render
from milepost.storage.run import layout
from milepost.storage.run.accounts import TimeSpent
from milepost.storage.run.history import Metrics
from milepost.storage.run.ledger import Writer, open_run
from milepost.storage.store import open_store, seal
from support.browser import PHONE, browsing, is_on_screen, pixels_of, place_of, swipe, tapped
from support.processes import wait_until
from support.quick import in_one_process
from support.runs import files_of, write_config
from support.stages import STAGES, write_stages

HOSTILE = '</pre><script>document.title="hit"</script><img src="http://127.0.0.1:9/a">\u202e'
NAME = "<i>$x^$ & co"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that was taken over after it fell silent, and one that is half done."""
    folder = tmp_path_factory.mktemp("report")
    first = write_config(
        folder, {"chunk.steps": 10, "evaluate.prompts": [HOSTILE], "evaluate.sample_tokens": 4}, run=NAME
    )
    with in_one_process():
        with patch("socket.gethostname", return_value="spot-1"):
            api.train(first, stop_after_steps=20)
            last_entry = max((folder / NAME / "ledger").iterdir())
            last_entry.unlink()  # as a kill just before the release leaves it
        with patch("socket.gethostname", return_value="spot-2"):
            api.train(first, take_over=True)
        api.train(write_config(folder, {"seed": 1}, name="other.yaml", run="other"), stop_after_steps=15)
    return str(folder / NAME), str(folder / "other")


@pytest.mark.slow
def test_the_curves_are_the_runs_metrics(runs):
    story, rows = read_run_history(open_store(runs[0]), "tokens"), list(api.metrics(runs[0]))
    for name in ("loss", "lr", "grad_norm", "tokens_per_second"):
        assert story.curves[name].mean.tolist() == [getattr(row, name) for row in rows]
    assert story.curves["validation"].x.tolist() == [1280, 2560, 3840, 5120]
    assert story.curves["validation"].mean[-1] == api.status(runs[0]).validation_loss
    sessions = [(session.host, session.first_step, session.last_step, session.ending) for session in story.sessions]
    assert sessions == [("spot-1", 0, 20, "interrupted"), ("spot-2", 20, 40, "complete")]


def test_runs_with_different_tokenizers_share_no_chart_of_a_loss_per_token(quick, runs, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 4, "tokenizer": {"vocab_size": 400}}))
    page = Path(api.report([*runs, tmp_path / "run"], tmp_path / "report.html").path).read_text()
    drawn = [run["curves"] for run in json.loads(re.search('id="data">(.*?)</script>', page)[1])["runs"]]
    assert [[key for key in curves if key.startswith("loss")] for curves in drawn] == [["loss 1"]] * 2 + [["loss 2"]]
    assert re.findall('data-curve="(loss.*?)"', page) == ["loss 1", "loss 2"]
    in_bytes, _, in_bpe = (np.frombuffer(base64.b64decode(it["validation"]["mean"]), "<f4")[-1] for it in drawn)
    # With `bytes`, every token but the end of a document is one byte.
    assert in_bytes == pytest.approx(api.status(runs[0]).validation_loss / math.log(2), rel=0.02)
    assert in_bpe == pytest.approx(api.evaluate(tmp_path / "run").bits_per_byte)
    assert "bits per byte" not in Path(api.report(runs, tmp_path / "alike.html").path).read_text()


def test_a_reduced_curve_keeps_means_and_extremes_and_passes_over_gaps():
    reducer = CurveBinner(last_x=8, points=2)
    reducer.add([1, 2, 3], [1.0, None, 9.0])
    reducer.add([4, 5, 6, 7, 8], [2.0, 4.0, 4.0, 4.0, 8.0])
    curve = reducer.curve()
    assert (curve.mean.tolist(), curve.low.tolist(), curve.high.tolist()) == ([4, 5], [1, 4], [9, 8])


@pytest.fixture
def browse():
    with browsing() as call:
        yield call


@pytest.mark.slow
def test_each_tokenizers_training_loss_is_drawn_in_a_chart_of_its_own(quick, runs, browse, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 4, "tokenizer": {"vocab_size": 400}}))
    page = browse(api.report([*runs, tmp_path / "run"], tmp_path / "report.html").path)
    charts = page.evaluate("charts.map((chart) => [chart.key, chart.series.length, SMOOTHED.test(chart.key)])")
    assert charts[:3] == [["loss 1", 2, True], ["loss 2", 1, True], ["validation", 3, False]]


@pytest.mark.slow
def test_the_page_in_a_browser(runs, cli, browse, tmp_path):
    before = files_of(runs[0])
    path = Path(cli("report", *runs, "-o", tmp_path / "out/report.html", "--json").json["path"])
    assert (files_of(runs[0]), list(path.parent.iterdir())) == (before, [path])
    page = browse(path)
    assert page.title().startswith(f"{NAME}, other")

    first, second = (row.split("\t") for row in page.locator("#summary tr:has(td)").all_inner_texts())
    assert first[:3] + first[4:6] == [NAME, "complete", "40 of 40", f"{api.status(runs[0]).validation_loss:.4f}", "ok"]
    assert (first[-1], second[:3], second[-1]) == ("1", ["other", "stopped", "15 of 40"], "0")
    differences = dict(row.split("\t", 1) for row in page.locator("#differences tr:has(td)").all_inner_texts())
    assert (differences["seed"], "train.steps" in differences) == ("0\t1", False)

    section = page.locator("section").first
    assert section.locator(".timeline").inner_text().split()[:2] == ["spot-1", "spot-2"]
    assert section.locator(".lane .interrupted").count() == 1
    assert re.findall(r"^\D+(?= \d)", section.locator(".legend").inner_text(), re.MULTILINE) == [
        *("Steps", "Start-up", "Preparing data", "Saving", "Evaluation", "Redone work")
    ]
    assert section.locator(".samples pre").first.inner_text().startswith(HOSTILE.replace("\u202e", "\\u202e"))
    section.get_by_text("Step 10", exact=True).click()
    assert section.locator(".samples pre").last.is_visible()


@pytest.mark.slow
def test_people_zoom_hover_smooth_and_hide_a_run(runs, browse, tmp_path):
    page = browse(api.report(runs, tmp_path / "report.html").path)
    readout, losses = page.locator("#loss .readout"), [row.loss for row in api.metrics(runs[0])]

    def values_at(step, expected):
        """The library passes over a move that follows another closely."""
        wait_until(
            lambda: (
                page.mouse.move(*place_of(page, step + random.uniform(-0.1, 0.1))) or expected in readout.inner_text()
            ),
            20,
            readout.inner_text,
        )
        return readout.inner_text()

    assert "other: " in values_at(12, f"{NAME}: {losses[11]:.5g} at step 12")
    page.mouse.move(*place_of(page, 10))
    page.mouse.down()
    page.mouse.move(*place_of(page, 20), steps=5)
    page.mouse.up()
    page.wait_for_function("() => xRange.start > 5")
    assert (
        page.evaluate("charts.map(it => [it.plot.x_range.start, it.plot.x_range.end].map(Math.round))")
        == [[10, 20]] * 5
    )
    assert page.evaluate("charts[0].plot.y_range.end") < losses[0]

    wait_until(lambda: min(pixels_of(page, colour) for colour in COLOURS[:2]) > 50, 60)
    page.get_by_label("other", exact=True).uncheck()
    wait_until(lambda: pixels_of(page, COLOURS[1]) == 0, 20)
    assert "other" not in values_at(13, "at step 13")
    assert not page.locator("section").last.is_visible()

    page.get_by_label("Smoothing").fill("100")
    values_at(15, f"{np.mean(losses[10:19]):.5g} at step 15")
    page.get_by_text("Reset zoom").click()
    for axis in ("Log step", "Log values"):
        page.get_by_label(axis).check()
    page.evaluate("drawn")
    decades = np.diff([place_of(page, step)[0] for step in (1, 6, 36)])
    assert decades[0] == pytest.approx(decades[1], abs=1)
    wait_until(lambda: pixels_of(page, COLOURS[0]) > 50, 60)


@pytest.mark.slow
def test_the_page_fits_a_phone_in_dark_mode(runs, browse, tmp_path):
    page = browse(api.report(runs, tmp_path / "report.html").path, **PHONE, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    wait_until(lambda: pixels_of(page, COLOURS[0]) > 50, 60)
    assert pixels_of(page, "#ffffff") == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one run", "several runs", "stages", "sweep"])
def test_a_phone_opens_on_the_loss_where_a_tap_shows_values_and_a_swipe_scrolls(quick, runs, browse, tmp_path, kind):
    target, first = runs[:1] if kind == "one run" else runs, runs[0]
    if kind == "stages":
        target, first = api.train(write_stages(tmp_path, STAGES[:2])).status.run, tmp_path / "run/pretrain"
    elif kind == "sweep":
        sweep = api.sweep(write_config(tmp_path, {"train.steps": 6}), vary={"train.clip_norm": [0.1, 1]})
        target, first = sweep.sweep, sweep.arms[0].run
    page = browse(api.report(target, tmp_path / "report.html").path, **PHONE)

    figures = page.locator("#loss .losses li").first
    assert f"validation {api.status(first).validation_loss:.4f}" in figures.inner_text()
    assert (is_on_screen(page, figures), is_on_screen(page, page.locator("#loss .plot"))) == (True, True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    losses = [row.loss for row in api.metrics(first)]
    for step in (2, 5):
        assert f": {losses[step - 1]:.5g} at step {step}" in tapped(page, step)
    page.locator("h1").tap()
    assert page.locator(".readout:visible").count() == 0

    x, y = place_of(page, 4)
    swipe(page, [(x, y + 80), (x, y - 80)])
    page.wait_for_function("() => scrollY > 50")
    assert page.evaluate("[xRange.start, charts[0].readout.hidden]") == [0, True]


@pytest.mark.slow
def test_two_fingers_zoom_the_charts(runs, browse, tmp_path):
    page = browse(api.report(runs[0], tmp_path / "report.html").path, **PHONE)
    x, y = place_of(page, 20)
    swipe(page, [(x - 20, y), (x - 120, y)], [(x + 20, y), (x + 120, y)])
    page.wait_for_function("() => xRange.start > 1 && xRange.end < 39")


@pytest.mark.slow
def test_the_notes_say_that_an_export_was_under_way_only_if_it_never_ended(quick, tmp_path):
    api.train(write_config(tmp_path, {"train.steps": 2, "export": [{"to": "one"}, {"to": "two"}]}))
    store = open_store(str(tmp_path / "run"))

    def notes():
        return [note for session in read_run_history(store, "step").sessions for note in session.notes]

    assert notes() == [f"Step 2 is exported to {tmp_path / name}." for name in ("one", "two")]
    for entry in sorted((tmp_path / "run/ledger").iterdir())[-2:]:
        entry.unlink()  # as a kill during the second export leaves it
    assert notes() == [f"Step 2 is exported to {tmp_path}/one.", f"Step 2 is being exported to {tmp_path}/two."]


@pytest.mark.slow
def test_amendments_and_findings_are_marked_unless_a_rollback_undid_them(quick, tmp_path):
    api.train(config := write_config(tmp_path, {"chunk.steps": 5, "keep.last": 9}), stop_after_steps=10)
    api.train(config, {"train.clip_norm": 2}, amend=True, stop_after_steps=5)
    api.rollback(f"{config}@5")
    api.train(run := tmp_path / "run", stop_after_steps=1)
    api.train(run, {"train.optimizer.head_lr": 30, "train.on_divergence": "continue"}, amend=True)
    marks = read_run_history(open_store(str(run)), "tokens").marks
    assert [(mark.x, mark.kind) for mark in marks[:2]] == [(5 * 128, "rollback"), (6 * 128, "amendment")]
    assert [mark.kind for mark in marks[2:]] == ["diverged"]


@pytest.mark.slow
def test_ten_runs_of_three_million_steps_stay_under_3_mb_and_a_spike_of_one_step_shows(runs, tmp_path):
    shutil.copytree(runs[0], tmp_path / "long")
    store = open_store(str(tmp_path / "long"))
    head = open_run(store)[0]
    writer, noise = Writer(store, head), np.random.default_rng(0)
    for first in range(41, 3_000_041, 3000):
        steps, name = np.arange(first, first + 3000), writer.new_checkpoint_id()
        values = np.where(steps == 1_234_567, 99, noise.uniform(2, 3, len(steps)).round(2)).tolist()
        columns = dict.fromkeys(("loss", "lr", "grad_norm", "tokens_per_second"), values)
        metrics = Metrics.model_construct(columns=columns | {"step": steps.tolist(), "skipped": []})
        latest, stored = writer.state.latest, store.put(layout.metrics_path(name), seal(metrics))
        writer.commit(latest.replace(id=name, parent=latest.id, step=int(steps[-1]), metrics=stored), writer.state)

    story = read_run_history(store, "step", points_per_run(10))
    story = story._replace(sessions=story.sessions * 500)
    assert len(render([story] * 10, "step").encode()) < 3_000_000
    assert story.curves["loss"].high.max() == 99
    assert story.curves["loss"].x[-1] > 2_990_000


def test_a_run_with_no_step_has_a_report_and_it_can_go_to_a_bucket(quick, tmp_path, bucket):
    api.prepare(config := write_config(tmp_path))
    api.report(config, f"{bucket}/report.html")
    assert open_store(bucket).read("report.html").count(b"Nothing is committed yet") == 5


def test_a_report_replaces_no_other_kind_of_file(runs, cli, tmp_path):
    config = write_config(tmp_path)
    text = config.read_text()
    assert [cli("report", runs[1], "-o", output).code for output in (config, tmp_path)] == [2, 2]
    assert cli("report", tmp_path / "nothing", "-o", tmp_path / "report.html").code == 2
    assert (config.read_text(), (tmp_path / "report.html").exists()) == (text, False)


def test_status_gives_the_accounting_in_brief(runs, cli):
    status = api.status(runs[0]).replace(seconds=TimeSpent(steps=5400, saving=1080, redone=720))
    with patch("milepost.api.status", return_value=status):
        assert "1h30m steps (75%), 18m00s saving (15%), 12m00s redone (10%)" in cli("status", runs[0]).out
