"""Carries the schedules of the learning rate and of dropout across a change to a run.

A schedule is a function of the step and the total, so a new batch size or length would make it jump. A `Clock` lets it
go on from where it stands. Where the learning rate must still rise, as when a finished run is extended, it warms up
again along a straight line.
"""

from typing import NamedTuple

from ...core.config import Config
from ...core.config.recipe import LENGTH_KEYS
from ...core.records import Clock, Rewarmup, Timeline
from ...model.training.schedule import lr_multiplier, read_clock, warmup_length
from ...storage.run.plan import Plan

# A run with little or no warm-up of its own still takes this many steps to reach a higher rate.
_LEAST_REWARMUP_STEPS = 10
# Multipliers that differ by less than this differ only by rounding.
_ROUNDING_ERROR = 1e-9


class Terms(NamedTuple):
    """A config together with the plan that it comes to."""

    config: Config
    plan: Plan

    def as_amended(self) -> "Terms":
        """Returns the terms with any shortening written into the config, as a person's amendment would be."""
        shortening = self.plan.shortening
        return Terms(shortening.applied_to(self.config), self.plan) if shortening else self

    def with_peak(self, peak: float) -> "Terms":
        return Terms(self.config, self.plan.replace(timeline=self.plan.timeline.replace(peak=peak)))

    def lr_multiplier_after(self, step: int) -> float:
        """Returns the multiplier of the next step, or in a finished run that of the last."""
        total = self.plan.total_steps
        return lr_multiplier(self.config.train.schedule, min(step + 1, total), total, self.plan.timeline)

    def rate_after(self, step: int) -> float:
        return self.config.train.optimizer.lr * self.lr_multiplier_after(step)


def retimed(before: Terms, after: Terms, step: int) -> Plan:
    """Returns the plan of `after`, with schedules that go on from where `before` has them after `step`."""
    before = before.as_amended()
    after = after.as_amended()
    anneal = after.plan.shortening.anneal if after.plan.shortening else None
    # A recovery's lower peak holds until a person names a rate.
    peak = before.plan.timeline.peak if before.config.train.optimizer.lr == after.config.train.optimizer.lr else 1.0
    if not step:
        return after.plan.replace(timeline=Timeline(anneal=anneal, peak=peak))
    same_anneal = before.config.train.schedule.anneal == after.config.train.schedule.anneal
    timeline = Timeline(
        rate=_rate_clock(before, after, step),
        progress=_progress_clock(before, after, step),
        rewarmup=before.plan.timeline.rewarmup if same_anneal else None,
        anneal=anneal,
        peak=peak,
    )
    after = Terms(after.config, after.plan.replace(timeline=timeline))
    # A peak rate that is raised by name applies at once, and one that is lowered may leave nothing to warm up to.
    rises = after.lr_multiplier_after(step) > before.lr_multiplier_after(step) + _ROUNDING_ERROR
    if not rises or after.rate_after(step) <= before.rate_after(step):
        return after.plan
    total = after.plan.total_steps
    wanted_steps = max(warmup_length(after.config.train.schedule, total), _LEAST_REWARMUP_STEPS)
    half_of_the_rest = (total - step + 1) // 2
    steps = min(wanted_steps, half_of_the_rest)
    from_ratio = before.rate_after(step) / after.config.train.optimizer.lr
    rewarmup = Rewarmup(after_step=step, steps=steps, from_ratio=from_ratio)
    return after.plan.replace(timeline=timeline.replace(rewarmup=rewarmup))


def keeps_its_length(before: Terms, after: Terms) -> bool:
    """Says whether both ask for the same training, in however many steps."""
    old = before.config.train
    new = after.config.train
    same_data = sorted(before.plan.segments[-1].streams) == sorted(after.plan.segments[-1].streams)
    counts_data = new.epochs or new.words
    return all(getattr(old, key) == getattr(new, key) for key in LENGTH_KEYS) and (same_data or not counts_data)


def _rate_clock(before: Terms, after: Terms, step: int) -> Clock | None:
    """A run that is counted in steps schedules its rate by steps, and any other by the share of its tokens."""
    clock = before.plan.timeline.rate
    old_total = before.plan.total_steps
    new_total = after.plan.total_steps
    batch_growth = after.config.train.step_tokens / before.config.train.step_tokens
    if after.config.train.steps:
        return None
    if new_total == old_total and batch_growth == 1:
        return clock
    done, total = read_clock(clock, step, old_total)
    if keeps_its_length(before, after):
        return Clock(after_step=step, done=done, total=total)
    if not clock and batch_growth == 1:
        return None
    # The pace is how many of the schedule's own steps went by in one step of the run.
    pace = (clock.total - clock.done) / max(old_total - clock.after_step, 1) if clock else 1.0
    return Clock(after_step=step, done=done, total=done + (new_total - step) * (pace or 1.0) * batch_growth)


def _progress_clock(before: Terms, after: Terms, step: int) -> Clock | None:
    if before.config.train.ffn_dropout != after.config.train.ffn_dropout:
        return _rate_clock(before, after, step)  # A new list of rates covers the whole run.
    if before.plan.total_steps == after.plan.total_steps:
        return before.plan.timeline.progress
    done, total = read_clock(before.plan.timeline.progress, step, before.plan.total_steps)
    return Clock(after_step=step, done=done, total=total)
