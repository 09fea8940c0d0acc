"""Joins tokenized files into a dataset."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from ...core.errors import BadInputError
from ..corpus.file_lists import Files, in_packing_order
from ..corpus.inventory import Corpus
from ..store import Store, StoredFile, digest_of
from ..store.transfers import one_ahead, overlapped
from ..tokenizer.tokenizer import Tokenizer
from .copies import Copies, find_copies
from .manifest import COPIES, EARLIER_SPLIT, Dataset, Packing
from .pieces import Pieces, StoredSpan
from .routes import HELD_OUT, KEPT, LEFT_OUT, STREAMS, divide, route_of
from .shards import Stream, StreamWriter, stored_shards
from .spans import PackedPart, PackedPiece, Span
from .split import Document, SplitStats, documents_in, split_stats_of
from .tokens import Tokens, dtype_for
from .whole import with_whole_rows
from .words import WordCounter


@dataclass
class _Lot:
    """Each lot is split by itself, so that a later one changes nothing about those before it."""

    files: Files
    number: int
    held_out: float
    first_document: int | None = None
    """Where copies are looked for, the documents of all lots are numbered in one sequence."""


def pack(
    data: Store, corpus: Corpus, tokenizer: Tokenizer | None, packing: Packing, on_progress: Callable[[int, int], None]
) -> Dataset:
    """Files follow each other in the order of their hashes, so their names make no difference.

    `on_progress` hears the work done and its total, and may raise to stop.
    """
    packer = _Packer(data, corpus, tokenizer, packing, on_progress)
    # Validation sources come first, so that their documents are known again in training.
    validation = [packer.pack_part(lots, validates=True) for lots in packer.validation]
    train = [packer.pack_part(lots, validates=False) for lots in packer.train]
    dataset = Dataset(
        tokenizer=tokenizer.save(data) if tokenizer else None,
        tokenizer_sha256=tokenizer.sha256 if tokenizer else None,
        vocabulary=packer.vocabulary,
        train=tuple(streams[KEPT] for streams, _ in train),
        validation=tuple(streams[KEPT] for streams, _ in validation) or tuple(it[HELD_OUT] for it, _ in train),
        left_out=tuple(streams[LEFT_OUT] for streams, _ in train if streams[LEFT_OUT].tokens),
        validation_share=packing.validation_share,
        contents=tuple(f"{content:064x}" for _, content in train + validation),
        documents=packer.documents,
        skipped=+packer.skipped,
        validation_documents_in_training=packer.validation_documents_in_training if validation else None,
    )
    return with_whole_rows(data, dataset, packing, tokenizer, lambda: on_progress(packer.total, packer.total))


class _Packer:
    def __init__(
        self,
        data: Store,
        corpus: Corpus,
        tokenizer: Tokenizer | None,
        packing: Packing,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._data, self._share, self._on_progress = data, packing.validation_share, on_progress
        self._pieces = Pieces(data, tokenizer.sha256 if tokenizer else None).refresh()
        self._stored_shards = stored_shards(data)
        self._words = WordCounter(tokenizer.spellings) if tokenizer else None
        self.train, self.validation = (list(map(_lots, side)) for side in (corpus.train, corpus.validation))

        self.skipped: Counter[str] = Counter()
        self.documents = self.validation_documents_in_training = self._done = self.total = largest_id = 0
        # One pass counts and one writes. To find copies takes one more.
        for passes, parts in ((2 + packing.deduplicate, self.train), (2, self.validation)):
            for stored in (stored for lots in parts for lot in lots for stored in self._spans(lot)):
                self.total += passes * stored.span.tokens
                self.skipped.update(stored.span.skipped)
                largest_id = max(largest_id, stored.holder.largest_id)
        self.vocabulary = tokenizer.vocabulary if tokenizer else 1 + largest_id
        self._unmatched: Counter[int] = Counter()
        """These are the hashes of the validation documents that training has not been found to hold."""
        self._copies = find_copies(self._numbered_hashes(), self._advance) if packing.deduplicate else Copies()

    def pack_part(self, lots: list[_Lot], *, validates: bool) -> tuple[tuple[Stream, ...], int]:
        """Returns the part's streams, and a hash of its documents."""
        words = None if any(file.holds_tokens for lot in lots for file in lot.files) else self._words
        content, dtype = 0, dtype_for(self.vocabulary)
        pieces: list[StoredFile] = []
        with ExitStack() as stack:
            writers = [
                stack.enter_context(closing(StreamWriter(self._data, dtype, self._stored_shards, words)))
                for _ in STREAMS
            ]
            for lot in lots:
                if lot is not lots[0]:
                    writers[KEPT].mark_prefix()
                stats = self._split(lot, validates=validates)
                pieces += overlapped(self._pieces.publish_packed, self._write(lot, stats, writers), at_once=4)
                content, self.documents = content + stats.content, self.documents + stats.documents
                if lot.held_out:
                    self.skipped[EARLIER_SPLIT] += len(stats.held_out) // 2
            streams = tuple(writer.finish() for writer in writers)
        self._pieces.publish_part(PackedPart(streams=streams, pieces=tuple(pieces)))
        return streams, content % (1 << 256)

    def _split(self, lot: _Lot, *, validates: bool) -> SplitStats:
        """On the way, it notes the documents of a validation source, or looks for those in training."""
        matches: dict[int, int] = {}

        def originals() -> Iterator[Document]:
            for number, document in enumerate(self._documents(lot), lot.first_document or 0):
                if validates:
                    self._unmatched[document.digest] += 1
                elif number in self._copies:
                    continue
                elif document.digest in self._unmatched:
                    matches[document.digest] = document.start
                yield document

        may_cut = not any(file.holds_conversations for file in lot.files)
        stats = split_stats_of(originals, lot.held_out or self._share, may_cut=may_cut)
        for digest, start in matches.items():
            if np.searchsorted(stats.held_out, start, side="right") % 2 == 0:
                self.validation_documents_in_training += self._unmatched.pop(digest)
        return stats

    def _write(self, lot: _Lot, stats: SplitStats, writers: list[StreamWriter]) -> Iterator[PackedPiece]:
        copies = Copies() if lot.first_document is None else self._copies
        offset, document = 0, lot.first_document or 0
        for spans, run in self._runs(lot):
            ended = int(np.count_nonzero(run.ends))
            is_copy = copies.flags(document, ended + 1)
            route = route_of(run, offset, stats.held_out, is_copy, validates=not lot.held_out)
            starts, largest_id = tuple(writer.tokens for writer in writers), int(run.ids.max(initial=0))
            for writer, tokens in zip(writers, divide(run, route), strict=True):
                writer.add(tokens)
            self.skipped[COPIES] += int(np.count_nonzero(is_copy[:ended]))
            offset, document = offset + len(run), document + ended
            yield PackedPiece(largest_id=largest_id, spans=tuple(spans), route=route, starts=starts)

    def _numbered_hashes(self) -> Iterator[int]:
        """The copy that stays is in the oldest lot. Among lots of one age, their content decides."""
        lots = (lot for part in self.train for lot in part)
        count = 0
        for lot in sorted(lots, key=lambda lot: (lot.number, digest_of([file.order_key for file in lot.files]))):
            lot.first_document = count
            for document in self._documents(lot):
                count += 1
                yield document.digest

    def _documents(self, lot: _Lot) -> Iterator[Document]:
        return documents_in(run for _, run in self._runs(lot))

    def _runs(self, lot: _Lot) -> Iterator[tuple[list[Span], Tokens]]:
        for spans, run in one_ahead(self._pieces.runs(self._spans(lot))):
            yield spans, run
            self._advance(len(run))

    def _spans(self, lot: _Lot) -> Iterator[StoredSpan]:
        for file in lot.files:
            if (spans := self._pieces.of_file(file)) is None:
                raise BadInputError(
                    f"{self._data.url} lacks the tokens of {file.blob.url}, so it is an incomplete copy.",
                    "Finish copying it, or run its config where the corpus is.",
                )
            yield from spans

    def _advance(self, tokens: int = 0) -> None:
        self._done = min(self._done + tokens, self.total)
        self._on_progress(self._done, self.total)


def _lots(files: Files) -> list[_Lot]:
    groups = itertools.groupby(in_packing_order(files), lambda file: (file.lot, file.held_out))
    return [_Lot(Files(lot), number, held_out) for (number, held_out), lot in groups]
