"""The `conversations.json` that ChatGPT or Claude gives a person who exports their data."""

from collections.abc import Iterable, Sequence
from typing import Any

from .conversations import listed_turns
from .documents import BadRecordError, SkipCounter, Turn, field_of, text_of

EXPORTS = {"mapping": "current_node", "chat_messages": "uuid"}
"""The field that holds each application's messages, and another by which its records are known."""

_NOT_SPOKEN = "messages of tools, pictures and attachments"


def export_field(names: Sequence[str]) -> str | None:
    return next((field for field, other in EXPORTS.items() if field in names and other in names), None)


def exported_turns(record: Any, field: str, counter: SkipCounter) -> list[Turn]:
    try:
        if field == "mapping":
            return _chatgpt_turns(field_of(record, field), field_of(record, "current_node"), counter)
        return _claude_turns(field_of(record, field), counter)
    except (AttributeError, KeyError, TypeError):
        raise BadRecordError(f"{field!r} is not laid out as in a chat application's export") from None


def _chatgpt_turns(nodes: dict[str, Any], last: str | None, counter: SkipCounter) -> list[Turn]:
    """Edits and regenerated answers make a tree. The conversation is the way from its root to the last node."""
    rest, messages = dict(nodes), []
    while last is not None:
        node = rest.pop(last)
        if node.get("message"):
            messages.append(node["message"])
        last = node.get("parent")
    if abandoned := sum(1 for node in rest.values() if node.get("message")):
        counter.skipped["messages that were edited or regenerated"] += abandoned
    turns = []
    for message in reversed(messages):
        role, parts = message["author"]["role"], message["content"].get("parts")
        texts = [part for part in parts or () if isinstance(part, str)]
        is_spoken = role in ("system", "user", "assistant") and (message.get("recipient") or "all") == "all"
        if not is_spoken or texts != parts:
            counter.skipped[_NOT_SPOKEN] += 1
        if is_spoken:
            turns.append(Turn(role, "\n".join(texts)))
    return _alternating(turns)


def _claude_turns(messages: list[Any], counter: SkipCounter) -> list[Turn]:
    if not any("sender" in message for message in messages):
        return listed_turns(messages)
    turns = []
    for message in messages:
        blocks = message.get("content") or ()
        texts = [text_of(block["text"]) for block in blocks if block["type"] == "text"]
        if len(texts) < len(blocks) or message.get("attachments") or message.get("files"):
            counter.skipped[_NOT_SPOKEN] += 1
        role = "user" if message["sender"] == "human" else text_of(message["sender"])
        turns.append(Turn(role, "\n\n".join(texts) or text_of(message.get("text"))))
    return _alternating(turns)


def _alternating(turns: Iterable[Turn]) -> list[Turn]:
    """Joins an answer that a tool's call had cut in two, since many templates refuse two turns of one role."""
    joined: list[Turn] = []
    for turn in turns:
        if not turn.content.strip():
            continue
        if joined and joined[-1].role == turn.role:
            turn = Turn(turn.role, f"{joined.pop().content}\n\n{turn.content}")
        joined.append(turn)
    return joined
