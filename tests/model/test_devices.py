"""First contact with a machine: devices that do not start, and what is learnt about those that do."""

import logging
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from milepost import api
from milepost.core import host
from milepost.core.config import Hardware
from milepost.core.errors import BadInputError, DeviceError
from milepost.model.training import devices, hardware
from milepost.model.training.distributed import Distributed
from milepost.runtime.trainer import launchers
from support.networks import trainer_for
from support.runs import entries_of, write_config

NVIDIA, TPU, GVNIC, RADEON = (
    ("0x10de", "0x1eb8", "0x030200"),
    ("0x1ae0", "0x0063", "0xff0000"),
    ("0x1ae0", "0x0042", "0x020000"),
    ("0x1002", "0x1638", "0x030000"),
)


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    """Lays out the files by which Linux shows these PCI devices and drivers. torch finds no GPU on it."""
    monkeypatch.setattr(host, "ROOT", root := tmp_path / "root")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    def lay_out(*cards, driver=None, cuda="13.0"):
        for number, card in enumerate(cards):
            (folder := root / f"sys/bus/pci/devices/{number}").mkdir(parents=True)
            for name, value in zip(("vendor", "device", "class"), card, strict=True):
                (folder / name).write_text(f"{value}\n")
        if driver:
            (root / "dev").mkdir(parents=True)
            (root / "dev" / driver).touch()
        monkeypatch.setattr(torch.version, "cuda", cuda)

    return lay_out


@pytest.mark.parametrize(
    ("card", "options", "cause"),
    [
        (NVIDIA, {"driver": "nvidia0", "cuda": None}, "built for the CPU alone"),
        (NVIDIA, {}, "driver is not loaded"),
        (NVIDIA, {"driver": "nvidia0"}, "driver on your system is too old"),
        (TPU, {}, "libtpu is not installed"),
    ],
)
def test_an_accelerator_that_does_not_start_is_refused_with_the_cause(machine_with, monkeypatch, card, options, cause):
    machine_with(card, **options)
    complaint = "CUDA initialization: The NVIDIA driver on your system is too old"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(warnings.warn(complaint, stacklevel=1)))
    with pytest.raises(DeviceError, match=cause):
        devices.start_device(Hardware())
    assert devices.start_device(Hardware(device="cpu")) == "cpu"


def test_other_devices_and_hidden_gpus_leave_the_cpu(machine_with, monkeypatch):
    machine_with(GVNIC, RADEON, driver="kfd")
    assert devices.start_device(Hardware()) == "cpu"
    (host.ROOT / "dev/nvidia0").touch()
    for name, value in (("CUDA_VISIBLE_DEVICES", ""), ("SLURM_JOB_ID", "7")):
        with monkeypatch.context() as hiding:
            hiding.setenv(name, value)
            assert devices.start_device(Hardware()) == "cpu"


def test_such_a_run_fails_in_a_way_that_is_tried_again_and_can_still_be_scored(cli, machine_with, tmp_path):
    api.train(config := write_config(tmp_path), stop_after_steps=1)
    machine_with(NVIDIA)
    result = cli("train", config, "--set", "hardware.device=auto")
    assert (result.code, "hardware.device=cpu" in result.err) == (1, True)
    state = entries_of(tmp_path / "run")[-1].state
    assert (state.step, state.phase, state.error_may_pass) == (1, "failed", True)
    scored = cli("evaluate", config)
    assert (scored.code, "Using the CPU" in scored.err) == (0, True)


def test_a_build_without_kernels_for_the_card_is_named(monkeypatch):
    missing = RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")
    cuda = {"is_available": lambda: True, "device_count": lambda: 1, "get_arch_list": lambda: ["sm_75", "sm_90"]}
    with patch.multiple(torch.cuda, set_device=lambda _: None, **cuda), patch("torch.ones", side_effect=missing):
        with pytest.raises(DeviceError, match=r"no kernel image.*\n.*This one is for sm_75, sm_90"):
            devices.start_device(Hardware())
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
        with pytest.raises(BadInputError, match="--nproc-per-node 1"):
            devices.start_device(Hardware())


@pytest.mark.parametrize(
    ("asked", "gpus", "expected"), [(8, 2, 2), (2, 8, 2), ("auto", 4, 4), (3, 0, 3), ("auto", 0, 1)]
)
def test_no_more_processes_start_than_there_are_gpus(caplog, asked, gpus, expected):
    with patch.object(launchers, "gpu_count", return_value=gpus):
        assert launchers.local_processes(Hardware(processes=asked)) == expected
    assert ("has GPUs for 2" in caplog.text) == (asked == 8)


@pytest.mark.parametrize(("megabytes", "local_size", "warns"), [(64, 2, True), (64, 1, False), (1024, 2, False)])
def test_dockers_small_shared_memory_is_named(caplog, megabytes, local_size, warns):
    machine = trainer_for().machine.replace(device="cuda")
    with (
        caplog.at_level(logging.WARNING),
        patch("shutil.disk_usage", return_value=SimpleNamespace(free=megabytes << 20)),
    ):
        hardware.check_shared_memory(machine, Distributed(size=2, local_size=local_size))
    assert ("--shm-size" in caplog.text) == warns


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA A10", 125),
        ("NVIDIA A10G", 70),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GeForce RTX 3090", 71),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA GeForce RTX 5090", 209.5),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
        ("NVIDIA RTX A1000", 0),
        ("NVIDIA T400", 0),
    ],
)
def test_a_card_is_known_by_its_whole_name(name, tflops):
    assert (devices.peak_flops(name) or 0) == tflops * 1e12
