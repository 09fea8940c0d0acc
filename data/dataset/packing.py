"""Joins tokenized files into a dataset: a stream of training tokens for each part of the mixture, and validation text.

A lot is a group of files that joined a part together. A run starts with one lot for each part, and an amendment that
adds files adds a lot. Each lot is split and cleaned by itself, so a later one changes nothing about the rows of those
before it. A lot is read twice: once to draw its validation split, and once to write its tokens.

No document of a validation source is trained on. A lot leaves out its copies of the validation text that the run had
when the lot joined. Where an amendment brings other validation text, the lot stays as it is, and the copies are left
out of validation instead. Under the first two versions of the rules, such copies are only counted.
Near copies and, with `data.decontaminate`, overlaps are dealt with in the same way. Copies go before the split is
drawn, so no copy of a held-out document trains. Overlaps go after it, since they are overlaps with what it holds out.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ...core.errors import BadInputError
from ...core.records import Funnel
from ...storage.store import Store, StoredFile, digest_of
from ...storage.store.transfers import overlapped, prefetched
from ..corpus.files import Files, in_packing_order
from ..corpus.inventory import Corpus
from ..corpus.rules import Rules
from ..tokenizer.tokenizer import Tokenizer
from .blocks import read_ranges
from .contamination import SECTION_TOKENS, LotText, Removal, find_overlaps, removal_of
from .deduplication import Copies, HashLog, find_copies
from .document_hashes import TailFinder, drawn_by_text
from .funnels import FunnelCounter
from .held_out import HeldOutBySource, find_trained_on, without_ranges
from .manifest import (
    AFTER_OPENING,
    CONTAMINATED,
    CONTAMINATED_PASSAGES,
    COPIES,
    COPIES_OF_VALIDATION,
    EARLIER_SPLIT,
    NEAR_COPIES,
    OF_EARLIER_RUN,
    VALIDATION_PASSAGES_TRAINED_ON,
    VALIDATION_TRAINED_ON,
    Dataset,
    Packing,
)
from .near_copies import NearMatcher, find_near_copies, near_matcher
from .pieces import FileOffset, PackedPart, PackedPiece, Pieces, StoredSpan, TokenizedSpan
from .routes import HELD_OUT, KEPT, LEFT_OUT, STREAMS, divide, routing_of, with_removed
from .rows import with_whole_rows
from .shards import Stream, StreamWriter, WordCounter, stored_shards
from .signatures import SignatureJob, Signatures, jobs_for, signatures_of
from .split import Document, FindTail, ValidationSplit, choose_split, documents_in, is_drawn, tail_in_tokens
from .tokens import Tokens, dtype_for
from .words import Section, sections_in

_NO_SPLIT = ValidationSplit(documents=0, content=0, held_out=np.zeros(0, np.int64))


@dataclass
class _Lot:
    files: Files
    """The files that joined a part together."""
    number: int = 0
    held_out: float = 0.0
    """The share of an earlier validation split, which stays out of training."""
    earlier_validation: str = ""
    """The key of the validation text that the run had when the lot joined, if that has been replaced since."""
    validates: bool = True
    """False for the parts after a sample's opening. What their split draws is left out, with any copy of validation."""
    trains: bool = True
    """False for an opening that an earlier run has trained on."""
    first_document: int | None = None
    """With `data.deduplicate`, the documents of all training lots are numbered in one sequence."""
    unwanted: set[int] = field(default_factory=set)
    """Documents with these hashes are left out."""
    unwanted_numbers: Copies = field(default_factory=Copies)
    """The same documents and their near copies, by their numbers within the lot."""
    split: ValidationSplit = _NO_SPLIT
    removed: Removal = field(default_factory=Removal)
    """What `data.decontaminate` takes out, on either side of the split."""


class _Part(NamedTuple):
    streams: tuple[Stream, ...]
    """The tokens that are kept, those that are held out, and those that are left out."""
    content: int
    """A hash of its documents."""
    funnels: tuple[Funnel, ...]


def pack(
    data: Store, corpus: Corpus, tokenizer: Tokenizer | None, packing: Packing, on_progress: Callable[[int, int], None]
) -> Dataset:
    """Files follow each other in the order of their hashes, so their names make no difference.

    `on_progress` hears the work done and its total, and may raise to stop.
    """
    packer = _Packer(data, corpus, tokenizer, packing, on_progress)
    dataset = packer.pack()
    return with_whole_rows(data, dataset, packing, tokenizer, lambda: on_progress(packer.total, packer.total))


def signature_jobs(pieces: Pieces, corpus: Corpus) -> Iterator[SignatureJob]:
    """Lists the signatures that packing will ask for, so that they can be computed ahead of it."""
    for files in corpus.train + corpus.validation:
        for lot in _lots(files):
            yield from jobs_for(pieces, lot.files)


class _Packer:
    def __init__(
        self,
        data: Store,
        corpus: Corpus,
        tokenizer: Tokenizer | None,
        packing: Packing,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._data = data
        self._corpus = corpus
        self._tokenizer = tokenizer
        self._packing = packing
        self._on_progress = on_progress
        self._pieces = Pieces(data, tokenizer.sha256 if tokenizer else None).refresh()
        self._stored_shards = stored_shards(data)
        self._words = WordCounter(tokenizer.spellings) if tokenizer else None
        self._train = [_lots(corpus.in_lots(part)) for part in range(len(corpus.train))]
        for lots in itertools.compress(self._train, corpus.past_offset):
            lots[0].trains = False
        self._validation = [_lots(files) for files in corpus.validation]

        self._skipped: Counter[str] = Counter()
        self._documents = 0
        self._copies = Copies()
        self._matchers: dict[str, NearMatcher] = {}
        """These find near copies of each set of validation sources. The key of the present ones is empty."""
        self._validation_digests: list[int] = []
        self._validation_hashes: Counter[int] = Counter()
        self._trained_hashes: set[int] = set()
        """The hashes of the validation documents that training has a copy of."""
        self._earlier_hashes: dict[str, set[int]] = {}
        self._held_by_source = HeldOutBySource()
        self._all_hashes = HashLog() if corpus.rules >= Rules.V3 and packing.validation_share else None

        self.total = 0
        self._done = 0
        largest_id = 0
        # One pass counts and one writes. Copies take one more, near copies another, and overlaps two.
        training_passes = 2 + {False: 0, True: 1, "near": 2}[packing.deduplicate] + (2 if packing.decontaminate else 0)
        for passes, parts in ((training_passes, self._train), (3, self._validation)):
            for lot in itertools.chain(*parts):
                for stored in self._spans(lot):
                    self.total += passes * stored.span.tokens
                    self._skipped.update(stored.span.skipped)
                    largest_id = max(largest_id, stored.holder.largest_id)
        self._vocabulary = tokenizer.vocabulary if tokenizer else 1 + largest_id

    def pack(self) -> Dataset:
        removes_copies = self._corpus.rules >= Rules.V3
        if self._packing.deduplicate:
            self._find_copies()
        for lot in itertools.chain(*self._validation):
            self._validation_digests += (document.digest for document in self._documents_of(lot))
        self._validation_hashes.update(self._validation_digests)
        left_out = self._mark_copies_of_validation() if removes_copies else []

        with ExitStack() as stack:
            if self._packing.deduplicate == "near" and self._validation:
                for key, lots in self._validation_lots().items():
                    self._matchers[key] = stack.enter_context(near_matcher(self._signatures(lots)))
            for lot in itertools.chain(*self._train):
                self._split_for_training(lot)
            retired = self._find_copies_in_retired_parts() if removes_copies and self._validation else []
        for lot in itertools.chain(*self._validation):
            lot.unwanted = self._trained_hashes if removes_copies else set()
            self._split_for_validation(lot)
        if self._packing.decontaminate:
            self._decontaminate(retired)

        train = [self._pack_part(lots) for lots in self._train]
        validation = [self._pack_part(lots) for lots in self._validation]
        self._require_text_left(train, validation)

        if validation:
            held_out = [part.streams[KEPT] for part in validation]
        else:
            held_out = [part.streams[HELD_OUT] for part in train]
        left_out += [part.streams[LEFT_OUT] for part in train + validation]
        if self._all_hashes:
            drawn = held_out
            held_out = self._validation_streams(drawn, self._all_hashes)
            left_out += [stream for stream in drawn if stream not in held_out]  # The corpus is read back from these.
        in_training = 0
        if not removes_copies:
            in_training = sum(self._validation_hashes[digest] for digest in self._trained_hashes)
        return Dataset(
            rules=self._corpus.rules,
            tokenizer=self._tokenizer.save(self._data) if self._tokenizer else None,
            tokenizer_sha256=self._tokenizer.sha256 if self._tokenizer else None,
            vocabulary=self._vocabulary,
            train=tuple(part.streams[KEPT] for part in train),
            validation=tuple(held_out),
            left_out=tuple(stream for stream in left_out if stream.tokens),
            validation_share=self._packing.validation_share,
            contents=tuple(f"{part.content:064x}" for part in train + validation),
            documents=self._documents,
            funnels=tuple(part.funnels for part in train + validation),
            skipped=+self._skipped,  # The plus drops the counts that are zero.
            past_offset=tuple(part for part, lots in enumerate(self._train) if not lots[0].trains),
            validation_documents_in_training=in_training if validation else None,
        )

    def _find_copies(self) -> None:
        self._copies = find_copies(self._numbered_hashes(), self._advance)
        self._skipped[COPIES] = len(self._copies)
        if self._packing.deduplicate == "near":
            near_copies = find_near_copies(partial(self._signatures, self._oldest_first()), self._copies, self._advance)
            self._skipped[NEAR_COPIES] = len(near_copies)
            self._copies.update(near_copies)

    def _signatures(self, lots: Iterable[_Lot]) -> Iterator[Signatures]:
        for lot in lots:
            for job in jobs_for(self._pieces, lot.files):
                yield signatures_of(self._data, self._tokenizer, job, self._advance)
                self._advance(job.tokens // 2)  # They are gone through twice.

    def _validation_lots(self) -> dict[str, list[_Lot]]:
        """Returns all the text of each set of validation sources. The key of the present ones is empty."""
        earlier = {key: [_Lot(in_packing_order(files))] for key, files in self._corpus.earlier_validation.items()}
        return earlier | {"": [_Lot(lot.files) for lot in itertools.chain(*self._validation)]}

    def _decontaminate(self, retired: list[_Lot]) -> None:
        def text_of(lot: _Lot, *, has_split: bool = False) -> LotText:
            return LotText(partial(self._sections, lot), lot.number, lot.earlier_validation, has_split)

        train = list(itertools.chain(*self._train))
        validation = list(itertools.chain(*self._validation))
        of_train = [text_of(lot, has_split=lot.validates and len(lot.split.held_out) > 0) for lot in train]
        of_validation = list(map(text_of, validation))
        sources = {key: itertools.chain(*map(self._sections, lots)) for key, lots in self._validation_lots().items()}
        tasks = self._corpus.task_texts.values()
        find_overlaps(self._tokenizer, tasks, [*of_train, *map(text_of, retired)], of_validation, sources)

        for lot, text in zip(train + validation, of_train + of_validation, strict=True):
            for overlaps, of_documents, of_passages in (
                (text.in_training, CONTAMINATED, CONTAMINATED_PASSAGES),
                (text.in_validation, VALIDATION_TRAINED_ON, VALIDATION_PASSAGES_TRAINED_ON),
            ):
                removal = removal_of(overlaps, partial(self._wanted_documents, lot), lot.split.held_out)
                self._skipped[of_documents] += len(removal.documents)
                self._skipped[of_passages] += len(removal.passages)
                lot.removed += removal

    def _sections(self, lot: _Lot) -> Iterator[Section]:
        runs = (run for _, run in self._runs(lot))
        for section in sections_in(runs, SECTION_TOKENS, lot.split.held_out):
            if not (self._is_copy(lot, section.document) or section.document in lot.unwanted_numbers):
                yield section

    def _mark_copies_of_validation(self) -> list[Stream]:
        """Tells each training lot what to leave out. Returns streams that keep the earlier validation text."""
        kept = []
        for key, files in self._corpus.earlier_validation.items():
            lot = _Lot(in_packing_order(files))
            self._earlier_hashes[key] = {document.digest for document in self._documents_of(lot)}
            if files:
                kept.append(self._pack_part([lot]).streams[KEPT])
        present = set(self._validation_hashes)
        for lot in itertools.chain(*self._train):
            lot.unwanted = self._earlier_hashes.get(lot.earlier_validation, present)
        return kept

    def _find_copies_in_retired_parts(self) -> list[_Lot]:
        """A part that has left the mixture was trained on too. If its tokens are pruned, it goes unchecked."""
        checked = []
        for files in self._corpus.retired:
            for lot in _lots(files):
                if lot.earlier_validation in self._earlier_hashes:
                    lot.unwanted = self._earlier_hashes[lot.earlier_validation]
                    with suppress(BadInputError):
                        self._split(lot)
                        checked.append(lot)
        return checked

    def _require_text_left(self, train: list[_Part], validation: list[_Part]) -> None:
        for files, lots, part in zip(self._corpus.train, self._train, train, strict=True):
            if lots[-1].trains and any(lot.removed.edges.size for lot in lots) and not part.streams[KEPT].tokens:
                raise BadInputError(
                    f"Every document of {files.first.blob.url} overlaps with the validation text or with a task, "
                    "so none is left to train on.",
                    "Give data.validation or evaluate.tasks other text, or set data.decontaminate to false.",
                )
            if lots[-1].trains and any(lot.unwanted_numbers for lot in lots) and not part.streams[KEPT].tokens:
                raise BadInputError(
                    f"Every document of {files.first.blob.url} is in data.validation too, so none is left to train on.",
                    "Give data.validation other text, or a share such as 0.01.",
                )
        for files, part in zip(self._corpus.validation, validation, strict=True):
            if self._skipped[VALIDATION_TRAINED_ON] and not part.streams[KEPT].tokens:
                raise BadInputError(
                    f"Every document of {files.first.blob.url} is in the text that this run has been training on.",
                    "Give data.validation other text.",
                )
        is_emptied = self._skipped[VALIDATION_TRAINED_ON] or self._skipped[VALIDATION_PASSAGES_TRAINED_ON]
        scored = [part.streams[KEPT] for part in validation] or [part.streams[HELD_OUT] for part in train]
        if self._packing.decontaminate and is_emptied and not any(stream.tokens for stream in scored):
            raise BadInputError(
                "Every validation document is mostly text that is common in training, so none is left to score.",
                "Give data.validation text of its own, or set data.decontaminate to false.",
            )

    def _pack_part(self, lots: list[_Lot]) -> _Part:
        counter = FunnelCounter(sum((lot.files for lot in lots), Files()), self._tokenizer)
        holds_tokens = any(file.holds_tokens for lot in lots for file in lot.files)
        words = None if holds_tokens else self._words
        content = 0
        pieces: list[StoredFile] = []
        with ExitStack() as stack:
            writers = [stack.enter_context(self._writer(words)) for _ in STREAMS]
            for number, lot in enumerate(lots):
                if number and lots[number - 1].trains:
                    writers[KEPT].mark_prefix()
                pieces += overlapped(self._pieces.publish_packed, self._write(lot, writers, counter), at_once=4)
                content += lot.split.content + lot.removed.content
                self._documents += lot.split.documents - len(lot.removed.documents)
            streams = tuple(writer.finish() for writer in writers)
        self._pieces.publish_part(PackedPart(streams=streams, pieces=tuple(pieces)))
        return _Part(streams, content % (1 << 256), counter.funnels())

    def _writer(self, words: WordCounter | None) -> "closing[StreamWriter]":
        return closing(StreamWriter(self._data, dtype_for(self._vocabulary), self._stored_shards, words))

    def _split_for_training(self, lot: _Lot) -> None:
        self._split(lot)
        self._skipped[COPIES_OF_VALIDATION] += len(lot.unwanted_numbers)
        drawn = len(lot.split.held_out) // 2
        if not lot.validates:
            self._skipped[AFTER_OPENING] += drawn
        elif lot.held_out:
            self._skipped[EARLIER_SPLIT] += drawn
        if not lot.trains:
            self._skipped[OF_EARLIER_RUN] += lot.split.documents - drawn

    def _split_for_validation(self, lot: _Lot) -> None:
        lot.split = choose_split(lambda: self._wanted_documents(lot), share=0)
        self._skipped[VALIDATION_TRAINED_ON] += len(lot.unwanted_numbers)

    def _split(self, lot: _Lot) -> None:
        """Draws a training lot's split. On the way, it notes which validation documents the lot trains on."""
        share = lot.held_out or self._packing.validation_share
        starts_of_matches = self._match_near_copies(lot) if self._matchers else []

        def documents() -> Iterator[Document]:
            for document in self._wanted_documents(lot):
                if document.digest in self._validation_hashes:
                    starts_of_matches.append((document.digest, document.start))
                if self._all_hashes and (lot.validates or not is_drawn(document, share)):
                    self._all_hashes.add(document.digest)
                yield document

        find_tail: FindTail = tail_in_tokens
        if self._tokenizer and self._draws_by_text(lot):
            find_tail = TailFinder(self._pieces, self._spans(lot), self._tokenizer)
        may_cut = not any(file.holds_conversations for file in lot.files)
        lot.split = choose_split(documents, share, find_tail, may_cut=may_cut, by_draw_alone=not lot.validates)
        for digest, start in starts_of_matches:
            # `held_out` alternates starts and stops, so an odd number of edges up to a token puts it inside.
            is_held_out = np.searchsorted(lot.split.held_out, start, side="right") % 2 == 1
            if not is_held_out:
                self._trained_hashes.add(digest)

    def _match_near_copies(self, lot: _Lot) -> list[tuple[int, int]]:
        """Leaves out the lot's near copies of the validation text that it joined with.

        Of any later validation text, it returns the hash of each document with the start of a near copy in the lot.
        """
        key = lot.earlier_validation if lot.earlier_validation in self._matchers else ""
        found = [number for number, _ in self._matchers[key].matches(self._signatures([lot]))]
        lot.unwanted_numbers.add(np.array([number for number in found if not self._is_copy(lot, number)], np.int64))
        later = dict(self._matchers[""].matches(self._signatures([lot]))) if key else {}
        matches = []
        for number, document in enumerate(self._documents_of(lot) if later else ()):
            if not (self._is_copy(lot, number) or number in lot.unwanted_numbers or document.digest in lot.unwanted):
                matches += [(self._validation_digests[other], document.start) for other in later.get(number, ())]
        return matches

    def _is_copy(self, lot: _Lot, number: int) -> bool:
        return lot.first_document is not None and lot.first_document + number in self._copies

    def _draws_by_text(self, lot: _Lot) -> bool:
        return self._corpus.rules >= Rules.V3 and not any(file.holds_tokens for file in lot.files)

    def _wanted_documents(self, lot: _Lot) -> Iterator[Document]:
        """Passes over copies, and notes the numbers of the documents that the lot does not want."""
        documents = self._documents_of(lot)
        if self._draws_by_text(lot):
            documents = drawn_by_text(documents, self._spans(lot))
        unwanted = []
        for number, document in enumerate(documents):
            if self._is_copy(lot, number):
                continue
            if document.digest in lot.unwanted or number in lot.unwanted_numbers:
                unwanted.append(number)
            else:
                yield document
        lot.unwanted_numbers.add(np.array(unwanted, np.int64))

    def _write(self, lot: _Lot, writers: list[StreamWriter], counter: FunnelCounter) -> Iterator[PackedPiece]:
        """Writes the lot's tokens to the streams, and yields the records by which they can be read back."""
        sources = {file.tokens_key: file.source for file in lot.files} if self._packing.pooled_sources else {}
        offset = 0
        document = 0
        in_file = FileOffset()
        for spans, run in self._runs(lot):
            stops = np.flatnonzero(run.ends) + offset + 1
            ended = len(stops)
            is_unwanted = lot.unwanted_numbers.flags(document, ended + 1)
            is_copy = np.zeros(ended + 1, bool)
            if lot.first_document is not None:
                is_copy = self._copies.flags(lot.first_document + document, ended + 1)
            validates = lot.validates and not lot.held_out
            route = routing_of(
                run, offset, lot.split.held_out, is_unwanted | is_copy, validates=validates, trains=lot.trains
            )
            is_contaminated = is_unwanted[:ended]
            if lot.removed.edges.size:
                route = with_removed(route, run, lot.removed.edges - offset)
                is_contaminated = is_contaminated | np.isin(stops, lot.removed.document_stops)
            passages = lot.removed.passage_starts(offset, len(run))
            counter.add(spans, run, is_copy=is_copy[:ended], is_contaminated=is_contaminated, passages=passages)
            starts = tuple(writer.tokens for writer in writers)
            for writer, tokens in zip(writers, divide(run, route), strict=True):
                writer.add(tokens)
            if sources:
                self._held_by_source.add(route, [(sources[span.file], span.tokens) for span in spans])
            offset += len(run)
            document += ended
            largest_id = int(run.ids.max(initial=0))
            yield PackedPiece(largest_id=largest_id, spans=tuple(spans), route=route, starts=starts, offset=in_file)
            start = 0
            for span in spans:
                in_file = in_file.after(span, run[start : start + span.tokens])
                start += span.tokens

    def _validation_streams(self, drawn: list[Stream], all_hashes: HashLog) -> list[Stream]:
        """Takes what is trained on out of the held-out streams, and gives each pooled source its own."""
        trained_on = find_trained_on(self._data, drawn, all_hashes)
        self._skipped[VALIDATION_TRAINED_ON] += sum(map(len, trained_on))
        self._documents -= sum(map(len, trained_on))
        if self._packing.pooled_sources:
            ranges = [self._held_by_source.ranges[source] for source in range(self._packing.pooled_sources)]
            return [self._copied(drawn[0], without_ranges(its, trained_on[0])) for its in ranges]
        return [
            self._copied(stream, without_ranges([range(stream.tokens)], holes)) if holes else stream
            for stream, holes in zip(drawn, trained_on, strict=True)
        ]

    def _copied(self, stream: Stream, ranges: Iterable[range]) -> Stream:
        with self._writer(None if stream.words is None else self._words) as writer:
            for tokens in read_ranges(self._data, stream, ranges):
                self._advance()
                writer.add(tokens)
            return writer.finish()

    def _oldest_first(self) -> list[_Lot]:
        """Of two copies, the one in the earlier of these lots is kept. Among lots of one age, their content decides."""
        lots = itertools.chain(*self._train)
        return sorted(
            lots, key=lambda lot: (lot.number, not lot.validates, digest_of([file.order_key for file in lot.files]))
        )

    def _numbered_hashes(self) -> Iterator[int]:
        """Numbers the documents and yields their hashes."""
        count = 0
        for lot in self._oldest_first():
            lot.first_document = count
            for document in self._documents_of(lot):
                count += 1
                yield document.digest

    def _documents_of(self, lot: _Lot) -> Iterator[Document]:
        return documents_in(run for _, run in self._runs(lot))

    def _runs(self, lot: _Lot) -> Iterator[tuple[list[TokenizedSpan], Tokens]]:
        for spans, run in prefetched(self._pieces.runs(self._spans(lot))):
            yield spans, run
            self._advance(len(run))

    def _spans(self, lot: _Lot) -> Iterator[StoredSpan]:
        return self._pieces.of_files(lot.files)

    def _advance(self, tokens: int = 0) -> None:
        self._done = min(self._done + tokens, self.total)
        self._on_progress(self._done, self.total)


def _lots(files: Files) -> list[_Lot]:
    groups = itertools.groupby(
        in_packing_order(files), lambda file: (file.lot, file.held_out, file.earlier_validation, file.validates)
    )
    return [_Lot(Files(group), *key) for key, group in groups]
