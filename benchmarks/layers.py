"""What the layers' statistics cost, as a share of the time of training.

    python benchmarks/layers.py [SIZE] [--batch-tokens N] [--compile] [--rounds N]

The size has its default settings. The parts of a measurement are timed within the steps that take them, since the
difference between two whole steps is smaller than their noise. A GPU is waited for around each part, so there the time
includes queueing that training hides.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import cyclopts
import numpy as np
import torch
from measuring import spread

from milepost.core.config import Config
from milepost.core.config.contract import with_batch
from milepost.core.presets import SIZES, scale_for
from milepost.model.training.devices import configure
from milepost.model.training.hardware import detect
from milepost.model.training.layer_stats import LayerMeter, is_measured
from milepost.model.training.trainer import Trainer

WARM_UP_STEPS = 2
RUN_LENGTHS = (1000, 10_000, 1_000_000)


def main(size: str = "nano", *, batch_tokens: int | None = None, compile: bool = False, rounds: int = 9) -> None:
    vocabulary = scale_for(SIZES[size].hidden).vocab_size
    settings = {
        "run": "unused",
        "data": {"train": "unused"},
        "model": {"size": size, "vocab_size": vocabulary},
        "train": {"steps": 1000, "batch_tokens": batch_tokens or "auto"},
        "hardware": {"compile": compile},
    }
    default = with_batch(Config.model_validate(settings))
    config = with_batch(Config.model_validate(settings | {"log": {"layers_every_steps": 1}}))
    machine = detect(config)
    configure(machine)
    trainer = Trainer(config, machine)
    trainer.initialise()
    seq_len = config.train.seq_len
    rows = np.random.default_rng(0).integers(vocabulary, size=(config.train.step_tokens // seq_len, seq_len + 1))
    parts: list[float] = []

    def now() -> float:
        if machine.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def timed(name: str) -> Any:
        method: Callable[..., Any] = getattr(LayerMeter, name)

        def call(*arguments: Any) -> Any:
            started = now()
            result = method(*arguments)
            parts.append(now() - started)
            return result

        return patch.object(LayerMeter, name, call)

    shares = []
    with timed("before_update"), timed("after_update"), timed("_stats"):
        for step in range(1, WARM_UP_STEPS + rounds + 1):
            parts.clear()
            started = now()
            trainer.step(step, 1000, rows, rows[:, 1:], np.zeros_like(rows[:, 1:]))()
            shares.append(sum(parts) / (now() - started - sum(parts)))
    shares = shares[WARM_UP_STEPS:]
    print(f"{size}, {config.train.step_tokens:,} tokens a step, {machine.precision} on {machine.device_name}")
    print(f"One measurement, as a share of a step: {spread(shares, '.1%')}")
    for length in RUN_LENGTHS:
        measured = sum(is_measured(step, default, machine) for step in range(1, length + 1))
        print(f"Of a run of {length:,} steps: {statistics.median(shares) * measured / length:.3%}")


if __name__ == "__main__":
    cyclopts.run(main)
