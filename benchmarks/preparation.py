"""The speed and memory of preparation.

    python benchmarks/preparation.py speed CORPUS TOKENIZER_FOLDER [--datatrove OTHER_VENV/bin/python]
    python benchmarks/preparation.py memory CORPUS TOKENIZER_FOLDER
    python benchmarks/preparation.py copies

CORPUS is any source of text. Its documents are repeated, each with a new number in front, up to the size wanted.
"""

import hashlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.json
import pyarrow.parquet
from corpora import texts_of
from cyclopts import App
from measuring import prefect_running, spread

from milepost.data.dataset.deduplication import find_copies

_TURN_SECONDS = 0.5

app = App(help=__doc__)


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int


class Contender:
    """A process that runs only during its turns, and whose time is counted only then."""

    def __init__(self, name: str, corpus: Path, tokenizer: Path, python: Path = Path(sys.executable)) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._turns: list[tuple[float, float]] = []
        self._log = Path(self._folder.name, "log")
        script = Path(__file__).with_name("preparation_contenders.py")
        command = [python, "-P", script, name, corpus, tokenizer.absolute(), self._folder.name]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, start_new_session=True)
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, number)

    def take_turn(self) -> None:
        started = time.monotonic()
        self.signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_TURN_SECONDS)
        self.signal(signal.SIGSTOP)
        self._turns.append((started, time.monotonic()))

    def timing(self) -> Timing:
        with self._folder:
            output, _ = self.process.communicate()
            if self.process.returncode:
                sys.exit(self._log.read_text())
        result = json.loads(output.splitlines()[-1])
        pairs = itertools.product(self._turns, result["stretches"])
        seconds = sum(max(0, min(turn[1], timed[1]) - max(turn[0], timed[0])) for turn, timed in pairs)
        return Timing(seconds, result["peak_bytes"])


def race(*contenders: Contender) -> list[Timing]:
    """Short turns give all of them the same machine, even where its speed changes from one minute to the next."""
    try:
        while running := [each for each in contenders if each.process.poll() is None]:
            for contender in running:
                contender.take_turn()
    finally:
        for contender in contenders:
            contender.signal(signal.SIGKILL)
    return [contender.timing() for contender in contenders]


@contextmanager
def written(texts: Sequence[str], megabytes: int, files: int | None) -> Iterator[Path]:
    """A folder of so many JSON Lines files, or with None of a text file for each document."""
    with tempfile.TemporaryDirectory() as folder:
        left = megabytes * 10**6
        for number, text in enumerate(itertools.cycle(texts)):
            document = f"{number}\n{text}"
            name = f"{number % files}.jsonl" if files else f"{number}.txt"
            with open(Path(folder, name), "a", encoding="utf-8") as file:
                file.write(json.dumps({"text": document}, ensure_ascii=False) + "\n" if files else document)
            if (left := left - len(document.encode())) <= 0:
                break
        yield Path(folder)


@contextmanager
def converted(lines: Path, form: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for file in lines.iterdir():
            if form == "Parquet":
                pyarrow.parquet.write_table(pyarrow.json.read_json(file), f"{folder}/{file.stem}.parquet", 1000)
            else:
                Path(folder, f"{file.name}.zst").write_bytes(pyarrow.compress(file.read_bytes(), "zstd", asbytes=True))
        yield Path(folder)


@app.command
def speed(
    corpus: Path,
    tokenizer: Path,
    *,
    datatrove: Path | None = None,
    megabytes: int = 200,
    rounds: int = 3,
    all_forms: bool = False,
) -> None:
    """The contenders take turns. Each ratio is the median over the rounds of its speed to the bare loop's.

    `all_forms` adds Parquet, zstd and a file for each document to plain JSON Lines.
    """
    texts = texts_of(corpus)
    with prefect_running(), ExitStack() as stack:
        forms = {"JSON Lines": (lines := stack.enter_context(written(texts, megabytes, os.cpu_count())))}
        forms |= {form: stack.enter_context(converted(lines, form)) for form in ("Parquet", "zstd") if all_forms}
        entries = {"bare loop": partial(Contender, "bare_loop", lines, tokenizer)}
        for form, folder in forms.items():
            entries[f"Milepost, {form}"] = partial(Contender, "milepost", folder, tokenizer)
            if datatrove:
                entries[f"datatrove, {form}"] = partial(Contender, "datatrove", folder, tokenizer, datatrove)
        if all_forms:
            small = stack.enter_context(written(texts, megabytes, None))
            entries[f"Milepost, {len(os.listdir(small)):,} files"] = partial(Contender, "milepost", small, tokenizer)
        results = [race(*(enter() for enter in entries.values())) for _ in range(rounds)]
    print("| | Seconds | Speed to the bare loop's |\n|---|---|---|")
    for place, name in enumerate(entries):
        seconds = statistics.median(result[place].seconds for result in results)
        ratios = [result[0].seconds / result[place].seconds for result in results]
        print(f"| {name} | {seconds:.1f} | {spread(ratios)} |")


@app.command
def copies(counts: tuple[int, ...] = (10**6, 10**7)) -> None:
    """The memory that finding copies allocates at its peak, where every third document is one."""
    print("| Documents | Copies found | Peak MB |\n|---|---|---|")
    for count in counts:
        originals = (number if number % 3 < 2 else number // 6 * 3 for number in range(count))
        tracemalloc.start()
        found = find_copies(int.from_bytes(hashlib.sha256(b"%d" % number).digest()) for number in originals)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {count:,} | {found.flags(0, count).sum():,} | {peak / 1e6:.1f} |", flush=True)


@app.command
def memory(
    corpus: Path, tokenizer: Path, *, small: int = 150, large: int = 1500, counts: tuple[int, ...] = (1, 0)
) -> None:
    """The peak resident memory of the preparing process, on a small and a large corpus. Sizes are in MB.

    `counts` are numbers of files, and 0 is a file for each document.
    """
    texts = texts_of(corpus)
    print("| Corpus | Files | Peak MB | Growth | Seconds |\n|---|---|---|---|---|")
    with prefect_running():
        for files in counts:
            peaks = []
            for megabytes in (small, large):
                with written(texts, megabytes, files) as folder:
                    [(seconds, peak)] = race(Contender("milepost", folder, tokenizer))
                    peaks.append(peak)
                    figures = f"{peak / 1e6:.0f} | {peak / peaks[0] - 1:.0%} | {seconds:.0f}"
                    print(f"| {megabytes} MB | {len(os.listdir(folder)):,} | {figures} |", flush=True)


if __name__ == "__main__":
    app()
