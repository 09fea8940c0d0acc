import json
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.processes import Command

ROOT = Path(__file__).parent.parent
LAYERS = ("api", "cli", "core", "data", "flows", "model", "monitoring", "runtime", "storage", "tasks")
SHORT = ["--set", "train.steps=3", "--set", "evaluate={tokens: 256, sample_tokens: 4}", "--set", "tokenizer=bytes"]


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, cwd=cwd, capture_output=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_milepost_runs_the_demo_among_modules_of_the_same_names(prefect, tmp_path, source):
    clone, environment, home = tmp_path / "clone", tmp_path / "environment", tmp_path / "home"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, clone / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, clone)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", clone)
        run("git", "add", ".", cwd=clone)
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=clone)
        requirement = f"git+file://{clone}"

    # The dependencies are borrowed from this environment. Its own link to the checkout is not followed.
    venv.create(environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = ("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(environment / "bin/python", *install, requirement, cwd=tmp_path)
    shutil.rmtree(clone)

    home.mkdir()
    for name in ("model.py", "tasks.py", "tokenize.py"):
        (home / name).write_text("raise SystemExit('the wrong module was imported')")
    result = Command([environment / "bin/milepost", "demo", "--json", *SHORT], tmp_path / "log", cwd=home).result()
    assert result.json["outcome"]["status"]["step"] == 3
    assert len(json.loads(result.out)["samples"]) == 3
    assert list((packages / "milepost/runtime/trainer").glob("worker.py"))
