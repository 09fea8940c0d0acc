"""Puts a conversation in the form that a given chat template reads, and counts what that template leaves out.

Templates differ in how they want tool calls and reasoning, and drop in silence what they do not know. So the forms are
tried, and the rendered text is searched for each part of the conversation. Text that spells a special token is
escaped first, so that a user's message cannot forge a turn.
"""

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
# Only this much of a text's end is searched for, since a template may trim or rewrite the rest.
_ENDING_CHARACTERS = 24


Call = dict[str, Any]


class Applied(NamedTuple):
    """A conversation as the template was given it, and the text that resulted."""

    messages: list[Message]
    tools: list[Any]
    text: str


def applied(tokenizer: Tokenizer, conversation: Conversation, *, prompts: bool = False) -> Applied:
    """Applies the template. Some want a tool call's arguments as an object and some as JSON text, so both are tried."""
    template = template_of(tokenizer, conversation.tools)

    def attempt(change: Callable[[Call], Call]) -> Applied:
        messages = [_message(tokenizer, template, turn, change) for turn in conversation.turns]
        tools = _escaped(list(conversation.tools), special_token_pattern(tokenizer))
        return Applied(messages, tools, apply_template(tokenizer, messages, tools, prompts=prompts))

    arguments = [call["function"].get("arguments") for turn in conversation.turns for call in turn.tool_calls]
    if not any(arguments):
        return attempt(dict)
    with suppress(BadRecordError):
        result = attempt(dict)
        is_garbled = any(_garbled(given) in result.text for given in arguments if given)
        if not is_garbled and result.text != attempt(_emptied).text:
            return result
    return attempt(_converted)


def _garbled(arguments: Any) -> str:
    """How arguments read in a template that wants the other form: quoted again, or printed as Python would."""
    if isinstance(arguments, str):
        return json.dumps(arguments, ensure_ascii=False)
    return repr(arguments)


def left_out(tokenizer: Tokenizer, conversation: Conversation, text: str) -> Iterator[str]:
    """Names each part of the conversation that is not in its rendered `text`."""
    text = text.replace(NOT_SPECIAL, "")
    template = template_of(tokenizer, conversation.tools)

    def lacks(part: str) -> bool:
        ending = part.strip()[-_ENDING_CHARACTERS:].rpartition(">")[2].strip()  # A template may act on a tag.
        return ending not in text and json.dumps(ending, ensure_ascii=False)[1:-1] not in text

    lost = []
    if any(lacks(tool["function"]["name"]) for tool in conversation.tools):
        lost.append("lists of tools")
    for turn in conversation.turns:
        if lacks(turn.content):
            lost.append("system prompts" if turn.role == "system" else "texts of turns")
        thought, closing_tag, _ = turn.content.partition("</think>")
        if lacks(turn.reasoning) or (closing_tag and lacks(thought)):
            lost.append("passages of reasoning")
        functions = [call["function"] for call in turn.tool_calls]
        lost += ["tool calls" for function in functions if lacks(function["name"])]
        for function in functions:
            lost += ["arguments of tool calls" for name in _names_in(function.get("arguments")) if lacks(name)]
        lost += ["other fields of turns" for name in turn.other if name != "tool_call_id" and name not in template]
    return (f"{what} that the chat template does not show" for what in lost)


@lru_cache(maxsize=8)
def special_token_pattern(tokenizer: Tokenizer, *, in_answers: bool = False) -> re.Pattern[str]:
    """Matches the special tokens, longest first. With `in_answers`, it spares those that an assistant writes."""
    names = [name for name in tokenizer.special_tokens if not (in_answers and _ASSISTANTS_OWN.search(name))]
    pattern = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    return re.compile(pattern or "(?!)")  # That never matches.


def _message(tokenizer: Tokenizer, template: str, turn: Turn, change: Callable[[Call], Call]) -> Message:
    message = {"role": turn.role, "content": turn.content, **turn.other}
    if turn.reasoning:
        message |= dict.fromkeys(REASONING_NAMES, turn.reasoning)
    if turn.tool_calls and "tool_calls" in template:
        message["tool_calls"] = list(map(change, turn.tool_calls))
    elif turn.tool_calls:
        # The template has no place for a call, so it becomes a line of the assistant's text.
        lines = [turn.content] if turn.content else []
        for call in turn.tool_calls:
            parsed = _converted(call) if isinstance(call["function"].get("arguments"), str) else call
            lines.append(json.dumps(parsed["function"], ensure_ascii=False))
        message["content"] = "\n".join(lines)
    result: Message = _escaped(message, special_token_pattern(tokenizer, in_answers=turn.role == "assistant"))
    return result


def _emptied(call: Call) -> Call:
    empty = "{}" if isinstance(call["function"].get("arguments"), str) else {}
    return call | {"function": call["function"] | {"arguments": empty}}


def _converted(call: Call) -> Call:
    """Turns arguments that are JSON text into an object, and the other way round."""
    arguments = call["function"].get("arguments", {})
    try:
        if isinstance(arguments, str):
            other = json.loads(arguments or "{}")
        else:
            other = json.dumps(arguments, ensure_ascii=False)
    except (ValueError, TypeError, RecursionError):
        raise BadRecordError("the arguments of a tool call are not valid JSON") from None
    return call | {"function": call["function"] | {"arguments": other}}


def _names_in(arguments: Any) -> list[str]:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        return []
    return [name for name in arguments if name.isascii()]


def _escaped(value: Any, special: re.Pattern[str]) -> Any:
    """Breaks up each special token that is spelt anywhere in a JSON value, so that it stays text."""
    if isinstance(value, str):
        return special.sub(lambda match: NOT_SPECIAL.join(match[0]), value)
    if isinstance(value, dict):
        return {_escaped(key, special): _escaped(child, special) for key, child in value.items()}
    if isinstance(value, list):
        return [_escaped(child, special) for child in value]
    return value
