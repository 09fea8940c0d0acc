"""A summary of a run's losses, evaluations and speed, and the rule that says when it has diverged.

Reading the metrics of a long run takes thousands of requests. So each step and evaluation is folded into a summary of
fixed size, which every ledger entry carries. An amendment starts it afresh, since later losses are not comparable.

A loss may jump and heal, so a rise is not enough for a divergence. The loss must stay above a limit for two periods in
a row, without falling clearly from the first to the second. Waiting costs only those steps, because the last healthy
checkpoint is kept meanwhile. Each step is judged as it comes, so chunks and kills change nothing.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ...core.records import Evaluation, Machine, Record, StepRow

WINDOW_STEPS = 10
"""The loss is judged by the median of this many steps, which passes over a spike of a step or two."""
FEWEST_JUDGED_STEPS = WINDOW_STEPS // 2
"""The median of fewer steps than this is too noisy to judge by."""
DIVERGED_RISE = 1.5
"""A rise of this many nats multiplies the perplexity by 4.5, which is far beyond a sound run's ups and downs."""
CLEAR_EXCESS = 1
"""A loss that is this many nats above a blind guess, or above the first loss, is not there by chance."""
STEADY_SHARE = 0.9
"""The loss is steady while a window leaves at least this share of it."""

# A rise of up to this many standard deviations of a step's loss is noise.
_NOISE_SIGMAS = 3
# A sound run also drifts with its data, by up to this many nats or this share of its loss.
_ORDINARY_RISE = 0.25
_ORDINARY_RISE_SHARE = 0.1

# A small model that collapses to guessing rises by less than DIVERGED_RISE. So the limit is also passed when the run
# loses this share of what it had gained over guessing, as long as that is at least the smallest rise.
_SHARE_OF_GAIN_LOST = 2 / 3
_SMALLEST_RISE = 0.5
# Before the first healthy window, what looks like noise may be a divergence. So it excuses a rise of at most this.
_LARGEST_EARLY_NOISE_RISE = 1.0

# A period is this share of the run, within these bounds. A long run takes longer to heal, and can afford to wait.
_PERIOD_SHARE = 0.01
_SHORTEST_PERIOD_STEPS = 30
_LONGEST_PERIOD_STEPS = 500

# A rise is healing if a period leaves at most this share of it.
_HEALING_SHARE = 0.9
# Learning never takes a steady level straight down to this share of it.
_PLUNGE_SHARE = 0.6
# A plunge from a steady level is taken to be real once it has lasted this many periods.
_LONGEST_EASY_PERIODS = 10
# A window must be this far below the best to count as progress, or a flat loss would keep setting records.
_SMALLEST_GAIN = 0.01


class Scale(NamedTuple):
    """The reference losses and the length of a run, against which its loss is judged."""

    blind_loss: float
    """The loss of a uniform guess over the vocabulary."""
    guessing_loss: float
    """The loss of guessing each token by its frequency."""
    total_steps: int
    mixture_shifts: frozenset[int] = frozenset()
    """After these steps the mixture has other weights, and so another loss."""

    @property
    def period_windows(self) -> int:
        steps = min(max(_PERIOD_SHARE * self.total_steps, _SHORTEST_PERIOD_STEPS), _LONGEST_PERIOD_STEPS)
        return math.ceil(steps / WINDOW_STEPS)

    @property
    def period_steps(self) -> int:
        return self.period_windows * WINDOW_STEPS

    @property
    def longest_easy_steps(self) -> int:
        return _LONGEST_EASY_PERIODS * self.period_steps


def ordinary_rise(level: float, noise: float) -> float:
    """Returns how far a sound run may be above its lowest loss. `noise` is the standard deviation of a step's loss."""
    return max(_ORDINARY_RISE, _ORDINARY_RISE_SHARE * level, _NOISE_SIGMAS * noise)


def large_rise(level: float) -> float:
    """Returns the rise above `level` that suggests a divergence. A high loss needs a larger one."""
    return max(DIVERGED_RISE, level / 2)


class Gain(Record):
    """The last time that the healthy loss fell by more than noise."""

    step: int
    """The weights after this step gave the last loss of that window."""
    level: float
    lr: float
    was_warming: bool
    """Whether the learning rate was rising. If no gain follows, it may have risen too far."""


class Stability(Record):
    """The state of the judgement, which each step updates. It is stored in every ledger entry."""

    level: float | None = None
    """The healthy loss: the lowest median of a window, or until there is one, the loss of the first step."""
    is_measured: bool = False
    """Whether `level` comes from a window, and not from a single step."""
    noise: float = 0.0
    """The standard deviation of one step's loss, as of the last window below the limit."""
    healthy_step: int = 0
    """The weights after this step are the last that gave an ordinary loss."""
    is_high: bool = False
    """Whether the median of the latest steps is above the limit."""
    high_windows: int = 0
    """Number of windows so far in the present period above the limit."""
    high_total: float = 0.0
    """The sum of those windows' losses."""
    earlier_period: float | None = None
    """The mean loss of the period before, if that was above the limit too."""
    diverged_at: int | None = None
    settling_steps: int = 0
    """This many more steps may raise `level`, after a shift of the mixture."""
    last_gain: Gain | None = None
    steady_level: float | None = None
    """The level before any plunge. Repeated text is learned at once, and the loss comes back here when it ends."""
    steady_step: int = 0

    @property
    def onset_step(self) -> int:
        """The step after the last that had an ordinary loss."""
        return self.healthy_step + 2

    def for_other_settings(self) -> "Stability":
        """Starts the periods again, so that a rise gets two more in which to heal."""
        return self.replace(high_windows=0, high_total=0.0, earlier_period=None, diverged_at=None)

    def for_other_data(self) -> "Stability":
        """Lets the next step set a new level, since harder text has a higher loss.

        If the loss is already high, the level stays: a change of data does not excuse a rise that began before it.
        """
        if self.is_high:
            return self.for_other_settings()
        return Stability(noise=self.noise, healthy_step=self.healthy_step)

    def for_another_mixture(self) -> "Stability":
        """Lets a few steps set the new level, since a small batch may hold only the easiest of the sources."""
        stability = self.for_other_data()
        return stability if self.is_high else stability.replace(settling_steps=FEWEST_JUDGED_STEPS)

    def after(
        self, step: int, tail: tuple[float, ...], noise: float, scale: Scale, *, ends_window: bool
    ) -> "Stability":
        """Judges one step. `tail` has the latest losses, ending with its own. `noise` is the present estimate."""
        level = tail[-1] if self.level is None else self.level
        if self.settling_steps and tail[-1] <= scale.blind_loss + CLEAR_EXCESS:
            level = max(level, tail[-1])
        recent = median(tail)
        is_high = recent > level + self._allowed_rise(level, noise, scale)
        stability = self.replace(level=level, is_high=is_high, settling_steps=max(0, self.settling_steps - 1))
        if max(tail[-1], recent) <= level + ordinary_rise(level, self.noise):
            # A step's loss comes from the weights before its update.
            stability = stability.replace(healthy_step=step - 1)

        if ends_window and is_high:
            stability = stability._after_high_window(step, recent, scale)
        elif ends_window:
            lowest = min(level, recent) if self.is_measured else recent
            stability = stability.for_other_settings().replace(level=lowest, is_measured=True, noise=noise)
            has_just_plunged = stability._has_plunged and step - self.steady_step <= scale.longest_easy_steps
            is_steady = self.is_measured and STEADY_SHARE * level <= lowest < scale.guessing_loss
            if is_steady and not has_just_plunged:
                stability = stability.replace(steady_level=lowest, steady_step=step)

        has_no_time_to_heal = step == scale.total_steps and len(tail) >= FEWEST_JUDGED_STEPS
        if is_high and has_no_time_to_heal:
            return stability.replace(diverged_at=stability.diverged_at or step)
        return stability

    def ends_easy_text(self, tail: tuple[float, ...]) -> bool:
        """Says whether the loss is rising again after a plunge, whose level must then not be held against it."""
        if self.level is None or not self._has_plunged:
            return False
        return median(tail) > self.level + ordinary_rise(self.level, self.noise)

    @property
    def _has_plunged(self) -> bool:
        if self.level is None or self.steady_level is None:
            return False
        return self.level < min(_PLUNGE_SHARE * self.steady_level, self.steady_level - _SMALLEST_RISE)

    def with_any_gain(self, row: StepRow, *, warming: bool) -> "Stability":
        """Follows `after`, for a step that ends a window."""
        if self.level is None or not self.is_measured:
            return self
        if self.last_gain and self.level >= self.last_gain.level - max(self.noise, _SMALLEST_GAIN):
            return self
        return self.replace(last_gain=Gain(step=row.step - 1, level=self.level, lr=row.lr, was_warming=warming))

    def is_above_limit(self, loss: float, scale: Scale) -> bool:
        return self.level is not None and loss > self.level + self._allowed_rise(self.level, self.noise, scale)

    def _allowed_rise(self, level: float, noise: float, scale: Scale) -> float:
        most_of_the_gain = max(_SHARE_OF_GAIN_LOST * (scale.guessing_loss - level), _SMALLEST_RISE)
        rise = min(large_rise(level), most_of_the_gain)
        if not self.is_measured:
            # The level is that of a single step, which may have been lucky.
            rise = max(rise, min(_NOISE_SIGMAS * noise, _LARGEST_EARLY_NOISE_RISE))
        return max(rise, _NOISE_SIGMAS * self.noise)

    def _after_high_window(self, step: int, loss: float, scale: Scale) -> "Stability":
        assert self.level is not None
        windows = self.high_windows + 1
        total = self.high_total + loss
        if windows < scale.period_windows:
            return self.replace(high_windows=windows, high_total=total)

        period = total / windows
        stability = self.replace(high_windows=0, high_total=0.0, earlier_period=period)
        if self.earlier_period is None:
            return stability
        # A loss that is still worse than a blind guess may fall fast, but only because the learning rate does.
        is_worse_than_blind = loss > max(scale.blind_loss, self.level) + CLEAR_EXCESS
        is_falling = period - self.level <= _HEALING_SHARE * (self.earlier_period - self.level)
        if is_falling and not is_worse_than_blind:
            return stability
        return stability.replace(diverged_at=self.diverged_at or step)


# A chunk is slow below this share of the usual speed. A smaller drop is common on shared machines.
_SLOW_SHARE = 0.6
# In a chunk of fewer steps, even the median step may be one that included compiling.
_FEWEST_TIMED_STEPS = 3
# Speeds are compared only while these fields of `Machine` stay the same.
_SPEED_DEPENDS_ON = {
    "device_name",
    "processes",
    "precision",
    "threads",
    "compile",
    "parallel",
    "activation_checkpointing",
    "micro_batch_rows",
    "deterministic",
    "attention",
}

# The noise is a running mean over about this many windows, so that it follows the run as its loss settles.
_NOISE_MEMORY_WINDOWS = 20
# Half of all pairs of normally distributed values are this close.
_MEDIAN_GAP_IN_SIGMAS = 0.954
# Losses are rounded, to keep ledger entries short.
_LOSS_DECIMALS = 4

# As many as the health rules look at.
_REMEMBERED_SKIPS = 10
_REMEMBERED_SCORES = 2
# Under fp16 the loss scale starts high and finds its level by overflowing, so overflows this early are not counted.
_SCALE_SETTLING_STEPS = 50


def noise_of(losses: Sequence[float]) -> float:
    """Estimates the standard deviation of one step's loss. The gaps between neighbours show it without the trend."""
    gaps = [abs(later - earlier) for earlier, later in pairwise(losses)]
    return median(gaps) / _MEDIAN_GAP_IN_SIGMAS if gaps else 0.0


class Losses(Record):
    """The training loss, as the medians of windows of steps. A median passes over a spike of a step or two."""

    count: int = 0
    """Number of steps that are summarised."""
    first: float | None = None
    tail: tuple[float, ...] = ()
    """The losses of the latest steps, a window's worth."""
    noise: float = 0.0
    """The standard deviation of one step's loss, measured while the run was sound."""
    worst: float = 0.0
    best: float | None = None
    best_step: int = 0
    """The step at which `best` last improved."""
    above_since: int | None = None
    """Every window from this step on has been well above `best`."""
    windows_above: int = 0

    @property
    def recent(self) -> float | None:
        return median(self.tail) if self.tail else None

    def afresh(self) -> "Losses":
        """Returns an empty summary. A run whose loss has blown up keeps its first loss, or the rise would be hidden."""
        if self.first is not None and (self.recent or 0) > self.first + CLEAR_EXCESS:
            return Losses(first=self.first)
        return Losses()

    def after(self, step: int, loss: float, *, warming: bool) -> "Losses":
        """Adds the loss of one step. `warming` says that the learning rate is rising."""
        tail = (*self.tail, round(loss, _LOSS_DECIMALS))[-WINDOW_STEPS:]
        first = tail[0] if self.first is None else self.first
        losses = self.replace(count=self.count + 1, first=first, tail=tail)
        if losses.count % WINDOW_STEPS != 0:
            return losses
        losses = losses.replace(worst=max(self.worst, median(tail)))
        return losses._after_window(step, warming)

    def _after_window(self, step: int, warming: bool) -> "Losses":
        level = median(self.tail)
        best = self.best
        if warming and level < (self.first or 0) + DIVERGED_RISE:
            best = None  # A pretrained model's loss rises during the warm-up, and that is no spike.
        if best is not None and level > best + ordinary_rise(best, self.noise):
            since = self.above_since or step - WINDOW_STEPS + 1
            return self.replace(above_since=since, windows_above=self.windows_above + 1)

        window_noise = noise_of(self.tail)
        windows = min(self.count // WINDOW_STEPS, _NOISE_MEMORY_WINDOWS)
        noise = round(self.noise + (window_noise - self.noise) / windows, _LOSS_DECIMALS)
        losses = self.replace(noise=noise, above_since=None, windows_above=0)
        if best is None or level < best - _SMALLEST_GAIN:
            return losses.replace(best=level, best_step=step)
        return losses


class Score(Record):
    """The validation loss and the training loss at one step."""

    step: int
    validation: float
    training: float
    tokens: int


class Scores(Record):
    text: str | None = None
    """Identifies the validation text. Losses on different texts are never compared."""
    best: Score | None = None
    since_best: tuple[Score, ...] = ()
    """The latest scores after the best one."""


class Speed(Record):
    """Tokens a second, on one kind of hardware and one length of row."""

    hardware: str = ""
    usual: float = 0.0
    usual_seconds: float = 0.0
    """The training time over which `usual` is the mean."""
    latest: float = 0.0
    slow_since: int | None = None
    slow_seconds: float = 0.0


class HealthSummary(Record):
    since_step: int = 0
    seq_len: int = 0
    lr: float = 0.0
    losses: Losses = Losses()
    stability: Stability = Stability()
    skips: tuple[int, ...] = ()
    """The latest steps that were skipped."""
    skip_reason: str = ""
    scores: Scores = Scores()
    speed: Speed = Speed()


def afresh(vitals: HealthSummary | None, step: int, *, same_data: bool = False) -> HealthSummary:
    """Starts a new summary after `step`. With `same_data`, later losses are still held to the healthy level so far."""
    before = vitals or HealthSummary()
    stability = before.stability.for_other_settings() if same_data else before.stability.for_other_data()
    return HealthSummary(since_step=step, seq_len=before.seq_len, losses=before.losses.afresh(), stability=stability)


def after_step(vitals: HealthSummary, row: StepRow, scale: Scale) -> HealthSummary:
    if row.seq_len != vitals.seq_len:  # Shorter rows have a higher loss.
        vitals = vitals.replace(
            seq_len=row.seq_len,
            losses=vitals.losses.afresh(),
            stability=vitals.stability.for_other_data(),
            scores=Scores(),
        )
    if row.step - 1 in scale.mixture_shifts:
        # An amendment at this step may have emptied the losses already.
        losses = vitals.losses.afresh() if vitals.losses.count else vitals.losses
        vitals = vitals.replace(losses=losses, stability=vitals.stability.for_another_mixture(), scores=Scores())
    if row.loss is not None and row.targets:
        warming = row.lr > vitals.lr
        losses = vitals.losses.after(row.step, row.loss, warming=warming)
        ends_window = losses.count % WINDOW_STEPS == 0
        stability = vitals.stability
        if stability.ends_easy_text(losses.tail):
            stability = stability.replace(level=stability.steady_level, last_gain=None)
            losses = losses.replace(best=None, above_since=None, windows_above=0)
        stability = stability.after(row.step, losses.tail, losses.noise, scale, ends_window=ends_window)
        if ends_window:
            stability = stability.with_any_gain(row, warming=warming)
        vitals = vitals.replace(losses=losses, stability=stability, lr=row.lr)
    is_scale_settling = row.skipped == "fp16 overflow" and row.step <= _SCALE_SETTLING_STEPS
    if row.skipped and not is_scale_settling:
        skips = (*vitals.skips, row.step)[-_REMEMBERED_SKIPS:]
        vitals = vitals.replace(skips=skips, skip_reason=row.skipped)
    return vitals


def after_chunk(vitals: HealthSummary, rows: Sequence[StepRow], machine: Machine, scale: Scale) -> HealthSummary:
    for row in rows:
        vitals = after_step(vitals, row, scale)
    timed = [row for row in rows if row.seq_len == vitals.seq_len]
    if len(timed) < _FEWEST_TIMED_STEPS:
        return vitals
    return vitals.replace(speed=_speed_after(vitals.speed, timed, machine))


def _speed_after(speed: Speed, rows: Sequence[StepRow], machine: Machine) -> Speed:
    settings = [*machine.model_dump(include=_SPEED_DEPENDS_ON).values(), rows[-1].seq_len]
    hardware = " ".join(str(setting) for setting in settings)
    if hardware != speed.hardware:
        speed = Speed(hardware=hardware)

    rate = median(row.tokens_per_second for row in rows)
    seconds = len(rows) * median(row.seconds for row in rows)
    speed = speed.replace(latest=rate)
    if rate < _SLOW_SHARE * speed.usual:
        return speed.replace(slow_since=speed.slow_since or rows[0].step, slow_seconds=speed.slow_seconds + seconds)
    total = speed.usual_seconds + seconds
    usual = speed.usual + (rate - speed.usual) * seconds / total if total else rate
    return speed.replace(usual=usual, usual_seconds=total, slow_since=None, slow_seconds=0.0)


def after_evaluation(vitals: HealthSummary, step: int, evaluation: Evaluation, text: str | None) -> HealthSummary:
    """Adds an evaluation. `step` must be the latest commit, so that the training loss is that of the same weights."""
    training = vitals.losses.recent
    if training is None or not math.isfinite(evaluation.loss):
        return vitals
    score = Score(step=step, validation=evaluation.loss, training=training, tokens=evaluation.tokens)
    scores = vitals.scores
    if text != scores.text or not scores.best or score.validation <= scores.best.validation:
        return vitals.replace(scores=Scores(text=text, best=score))
    since_best = (*scores.since_best, score)[-_REMEMBERED_SCORES:]
    return vitals.replace(scores=scores.replace(since_best=since_best))
