"""A fault of the machine is not a fault of the run."""

import subprocess
from unittest.mock import patch

import pytest

from milepost import api
from milepost.core.errors import MachineError, TrainerError
from milepost.runtime.trainer import client
from milepost.runtime.trainer.faults import trainer_error
from milepost.runtime.trainer.step_loop import StepLoop
from support.runs import entries_of, result_of, unbroken, write_config


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: uncorrectable ECC error encountered\nCompile with TORCH_USE_CUDA_DSA", MachineError),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", MachineError),
        ("NCCL error in: ProcessGroupNCCL.cpp:1970, remote process exited or there was a network error", MachineError),
        ("CUDA error: device-side assert triggered", TrainerError),
        ("NCCL error in: ProcessGroupNCCL.cpp:1970, invalid usage", TrainerError),
    ],
)
def test_faults_of_the_hardware_are_told_from_those_of_the_code(message, kind):
    assert type(trainer_error(RuntimeError(message))) is kind


@pytest.mark.slow
def test_a_broken_machine_leaves_the_run_to_another_a_few_times(cli, tmp_path):
    config, broken = (
        write_config(tmp_path),
        trainer_error(RuntimeError("CUDA error: uncorrectable ECC error encountered")),
    )

    def attempt():
        with patch.object(StepLoop, "run", side_effect=broken) as train:
            code = cli("train", config).code
        return code, train.call_count, entries_of(tmp_path / "run")[-1].state.error_may_pass

    assert attempt() == (75, 1, True)
    cli("train", config, "--stop-after-steps", 3)  # A commit starts the count again.
    assert [attempt() for _ in range(6)] == [(75, 1, True)] * 5 + [(3, 1, False)]
    assert "ECC" in api.status(config).error
    assert cli("train", config).code == 0
    assert result_of(config) == unbroken()


def test_a_trainer_that_outlives_sigkill_frees_the_run(real_trainer, tmp_path):
    def stuck(process, timeout=None):
        assert timeout, "this would wait for ever"
        raise subprocess.TimeoutExpired(process.args, timeout)

    with (
        patch.object(client.TrainerClient, "_exchange", return_value=TrainerError("It made no progress.", "")),
        patch.object(subprocess.Popen, "wait", stuck),
        pytest.raises(MachineError, match="does not end"),
    ):
        api.train(config := write_config(tmp_path))
    assert api.status(config).holder is None


def test_under_a_launcher_a_crash_is_worth_another_start_until_the_retries_are_used_up(cli, tmp_path):
    config = write_config(tmp_path, {"chunk.retries": 2})
    with (
        patch("milepost.runtime.session.recovery.has_launcher", return_value=True),
        patch.object(StepLoop, "run", side_effect=TrainerError("It crashed.", "Run again.")),
    ):
        assert [cli("train", config).code for _ in range(4)] == [1, 1, 3, 1]  # The fourth is an explicit start.
