"""Trains on XLA's CPU device. torch_xla pins its own torch, so XLA_PYTHON names an environment with Milepost[xla]."""

import os
import subprocess

import pytest

from milepost import api
from support.processes import Command
from support.runs import FAST, result_of, unbroken, write_config

MUON_WITH_CHECKPOINTING = {"train.optimizer": {"name": "muon"}, "hardware.activation_checkpointing": True}
PYTHON = os.environ.get("XLA_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="XLA_PYTHON does not name a Python with Milepost's xla extra")


@pytest.fixture
def on_xla(prefect, tmp_path):
    script = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"  # torch_xla links to libpython
    environment = {
        "PJRT_DEVICE": os.environ.get("PJRT_DEVICE", "CPU"),
        "TPU_SKIP_MDS_QUERY": "1",
        "LD_LIBRARY_PATH": subprocess.check_output([PYTHON, "-c", script], text=True).strip(),
    }

    def call(*arguments):
        command = [PYTHON, "-P", "-m", "milepost.cli.main", *arguments, "--json"]
        return Command(command, tmp_path / "xla", env=environment).result().json

    return call


@pytest.mark.parametrize(
    "settings",
    [
        {"train.optimizer": {"name": "adamw", "lr": 0.003}},
        MUON_WITH_CHECKPOINTING,
        MUON_WITH_CHECKPOINTING | FAST | {"data.isolate_documents": True},
    ],
    ids=["adamw", "muon", "the fast recipe"],
)
def test_a_run_goes_from_the_cpu_to_xla_and_back(quick, on_xla, tmp_path, settings):
    recipe = settings | {"train.steps": 15}
    config = write_config(tmp_path, recipe | {"chunk.steps": 3, "evaluate.prompts": "a", "evaluate.sample_tokens": 2})
    api.train(config, stop_after_steps=5)
    status = on_xla("train", config, "--set", "hardware.device=xla", "--stop-after-steps", 5)
    assert (status["step"], status["machine"]["device"]) == (10, "xla")
    assert on_xla("evaluate", config.parent / "run", "--device", "xla")["loss"] == pytest.approx(
        api.evaluate(config.parent / "run").loss, rel=1e-4
    )
    api.train(config)
    losses, expected = ([row[1] for row in rows] for _, rows in (result_of(config), unbroken(recipe)))
    error = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    print(f"\nThe losses differ from the CPU's by at most {error:.1e}.")
    assert losses == pytest.approx(expected, rel=2e-4)
