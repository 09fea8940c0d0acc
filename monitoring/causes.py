"""Says what grew first where a run's loss rose: bad data, too high a learning rate, or growing logits.

A step's loss comes from its batch and from the weights before its update. So a loss that jumps in one step, when the
step before was ordinary, points at the batch. A fault of the model builds up instead: the loss creeps or climbs over
several steps, and norms or logits grow ahead of it. Only what was measured before the rise counts as its cause, since
afterwards everything grows. These are rules of thumb, which docs/reference/layers.md lists, so the evidence is returned
with the verdict.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import Literal, NamedTuple

from ..core.config import Config
from ..core.config.loading import as_options
from ..core.presets import optimizer_for
from ..core.records import LayerStats, Record, StepRow
from ..storage.run.health_summary import CLEAR_EXCESS, WINDOW_STEPS, noise_of

STEPS_BEFORE = 1000
"""`likely_cause` uses the rows of this many steps before the one that it is asked about."""
STEPS_AFTER = 100
"""It uses the rows of this many steps after it."""
EASY_SHARE = 0.5
"""A model learns repeated text at once, to below this share of its loss. The jump then comes when that text ends."""

# A step's loss is high if it is above the healthy level by this many standard deviations, and by this share of it.
# A window's median is far less noisy, and needs half as much.
_HIGH_SIGMAS = 4
_HIGH_SHARE = 0.04
# Noise is measured over this many steps. A loss that stays at a new level for as long has settled there.
_SETTLED_STEPS = 100
# A jump is sudden if its first step has this share of what the next few reach. An instability starts small.
_SUDDEN_SHARE = 0.6
_CLIMB_STEPS = 5
# The median of this many steps passes over one odd batch, and still shows a climb that has just begun.
_WARNING_STEPS = 3
# A climb of less than this share of the jump that follows it is more likely a few hard batches.
_WARNING_SHARE = 0.2

# Growth is measured over the latter half of the steps so far. A sound run grows too, but in that time by less than
# these factors: its weights with the root of the steps, and its activations with a product of weights.
_GROWTH = {
    "weight_norm": ("weights' norm", 1.6),
    "update_ratio": ("update, as a share of the weights,", 2.5),
    "grad_norm": ("gradient's norm", 3.0),
    "activation_rms": ("size of the activations", 4.0),
}
_GRADIENT_GROWTH = 2.0
_RATE_GROWTH = 1.5
_LOGIT_GROWTH = 2.0
# Growth has begun once a figure is this many times its earlier value.
_FIRST_GROWTH = 1.25
# With logits of these sizes a softmax is one-hot, and passes no gradient. Sound runs stay in the low tens.
_LARGE_ATTENTION_LOGIT = 100
_LARGE_OUTPUT_LOGIT = 50

Kind = Literal["data", "rate", "logits", "unknown"]

_SUMMARIES: dict[Kind, str] = {
    "data": "The likely cause is bad data.",
    "rate": "The likely cause is too high a learning rate.",
    "logits": "The likely cause is growing logits.",
    "unknown": "The metrics do not show a cause.",
}
_FEW_MEASUREMENTS = "Too few steps before it have statistics of the layers, so this is less certain."
_SKIP_REMEDY = "Skip these batches, or filter such records out of their source with `where`."


class Cause(Record):
    kind: Kind
    summary: str
    onset_step: int | None
    """The step at which the loss left its level. Null if it did not."""
    evidence: tuple[str, ...]
    """Sentences for people."""
    remedy: str
    """It is empty if there is nothing to do."""


class _Rise(NamedTuple):
    """A stretch of high loss. The places are indices of the rows."""

    level: float
    """The healthy loss before it."""
    margin: float
    """A step's loss is high from this far above the level."""
    start: int
    high: int
    """The first step whose own loss is high."""
    jump: int | None
    """The first step at which the loss jumped suddenly."""


class _Growth(NamedTuple):
    since_step: int
    factor: float
    sentence: str


def likely_cause(rows: Sequence[StepRow], step: int, config: Config, *, text_is_ordinary: bool = False) -> Cause:
    """Judges the rise of the loss that `step` is in or near. `rows` are consecutive steps, with their `layers`.

    `text_is_ordinary` says that healthy weights do well on the batches with which the rise began.
    """
    rows = _comparable(rows, step)
    before = [row for row in rows if row.step <= step]
    if not before or len(rows) < 2:
        return _cause("unknown", None, [f"Too few steps around step {step:,} have metrics."], "")
    losses = [math.inf if row.loss is None else row.loss for row in rows]
    rise = _find_rise(losses, len(before) - 1)
    if rise is None:
        return _without_a_rise(before, config)

    history = _latter_half(rows[: rise.high])
    signs = sorted([*_growth_in_rows(history), *_growth_in_layers(history)])
    attention, output = _growing_logits(history)
    logits = [growth for growth in (attention, output) if growth]
    caveat = [] if len(_measured(history)) > 1 else [_FEW_MEASUREMENTS]

    if rise.jump is not None and not text_is_ordinary:
        # A loss that is not finite on any batch, to the end, is the model's.
        is_broken = all(math.isinf(loss) for loss in losses[rise.jump :])
        if not is_broken and (_is_isolated(rows, losses, rise) or not (signs or logits)):
            evidence = [_jump_sentence(rows, rise.jump, rise.level), *_signs_of_bad_data(rows, losses, rise)]
            evidence += [growth.sentence for growth in logits]
            if config.data.weight_schedule:
                evidence.append("If `data.weight_schedule` changes the mixture at this step, the jump is no fault.")
            return _cause("data", rows[rise.jump].step, evidence + caveat, _SKIP_REMEDY)

    onset = rows[rise.start]
    evidence = [growth.sentence for growth in sorted(signs + logits)]
    evidence.append(_climb_sentence(rows, losses, rise))
    is_worse_than_blind = _stays_worse_than_blind(losses[rise.high :], config)
    if is_worse_than_blind:
        evidence.append("The loss stayed above that of a blind guess, which takes updates that undo what was learned.")

    # Large updates swell all logits. Only those of attention without QK-norm run away at a rate that is otherwise fine.
    runs_away = attention is not None and not _has_qk_norm(config)
    came_first = bool(logits) and all(min(logits).since_step < sign.since_step for sign in signs)
    if (runs_away or came_first) and not is_worse_than_blind:
        return _cause("logits", onset.step, evidence, _logits_remedy(onset, config, of_attention=bool(attention)))
    if signs or logits or is_worse_than_blind:
        return _cause("rate", onset.step, evidence + caveat, _rate_remedy(onset, config))
    evidence.append("No norm and no logit that was measured grew ahead of it.")
    remedy = "If the loss does not come back, roll back and skip these batches. If it rises again, lower the rate."
    return _cause("unknown", onset.step, evidence + caveat, remedy)


def _cause(kind: Kind, onset_step: int | None, evidence: Sequence[str], remedy: str) -> Cause:
    return Cause(kind=kind, summary=_SUMMARIES[kind], onset_step=onset_step, evidence=tuple(evidence), remedy=remedy)


def _without_a_rise(rows: Sequence[StepRow], config: Config) -> Cause:
    """Attention's logits can run away while the loss only stalls."""
    calm = f"The loss did not rise beyond its usual noise near step {rows[-1].step:,}."
    attention, _ = _growing_logits(_latter_half(rows))
    if not attention:
        return _cause("unknown", None, [], "").replace(summary=calm)
    cause = _cause("logits", None, [attention.sentence, calm], _logits_remedy(rows[-1], config, of_attention=True))
    return cause.replace(summary="The attention logits are growing, which can stall a run or make it diverge.")


def _comparable(rows: Sequence[StepRow], step: int) -> list[StepRow]:
    """The rows near `step` that have a loss, on rows of its own length. Shorter rows have a higher loss."""
    near = [row for row in rows if step - STEPS_BEFORE <= row.step <= step + STEPS_AFTER and row.targets]
    if not near:
        return []
    seq_len = min(near, key=lambda row: abs(row.step - step)).seq_len
    return [row for row in near if row.seq_len == seq_len]


def _find_rise(losses: Sequence[float], asked: int, first: int = 0) -> _Rise | None:
    """Finds the rise that the place `asked` is in or near, from the losses that start at `first`."""
    # The median of the window that ends with each step.
    medians = {
        place: median(losses[max(first, place + 1 - WINDOW_STEPS) : place + 1]) for place in range(first, len(losses))
    }
    best = min(range(first, asked + 1), key=medians.__getitem__)
    level = medians[best]
    if math.isinf(level):
        return _Rise(level, margin=0.0, start=first, high=first, jump=None)
    healthy = [loss for loss in losses[max(first, best + 1 - _SETTLED_STEPS) : best + 1] if math.isfinite(loss)]
    margin = max(_HIGH_SIGMAS * noise_of(healthy), _HIGH_SHARE * level)

    def is_high(place: int) -> bool:
        # While the loss falls, the steps before its best window are above that, and are no rise.
        return losses[place] > (level if place > best else medians[max(first, place - 1)]) + margin

    def is_raised(place: int) -> bool:
        return is_high(place) or (place > best and medians[place] > level + margin / 2)

    near = range(max(first + 1, asked - WINDOW_STEPS), min(len(losses), asked + WINDOW_STEPS + 1))
    inside = min(filter(is_raised, near), key=lambda place: abs(place - asked), default=None)
    if inside is None:
        return None
    start = inside
    # A rise may dip for a few steps, as when only some batches are bad.
    while earlier := [place for place in range(max(first + 1, start - _CLIMB_STEPS), start) if is_raised(place)]:
        start = earlier[0]
    stretch = range(start, min(len(losses), inside + WINDOW_STEPS + 1))
    high = next(filter(is_high, stretch), None)
    if high is None:
        return None
    jump = next((place for place in stretch if _is_sudden(losses, place, margin)), None)
    if jump is None and not any(place > best and medians[place] > level + margin / 2 for place in stretch):
        return None  # That was one hard batch.
    if jump is not None and asked - jump > _SETTLED_STEPS:
        # That may have been a change of data, and the trouble a later rise from its level.
        later = _find_rise(losses, asked, first=jump)
        if later and later.start - jump > _SETTLED_STEPS:
            return later
    return _Rise(level, margin, start, high, jump)


def _is_sudden(losses: Sequence[float], place: int, margin: float) -> bool:
    if place < WINDOW_STEPS:  # Nothing shows that the run was calm before.
        return False
    recent = losses[place - WINDOW_STEPS : place]
    jump = losses[place] - max(recent)
    climb = max(losses[place : place + _CLIMB_STEPS]) - median(recent)
    return jump > margin and jump >= _SUDDEN_SHARE * climb


def _is_isolated(rows: Sequence[StepRow], losses: Sequence[float], rise: _Rise) -> bool:
    """Says whether the jump had no warning and did not get worse. An unstable model also jumps, on ordinary batches."""
    assert rise.jump is not None
    if rise.jump - rise.start > WINDOW_STEPS or _is_restless(rows[: rise.jump]):
        return False
    peak = max(losses[rise.jump : rise.jump + _CLIMB_STEPS])
    lead_in = median(losses[rise.jump - _WARNING_STEPS : rise.jump]) - rise.level
    if lead_in > max(rise.margin / 2, _WARNING_SHARE * (peak - rise.level)):
        return False
    return median(losses[rise.jump :][-WINDOW_STEPS:]) <= peak + rise.margin


def _is_restless(rows: Sequence[StepRow]) -> bool:
    """Says whether the gradient's norm or the learning rate shot up in the last few of these steps."""
    earlier, latest = rows[-WINDOW_STEPS - _CLIMB_STEPS : -_CLIMB_STEPS], rows[-_CLIMB_STEPS:]
    if max(map(_grad_norm, latest)) > _GRADIENT_GROWTH * median(map(_grad_norm, earlier)):
        return True
    return latest[-1].lr > _RATE_GROWTH * earlier[-1].lr


def _grad_norm(row: StepRow) -> float:
    if row.grad_norm is not None:
        return row.grad_norm
    return 0.0 if row.skipped == "fp16 overflow" else math.inf  # That is only the loss scale finding its level.


def _stays_worse_than_blind(losses: Sequence[float], config: Config) -> bool:
    """Junk can have such a loss too, but only for the few steps that the model takes to unlearn its confidence."""
    late = [loss for loss in losses[WINDOW_STEPS:][-WINDOW_STEPS:] if math.isfinite(loss)]
    vocabulary = config.model.vocab_size
    return bool(late and vocabulary and median(late) > math.log(vocabulary) + CLEAR_EXCESS)


def _latter_half(rows: Sequence[StepRow]) -> list[StepRow]:
    return [row for row in rows if 2 * row.step >= rows[-1].step]


def _measured(rows: Sequence[StepRow]) -> list[LayerStats]:
    """A skipped step has no update, and may have no finite gradient."""
    return [row.layers for row in rows if row.layers and not row.skipped]


def _growth(what: str, values: Sequence[tuple[int, float | None]], factor: float, least: float = 0) -> _Growth | None:
    """Takes a figure's values by step. It must have grown by `factor`, and to at least `least`."""
    known = [(step, math.inf if math.isnan(value) else value) for step, value in values if value is not None]
    if len(known) < 2:
        return None
    earlier = median(value for _, value in known[: max(1, len(known) // 3)])
    last_step, latest = known[-1]
    if not 0 < earlier < math.inf or latest < max(factor * earlier, least):
        return None
    since = max(step for step, value in known if value <= _FIRST_GROWTH * earlier)
    sentence = f"{what} grew from {_shown(earlier)} to {_shown(latest)} between steps {since:,} and {last_step:,}."
    return _Growth(since, latest / earlier, sentence)


def _largest_growth(
    rows: Sequence[StepRow], figure: str, label: str, factor: float, least: float = 0
) -> _Growth | None:
    """Finds the layer in which a figure grew most."""
    measured = _measured(rows)
    found = []
    for place, name in enumerate(measured[-1].names if measured else ()):
        values = [(each.step, getattr(each, figure)[place]) for each in measured if each.names == measured[-1].names]
        where = name if name[-1].isdigit() else f"the {name}"
        found.append(_growth(f"In {where}, the {label}", values, factor, least))
    return max(filter(None, found), key=lambda growth: growth.factor, default=None)


def _growth_in_layers(rows: Sequence[StepRow]) -> list[_Growth]:
    found = (_largest_growth(rows, figure, label, factor) for figure, (label, factor) in _GROWTH.items())
    return list(filter(None, found))


def _growth_in_rows(rows: Sequence[StepRow]) -> list[_Growth]:
    """Every step has these two, so they serve a run without statistics, and see what falls between measurements."""
    norms = [
        (rows[stop - 1].step, median(map(_grad_norm, rows[stop - _WARNING_STEPS : stop])))
        for stop in range(_WARNING_STEPS, len(rows) + 1)
    ]
    found = (
        _growth("The learning rate", [(row.step, row.lr) for row in rows], _RATE_GROWTH),
        _growth("The norm of the whole gradient", norms, _GRADIENT_GROWTH),
    )
    return list(filter(None, found))


def _growing_logits(rows: Sequence[StepRow]) -> tuple[_Growth | None, _Growth | None]:
    """Returns the growth of attention's logits, and of the output's. Size alone is no sign, as some start large."""
    outputs = [(each.step, each.max_output_logit) for each in _measured(rows)]
    return (
        _largest_growth(rows, "max_attention_logit", "largest attention logit", _LOGIT_GROWTH, _LARGE_ATTENTION_LOGIT),
        _growth("The largest output logit", outputs, _LOGIT_GROWTH, _LARGE_OUTPUT_LOGIT),
    )


def _jump_sentence(rows: Sequence[StepRow], place: int, level: float) -> str:
    row = rows[place]
    if row.loss is None:
        return f"At step {row.step:,} the loss was not finite, after a level of {_shown(level)}."
    return f"At step {row.step:,} the loss jumped to {_shown(row.loss)} at once, from a level of {_shown(level)}."


def _signs_of_bad_data(rows: Sequence[StepRow], losses: Sequence[float], rise: _Rise) -> list[str]:
    assert rise.jump is not None
    signs = []
    if not _is_restless(rows[: rise.jump]):
        signs.append("The gradient's norm was ordinary in the steps before, so no update explains it.")
    history = _latter_half(rows[: rise.jump])
    measured = _measured(history)
    if len(measured) > 1 and not _growth_in_layers(history) and not any(_growing_logits(history)):
        signs.append(f"No layer's figures grew unusually from step {measured[0].step:,} to step {measured[-1].step:,}.")
    earlier = losses[rise.jump - len(history) : rise.jump]
    usual = median(earlier)
    easy = [row.step for row, loss in zip(history, earlier, strict=True) if loss < EASY_SHARE * usual]
    if rise.level < EASY_SHARE * usual and easy:
        signs.append(
            f"From step {easy[0]:,} the loss had been far below its usual {_shown(usual)}, as it is on repeated text. "
            "Look at those batches too."
        )
    halfway = (rise.level + losses[rise.jump]) / 2
    back = next((place for place in range(rise.jump, len(rows)) if losses[place] < halfway), None)
    if back is not None:
        signs.append(f"By step {rows[back].step:,} it had fallen to {_shown(losses[back])}.")
    return signs


def _climb_sentence(rows: Sequence[StepRow], losses: Sequence[float], rise: _Rise) -> str:
    peak = max(range(rise.start, len(rows)), key=losses.__getitem__)
    if math.isinf(rise.level):
        return f"The loss was not finite from step {rows[rise.start].step:,} on."
    reached = "was not finite" if math.isinf(losses[peak]) else f"reached {_shown(losses[peak])}"
    left = f"The loss left its level of {_shown(rise.level)} at step {rows[rise.start].step:,}"
    return f"{left}, and {reached} at step {rows[peak].step:,}."


def _shown(value: float) -> str:
    if math.isinf(value):
        return "infinity"
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"


def _has_qk_norm(config: Config) -> bool:
    """Of any network but the built-in one, that is unknown."""
    return config.model.qk_norm and _is_built_in(config)


def _is_built_in(config: Config) -> bool:
    return not (config.model.factory or config.model.transformers)


def lower_rates(rate: float, config: Config) -> dict[str, float]:
    """Returns the settings for a run that had trouble at this learning rate.

    All its rates are halved, since beside Muon it is often the head's that is too high. Half of a rate that is far too
    high would diverge again, so none stays above its default.
    """
    optimizer = config.train.optimizer
    defaults = optimizer_for(optimizer.name, config.model.hidden)
    factor = min(1.0, rate / optimizer.lr or 1.0) / 2
    settings = {}
    for name in ("lr", "embedding_lr", "head_lr"):
        if present := getattr(optimizer, name):
            lower = min(present * factor, defaults.get(name, math.inf))
            settings[f"train.optimizer.{name}"] = float(f"{lower:.2g}")
    return settings


def _rate_remedy(onset: StepRow, config: Config) -> str:
    return (
        f"Roll back to a checkpoint before step {onset.step:,}, and train on at a lower rate: "
        f"--amend {as_options(lower_rates(onset.lr, config))}"
    )


def _logits_remedy(onset: StepRow, config: Config, *, of_attention: bool) -> str:
    lower = f"roll back to before they grew, and train on with: --amend {as_options(lower_rates(onset.lr, config))}"
    if not _is_built_in(config):
        bound = "normalises its queries and keys" if of_attention else "caps its logits"
        return f"Use a network that {bound}. To keep this run, {lower}"
    if of_attention and not config.model.qk_norm:
        return f"Start a new run with `model.qk_norm: true`. To keep this one, {lower}"
    setting = "model.attention_softcap=50" if of_attention else "model.logit_softcap=30"
    return f"Cap them with --amend --set {setting}. Or {lower}"
