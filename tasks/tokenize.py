"""Stage 1: turns the corpus into pieces of tokens in the store."""

import logging
import time
from collections.abc import Callable

from ..core.config import TrainedTokenizer
from ..core.records import Record
from ..storage.corpus.inventory import Corpus, unhashed_bytes, with_hashes
from ..storage.dataset import pieces
from ..storage.dataset.manifest import Dataset, manifest_path
from ..storage.dataset.pieces import Assignment, Pieces
from ..storage.store import StoredFile, digest_of, open_store, seal
from ..storage.tokenizer.bpe import train_bpe
from ..storage.tokenizer.tokenizer import Tokenizer
from .control.job import Job, open_job
from .history.events import Advanced
from .stage import stage

log = logging.getLogger(__name__)

_SUBMITTED = 64


class TokenizerRef(Record):
    file: StoredFile
    sha256: str


class Tokenized(Record):
    corpus: StoredFile
    tokenizer: TokenizerRef | None
    manifest: str
    """Where the dataset is, or will be."""
    reused: bool
    started: float


@stage("tokenize")
def tokenize(job: Job) -> Tokenized:
    started, config = time.time(), job.setup.config
    corpus = with_hashes(job.setup.corpus, _meter(job, "read", unhashed_bytes(job.setup.corpus)))
    tokenizer = _tokenizer(job, corpus)
    sha256 = tokenizer.sha256 if tokenizer else None
    manifest = manifest_path(corpus, sha256, config.data.validation_share)

    packed = job.data.read_record(manifest, Dataset)
    assignments = (
        [] if packed and not packed.missing_shards(job.data) else Pieces(job.data, sha256).assignments(corpus.files)
    )
    job.on_tokenized = _meter(job, "tokenize", sum(assignment.size for assignment in assignments))
    _spread(job, tokenizer, assignments)

    inventory = seal(corpus)
    stored = StoredFile.of(f"corpora/{digest_of(inventory.decode())}.json", inventory)
    if job.data.read(stored.path) != inventory:
        job.data.write(stored.path, inventory)
    return Tokenized(corpus=stored, tokenizer=tokenizer, manifest=manifest, reused=not assignments, started=started)


def _spread(job: Job, tokenizer: TokenizerRef | None, assignments: list[Assignment]) -> None:
    """The flow's task runner decides where pieces run. Few are submitted at a time, so a stop is prompt."""
    waiting = []
    try:
        for number, assignment in enumerate(assignments, 1):
            job.keep_going()
            waiting.append(tokenize_piece.submit(job.data.url, tokenizer, assignment, f"{number}/{len(assignments)}"))
            if len(waiting) > _SUBMITTED:
                waiting.pop(0).result()
        while waiting:
            waiting.pop(0).result()
    finally:
        for future in waiting:
            future.wait()


@stage("tokenize-piece", "tokenize-piece {label}")
def tokenize_piece(data_url: str, tokenizer: TokenizerRef | None, assignment: Assignment, label: str) -> None:
    job = open_job()  # there is none on another machine
    data = job.data if job else open_store(data_url, patience=300)
    on_bytes = job.on_tokenized if job else lambda _: None
    on_bytes(0)
    pieces.tokenize(data, Tokenizer.fetch(data, tokenizer.file) if tokenizer else None, assignment, on_bytes)


def _meter(job: Job, name: str, total: int) -> Callable[[int], None]:
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        job.publish(Advanced(name, done := done + amount, total))
        job.keep_going()

    return advance


def _tokenizer(job: Job, corpus: Corpus) -> TokenizerRef | None:
    state, choice = job.state, job.setup.config.tokenizer
    if tokenizer := job.setup.tokenizer:
        return TokenizerRef(file=tokenizer.save(job.data), sha256=tokenizer.sha256)
    if state.plan and (state.checkpoints or not isinstance(choice, TrainedTokenizer)):
        file, sha256 = state.plan.tokenizer, state.plan.tokenizer_sha256
        return TokenizerRef(file=file, sha256=sha256) if file and sha256 else None
    assert isinstance(choice, TrainedTokenizer)
    if any(file.holds_tokens for file in corpus.files):
        return None  # ids made elsewhere would mean nothing under a new tokenizer
    path = f"tokenizers/trained-{digest_of([corpus.keys[0], choice.vocab_size])}.json"
    if trained := job.data.read_record(path, TokenizerRef):
        return trained
    log.info("Training a tokenizer with %s entries.", f"{choice.vocab_size:,}")
    tokenizer = train_bpe([file for part in corpus.train for file in part], choice.vocab_size, job.keep_going)
    return job.data.publish(path, TokenizerRef(file=tokenizer.save(job.data), sha256=tokenizer.sha256))
