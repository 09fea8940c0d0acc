"""Opens a report in Chromium, and uses it as a person would."""

import io
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

# An iPhone 14, less the browser's own bars.
PHONE = {"viewport": {"width": 390, "height": 664}, "is_mobile": True, "has_touch": True}


@contextmanager
def browsing():
    """Gives a function that opens a page offline. Checks afterwards that it fetched nothing and logged no complaint."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    complaints = []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, chromium_sandbox=os.geteuid() != 0)

        def call(path, **options):
            page, url = browser.new_page(offline=True, **options), Path(path).as_uri()
            page.on("console", lambda message: message.type in ("warning", "error") and complaints.append(message.text))
            page.on("pageerror", lambda error: complaints.append(error.stack))
            page.on(
                "request", lambda it: it.url != url and not it.url.startswith("data:") and complaints.append(it.url)
            )
            page.goto(url)
            page.evaluate("drawn")
            return page

        yield call
    assert complaints == []


def pixels_of(page, colour, figure="#loss"):
    """Counts the pixels of that colour in a chart.

    Wait on the count. Bokeh's own `ready` never settles once it has dropped a paint that was overdue.
    """
    page.mouse.move(0, 0)
    picture = imread(io.BytesIO(page.locator(f"{figure} .plot").screenshot()))[..., :3]
    return int((np.abs(picture - to_rgb(colour)).max(axis=-1) < 0.1).sum())


def place_of(page, step, plot="charts[0]", value=None):
    """Gives the point on the screen at which the plot has this step, and this value if there is one."""
    return page.evaluate(
        f"""([step, value]) => {{
            const {{ left, top }} = {plot}.element.getBoundingClientRect();
            const {{ x_scale, y_scale }} = {plot}.view.frame;
            return [left + x_scale.compute(step), top + (value === null ? 100 : y_scale.compute(value))];
        }}""",
        [step, value],
    )


def tapped(page, step, plot="charts[0]", value=None):
    """Returns the values that can be seen once the finger has lifted, and the browser has sent all that follows."""
    page.evaluate("() => { window.clicked = new Promise((done) => addEventListener('click', done, { once: true })) }")
    page.touchscreen.tap(*place_of(page, step, plot, value))
    page.evaluate("clicked.then(() => null)")
    shown = page.locator(".readout:visible")
    assert shown.count() == 1
    assert is_on_screen(page, shown)
    return shown.inner_text()


def is_on_screen(page, part):
    box, screen = part.bounding_box(), page.viewport_size
    fits_across = 0 <= box["x"] <= screen["width"] - box["width"]
    return fits_across and 0 <= box["y"] <= screen["height"] - box["height"]


def swipe(page, *fingers):
    """Each finger is its first point and its last."""
    session = page.context.new_cdp_session(page)
    for number, share in enumerate(np.linspace(0, 1, 8)):
        points = [(1 - share) * np.array(first) + share * np.array(last) for first, last in fingers]
        touches = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
        kind = "touchMove" if number else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
