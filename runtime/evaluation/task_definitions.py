"""Reads what `--tasks` and `evaluate.tasks` name, without running any of it."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from ...core.config.loading import is_task_file
from ...core.errors import BadInputError, MilepostError, missing_extra
from ...storage.run.scores import FUNCTION, TaskDefinition, items_in
from ...storage.store import urls

_REMEDY = "See docs/evaluation.md for a task file."


def has_harness() -> bool:
    return importlib.util.find_spec("lm_eval") is not None


def require_harness() -> None:
    if not has_harness():
        raise missing_extra("tasks", "Scoring tasks")


def definition_of(name: str) -> TaskDefinition:
    if not is_task_file(name):
        return TaskDefinition(spec=name)
    modules: dict[str, str] = {}
    spec = _read(Path(name), modules, ())
    if not ({"task", "group"} & set(spec)):
        raise BadInputError(f"{name} names no `task`.", _REMEDY)
    urls.refuse_secrets(text := json.dumps(spec, default=str))
    if secret := next((key for key, value in items_in(spec) if key in ("token", "storage_options") and value), None):
        raise BadInputError(
            f"{name} has `{secret}`, which would be copied into the store.",
            "Give credentials through the environment, such as HF_TOKEN.",
        )
    return TaskDefinition(spec=json.loads(text), modules=modules)


def _read(path: Path, modules: dict[str, str], including: tuple[Path, ...]) -> dict[str, Any]:
    class Constructor(SafeConstructor):
        """Tags are registered on a class, so this one keeps them from the reader of configs."""

    def function(_: object, node: Any) -> dict[str, str]:
        module = node.value.rpartition(".")[0]
        if (file := path.parent / f"{module.replace('.', '/')}.py").is_file():
            modules[module] = importlib.util.decode_source(file.read_bytes())
        return {FUNCTION: node.value}

    if path.resolve() in including:
        raise BadInputError(f"{path} includes itself.", _REMEDY)
    Constructor.add_constructor(FUNCTION, function)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor, reader.version = Constructor, (1, 1)  # The harness reads YAML 1.1.
    try:
        spec = reader.load(path)
    except OSError as error:
        raise BadInputError(f"Cannot read the task file {path}: {error.strerror}.", "Check the path.") from None
    except YAMLError as error:
        raise BadInputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}", _REMEDY) from None
    if not isinstance(spec, dict):
        raise BadInputError(f"{path} holds no task.", _REMEDY)
    includes, merged = spec.pop("include", []), dict[str, Any]()
    for include in includes if isinstance(includes, list) else [includes]:
        merged |= _read(path.parent / str(include), modules, (*including, path.resolve()))
    return merged | spec


def describe(error: Exception) -> str:
    """Tasks raise errors of every kind, and some say little without it."""
    return (
        error.cause
        if isinstance(error, MilepostError)
        else f"{' '.join(str(error).split())[:400]} ({type(error).__name__})"
    )
