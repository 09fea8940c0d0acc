"""Each launcher's example passes that tool's own schema, and fails it with a key misspelt. Nothing is launched."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/launchers"
DSTACK = "from dstack._internal.core.models.configurations import parse_apply_configuration as parse; parse(example)"
TOOLS = {
    "skypilot.yaml": (
        "skypilot",
        "import jsonschema; from sky.utils import schemas; jsonschema.validate(example, schemas.get_task_schema()); "
        "jsonschema.validate(example['resources'], schemas.get_resources_schema())",
        "use_spot",
    ),
    "train.dstack.yml": ("dstack", DSTACK, "on_events"),
    "fleet.dstack.yml": ("dstack", DSTACK, "idle_duration"),
    "kubernetes.yaml": (
        "kubernetes-validate",
        "import kubernetes_validate; kubernetes_validate.validate(example, '1.34', strict=True)",
        "onExitCodes",
    ),
}


@pytest.mark.parametrize("name", TOOLS)
def test_the_example_passes_its_tools_schema(tmp_path, name):
    package, check, key = TOOLS[name]
    uv, python = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, package], check=True)

    def validate(text):
        script = f"import sys, yaml; example = yaml.safe_load(sys.stdin); {check}"
        environment = os.environ | {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        return subprocess.run([python, "-c", script], input=text, text=True, capture_output=True, env=environment)

    text = (EXAMPLES / name).read_text()
    assert (done := validate(text)).returncode == 0, done.stderr
    assert f"{key}x" in validate(text.replace(key, f"{key}x")).stderr
