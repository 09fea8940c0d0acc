"""Real processes whose reader has gone, as after `| head`."""

import os
import shutil
import subprocess
import sys

import pytest

from milepost import api
from support.quick import in_one_process
from support.runs import checkpoint_file, flip_a_byte, result_of, unbroken, write_config

# Unbuffered, a write fails at once. Buffered, it fails at a flush, which may be Python's own at exit.
both_bufferings = pytest.mark.parametrize("unbuffered", ["", "1"], ids=["buffered", "unbuffered"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = write_config(tmp_path_factory.mktemp("pipes"))
    with in_one_process():
        api.train(config, stop_after_steps=4)
    return config.parent / "run"


def milepost(*arguments, closed=("stdout", "stderr"), unbuffered="", before=""):
    """Runs the command line after the code `before`. The streams in `closed` go to a pipe that has no reader."""
    script = f"from milepost import api\n{before}\nfrom milepost.cli.main import main\nmain()"
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        return subprocess.run(
            [sys.executable, "-P", "-c", script, *map(str, arguments)],
            **{name: pipe if name in closed else subprocess.PIPE for name in ("stdout", "stderr")},
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            text=True,
            timeout=240,
        )


@both_bufferings
@pytest.mark.slow
def test_a_refusal_exits_with_2(run, unbuffered):
    assert milepost("train", run, "--set", "seed=1", unbuffered=unbuffered).returncode == 2


@both_bufferings
@pytest.mark.slow
def test_a_usage_error_exits_with_2(run, unbuffered):
    assert milepost("status", run, "--jsno", unbuffered=unbuffered).returncode == 2


@pytest.mark.slow
def test_help_exits_with_0():
    result = milepost("--help", closed=["stdout"])
    assert (result.returncode, result.stderr) == (0, "")


@both_bufferings
@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
@pytest.mark.slow
def test_damage_exits_with_1(run, tmp_path, form, unbuffered):
    copy = shutil.copytree(run, tmp_path / "run")
    flip_a_byte(copy, checkpoint_file(copy, 4, "weights-00000.safetensors"))
    result = milepost("verify", copy, *form, closed=["stdout"], unbuffered=unbuffered)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_drill_that_differs_exits_with_1(run):
    differs = "api.Drill.model_construct(identical=False, first_difference=3, steps_lost=[1], chunk_steps=5)"
    result = milepost("drill", run, closed=["stdout"], before=f"api.drill = lambda *_, **__: {differs}")
    assert (result.returncode, result.stderr) == (1, "")


def test_running_out_of_time_exits_with_75(prefect, tmp_path):
    assert milepost("train", write_config(tmp_path), "--time-limit", "1s").returncode == 75


def test_an_interrupt_exits_with_75(run):
    interrupt = "import signal\napi.status = lambda _: signal.default_int_handler(signal.SIGINT, None)"
    assert milepost("status", run, before=interrupt).returncode == 75


@pytest.mark.parametrize("closed", [[], ["stdout"]], ids=["open", "closed"])
@pytest.mark.slow
def test_another_broken_pipe_is_a_failure(run, closed):
    breaks = "import os\nreader, writer = os.pipe()\nos.close(reader)\napi.metrics = lambda _: [os.write(writer, b'x')]"
    result = milepost("metrics", run, closed=closed, before=breaks)
    assert result.returncode == 1
    assert "BrokenPipeError" in result.stderr


@pytest.mark.parametrize("form", [[], ["--json"], ["--csv"]], ids=["text", "json", "csv"])
@pytest.mark.slow
def test_endless_metrics_end_quietly_when_their_reader_has_gone(run, form):
    endless = "import itertools\nreal = api.metrics\napi.metrics = lambda run: itertools.cycle(real(run))"
    result = milepost("metrics", run, *form, closed=["stdout"], before=endless)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_closed_stderr_does_not_cut_metrics_short(run):
    logs = "import sys\nreal = api.metrics\napi.metrics = lambda run: print('note', file=sys.stderr) or real(run)"
    result = milepost("metrics", run, "--csv", closed=["stderr"], before=logs)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 5)


def test_training_goes_on_to_its_end(prefect, tmp_path):
    assert milepost("train", config := write_config(tmp_path, {"chunk.steps": 20})).returncode == 0
    assert api.status(config).state == "complete"
    assert result_of(config) == unbroken()


TALKATIVE_NETWORK = """
from torch import nn

class Network(nn.Embedding):
    def forward(self, ids):
        print("forward", flush=True)
        return super().forward(ids)

def build(vocab_size):
    return Network(vocab_size, vocab_size)
"""


def test_training_goes_on_when_a_users_network_prints(prefect, tmp_path):
    (tmp_path / "network.py").write_text(TALKATIVE_NETWORK)
    config = write_config(tmp_path, {"model.factory": "network.py:build", "train.steps": 4})
    assert milepost("train", config).returncode == 0
    assert api.status(config).state == "complete"
