"""Describes the public surface of the Milepost that is imported, and finds what a later one has broken.

A surface maps each name, such as `api.train(amend)`, to facts about it. A later surface keeps every name and every
fact. A list may grow, except that `requires` may only shrink.
"""

import contextlib
import inspect
import io
import json
import logging
import os
import types
import typing
from pathlib import Path
from unittest.mock import Mock, patch

from prefect import Flow
from prefect.deployments.runner import RunnerDeployment
from pydantic import BaseModel
from ruamel.yaml import YAML

from milepost import api, flows
from milepost.cli import main
from milepost.core.config import Config
from milepost.flows.deployments import deploy
from milepost.monitoring.goodput import Advice

from .quick import in_one_process
from .stored_runs import SMALL, texts, write_config, write_jsonl


def breaks(old, new):
    """A line for each way in which `new` fails someone who relies on `old`."""
    found = []
    for name, facts in old.items():
        if name not in new:
            found.append(f"{name} is gone")
            continue
        for fact, before in facts.items():
            after = new[name].get(fact)
            if fact == "requires":
                found += [f"{name} now requires {item}" for item in after or () if item not in before]
            elif isinstance(before, list):
                found += [f"{name}: {fact} lost {item}" for item in before if item not in (after or ())]
            elif before != after:
                found.append(f"{name}: {fact} was {before}, and is {after}")
    return found


def _options(hint):
    """The alternatives of a type, without their annotations."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _options(argument)]
    return [type(None) if hint is None else hint]


def _is_record(kind):
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or hasattr(kind, "_fields"))


def _exported(kind):
    return next((f"api.{name}" for name in api.__all__ if getattr(api, name, None) is kind), None)


def _type_names(hint):
    """Choices are spelled out. A class that is not exported may be renamed, so it is known only by its fields."""
    names = set()
    for option in _options(hint):
        origin = typing.get_origin(option) or option
        if origin is typing.Literal:
            names |= set(map(repr, typing.get_args(option)))
        elif _is_record(option):
            names.add(_exported(option) or "record")
        else:
            names.add("None" if option is type(None) else origin.__name__)
    return sorted(names)


def _items(kind):
    """The type of what a container holds, or None."""
    arguments = [argument for argument in typing.get_args(kind) if argument is not ...]
    return arguments[-1] if arguments and typing.get_origin(kind) is not typing.Literal else None


def _fields(record):
    if issubclass(record, BaseModel):
        return {name: field.annotation for name, field in record.model_fields.items()}
    return typing.get_type_hints(record)


def _result(name, hint, within=()):
    """Describes a value that the caller reads. It may stop being null, but may not start."""
    kinds = _type_names(hint)
    surface = {name: {"type": [kind for kind in kinds if kind != "None"]}}
    if "None" not in kinds:
        surface[name]["never_null"] = True
    for option in _options(hint):
        if _is_record(option) and not _exported(option) and option is not Config:
            if option not in within:  # A status holds those of its stages.
                surface |= _record(name, option, within)
        elif items := _items(option):
            surface |= _result(f"{name}[]", items, within)
    return surface


def _record(name, record, within=()):
    surface = {}
    for position, (field, hint) in enumerate(_fields(record).items()):
        surface |= _result(f"{name}.{field}", hint, (*within, record))
        if issubclass(record, tuple):
            surface[f"{name}.{field}"]["position"] = position
    return surface


def _function(name, function):
    hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters.values()
    surface = {name: {"requires": []}}
    for position, parameter in enumerate(parameters):
        facts = surface[f"{name}({parameter.name})"] = {"accepts": _type_names(hints.get(parameter.name, object))}
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts["kind"] = parameter.kind.name
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts["position"] = position
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts["by_name"] = True
        if parameter.default is parameter.empty:
            surface[name]["requires"].append(parameter.name)
        else:
            facts["default"] = "a function" if callable(parameter.default) else repr(parameter.default)
    return surface | _result(f"{name}()", hints.get("return", object))


def python_names():
    surface = {}
    for prefix, module in (("api", api), ("flows", flows)):
        for short in module.__all__:
            name, value = f"{prefix}.{short}", getattr(module, short)
            if isinstance(value, Flow):
                surface |= _function(name, value.fn)
                surface[name]["flow"] = value.name
            elif _is_record(value):
                properties = inspect.getmembers_static(value, lambda member: isinstance(member, property))
                surface[name] = {"properties": [key for key, _ in properties if not hasattr(BaseModel, key)]}
                surface |= _record(name, value)
            elif isinstance(value, type) and issubclass(value, Exception):
                surface[name] = {
                    "exit_code": value.exit_code,
                    "caught_as": [_exported(base) for base in value.__mro__[1:] if _exported(base)],
                    "attributes": sorted(vars(value("cause", "remedy"))),
                }
            elif callable(value) and not typing.get_origin(value):  # A type alias is callable too.
                surface |= _function(name, value)
            else:
                surface[name] = {}
    return surface


def events():
    subscriber = _items(typing.get_type_hints(api.train)["subscribers"])
    surface = {}
    for event in _options(typing.get_args(subscriber)[0][0]):
        surface |= _record(f"event {event.__name__}", event)
    return surface


def config_keys(name="config", hint=Config):
    """Defaults are left out. They may change, since a run stores what they came to."""
    surface = {name: {"accepts": _type_names(hint)}}
    for option in _options(hint):
        if _is_record(option):
            for key, field in _fields(option).items():
                surface |= config_keys(f"{name}.{key}", field)
        elif items := _items(option):
            surface |= config_keys(f"{name}[]", items)
    return surface


def commands(app=main.app):
    surface = {}
    for command in app:
        name = f"milepost {command}"
        surface[name] = {"requires": []}
        if command.startswith("-"):
            continue
        for argument in app[command].assemble_argument_collection(default_parameter=app.default_parameter):
            field, facts = argument.field_info, {"accepts": _type_names(argument.hint)}
            spellings = [spelling for spelling in argument.names if spelling.startswith("-")]
            if argument.index is not None:
                spellings.insert(0, f"argument {argument.index + 1}")
            if field.kind == field.VAR_POSITIONAL or argument.parameter.consume_multiple:
                facts["takes_several"] = True
            if argument.parameter.allow_leading_hyphen:
                facts["takes_a_leading_hyphen"] = True
            if field.default is not field.empty:
                facts["default"] = repr(field.default)
            elif field.kind != field.VAR_POSITIONAL:
                surface[name]["requires"].append(spellings[0])
            surface |= {f"{name} {spelling}": dict(facts) for spelling in spellings}
    return surface


def deployments():
    """Those that `milepost serve` makes, and those of prefect.yaml. A server keeps their entrypoints."""
    with patch.object(RunnerDeployment, "apply", autospec=True) as apply:
        deploy(Mock())
    surface = {}
    for (deployment,), _ in apply.call_args_list:
        schema = deployment._parameter_openapi_schema
        surface[f"deployment {deployment.flow_name}/{deployment.name}"] = {
            "entrypoint": deployment.entrypoint,
            "work_pool": deployment.work_pool_name,
            "tags": sorted(deployment.tags),
            "parameters": list(schema.properties),
            "requires": list(schema.required),
        }
    for listed in YAML(typ="safe").load(Path(api.__file__).resolve().parents[1] / "prefect.yaml")["deployments"]:
        facts = {"name": listed["name"], "work_pool": listed["work_pool"]["name"], "tags": listed["tags"]}
        surface[f"prefect.yaml {listed['entrypoint']}"] = facts
    return surface


def _json_fields(name, value, surface):
    kind = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
    facts = surface.setdefault(name, {})
    if value is not None:
        facts["json"] = kind[type(value)]
    if isinstance(value, dict):
        for key, child in value.items():
            _json_fields(f"{name}.{key}", child, surface)
    elif isinstance(value, list):
        # A list of plain values, such as warnings, may be empty on another machine.
        for child in filter(lambda child: isinstance(child, dict | list), value):
            _json_fields(f"{name}[]", child, surface)


def _example(record, **given):
    values = {bool: True, int: 1, float: 1.0, str: "text"}
    fields = {name: values.get(_options(hint)[0], []) for name, hint in _fields(record).items()}
    required = {name: value for name, value in fields.items() if record.model_fields[name].is_required() or value}
    return record.model_construct(**required | given)


def printed(folder):
    """Runs the commands in `folder`, and describes their exit codes and what they print for programs to read."""
    surface = {}

    def call(case, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            surface[f"exit of {case}"] = {"code": main.run(list(map(str, arguments)))}
        if "--json" in arguments and out.getvalue():
            _json_fields(f"output of {case}: ", json.loads(out.getvalue()), surface)
        return out.getvalue(), err.getvalue()

    write_jsonl(folder / "corpus.jsonl", texts("roads", 40))
    settings = SMALL | {
        "data": {"train": "corpus.jsonl", "validation": 0.1},
        "train": {"steps": 4, "seq_len": 16, "batch_tokens": 32},
        "evaluate": {"tokens": 64, "prompts": ["The"], "sample_tokens": 2},
    }
    config, run = write_config(folder, settings), folder / "run"
    logger = logging.getLogger("milepost")
    # Whether a run has advice depends on its timing.
    always_advised = patch("milepost.monitoring.status.advice", return_value=Advice(change="Text.", gain=0.1))
    with in_one_process(), patch.multiple(logger, handlers=[], propagate=True), always_advised:
        call("init", "init", folder / "new.yaml", "--data", folder / "corpus.jsonl")
        call("plan", "plan", config, "--json")
        with patch.dict(os.environ, SLURM_JOB_END_TIME="1"):
            call("prepare, out of time", "prepare", config, "--json")
            call("train, out of time", "train", config, "--json")
        call("prepare", "prepare", config, "--json")
        call("train, to a bound", "train", config, "--stop-after-steps", 2, "--json")
        call("train, with a refused change", "train", config, "--set", "seed=1")
        _, log = call("train", "train", config, "--set", "log={format: json, every_seconds: 0}", "--json")
        for line in log.splitlines():
            if line.startswith("{"):
                _json_fields("log line: ", json.loads(line), surface)
        call("train, on a complete run", "train", run, "--json")
        for command in ("status", "metrics", "evaluate", "verify"):
            call(command, command, run, "--json")
        header = call("metrics --csv", "metrics", run, "--csv")[0].partition("\n")[0]
        surface |= {f"CSV column {name}": {"position": position} for position, name in enumerate(header.split(","))}
        call("status, with a wrong option", "status", run, "--no-such-option")
        call("status, of no run", "status", folder / "nothing")
        call("batch", "batch", run, 1, "--json")
        call("report", "report", run, "-o", folder / "report.html", "--json")
        call("sample", "sample", run, "--max-tokens", 2, "--json")
        call("export", "export", run, folder / "exported", "--raw", "--json")
        call("branch", "branch", f"{run}@2", folder / "branch", "--json")
        call("rollback", "rollback", f"{run}@2", "--json")

        write_jsonl(folder / "demo/stdlib.jsonl", texts("roads", 100))
        (folder / "demo/demo.yaml").write_text(json.dumps(settings | {"run": "run"}).replace("corpus", "stdlib"))
        call("demo", "demo", folder / "demo", "--json")

        # These need a server, many processes or another trainer's files, so the API's result is supplied.
        imported = api.Outcome(reason="bound", status=api.status(folder / "branch"))
        for case, function, result, *arguments in [
            ("drill", "drill", _example(api.Drill), "drill", config),
            ("drill, which differs", "drill", _example(api.Drill, identical=False), "drill", config),
            ("schedule", "schedule", _example(api.Schedule), "schedule", config),
            ("schedule --off", "unschedule", _example(api.Schedule), "schedule", config, "--off"),
            ("import", "import_checkpoint", imported, "import", "source", config),
            ("import, stopped", "import_checkpoint", imported.replace(reason="signal"), "import", "source", config),
        ]:
            with patch.object(api, function, return_value=result):
                call(case, *arguments, "--json")
        with patch.object(api, "train", side_effect=api.BusyError("It is held.", "Wait.")):
            call("train, on a busy run", "train", run)

        for weights in run.glob("checkpoints/*/weights-*"):
            weights.write_bytes(b"damaged")
        call("verify, with damage", "verify", run, "--json")
    return {name.strip(": "): facts for name, facts in surface.items()}


def describe(folder):
    """The whole surface, by part. `folder` is an empty one to work in."""
    parts = {part.__name__: part() for part in (python_names, events, config_keys, commands, deployments)}
    return parts | {"printed": printed(folder)}


def as_text(parts):
    """JSON with a line for each name, so that two releases can be compared by eye."""
    blocks = [
        f'"{part}": {{\n' + ",\n".join(f"  {json.dumps(name)}: {json.dumps(surface[name])}" for name in surface) + "\n}"
        for part, surface in parts.items()
    ]
    return "{\n" + ",\n".join(blocks) + "\n}\n"
