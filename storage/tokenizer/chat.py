"""Renders a conversation to tokens, and marks those of the assistant as the targets."""

import re
from functools import lru_cache
from typing import NoReturn

import numpy as np
from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from ..corpus.documents import BadRecordError, Conversation, Turn
from .tokenizer import Ids, Tokenizer

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ '' if loop.last and not add_generation_prompt else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)

# Readers refuse lone surrogates, so these marks cannot come from the data.
_OPEN, _CLOSE, _NOT_SPECIAL = "\ud800", "\ud801", "\ud802"


def encode_conversation(tokenizer: Tokenizer, conversation: Conversation) -> tuple[Ids, NDArray[np.bool_]]:
    specials = tokenizer.special_tokens
    special = _pattern(tuple(specials))
    messages = [{"role": turn.role, "content": _marked(turn, special)} for turn in conversation.turns]
    try:
        rendered = _template(tokenizer.record.chat_template or PLAIN_TEMPLATE).render(
            messages=messages,
            add_generation_prompt=False,
            bos_token=tokenizer.record.begin_of_text or "",
            eos_token=next((name for name, token in specials.items() if token == tokenizer.end_of_text), ""),
        )
    except Exception as error:  # a template can raise anything
        raise BadRecordError(f"the chat template refuses this conversation ({error})") from None

    ids: list[int] = []
    targets: list[bool] = []
    answer_just_ended = False
    for index, stretch in enumerate(special.split(rendered)):
        if index % 2:
            # The token that closes an answer is a target too, so that the model learns to stop.
            ids.append(specials[stretch])
            targets.append(answer_just_ended)
            answer_just_ended = False
        elif stretch:
            text, answers = _unmarked(stretch)
            stretch_ids, ends = tokenizer.encode_with_ends(text)
            ids += stretch_ids
            targets += [any(start < end <= stop for start, stop in answers) for end in ends]
            answer_just_ended = stretch.rstrip().endswith(_CLOSE)
    if ids[-1:] != [tokenizer.end_of_text]:
        ids.append(tokenizer.end_of_text)
        targets.append(answer_just_ended)
    return np.array(ids, np.uint32), np.array(targets, bool)


def _marked(turn: Turn, special: re.Pattern[str]) -> str:
    content = special.sub(lambda match: _NOT_SPECIAL.join(match[0]), turn.content)
    if turn.role != "assistant" or not (core := content.strip()):
        return content
    # The marks go inside the white space, which a template may trim.
    return content.replace(core, _OPEN + core + _CLOSE, 1)


def _unmarked(stretch: str) -> tuple[str, list[tuple[int, int]]]:
    """The text without marks, and the range of each answer in it."""
    text, answers = "", []
    for index, part in enumerate(re.split(f"[{_OPEN}{_CLOSE}]", stretch.replace(_NOT_SPECIAL, ""))):
        if index % 2:
            answers.append((len(text), len(text) + len(part)))
        text += part
    return text, answers


@lru_cache(maxsize=4)
def _pattern(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})")


@lru_cache(maxsize=4)
def _template(source: str) -> Template:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    # A template comes with a downloaded tokenizer, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    source = re.sub(
        r"\{%(-?)\s*(end)?generation\s*(-?)%\}",
        lambda tag: f"{{%{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}%}}",
        source,
    )
    return environment.from_string(source, globals={"raise_exception": refuse})
