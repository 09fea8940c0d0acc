"""Finds the text, or the conversation, in a record."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...core.errors import BadInputError
from .conversations import SIDE_FIELDS, conversation_of, instruction_turns, listed_turns, pair_turns
from .documents import (
    MAX_CONVERSATION_CHARACTERS,
    MAX_RECORD_CHARACTERS,
    NOT_UTF8,
    BadRecordError,
    Conversation,
    Passage,
    SkipCounter,
    Turn,
    field_of,
    has_surrogate,
    passages,
    text_of,
)

_TEXT_NAMES = ("content", "body", "document", "raw_content", "code", "story", "article", "sentence")
_CHAT_NAMES = ("messages", "conversations", "conversation")


class Layout(NamedTuple):
    shape: Literal["named", "only text", "instruction", "pair"]
    """A named field holds text or a list of turns. Failing a telling name, it is the only field with text."""
    fields: tuple[str, ...]
    among: tuple[str, ...] = ()
    """A table of text gives all of its columns here, since only its reader can find the header."""


def find_layout(names: Sequence[str], text_field: str | None, text_names: Sequence[str] = ()) -> Layout | None:
    """Returns None if the layout is ambiguous. `text_names` are the fields known to hold strings."""
    actual = {name.strip().lower(): name for name in names}
    beside = tuple(actual[name] for name in SIDE_FIELDS if name in actual)
    if text_field:
        if name := text_field if text_field in names else actual.get(text_field.strip().lower()):
            return Layout("named", tuple(dict.fromkeys((name, *beside))))
        pair = [actual.get(part.strip().lower()) for part in text_field.split("+")]
        return (
            Layout("pair", tuple(dict.fromkeys((*filter(None, pair), *beside))))
            if len(set(pair)) == len(pair) == 2 and all(pair)
            else None
        )
    for name in _CHAT_NAMES:
        if name in actual:
            return Layout("named", (actual[name], *beside))
    # Instruction sets often add a `text` column that joins the others, which has no loss mask.
    if "instruction" in actual and "output" in actual:
        parts = ("instruction", "input", "output", *SIDE_FIELDS)
        return Layout("instruction", tuple(actual[name] for name in parts if name in actual))
    usual = [actual["text"]] if "text" in actual else [actual[name] for name in _TEXT_NAMES if name in actual]
    if len(candidates := usual or text_names) != 1:
        return None
    return Layout("named" if usual else "only text", (candidates[0],))


def may_hold_conversations(names: Sequence[str], text_field: str | None) -> bool:
    layout = find_layout(names, text_field)
    return bool(layout and (text_field or layout.shape != "named" or layout.fields[0].strip().lower() in _CHAT_NAMES))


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
        content = record or "" if isinstance(record, str | None) else _content(record, layout)
        document = content if isinstance(content, str) else conversation_of(record, content, number, counter)
        texts = [document] if isinstance(document, str) else list(document.texts)
        limit = MAX_RECORD_CHARACTERS if isinstance(document, str) else MAX_CONVERSATION_CHARACTERS
        if sum(map(len, texts)) > limit:
            raise BadRecordError(f"the record is longer than the limit of {limit:,} characters")
        if any(map(has_surrogate, texts)):
            raise BadRecordError(f"{NOT_UTF8}, or it holds half of a surrogate pair")
    except BadRecordError as error:
        counter.bad_record(number, error)
        return
    if isinstance(document, str):
        yield from passages(texts, counter)
    elif any(it.role == "assistant" and it.trained and (it.content.strip() or it.tool_calls) for it in document.turns):
        yield document
    else:
        counter.skipped["conversations without an assistant's text"] += 1


def _content(record: Any, layout: Layout) -> str | list[Turn]:
    if layout.shape == "instruction":
        return instruction_turns(record)
    if layout.shape == "pair":
        return pair_turns(field_of(record, layout.fields[0]), field_of(record, layout.fields[1]))
    value = field_of(record, layout.fields[0])
    if layout.shape == "only text" and sum(isinstance(other, str) for other in record.values()) > 1:
        raise BadRecordError("several fields hold text, so name one with `text_field`")
    if isinstance(value, str) and layout.fields[0].lower() in _CHAT_NAMES and value.startswith("[{"):
        raise BadRecordError(f"{layout.fields[0]!r} is a string, and not a list of turns")
    return listed_turns(value) if isinstance(value, list) else text_of(value)
