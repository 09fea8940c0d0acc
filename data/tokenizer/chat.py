"""Renders a conversation to tokens. The targets are what the model has to write after each generation prompt."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..corpus.documents import BadRecordError, Conversation
from .encoder import PLACEHOLDER, placeholder_for
from .messages import NOT_SPECIAL, Applied, applied, left_out, special_pattern
from .templates import MARK, Message, apply_template, closing_token, shows_answers
from .tokenizer import Ids, Tokenizer

_ANSWER = "\ud801"
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")

Range = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    """Each special token is a placeholder here."""
    answers: list[Range]


def render(tokenizer: Tokenizer, conversation: Conversation, skipped: Counter[str]) -> Rendered:
    """The text ends with the end-of-text token. What the template leaves out is counted in `skipped`."""
    whole = applied(tokenizer, conversation)
    trained = [number for number, turn in enumerate(conversation.turns) if turn.role == "assistant" and turn.trained]
    found = dict(_answers(tokenizer, whole))
    text, answers = whole.text, [found[number] for number in trained if number in found]
    if not (answers and shows_answers(tokenizer)):
        raise BadRecordError("the chat template leaves out the assistant's text")
    end, closing = tokenizer.name_of(tokenizer.end_of_text), closing_token(tokenizer)
    text += end * (not text.rstrip().endswith(end))
    start, stop = answers[-1]
    if text[stop:].strip() == end and not (closing and text[:stop].endswith(closing)):
        answers[-1] = start, len(text)  # Nothing else would teach the model to stop.
    skipped.update(left_out(tokenizer, conversation, text))
    return _with_placeholders(tokenizer, text, answers)


def encode(tokenizer: Tokenizer, conversations: Sequence[Rendered]) -> Iterator[tuple[Ids, NDArray[np.bool_]]]:
    """The ids of each, and which of them are targets."""
    located = tokenizer.encode_with_offsets([rendered.text for rendered in conversations])
    for (ids, offsets), rendered in zip(located, conversations, strict=True):
        # A token that holds any of an answer is a target. The first bytes of a character may have an empty range.
        (starts, ends), (opens, closes) = np.array(offsets).T, np.array(rendered.answers).T
        opened = np.searchsorted(opens, np.maximum(ends, starts + 1), side="left")
        yield np.array(ids, np.uint32), opened > np.searchsorted(closes, starts, side="right")


def marked_ids(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Returns the ids of texts that are in a template already, so that each special token that they spell is one."""
    marked = [_with_placeholders(tokenizer, text, []).text for text in texts]
    return [ids for ids, _ in tokenizer.encode_with_offsets(marked)]


def prompt_ids(tokenizer: Tokenizer, conversation: Conversation) -> list[int]:
    """Returns the ids after which the model writes its next answer."""
    messages, tools, text = applied(tokenizer, conversation, prompts=True)
    text = _prompt(tokenizer, messages, tools, text)
    return tokenizer.encode_with_offsets([_with_placeholders(tokenizer, text, []).text])[0][0]


def _prompt(tokenizer: Tokenizer, messages: list[Message], tools: list[object], prompted: str) -> str:
    """Where the template has no generation prompt, that is whatever it puts before an assistant's text."""
    if prompted != apply_template(tokenizer, messages, tools):
        return prompted
    answered = apply_template(tokenizer, [*messages, {"role": "assistant", "content": _ANSWER}], tools)
    return answered.partition(_ANSWER)[0].rstrip(" ") if _ANSWER in answered else prompted


def _answers(tokenizer: Tokenizer, whole: Applied) -> Iterator[tuple[int, Range]]:
    """Yields the number and the range of each turn of the assistant.

    A template may rewrite earlier turns as later ones come. So the conversation up to a turn is compared with the whole
    one only from a mark on, which is in the latest message before that turn.
    """
    tools, messages = whole.tools, list(map(_marked, whole.messages))
    if (marked := apply_template(tokenizer, messages, tools)).replace(MARK, "") != whole.text:
        messages, marked = whole.messages, whole.text  # The template has acted on a mark.
    places = list(itertools.accumulate(map(len, marked.split(MARK)), initial=0))
    closing, stop = closing_token(tokenizer), 0
    for number, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        prompt = ""
        if before := messages[:number]:
            prompt = _prompt(tokenizer, before, tools, apply_template(tokenizer, before, tools, prompts=True))
        answered = marked if number + 1 == len(messages) else apply_template(tokenizer, messages[: number + 1], tools)
        place = places[min(prompt.count(MARK), len(places) - 2)]
        rest = whole.text[place:]
        prompt, answered = prompt.rpartition(MARK)[2], answered.rpartition(MARK)[2].rstrip()
        if not rest.startswith(
            opening := prompt
        ):  # It opens a passage of reasoning that the turn does not have, for example.
            prompt = _HALF_A_TAG.sub("", _common_start(rest, prompt))
        if (start := len(prompt)) < stop - place:  # The answer just before this one reads otherwise when it is last.
            start = stop - place
            start += len(_common_start(rest[start:], opening.rpartition(closing)[2])) if closing else 0
        if (end := _end_of_answer(rest, start, answered, closing)) > start:
            yield number, (place + start, stop := place + end)


def _end_of_answer(rest: str, start: int, answered: str, closing: str | None) -> int:
    """`answered` is how `rest` would read if this turn were the last."""
    if not rest.startswith(answered):
        if not closing or (at := rest.find(closing, start)) < 0:
            raise BadRecordError("the chat template rewrites an assistant's turn, and no token closes it")
        return at + len(closing)
    if closing and (at := answered.rfind(closing, start)) >= 0:
        return at + len(closing)
    if closing and start < len(answered) and rest[len(answered) :].lstrip().startswith(closing):
        return rest.index(closing, len(answered)) + len(closing)  # It is the token that opens the next turn.
    return len(answered)


def _common_start(one: str, other: str) -> str:
    return one[: sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, one, other)))]


def _marked(message: Message) -> Message:
    """The mark goes in the middle, since templates trim a text and look at its ends."""
    if message["role"] in ("assistant", "system") or not (core := message["content"].strip()):
        return message
    middle = message["content"].index(core) + len(core) // 2
    return message | {"content": message["content"][:middle] + MARK + message["content"][middle:]}


def _with_placeholders(tokenizer: Tokenizer, text: str, answers: list[Range]) -> Rendered:
    if PLACEHOLDER.search(text):
        raise BadRecordError("the text holds U+10FFFF, which is not a character")
    special, specials = special_pattern(tokenizer), tokenizer.special_tokens
    parts = [
        special.sub(lambda match: placeholder_for(specials[match[0]]), text[start:stop]).replace(NOT_SPECIAL, "")
        for start, stop in itertools.pairwise([0, *itertools.chain(*answers), len(text)])
    ]
    edges = list(itertools.accumulate(map(len, parts)))
    return Rendered("".join(parts), list(zip(edges[:-1:2], edges[1::2], strict=True)))
