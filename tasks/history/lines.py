"""Writes a job's events to the log, as plain lines."""

import logging
import time

from ...core.units import counted, format_bytes, format_count, format_duration
from .events import Advanced, Committed, Evaluated, Event, Prepared, Stepped
from .pace import Pace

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
