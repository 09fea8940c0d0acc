"""Trains with a batch that amendments double twice, for comparing with the first trial of tune.py.

    python benchmarks/growing_batch.py CORPUS NEW_FOLDER --set train.tokens=600k

It takes the tokens and the steps of the run with a constant batch, and so the same arithmetic.
"""

import json
import os
from pathlib import Path
from typing import Annotated

import cyclopts
from measuring import prefect_running
from tune import prepared, resolved

from milepost import api

# Each stage has a multiple of the constant batch, and a share of the tokens.
STAGES = ((0.5, 0.2), (1, 0.4), (2, 0.4))


def main(
    corpus: Path,
    folder: Path,
    *,
    settings: Annotated[list[str] | None, cyclopts.Parameter(name="--set", json_list=False)] = None,
    seeds: int = 1,
) -> None:
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "ERROR")
    (folder := folder.absolute()).mkdir(parents=True)  # An earlier run in it would go back to the first batch.
    config, held_out = prepared(corpus, folder, settings or ())
    constant = resolved(json.loads(config.read_text()))
    print("| Seed | Steps | Tokens | Tuning loss | Reported loss |\n|---|---|---|---|---|")
    with prefect_running():
        for seed in range(seeds):
            run = str(folder / f"growing-batch-{seed}")
            for number, (multiple, share) in enumerate(STAGES, 1):
                batch = int(multiple * constant.train.step_tokens)
                steps = round(share * constant.train.tokens / batch) if number < len(STAGES) else None
                changes = {"run": run, "seed": seed, "train.batch_tokens": batch}
                done = api.train(config, changes, stop_after_steps=steps, amend=True).status
            reported = api.evaluate(run, held_out, tokens=constant.evaluate.tokens).loss
            print(f"| {seed} | {done.step:,} | {done.tokens:,} | {done.validation_loss:.3f} | {reported:.3f} |")


if __name__ == "__main__":
    cyclopts.run(main)
