"""Several trainer processes, over gloo on the CPU."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from milepost import api
from milepost.core.records import PER_LAYER_FIGURES
from milepost.runtime.checkpoint_reader import open_checkpoint
from milepost.storage.run.tensors import fetch_tensors
from support.processes import Command, is_gone
from support.quick import in_one_process
from support.runs import DOCUMENTS, FAST, checkpoint_file, entries_of, flip_a_byte, layers_of, result_of, write_config
from support.servers import free_port
from support.trainer_faults import Fault


def masked_config(folder, overrides=None):
    """Four rows a step, which three processes cannot share evenly, with very uneven masks."""
    folder.mkdir(exist_ok=True)
    ids = np.frombuffer(" ".join(DOCUMENTS).encode(), np.uint8)
    ids.astype("<u2").tofile(folder / "ids.bin")
    (np.sin(np.arange(len(ids)) / 25) > -0.3).astype("u1").tofile(folder / "mask.bin")
    source = {"path": "ids.bin", "dtype": "uint16", "mask": "mask.bin"}
    settings = {"data.train": source, "train.steps": 15, "evaluate.prompts": "a", "evaluate.sample_tokens": 3}
    return write_config(folder, settings | (overrides or {}))


def alone(folder, overrides=None):
    with in_one_process():
        api.train(config := masked_config(folder, overrides))
    return config


def assert_within_rounding(run, expected):
    for column in ("loss", "grad_norm", "targets", "tokens"):
        ours, theirs = ([getattr(row, column) for row in api.metrics(each)] for each in (run, expected))
        assert ours == pytest.approx(theirs, rel=2e-4)
    assert api.status(run).validation_loss == pytest.approx(api.status(expected).validation_loss, rel=2e-4)


@pytest.mark.parametrize("optimizer", [{"name": "adamw", "lr": 0.003}, {"name": "muon"}], ids=["adamw", "muon"])
def test_one_run_moves_between_process_counts_and_wrappers(real_trainer, tmp_path, optimizer):
    recipe = {"train.optimizer": optimizer, "train.average": {"every_steps": 1, "last_ratio": 1}}
    recipe["model.tie_embeddings"] = optimizer["name"] == "adamw"
    config = masked_config(tmp_path, recipe)
    with in_one_process():
        api.train(config, stop_after_steps=3)
    for processes, parallel, rows in ((2, "ddp", 1), (2, "fsdp", 1), (3, "ddp", 4)):
        hardware = {"processes": processes, "parallel": parallel, "micro_batch_rows": rows}
        machine = api.train(config, {"hardware": hardware}, stop_after_steps=3).status.machine
        assert (machine.processes, machine.parallel) == (processes, parallel)
    with in_one_process():
        api.train(config)
    assert_within_rounding(config, alone(tmp_path / "alone", recipe))
    averages = [api.evaluate(f"{folder}/run@average").loss for folder in (tmp_path, tmp_path / "alone")]
    assert averages[0] == pytest.approx(averages[1], rel=2e-4)


def test_the_fast_recipe_trains_alike_under_both_wrappers(real_trainer, tmp_path):
    config = masked_config(tmp_path, recipe := FAST | {"train.steps": 8, "hardware.activation_checkpointing": True})
    for parallel in ("fsdp", "ddp"):
        api.train(config, {"hardware": {"processes": 2, "parallel": parallel}}, stop_after_steps=4)
    assert_within_rounding(config, alone(tmp_path / "alone", recipe))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_measure_the_layers_that_one_does_and_keep_their_bits(real_trainer, tmp_path, parallel):
    recipe = {"train.steps": 5, "log.layers_every_steps": 2}
    config = masked_config(tmp_path, recipe | {"hardware.processes": 2, "hardware.parallel": parallel})
    api.train(config)
    api.train(config, {"run": str(tmp_path / "off"), "log.layers_every_steps": "off"})
    assert result_of(config) == result_of(tmp_path / "off")
    of_one = layers_of(alone(tmp_path / "alone", recipe).parent / "run")
    assert len(of_one) == 2
    for ours, expected in zip(layers_of(tmp_path / "run"), of_one, strict=True):
        for figure in (*PER_LAYER_FIGURES, "max_output_logit"):
            values = [np.array(getattr(stats, figure), float) for stats in (ours, expected)]
            np.testing.assert_allclose(*values, rtol=0.01, err_msg=figure)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_killing_one_of_three_ranks_costs_a_chunk_and_resumes_bitwise(real_trainer, tmp_path, monkeypatch, parallel):
    # Under DDP with a user's network, and wide enough for several buckets; under FSDP with a rank that gets no row.
    ranks = {"hardware.processes": 3, "hardware.parallel": parallel, "train.steps": 8}
    routed = {"model.factory": "net.py:build", "model.options": {"width": 192, "layers": 1, "heads": 2, "experts": 3}}
    shutil.copy(Path(__file__).parents[3] / "examples/routed_ffn.py", tmp_path / "net.py")
    config = masked_config(tmp_path, ranks | (routed if parallel == "ddp" else {"train.batch_tokens": 64}))
    api.train(config, {"run": str(tmp_path / "unbroken")})

    Fault(tmp_path, "crash", step=6, times=1, rank="2").install(monkeypatch)
    api.train(config, {"chunk.steps": 4})
    assert [entry.state.step for entry in entries_of(tmp_path / "run") if entry.kind == "fault"] == [4]
    assert result_of(config) == result_of(tmp_path / "unbroken")


@pytest.mark.parametrize(("processes", "parallel"), [(2, "ddp"), (3, "ddp"), (3, "fsdp")])
def test_a_sharded_optimizer_resumes_bitwise_from_files_that_are_fetched_once(
    real_trainer, tmp_path, monkeypatch, processes, parallel
):
    recipe = {"train.steps": 6, "train.average": {"every_steps": 1, "last_ratio": 1}}
    config = masked_config(tmp_path, recipe | {"hardware.processes": processes, "hardware.parallel": parallel})
    api.train(config, {"run": str(tmp_path / "unbroken")})
    api.train(config, stop_after_steps=3)
    fault = Fault(tmp_path, "note fetches").install(monkeypatch)
    api.train(config)

    assert result_of(config) == result_of(tmp_path / "unbroken")
    assert_within_rounding(config, one := alone(tmp_path / "alone", recipe))
    fetched = [path.rpartition("/")[2] for path in fault.fetched if path.startswith("checkpoints/")]
    assert sorted(fetched) == [
        "average-00000.safetensors",
        "checkpoint.json",
        "optimizer-00000.safetensors",
        "weights-00000.safetensors",
    ]
    ours, unbroken, of_one = (
        last_tensors(run) for run in (tmp_path / "run", tmp_path / "unbroken", one.parent / "run")
    )
    np.testing.assert_equal(ours, unbroken)
    assert list(ours) == list(of_one)
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor, of_one[name], atol=0.02 * np.abs(tensor).max(), err_msg=name)


def last_tensors(run):
    with open_checkpoint(str(run)) as opened:
        parts = {part: getattr(opened.manifest.saved, part) for part in ("weights", "optimizer", "average")}
        tensors = {part: dict(fetch_tensors(opened.store, files, lambda: None)) for part, files in parts.items()}
    return {f"{part}/{name}": each[name] for part, each in tensors.items() for name in sorted(each)}


CHOOSING = """
from torch import nn

class Choosing(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, ids):
        return self.head(self.experts[int(ids.sum()) % 3](self.embedding(ids)))
"""


def test_under_fsdp_ranks_may_use_different_experts(real_trainer, tmp_path):
    recipe = {"model.factory": "net.py:Choosing", "hardware.micro_batch_rows": 1, "train.steps": 4}
    for folder in (tmp_path, tmp_path / "alone"):
        folder.mkdir(exist_ok=True)
        (folder / "net.py").write_text(CHOOSING)
    api.train(config := masked_config(tmp_path, recipe | {"hardware.processes": 2, "hardware.parallel": "fsdp"}))
    assert_within_rounding(config, alone(tmp_path / "alone", recipe))


def test_under_fsdp_a_network_that_fails_when_its_layers_are_probed_keeps_its_bits(real_trainer, tmp_path):
    (tmp_path / "net.py").write_text(CHOOSING.replace("        return", "        assert self.training\n        return"))
    recipe = {"model.factory": "net.py:Choosing", "train.steps": 4, "data.validation": 0, "evaluate.prompts": []}
    config = masked_config(tmp_path, recipe | {"hardware.processes": 2, "hardware.parallel": "fsdp"})
    api.train(config, {"log.layers_every_steps": 2})
    api.train(config, {"run": str(tmp_path / "off"), "log.layers_every_steps": "off"})
    assert result_of(config) == result_of(tmp_path / "off")
    assert [stats.max_output_logit for stats in layers_of(tmp_path / "run")] == [None, None]


def test_ranks_fall_back_together_from_a_damaged_checkpoint(real_trainer, tmp_path):
    settings = {"hardware.processes": 2, "hardware.parallel": "fsdp", "hardware.precision": "bf16", "chunk.steps": 5}
    api.train(config := masked_config(tmp_path, settings), stop_after_steps=10)
    flip_a_byte(tmp_path / "run", checkpoint_file(tmp_path / "run", 10, "optimizer-00000.safetensors"))
    api.train(config)
    assert [entry.state.step for entry in entries_of(tmp_path / "run") if entry.kind == "rollback"] == [5]
    # FSDP sends the blocks in bf16, which also rounds the weights of the norms.
    losses, expected = ([row.loss for row in api.metrics(run)] for run in (config, alone(tmp_path / "alone")))
    assert losses == pytest.approx(expected, rel=0.01)


def test_two_launchers_train_one_run_and_stop_together_when_one_is_warned(prefect, tmp_path):
    endless = {"train.steps": 10**6, "chunk.steps": 3, "train.schedule.name": "constant"}
    config, port = masked_config(tmp_path, endless), free_port()
    launch = ["torchrun", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--no-python"]
    launchers = [
        Command(
            [*launch, "--node-rank", node, "milepost", "train", config],
            tmp_path / str(node),
            {"GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    try:
        launchers[0].await_log("Step 6 has validation loss")
        processes = [child for launcher in launchers for child in launcher.children()]
        launchers[1].children()[0].send_signal(signal.SIGUSR1)
        assert "Stopped by a signal" in launchers[0].result().out
        launchers[1].result()
        assert all(map(is_gone, processes))
    finally:
        for launcher in launchers:
            launcher.signal(signal.SIGTERM) if launcher.process.poll() is None else None
    status = api.status(config)
    assert (status.state, status.machine.processes) == ("stopped", 2)
    assert status.step == launchers[0].log.count("/1000000")
    assert len({entry.writer for entry in entries_of(tmp_path / "run")}) == 1
    expected = alone(tmp_path / "alone", endless | {"train.steps": 6})
    assert [row[1] for row in result_of(config)[1][:6]] == pytest.approx(
        [row[1] for row in result_of(expected)[1]], rel=2e-4
    )


@pytest.mark.parametrize(("parallel", "path"), [("ddp", "fused_accumulation"), ("fsdp", "compiled_update")])
def test_two_ranks_with_fast_paths_follow_one_without(real_trainer, tmp_path, monkeypatch, parallel, path):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # The paths run as they are written, which spares minutes.
    recipe = FAST | {"model.tie_embeddings": True, "train.steps": 6}
    paths = ["compiled_update", "fused_loss", "fused_layers", "fused_accumulation"]
    hardware = {"processes": 2, "parallel": parallel, "micro_batch_rows": 1, "compile": True, "fast_paths": paths}
    config = masked_config(tmp_path, recipe | {"hardware": hardware})
    assert path in api.train(config).status.machine.fast_paths
    assert_within_rounding(config, alone(tmp_path / "alone", recipe))
