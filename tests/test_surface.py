"""Whatever a release offered is still there. scripts/record_release.py writes what it is compared with."""

import inspect
import json
from pathlib import Path
from typing import Literal

import pytest
from cyclopts import App
from pydantic import create_model

from milepost import api
from milepost.cli import main, repair, training
from milepost.cli.options import Checkpoint, Json, TakeOver
from milepost.core.config import Config
from support import surface

RELEASES = sorted(Path(__file__).parent.glob("fixtures/release-*/surface.json"))
FIRST = json.loads((Path(__file__).parent / "fixtures/release-d87e25e/surface.json").read_text())

# Each of these has its upgrade step in CHANGELOG.md.
NEW_EXIT_CODES = [
    "api.DamagedError: exit_code was 1, and is 3",
    "api.DivergedError: exit_code was 1, and is 3",
    "api.MilepostError: exit_code was 1, and is 3",
]
INTENDED_BREAKS = {"release-d87e25e": NEW_EXIT_CODES, "release-ec48590": NEW_EXIT_CODES}


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return surface.describe(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
@pytest.mark.slow
def test_nothing_that_a_release_offered_is_removed_or_changed(today, release):
    parts = json.loads(release.read_text())
    found = [line for part, recorded in parts.items() for line in surface.breaks(recorded, today[part])]
    assert sorted(found) == INTENDED_BREAKS.get(release.parent.name, [])


def breaks_in(part, described, prefix):
    return surface.breaks({name: facts for name, facts in FIRST[part].items() if name.startswith(prefix)}, described)


def with_parameters(function, change):
    """A stand-in for `function`, whose parameters by name have been through `change`."""

    def changed(): ...

    signature = inspect.signature(function)
    changed.__signature__ = signature.replace(parameters=change(dict(signature.parameters)))
    changed.__annotations__ = function.__annotations__
    return changed


def keyword(name, **options):
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, **options)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda old: [*old.values(), keyword("new", default=0)], []),
        (lambda old: [*old.values(), keyword("new")], ["api.train now requires new"]),
        (lambda old: [old[name] for name in old if name != "amend"], ["api.train(amend) is gone"]),
        (
            lambda old: (old | {"amend": keyword("amend", default=True)}).values(),
            ["api.train(amend): default was False, and is True"],
        ),
        (
            lambda old: (old | {"overrides": keyword("overrides", default=None)}).values(),
            ["api.train(overrides): position was 1, and is None"],
        ),
    ],
    ids=["added", "required", "removed", "another default", "keyword only"],
)
def test_the_guard_lets_a_function_gain_optional_parameters_only(monkeypatch, change, expected):
    monkeypatch.setattr(api, "train", with_parameters(api.train, change))
    assert breaks_in("python_names", surface.python_names(), "api.train") == expected


def with_fields(record, **changes):
    """A stand-in for `record` with other types of field. None removes one."""
    hints = {name: field.annotation for name, field in record.model_fields.items()} | changes
    return create_model(record.__name__, **{name: (hint, ...) for name, hint in hints.items() if hint})


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"new": int}, []),
        ({"tokens": None}, ["api.Status.tokens is gone"]),
        ({"step": str}, ["api.Status.step: type lost int"]),
        ({"step": int | None}, ["api.Status.step: never_null was True, and is None"]),
        (
            {"seconds": with_fields(api.Status.model_fields["seconds"].annotation, redone=None)},
            ["api.Status.seconds.redone is gone"],
        ),
    ],
    ids=["added", "removed", "another type", "nullable", "nested"],
)
def test_the_guard_lets_a_record_gain_fields_only(monkeypatch, changes, expected):
    monkeypatch.setattr(api, "Status", with_fields(api.Status, **changes))
    assert breaks_in("python_names", surface.python_names(), "api.Status") == expected


def test_the_guard_names_a_changed_exit_code(monkeypatch):
    monkeypatch.setattr(api.BusyError, "exit_code", 1)
    expected = ["api.BusyError: exit_code was 75, and is 1"]
    assert breaks_in("python_names", surface.python_names(), "api.BusyError") == expected


def test_the_guard_names_a_removed_flag_and_not_a_new_one():
    def rollback(checkpoint: Checkpoint, /, *, new: int = 0, take_over: TakeOver = False, as_json: Json = False): ...

    (app := App(default_parameter=main.app.default_parameter)).command(rollback)
    expected = ["milepost rollback --skip-batches is gone"]
    assert breaks_in("commands", surface.commands(app), "milepost rollback") == expected


def test_the_guard_names_a_removed_command():
    (app := App()).command(repair.rollback)
    assert "milepost verify is gone" in breaks_in("commands", surface.commands(app), "milepost verify")


def test_the_guard_names_a_removed_setting_and_a_removed_choice():
    log = with_fields(Config.model_fields["log"].annotation, tensorboard=None, format=Literal["text", "new"])
    assert breaks_in("config_keys", surface.config_keys(hint=with_fields(Config, log=log)), "config.log") == [
        "config.log.format: accepts lost 'json'",
        "config.log.tensorboard is gone",
    ]


@pytest.mark.slow
def test_the_guard_names_a_json_field_that_is_no_longer_printed(monkeypatch, tmp_path):
    show_json = training.show_json

    def without_reason(value):
        show_json({key: value[key] for key in value if key != "reason"} if isinstance(value, dict) else value)

    monkeypatch.setattr(training, "show_json", without_reason)
    found = breaks_in("printed", surface.printed(tmp_path), "output of train:")
    assert found == ["output of train: .reason is gone"]
