"""How a very long run answers, and how long `list` takes for many runs.

    python benchmarks/ledger.py FOLDER_OR_S3_URL

It trains one real chunk in a new folder under the URL, repeats that chunk's entries and metrics, and deletes it all.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import cyclopts
from measuring import MILEPOST, TINY, run_measured, scratch, write_config

from milepost import api
from milepost.storage.run import history, layout
from milepost.storage.run.ledger import Writer, open_run
from milepost.storage.run.rollups import RollupWriter
from milepost.storage.store import Store, urls
from milepost.storage.store.transfers import overlapped

# This is what `log.layers_every_steps: auto` comes to in a long run.
LAYERS_EVERY_STEPS = 200


def lengthen(store: Store, chunks: int, chunk_steps: int, rollups: RollupWriter | None) -> None:
    """Until it has `chunks`. As in training, each gets a commit, an evaluation, its metrics, and a rollup if due."""
    head, state = open_run(store)
    writer, template, row = Writer(store, head), state.checkpoints[-1], next(api.metrics(store.url))
    layers = next(each.layers for each in history.rows(store, [template]) if each.layers)
    while (latest := writer.state.checkpoints[-1]).step < chunks * chunk_steps:
        checkpoint_id, step = writer.new_checkpoint_id(), latest.step + chunk_steps
        rows = [row.replace(step=number) for number in range(latest.step + 1, step + 1)]
        for index, each in enumerate(rows):
            if each.step % LAYERS_EVERY_STEPS == 0:
                rows[index] = each.replace(layers=layers.replace(step=each.step))
        metrics = history.save_rows(store, checkpoint_id, rows)
        checkpoint = template.replace(id=checkpoint_id, parent=latest.id, step=step, metrics=metrics)
        writer.commit(checkpoint, writer.state)
        if rollups:
            rollups.write_one(writer.next_slot)
        writer.append("evaluation", writer.state, checkpoint=checkpoint)


def resume_seconds(url: str) -> float:
    """From opening the store to knowing the newest checkpoint, in a new process."""
    script = (
        "import sys, time; from milepost.runtime.setup.target import open_target; started = time.perf_counter();"
        "open_target(sys.argv[1], {}).head.state.latest; print(time.perf_counter() - started)"
    )
    return float(subprocess.check_output([sys.executable, "-P", "-c", script, url]))


def report(store: Store, rounds: int) -> None:
    status = statistics.median(run_measured([*MILEPOST, "status", store.url]).seconds for _ in range(rounds))
    resume = statistics.median(resume_seconds(store.url) for _ in range(rounds))
    metrics = run_measured([*MILEPOST, "metrics", store.url, "--csv"], keep_output=False)
    with tempfile.TemporaryDirectory() as folder:
        page = run_measured([*MILEPOST, "report", store.url, "-o", f"{folder}/page.html", "--json"])
    sizes = f"{api.status(store.url).step:,} | {len(store.names(layout.LEDGER)):,}"
    streaming = f"{metrics.seconds:.0f} | {metrics.peak_bytes / 1e6:.0f}"
    written = f"{page.seconds:.0f} | {json.loads(page.output)['size'] / 1e6:.2f}"
    print(f"| {sizes} | {status:.2f} | {resume:.2f} | {streaming} | {written} |", flush=True)


def list_seconds(store: Store, runs: int, rounds: int) -> float:
    """Times the whole command on copies of the run."""
    files = {path: store.read(path) or b"" for path in store.sizes()}
    with scratch(urls.parent(store.url)) as many:
        copies = (
            (f"group-{number % 10}/{number}/{path}", data) for number in range(runs) for path, data in files.items()
        )
        for _ in overlapped(lambda copy: many.write(*copy), copies, at_once=8):
            pass
        listed = [run_measured([*MILEPOST, "list", many.url, "--json"]) for _ in range(rounds)]
    assert [run["state"] for run in json.loads(listed[0].output)] == ["stopped"] * runs
    return statistics.median(each.seconds for each in listed)


def main(
    url: str, *, chunks: int = 6000, chunk_steps: int = 500, runs: int = 200, rounds: int = 5, rollups: bool = True
) -> None:
    """`--no-rollups` makes a run without rollups, as release 0.2.0 did."""
    with scratch(url) as store, tempfile.TemporaryDirectory() as folder:
        settings = {"run": store.url, "train.steps": chunks * chunk_steps, "chunk.steps": chunk_steps}
        run_measured([*MILEPOST, "train", write_config(Path(folder), TINY | settings), "--stop-after-chunks", 1])
        print(f"list of {runs} runs: {list_seconds(store, runs, rounds):.1f} s\n")
        print(
            "| Steps | Entries | status, s | Resume point, s | metrics, s | metrics, peak MB | Report, s | Report, MB |"
        )
        print("|---|---|---|---|---|---|---|---|")
        for length in (chunks // 10, chunks):
            lengthen(store, length, chunk_steps, RollupWriter(store) if rollups else None)
            report(store, rounds)


if __name__ == "__main__":
    cyclopts.run(main)
