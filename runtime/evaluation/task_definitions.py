"""Reads what `--tasks` and `evaluate.tasks` name: a task of the harness, or a task file.

A task file may include other files, and name Python functions with `!function`. All of that is gathered into one
`TaskDefinition`, which can be stored with a run. None of the code runs here, and the harness is not imported. Since the
definition goes to the store, a file that holds a credential is refused.
"""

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

_REMEDY = "See docs/guides/evaluation.md for a task file."
_CREDENTIAL_KEYS = ("token", "storage_options")

# The messages of other libraries are cut to these lengths, since they may quote their input.
_YAML_ERROR_CHARACTERS = 300
_TASK_ERROR_CHARACTERS = 400


def has_harness() -> bool:
    return importlib.util.find_spec("lm_eval") is not None


def require_harness() -> None:
    if not has_harness():
        raise missing_extra("tasks", "Scoring tasks")


def definition_of(name: str) -> TaskDefinition:
    if not is_task_file(name):
        return TaskDefinition(spec=name)
    modules: dict[str, str] = {}
    spec = _read_task_file(Path(name), modules, ())
    if not ({"task", "group"} & set(spec)):
        raise BadInputError(f"{name} names no `task`.", _REMEDY)
    text = json.dumps(spec, default=str)
    urls.refuse_secrets(text)
    for key, value in items_in(spec):
        if key in _CREDENTIAL_KEYS and value:
            raise BadInputError(
                f"{name} has `{key}`, which would be copied into the store.",
                "Give credentials through the environment, such as HF_TOKEN.",
            )
    return TaskDefinition(spec=json.loads(text), modules=modules)


def _read_task_file(path: Path, modules: dict[str, str], including: tuple[Path, ...]) -> dict[str, Any]:
    """Returns the file's spec with its includes merged in, and adds the source of each module it names to `modules`.

    `including` has the files whose includes led here.
    """

    class Constructor(SafeConstructor):
        """Tags are registered on a class. This subclass keeps `!function` from being allowed in configs too."""

    def function(_: object, node: Any) -> dict[str, str]:
        module = node.value.rpartition(".")[0]
        file = path.parent / f"{module.replace('.', '/')}.py"
        if file.is_file():
            modules[module] = importlib.util.decode_source(file.read_bytes())
        return {FUNCTION: node.value}

    if path.resolve() in including:
        raise BadInputError(f"{path} includes itself.", _REMEDY)
    Constructor.add_constructor(FUNCTION, function)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = Constructor
    reader.version = (1, 1)  # The harness reads YAML 1.1.
    try:
        spec = reader.load(path)
    except OSError as error:
        raise BadInputError(f"Cannot read the task file {path}: {error.strerror}.", "Check the path.") from None
    except YAMLError as error:
        detail = _one_line(error)[:_YAML_ERROR_CHARACTERS]
        raise BadInputError(f"{path} is not valid YAML: {detail}", _REMEDY) from None
    if not isinstance(spec, dict):
        raise BadInputError(f"{path} holds no task.", _REMEDY)
    includes = spec.pop("include", [])
    if not isinstance(includes, list):
        includes = [includes]
    merged: dict[str, Any] = {}
    for include in includes:
        merged |= _read_task_file(path.parent / str(include), modules, (*including, path.resolve()))
    return merged | spec


def describe(error: Exception) -> str:
    """One line about a task's error. It has the error's type, since some messages say little without it."""
    if isinstance(error, MilepostError):
        return error.cause
    return f"{_one_line(error)[:_TASK_ERROR_CHARACTERS]} ({type(error).__name__})"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
