"""Finds the text, or the conversation, in a record."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...core.errors import BadInputError
from .documents import MAX_RECORD_CHARACTERS, SURROGATE, BadRecordError, Conversation, Passage, Tally, Turn, passages

_TEXT_NAMES = ("content", "body", "document", "raw_content", "code", "story", "article", "sentence")
_CHAT_NAMES = ("messages", "conversations")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


class Layout(NamedTuple):
    shape: Literal["text", "turns", "instruction"]
    fields: tuple[str, ...]


def find_layout(names: Sequence[str], text_field: str | None, text_names: Sequence[str] = ()) -> Layout | None:
    """None if it is ambiguous. `text_names` are the fields known to hold strings."""
    actual = {name.strip().lower(): name for name in names}
    if text_field:
        name = text_field if text_field in names else actual.get(text_field.lower())
        return Layout("turns" if text_field.lower() in _CHAT_NAMES else "text", (name,)) if name else None
    for name in _CHAT_NAMES:
        if name in actual:
            return Layout("turns", (actual[name],))
    # Instruction sets often add a `text` column that joins the others, which has no loss mask.
    if "instruction" in actual and "output" in actual:
        parts = ("instruction", "input", "output")
        return Layout("instruction", tuple(actual[name] for name in parts if name in actual))
    if "text" in actual:
        return Layout("text", (actual["text"],))
    candidates = [actual[name] for name in _TEXT_NAMES if name in actual] or text_names
    return Layout("text", (candidates[0],)) if len(candidates) == 1 else None


def no_text_field(url: str, names: Sequence[str], text_field: str | None) -> BadInputError:
    listed = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    problem = f"has no field {text_field!r}" if text_field else "has no field that is clearly the text"
    return BadInputError(
        f"{url} {problem}. Its fields are: {listed}.",
        "Name the field with `text_field` on this source, or read the file as it is with `format: text`.",
    )


def documents_in(record: Any, layout: Layout, where: str, tally: Tally) -> Iterator[Passage | Conversation]:
    try:
        content = record if isinstance(record, str | None) else _content(record, layout)
        texts = [turn.content for turn in content] if isinstance(content, tuple) else [content or ""]
        if sum(map(len, texts)) > MAX_RECORD_CHARACTERS:
            raise BadRecordError(f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters")
        if any(not text.isascii() and SURROGATE.search(text) for text in texts):
            raise BadRecordError("the text is not valid UTF-8, or holds half of a surrogate pair")
    except BadRecordError as error:
        tally.bad_record(where, error)
        return
    if not isinstance(content, tuple):
        yield from passages(texts, tally)
    elif any(turn.role == "assistant" and turn.content.strip() for turn in content):
        yield Conversation(content, where)
    else:
        tally.skipped["conversations without an assistant's text"] += 1


def _content(record: Any, layout: Layout) -> str | tuple[Turn, ...]:
    if layout.shape == "text":
        return _text(_field(record, layout.fields[0]))
    if layout.shape == "instruction":
        asked = (_text(_field(record, "instruction")), _text(_field(record, "input", required=False)))
        return Turn("user", "\n\n".join(filter(None, asked))), Turn("assistant", _text(_field(record, "output")))
    turns = _field(record, layout.fields[0]) or []
    if not isinstance(turns, list):
        raise BadRecordError(f"{layout.fields[0]!r} is not a list of turns")
    return tuple(map(_turn, turns))


def _turn(turn: Any) -> Turn:
    role_key, content_key = ("from", "value") if isinstance(turn, dict) and turn.get("from") else ("role", "content")
    role = _text(_field(turn, role_key)).lower()
    content = _field(turn, content_key, required=False)
    if isinstance(content, list):
        content = "".join(_text(part if isinstance(part, str) else _field(part, "text")) for part in content)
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
