"""Writes a job's events to the log, as plain lines."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, median_low

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ...core.records import StepRow, perplexity
from ...core.units import counted, format_bytes, format_count, format_duration
from .events import Advanced, Committed, Evaluated, Event, Prepared, Stepped, Subscriber

log = logging.getLogger(__name__)

progress_log = logging.getLogger(f"{__name__}.progress")
"""For the lines that a progress bar replaces."""


class ProgressLines:
    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._last_line = time.monotonic()
        self._pace = Pace()

    def __call__(self, event: Event) -> None:
        match event:
            case Advanced() if self._line_due():
                progress_log.info("%s: %.0f%%", event.stage, 100 * event.done / max(event.total, 1))
            case Prepared(dataset):
                skipped = "".join(f"; left out {count:,} {what}" for what, count in dataset.skipped_by_reason.items())
                log.info(
                    "Dataset %s: %s, %s training and %s validation tokens%s.",
                    dataset.fingerprint[:12],
                    counted(dataset.documents, "document"),
                    format_count(dataset.train_tokens),
                    format_count(dataset.validation_tokens),
                    skipped,
                )
            case Stepped(row, total_steps):
                self._pace.add(event)
                if row.step in (1, total_steps) or self._line_due():
                    figures = "  ".join([*self._pace.figures(), f"{format_count(row.tokens)} tokens"])
                    progress_log.info("Step %d/%d  %s", row.step, total_steps, figures, extra={"fields": row})
            case Committed(checkpoint, _, size, seconds):
                log.info(
                    "Step %d is committed (%s in %s).", checkpoint.step, format_bytes(size), format_duration(seconds)
                )
            case Evaluated(checkpoint) if evaluation := checkpoint.evaluation:
                log.info(
                    "Step %d has validation loss %.4f, perplexity %.4g.",
                    checkpoint.step,
                    evaluation.loss,
                    evaluation.perplexity,
                    extra={"fields": evaluation},
                )
                for sample in evaluation.samples:
                    log.info("Sample: %r", sample.prompt + sample.text)

    def _line_due(self) -> bool:
        if due := time.monotonic() - self._last_line >= self._every_seconds:
            self._last_line = time.monotonic()
        return due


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


@contextmanager
def progress_bar(console: Console) -> Iterator[Subscriber]:
    pace = Pace()

    def show(event: Event) -> None:
        match event:
            case Advanced(stage, done, total):
                live.update(_bar(stage, done, total, f"{done / max(total, 1):.0%}"))
            case Stepped(row, total_steps):
                pace.add(event)
                bar = _bar("train", row.step, total_steps, f"{row.step:,}/{total_steps:,}")
                live.update(Group(bar, Text("  ".join(pace.figures()), no_wrap=True, overflow="ellipsis")))

    with Live(Spinner("dots", "starting"), console=console, transient=True, redirect_stdout=False) as live:
        yield show


def _bar(label: str, done: int, total: int, count: str) -> Table:
    line = Table.grid(padding=(0, 1))
    line.add_row(Text(label, style="bold"), ProgressBar(max(total, 1), done, width=44), Text(count))
    return line
