"""Reads the `conversations.json` that ChatGPT or Claude gives a person who exports their data.

Each application has a layout of its own, which is turned into a list of turns here. Only what the person and the
assistant wrote to each other is kept. Messages of tools, attachments and abandoned edits are counted as left out.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from .conversations import listed_turns
from .documents import BadRecordError, SkipCounter, Turn, field_of, text_of

EXPORTS = {"mapping": "current_node", "chat_messages": "uuid"}
"""For ChatGPT and for Claude: the field that holds the messages, and a second field that tells such a record."""

_NOT_SPOKEN = "messages of tools, pictures and attachments"


def export_field(names: Sequence[str]) -> str | None:
    """Returns the field that holds the messages, if a record with these field names is an export."""
    for field, second_field in EXPORTS.items():
        if field in names and second_field in names:
            return field
    return None


def exported_turns(record: Any, field: str, counter: SkipCounter) -> list[Turn]:
    try:
        if field == "mapping":
            return _chatgpt_turns(field_of(record, field), field_of(record, "current_node"), counter)
        return _claude_turns(field_of(record, field), counter)
    except (AttributeError, KeyError, TypeError):
        raise BadRecordError(f"{field!r} is not laid out as in a chat application's export") from None


def _chatgpt_turns(nodes: dict[str, Any], last_id: str | None, counter: SkipCounter) -> list[Turn]:
    """Edits and regenerated answers make a tree. The conversation is the path from its root to the last node."""
    unvisited = dict(nodes)
    messages = []
    node_id = last_id
    while node_id is not None:
        node = unvisited.pop(node_id)
        if node.get("message"):
            messages.append(node["message"])
        node_id = node.get("parent")
    abandoned = sum(1 for node in unvisited.values() if node.get("message"))
    if abandoned:
        counter.skipped["messages that were edited or regenerated"] += abandoned

    turns = []
    for message in reversed(messages):
        role = message["author"]["role"]
        parts = message["content"].get("parts")
        texts = [part for part in parts or () if isinstance(part, str)]
        # A message with another recipient than "all" is a call of a tool.
        is_spoken = role in ("system", "user", "assistant") and (message.get("recipient") or "all") == "all"
        if not is_spoken or texts != parts:
            counter.skipped[_NOT_SPOKEN] += 1
        if is_spoken:
            turns.append(Turn(role, "\n".join(texts)))
    return _merge_same_roles(turns)


def _claude_turns(messages: list[Any], counter: SkipCounter) -> list[Turn]:
    if not any("sender" in message for message in messages):  # Some data sets use the same field for ordinary turns.
        return listed_turns(messages)
    turns = []
    for message in messages:
        blocks = message.get("content") or ()
        texts = [text_of(block["text"]) for block in blocks if block["type"] == "text"]
        if len(texts) < len(blocks) or message.get("attachments") or message.get("files"):
            counter.skipped[_NOT_SPOKEN] += 1
        role = "user" if message["sender"] == "human" else text_of(message["sender"])
        turns.append(Turn(role, "\n\n".join(texts) or text_of(message.get("text"))))
    return _merge_same_roles(turns)


def _merge_same_roles(turns: Iterable[Turn]) -> list[Turn]:
    """Joins an answer that a tool's call had cut in two, since many templates refuse two turns of one role."""
    joined: list[Turn] = []
    for turn in turns:
        if not turn.content.strip():
            continue
        if joined and joined[-1].role == turn.role:
            previous = joined.pop()
            turn = Turn(turn.role, f"{previous.content}\n\n{turn.content}")
        joined.append(turn)
    return joined
