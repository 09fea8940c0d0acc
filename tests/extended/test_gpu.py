"""What only a GPU can show. With CHECK_DEVICE=cpu the same checks run on the CPU, to test the checks themselves."""

import os

import pytest
import torch

from milepost import api
from support.networks import random_batch, trainer_for
from support.runs import result_of, unbroken, write_config

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not GPUS, reason="torch finds no CUDA or ROCm device here")

RECIPE = {"model.hidden": 128, "model.ffn": 256, "train.steps": 12}
ON_DEVICE = RECIPE | {"hardware": {"device": DEVICE, "processes": 1, "compile": False}}


def assert_follows_the_cpu(run, tolerance, recipe=RECIPE):
    losses, expected = ([row[1] for row in rows] for _, rows in (result_of(run), unbroken(recipe)))
    assert losses == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("isolate", [False, True], ids=["causal", "isolated documents"])
def test_a_run_moves_to_the_device_and_back(real_trainer, tmp_path, precision, isolate):
    recipe = RECIPE | {"data.isolate_documents": isolate, "train.optimizer": {"name": "adamw", "lr": 1e-3}}
    config = write_config(tmp_path, recipe | {"evaluate.prompts": "a", "evaluate.sample_tokens": 4})
    api.train(config, stop_after_steps=4)
    machine = api.train(config, ON_DEVICE | {"hardware.precision": precision}, stop_after_steps=4).status.machine
    assert (machine.device, machine.precision) == (DEVICE, precision)
    api.train(config)
    assert_follows_the_cpu(config, 0.01, recipe)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_with_deterministic_kernels_a_resume_is_bitwise(real_trainer, tmp_path, compiled):
    exact = {"hardware.precision": "auto", "hardware.deterministic": True, "hardware.compile": compiled}
    config = write_config(tmp_path, ON_DEVICE | exact)
    api.train(config, {"run": str(tmp_path / "unbroken")})
    api.train(config, stop_after_steps=5)
    assert api.train(config).status.machine.compile == compiled
    assert result_of(config) == result_of(tmp_path / "unbroken")
    assert_follows_the_cpu(config, 0.03)


@pytest.mark.skipif(DEVICE == "cuda" and GPUS < 2, reason="it takes two GPUs")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_devices_follow_one(real_trainer, tmp_path, parallel):
    config = write_config(tmp_path, ON_DEVICE | {"hardware.processes": 2, "hardware.parallel": parallel})
    api.train(config, stop_after_steps=5)
    assert api.train(config).status.machine.parallel == parallel
    assert_follows_the_cpu(config, 0.01)


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU has a fixed memory to fill")
def test_a_batch_far_beyond_the_memory_is_cut_to_fit(real_trainer, tmp_path):
    large = {"model.layers": 12, "model.hidden": 768, "model.ffn": 2048, "model.heads": 12, "model.kv_heads": 4}
    batch = {"train.steps": 2, "train.seq_len": 1024, "train.batch_tokens": 1 << 19, "hardware.precision": "auto"}
    status = api.train(write_config(tmp_path, ON_DEVICE | large | batch)).status
    assert status.state == "complete"
    assert status.machine.micro_batch_rows < 512


@pytest.mark.skipif(DEVICE != "cuda", reason="only a GPU has a queue to drain")
@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_a_step_never_drains_the_queue(name):
    trainer = trainer_for({"train.optimizer.name": name, "hardware": {"device": DEVICE, "precision": "auto"}})
    trainer.step(1, 2, *random_batch(), on_pass=lambda: None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.step(2, 2, *random_batch(), on_pass=lambda: None).loss > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
