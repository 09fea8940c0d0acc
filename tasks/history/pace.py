"""Smooths the figures of recent steps, for people to watch."""

from collections import deque
from statistics import fmean, median_low

from ...core.records import StepRow, perplexity
from ...core.units import format_bytes, format_count, format_duration
from .events import Stepped

_RECENT_STEPS = 20


class Pace:
    def __init__(self) -> None:
        self._recent: deque[StepRow] = deque(maxlen=_RECENT_STEPS)
        self._total_steps = 0

    def add(self, event: Stepped) -> None:
        self._recent.append(event.row)
        self._total_steps = event.total_steps

    def figures(self) -> list[str]:
        row = self._recent[-1]
        losses = [each.loss for each in self._recent if each.loss is not None]
        seconds = median_low(each.seconds for each in self._recent)  # a step that compiles may take minutes
        return [
            f"loss {fmean(losses):.3f}" if losses else "loss -",
            f"ppl {format_count(ppl) if (ppl := perplexity(fmean(losses or [0]))) >= 100 else f'{ppl:.1f}'}",
            f"lr {row.lr:.2g}",
            f"{format_count(row.tokens_per_second * row.seconds / seconds)} tok/s",
            format_bytes(row.peak_memory_bytes),
            f"{format_duration(seconds * (self._total_steps - row.step))} left",
        ]
