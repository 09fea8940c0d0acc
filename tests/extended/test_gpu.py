"""What only a GPU can show. With CHECK_DEVICE=cpu the same checks run on the CPU, to test the checks themselves."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from milepost import api
from milepost.core.errors import DoesNotFitError
from milepost.core.host import has_gpu
from milepost.monitoring.progress import describe_machine
from support.networks import random_batch, trainer_for
from support.runs import result_of, unbroken, write_config
from support.servers import launchers

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not (GPUS or has_gpu()), reason="this machine has no GPU")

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
    api.train(config, {"chunk": {"steps": 2, "overlap": True}}, stop_after_steps=5)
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


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_launchers_on_one_device_follow_one_and_resume_bitwise(prefect, tmp_path, parallel):
    """NCCL lets two ranks share a card if it takes them for two hosts. They then talk over loopback."""
    exact = {"hardware.parallel": parallel, "hardware.precision": "auto", "hardware.deterministic": True}
    config = write_config(tmp_path, ON_DEVICE | exact | {"evaluate.prompts": "a", "evaluate.sample_tokens": 4})

    def train(*options):
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        environments = [loopback | {"NCCL_HOSTID": f"host-{node}"} for node in range(2)]
        with launchers(tmp_path, environments, "train", config, *options) as commands:
            results = [command.result() for command in commands]
        assert "Error" not in results[0].err + results[1].err

    train("--set", f"run={tmp_path / 'unbroken'}")
    train("--stop-after-steps", 5, "--set", "chunk.steps=2", "--set", "chunk.overlap=true")
    assert api.status(config).step == 5
    train()
    assert (api.status(config).machine.parallel, api.status(config).machine.processes) == (parallel, 2)
    assert result_of(config) == result_of(tmp_path / "unbroken")
    assert_follows_the_cpu(config, 0.03)


def test_isolated_documents_follow_the_cpu_when_compiled(real_trainer, tmp_path):
    recipe = RECIPE | {"data.isolate_documents": True, "train.seq_len": 512, "train.batch_tokens": 1024}
    config = write_config(tmp_path, recipe | ON_DEVICE | {"hardware.precision": "auto", "hardware.compile": True})
    api.train(config)
    assert_follows_the_cpu(config, 0.03, recipe)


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
    trainer.step(1, 2, *random_batch())
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert trainer.step(2, 2, *random_batch())().loss > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_kill_drill(prefect, tmp_path, report):
    automatic = {"device": DEVICE, "processes": "auto", "precision": "auto", "compile": "auto"}
    found = api.drill(write_config(tmp_path, RECIPE | {"hardware": automatic}), kills=3, seed=0, scratch=tmp_path)
    report(f"On {describe_machine(found.machine)}, the kills cost {found.steps_lost} steps.")
    assert found.identical
    assert max(found.steps_lost) <= found.chunk_steps


def test_the_memory_table(tmp_path, report):
    """Every size that `plan` accepts must be near its estimate. A size that it refuses is a row too."""
    np.random.default_rng(0).integers(32_768, size=1 << 20).astype("<u2").tofile(tmp_path / "ids.bin")
    report("| Size | Choice | Peak GB | The estimate to it | Tokens a second |\n|---|---|---|---|---|")
    ratios = []
    for size in ("small", "base", "large", "xl") if DEVICE == "cuda" else ("nano",):
        data, model = {"train": {"path": "ids.bin", "dtype": "uint16"}}, {"size": size, "vocab_size": 32_768}
        settings = {"run": "run", "data": data, "model": model, "train": {"steps": 100_000}}
        (config := tmp_path / "config.json").write_text(json.dumps(settings))
        try:
            plan = api.plan(config, {"hardware.device": DEVICE})
        except DoesNotFitError as error:
            report(f"| {size} | {error.cause} {error.remedy} | | | |")
            continue
        ratios.append((plan.estimated_memory_bytes or math.nan) / plan.peak_memory_bytes)
        figures = f"{plan.peak_memory_bytes / 1e9:.1f} | {ratios[-1]:.2f} | {plan.tokens_per_second:,.0f}"
        report(f"| {size} | {describe_machine(plan.machine)} | {figures} |")
    assert ratios
    assert DEVICE != "cuda" or 0.95 <= min(ratios) <= max(ratios) <= 1.25


def test_speed_beside_litgpt(report):
    """Shape H is `small`. The target is 45% MFU on an H100, and a miss is reported rather than failed."""
    bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    options = ["H" if DEVICE == "cuda" else "S", "--precision", "bf16" if bf16 else "fp32", "--rounds", "1"]
    options += ["--litgpt", python] if (python := os.environ.get("LITGPT_PYTHON")) else []
    script = Path(__file__).parents[2] / "benchmarks/speed.py"
    done = subprocess.run([sys.executable, script, "--no-compiled-peer", *options], capture_output=True, text=True)
    report(f"{done.stdout}\nThe target is 45% MFU on an H100.{'' if python else ' litgpt is not installed.'}")
    assert done.returncode == 0, done.stderr
