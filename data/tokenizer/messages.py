"""Puts a conversation in the form that a given chat template reads, and counts what that template leaves out."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..corpus.conversations import REASONING_NAMES
from ..corpus.documents import BadRecordError, Conversation, Turn
from .templates import Message, apply_template, template_of
from .tokenizer import Tokenizer

NOT_SPECIAL = "\ud802"
"""This stands inside text that spells a special token, until the template's own tokens are found."""

# An assistant writes these itself, so in its turns they are the tokens that they spell.
_ASSISTANTS_OWN = re.compile("think|thought|reason|tool_call", re.IGNORECASE)
_ENDING_CHARACTERS = 24


Call = dict[str, Any]


class Applied(NamedTuple):
    messages: list[Message]
    tools: list[Any]
    text: str


def applied(tokenizer: Tokenizer, conversation: Conversation, *, prompts: bool = False) -> Applied:
    """Some templates want a call's arguments as an object and some as JSON text, so both are tried."""

    template = template_of(tokenizer, conversation.tools)

    def attempt(change: Callable[[Call], Call]) -> Applied:
        messages = [_message(tokenizer, template, turn, change) for turn in conversation.turns]
        tools = _defused(list(conversation.tools), special_pattern(tokenizer))
        return Applied(messages, tools, apply_template(tokenizer, messages, tools, prompts=prompts))

    arguments = [call["function"].get("arguments") for turn in conversation.turns for call in turn.tool_calls]
    if not any(arguments):
        return attempt(dict)
    with suppress(BadRecordError):
        result = attempt(dict)
        # Text that is quoted again, or an object that is printed as Python would, is no JSON that a tool could read.
        wrong = (json.dumps(it, ensure_ascii=False) if isinstance(it, str) else repr(it) for it in arguments if it)
        if not any(text in result.text for text in wrong) and result.text != attempt(_emptied).text:
            return result
    return attempt(_converted)


def left_out(tokenizer: Tokenizer, conversation: Conversation, text: str) -> Iterator[str]:
    """Names each part of the conversation that is not in its rendered `text`."""
    text, template = text.replace(NOT_SPECIAL, ""), template_of(tokenizer, conversation.tools)

    def lacks(part: str) -> bool:
        ending = part.strip()[-_ENDING_CHARACTERS:].rpartition(">")[2].strip()  # A template may act on a tag.
        return ending not in text and json.dumps(ending, ensure_ascii=False)[1:-1] not in text

    lost = ["lists of tools"] * any(lacks(tool["function"]["name"]) for tool in conversation.tools)
    for turn in conversation.turns:
        thought, closed, _ = turn.content.partition("</think>")
        lost += ["system prompts" if turn.role == "system" else "texts of turns"] * lacks(turn.content)
        lost += ["passages of reasoning"] * (lacks(turn.reasoning) or (bool(closed) and lacks(thought)))
        lost += ["tool calls"] * sum(lacks(call["function"]["name"]) for call in turn.tool_calls)
        names = (name for call in turn.tool_calls for name in _names_in(call["function"].get("arguments")))
        lost += ["arguments of tool calls"] * sum(map(lacks, names))
        lost += ["other fields of turns"] * sum(name not in template for name in turn.other if name != "tool_call_id")
    return (f"{what} that the chat template does not show" for what in lost)


@lru_cache(maxsize=8)
def special_pattern(tokenizer: Tokenizer, *, in_answers: bool = False) -> re.Pattern[str]:
    names = [name for name in tokenizer.special_tokens if not (in_answers and _ASSISTANTS_OWN.search(name))]
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def _message(tokenizer: Tokenizer, template: str, turn: Turn, change: Callable[[Call], Call]) -> Message:
    message = {"role": turn.role, "content": turn.content, **turn.other}
    if turn.reasoning:
        message |= dict.fromkeys(REASONING_NAMES, turn.reasoning)
    if turn.tool_calls and "tool_calls" in template:
        message["tool_calls"] = list(map(change, turn.tool_calls))
    elif turn.tool_calls:
        # The template has no place for a call, so it becomes a line of the assistant's text.
        calls = (_converted(it) if isinstance(it["function"].get("arguments"), str) else it for it in turn.tool_calls)
        lines = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        message["content"] = "\n".join(filter(None, (turn.content, *lines)))
    result: Message = _defused(message, special_pattern(tokenizer, in_answers=turn.role == "assistant"))
    return result


def _emptied(call: Call) -> Call:
    empty = "{}" if isinstance(call["function"].get("arguments"), str) else {}
    return call | {"function": call["function"] | {"arguments": empty}}


def _converted(call: Call) -> Call:
    """Turns arguments that are JSON text into an object, and the other way round."""
    arguments = call["function"].get("arguments", {})
    try:
        other = (
            json.loads(arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
    except (ValueError, TypeError, RecursionError):
        raise BadRecordError("the arguments of a tool call are not valid JSON") from None
    return call | {"function": call["function"] | {"arguments": other}}


def _names_in(arguments: Any) -> list[str]:
    with suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return [name for name in arguments if name.isascii()] if isinstance(arguments, dict) else []


def _defused(value: Any, special: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return special.sub(lambda match: NOT_SPECIAL.join(match[0]), value)
    if isinstance(value, dict):
        return {_defused(key, special): _defused(child, special) for key, child in value.items()}
    return [_defused(child, special) for child in value] if isinstance(value, list) else value
