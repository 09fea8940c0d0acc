"""Renders a conversation to tokens, and marks those of the assistant as the targets."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from functools import lru_cache
from typing import NamedTuple, NoReturn

import numpy as np
from jinja2 import Template, TemplateSyntaxError
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from numpy.typing import NDArray

from ...core.errors import BadInputError
from ..corpus.documents import BadRecordError, Turn
from .tokenizer import Ids, Tokenizer

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ '' if loop.last and not add_generation_prompt else '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)

# Readers refuse lone surrogates, so these marks cannot come from the data.
_OPEN, _CLOSE, _NOT_SPECIAL = "\ud800", "\ud801", "\ud802"

# Some templates print the date, and the tokens must not depend on it. This is Llama's own default.
_TODAY = date(2024, 7, 26)


class Stretch(NamedTuple):
    """Rendered text, up to and with the next special token."""

    text: str
    answers: list[tuple[int, int]]
    """The ranges of `text` that the assistant wrote."""
    special: int

    @property
    def ends_answer(self) -> bool:
        return bool(self.answers) and not self.text[self.answers[-1][1] :].strip()


def render(tokenizer: Tokenizer, turns: Sequence[Turn]) -> list[Stretch]:
    specials = tokenizer.special_tokens
    special = _pattern(tuple(specials))
    try:
        rendered = _template(tokenizer.record.chat_template or PLAIN_TEMPLATE).render(
            messages=[{"role": _defused(turn.role, special), "content": _marked(turn, special)} for turn in turns],
            add_generation_prompt=False,
            tools=None,
            documents=None,
            bos_token=tokenizer.record.begin_of_text or "",
            eos_token=next((name for name, token in specials.items() if token == tokenizer.end_of_text), ""),
        )
    except (TemplateSyntaxError, SecurityError) as error:
        raise BadInputError(
            f"The tokenizer's chat template is {'unsafe' if isinstance(error, SecurityError) else 'invalid'}: {error}",
            "Correct chat_template.jinja in a local copy of the tokenizer.",
        ) from None
    except Exception as error:  # a template can raise anything
        raise BadRecordError(f"the chat template refuses this conversation ({error})") from None
    parts = special.split(rendered)
    tokens = [*(specials[name] for name in parts[1::2]), tokenizer.end_of_text]
    stretches = [Stretch(*_unmarked(text), token) for text, token in zip(parts[::2], tokens, strict=True)]
    if not any(stretch.answers for stretch in stretches):
        raise BadRecordError("the chat template leaves out the assistant's text, or rewrites it")
    has_its_end = not stretches[-1].text and stretches[-2].special == tokenizer.end_of_text
    return stretches[:-1] if has_its_end else stretches


def encode(tokenizer: Tokenizer, conversations: Sequence[list[Stretch]]) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
    """The ids of each, and which of them are targets."""
    located = iter(tokenizer.encode_with_offsets([it.text for stretches in conversations for it in stretches]))
    for stretches in conversations:
        ids: list[int] = []
        targets: list[bool] = []
        for stretch in stretches:
            stretch_ids, offsets = next(located)
            ids += [*stretch_ids, stretch.special]
            # The token that closes an answer is a target too, so that the model learns to stop.
            targets += [*_in_answers(offsets, stretch.answers), stretch.ends_answer]
        yield np.array(ids, np.uint32), np.array(targets, bool)


def _in_answers(offsets: list[tuple[int, int]], answers: list[tuple[int, int]]) -> list[bool]:
    """A token that holds any of an answer is a target. The first bytes of a character may have an empty range."""
    if not answers or not offsets:
        return [False] * len(offsets)
    (starts, ends), (opens, closes) = np.array(offsets).T, np.array(answers).T
    opened = np.searchsorted(opens, np.maximum(ends, starts + 1), side="left")
    overlaps: list[bool] = (opened > np.searchsorted(closes, starts, side="right")).tolist()
    return overlaps


def _defused(text: str, special: re.Pattern[str]) -> str:
    return special.sub(lambda match: _NOT_SPECIAL.join(match[0]), text)


def _marked(turn: Turn, special: re.Pattern[str]) -> str:
    content = _defused(turn.content, special)
    if turn.role != "assistant" or not (core := content.strip()):
        return content
    # The marks go inside the white space, which a template may trim.
    return content.replace(core, _OPEN + core + _CLOSE, 1)


def _unmarked(stretch: str) -> tuple[str, list[tuple[int, int]]]:
    """The text without marks, and the range of each answer in it."""
    text, answers = "", []
    start = 0  # a template that cuts the reasoning off an answer takes the opening mark with it
    for part in re.split(f"([{_OPEN}{_CLOSE}])", stretch.replace(_NOT_SPECIAL, "")):
        if part == _CLOSE:
            answers.append((start, len(text)))
        if part in (_OPEN, _CLOSE):
            start = len(text)
        else:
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
    return environment.from_string(source, globals={"raise_exception": refuse, "strftime_now": _TODAY.strftime})
