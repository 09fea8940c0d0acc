"""Stage 1: turns the corpus into pieces of tokens in the store."""

import hashlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from prefect.context import FlowRunContext, TaskRunContext
from prefect.task_runners import ThreadPoolTaskRunner

from ..core.config import TrainedTokenizer
from ..core.errors import BadInputError, DamagedError, StoreError
from ..core.records import Record
from ..data.corpus.archives import delete_unpacked_archives, release_unpacked_archives
from ..data.corpus.inventory import Corpus, unhashed_bytes, with_hashes
from ..data.dataset import tokenizing
from ..data.dataset.assignments import Assignment, assignments_for, unfinished
from ..data.dataset.leases import Leases, mark_as_shared
from ..data.dataset.manifest import Dataset, Packing, manifest_path
from ..data.dataset.pieces import Pieces
from ..data.tokenizer.bpe import train_bpe
from ..data.tokenizer.tokenizer import Tokenizer
from ..monitoring.events import Advanced
from ..runtime.session.session import Session
from ..runtime.setup.checks import Setup
from ..runtime.setup.conversations import fitted, has_conversations
from ..storage.run import layout
from ..storage.store import Store, StoredFile, digest_of, open_store, seal
from ..storage.sweeps import uses_tokens_of_its_sweep
from .stage import stage

log = logging.getLogger(__name__)

_SUBMITTED_TO_A_CLUSTER = 256
_POLL_SECONDS = 0.5


class TokenizerRef(Record):
    file: StoredFile
    sha256: str


class Tokenized(Record):
    corpus: StoredFile
    tokenizer: TokenizerRef | None
    seq_len: int
    """This is `train.seq_len`, which may have been chosen to fit the conversations."""
    manifest: str
    """Where the dataset is, or will be."""
    packing: Packing
    passed_over: dict[str, int]
    reused: bool
    started: float


class _InThisProcess(NamedTuple):
    """A piece that is tokenized on another machine cannot be given these."""

    data: Store
    on_bytes: Callable[[int], None]


@stage("tokenize")
def tokenize(session: Session, setup: Setup) -> Tokenized:
    started = time.time()
    if setup.config.data.store and not uses_tokens_of_its_sweep(session.store, setup.config):
        mark_as_shared(session.data)
    corpus = with_hashes(setup.corpus, _meter(session, "read", unhashed_bytes(setup.corpus)))
    tokenizer = _tokenizer(session, setup, corpus)
    sha256 = tokenizer.sha256 if tokenizer else None
    stored = _save_inventory(session, corpus)

    config = setup.config
    manifest = manifest_path(corpus, sha256, Packing.of(config, corpus))
    packed = session.data.read_record(manifest, Dataset)
    missing = packed.missing_shards(session.data) if packed else []
    try:
        reused = bool(packed and not missing) or not _tokenize_the_rest(session, corpus, tokenizer)
    except BadInputError as error:
        if not missing:
            raise
        raise DamagedError(
            f"{session.data.url}/{missing[0].path} is missing, and cannot be made again. {error.cause}",
            "Restore it from a copy, or run the config where the corpus is.",
        ) from None
    delete_unpacked_archives()

    is_bound = session.state.plan and session.state.plan.manifest == manifest
    if has_conversations(corpus) and (len(setup.seq_lens) > 1 or not is_bound):
        pieces = Pieces(session.data, sha256).refresh()
        config = fitted(config, setup.seq_lens, corpus, pieces, session.raise_if_stopped)
    packing = Packing.of(config, corpus)
    return Tokenized(
        corpus=stored,
        tokenizer=tokenizer,
        seq_len=config.train.seq_len,
        manifest=manifest_path(corpus, sha256, packing),
        packing=packing,
        passed_over=corpus.passed_over,
        reused=reused,
        started=started,
    )


def _save_inventory(session: Session, corpus: Corpus) -> StoredFile:
    inventory = seal(corpus)
    stored = StoredFile.of(f"corpora/{hashlib.sha256(inventory).hexdigest()}.json", inventory)
    return stored if session.data.read(stored.path) == inventory else session.data.put(stored.path, inventory)


def _tokenize_the_rest(session: Session, corpus: Corpus, tokenizer: TokenizerRef | None) -> bool:
    """Returns whether anything was left to tokenize."""
    pieces = Pieces(session.data, tokenizer.sha256 if tokenizer else None).refresh()
    left = wanted = assignments_for(corpus, pieces)
    on_bytes = _meter(session, "tokenize", sum(assignment.size for assignment in wanted))
    leases = Leases(session.data, session.store.url) if session.setup.config.data.store else None
    rounds = 0
    while put_off := _spread(session, tokenizer, left, leases, on_bytes):
        if (rounds := rounds + 1) == 2:
            log.info("Waiting for another run, which is tokenizing the rest in %s.", session.data.url)
        time.sleep(_POLL_SECONDS * min(rounds - 1, 10))
        left = unfinished(put_off, pieces.refresh())
        on_bytes(sum(it.size for it in put_off) - sum(it.size for it in left))
    if wanted and tokenizer and (used := Tokenizer.fetch(session.data, tokenizer.file)):
        used.release_fast_encoder()
    return bool(wanted)


def _spread(
    session: Session,
    tokenizer: TokenizerRef | None,
    left: list[Assignment],
    leases: Leases | None,
    on_bytes: Callable[[int], None],
) -> list[Assignment]:
    """Hands the work to the flow's task runner, and returns what was left to other runs."""
    context = FlowRunContext.get()
    on_cluster = context and not isinstance(context.task_runner, ThreadPoolTaskRunner)
    waiting: deque[tuple[Assignment, Any]] = deque()
    here, put_off = None if on_cluster else _InThisProcess(session.data, on_bytes), []

    def finish_oldest() -> None:
        assignment, future = waiting[0]
        while (unreported := _result_if_ready(future)) is None:
            session.raise_if_stopped()
            if leases:
                leases.keep()
        waiting.popleft()
        if leases:
            leases.release(assignment.key)
        on_bytes(unreported)

    try:
        for number, assignment in enumerate(left, 1):
            session.raise_if_stopped()
            if leases and not leases.take(assignment.key):
                put_off.append(assignment)
                continue
            waiting.append((assignment, _submit(session.data, tokenizer, assignment, f"{number}/{len(left)}", here)))
            # In this process one at a time is enough, since the tokenizer itself uses every core.
            if len(waiting) >= (_SUBMITTED_TO_A_CLUSTER if on_cluster else 1):
                finish_oldest()
        while waiting:
            finish_oldest()
    finally:
        for _, future in reversed(waiting):
            if on_cluster and hasattr(future.wrapped_future, "cancel"):
                future.wrapped_future.cancel()
        for assignment, future in waiting:
            future.wait()
            if leases:
                with suppress(StoreError):  # then it runs out by itself
                    leases.release(assignment.key)
    return put_off


def _submit(
    data: Store, tokenizer: TokenizerRef | None, work: Assignment, label: str, here: _InThisProcess | None
) -> Any:
    # Prefect sends a cluster the calling task's parameters too, and the session cannot leave this process.
    caller = TaskRunContext.get()
    with caller.model_copy(update={"parameters": {}}) if caller else nullcontext():
        # As JSON, since Prefect would search each of thousands of records for futures.
        return tokenize_piece.submit(data.url, data.retry_seconds, tokenizer, work.model_dump_json(), label, here)


def _result_if_ready(future: Any) -> int | None:
    asked = time.monotonic()
    try:
        return int(future.result(timeout=_POLL_SECONDS))
    except TimeoutError:
        if time.monotonic() - asked < _POLL_SECONDS / 2:  # the task's own error, and not the end of our wait
            raise
        return None


@stage("tokenize-piece", "tokenize-piece {label}")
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


def _meter(session: Session, name: str, total: int) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        session.publish(Advanced(name, done := done + amount, total))
        session.raise_if_stopped()

    return advance


def _tokenizer(session: Session, setup: Setup, corpus: Corpus) -> TokenizerRef | None:
    state, choice = session.state, setup.config.tokenizer
    if tokenizer := setup.tokenizer:
        return TokenizerRef(file=tokenizer.save(session.data), sha256=tokenizer.sha256)
    if state.plan and (state.checkpoints or not isinstance(choice, TrainedTokenizer)):
        file, sha256 = state.plan.tokenizer, state.plan.tokenizer_sha256
        if file and state.config.data.store != setup.config.data.store:
            session.data.copy(layout.data_store(session.store, state.config), file, file.path)
        return TokenizerRef(file=file, sha256=sha256) if file and sha256 else None
    assert isinstance(choice, TrainedTokenizer)
    if any(file.holds_tokens for file in corpus.files):
        return None  # ids made elsewhere would mean nothing under a new tokenizer
    path = f"tokenizers/trained-{digest_of([corpus.keys[0], choice.vocab_size])}.json"
    if trained := session.data.read_record(path, TokenizerRef):
        return trained
    log.info("Training a tokenizer with %s entries.", f"{choice.vocab_size:,}")
    tokenizer = train_bpe(itertools.chain(*corpus.train), choice.vocab_size, session.raise_if_stopped)
    return session.data.publish(path, TokenizerRef(file=tokenizer.save(session.data), sha256=tokenizer.sha256))
