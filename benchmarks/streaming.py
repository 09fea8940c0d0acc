"""How training reads a large dataset from a bucket, with an empty cache.

    python benchmarks/streaming.py s3://BUCKET/PREFIX

It packs random tokens in a new folder under the URL, and deletes them at the end.
"""

import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cyclopts
import numpy as np

from milepost.core.config import Config
from milepost.core.order.segments import Segments
from milepost.data.dataset.batches import Batches
from milepost.data.dataset.blocks import DiskCache
from milepost.data.dataset.continuation import continued
from milepost.data.dataset.manifest import Dataset
from milepost.data.dataset.shards import StreamWriter
from milepost.data.dataset.tokens import Tokens
from milepost.storage.store import Store, open_store

VOCABULARY = 49_152


class Metered(Store):
    """Counts the bytes of every read that has begun, and makes each take longer, as from a distant bucket."""

    def __init__(self, data: Store, delay: float) -> None:
        super().__init__(data.url, data.backend, data.retry_seconds)
        self.sizes: list[int] = []
        self._delay = delay

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes | None:
        self.sizes.append((end or 0) - (start or 0))
        time.sleep(self._delay)
        content = super().read(path, start, end)
        self.sizes.append(len(content or b"") if end is None else 0)
        return content


def pack_random(data: Store, tokens: int) -> None:
    writer, random, size = StreamWriter(data, "uint16", ()), np.random.default_rng(0), 10**6
    for _ in range(tokens // size):
        writer.add(Tokens(random.integers(VOCABULARY, size=size, dtype=np.uint16), *np.ones((2, size), bool)))
    dataset = Dataset(
        tokenizer=None,
        tokenizer_sha256=None,
        vocabulary=VOCABULARY,
        train=(writer.finish(),),
        validation=(),
        validation_share=0,
        contents=(),
        documents=tokens,
        skipped={},
    )
    data.publish("manifest.json", dataset)


@contextmanager
def cold(data: Store, segments: Segments, delay: float) -> Iterator[tuple[Batches, Metered]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        batches = Batches(metered := Metered(data, delay), segments, DiskCache(Path(cache), 10**10))
        try:
            yield batches, metered
        finally:
            batches.close()


def first_batch(data: Store, segments: Segments, step: int) -> tuple[float, float]:
    """Seconds, and megabytes read."""
    with cold(data, segments, delay=0) as (batches, metered):
        started = time.perf_counter()
        batches.at(step)
        return time.perf_counter() - started, sum(metered.sizes) / 1e6


def consume(data: Store, segments: Segments, step_seconds: float, seconds: float, delay: float) -> str:
    """All the time that `at` takes counts as waiting."""
    with cold(data, segments, delay) as (batches, metered):
        batches.at(1)
        waits, started, cpu = [], time.perf_counter(), time.process_time()
        for step in range(2, 2 + int(seconds / step_seconds)):
            time.sleep(step_seconds)
            asked = time.perf_counter()
            batches.at(step)
            waits.append(time.perf_counter() - asked)
        return (
            f"waited {sum(waits) / (elapsed := time.perf_counter() - started):.2%} of {elapsed:.0f} s, "
            f"at most {max(waits) * 1000:.0f} ms a step; {sum(metered.sizes) / 1e6:.0f} MB read, "
            f"{time.process_time() - cpu:.1f} CPU s"
        )


def main(
    url: str,
    *,
    tokens: int = 10**9,
    seq_len: int = 1024,
    batch_tokens: int = 1 << 18,
    tokens_per_second: int = 500_000,
    seconds: float = 75,
    rounds: int = 7,
) -> None:
    data = open_store(f"{url}/{(folder := secrets.token_hex(8))}", retry_seconds=60)
    train = {"steps": 1, "seq_len": seq_len, "batch_tokens": batch_tokens}

    def segments(seed: int) -> Segments:
        config = Config.model_validate({"run": url, "seed": seed, "data": {"train": "random"}, "train": train})
        return continued((), 0, config, "manifest.json", [tokens // 10**6 * 10**6])

    try:
        pack_random(data, tokens)
        steps = (1, 3_000_000)
        # A new seed each time, so that no permutation is remembered.
        results = [[first_batch(data, segments(seed + step), step) for step in steps] for seed in range(rounds)]
        for step, of_step in zip(steps, zip(*results, strict=True), strict=True):
            took, read = zip(*of_step, strict=True)
            spread = f"{statistics.median(took):.2f} s ({min(took):.2f} to {max(took):.2f})"
            print(f"Step {step:,} arrives in {spread}, after at most {max(read):.0f} MB.", flush=True)
        for delay in (0, 0.1):
            outcome = consume(data, segments(0), batch_tokens / tokens_per_second, seconds, delay)
            print(f"With {delay * 1000:.0f} ms added to each read: {outcome}.", flush=True)
    finally:
        open_store(url).delete_folder(folder)


if __name__ == "__main__":
    cyclopts.run(main)
