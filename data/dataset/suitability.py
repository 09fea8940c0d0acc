"""Refuses a source that its tokenizer would spoil, judged by the first documents of a few files.

Either fault looks right in `milepost batch`, or is seen there only by someone who looks for it: text that is already
in the chat template has its turn markers spelt out, and text in a script that the tokenizer lacks becomes `<unk>`.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ...core.errors import BadInputError
from ..corpus.coverage import sample_files_by_size
from ..corpus.documents import Conversation, Passage, SkipCounter
from ..corpus.files import CorpusFile
from ..corpus.reading import read_file
from ..corpus.rules import Rules
from ..corpus.selection import Selection
from ..tokenizer.engines import PLACEHOLDER
from ..tokenizer.templates import turn_markers
from ..tokenizer.tokenizer import Tokenizer

MOST_UNKNOWN = 0.1
"""This share of the characters may be lost. T5's tokenizer, which has no braces, loses far less of source code."""

# A source is refused if more than this share of it has turn markers. Less may be text that only talks about them.
_MOST_MARKED = 0.5
_SAMPLE_CHARACTERS = 10_000  # from the start of each sampled file
_SHOWN_CHARACTERS = 10


class _Text(NamedTuple):
    text: str
    weight: float
    """The share of the source that it stands for."""
    is_conversation: bool


def require_tokenizer_suits(selection: Selection, tokenizer: Tokenizer) -> None:
    markers = turn_markers(tokenizer) if selection.source.special_tokens is None else []
    files = [file for file in selection.files if file.rules >= Rules.V3 and not file.holds_tokens]
    if not files or not (markers or tokenizer.unknown is not None):
        return
    texts = list(_sampled(files))
    _refuse_spelt_markers(selection.source.path, texts, markers)
    if tokenizer.unknown is not None:
        _refuse_unknown_text(selection.source.path, texts, tokenizer)


def _sampled(files: list[CorpusFile]) -> Iterator[_Text]:
    chosen = sample_files_by_size(files)
    total = max(1.0, sum(size for _, size in chosen))
    for file, size in chosen:
        start = _start_of(file)
        characters = max(1, sum(len(text) for text, _ in start))
        for text, is_conversation in start:
            yield _Text(text, size / total * len(text) / characters, is_conversation)


def _start_of(file: CorpusFile) -> list[tuple[str, bool]]:
    start = []
    left = _SAMPLE_CHARACTERS
    with suppress(BadInputError):  # What cannot be read is left for the reader to report, with its line.
        for item in read_file(file, SkipCounter(file.blob.url, skip_bad_records=True)):
            assert isinstance(item, Passage | Conversation)
            text = item.text if isinstance(item, Passage) else "\n".join(turn.content for turn in item.turns)
            start.append((text[:_SAMPLE_CHARACTERS], isinstance(item, Conversation)))
            left -= len(text)
            if left <= 0:
                break
    return start


def _refuse_spelt_markers(path: str, texts: list[_Text], markers: list[str]) -> None:
    plain = [sample for sample in texts if not sample.is_conversation]
    marked = [sample for sample in plain if any(marker in sample.text for marker in markers)]
    if sum(sample.weight for sample in marked) > _MOST_MARKED:
        marker = next(marker for marker in markers if marker in marked[0].text)
        raise BadInputError(
            f"Most of {path} is already in the tokenizer's chat template. Its markers, such as {marker}, "
            "would be spelt out as ordinary text, and the model would never see their tokens.",
            "Add `special_tokens: true` to this source to read them as tokens, or `special_tokens: false` "
            "to keep them as text. To train on the answers alone, give the conversations as `messages`.",
        )


def _refuse_unknown_text(path: str, texts: list[_Text], tokenizer: Tokenizer) -> None:
    plain = [PLACEHOLDER.sub("", sample.text) for sample in texts]
    share = 0.0
    lost: Counter[str] = Counter()
    for sample, text, (ids, offsets) in zip(texts, plain, tokenizer.encode_with_offsets(plain), strict=True):
        ranges = (offset for token, offset in zip(ids, offsets, strict=True) if token == tokenizer.unknown)
        unknown = _without_spaces("".join(text[start:stop] for start, stop in ranges))
        share += sample.weight * len(unknown) / max(1, len(_without_spaces(text)))
        lost.update(unknown)
    if share > MOST_UNKNOWN:
        assert tokenizer.unknown is not None
        examples = " ".join(character for character, _ in lost.most_common(_SHOWN_CHARACTERS))
        raise BadInputError(
            f"The tokenizer has no token for {share:.0%} of the characters in {path}, such as {examples}. "
            f"They would all become {tokenizer.name_of(tokenizer.unknown)}.",
            "Choose a tokenizer that knows this script, or train one with `tokenizer: {vocab_size: 4096}`.",
        )


def _without_spaces(text: str) -> str:
    return "".join(text.split())
