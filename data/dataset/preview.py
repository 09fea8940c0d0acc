"""Shows how a source will be read, before any time is spent on it."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...core.config import Reading
from ...core.records import FileGroup, SourcePreview
from ...storage.store import urls
from ..corpus.files import CorpusFile
from ..corpus.reading import field_names, layout_of, read_file, skip_counter_for
from ..corpus.selection import Selection
from ..tokenizer.bpe import bytes_tokenizer
from ..tokenizer.tokenizer import Tokenizer
from .encoding import encode
from .tokens import Tokens

_NAMES = 5
_CHARACTERS = 240
_TOKENS = 2000


def preview(selection: Selection, tokenizer: Tokenizer | None) -> SourcePreview:
    """`tokenizer` is None where one is still to be trained. Bytes then stand in, and give the same text."""
    source = selection.source
    by_reading: dict[Reading, list[CorpusFile]] = {}
    for file in selection.files:
        by_reading.setdefault(file.reading, []).append(file)

    def group(names: list[str], **facts: object) -> FileGroup:
        short = (
            name.removeprefix(f"{source.path}/") if name.startswith(f"{source.path}/") else urls.basename(name)
            for name in names[:_NAMES]
        )
        return FileGroup.model_validate({"count": len(names), "names": tuple(short), **facts})

    return SourcePreview(
        path=source.path,
        use="validation" if selection.validates else "train",
        used=tuple(group([file.blob.url for file in files], **_fields(files[0])) for files in by_reading.values()),
        passed_over=tuple(group(names, kind=reason) for reason, names in selection.passed_over.items()),
        start=next(_starts(selection.files, tokenizer), ""),
    )


def _fields(file: CorpusFile) -> dict[str, object]:
    layout = layout_of(file)
    names = layout.among or field_names(file.blob, file.reading) if layout else []
    wanted = layout.fields[: None if file.holds_conversations else 1] if layout else ()
    used = [name for name in names if name in wanted]
    return {"kind": file.reading.format, "fields": used, "ignored": [name for name in names if name not in used]}


def _starts(files: list[CorpusFile], tokenizer: Tokenizer | None) -> Iterator[str]:
    for file in files:
        speller = tokenizer or (None if file.holds_tokens else bytes_tokenizer())
        for item in itertools.islice(read_file(file, counter := skip_counter_for(file)), 100):
            for tokens in filter(len, encode([item], speller, counter)):
                yield _start_of(tokens[: 1 + int(np.append(tokens.ends, True).argmax())], speller)


def _start_of(document: Tokens, tokenizer: Tokenizer | None) -> str:
    """A long prompt is shortened, so that the first target is seen too."""
    if document.targets[1:].all():
        return _shortened(_spelt(document[:_TOKENS], tokenizer), _CHARACTERS)
    first = int(document.targets.argmax())
    prompt, rest = _spelt(document[:first], tokenizer), document[first : first + _TOKENS]
    if len(prompt) > _CHARACTERS:
        prompt = f"{prompt[: _CHARACTERS // 2]}…{prompt[-_CHARACTERS // 2 :]}"
    return prompt + _shortened(_with_targets_marked(rest, tokenizer), _CHARACTERS)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def marked_row(ids: NDArray[np.int64], is_target: NDArray[np.bool_], tokenizer: Tokenizer | None) -> str:
    """`is_target` leaves out the first id. Padding is counted, and not spelt out."""
    row = Tokens(ids, np.zeros(len(ids), bool), np.append(False, is_target))
    if is_target.all():
        return _spelt(row, tokenizer)
    is_padding = ~row.targets & (ids == (tokenizer.end_of_text if tokenizer else 0))
    if (padding := int(is_padding[::-1].argmin())) < 2:
        return _with_targets_marked(row, tokenizer)
    return f"{_with_targets_marked(row[:-padding], tokenizer)} (and {padding:,} tokens of padding)"


def _spelt(tokens: Tokens, tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens.ids.tolist()) if tokenizer else " ".join(map(str, tokens.ids.tolist()))


def _with_targets_marked(tokens: Tokens, tokenizer: Tokenizer | None) -> str:
    """Puts ⟦ and ⟧ around each stretch of targets."""
    edges = [0, *(np.flatnonzero(np.diff(tokens.targets)) + 1).tolist(), len(tokens)]
    parts = []
    for start, stop in itertools.pairwise(edges):
        # A decoder may drop the space that opens a text, so each stretch is decoded behind the token before it.
        before = max(0, start - 1)
        lead, text = _spelt(tokens[before:start], tokenizer), _spelt(tokens[before:stop], tokenizer)
        text = text.removeprefix(lead) if text.startswith(lead) else _spelt(tokens[start:stop], tokenizer)
        parts.append(f"⟦{text}⟧" if tokens.targets[start] else text)
    return "".join(parts)
