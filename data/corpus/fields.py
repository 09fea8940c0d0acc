"""Finds the text, or the conversation, in a record.

Data sets name their fields in many ways. A file's `Layout` is decided once, from the source's `text_field` or else from
the usual names, and `documents_in` applies it to each record. Where several fields could be the text, nothing is
guessed: the error lists the fields and suggests a `text_field`.

Nested text is named by a path, such as `data.paragraphs.context`. A path goes through every item of a list by itself,
and `*` stands for every value of an object. Telling text from ids and encoded data is a guess, which decides only
whether a source is refused and what an error suggests.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from ...core.errors import BadInputError
from .conversations import (
    EXPORTS,
    SIDE_FIELDS,
    conversation_of,
    export_field,
    exported_turns,
    instruction_turns,
    listed_turns,
    pair_turns,
    text_of_parts,
)
from .documents import (
    MAX_CONVERSATION_CHARACTERS,
    MAX_RECORD_CHARACTERS,
    NOT_UTF8,
    WITHOUT_AN_ANSWER,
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

Path = tuple[str, ...]
EVERY = "*"

_MIN_TEXT_BYTES = 20
"""Anything shorter is a label or a name."""
_MAX_DIGIT_SHARE = 0.3
"""A string with a larger share of digits is a date or a list of numbers."""
_MAX_NAMED_KEYS = 50
"""An object with more keys than this is a table whose keys are ids."""
_TURN_CONTENT_FIELDS = ("content", "tool_calls", "function_call")
_MAX_NESTING = 32
"""No data set has its text deeper than this, and the search is recursive."""
_JUDGED_CHARACTERS = 1000
"""A string is judged by its start, so that a long one costs no more."""

_TAG = re.compile(r"</?[A-Za-z][^<>]{0,500}>")
_IDENTIFIER = re.compile(r"\w+://\S+|(?=.*[\d/_]|.*\.\w)[\w./:@-]+|[\d :.+/TZ-]+", re.ASCII)
_BASE64_RUN = re.compile(r"[A-Za-z0-9+/]{60,}")
_ID_KEY = re.compile(r"\d+|[0-9a-f-]{20,}")


def is_identifier(string: str) -> bool:
    """Recognises an id, a URL, a file's name, a version or a date."""
    return len(string) < _JUDGED_CHARACTERS and bool(_IDENTIFIER.fullmatch(string))


def encoded_length(string: str) -> int:
    """Counts the characters that are base 64. A run without digits or without both cases may be DNA, or a number."""
    length = 0
    for run in _BASE64_RUN.findall(string):
        has_both_cases = run != run.lower() and run != run.upper()
        if has_both_cases and not run.isalpha():
            length += len(run)
    return length


def text_in(string: str) -> str:
    """Returns the part of a field's value that a person would call text."""
    if len(string.encode(errors="replace")) < _MIN_TEXT_BYTES or is_identifier(string):
        return ""
    if string.startswith(("{'", '{"', "[{", '["', "['", "[[")):  # Tables often hold their metadata as JSON.
        try:
            return "".join(text_in(inner) for _, inner in strings_in(json.loads(string)))
        except (ValueError, RecursionError):
            return ""
    start = string[:_JUDGED_CHARACTERS]
    digits = sum(map(start.count, "0123456789"))
    if digits > _MAX_DIGIT_SHARE * len(start) or encoded_length(start) > len(start) / 2:
        return ""
    return _TAG.sub("", string)


def are_turns(value: Any) -> bool:
    """Says whether `value` is a conversation in the form of ShareGPT or OpenAI, going by its first item."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = {str(key).strip().lower() for key in value[0]}
    return {"from", "value"} <= keys or ("role" in keys and not keys.isdisjoint(_TURN_CONTENT_FIELDS))


def strings_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Yields each string with the path that would read it."""
    if isinstance(value, str):
        yield path, value
    elif len(path) > _MAX_NESTING:
        return
    elif are_turns(value):
        for turn in value:
            for _, string in strings_in(turn, path):
                yield path, string  # A conversation is read whole, so its strings share its path.
    elif isinstance(value, list):
        # Without a second part, the path would name a list of turns.
        inner = (*path, EVERY) if len(path) == 1 else path
        for item in value:
            yield from strings_in(item, path if isinstance(item, dict) else inner)
    elif isinstance(value, dict):
        has_ids = len(value) > _MAX_NAMED_KEYS or all(_ID_KEY.fullmatch(str(key)) for key in value)
        for key, item in value.items():
            yield from strings_in(item, (*path, EVERY if has_ids else str(key)))


def values_at(record: Any, path: Path) -> list[Any]:
    """Returns every value that `path` leads to. Some items of a list may lack a field, but not all."""
    values = [record]
    for name in path:
        if name == EVERY:
            values = [item for value in values for item in _values_of(value)]
            continue
        objects = [item for value in values for item in _flattened(value) if isinstance(item, dict)]
        fields = [field_of(item, name, required=False) for item in objects]
        values = [value for value in fields if value is not None]
        if objects and not values and not any(name in item for item in objects):
            raise BadRecordError(f"the field {'.'.join(path)!r} is missing")
    return values


def _values_of(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else [value]


def _flattened(value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    return [item for inner in value for item in _flattened(inner)]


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


def prompt_completion_field(url: str, names: Sequence[str]) -> str | None:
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


def no_text_field_error(place: str, record: dict[str, Any], text_field: str | None, remedy: str = "") -> BadInputError:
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
        yield from passages(texts, counter, number)
    elif _has_a_target(document):
        yield document
    else:
        counter.skipped[WITHOUT_AN_ANSWER] += 1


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
