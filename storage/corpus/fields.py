"""Finds the text, or the conversation, in a record."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...core.errors import BadInputError
from .documents import (
    MAX_CONVERSATION_CHARACTERS,
    MAX_RECORD_CHARACTERS,
    NOT_UTF8,
    BadRecordError,
    Conversation,
    Passage,
    SkipCounter,
    Turn,
    has_surrogate,
    passages,
)

_TEXT_NAMES = ("content", "body", "document", "raw_content", "code", "story", "article", "sentence")
_CHAT_NAMES = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Layout(NamedTuple):
    shape: Literal["named", "only text", "instruction", "pair"]
    """A named field holds text or a list of turns. Failing a telling name, it is the only field with text."""
    fields: tuple[str, ...]
    among: tuple[str, ...] = ()
    """A table of text gives all of its columns here, since only its reader can find the header."""


def find_layout(names: Sequence[str], text_field: str | None, text_names: Sequence[str] = ()) -> Layout | None:
    """Returns None if the layout is ambiguous. `text_names` are the fields known to hold strings."""
    actual = {name.strip().lower(): name for name in names}
    system = (actual["system"],) if "system" in actual else ()
    if text_field:
        if name := text_field if text_field in names else actual.get(text_field.strip().lower()):
            return Layout("named", (name, *system))
        pair = [actual.get(part.strip().lower()) for part in text_field.split("+")]
        return Layout("pair", (*filter(None, pair), *system)) if len(pair) == 2 and all(pair) else None
    for name in _CHAT_NAMES:
        if name in actual:
            return Layout("named", (actual[name], *system))
    # Instruction sets often add a `text` column that joins the others, which has no loss mask.
    if "instruction" in actual and "output" in actual:
        parts = ("instruction", "input", "output", "system")
        return Layout("instruction", tuple(actual[name] for name in parts if name in actual))
    usual = [actual["text"]] if "text" in actual else [actual[name] for name in _TEXT_NAMES if name in actual]
    if len(candidates := usual or text_names) != 1:
        return None
    return Layout("named" if usual else "only text", (candidates[0],))


def fields_used(layout: Layout, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in layout.fields]


def field_by_shape(url: str, names: Sequence[str]) -> str | None:
    """Returns the `text_field` of a prompt and its completion. A shape for another kind of training is refused."""
    present = {name.strip().lower() for name in names}
    if present.intersection(_CHAT_NAMES) or {"instruction", "output"} <= present:
        return None
    asked = next((name for name in ("prompt", "question", "instruction") if name in present), None)
    if {"chosen", "rejected"} <= present:
        kind, field = "preference pairs", f"{asked}+chosen" if asked else "chosen"
    elif {"prompt", "completion", "label"} <= present:
        kind, field = "completions that are labelled good or bad", "prompt+completion"
    else:
        return next((f"prompt+{name}" for name in ("completion", "response") if {"prompt", name} <= present), None)
    raise BadInputError(
        f"{url} holds {kind}, which are made for another kind of training.",
        f"To train on a part of every record as it is, set `text_field: {field}` on this source.",
    )


def no_text_field(place: str, names: Sequence[str], text_field: str | None, remedy: str = "") -> BadInputError:
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    problem = f"there is no field {text_field!r}" if text_field else "no field is clearly the text"
    return BadInputError(
        f"{place}: {problem}. The fields are: {listed}.",
        f"Name the field with `text_field` on this source, or read the file as it is with `format: text`.{remedy}",
    )


def documents_in(record: Any, layout: Layout, number: int, counter: SkipCounter) -> Iterator[Passage | Conversation]:
    try:
        content = record or "" if isinstance(record, str | None) else _content(record, layout, counter)
        texts = [content] if isinstance(content, str) else [text for turn in content for text in turn]
        limit = MAX_RECORD_CHARACTERS if isinstance(content, str) else MAX_CONVERSATION_CHARACTERS
        if sum(map(len, texts)) > limit:
            raise BadRecordError(f"the record is longer than the limit of {limit:,} characters")
        if any(map(has_surrogate, texts)):
            raise BadRecordError(f"{NOT_UTF8}, or it holds half of a surrogate pair")
    except BadRecordError as error:
        counter.bad_record(number, error)
        return
    if isinstance(content, str):
        yield from passages(texts, counter)
    elif any(turn.role == "assistant" and turn.content.strip() for turn in content):
        yield Conversation(content, number)
    else:
        counter.skipped["conversations without an assistant's text"] += 1


def _content(record: Any, layout: Layout, counter: SkipCounter) -> str | tuple[Turn, ...]:
    if layout.shape == "instruction":
        asked = (_text(_field(record, "instruction")), _text(_field(record, "input", required=False)))
        turns = [Turn("user", "\n\n".join(filter(None, asked))), Turn("assistant", _text(_field(record, "output")))]
    elif layout.shape == "pair":
        asked_turns, answer = (
            _turns(_field(record, name), role, counter)
            for name, role in zip(layout.fields, ("user", "assistant"), strict=False)
        )
        # Some data sets repeat the prompt at the start of each answer.
        turns = answer if any(turn.role == "user" for turn in answer[:2]) else asked_turns + answer
    else:
        value = _field(record, layout.fields[0])
        if layout.shape == "only text" and sum(isinstance(other, str) for other in record.values()) > 1:
            raise BadRecordError("several fields hold text, so name one with `text_field`")
        if not isinstance(value, list):
            if isinstance(value, str) and layout.fields[0].lower() in _CHAT_NAMES and value.startswith("[{"):
                raise BadRecordError(f"{layout.fields[0]!r} is a string, and not a list of turns")
            return _text(value)
        turns = [_turn(turn, counter) for turn in value]
    if turns and turns[0].role != "system" and (system := _text(_field(record, "system", required=False))):
        turns.insert(0, Turn("system", system))
    return tuple(turns)


def _turns(value: Any, role: str, counter: SkipCounter) -> list[Turn]:
    return [_turn(turn, counter) for turn in value] if isinstance(value, list) else [Turn(role, _text(value))]


def _turn(turn: Any, counter: SkipCounter) -> Turn:
    role_key, content_key = ("from", "value") if isinstance(turn, dict) and turn.get("from") else ("role", "content")
    role = _text(_field(turn, role_key)).lower()
    if calls_tools := bool(turn.get("tool_calls")):
        counter.skipped["tool calls"] += 1
    content = _field(turn, content_key, required=not calls_tools)
    if isinstance(content, list):
        if any(isinstance(part, dict) and part.get("text") is None for part in content):
            raise BadRecordError("a turn has a part that is not text")
        content = "".join(_text(part["text"] if isinstance(part, dict) else part) for part in content)
    return Turn(_ROLES.get(role, role), _text(content))


def _field(record: Any, name: str, *, required: bool = True) -> Any:
    if not isinstance(record, dict):
        raise BadRecordError(f"expected an object with the field {name!r}, not {type(record).__name__}")
    if name in record:
        return record[name]
    for key, value in record.items():
        if key.strip().lower() == name.strip().lower():
            return value
    if required:
        raise BadRecordError(f"the field {name!r} is missing")
    return None


def _text(value: Any) -> str:
    if not isinstance(value, str | None):
        raise BadRecordError(f"expected text, not {type(value).__name__} ({value!r:.40})")
    return value or ""
