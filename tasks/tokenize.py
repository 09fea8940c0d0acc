"""Task 1: turns the corpus into pieces of tokens in the store.

Files are known by their hashes, and each piece is published as soon as it is full. So a kill loses little, and a file
that is tokenized already costs nothing. The work goes to the flow's task runner, which may be a cluster. Runs that
share a `data.store` divide it among themselves with leases.
"""

import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ..core.errors import BadInputError, DamagedError, StoreError
from ..core.records import Record, SourceSample
from ..data.corpus.archives import delete_unpacked_archives, release_unpacked_archives
from ..data.corpus.inventory import Corpus, unhashed_bytes, with_hashes
from ..data.corpus.rules import Rules
from ..data.dataset import tokenizing
from ..data.dataset.assignments import Assignment, assignments_for, unfinished
from ..data.dataset.leases import Leases, mark_as_shared
from ..data.dataset.manifest import Dataset, Packing, manifest_path
from ..data.dataset.pieces import Pieces
from ..data.tokenizer.bpe import train_tokenizer
from ..data.tokenizer.templates import has_own_template
from ..data.tokenizer.tokenizer import Tokenizer
from ..runtime.session.recorder import ProgressMeter
from ..runtime.setup.checks import Setup
from ..runtime.setup.conversations import fitted, has_conversations
from ..runtime.setup.growth import sampled_sources
from ..storage.run import layout
from ..storage.run.state import RunState
from ..storage.store import Store, StoredFile, digest_of, open_store, seal
from ..storage.sweeps import uses_tokens_of_its_sweep
from .task import SUBMITTED_TO_A_CLUSTER, await_in_order, has_a_cluster, pipeline_task, submit

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# The wait for another run grows by one poll each round, up to this many.
_LONGEST_WAIT_POLLS = 10


class TokenizerRef(Record):
    file: StoredFile
    sha256: str


class Tokenized(Record):
    corpus: StoredFile
    rules: Rules
    tokenizer: TokenizerRef | None
    seq_len: int
    """This is `train.seq_len`, which may have been chosen to fit the conversations."""
    manifest: str
    """Where the dataset is, or will be."""
    packing: Packing
    passed_over: dict[str, int]
    samples: tuple[SourceSample, ...]
    reused: bool
    started: float

    @property
    def tokenizer_sha256(self) -> str | None:
        return self.tokenizer.sha256 if self.tokenizer else None


class _InThisProcess(NamedTuple):
    """A piece that is tokenized on another machine cannot be given these."""

    data: Store
    on_bytes: Callable[[int], None]


@pipeline_task("tokenize")
def tokenize(setup: Setup, state: RunState, run: Store, meter: ProgressMeter) -> Tokenized:
    started = time.time()
    config = setup.config
    data = layout.data_store(run, config)
    if config.data.store and not uses_tokens_of_its_sweep(run, config):
        mark_as_shared(data)

    corpus = with_hashes(setup.corpus, meter.counter("read", unhashed_bytes(setup.corpus)))
    tokenizer = _stored_tokenizer(setup, state, run, data, corpus.opening, meter)
    tokenizer_sha256 = tokenizer.sha256 if tokenizer else None
    inventory = _save_inventory(data, corpus)

    if tokenizer and has_conversations(corpus) and not state.plan:
        _note_missing_template(Tokenizer.fetch(data, tokenizer.file))

    packing = Packing.of(config, corpus)
    manifest = manifest_path(corpus, tokenizer_sha256, packing)
    leases = Leases(data, run.url) if config.data.store else None
    has_tokenized = _tokenize_unless_packed(data, manifest, corpus, tokenizer, leases, meter)
    delete_unpacked_archives()

    is_bound = state.plan and state.plan.manifest == manifest
    if has_conversations(corpus) and (len(setup.seq_lens) > 1 or not is_bound):
        pieces = Pieces(data, tokenizer_sha256).refresh()
        config = fitted(config, setup.seq_lens, corpus, pieces, meter.raise_if_stopped)
        packing = Packing.of(config, corpus)
        manifest = manifest_path(corpus, tokenizer_sha256, packing)

    return Tokenized(
        corpus=inventory,
        rules=corpus.rules,
        tokenizer=tokenizer,
        seq_len=config.train.seq_len,
        manifest=manifest,
        packing=packing,
        passed_over=corpus.passed_over,
        samples=tuple(source.summary() for source in sampled_sources(config, corpus)),
        reused=not has_tokenized,
        started=started,
    )


def _stored_tokenizer(
    setup: Setup, state: RunState, run: Store, data: Store, corpus: Corpus, meter: ProgressMeter
) -> TokenizerRef | None:
    """Stores the config's tokenizer, or finds the run's own, or trains one. A corpus of tokens may have none."""
    choice = setup.config.tokenizer_settings
    if setup.tokenizer:
        return _saved(data, setup.tokenizer)

    plan = state.plan
    if plan and (state.checkpoints or choice.name):
        if not (plan.tokenizer and plan.tokenizer_sha256):
            return None
        if state.config.data.store != setup.config.data.store:
            data.copy(layout.data_store(run, state.config), plan.tokenizer, plan.tokenizer.path)
        return TokenizerRef(file=plan.tokenizer, sha256=plan.tokenizer_sha256)

    if corpus.holds_tokens:
        return None  # Ids that were made elsewhere would mean nothing under a new tokenizer.
    settings = choice.model_dump(mode="json") if choice.has_additions else choice.vocab_size
    path = f"tokenizers/trained-{digest_of([corpus.keys[0], settings])}.json"
    trained = data.read_record(path, TokenizerRef)
    if trained:
        return trained
    log.info("Training a tokenizer with %s entries.", f"{choice.vocab_size:,}")
    tokenizer = train_tokenizer(itertools.chain(*corpus.train), choice, meter.raise_if_stopped)
    return data.publish(path, _saved(data, tokenizer))


def _note_missing_template(tokenizer: Tokenizer | None) -> None:
    if tokenizer and not has_own_template(tokenizer):
        log.info(
            "The tokenizer has no chat template, so conversations are written as `User:` and `Assistant:`. "
            "With `tokenizer.chat_template: chatml`, turns get tokens of their own."
        )


def _saved(data: Store, tokenizer: Tokenizer) -> TokenizerRef:
    return TokenizerRef(file=tokenizer.save(data), sha256=tokenizer.sha256)


def _save_inventory(data: Store, corpus: Corpus) -> StoredFile:
    inventory = seal(corpus)
    path = f"corpora/{hashlib.sha256(inventory).hexdigest()}.json"
    if data.read(path) == inventory:
        return StoredFile.of(path, inventory)
    return data.put(path, inventory)


def _tokenize_unless_packed(
    data: Store,
    manifest: str,
    corpus: Corpus,
    tokenizer: TokenizerRef | None,
    leases: Leases | None,
    meter: ProgressMeter,
) -> bool:
    """Returns whether anything was left to tokenize. A dataset that has lost a shard is tokenized again."""
    dataset = data.read_record(manifest, Dataset)
    missing = dataset.missing_shards(data) if dataset else []
    if dataset and not missing:
        return False
    try:
        return _tokenize_the_rest(data, corpus, tokenizer, leases, meter)
    except BadInputError as error:
        if not missing:
            raise
        raise DamagedError(
            f"{data.url}/{missing[0].path} is missing, and cannot be made again. {error.cause}",
            "Restore it from a copy, or run the config where the corpus is.",
        ) from None


def _tokenize_the_rest(
    data: Store, corpus: Corpus, tokenizer: TokenizerRef | None, leases: Leases | None, meter: ProgressMeter
) -> bool:
    pieces = Pieces(data, tokenizer.sha256 if tokenizer else None).refresh()
    left = assignments_for(corpus, pieces)
    if not left:
        return False
    on_bytes = meter.counter("tokenize", sum(assignment.size for assignment in left))
    for waits in itertools.count():
        leased_to_others = _spread(data, tokenizer, left, leases, on_bytes, meter.raise_if_stopped)
        if not leased_to_others:
            break
        if waits == 1:
            log.info("Waiting for another run, which is tokenizing the rest in %s.", data.url)
        time.sleep(_POLL_SECONDS * min(waits, _LONGEST_WAIT_POLLS))
        left = unfinished(leased_to_others, pieces.refresh())
        on_bytes(sum(it.size for it in leased_to_others) - sum(it.size for it in left))
    used = Tokenizer.fetch(data, tokenizer.file if tokenizer else None)
    if used:
        used.release_fast_encoder()
    return True


def _spread(
    data: Store,
    tokenizer: TokenizerRef | None,
    left: list[Assignment],
    leases: Leases | None,
    on_bytes: Callable[[int], None],
    raise_if_stopped: Callable[[], None],
) -> list[Assignment]:
    """Hands the work to the flow's task runner, and returns what other runs have leased."""
    on_cluster = has_a_cluster()
    here = None if on_cluster else _InThisProcess(data, on_bytes)
    at_once = SUBMITTED_TO_A_CLUSTER if on_cluster else 1  # The tokenizer uses every core of this process.
    leased_to_others = []

    def submitted() -> Iterator[tuple[Assignment, Any]]:
        for number, assignment in enumerate(left, 1):
            raise_if_stopped()
            if leases and not leases.take(assignment.key):
                leased_to_others.append(assignment)
            else:
                yield assignment, _submit(data, tokenizer, assignment, f"{number}/{len(left)}", here)

    def while_waiting() -> None:
        raise_if_stopped()
        if leases:
            leases.keep()

    def on_result(assignment: Assignment, unreported_bytes: int) -> None:
        if leases:
            leases.release(assignment.key)
        on_bytes(unreported_bytes)

    def on_abandoned(assignment: Assignment) -> None:
        if leases:
            with suppress(StoreError):  # The lease then runs out by itself.
                leases.release(assignment.key)

    await_in_order(submitted(), at_once, while_waiting, on_result, on_abandoned)
    return leased_to_others


def _submit(
    data: Store, tokenizer: TokenizerRef | None, work: Assignment, label: str, here: _InThisProcess | None
) -> Any:
    # As JSON, since Prefect would search each of thousands of records for futures.
    return submit(tokenize_piece, data.url, data.retry_seconds, tokenizer, work.model_dump_json(), label, here)


@pipeline_task("tokenize-piece", "tokenize-piece {label}")
def tokenize_piece(
    data_url: str,
    retry_seconds: float,
    tokenizer: TokenizerRef | None,
    work: str,
    label: str,
    here: _InThisProcess | None,
) -> int:
    """Returns the bytes of progress that it could not report itself."""
    data, on_bytes = here or _InThisProcess(open_store(data_url, retry_seconds), lambda _: None)
    assignment = Assignment.model_validate_json(work)
    tokenizing.tokenize(data, Tokenizer.fetch(data, tokenizer.file if tokenizer else None), assignment, on_bytes)
    if here:
        return 0
    release_unpacked_archives()  # A worker outlives the preparation.
    return assignment.size
