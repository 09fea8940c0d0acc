"""The lower bounds in pyproject.toml are true. This installs some gigabytes."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [extra for extra in PROJECT["optional-dependencies"] if extra not in ("dev", "xla")]
WANTED = [*PROJECT["dependencies"], *(line for extra in EXTRAS for line in PROJECT["optional-dependencies"][extra])]
TEST_TOOLS = ["accelerate", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist"]


def uv(*arguments, given=()):
    command = [sys.executable, "-m", "uv", "--quiet", "--native-tls", *map(str, arguments)]
    return subprocess.run(command, input="\n".join(given), text=True, check=True, stdout=subprocess.PIPE).stdout


def resolved(requirements, *options):
    pins = uv("pip", "compile", "-", "--no-annotate", "--no-header", *options, given=requirements)
    return dict(line.split("==") for line in pins.split())


def test_the_quick_tests_pass_on_the_lowest_versions(tmp_path):
    lowest = resolved(WANTED, "--resolution", "lowest-direct", "--python", sys.executable)
    pins, untrue = [], {}
    for line in WANTED:
        wanted = Requirement(line)
        bound = next(Version(each.version) for each in wanted.specifier if each.operator == ">=")
        version = lowest[wanted.name.replace("_", "-").replace(".", "-").lower()]
        pins.append(f"{wanted.name}=={version}")
        # One extra may hold another above its bound, as `gcs` does protobuf.
        if line in PROJECT["dependencies"] and Version(version).release[: len(bound.release)] != bound.release:
            untrue[str(wanted)] = version
    assert untrue == {}, "the other packages do not allow these bounds"
    print(*pins)

    uv("venv", "--python", sys.executable, venv := tmp_path / "venv")
    uv("pip", "install", "--python", venv / "bin/python", "--editable", ROOT, *pins, *TEST_TOOLS)
    environment = os.environ | {"PATH": f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    assert subprocess.run([venv / "bin/pytest", "-q", "-n2", "--tb=short"], cwd=ROOT, env=environment).returncode == 0


def test_it_installs_beside_the_datasets_of_colab():
    """That release of `datasets` caps fsspec, and Colab has gcsfs at the same version."""
    versions = resolved([*WANTED, "datasets==4.0.0", "gcsfs==2025.3.0"], "--python-version", "3.12")
    assert versions["fsspec"] == versions["s3fs"] == "2025.3.0"
