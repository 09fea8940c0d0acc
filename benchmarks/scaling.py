"""Whether a ladder of small runs predicts a run of four times the largest one's compute.

    python benchmarks/scaling.py CORPUS FOLDER

It can be killed and run again, since FOLDER keeps the sweep and the held-out run.
"""

from pathlib import Path

import cyclopts
from measuring import prefect_running, write_config

from milepost import api

LADDER = {"model.hidden": [32, 64, 128], "train.tokens": [400_000, 800_000, 1_600_000]}
HELD_OUT_WIDTH = 192


def main(corpus: Path, folder: Path) -> None:
    settings = {
        "run": "ladder",
        "data": {"train": str(corpus.resolve()), "validation": 0.02, "store": "tokens"},
        "tokenizer": {"vocab_size": 2048},
        "model": {"layers": 2},
        "train": {"tokens": 1, "seq_len": 128, "batch_tokens": 2048, "schedule": {"warmup_steps": 10}},
        "evaluate": {"tokens": 100_000, "every_steps": 10**6},
        "hardware": {"compile": False, "precision": "fp32"},
    }
    folder.mkdir(exist_ok=True)
    config = write_config(folder, settings)
    with prefect_running():
        arms = api.sweep(config, vary=LADDER).arms
        largest = max((arm.parameters or 0) * arm.tokens for arm in arms)
        wide = {"model.hidden": HELD_OUT_WIDTH}
        target = wide | {"train.tokens": round(4 * largest / (api.predict(config, None, wide).parameters or 1))}
        predicted = api.predict(config, None, target)
        print(predicted.model_dump_json(indent=2), flush=True)  # The prediction is on record before the run.
        status = api.train(config, target | {"run": str(folder.resolve() / "held-out")}).status
    assert status
    assert status.validation_loss
    assert predicted.loss
    error = predicted.loss / status.validation_loss - 1
    print(f"The run's loss is {status.validation_loss:.4f}. The prediction is off by {error:+.2%}.")


if __name__ == "__main__":
    cyclopts.run(main)
