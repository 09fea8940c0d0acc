"""Stage 2: joins the documents into checksummed blocks, and holds out the validation split."""

from ..core.records import Record
from ..storage.corpus.inventory import Corpus
from ..storage.dataset import packing
from ..storage.dataset.manifest import Dataset
from ..storage.tokenizer.tokenizer import Tokenizer
from .session.session import Session
from .stage import stage
from .tokenize import Tokenized
from .tracking.events import Advanced


class Packed(Record):
    tokenized: Tokenized
    reused: bool


@stage("pack")
def pack(session: Session, tokenized: Tokenized) -> Packed:
    dataset = session.data.read_record(tokenized.manifest, Dataset)
    if dataset and not dataset.missing_shards(session.data):
        return Packed(tokenized=tokenized, reused=True)

    def on_progress(done: int, total: int) -> None:
        session.publish(Advanced("pack", done, total))
        session.raise_if_stopped()

    tokenizer = Tokenizer.fetch(session.data, tokenized.tokenizer.file if tokenized.tokenizer else None)
    corpus, share = session.data.fetch_record(tokenized.corpus, Corpus), tokenized.validation_share
    session.data.publish(tokenized.manifest, packing.pack(session.data, corpus, tokenizer, share, on_progress))
    return Packed(tokenized=tokenized, reused=False)
