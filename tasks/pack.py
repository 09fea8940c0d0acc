"""Stage 2: joins the documents into checksummed blocks, and holds out the validation split."""

from ..core.records import Record
from ..storage.dataset import packing
from ..storage.dataset.manifest import Dataset
from ..storage.tokenizer.tokenizer import Tokenizer
from .session.session import Job
from .stage import stage
from .tokenize import Tokenized
from .tracking.events import Advanced


class Packed(Record):
    tokenized: Tokenized
    reused: bool


@stage("pack")
def pack(job: Job, tokenized: Tokenized) -> Packed:
    dataset = job.data.read_record(tokenized.manifest, Dataset)
    if dataset and not dataset.missing_shards(job.data):
        return Packed(tokenized=tokenized, reused=True)

    def on_progress(done: int, total: int) -> None:
        job.publish(Advanced("pack", done, total))
        job.raise_if_stopped()

    tokenizer = Tokenizer.fetch(job.data, tokenized.tokenizer.file) if tokenized.tokenizer else None
    corpus, share = job.setup.corpus, job.setup.config.data.validation_share
    job.data.publish(tokenized.manifest, packing.pack(job.data, corpus, tokenizer, share, on_progress))
    return Packed(tokenized=tokenized, reused=False)
