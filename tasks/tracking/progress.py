"""Shows a session's progress to people: as lines in the log, or as a bar on a terminal."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean, median_low

from ...core.records import FileGroup, Machine, SourcePreview, StepRow, perplexity
from ...core.units import counted, format_bytes, format_count, format_duration
from .events import Advanced, Committed, Evaluated, Event, Paced, Prepared, Stepped, Subscriber, Surveyed

log = logging.getLogger(__name__)

progress_log = logging.getLogger(f"{__name__}.progress")
"""This logs the lines that a progress bar replaces."""


class ProgressLines:
    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._last_line = time.monotonic()
        self._pace = Pace()

    def __call__(self, event: Event) -> None:
        match event:
            case Advanced() if self._line_due():
                progress_log.info("%s: %.0f%%", event.stage, 100 * event.done / max(event.total, 1))
            case Surveyed(sources):
                for source in sources:
                    log.info("%s", describe_source(source), extra={"fields": source})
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
                if copies := dataset.validation_documents_in_training:
                    log.warning(
                        "Training has a copy of %s, so validation flatters.", counted(copies, "validation document")
                    )
            case Stepped(row, total_steps):
                self._pace.add(event)
                if row.step in (1, total_steps) or self._line_due():
                    figures = "  ".join([*self._pace.figures(), f"{format_count(row.tokens)} tokens"])
                    progress_log.info("Step %d/%d  %s", row.step, total_steps, figures, extra={"fields": row})
            case Paced(overhead):
                self._pace.overhead = overhead
            case Committed(checkpoint, _, size, seconds):
                log.info(
                    "Step %d is committed (%s in %s).", checkpoint.step, format_bytes(size), format_duration(seconds)
                )
            case Evaluated(checkpoint) if evaluation := checkpoint.evaluation:
                figures = ", ".join(f"{name} {value}" for name, value in evaluation.shown.items())
                log.info("Step %d has validation %s.", checkpoint.step, figures, extra={"fields": evaluation})
                for sample in evaluation.samples:
                    log.info("Sample: %r", sample.prompt + sample.text)

    def _line_due(self) -> bool:
        if due := time.monotonic() - self._last_line >= self._every_seconds:
            self._last_line = time.monotonic()
        return due


_RECENT_STEPS = 20


def describe_source(source: SourcePreview) -> str:
    def names(group: FileGroup) -> str:
        more = group.count - len(group.names)
        return ", ".join(group.names) + f" and {more:,} more" * bool(more)

    lines = []
    for group in source.used:
        lines.append(("uses", f"{counted(group.count, f'{group.kind} file')}: {names(group)}"))
        lines += [("fields", ", ".join(group.fields)), ("ignores", ", ".join(group.ignored))]
    lines += [("passes over", f"{group.kind}: {names(group)}") for group in source.passed_over]
    lines.append(("begins", source.start))
    shown = "".join(f"\n  {name:<13}" + text.replace("\n", "\\n") for name, text in lines if text)
    return f"data.{source.use}: {source.path}{shown}"


def describe_machine(machine: Machine) -> str:
    ranks = f" ({machine.processes} processes, {machine.parallel})" if machine.parallel else ""
    how = f"with micro-batches of {counted(machine.micro_batch_rows, 'row')}{', compiled' * machine.compile}"
    how += ", with activation checkpointing" * bool(machine.activation_checkpointing)
    return f"{machine.device_name}{ranks}, in {machine.precision}, {how}"


def log_machine(machine: Machine, parameters: int, committed: Machine | None, *, resumes: bool) -> None:
    log.info("%s parameters on %s.", f"{parameters:,}", describe_machine(machine))
    if change := machine_change(committed, machine):
        log.warning("%s The batches are the same, but results may differ in rounding.", change)
    elif resumes and machine.device != "cpu" and not machine.deterministic:
        log.info("Some kernels of this device do not repeat exactly. For a bitwise resume set hardware.deterministic.")


def machine_change(before: Machine | None, after: Machine) -> str:
    old, new = (before or after).model_dump(exclude={"seq_len"}), after.model_dump()
    if old["activation_checkpointing"] is None:
        del old["activation_checkpointing"]
    changes = [f"{name} {old[name]!s:.40} -> {new[name]!s:.40}" for name in old if old[name] != new[name]]
    return f"Changed since the last commit: {'; '.join(changes)}." if changes else ""


class Pace:
    """Smooths the figures of recent steps."""

    def __init__(self) -> None:
        self._recent: deque[StepRow] = deque(maxlen=_RECENT_STEPS)
        self._total_steps = 0
        self.overhead = 0.0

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
            f"{format_duration(seconds * (self._total_steps - row.step) * (1 + self.overhead))} left",
        ]


@contextmanager
def progress_bar() -> Iterator[Subscriber]:
    # Every command imports this file, and few draw a bar.
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    pace, console = Pace(), Console(stderr=True, soft_wrap=True)

    def bar(label: str, done: int, total: int, count: str) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(label, style="bold"), ProgressBar(max(total, 1), done, width=44), Text(count))
        return line

    def show(event: Event) -> None:
        match event:
            case Advanced(stage, done, total):
                live.update(bar(stage, done, total, f"{done / max(total, 1):.0%}"))
            case Paced(overhead):
                pace.overhead = overhead
            case Stepped(row, total_steps):
                pace.add(event)
                figures = Text("  ".join(pace.figures()), no_wrap=True, overflow="ellipsis")
                live.update(Group(bar("train", row.step, total_steps, f"{row.step:,}/{total_steps:,}"), figures))

    with Live(Spinner("dots", "starting"), console=console, transient=True, redirect_stdout=False) as live:
        yield show
