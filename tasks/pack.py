"""Task 2: joins the pieces into shards of checksummed blocks, and holds out the validation split.

The result is a dataset, whose manifest is named by all that went into it. The pieces are then deleted, so that the
tokens are stored once. Whoever needs them again reads them back from the shards. The signatures by which near copies
are found are the slow part, so a cluster computes them first, if the flow has one.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ..core.errors import DamagedError
from ..core.records import Record
from ..data.corpus.inventory import Corpus
from ..data.corpus.rules import Rules
from ..data.dataset import packing
from ..data.dataset.manifest import Dataset
from ..data.dataset.pieces import Pieces
from ..data.dataset.signatures import SignatureJob, signatures_of
from ..data.tokenizer.tokenizer import Tokenizer
from ..runtime.session.recorder import ProgressMeter
from ..storage.run.state import RunState
from ..storage.store import Store, open_store
from .task import SUBMITTED_TO_A_CLUSTER, await_in_order, has_a_cluster, pipeline_task, submit
from .tokenize import Tokenized, TokenizerRef


class Packed(Record):
    tokenized: Tokenized
    reused: bool


@pipeline_task("pack")
def pack(tokenized: Tokenized, state: RunState, data: Store, meter: ProgressMeter) -> Packed:
    dataset = data.read_record(tokenized.manifest, Dataset)
    reused = bool(dataset and not dataset.missing_shards(data))
    if not reused:
        _pack(tokenized, data, meter)

    # A kill may have come after packing and before the pieces were deleted. Then the run is not bound to it yet.
    is_bound = reused and state.plan and state.plan.manifest == tokenized.manifest
    # Today's readers might not give the tokens of the first rules again, so those pieces stay.
    if not is_bound and tokenized.rules >= Rules.V2:
        Pieces(data, tokenized.tokenizer_sha256).refresh().delete_packed()
    return Packed(tokenized=tokenized, reused=reused)


def _pack(tokenized: Tokenized, data: Store, meter: ProgressMeter) -> None:
    tokenizer = Tokenizer.fetch(data, tokenized.tokenizer.file if tokenized.tokenizer else None)
    corpus = data.fetch_record(tokenized.corpus, Corpus)
    if tokenized.packing.deduplicate == "near" and has_a_cluster():
        _spread_signatures(data, corpus, tokenized.tokenizer, meter)
    dataset = packing.pack(data, corpus, tokenizer, tokenized.packing, partial(meter.report, "pack"))
    # An earlier manifest under this name stays, and its shards may not be the ones that were just written.
    missing = data.publish(tokenized.manifest, dataset).missing_shards(data)
    if missing:
        raise DamagedError(
            f"{data.url}/{missing[0].path} is missing, and the corpus no longer gives its tokens.",
            "Restore it from a copy, or start a new run with `init_from`.",
        )


def _spread_signatures(data: Store, corpus: Corpus, tokenizer: TokenizerRef | None, meter: ProgressMeter) -> None:
    pieces = Pieces(data, tokenizer.sha256 if tokenizer else None).refresh()
    stored = {f"{pieces.signature_folder}/{name}" for name in data.names(pieces.signature_folder)}
    # A job names each of its files, so the jobs are listed twice rather than held.
    left = {job.path: job.tokens for job in packing.signature_jobs(pieces, corpus) if job.path not in stored}
    count = len(left)
    on_tokens = meter.counter("compare", sum(left.values()))

    def submitted() -> Iterator[tuple[str, Any]]:
        for job in packing.signature_jobs(pieces, corpus):
            if left.pop(job.path, None) is not None:
                label = f"{count - len(left)}/{count}"
                yield job.path, submit(minhash, data.url, data.retry_seconds, tokenizer, job.model_dump_json(), label)

    await_in_order(submitted(), SUBMITTED_TO_A_CLUSTER, meter.raise_if_stopped, lambda _, tokens: on_tokens(tokens))


@pipeline_task("minhash", "minhash {label}")
def minhash(data_url: str, retry_seconds: float, tokenizer: TokenizerRef | None, work: str, label: str) -> int:
    """Stores the signatures of one job, and returns the number of its tokens."""
    data = open_store(data_url, retry_seconds)
    job = SignatureJob.model_validate_json(work)
    signatures_of(data, Tokenizer.fetch(data, tokenizer.file if tokenizer else None), job)
    return job.tokens
