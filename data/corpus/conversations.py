"""Reads a conversation in the forms of OpenAI, ShareGPT, Alpaca and TRL, or from an application's export.

Chat data sets spell the same things in many ways: roles, system prompts, reasoning, tools, and which turns to train on.
All become a `Conversation` in the form that chat templates expect. A record that fits no form raises `BadRecordError`.

Of the `conversations.json` that ChatGPT or Claude exports, only what the person and the assistant wrote to each other
is kept. Messages of tools, attachments and abandoned edits are counted as left out.
"""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from .documents import BadRecordError, Conversation, SkipCounter, Turn, field_of, text_of

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
SIDE_FIELDS = ("system", "system_prompt", "history", "tools", "functions", *REASONING_NAMES)
"""Fields that a record may have beside its turns, and that belong to the conversation."""

_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_WEIGHT_NAMES = ("weight", "loss", "train", "training")
"""Fields of a turn that say whether it is trained on."""
_TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
_WEIGHTS_BY_SPELLING = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def instruction_turns(record: Any) -> list[Turn]:
    """Reads Alpaca's form: an instruction, an optional input and an output."""
    instruction = text_of(field_of(record, "instruction"))
    context = text_of(field_of(record, "input", required=False))
    prompt = "\n\n".join(filter(None, (instruction, context)))
    return [Turn("user", prompt), Turn("assistant", text_of(field_of(record, "output")))]


def pair_turns(prompt: Any, completion: Any) -> list[Turn]:
    """Reads TRL's form. Only the completion is trained on, also where the prompt has earlier answers."""
    asked = listed_turns(prompt) if isinstance(prompt, list) else [Turn("user", text_of(prompt))]
    answer = listed_turns(completion) if isinstance(completion, list) else [Turn("assistant", text_of(completion))]
    first_role = next((turn.role for turn in answer if turn.role != "system"), None)
    if first_role == "user":
        # Some data sets repeat the prompt at the start of each answer, or have all of the conversation there.
        if answer[: len(asked)] == asked:
            answer = answer[len(asked) :]
        elif _contains_all(answer, asked):
            return answer
        else:
            raise BadRecordError("the completion starts with another question than the prompt's")
    context = [turn._replace(trained=False) if turn.role == "assistant" else turn for turn in asked]
    return context + answer


def _contains_all(turns: list[Turn], quoted: list[Turn]) -> bool:
    return all(any(quote.content.strip() in turn.content for turn in turns) for quote in quoted)


def listed_turns(turns: list[Any]) -> list[Turn]:
    return list(map(_turn, turns))


def conversation_of(record: Any, turns: list[Turn], number: int, counter: SkipCounter) -> Conversation:
    """Makes a conversation of `turns` and what the record has beside them: system prompt, history, reasoning, tools."""
    system_turns = turns[:1] if turns and turns[0].role == "system" else []
    later_turns = turns[len(system_turns) :]
    system = text_of(_first_field(record, "system", "system_prompt"))
    if system and not system_turns:
        system_turns = [Turn("system", system)]
    elif system and system != system_turns[0].content:
        counter.skipped["second system prompts"] += 1
    turns = [*system_turns, *_history(_first_field(record, "history")), *later_turns]

    reasoning = _first_field(record, *REASONING_NAMES)
    if reasoning:
        if isinstance(reasoning, str) and turns and turns[-1].role == "assistant" and not turns[-1].reasoning:
            turns[-1] = turns[-1]._replace(reasoning=reasoning)
        else:
            counter.skipped["reasoning that belongs to no turn"] += 1

    tools = _as_list(_first_field(record, "tools", "functions"), "tools")
    return Conversation(tuple(turns), number, tuple(map(_as_function, tools)))


def _first_field(record: Any, *names: str) -> Any:
    """Returns the first of these fields that is not empty, or None."""
    for name in names:
        if value := field_of(record, name, required=False):
            return value
    return None


def without_nulls_in_tools(value: Any, *, in_tool: bool = False) -> Any:
    """Undoes what Parquet and Arrow do to tools and calls: each gets the parameters of all the others, as nulls."""
    if isinstance(value, list):
        return [without_nulls_in_tools(item, in_tool=in_tool) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_nulls_in_tools(item, in_tool=in_tool or key.strip().lower() in _TOOL_FIELDS)
        for key, item in value.items()
        if item is not None or not in_tool
    }


def _history(history: Any) -> list[Turn]:
    """Each earlier exchange is a pair of texts, or its turns are listed."""
    turns = []
    for entry in _as_list(history, "history"):
        if isinstance(entry, list) and len(entry) == 2:
            turns += [Turn("user", text_of(entry[0])), Turn("assistant", text_of(entry[1]))]
        else:
            turns.append(_turn(entry))
    return turns


def _turn(turn: Any) -> Turn:
    if isinstance(turn, dict) and turn.get("from"):  # ShareGPT
        role_key, content_key = "from", "value"
    else:
        role_key, content_key = "role", "content"
    role = unicodedata.normalize("NFKC", text_of(field_of(turn, role_key))).lower().strip().rstrip(".:")

    # Parquet and Arrow give every turn the fields of all, with nulls for those that it lacks.
    other = {
        key: value
        for key, value in turn.items()
        if value is not None and key.strip().lower() not in (role_key, content_key)
    }
    # Each field that is understood is taken out of `other`. The rest are left for the chat template.
    calls = []
    for name in ("tool_calls", "function_call"):
        calls += _as_list(other.pop(name, None), name)
    content = text_of_parts(field_of(turn, content_key, required=not calls))
    if role in ("function_call", "tool_call"):
        calls += _as_list(content, "the call")
        content = ""

    reasoning = ""
    for name in REASONING_NAMES:
        if name in other:
            text = text_of(other.pop(name))
            reasoning = reasoning or text

    weights = [_weight(other.pop(name)) for name in _WEIGHT_NAMES if name in other]
    role = _ROLE_ALIASES.get(role, role)
    trained = all(weights) or role != "assistant"
    return Turn(role, content, trained, reasoning, tuple(map(_as_function, calls)), other)


def _weight(value: Any) -> Any:
    weight = _WEIGHTS_BY_SPELLING.get(str(value).lower(), value)
    if weight not in (0, 1):
        raise BadRecordError(f"a turn has the weight {weight!r:.40}, and only 0 and 1 are supported")
    return weight


def text_of_parts(content: Any) -> str:
    """A turn's content is a string, or a list of parts such as {"type": "text", "text": "Hi"}."""
    if not isinstance(content, list):
        return text_of(content)
    if any(isinstance(part, dict) and part.get("text") is None for part in content):
        raise BadRecordError("a turn has a part that is not text")
    return "".join(text_of(part["text"] if isinstance(part, dict) else part) for part in content)


def _as_list(value: Any, name: str) -> list[Any]:
    """A list may come as itself, as its only item, or as the JSON text of either."""
    if isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadRecordError(f"{name} is text that is not valid JSON") from None
    if isinstance(value, list):
        return value
    return [value] if value else []


def _as_function(entry: Any) -> dict[str, Any]:
    """Gives a tool, or a call of one, the form that chat templates expect."""
    if not isinstance(entry, dict):
        raise BadRecordError(f"expected a tool or a call as an object, not {type(entry).__name__}")
    entry = {key: value for key, value in entry.items() if value is not None}
    if "function" not in entry:
        entry = {"type": "function", "function": entry}
    if not text_of(field_of(entry["function"], "name")):
        raise BadRecordError("a tool or a call has no name")
    return dict(entry)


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
