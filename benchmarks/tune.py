"""Tries settings on a slice of the training text, a run on each core.

    python benchmarks/tune.py CORPUS --set train.tokens=500k '{}' '{train.batch_tokens: 2048}'

Each argument after the corpus is one run's changes.
"""

import os
import secrets
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import corpora
import cyclopts
from measuring import prefect_running, write_config

from milepost import api
from milepost.core.config.loading import parse_overrides, parse_yaml


def trial(config: Path, changes: dict[str, Any]) -> str:
    status = api.train(config, {"run": str(config.parent / secrets.token_hex(8))} | changes).status
    assert status
    return f"{status.validation_loss:.4f} | {status.seconds.steps:.0f}"


def main(
    corpus: Path,
    *trials: str,
    settings: Annotated[list[str] | None, cyclopts.Parameter(name="--set", json_list=False)] = None,
    characters: bool = False,
    jobs: int = os.cpu_count() or 1,
) -> None:
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "ERROR")
    with tempfile.TemporaryDirectory() as name, prefect_running():
        data = (corpora.characters if characters else corpora.documents)(corpus, Path(name), tuning=True)
        fixed = {"hardware.threads": 1, "chunk": {"steps": 10**9, "minutes": 10**6}}
        config = write_config(Path(name), data | fixed | parse_overrides(settings or ()))
        changes = [parse_yaml(text, "A trial") for text in trials]
        print("| Validation loss | Seconds | Changes |\n|---|---|---|")
        with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
            for text, result in zip(trials, pool.map(trial, [config] * len(changes), changes), strict=True):
                print(f"| {result} | {text} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
