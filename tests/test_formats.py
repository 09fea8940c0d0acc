"""Runs as earlier code stored them. Add a fixture for each new format, and never change one that is released."""

import json
import shutil
from pathlib import Path

import pytest

from milepost import api


@pytest.mark.parametrize("fixture", sorted(Path(__file__).parent.glob("fixtures/format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_continues(quick, tmp_path, fixture):
    expected = json.loads((fixture / "expected.json").read_text())
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    status = api.status(run)
    assert (status.step, status.weights_sha256) == (expected["step"], expected["weights_sha256"])
    assert api.verify(run).damaged == []

    assert api.train(run).status.dataset.fingerprint == expected["fingerprint"]
    assert api.batch(run, len(expected["losses"])).rows[-1] == expected["last_row"]
    assert [row.loss for row in api.metrics(run)] == pytest.approx(expected["losses"], rel=1e-4)
    assert api.evaluate(f"{run}@average").loss == pytest.approx(expected["average_loss"], rel=1e-4)
    assert api.report([run], tmp_path / "report.html").size > 0
