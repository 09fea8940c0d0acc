"""Finds the text, or the conversation, in a record."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...core.errors import BadInputError
from .chat_exports import EXPORTS, export_field, exported_turns
from .conversations import SIDE_FIELDS, conversation_of, instruction_turns, listed_turns, pair_turns, text_of_parts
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
from .nested_fields import EVERY, Path, are_turns, strings_in, text_in, values_at

_TEXT_NAMES = ("content", "body", "document", "raw_content", "code", "story", "article", "sentence")
_CHAT_NAMES = ("messages", "conversations", "conversation")
_QUESTION_NAMES = ("question", "instruction", "prompt", "problem", "query", "input", "inputs", "user", "human", "q")
_ANSWER_NAMES = (
    "solution",
    "response",
    "answer",
    "output",
    "completion",
    "reply",
    "target",
    "targets",
    "assistant",
    "a",
)


class Layout(NamedTuple):
    shape: Literal["named", "only text", "instruction", "pair", "nested", "export"]
    """A named field holds text or a list of turns. Failing a telling name, it is the only field with text."""
    fields: tuple[str, ...]
    among: tuple[str, ...] = ()
    """A table of text gives all of its columns here, since only its reader can find the header."""
    path: Path = ()
    """This leads to nested text. It starts at the only one of `fields`."""


def find_layout(names: Sequence[str], text_field: str | None, text_names: Sequence[str] = ()) -> Layout | None:
    """Returns None if the layout is ambiguous. `text_names` are the fields known to hold strings."""
    actual = {name.strip().lower(): name for name in names}
    beside = tuple(actual[name] for name in SIDE_FIELDS if name in actual)
    if text_field:
        if name := text_field if text_field in names else actual.get(text_field.strip().lower()):
            if name == export_field(names):
                return Layout("export", (name, EXPORTS[name], *beside))
            return Layout("named", tuple(dict.fromkeys((name, *beside))))
        path = tuple(text_field.split("."))
        if top := EVERY if path[0] == EVERY else actual.get(path[0].strip().lower()):
            return Layout("nested", (top,), path=path)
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


def paired_fields(record: Any) -> str | None:
    """Returns the `text_field` that makes a conversation of a question and its answer."""
    items = record.items() if isinstance(record, dict) else ()
    texts = {name.strip().lower(): name.strip() for name, value in items if isinstance(value, str)}
    question = next((texts[name] for name in _QUESTION_NAMES if name in texts), None)
    answer = next((texts[name] for name in _ANSWER_NAMES if name in texts), None)
    return f"{question}+{answer}" if question and answer else None


def _longest_field(record: dict[str, Any]) -> str | None:
    lengths: Counter[str] = Counter()
    for path, string in strings_in(record):
        lengths[".".join(path)] += len(text_in(string))
    return next((name for name, length in lengths.most_common(1) if length), None)


def text_field_line(name: str) -> str:
    """Gives the line for a config, with quotes where YAML needs them."""
    is_plain = re.fullmatch(r"[^\W\d][\w.+* -]*(?<! )", name) and name.lower() not in ("true", "false", "null")
    return f"`text_field: {name if is_plain else json.dumps(name, ensure_ascii=False)}`"


def no_text_field(place: str, record: dict[str, Any], text_field: str | None, remedy: str = "") -> BadInputError:
    """Where only the names of a table's columns are known, each has an empty text in `record`."""
    listed = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "none"
    problem = f"there is no field {text_field!r}" if text_field else "no field is clearly the text"
    likely = export_field(list(record)) or paired_fields(record) or _longest_field(record)
    example = f", as in {text_field_line(likely)}" if likely else ""
    return BadInputError(
        f"{place}: {problem}. The fields are: {listed}.",
        f"Name the field with `text_field` on this source{example}. "
        f"Or read the file as it is with `format: text`.{remedy}",
    )


def documents_in(record: Any, layout: Layout, number: int, counter: SkipCounter) -> Iterator[Passage | Conversation]:
    try:
        contents = [record or ""] if isinstance(record, str | None) else _contents(record, layout, counter)
    except BadRecordError as error:
        counter.bad_record(number, error)
        return
    for content in contents:
        yield from _document(content, record, number, counter)


def _document(
    content: str | list[Turn], record: Any, number: int, counter: SkipCounter
) -> Iterator[Passage | Conversation]:
    try:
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


def _contents(record: Any, layout: Layout, counter: SkipCounter) -> list[str | list[Turn]]:
    if layout.shape == "nested":
        return [_nested_content(value) for value in values_at(record, layout.path)] or [""]
    if layout.shape == "export":
        return [exported_turns(record, layout.fields[0], counter)]
    return [_content(record, layout)]


def _nested_content(value: Any) -> str | list[Turn]:
    """A list of strings is the lines of one document. Telegram gives a message with a link as a list of parts."""
    if are_turns(value):
        return listed_turns(value)
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return "\n".join(map(text_of, value))
    return text_of_parts(value)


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
    try:
        return listed_turns(value) if isinstance(value, list) else text_of(value)
    except BadRecordError as error:
        if are_turns(value) or not (inside := _longest_field({layout.fields[0]: value})):
            raise
        raise BadRecordError(f"{error} (for the text inside it, add {text_field_line(inside)})") from None
