"""The kinds of value that settings take, and the base class of a config's sections.

Pydantic's own types are too lenient in places, since they read `true` as 1, and too strict in others, since they refuse
a count with a suffix. The types that also take a word such as `auto` give one error, and not one for each alternative.
"""

import json
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator

from ..text import parse_count


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_empty(cls, value: Any) -> Any:
        # YAML reads a heading whose keys are all commented out as null.
        return {} if value is None else value


class HashableDict(dict[str, Any]):
    """Sources are keys of dictionaries, so all of their settings need a hash."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True))


def _refuse_booleans(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _count_or(*words: str) -> PlainValidator:
    def parse(value: Any) -> int | str:
        if value in words:
            return str(value)
        with suppress(ValueError):
            count = parse_count(value)
            if count > 0:
                return count
        raise ValueError(f"expected a positive whole number or `{'` or `'.join(words)}`, not {value!r}")

    return PlainValidator(parse)


def _false_as_off(value: Any) -> Any:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_list_or_empty(value: Any) -> Any:
    return () if value is None else as_list(value)


Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
CountOrAuto = Annotated[int | Literal["auto"], _count_or("auto")]
CountOrAll = Annotated[int | Literal["all"], _count_or("all")]
CountOrAutoOrAll = Annotated[int | Literal["auto", "all"], _count_or("auto", "all")]
CountOrAutoOrOff = Annotated[int | Literal["auto", "off"], _count_or("auto", "off"), BeforeValidator(_false_as_off)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_booleans)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_refuse_booleans)]
Ratio = Annotated[float, Field(ge=0, le=1), BeforeValidator(_refuse_booleans)]
BelowOne = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_booleans)]
Text = Annotated[str, Field(min_length=1)]


def _or_word(kind: Any, expected: str, word: str = "auto") -> PlainValidator:
    adapter = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, defer_build=True))

    def parse(value: Any) -> Any:
        try:
            return value if value == word else adapter.validate_python(value)
        except ValueError:
            raise ValueError(f"expected {expected} or `{word}`, not {value!r}") from None

    return PlainValidator(parse)


PositiveOrAuto = Annotated[float | Literal["auto"], _or_word(Positive, "a positive number")]
SwitchOrAuto = Annotated[bool | Literal["auto"], _or_word(bool, "true, false")]
SwitchOrNear = Annotated[bool | Literal["near"], _or_word(bool, "true, false", "near")]


def _parse_zoned_time(value: Any) -> datetime:
    """YAML reads some spellings of a time itself, and leaves others as text."""
    if isinstance(value, str) and ":" in value:  # A date alone would pass for its midnight.
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if not isinstance(value, datetime):
        raise ValueError(f"expected a date, a time and a zone, as in 2027-01-08T17:00+01:00, not {value}")
    if value.utcoffset() is None:
        written = value.isoformat(timespec="minutes")
        raise ValueError(
            f"{written} has no time zone, and machines differ in theirs. Add one, as in {written}Z for UTC"
        )
    return value


ZonedTime = Annotated[datetime, BeforeValidator(_parse_zoned_time)]
