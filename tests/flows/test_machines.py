"""The examples' own logic. There is no Slurm, systemd or notebook host here."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from milepost import api
from support.runs import DOCUMENTS, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"

# Stands in for `srun ... milepost train`, whose answer to signals is tested with the launchers.
SRUN = """\
import os, signal, sys
if sys.argv[-2] == "cancelled":
    os.kill(os.getppid(), signal.SIGTERM)
sys.exit(int(sys.argv[-1]))
"""

# Stands in for `milepost train`. It exits with the code in place of the run, or else waits for SIGTERM.
MILEPOST = """\
import signal, sys
if sys.argv[2].isdigit():
    sys.exit(int(sys.argv[2]))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("training", flush=True)
signal.sigwait([signal.SIGTERM])
print("committed", flush=True)
sys.exit(75)
"""


def path_with(folder, **programs):
    for name, text in programs.items():
        (folder / name).write_text(f"#!{sys.executable}\n{text}")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def launcher(name):
    return YAML(typ="safe").load(EXAMPLES / "launchers" / name)


@pytest.fixture
def is_requeued(spawn, tmp_path):
    env = path_with(tmp_path, srun=SRUN, scontrol="import sys; print('scontrol', *sys.argv[1:])")

    def run_job(code, fate=""):
        job = spawn("bash", EXAMPLES / "slurm/train.sbatch", fate, code, env=env | {"SLURM_JOB_ID": "7"}, cwd=tmp_path)
        assert job.result().code == code
        return "scontrol requeue 7" in job.log

    return run_job


def test_the_slurm_script_requeues_only_a_run_that_should_go_on(is_requeued):
    assert [code for code in (0, 1, 2, 3, 75) if is_requeued(code)] == [1, 75]
    assert [is_requeued(code, "cancelled") for code in (1, 75)] == [False, False]


def test_the_slurm_script_gives_a_failure_six_more_tries_in_a_row(is_requeued):
    assert [is_requeued(code) for code in [1, 1, 75, *[1] * 7]] == [True] * 9 + [False]


@pytest.fixture
def dstack_task(spawn, tmp_path):
    """dstack joins a task's commands with &&, and gives them to an interactive bash."""
    script = " && ".join(command.strip() for command in launcher("train.dstack.yml")["commands"])
    env = path_with(tmp_path, uv="", milepost=MILEPOST)
    return lambda run: spawn("bash", "--norc", "-i", "-c", script, env=env | {"MILEPOST_RUN": str(run)})


def test_the_dstack_task_fails_only_where_another_try_may_help(dstack_task):
    assert [dstack_task(code).result().code for code in (0, 1, 2, 3, 75)] == [0, 1, 0, 0, 75]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_dstack_task_lets_the_run_commit_when_it_is_stopped(dstack_task, number):
    (task := dstack_task("endless")).await_log("training")
    task.signal(number)
    assert (task.result(30).code, "committed" in task.log) == (75, True)


def test_the_other_supervisors_repeat_1_and_75_but_neither_2_nor_3():
    unit = (EXAMPLES / "spot-vm/milepost.service").read_text().splitlines()
    assert {"Restart=on-failure", "RestartPreventExitStatus=2 3"} < set(unit)
    assert launcher("skypilot.yaml")["resources"]["job_recovery"] == {"recover_on_exit_codes": [1, 75]}
    rules = launcher("kubernetes.yaml")["spec"]["podFailurePolicy"]["rules"]
    by_code = {rule["action"]: rule["onExitCodes"]["values"] for rule in rules if "onExitCodes" in rule}
    assert by_code == {"Ignore": [75], "FailJob": [2, 3]}


def test_no_launcher_uploads_the_clone():
    dstack = launcher("train.dstack.yml")
    assert (dstack.get("repos"), dstack["files"]) == (None, ["~/milepost-wheel:/milepost-wheel"])
    assert launcher("skypilot.yaml")["workdir"] == "~/milepost-wheel"


@pytest.mark.slow
def test_the_notebook_trains_and_in_a_new_session_needs_no_corpus(quick, tmp_path, monkeypatch):
    cells = json.loads((EXAMPLES / "notebook/train.ipynb").read_text())["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code" and not cell["metadata"]]
    corpus, run = write_jsonl(tmp_path / "corpus.jsonl", DOCUMENTS), tmp_path / "run"
    for session in ("first", "second"):
        (tmp_path / session).mkdir()
        monkeypatch.chdir(tmp_path / session)
        exec("\n".join(code), {"RUN": run, "DATA": corpus, "SIZE": "nano", "TOKENS": "8k", "TIME_LIMIT": "1h"})
        assert (api.status(run).state, Path("report.html").exists()) == ("complete", True)
        corpus.unlink(missing_ok=True)
