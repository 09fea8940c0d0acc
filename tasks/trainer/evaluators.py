"""Evaluates and samples a network."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from ...core.config import Config
from ...core.errors import BadInputError, DivergedError
from ...core.records import IGNORE, Evaluation, Sampling
from ...model.network.generation import generate
from ...model.training.language_model import LanguageModel
from ...storage.dataset.batches import Batch, validation_rows
from ...storage.dataset.blocks import BlockReader, cache_for
from ...storage.dataset.manifest import Dataset
from ...storage.dataset.tokens import Tokens
from ...storage.store import Store, urls
from ...storage.tokenizer.tokenizer import Tokenizer


def validation_sources(
    data: Store, dataset: Dataset, config: Config, seq_len: int, most_tokens: int | None
) -> dict[str, Iterator[Tokens]]:
    """The rows of each source. A limit is shared in proportion to their sizes."""
    paths = [source.path for source in config.data.validation_sources or (part[0] for part in config.data.parts)]
    names = [urls.basename(path) for path in paths]
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names, 1)]
    total = sum(stream.tokens for stream in dataset.validation) or 1

    def rows(reader: BlockReader) -> Iterator[Tokens]:
        share = None if most_tokens is None else max(1, most_tokens * reader.stream.tokens // total)
        try:
            yield from validation_rows(reader, seq_len, share)
        finally:
            reader.close()

    disk = cache_for(data, config.hardware.cache_gb)
    return {name: rows(BlockReader(data, stream, disk)) for name, stream in zip(names, dataset.validation, strict=True)}


def score(
    scorer: LanguageModel,
    sources: Mapping[str, Iterable[Tokens]],
    seq_len: int,
    tokenizer: Tokenizer | None,
    go_on: Callable[[], bool],
) -> Evaluation | None:
    """Weighted by token. None if `go_on` said no."""
    nats, tokens, text_bytes = dict.fromkeys(sources, 0.0), dict.fromkeys(sources, 0), 0
    for name, source in sources.items():
        rows = iter(source)
        while some := list(itertools.islice(rows, scorer.rows_at_once(seq_len))):
            if not go_on():
                return None
            batch = Batch.of(some, seq_len)
            targets = batch.targets[batch.targets != IGNORE]
            nats[name] += scorer.nats(*batch)
            tokens[name] += len(targets)
            text_bytes += int(tokenizer.byte_lengths[targets].sum()) if tokenizer else 0
    if not sum(tokens.values()):
        raise BadInputError(
            "There is no target token to evaluate on.", "Give the run validation text, or name some with --data."
        )
    if not math.isfinite(sum(nats.values())):
        raise DivergedError("The validation loss is not finite.", "Roll back to an earlier checkpoint.")
    by_source = {name: nats[name] / count for name, count in tokens.items() if count and len(tokens) > 1}
    return Evaluation.from_sums(sum(nats.values()), sum(tokens.values()), text_bytes).replace(loss_by_source=by_source)


def continuation(scorer: LanguageModel, tokenizer: Tokenizer, prompt: str, sampling: Sampling, context: int) -> str:
    """The text after the prompt, up to the end of its document. An empty prompt starts a new one."""
    ids = tokenizer.encode([prompt])[0].tolist() or [tokenizer.end_of_text]
    layers = 0 if scorer.config.model.factory else scorer.config.model.layers
    tokens = generate(scorer.logits, ids, sampling, context=context, vocabulary=tokenizer.vocabulary, layers=layers)
    new = list(itertools.takewhile(lambda token: token != tokenizer.end_of_text, tokens))
    # Decoded together, since some tokenizers drop the space that starts a text.
    return tokenizer.decode(ids + new).removeprefix(tokenizer.decode(ids))
