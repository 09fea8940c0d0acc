"""Shows a session's progress to people: as lines in the log, or as a bar on a terminal.

Both are subscribers to the session's events. A single step's loss and speed are noisy, so the figures are smoothed over
the latest steps. Lines that a bar would repeat go to a logger of their own, which can be silenced while a bar is shown.

One more subscriber warns of what a bucket will bill. A run deletes nearly all of its checkpoints, but soft delete or
versioning keeps them, out of sight of `status` and `prune`, and they can come to hundreds of times the size of the run.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean, median_low

from ..core.records import PLAIN_ATTENTION, FileGroup, Machine, SourcePreview, SourceSample, StepRow, perplexity
from ..core.text import counted, format_bytes, format_count, format_duration
from ..storage.run.state import RunState
from ..storage.store.backend import Retention
from .events import (
    Advanced,
    Committed,
    Evaluated,
    Event,
    Paced,
    Prepared,
    Started,
    Stepped,
    Subscriber,
    Surveyed,
    WentBack,
)
from .goodput import chunk_length

log = logging.getLogger(__name__)

progress_log = logging.getLogger(f"{__name__}.progress")
"""This logs the lines that a progress bar replaces."""

_RECENT_STEPS = 20
"""The figures are smoothed over this many steps: enough to hold still, and few enough to show a change soon."""
_LARGE_PERPLEXITY = 100
"""From here on a decimal says nothing, so a perplexity is shown as a count."""


class ProgressLines:
    """A subscriber that logs what happens, with a line of progress at most once in `every_seconds`."""

    def __init__(self, every_seconds: float) -> None:
        self._every_seconds = every_seconds
        self._last_line = time.monotonic()
        self._pace = RecentSteps()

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
                for taken in dataset.samples:
                    log.info("The run takes %s.", describe_sample(taken))
                if copies := dataset.validation_documents_in_training:
                    log.warning(
                        "Training has a copy of %s, so validation flatters.", counted(copies, "validation document")
                    )
            case Stepped(row, total_steps):
                self._pace.add(event)
                if row.step in (1, total_steps) or self._line_due():
                    figures = "  ".join([*self._pace.figures(), f"{format_count(row.tokens)} tokens"])
                    progress_log.info("Step %d/%d  %s", row.step, total_steps, figures, extra={"fields": row})
            case WentBack():
                self._pace = RecentSteps()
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
                    log.info("Sample: %r", sample.shown)

    def _line_due(self) -> bool:
        now = time.monotonic()
        if now - self._last_line < self._every_seconds:
            return False
        self._last_line = now
        return True


def describe_source(source: SourcePreview) -> str:
    rows = []
    for group in source.used:
        files = counted(group.count, f"{group.kind} file")
        rows.append(("uses", f"{files}: {_file_names(group)}"))
        rows.append(("fields", ", ".join(group.fields)))
        rows.append(("ignores", ", ".join(group.ignored)))
    for group in source.passed_over:
        rows.append(("passes over", f"{group.kind}: {_file_names(group)}"))
    rows.append(("begins", source.start))

    lines = [f"data.{source.use}: {source.path}"]
    for heading, text in rows:
        if text:
            one_line = text.replace("\n", "\\n")
            lines.append(f"  {heading:<13}{one_line}")
    return "\n".join(lines)


def describe_sample(sample: SourceSample) -> str:
    share = 100 * sample.taken_bytes / sample.total_bytes
    sizes = f"{format_bytes(sample.taken_bytes)} of the {format_bytes(sample.total_bytes)}"
    text = f"{sizes} of {sample.name} ({share:.3g}%)"
    return f"about {text}" if sample.parts is None else f"{text}, in {counted(sample.parts, 'part')}"


def _file_names(group: FileGroup) -> str:
    listed = ", ".join(group.names)
    more = group.count - len(group.names)
    return f"{listed} and {more:,} more" if more else listed


def describe_machine(machine: Machine) -> str:
    device = machine.device_name
    if machine.parallel:
        device += f" ({machine.processes} processes, {machine.parallel})"
    parts = [device, f"in {machine.precision}", f"with micro-batches of {counted(machine.micro_batch_rows, 'row')}"]
    if machine.attention_kernel and machine.attention_kernel not in PLAIN_ATTENTION:
        parts.append(f"with {machine.attention_kernel} attention")
    if machine.compile:
        parts.append("compiled")
    if machine.fast_paths:
        parts.append(f"with the fast paths {' '.join(machine.fast_paths)}")
    if machine.activation_checkpointing:
        parts.append("with activation checkpointing")
    return ", ".join(parts)


def log_machine(machine: Machine, parameters: int, committed: Machine | None, *, resumes: bool) -> None:
    log.info("%s parameters on %s.", f"{parameters:,}", describe_machine(machine))
    if change := machine_change(committed, machine):
        log.warning("%s The batches are the same, but results may differ in rounding.", change)
    elif resumes and machine.device != "cpu" and not machine.deterministic:
        log.info("Some kernels of this device do not repeat exactly. For a bitwise resume set hardware.deterministic.")


def machine_change(before: Machine | None, after: Machine) -> str:
    """Returns a sentence on what differs, or an empty string."""
    if before is None:
        return ""
    old = before.model_dump(exclude={"seq_len"})
    new = after.model_dump()
    for name in ("activation_checkpointing", "attention"):
        if old[name] is None:  # It was not recorded.
            del old[name]
    paths_before = old.pop("fast_paths")
    del old["failed_paths"]
    changes = [f"{name} {old[name]!s:.40} -> {new[name]!s:.40}" for name in old if old[name] != new[name]]
    changes += [f"without {path}" for path in paths_before if path not in after.fast_paths]
    changes += [f"with {path}" for path in after.fast_paths if path not in paths_before]
    return f"Changed since the last commit: {'; '.join(changes)}." if changes else ""


class RecentSteps:
    """Smooths the figures of recent steps."""

    def __init__(self) -> None:
        self._recent: deque[StepRow] = deque(maxlen=_RECENT_STEPS)
        self._total_steps = 0
        self.overhead = 0.0

    def add(self, event: Stepped) -> None:
        self._recent.append(event.row)
        self._total_steps = event.total_steps

    def figures(self) -> list[str]:
        """Returns the loss, perplexity, learning rate, speed, memory and time left, as they are shown."""
        row = self._recent[-1]
        losses = [each.loss for each in self._recent if each.loss is not None]
        loss = fmean(losses) if losses else 0.0
        ppl = perplexity(loss)
        step_seconds = median_low(each.seconds for each in self._recent)  # A step that compiles may take minutes.
        step_tokens = row.tokens_per_second * row.seconds
        seconds_left = step_seconds * (self._total_steps - row.step) * (1 + self.overhead)
        return [
            f"loss {loss:.3f}" if losses else "loss -",
            f"ppl {format_count(ppl)}" if ppl >= _LARGE_PERPLEXITY else f"ppl {ppl:.1f}",
            f"lr {row.lr:.2g}",
            f"{format_count(step_tokens / step_seconds)} tok/s",
            format_bytes(row.peak_memory_bytes),
            f"{format_duration(seconds_left)} left",
        ]


@contextmanager
def progress_bar() -> Iterator[Subscriber]:
    """Draws a bar on standard error, and yields the subscriber that moves it."""
    # These imports are late, since every command imports this file and few draw a bar.
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    pace = RecentSteps()
    console = Console(stderr=True, soft_wrap=True)

    def bar(label: str, done: int, total: int, count: str) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(label, style="bold"), ProgressBar(max(total, 1), done, width=44), Text(count))
        return line

    def show(event: Event) -> None:
        nonlocal pace
        match event:
            case Started() | WentBack():
                pace = RecentSteps()  # The steps so far say nothing about those to come.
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


_DAY_SECONDS = 86_400


def describe_retention(retention: Retention, state: RunState, checkpoint_bytes: int, training_seconds: float) -> str:
    """`state` has the times of a step and an upload, from which the length of a chunk follows."""
    if retention.days is None:
        how_long = "until a lifecycle rule removes them"
        kept_seconds = training_seconds
    else:
        how_long = "for a day" if retention.days == 1 else f"for {retention.days:g} days"
        kept_seconds = min(training_seconds, retention.days * _DAY_SECONDS)
    checkpoints = max(1, math.ceil(kept_seconds / chunk_length(state)))
    return (
        f"The bucket has {retention.feature} on, so it keeps deleted checkpoints {how_long}, and bills them. "
        f"For this run they will come to about {format_bytes(checkpoints * checkpoint_bytes)}. {retention.remedy}"
    )


class DeletedFilesNotice:
    """A subscriber that warns once, at the first commit, when the size of a checkpoint and the speed are known."""

    def __init__(self, retention: Retention, current_state: Callable[[], RunState]) -> None:
        self._retention = retention
        self._current_state = current_state
        self._has_warned = False

    def __call__(self, event: Event) -> None:
        if self._has_warned or not isinstance(event, Committed) or not event.rows:
            return
        self._has_warned = True
        state = self._current_state()
        assert state.plan
        steps = state.plan.total_steps - state.step + len(event.rows)  # those of this chunk, and those to come
        log.warning("%s", describe_retention(self._retention, state, event.size, steps * state.step_seconds))
