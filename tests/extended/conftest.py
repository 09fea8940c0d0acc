"""Writes the outcome of every check, and what each has measured, to the file that CHECK_REPORT names."""

import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path

import pytest
import torch


@pytest.fixture
def report(record_property):
    """Adds a paragraph of Markdown to the report."""
    return lambda text: record_property("report", text)


def pytest_terminal_summary(terminalreporter):
    if not (path := os.environ.get("CHECK_REPORT")):
        return
    results = [
        (outcome, result)
        for outcome in ("failed", "error", "passed", "skipped")
        for result in terminalreporter.stats.get(outcome, [])
    ]
    cards = subprocess.getoutput("nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader")
    lines = [
        "# Milepost on this machine\n",
        f"- Milepost {importlib.metadata.version('milepost')}, {subprocess.getoutput('git describe --always --dirty')}",
        f"- Python {platform.python_version()} on {platform.system()} {platform.machine()}, torch {torch.__version__}",
        *(f"- {card}" for card in (cards.splitlines() if torch.cuda.is_available() else ["No GPU"])),
        "\n| Check | Outcome | Seconds |\n|---|---|---|",
        *(f"| {result.head_line} | {outcome} | {result.duration:.0f} |" for outcome, result in results),
    ]
    for outcome, result in results:
        texts = [text for name, text in result.user_properties if name == "report"]
        texts += [f"````\n{result.longreprtext[-4000:]}\n````"] * (outcome in ("failed", "error"))
        lines += [f"\n## {result.head_line}\n", *texts] if texts else []
    Path(path).write_text("\n".join(lines).replace(str(Path.home()), "~") + "\n")
    terminalreporter.write_line(f"The report is in {path}.")
