"""Reads a conversation from a record, in the forms of OpenAI, ShareGPT, Alpaca and TRL."""

import json
import unicodedata
from typing import Any

from .documents import BadRecordError, Conversation, SkipCounter, Turn, field_of, text_of

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")
SIDE_FIELDS = ("system", "system_prompt", "history", "tools", "functions", *REASONING_NAMES)
"""A record may have these beside its turns."""

_ROLES = dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call", "tool_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool") | {"human": "user"}
_WEIGHT_NAMES = ("weight", "loss", "train", "training")
_TOOL_FIELDS = ("tools", "functions", "tool_calls", "function_call")
_AS_TEXT = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def instruction_turns(record: Any) -> list[Turn]:
    asked = (text_of(field_of(record, "instruction")), text_of(field_of(record, "input", required=False)))
    return [Turn("user", "\n\n".join(filter(None, asked))), Turn("assistant", text_of(field_of(record, "output")))]


def pair_turns(prompt: Any, completion: Any) -> list[Turn]:
    """Only the completion is trained on, also where the prompt has earlier answers."""
    asked, answer = (
        listed_turns(value) if isinstance(value, list) else [Turn(role, text_of(value))]
        for value, role in ((prompt, "user"), (completion, "assistant"))
    )
    # Some data sets repeat the prompt at the start of each answer, or have all of the conversation there.
    if next((turn.role for turn in answer if turn.role != "system"), None) == "user":
        if answer[: len(asked)] != asked:
            if not all(any(turn.content.strip() in it.content for it in answer) for turn in asked):
                raise BadRecordError("the completion starts with another question than the prompt's")
            return answer
        answer = answer[len(asked) :]
    return [turn._replace(trained=False) if turn.role == "assistant" else turn for turn in asked] + answer


def listed_turns(turns: list[Any]) -> list[Turn]:
    return list(map(_turn, turns))


def conversation_of(record: Any, turns: list[Turn], number: int, counter: SkipCounter) -> Conversation:
    """Adds what the record has beside its turns."""

    def side(*names: str) -> Any:
        return next(filter(None, (field_of(record, name, required=False) for name in names)), None)

    opening = turns[:1] if turns and turns[0].role == "system" else []
    if (system := text_of(side("system", "system_prompt"))) and not opening:
        turns = [*(opening := [Turn("system", system)]), *turns]
    elif system and system != opening[0].content:
        counter.skipped["second system prompts"] += 1
    turns = [*opening, *_history(side("history")), *turns[len(opening) :]]
    if reasoning := side(*REASONING_NAMES):
        if isinstance(reasoning, str) and turns and turns[-1].role == "assistant" and not turns[-1].reasoning:
            turns[-1] = turns[-1]._replace(reasoning=reasoning)
        else:
            counter.skipped["reasoning that belongs to no turn"] += 1
    return Conversation(tuple(turns), number, tuple(map(_as_function, _objects(side("tools", "functions"), "tools"))))


def without_nulls_in_tools(value: Any, *, in_tool: bool = False) -> Any:
    """A table gives each tool and each call the parameters of all the others, with null for a value."""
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
    for entry in _objects(history, "history"):
        if isinstance(entry, list) and len(entry) == 2:
            turns += [Turn("user", text_of(entry[0])), Turn("assistant", text_of(entry[1]))]
        else:
            turns.append(_turn(entry))
    return turns


def _turn(turn: Any) -> Turn:
    role_key, content_key = ("from", "value") if isinstance(turn, dict) and turn.get("from") else ("role", "content")
    role = unicodedata.normalize("NFKC", text_of(field_of(turn, role_key))).lower().strip().rstrip(".:")
    # A table gives every turn the fields of all, with nulls for those that it lacks.
    rest = {key: value for key, value in turn.items() if value is not None}
    rest = {key: value for key, value in rest.items() if key.strip().lower() not in (role_key, content_key)}
    calls = [call for name in ("tool_calls", "function_call") for call in _objects(rest.pop(name, None), name)]
    content = text_of_parts(field_of(turn, content_key, required=not calls))
    if role in ("function_call", "tool_call"):
        calls, content = calls + _objects(content, "the call"), ""
    reasoning = [text_of(rest.pop(name)) for name in REASONING_NAMES if name in rest]
    weights = [_AS_TEXT.get(str(it := rest.pop(name)).lower(), it) for name in _WEIGHT_NAMES if name in rest]
    if strange := [weight for weight in weights if weight not in (0, 1)]:
        raise BadRecordError(f"a turn has the weight {strange[0]!r:.40}, and only 0 and 1 are supported")
    role = _ROLES.get(role, role)
    trained = all(weights) or role != "assistant"
    return Turn(role, content, trained, next(filter(None, reasoning), ""), tuple(map(_as_function, calls)), rest)


def text_of_parts(content: Any) -> str:
    if not isinstance(content, list):
        return text_of(content)
    if any(isinstance(part, dict) and part.get("text") is None for part in content):
        raise BadRecordError("a turn has a part that is not text")
    return "".join(text_of(part["text"] if isinstance(part, dict) else part) for part in content)


def _objects(value: Any, name: str) -> list[Any]:
    """A list may come as itself, as its only item, or as the JSON text of either."""
    try:
        value = json.loads(value) if isinstance(value, str) and value.strip() else value
    except (ValueError, RecursionError):
        raise BadRecordError(f"{name} is text that is not valid JSON") from None
    return value if isinstance(value, list) else [value] if value else []


def _as_function(entry: Any) -> dict[str, Any]:
    """Gives a tool, or a call of one, the form that chat templates expect."""
    if not isinstance(entry, dict):
        raise BadRecordError(f"expected a tool or a call as an object, not {type(entry).__name__}")
    entry = {key: value for key, value in entry.items() if value is not None}
    entry = entry if "function" in entry else {"type": "function", "function": entry}
    if not text_of(field_of(entry["function"], "name")):
        raise BadRecordError("a tool or a call has no name")
    return dict(entry)
