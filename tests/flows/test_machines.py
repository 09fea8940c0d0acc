"""The examples' own logic. There is no Slurm, systemd or notebook host here."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from milepost import api
from support.runs import DOCUMENTS, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"

# Stands in for `milepost train`, whose answer to these signals is tested with the stop policy.
TRAINER = """\
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, warnings := {signal.SIGUSR1, signal.SIGTERM})
print("training", flush=True)
if sys.argv[2] == "until-warned":
    print(signal.sigwait(warnings).name)
    sys.exit(75)
sys.exit(int(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("warning", "code", "requeued"),
    [(signal.SIGUSR1, 75, True), (signal.SIGTERM, 75, False), (None, 75, True), (None, 0, False), (None, 2, False)],
)
def test_the_slurm_script_requeues_only_a_run_that_should_go_on(spawn, tmp_path, warning, code, requeued):
    for name, text in {"milepost": TRAINER, "scontrol": "import sys; print('scontrol', *sys.argv[1:])"}.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\n{text}")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = spawn("bash", EXAMPLES / "slurm/train.sbatch", "until-warned" if warning else code, env=env)
    if warning:
        job.await_log("training")
        job.signal(warning)
        job.await_log(warning.name)
    assert (job.result().code, "scontrol requeue 7" in job.log) == (code, requeued)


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
