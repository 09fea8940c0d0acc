"""Finds the text, or the conversation, in a record.

Data sets name their fields in many ways. A file's `Layout` is decided once, from the source's `text_field` or else from
the usual names, and `documents_in` applies it to each record. Where several fields could be the text, nothing is
guessed: the error lists the fields and suggests a `text_field`.
"""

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
"""Usual names for the text, where no field is named `text`."""
_CHAT_NAMES = ("messages", "conversations", "conversation")
# These two lists only serve to suggest a `text_field` in an error. The likeliest name comes first.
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
    """Where the records of one file have their text."""

    shape: Literal["named", "only text", "instruction", "pair", "nested", "export"]
    """One of:

    named        a field with a usual name, or the one that `text_field` names, holds text or a list of turns
    only text    no name is usual, but only one field holds a string
    instruction  Alpaca's `instruction`, `input` and `output`
    pair         a prompt and its completion, as in `text_field: question+answer`
    nested       text further down, as in `text_field: data.paragraphs.context`
    export       the export of a chat application
    """
    fields: tuple[str, ...]
    """The fields that are read, as the file spells them. The one with the text is first."""
    among: tuple[str, ...] = ()
    """All the columns of a CSV or TSV file. They are passed on here, since only its reader can find the header."""
    path: Path = ()
    """For the shape `nested`, the whole path to the text."""


def find_layout(names: Sequence[str], text_field: str | None, text_names: Sequence[str] = ()) -> Layout | None:
    """Returns None if the layout is ambiguous. `text_names` are the fields known to hold strings."""
    spelling = {name.strip().lower(): name for name in names}
    side_fields = tuple(spelling[name] for name in SIDE_FIELDS if name in spelling)
    if text_field:
        return _requested_layout(text_field, names, spelling, side_fields)
    for name in _CHAT_NAMES:
        if name in spelling:
            return Layout("named", (spelling[name], *side_fields))
    # This comes before `text`. Instruction sets often add a `text` column that joins the others, with no loss mask.
    if "instruction" in spelling and "output" in spelling:
        parts = ("instruction", "input", "output", *SIDE_FIELDS)
        return Layout("instruction", tuple(spelling[name] for name in parts if name in spelling))
    if "text" in spelling:
        return Layout("named", (spelling["text"],))
    usual = [spelling[name] for name in _TEXT_NAMES if name in spelling]
    if len(usual) == 1:
        return Layout("named", (usual[0],))
    if not usual and len(text_names) == 1:
        return Layout("only text", (text_names[0],))
    return None


def _requested_layout(
    text_field: str, names: Sequence[str], spelling: dict[str, str], side_fields: tuple[str, ...]
) -> Layout | None:
    """Tries `text_field` as a name, then as a path with dots, then as two names joined by a plus."""
    name = text_field if text_field in names else spelling.get(text_field.strip().lower())
    if name:
        if name == export_field(names):
            return Layout("export", (name, EXPORTS[name], *side_fields))
        return Layout("named", _without_repeats(name, *side_fields))

    path = tuple(text_field.split("."))
    top_field = EVERY if path[0] == EVERY else spelling.get(path[0].strip().lower())
    if top_field:
        return Layout("nested", (top_field,), path=path)

    parts = text_field.split("+")
    if len(parts) == 2:
        prompt = spelling.get(parts[0].strip().lower())
        completion = spelling.get(parts[1].strip().lower())
        if prompt and completion and prompt != completion:
            return Layout("pair", _without_repeats(prompt, completion, *side_fields))
    return None


def _without_repeats(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def may_hold_conversations(names: Sequence[str], text_field: str | None) -> bool:
    """Says whether records with these fields could be conversations. Only reading one can confirm it."""
    layout = find_layout(names, text_field)
    if not layout:
        return False
    return bool(text_field) or layout.shape != "named" or layout.fields[0].strip().lower() in _CHAT_NAMES


def field_by_shape(url: str, names: Sequence[str]) -> str | None:
    """Returns the `text_field` for a prompt and its completion, if these are such. Preference data is refused."""
    present = {name.strip().lower() for name in names}
    if present.intersection(_CHAT_NAMES) or {"instruction", "output"} <= present:
        return None
    if {"chosen", "rejected"} <= present:
        prompt = next((name for name in ("prompt", "question", "instruction") if name in present), None)
        raise _for_other_training(url, "preference pairs", f"{prompt}+chosen" if prompt else "chosen")
    if {"prompt", "completion", "label"} <= present:
        raise _for_other_training(url, "completions that are labelled good or bad", "prompt+completion")
    for name in ("completion", "response"):
        if {"prompt", name} <= present:
            return f"prompt+{name}"
    return None


def _for_other_training(url: str, kind: str, text_field: str) -> BadInputError:
    return BadInputError(
        f"{url} holds {kind}, which are made for another kind of training.",
        f"To train on a part of every record as it is, set `text_field: {text_field}` on this source.",
    )


def paired_fields(record: Any) -> str | None:
    """Returns the `text_field` that makes a conversation of a question and its answer."""
    if not isinstance(record, dict):
        return None
    texts = {name.strip().lower(): name.strip() for name, value in record.items() if isinstance(value, str)}
    question = next((texts[name] for name in _QUESTION_NAMES if name in texts), None)
    answer = next((texts[name] for name in _ANSWER_NAMES if name in texts), None)
    return f"{question}+{answer}" if question and answer else None


def _longest_field(record: dict[str, Any]) -> str | None:
    """Returns the path of the field with the most text, if any has some."""
    lengths: Counter[str] = Counter()
    for path, string in strings_in(record):
        lengths[".".join(path)] += len(text_in(string))
    if lengths.total() == 0:
        return None
    name, _ = lengths.most_common(1)[0]
    return name


def text_field_line(name: str) -> str:
    """Gives the line for a config, with quotes where YAML needs them."""
    is_plain = re.fullmatch(r"[^\W\d][\w.+* -]*(?<! )", name) and name.lower() not in ("true", "false", "null")
    return f"`text_field: {name if is_plain else json.dumps(name, ensure_ascii=False)}`"


def no_text_field(place: str, record: dict[str, Any], text_field: str | None, remedy: str = "") -> BadInputError:
    """Builds the error for an unclear layout. A caller that knows only a table's columns passes empty texts."""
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
    """Yields what one record holds. `number` is its line or row. A nested path may lead to several documents."""
    try:
        contents = [record or ""] if isinstance(record, str | None) else _contents(record, layout, counter)
    except BadRecordError as error:
        counter.bad_record(number, error)
        return
    for content in contents:
        yield from _checked_document(content, record, number, counter)


def _checked_document(
    content: str | list[Turn], record: Any, number: int, counter: SkipCounter
) -> Iterator[Passage | Conversation]:
    document: str | Conversation
    try:
        if isinstance(content, str):
            document = content
            texts = [content]
            limit = MAX_RECORD_CHARACTERS
        else:
            document = conversation_of(record, content, number, counter)
            texts = list(document.texts)
            limit = MAX_CONVERSATION_CHARACTERS
        if sum(map(len, texts)) > limit:
            raise BadRecordError(f"the record is longer than the limit of {limit:,} characters")
        if any(map(has_surrogate, texts)):
            raise BadRecordError(f"{NOT_UTF8}, or it holds half of a surrogate pair")
    except BadRecordError as error:
        counter.bad_record(number, error)
        return
    if isinstance(document, str):
        yield from passages(texts, counter)
    elif _has_a_target(document):
        yield document
    else:
        counter.skipped["conversations without an assistant's text"] += 1


def _has_a_target(conversation: Conversation) -> bool:
    for turn in conversation.turns:
        if turn.role == "assistant" and turn.trained and (turn.content.strip() or turn.tool_calls):
            return True
    return False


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
        if are_turns(value):
            raise
        inside = _longest_field({layout.fields[0]: value})
        if not inside:
            raise
        raise BadRecordError(f"{error} (for the text inside it, add {text_field_line(inside)})") from None
