import base64
import os
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from milepost import api
from milepost.api.reporting.story import read_story
from milepost.storage.run import layout
from milepost.storage.run.history import Metrics
from milepost.storage.run.ledger import open_run
from milepost.storage.run.state import TimeSpent
from milepost.storage.run.writer import Writer
from milepost.storage.store import open_store, seal
from milepost.tasks.tracking.curves import Reducer
from support.quick import in_one_process
from support.runs import files_of, write_config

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


def test_the_curves_are_the_runs_metrics(runs):
    story, rows = read_story(open_store(runs[0]), "tokens"), list(api.metrics(runs[0]))
    for name in ("loss", "lr", "grad_norm", "tokens_per_second"):
        assert story.curves[name].mean.tolist() == [getattr(row, name) for row in rows]
    assert story.curves["validation"].x.tolist() == [1280, 2560, 3840, 5120]
    assert story.curves["validation"].mean[-1] == api.status(runs[0]).validation_loss
    stints = [(stint.host, stint.first_step, stint.last_step, stint.ending) for stint in story.stints]
    assert stints == [("spot-1", 0, 20, "interrupted"), ("spot-2", 20, 40, "complete")]


def test_a_reduced_curve_keeps_means_and_extremes_and_passes_over_gaps():
    reducer = Reducer(last_x=8, points=2)
    reducer.add([1, 2, 3], [1.0, None, 9.0])
    reducer.add([4, 5, 6, 7, 8], [2.0, 4.0, 4.0, 4.0, 8.0])
    curve = reducer.curve()
    assert (curve.mean.tolist(), curve.low.tolist(), curve.high.tolist()) == ([4, 5], [1, 4], [9, 8])


@pytest.mark.slow
def test_the_page_in_a_browser(runs, cli, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    before = files_of(runs[0])
    path = Path(cli("report", *runs, "-o", tmp_path / "out/report.html", "--json").json["path"])
    assert (files_of(runs[0]), list(path.parent.iterdir())) == (before, [path])
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, chromium_sandbox=os.geteuid() != 0)
        page, complaints, requests = browser.new_page(offline=True), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert (complaints, [url for url in requests if not url.startswith("data:")]) == ([], [path.as_uri()])
        assert page.title().startswith(f"{NAME}, other")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5

        first, second = (row.split("\t") for row in page.locator("#summary tr:has(td)").all_inner_texts())
        assert first[:3] + first[4:5] == [NAME, "complete", "40 of 40", f"{api.status(runs[0]).validation_loss:.4f}"]
        assert (first[-1], second[:3], second[-1]) == ("1", ["other", "stopped", "15 of 40"], "0")
        svg = base64.b64decode(page.get_attribute("#loss img", "src").partition(",")[2]).decode()
        assert all(colour in svg for colour in ("#0072b2", "#d55e00"))

        section = page.locator("section").first
        assert section.locator(".timeline").inner_text().split()[:2] == ["spot-1", "spot-2"]
        assert section.locator(".lane .interrupted").count() == 1
        assert re.findall(r"^\D+(?= \d)", section.locator(".legend").inner_text(), re.MULTILINE) == [
            *("Steps", "Start-up", "Preparing data", "Saving", "Evaluation", "Redone work")
        ]
        assert section.locator(".samples pre").first.inner_text().startswith(HOSTILE.replace("\u202e", "\\u202e"))
        section.get_by_text("Step 10", exact=True).click()
        assert section.locator(".samples pre").last.is_visible()
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_three_million_steps_stay_under_5_mb_and_a_spike_of_one_step_shows(runs, tmp_path):
    shutil.copytree(runs[0], tmp_path / "long")
    store = open_store(str(tmp_path / "long"))
    head = open_run(store)[0]
    writer, noise = Writer(store, head), np.random.default_rng(0)
    for first in range(41, 3_000_041, 50_000):
        steps, name = np.arange(first, first + 50_000), writer.new_checkpoint_id()
        values = np.where(steps == 1_234_567, 99, noise.uniform(2, 3, len(steps)).round(2)).tolist()
        columns = dict.fromkeys(("loss", "lr", "grad_norm", "tokens_per_second"), values)
        metrics = Metrics.model_construct(columns=columns | {"step": steps.tolist(), "skipped": []})
        latest, stored = writer.state.latest, store.put(layout.metrics_path(name), seal(metrics))
        writer.commit(latest.replace(id=name, parent=latest.id, step=int(steps[-1]), metrics=stored), writer.state)

    stories = []
    with patch(
        "milepost.api.reporting.story.read_story", lambda *given: stories.append(read_story(*given)) or stories[0]
    ):
        written = api.report(store.url, tmp_path / "long.html")
    assert written.size == (tmp_path / "long.html").stat().st_size < 5_000_000
    assert stories[0].curves["loss"].high.max() == 99
    assert stories[0].curves["loss"].x[-1] > 2_990_000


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
