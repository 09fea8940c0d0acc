import inspect
import shutil
from pathlib import Path

import pytest

from milepost import api, flows
from support.runs import result_of, write_config

ROUTED = {"factory": "net.py:build", "options": {"width": 16, "layers": 1, "heads": 2, "experts": 3}}
STATEFUL = """
import torch

class Net(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(vocab_size, 8), torch.nn.Linear(8, vocab_size, bias=False)
        self.head.weight = self.embed.weight
        self.unused = torch.nn.Linear(2, 2)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, ids):
        self.calls = self.calls + self.training
        return self.head(torch.nn.functional.dropout(self.embed(ids), 0.1, self.training)) / (1 + self.calls)

def build(vocab_size):
    return Net(vocab_size)
"""


@pytest.fixture
def config(quick, tmp_path):
    """Of a run of the example network that is half done."""
    shutil.copy(Path(__file__).parents[3] / "examples/routed_ffn.py", tmp_path / "net.py")
    api.train(config := write_config(tmp_path, {"train.steps": 12}, model=ROUTED), stop_after_steps=6)
    return config


def test_the_stored_source_runs_only_when_trusted(cli, config, monkeypatch):
    run = config.parent / "run"
    for command in ("train", "evaluate", "sample"):
        result = cli(command, run)
        assert result.code == 2
        assert "--trust-code" in result.err
    assert cli("train", run, "--set", f"model.factory={config.parent}/net.py:build").code == 2

    api.train(config, {"run": str(config.parent / "unbroken")})
    (config.parent / "net.py").unlink()
    assert cli("train", run, "--trust-code").code == 0
    assert result_of(run) == result_of(config.parent / "unbroken")
    assert all(row.auxiliary_loss > 0 for row in api.metrics(run))
    assert cli("evaluate", run, "--trust-code", "--json").json["loss"] == pytest.approx(api.status(run).validation_loss)
    monkeypatch.setenv("MILEPOST_TRUST_CODE", "1")
    assert cli("sample", run, "--prompt", "a", "--max-tokens", 40).code == 0


def test_no_flow_takes_trust_as_a_parameter():
    assert not [
        name
        for flow in flows.__all__
        for name in inspect.signature(getattr(flows, flow).fn).parameters
        if "trust" in name
    ]


def test_an_edit_is_announced_and_recorded_and_on_request_refused(cli, config):
    before = api.status(config).machine.network_sha256
    with (config.parent / "net.py").open("a") as file:
        file.write("# a comment\n")
    assert cli("train", config, "--set", "hardware.strict_code=true").code == 2
    assert "network_sha256" in cli("train", config).err
    assert api.status(config).machine.network_sha256 != before


def test_buffers_tied_and_unused_weights_and_dropout_resume_exactly(quick, tmp_path):
    (tmp_path / "net.py").write_text(STATEFUL)
    config = write_config(tmp_path, {"train.steps": 9, "model.factory": "net.py:build"})
    api.train(config, {"run": str(tmp_path / "unbroken")})
    while api.train(config, stop_after_steps=4).reason == "bound":
        pass
    assert result_of(config) == result_of(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", "SyntaxError"),
        ("def other(): pass", "no attribute 'build'"),
        ("def build(vocab_size): return 3", "returned a int"),
        ("import torch\ndef build(vocab_size): return torch.nn.Embedding(vocab_size, 5)", "not logits of shape"),
    ],
)
def test_a_broken_factory_is_bad_input(cli, tmp_path, source, message):
    (tmp_path / "net.py").write_text(source)
    result = cli("train", write_config(tmp_path, {"model.factory": "net.py:build"}))
    assert result.code == 2
    assert message in result.err
