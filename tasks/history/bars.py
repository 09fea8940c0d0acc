"""Shows a job's progress as a bar on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from .events import Advanced, Event, Stepped, Subscriber
from .pace import Pace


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
