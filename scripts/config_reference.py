"""Rewrites the tables of docs/reference/config.md from the settings' declarations. A test holds the two equal."""

import ast
import inspect
import json
import typing
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from milepost.core.config import Config, Source

PAGE = Path(__file__).parents[1] / "docs/reference/config.md"
MARK = "<!-- scripts/config_reference.py writes the rest of this page. -->\n"


def notes(section: type[BaseModel]) -> dict[str, str]:
    """The docstring under each field."""
    classes = [each for each in section.__mro__ if each.__module__.startswith("milepost.")]
    bodies = [typing.cast(ast.ClassDef, ast.parse(inspect.getsource(each)).body[0]).body for each in classes]
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(note.value).split())
        for body in bodies
        for field, note in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr)
    }


def parts_of(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts_of(argument)


def section_in(field: FieldInfo) -> type[BaseModel] | None:
    sections = (part for part in parts_of(field.annotation) if isinstance(part, type) and issubclass(part, BaseModel))
    return next((section for section in sections if section is not Source), None)


def row(key: str, field: FieldInfo, note: str) -> str:
    unset = field.is_required() or field.default_factory or field.default in (None, ())
    default = "" if unset else f"`{json.dumps(field.default)}`".replace('"', "")
    choices = [f"`{part}`" for part in parts_of(field.annotation) if isinstance(part, str)]
    listed = (
        f"{'Any' if isinstance(field.default, tuple) else 'One'} of {', '.join(choices)}. " if len(choices) > 1 else ""
    )
    meaning = (listed + note).strip().replace("|", "\\|")  # A bare bar would end the cell.
    return f"| `{key}` | {default} | {meaning} |\n"


def rows(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner, note = section_in(field), notes(section).get(name, "")
        if note or not inner:
            yield row(prefix + name, field, note)
        if inner:
            yield from rows(inner, f"{prefix}{name}.")


def page() -> str:
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    tables = {"Settings": Config, "A source": Source}
    written = "".join(f"\n## {title}\n\n{head}{''.join(rows(section))}" for title, section in tables.items())
    return PAGE.read_text().partition(MARK)[0] + MARK + written


if __name__ == "__main__":
    PAGE.write_text(page())
