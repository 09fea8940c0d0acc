"""The speed and memory of preparation.

    python benchmarks/preparation.py speed CORPUS TOKENIZER_FOLDER [--datatrove OTHER_VENV/bin/python]
    python benchmarks/preparation.py memory CORPUS TOKENIZER_FOLDER

CORPUS is any source of text. Its documents are repeated, each with a new number in front, up to the size wanted.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from corpora import texts_of
from cyclopts import App
from measuring import prefect_running, spread

app = App(help=__doc__)


class Timing(NamedTuple):
    wall: float
    cpu: float
    peak_bytes: int
    process_wall: float
    """With the start of Python, the imports and the flow."""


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


def timed(contender: str, corpus: Path, tokenizer: Path, python: Path = Path(sys.executable)) -> Timing:
    script = Path(__file__).with_name("preparation_contenders.py")
    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        command = [str(part) for part in (python, "-P", script, contender, corpus, tokenizer.absolute(), output)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return Timing(**json.loads(done.stdout.splitlines()[-1]), process_wall=time.perf_counter() - started)


@app.command
def speed(
    corpus: Path, tokenizer: Path, *, datatrove: Path | None = None, megabytes: int = 150, rounds: int = 3
) -> None:
    """The contenders take turns. Each ratio is the median over the rounds of its speed to the bare loop's."""
    texts = texts_of(corpus)
    with (
        prefect_running(),
        written(texts, megabytes, os.cpu_count()) as lines,
        written(texts, megabytes, None) as small_files,
    ):
        contenders = {
            "bare loop": lambda: timed("bare_loop", lines, tokenizer),
            "Milepost": lambda: timed("milepost", lines, tokenizer),
            f"Milepost, {len(os.listdir(small_files)):,} files": lambda: timed("milepost", small_files, tokenizer),
        }
        if python := datatrove:
            contenders["datatrove"] = lambda: timed("datatrove", lines, tokenizer, python)
        results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    print("| | Wall s | CPU s | Speed, by wall | By CPU | Whole process, s |\n|---|---|---|---|---|---|")
    for name in contenders:
        wall, cpu, _, whole = map(statistics.median, zip(*(result[name] for result in results), strict=True))
        by_wall = spread([result["bare loop"].wall / result[name].wall for result in results])
        by_cpu = statistics.median(result["bare loop"].cpu / result[name].cpu for result in results)
        print(f"| {name} | {wall:.1f} | {cpu:.1f} | {by_wall} | {by_cpu:.2f} | {whole:.1f} |")


@app.command
def memory(
    corpus: Path, tokenizer: Path, *, small: int = 50, large: int = 500, counts: tuple[int, ...] = (1, 5000, 0)
) -> None:
    """The peak resident memory of the preparing process, on a small and a large corpus. Sizes are in MB.

    `counts` are numbers of files, and 0 is a file for each document.
    """
    texts = texts_of(corpus)
    print("| Corpus | Files | Peak MB | Growth | Wall s | CPU s |\n|---|---|---|---|---|---|")
    with prefect_running():
        for files in counts:
            peaks = []
            for megabytes in (small, large):
                with written(texts, megabytes, files) as folder:
                    wall, cpu, peak, _ = timed("milepost", folder, tokenizer)
                    peaks.append(peak)
                    figures = f"{peak / 1e6:.0f} | {peak / peaks[0] - 1:.0%} | {wall:.0f} | {cpu:.0f}"
                    print(f"| {megabytes} MB | {len(os.listdir(folder)):,} | {figures} |", flush=True)


if __name__ == "__main__":
    app()
