"""Stage 2: joins the documents into checksummed blocks, and holds out the validation split."""

from ..core.errors import DamagedError
from ..core.records import Record
from ..data.corpus.inventory import Corpus
from ..data.corpus.rules import Rules
from ..data.dataset import packing
from ..data.dataset.manifest import Dataset
from ..data.dataset.pieces import Pieces
from ..data.tokenizer.tokenizer import Tokenizer
from ..monitoring.events import Advanced
from ..runtime.session.session import Session
from .stage import stage
from .tokenize import Tokenized


class Packed(Record):
    tokenized: Tokenized
    reused: bool


@stage("pack")
def pack(session: Session, tokenized: Tokenized) -> Packed:
    data, plan = session.data, session.state.plan
    dataset = data.read_record(tokenized.manifest, Dataset)
    if not (reused := bool(dataset and not dataset.missing_shards(data))):
        _pack(session, tokenized)
    # A kill may have come between packing and this, and then the run is not bound to the dataset yet.
    is_new = not (reused and plan and plan.manifest == tokenized.manifest)
    # Today's readers might not give the tokens of format 1 again.
    if is_new and session.setup.corpus.rules >= Rules.V2:
        Pieces(data, tokenized.tokenizer.sha256 if tokenized.tokenizer else None).refresh().delete_packed()
    return Packed(tokenized=tokenized, reused=reused)


def _pack(session: Session, tokenized: Tokenized) -> None:
    def on_progress(done: int, total: int) -> None:
        session.publish(Advanced("pack", done, total))
        session.raise_if_stopped()

    data = session.data
    tokenizer = Tokenizer.fetch(data, tokenized.tokenizer.file if tokenized.tokenizer else None)
    corpus = data.fetch_record(tokenized.corpus, Corpus)
    dataset = data.publish(tokenized.manifest, packing.pack(data, corpus, tokenizer, tokenized.packing, on_progress))
    if missing := dataset.missing_shards(data):
        raise DamagedError(
            f"{data.url}/{missing[0].path} is missing, and the corpus no longer gives its tokens.",
            "Restore it from a copy, or start a new run with `init_from`.",
        )
