"""Packs whole documents into rows of one length, so that no answer is parted from its question.

This is best-fit-decreasing bin packing, over a window of documents at a time. The rest of each row is padding.
A document that is longer than a row is cut or left out, and counted. Which documents share a row depends on its
length, so each length that a run trains at costs another copy of the tokens in the store.

Which documents a row holds is not stored. `stretches_of_rows` finds that out by packing the row's window again.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...core.order.recutting import Stretch
from ...storage.store import Store
from ..corpus.rules import Rules
from ..tokenizer.tokenizer import Tokenizer
from .blocks import read_ranges
from .manifest import Dataset, Packing, Rows
from .shards import Stream, StreamWriter, WordCounter, stored_shards
from .tokens import Tokens

# More rows at a time would leave less padding, and take more memory.
_WINDOW_ROWS = 1024
# Knuth's multiplicative hash, which scatters consecutive numbers.
_SCATTER = 2654435761


class RowPacker:
    """Gathers documents for about a thousand rows, and puts each, longest first, in the fullest row that has room."""

    def __init__(
        self,
        seq_len: int,
        padding: int,
        emit: Callable[[Tokens], None],
        *,
        cuts_text: bool,
        cuts_at_turns: bool,
        on_stretches: Callable[[list[Stretch]], None] = lambda _: None,
    ) -> None:
        """A document that is longer than a row is left out, unless it can be cut.

        With `cuts_text`, plain text is cut into several rows. With `cuts_at_turns`, a conversation keeps the answers
        that fit, and loses the rest: its later turns would make no sense without its start.
        `on_stretches` hears where the documents of each row were among the tokens that were added.
        """
        self._width = seq_len + 1
        self._padding = padding
        self._emit = emit
        self._cuts_text = cuts_text
        self._cuts_at_turns = cuts_at_turns
        self._begun = Tokens.join([])  # The document whose end has not come yet.
        self._passing_over = False  # Whether the rest of that document is dropped.
        self._on_stretches = on_stretches
        self._added = 0
        self._window: list[tuple[int, Tokens]] = []  # Each document comes with its place among the added tokens.
        self._window_tokens = 0
        self.rows = 0
        self.windows: list[tuple[int, int]] = []
        """The first row and the first token of each window."""
        self.has_cut = False
        self.too_long = 0
        self.shortened = 0
        self.padding_tokens = 0

    def add(self, run: Tokens) -> None:
        start = 0
        for stop in (np.flatnonzero(run.ends) + 1).tolist():
            self._extend(run[start:stop])
            self._keep(self._begun)
            self._begun = Tokens.join([])
            self._passing_over = False
            start = stop
        self._extend(run[start:])

    def flush(self) -> None:
        if self._window:
            self.windows.append((self.rows, self._window[0][0]))
        rows: list[list[tuple[int, Tokens]]] = []
        rooms: list[tuple[int, int]] = []  # The free tokens and the number of each row, in ascending order.
        for start, document in sorted(self._window, key=lambda placed: len(placed[1]), reverse=True):
            place = bisect.bisect_left(rooms, (len(document), 0))
            if place == len(rooms):
                rooms.append((self._width, len(rows)))
                rows.append([])
            room, number = rooms.pop(place)
            rows[number].append((start, document))
            bisect.insort(rooms, (room - len(document), number))
        # A limited evaluation reads stretches of rows, which must not be sorted by length.
        for number in sorted(range(len(rows)), key=lambda number: number * _SCATTER % (1 << 32)):
            self._emit(self._padded(Tokens.join([document for _, document in rows[number]])))
            self._on_stretches([Stretch(start, len(document) - 1) for start, document in rows[number]])
        self.rows += len(rows)
        self._window = []
        self._window_tokens = 0

    def _extend(self, tokens: Tokens) -> None:
        self._added += len(tokens)
        if self._passing_over:
            return
        self._begun = Tokens.join([self._begun, tokens])
        while len(self._begun) > self._width:
            if not (self._cuts_text and self._begun.targets[1 : self._width + 1].all()):
                self._keep_first_turns(self._begun[: self._width + 1])
                self._begun = Tokens.join([])
                self._passing_over = True
                return
            self._keep(self._begun[: self._width])
            self.has_cut = True
            self._begun = self._begun[self._width - 1 :]  # The last token is the next row's first input.

    def _keep_first_turns(self, start: Tokens) -> None:
        """`start` has one token more than a row, which shows whether an answer ends with the row."""
        answer_stops = np.flatnonzero(start.targets[:-1] & ~start.targets[1:]) + 1
        if self._cuts_at_turns and len(answer_stops):
            self._keep(start[: answer_stops[-1]])
            self.shortened += 1
        else:
            self.too_long += 1

    def _keep(self, document: Tokens) -> None:
        """`document` is the start of the one that has begun."""
        if len(document):
            ends = document.ends.copy()
            ends[-1] = True
            targets = document.targets.copy()
            targets[0] = False  # Nothing in its row leads up to a document's first token.
            self._window.append((self._added - len(self._begun), Tokens(document.ids.copy(), ends, targets)))
            self._window_tokens += len(document)
            if self._window_tokens >= _WINDOW_ROWS * self._width:
                self.flush()

    def _padded(self, row: Tokens) -> Tokens:
        room = self._width - len(row)
        self.padding_tokens += room
        padding = np.full(room, self._padding, row.ids.dtype)
        return Tokens.join([row, Tokens(padding, np.zeros(room, bool), np.zeros(room, bool))])


def whole_rows(
    runs: Iterable[Tokens], seq_len: int, on_too_long: Callable[[int], None], *, cuts_text: bool
) -> Iterator[Tokens]:
    rows: list[Tokens] = []
    packer = RowPacker(seq_len, 0, rows.append, cuts_text=cuts_text, cuts_at_turns=cuts_text)
    for run in runs:
        packer.add(run)
        yield from rows
        rows.clear()
    packer.flush()
    on_too_long(packer.too_long + packer.shortened)
    yield from rows


class _Packed(NamedTuple):
    stream: Stream
    too_long: int = 0
    padding_tokens: int = 0
    cut: bool = False
    shortened: int = 0
    windows: tuple[tuple[int, int], ...] = ()


def _feed(packer: RowPacker, data: Store, stream: Stream, tokens: range) -> Iterator[None]:
    """Packs these tokens of the stream, and yields before each run of them."""
    # Files that joined later get rows of their own, so the earlier rows stay what they were.
    seams = [edge for edge in stream.prefix_tokens if tokens.start < edge < tokens.stop]
    for first, stop in itertools.pairwise((tokens.start, *seams, tokens.stop)):
        for run in read_ranges(data, stream, [range(first, stop)]):
            yield
            packer.add(run)
        packer.flush()


def with_whole_rows(
    data: Store, dataset: Dataset, packing: Packing, tokenizer: Tokenizer | None, raise_if_stopped: Callable[[], None]
) -> Dataset:
    if not packing.whole:
        return dataset
    stored = stored_shards(data)
    words = WordCounter(tokenizer.spellings) if tokenizer else None
    cuts_at_turns = packing.cuts_text and dataset.rules >= Rules.V3

    def packed(stream: Stream, whole: bool, seq_len: int) -> _Packed:
        if not whole or stream.tokens < 2:
            return _Packed(stream)
        with closing(StreamWriter(data, stream.dtype, stored, None if stream.words is None else words)) as writer:
            padding = tokenizer.end_of_text if tokenizer else 0
            packer = RowPacker(seq_len, padding, writer.add, cuts_text=packing.cuts_text, cuts_at_turns=cuts_at_turns)
            for _ in _feed(packer, data, stream, range(stream.tokens)):
                raise_if_stopped()
            rows = writer.finish().replace(row_tokens=seq_len + 1)
        windows = tuple(packer.windows)
        return _Packed(rows, packer.too_long, packer.padding_tokens, packer.has_cut, packer.shortened, windows)

    def all_packed(streams: tuple[Stream, ...], flags: tuple[bool, ...], seq_len: int) -> list[_Packed]:
        return [packed(stream, whole, seq_len) for stream, whole in zip(streams, flags, strict=False)]

    def rows_at(seq_len: int) -> Rows:
        validation_flags = packing.whole[len(dataset.train) :]
        if not validation_flags:
            # Without validation sources, each part has a split, which is packed in the same way as the part.
            validation_flags = packing.whole * max(1, packing.pooled_sources)
        train = all_packed(dataset.train, packing.whole, seq_len)
        validation = all_packed(dataset.validation, validation_flags, seq_len)
        return Rows(
            train=tuple(part.stream for part in train),
            validation=tuple(part.stream for part in validation),
            too_long=sum(part.too_long for part in train + validation),
            shortened=sum(part.shortened for part in train + validation),
            cut=tuple(part.cut for part in train),
            padding_tokens=sum(part.padding_tokens for part in train),
            windows=tuple(part.windows for part in train),
        )

    return dataset.replace(rows={seq_len: rows_at(seq_len) for seq_len in packing.seq_lens})


def stretches_of_rows(
    data: Store, dataset: Dataset, seq_len: int, part: int, numbers: Iterable[int]
) -> dict[int, list[Stretch]]:
    """Says where the documents of these rows are in the part's own stream.

    Earlier releases did not record the windows, so their rows are packed again from the first.
    """
    rows = dataset.rows[seq_len]
    stream = dataset.train[part]
    windows = rows.windows[part] if rows.windows else ((0, 0),)
    by_window: defaultdict[int, set[int]] = defaultdict(set)
    for number in numbers:
        by_window[bisect.bisect_right(windows, number, key=lambda window: window[0]) - 1].add(number)
    found = {}

    def pack_again(first_row: int, first_token: int, wanted: set[int]) -> None:
        row_numbers = itertools.count(first_row)

        def note(stretches: list[Stretch]) -> None:
            number = next(row_numbers)
            if number in wanted:
                found[number] = [Stretch(first_token + start, length) for start, length in stretches]

        # Packing that was allowed to cut, and never did, gives the same rows as packing that was not.
        packer = RowPacker(
            seq_len, 0, lambda _: None, cuts_text=rows.cut[part], cuts_at_turns=rows.shortened > 0, on_stretches=note
        )
        for _ in _feed(packer, data, stream, range(first_token, stream.tokens)):
            if wanted <= found.keys():
                return

    for window, wanted in by_window.items():
        pack_again(*windows[window], wanted)
    return found
