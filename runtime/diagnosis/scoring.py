"""Chooses the weights that score a batch, and adds up the loss by document and by file.

Weights that have diverged find all text hard, and weights that have trained on a batch find it too easy. So the first
choice is a healthy checkpoint that has not seen the batch, as near to its step as can be. A short run may have no
healthy checkpoint at all. Each token is then scored by how rare it is in the corpus, which still shows most junk.

Junk that is in every batch is learned, and a tokenizer cuts it into tiny tokens, each of which is then no harder than a
token of prose. So text also counts as hard by its loss per byte.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import BadInputError, DamagedCheckpointError
from ...core.order.segments import Segment, Segments, segment_of, spans
from ...core.records import IGNORE
from ...data.dataset.batches import Batch, Batches, token_shares
from ...data.dataset.manifest import read_manifest
from ...data.dataset.provenance import Fragment, TracedBatch
from ...data.tokenizer.tokenizer import Tokenizer
from ...storage.run import layout
from ...storage.run.checkpoints import Reference, reading
from ...storage.run.health_summary import ordinary_rise
from ...storage.run.ledger import Head
from ...storage.run.state import Checkpoint
from ...storage.store import Store
from ..checkpoint_reader import OpenedCheckpoint
from .histories import History, has_same_level
from .results import FileLoss, Scorer

log = logging.getLogger(__name__)

# A token that the sample of the corpus lacks is taken to be this rare. The sample has about half a million.
_RAREST_SHARE = 1e-6
# Text is hard if it is at least this many nats above the usual loss.
_HARD_EXCESS = 1.0
# Sound sources differ too, as prose and code do. So it must also lose this share of the gain over guessing.
_HARD_SHARE_OF_GAIN = 1 / 3
# Per byte, it must be one bit above the typical document, and half as high again. Prose and code differ by less.
_HARD_NATS_PER_BYTE = math.log(2)
_HARD_SHARE_PER_BYTE = 0.5
# A few tokens are often hard by chance. This is three standard deviations of one token's loss.
_CHANCE_NATS = 9
# Among many files one is always the hardest. It matters only if it raises the loss of the whole batch by this much.
_SMALLEST_EFFECT = 0.02
# This many rows of an ordinary batch give the usual loss to within a few hundredths.
_REFERENCE_ROWS = 64

TokenLosses = Callable[[Batch], NDArray[Any]]


class Weights(NamedTuple):
    """A checkpoint, and how well it would judge one batch."""

    checkpoint: Checkpoint
    history: History
    healthy: bool
    trained_on_batch: bool


def stored_weights(histories: Sequence[History], history: History, step: int) -> list[Weights]:
    """Lists every stored checkpoint, with the best judge of that history's step first."""
    state = histories[0].state
    by_slot = {each.slot: each for each in histories[1:]}
    owners = {each.id: (each, by_slot[left.slot]) for left in state.left_histories for each in left.checkpoints}
    owners |= {checkpoint.id: (checkpoint, histories[0]) for checkpoint in state.checkpoints}
    found = []
    for checkpoint, owner in owners.values():
        is_random = checkpoint.step == 0 and not state.origins
        trained = takes_batch(owner.segments, checkpoint.step, segment_of(history.segments, step), step)
        found.append(Weights(checkpoint, owner, _is_healthy(checkpoint, owner) and not is_random, trained))
    return sorted(found, key=lambda each: (not each.healthy, each.trained_on_batch, abs(each.checkpoint.step - step)))


def _is_healthy(checkpoint: Checkpoint, history: History) -> bool:
    trouble = history.trend.trouble_at(checkpoint.step)
    return not trouble or trouble.kind == "skipped" or (trouble.kind == "spike" and trouble.healed)


def takes_batch(segments: Segments, last_step: int, segment: Segment, step: int) -> bool:
    """Says whether `segments` train on any row of that segment's `step`, in the same epoch, by `last_step`."""
    starts = segment.positions_after(step - 1)
    stops = segment.positions_after(step)
    for other, end in spans(segments, last_step):
        has_same_order = (other.dataset, other.seq_len, other.seed) == (segment.dataset, segment.seq_len, segment.seed)
        if has_same_order and other.after_step < last_step:
            firsts = map(max, starts, other.positions_after(other.after_step))
            lasts = map(min, stops, other.positions_after(min(end, last_step)))
            if any(first < last for first, last in zip(firsts, lasts, strict=True)):
                return True
    return False


class Judge(NamedTuple):
    scorer: Scorer
    token_losses: TokenLosses
    guessing_loss: float
    """The loss of guessing each token by its frequency."""
    noise: float
    """The standard deviation of a batch's loss."""

    @property
    def is_reliable(self) -> bool:
        """Only weights that a person has named can be unhealthy, and nothing is concluded from those."""
        return self.scorer.healthy or self.scorer.step is None

    def finds_hard(self, loss: float) -> bool:
        """Says whether the loss of a whole batch is more than the run's ordinary batches would give."""
        usual = self.scorer.usual_loss
        return math.isinf(loss) or (usual is not None and loss > usual + ordinary_rise(usual, self.noise))


def choose_judge(
    store: Store,
    head: Head,
    histories: Sequence[History],
    history: History,
    step: int,
    *,
    checkpoint_step: int | None,
    hardware: Mapping[str, Any] | None,
    trust_code: bool,
) -> Judge:
    """`checkpoint_step` names the weights, however well they would judge."""
    data = layout.data_store(store, histories[0].state.config)
    stored = stored_weights(histories, history, step)
    candidates = [each for each in stored if each.healthy]
    if checkpoint_step is not None:
        candidates = [each for each in stored if each.checkpoint.step == checkpoint_step]
    if checkpoint_step is not None and not candidates:
        steps = ", ".join(map(str, sorted({each.checkpoint.step for each in stored})))
        raise BadInputError(
            f"{store.url} keeps no checkpoint at step {checkpoint_step}.",
            f"Choose one of the steps {steps}." if steps else "Leave --checkpoint out.",
        )
    for weights in candidates:
        try:
            token_losses = _load(store, head, weights.checkpoint, hardware, trust_code)
        except DamagedCheckpointError as error:  # A run that is training may also have deleted it by now.
            if checkpoint_step is not None:
                raise
            log.warning("%s That checkpoint is passed over.", error.cause)
        else:
            scorer = _scorer_of(weights, history, step, _ordinary_loss(data, history, step, token_losses))
            return Judge(scorer, token_losses, history.state.scale.guessing_loss, history.trend.noise)
    return _by_frequency(data, history, step)


def _load(
    store: Store, head: Head, checkpoint: Checkpoint, hardware: Mapping[str, Any] | None, trust_code: bool
) -> TokenLosses:
    from ..inference import load_opened  # It loads torch, which the list of the worst steps does without.

    @contextmanager
    def opening() -> Iterator[OpenedCheckpoint]:
        assert head.state
        with reading(store, checkpoint) as manifest:
            yield OpenedCheckpoint(Reference(store.url, None), store, head, head.state, checkpoint, manifest)

    model = load_opened(opening(), hardware, trust_code).model
    log.info("Scoring with the weights of step %s, on %s.", f"{checkpoint.step:,}", model.machine.device_name)
    return lambda batch: model.token_losses(*batch)


def _ordinary_loss(data: Store, history: History, step: int, token_losses: TokenLosses) -> float | None:
    """Scores some rows of an ordinary step before this one. Weights near a divergence are worse than the trend."""
    segment = segment_of(history.segments, step)
    earlier = range(step - 1, history.segments[0].after_step, -1)
    reference = next((each for each in earlier if not history.trend.trouble_at(each)), None)
    if reference is None or not has_same_level(segment_of(history.segments, reference), segment):
        return None
    with closing(Batches(data, history.segments)) as batches:
        whole = batches.at(reference, read_ahead=False)
    stride = math.ceil(len(whole.rows) / _REFERENCE_ROWS)  # The rows come source by source.
    batch = Batch(*(np.ascontiguousarray(array[::stride]) for array in whole))
    loss = float(token_losses(batch).sum()) / max(1, int((batch.targets != IGNORE).sum()))
    return loss if math.isfinite(loss) else None


def _scorer_of(weights: Weights, history: History, step: int, ordinary_loss: float | None) -> Scorer:
    its_step = weights.checkpoint.step
    its_segment = segment_of(weights.history.segments, its_step)
    segment = segment_of(history.segments, step)
    # The highest estimate is taken, so that a batch is never called hard for a fault of the weights or the estimate.
    estimates = [ordinary_loss, weights.history.trend.at(its_step)]
    if not has_same_level(its_segment, segment):
        estimates.append(history.trend.at(step))
    usual = max((loss for loss in estimates if loss is not None), default=None)

    text = f"the weights of step {its_step:,}"
    if weights.history.number:
        text += f" in history {weights.history.number}"
    text += ", which are healthy" if weights.healthy else ", which are not healthy and may find any text hard"
    if weights.trained_on_batch:
        text += ". They had trained on this batch, so its losses are lower than they were at the time."
    elif its_segment.dataset != segment.dataset or _has_repeated(its_segment, its_step) or _has_repeated(segment, step):
        text += ". They had not trained on this batch, but may have seen its text in another epoch."
    else:
        text += " and had not trained on this batch."
    return Scorer(
        step=its_step,
        healthy=weights.healthy,
        trained_on_batch=weights.trained_on_batch,
        usual_loss=usual,
        description=text,
    )


def _has_repeated(segment: Segment, step: int) -> bool:
    return any(taken > rows for taken, rows in zip(segment.positions_after(step), segment.epoch_rows, strict=True))


def _by_frequency(data: Store, history: History, step: int) -> Judge:
    segment = segment_of(history.segments, step)
    dataset = read_manifest(data, segment.dataset)
    shares = np.zeros(dataset.vocabulary)
    for token, share in token_shares(data, dataset.train, segment.weights).items():
        shares[token] = share
    shares /= shares.sum() or 1
    nats = -np.log(np.maximum(shares, _RAREST_SHARE))
    entropy = float(shares @ nats)
    description = "how rare each token is in the corpus, since no healthy checkpoint is kept."
    scorer = Scorer(step=None, healthy=False, trained_on_batch=False, usual_loss=entropy, description=description)

    def token_losses(batch: Batch) -> NDArray[Any]:
        return np.where(batch.targets == IGNORE, 0, nats[batch.rows[:, 1:]])

    return Judge(scorer, token_losses, entropy, history.trend.noise)


class Total(NamedTuple):
    """The loss of some targets."""

    nats: float
    targets: int
    text_bytes: int
    """The targets spell this many. It is 0 without a tokenizer."""

    @property
    def loss(self) -> float:
        return self.nats / max(1, self.targets)

    @property
    def finite_loss(self) -> float | None:
        return self.loss if math.isfinite(self.loss) else None

    @property
    def bits_per_byte(self) -> float | None:
        return self.nats / math.log(2) / self.text_bytes if self.text_bytes and math.isfinite(self.nats) else None

    @classmethod
    def of(cls, totals: Sequence["Total"]) -> "Total":
        nats = sum(total.nats for total in totals)
        return cls(nats, sum(total.targets for total in totals), sum(total.text_bytes for total in totals))


class ScoredBatch:
    def __init__(self, traced: TracedBatch, judge: Judge, tokenizer: Tokenizer | None) -> None:
        self.traced = traced
        losses = np.nan_to_num(judge.token_losses(traced.batch).astype(float), nan=np.inf, posinf=np.inf)
        self.fragments: list[tuple[Fragment, Total]] = []
        by_file: defaultdict[tuple[str, str | None], list[Total]] = defaultdict(list)
        for fragment in traced.fragments:
            targets = traced.batch.targets[fragment.targets]
            is_target = targets != IGNORE
            text_bytes = int(tokenizer.byte_lengths[targets[is_target]].sum()) if tokenizer else 0
            total = Total(float(losses[fragment.targets][is_target].sum()), int(is_target.sum()), text_bytes)
            self.fragments.append((fragment, total))
            by_file[fragment.source, fragment.file.blob.url if fragment.file else None].append(total)
        totals = [total for _, total in self.fragments]
        self.total = Total.of(totals)

        # Junk that is spread over all steps is a part of the usual loss, but not of that of the typical document.
        typical = _weighted_median([(total.loss, total.targets) for total in totals])
        self._usual = min(typical, math.inf if judge.scorer.usual_loss is None else judge.scorer.usual_loss)
        self._margin = max(_HARD_EXCESS, _HARD_SHARE_OF_GAIN * (judge.guessing_loss - self._usual))
        spelt = [total for total in totals if total.text_bytes]
        self._usual_per_byte = _weighted_median([(total.nats / total.text_bytes, total.text_bytes) for total in spelt])
        self._margin_per_byte = max(_HARD_NATS_PER_BYTE, _HARD_SHARE_PER_BYTE * self._usual_per_byte)

        ranked = sorted(by_file.items(), key=lambda item: -self.excess_nats(Total.of(item[1])))
        self.files = [self._file_loss(source, url, totals) for (source, url), totals in ranked]
        """Those that add most to the loss come first."""
        excess = [max(0.0, self.excess_nats(Total.of(totals))) for _, totals in ranked]
        self.share_of_first_file = excess[0] / sum(excess) if 0 < sum(excess) < math.inf else 0.0
        """The first file has this share of all the loss beyond the usual."""

    def is_hard(self, total: Total) -> bool:
        return self._hardness(total) > 1 and self.excess_nats(total) > _CHANCE_NATS * math.sqrt(total.targets)

    def is_ordinary(self, total: Total) -> bool:
        return self._hardness(total) < 1 / 2

    def excess_nats(self, total: Total) -> float:
        """Returns the loss beyond what usual text would have with as many tokens, or with as many bytes."""
        if math.isinf(total.nats):
            return math.inf
        by_bytes = self._usual_per_byte * total.text_bytes if total.text_bytes else math.inf
        return total.nats - min(self._usual * total.targets, by_bytes)

    def _hardness(self, total: Total) -> float:
        """It is 0 for usual text, and 1 at the margin, per token or per byte."""
        if math.isinf(total.nats):
            return math.inf
        per_token = (total.loss - self._usual) / self._margin
        if not total.text_bytes:
            return per_token
        return max(per_token, (total.nats / total.text_bytes - self._usual_per_byte) / self._margin_per_byte)

    def _file_loss(self, source: str, url: str | None, totals: Sequence[Total]) -> FileLoss:
        total = Total.of(totals)
        return FileLoss(
            source=source,
            file=url,
            documents=len(totals),
            targets=total.targets,
            loss=total.finite_loss,
            bits_per_byte=total.bits_per_byte,
            stands_out=self.is_hard(total) and self.excess_nats(total) > _SMALLEST_EFFECT * self.total.targets,
        )


def _weighted_median(values: Sequence[tuple[float, int]]) -> float:
    left = sum(weight for _, weight in values) / 2
    for value, weight in sorted(values):
        left -= weight
        if left <= 0:
            return value
    return 0.0
