"""From YAML text and `--set` overrides to a checked `Config`.

Settings stay plain nested dictionaries while they are merged, so that what a user left out can be told from what they
gave. Only the result is validated. Pydantic's errors are then rewritten as one line for each key, with a guess at what
a misspelt key was meant to be.
"""

import copy
import difflib
import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import BadInputError
from .data import CHATML, is_template, is_written_share
from .recipe import LENGTH_KEYS, WARMUP_KEYS
from .schema import Config

# Settings as a user wrote them: nested, perhaps incomplete, and not yet checked.
Settings = dict[str, Any]
Part = TypeVar("Part", bound=BaseModel)

MACHINE_SECTIONS = ("hardware", "chunk", "log")
"""Machines that share the work of a sweep, or of stages, may each have their own settings in these."""

MAX_CONFIG_BYTES = 4 << 20
_MAX_VALUES = 200_000  # A few lines of YAML aliases can expand to billions.

# A section whose selector changes starts again from the defaults of the new choice.
_SELECTORS = {"model": "size", "train.optimizer": "name"}
# Null switches these off. Under any other heading it is what YAML makes of keys that are all commented out.
_OPTIONAL_SECTIONS = (
    "model.rope_scaling",
    "train.average",
    "train.schedule.anneal",
    "hardware.preemption_notice",
    "export",
)
# Only one key of each group may be set, so giving one drops the others from the layers beneath.
_ALTERNATIVES = {"train": LENGTH_KEYS, "train.schedule": WARMUP_KEYS, "tokenizer": ("name", "vocab_size")}
# The defaults of these keys depend on the data, and a run stores what they came to.
_FOUND_FROM_THE_DATA = {"model": ("vocab_size",), "train": ("seq_len", "batch_tokens"), "train.schedule": WARMUP_KEYS}


def parse_yaml(text: str, origin: str) -> Any:
    try:
        # YAML 1.2 reads 3e-4 as a number, and this parser refuses a key given twice.
        value = YAML(typ="safe", pure=True).load(text)
        for count, _ in enumerate(_values(value)):
            if count > _MAX_VALUES:
                raise ValueError(f"it holds more than {_MAX_VALUES:,} values")
    except (YAMLError, ValueError, RecursionError) as error:
        problem = str(error).partition("\n")[0]
        if isinstance(error, MarkedYAMLError) and error.problem_mark:
            problem = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise BadInputError(
            f"{origin} is not valid YAML: {problem}",
            "Indent with spaces, give each key once, and put a value that holds any of * : # \\ in 'quotes'.",
        ) from None
    return value


def _values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            yield from _values(child)


def parse_settings(text: str, origin: str) -> Settings:
    settings = parse_yaml(text, origin)
    if not isinstance(settings, dict):
        raise BadInputError(
            f"{origin} holds no settings.", "A config needs `run`, `data.train` and `train.steps`, in YAML."
        )
    return settings


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`train.steps=100` becomes `{"train.steps": 100}`."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise BadInputError(f"--set {assignment} gives no value.", "Write it as --set train.steps=2000.")
        overrides[key.strip()] = parse_yaml(value, f"The value of --set {key}")
    return overrides


def as_options(overrides: Mapping[str, Any]) -> str:
    """Writes overrides for a shell, as `parse_overrides` reads them."""
    assignments = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in overrides.items())
    return " ".join(f"--set {shlex.quote(assignment)}" for assignment in assignments)


def nest(overrides: Mapping[str, Any]) -> Settings:
    """`{"train.steps": 100}` becomes `{"train": {"steps": 100}}`."""
    settings: Settings = {}
    for key, value in overrides.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        for name in reversed(key.split(".")):
            value = {name: value}
        settings = merge(settings, value)
    return settings


def merge(base: Settings, top: Settings, *, resolved: bool = False, section: str = "") -> Settings:
    """Lays `top` over `base`. `section` is the dotted key of both.

    A `resolved` base is a stored config, with its defaults filled in. Another model size or optimizer discards those.
    """
    merged = dict(base)

    def changes(key: str) -> bool:
        return bool(top.get(key, base[key]) != base[key])

    if resolved and section in _SELECTORS and changes(_SELECTORS[section]):
        merged = {}
    if resolved and section == "train.schedule" and changes("name"):
        merged["anneal"] = None  # It would hide the new schedule.
    alternatives = _ALTERNATIVES.get(section, ())
    if any(top.get(key) is not None for key in alternatives):
        merged = {key: value for key, value in merged.items() if key not in alternatives}
    for key, value in top.items():
        if resolved and value in (None, "auto") and key in _FOUND_FROM_THE_DATA.get(section, ()):
            continue  # It asks for the default, and the base holds what that came to.
        below = merged.get(key)
        path = f"{section}.{key}".lstrip(".")
        if path == "tokenizer":
            below, value = _tokenizers_to_merge(below, value, resolved=resolved)
        is_section = isinstance(value, dict) or (value is None and path not in _OPTIONAL_SECTIONS)
        if path == "export" and isinstance(value, dict) and "to" not in value:
            below = _single_export(below)  # `--set export.dtype=...` changes the target that is there.
        if path == "model.options" and value in (None, {}):
            value = {}  # Merging could never remove an option, so this clears them all.
        elif is_section and isinstance(below, dict):
            value = merge(below, value or {}, resolved=resolved, section=path)
        merged[key] = value
    return merged


def _tokenizers_to_merge(below: Any, top: Any, *, resolved: bool) -> tuple[Any, Any]:
    """A bare name is short for `{name: NAME}`. On top it replaces the whole section, except that of a stored run."""
    if isinstance(below, str) and isinstance(top, dict):
        return {"name": below}, top
    if resolved and isinstance(below, dict) and isinstance(top, str) and below.get("name") == top:
        return below, {"name": top}
    return below, top


def _single_export(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return {"to": value} if isinstance(value, str) else value


def setting_of(settings: Any, *keys: str) -> Any:
    """Looks a nested key up in settings that are not checked yet. Returns None if it is not there."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings


def as_stored(settings: Any) -> Any:
    """A round trip through JSON, so that given values compare equal to stored ones."""
    return json.loads(json.dumps(settings, default=str))


def require_settings(overrides: Settings, section: type[BaseModel] = Config, prefix: str = "") -> None:
    """Refuses a null in place of a whole section, which on a stored run would change nothing."""
    for key, value in overrides.items():
        field = section.model_fields.get(key)
        nested = next(_sections_in(field.annotation), None) if field else None
        if nested and isinstance(value, dict):
            require_settings(value, nested, f"{prefix}{key}.")
        elif nested and value is None and prefix + key not in _OPTIONAL_SECTIONS:
            raise BadInputError(
                f"{prefix}{key} cannot be switched off with null.", "Give the settings under it the values you want."
            )


def anchor_paths(settings: Settings, anchor: Callable[[str], str], exists: Callable[[str], bool]) -> Settings:
    """Passes every path through `anchor`, which makes it absolute."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [anchored(item) for item in value]
        if isinstance(value, dict):
            return value | {key: anchored(value[key]) for key in ("path", "mask", "to") if key in value}
        return anchor(value) if isinstance(value, str) and value else value

    settings = copy.deepcopy(settings)
    if isinstance(settings.get("run"), str):
        settings["run"] = anchored(settings["run"])

    if "export" in settings:
        settings["export"] = anchored(settings["export"])

    data = settings.get("data")
    if isinstance(data, dict):
        paths = {"train", "store"} if is_written_share(data.get("validation")) else {"train", "store", "validation"}
        data |= {key: anchored(data[key]) for key in paths & data.keys()}

    model = settings.get("model")
    if isinstance(model, dict) and isinstance(model.get("factory"), str):
        path, colon, function = model["factory"].rpartition(":")
        model["factory"] = anchored(path) + colon + function

    evaluate = settings.get("evaluate")
    if isinstance(evaluate, dict) and isinstance(evaluate.get("tasks"), str | list | tuple):
        names = task_names(evaluate["tasks"])
        evaluate["tasks"] = [anchored(name) if isinstance(name, str) and is_task_file(name) else name for name in names]

    def anchor_name(section: Settings, key: str) -> None:
        """`name/model` may be a Hub name, so it is a path only if it looks like one or is there."""
        name = section.get(key)
        if isinstance(name, str) and name not in ("", "bytes"):
            looks_like_path = name.startswith((".", "~", "/")) or name.lower().endswith((".json", ".model"))
            if looks_like_path or "@" in name or exists(anchor(name)):
                section[key] = anchor(name)

    anchor_name(settings, "init_from")
    anchor_name(settings, "tokenizer")
    if isinstance(settings.get("tokenizer"), dict):
        anchor_name(settings["tokenizer"], "name")
    if file := template_file(settings):
        settings["tokenizer"]["chat_template"] = anchor(file)
    for stage in stage_sections(settings):
        stage |= anchor_paths(stage, anchor, exists)
    return settings


def stage_sections(settings: Settings) -> list[Settings]:
    """Returns each stage's own settings. A config file lists them, and overrides have them by name."""
    stages = settings.get("stages")
    sections = list(stages.values()) if isinstance(stages, dict) else stages
    return [section for section in sections if isinstance(section, dict)] if isinstance(sections, list) else []


def template_file(settings: Settings) -> str | None:
    """Returns the path that `tokenizer.chat_template` is, if it is one."""
    tokenizer = settings.get("tokenizer")
    setting = tokenizer.get("chat_template") if isinstance(tokenizer, dict) else None
    if isinstance(setting, str) and setting.lower() not in ("", CHATML) and not is_template(setting):
        return setting
    return None


def task_names(tasks: str | Sequence[str]) -> Sequence[str]:
    """Takes a list of tasks, or one text with commas between them."""
    if not isinstance(tasks, str):
        return tasks
    return [name.strip() for name in tasks.split(",") if name.strip()]


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def validate(settings: Settings, origin: str) -> Config:
    return validate_part(Config, settings, origin)


def validate_part(kind: type[Part], settings: Mapping[str, Any], origin: str) -> Part:
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also shows up as a missing one, and a bad entry as an empty list: name only the cause.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    causes = unknown or [problem for problem in problems if problem["type"] != "too_short"] or problems
    lines = "".join(f"\n  {line}" for line in dict.fromkeys(map(_explain, causes)))
    raise BadInputError(
        f"{origin} cannot be used:{lines}", "Correct it and run again; docs/reference/config.md lists every setting."
    )


def _explain(problem: ErrorDetails) -> str:
    names = [str(name) for name in problem["loc"] if not str(name).startswith("<")]
    key = ".".join(names) or "config"
    match problem["type"]:
        case "extra_forbidden":
            guess = _closest_key([name for name in names if not name.isdigit()])
            return f"{key}: unknown key" + (f". Did you mean {guess}?" if guess else "")
        case "missing":
            return f"{'data.train' if key == 'data' else key}: required"
        case "value_error":
            return f"{key}: {problem['msg'].removeprefix('Value error, ')}"
        case _ if "storage_options" in names:  # What was given may hold a secret.
            return f"{key}: {problem['msg'].replace('Input should', 'should')}"
        case "model_type":
            return f"{key}: expected settings under this key, not {problem['input']!r:.60}"
        case _:
            return f"{key}: {problem['msg'].replace('Input should', 'should')}, not {problem['input']!r:.60}"


# What other trainers call our settings.
_SYNONYMS = {"learning_rate": "lr", "max_steps": "steps", "batch_size": "batch_tokens", "block_size": "seq_len"}
# Spellings are compared on a scale from 0 to 1. A key in the same section gets a bonus, and a poor match is not shown.
_SAME_SECTION_BONUS = 0.15
_LEAST_CLOSENESS = 0.75


def _closest_key(names: list[str]) -> str | None:
    section = ".".join(names[:-1])
    name = _SYNONYMS.get(names[-1], names[-1]).lower()

    def closeness(key: str) -> tuple[float, bool]:
        parent, _, leaf = key.rpartition(".")
        spelling = difflib.SequenceMatcher(None, name.rpartition(".")[2], leaf).ratio()
        bonus = _SAME_SECTION_BONUS if parent == section else 0.0
        return spelling + bonus, key.startswith("train")  # A tie goes to `train`.

    best = max([*config_keys(), "stages"], key=closeness)
    return best if closeness(best)[0] >= _LEAST_CLOSENESS else None


def config_keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for nested in _sections_in(field.annotation):
            yield from config_keys(nested, f"{prefix}{name}.")


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
