"""The examples' own logic. There is no Slurm, systemd or notebook host here."""

import json
import os
import sys
from pathlib import Path

import pytest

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


@pytest.mark.parametrize(
    ("fate", "code", "requeued"), [("", 75, True), ("cancelled", 75, False), ("", 0, False), ("", 2, False)]
)
def test_the_slurm_script_requeues_only_a_run_that_should_go_on(spawn, tmp_path, fate, code, requeued):
    for name, text in {"srun": SRUN, "scontrol": "import sys; print('scontrol', *sys.argv[1:])"}.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\n{text}")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    job = spawn("bash", EXAMPLES / "slurm/train.sbatch", fate, code, env=env)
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
