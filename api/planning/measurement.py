"""Measures a config's speed and memory by taking a few real optimizer steps.

The steps run in the trainer processes that training would use, so the figures hold for this machine and no other.
"""

import logging
from contextlib import closing
from typing import TYPE_CHECKING

from ...core.config import Config
from ...core.errors import CompileError, KilledError, MilepostError, OutOfMemoryError, TrainerError
from ...core.fallbacks import fallback_for
from ...core.records import Machine
from ...core.text import counted
from ...runtime.trainer.launchers import has_launcher

if TYPE_CHECKING:
    from ...runtime.trainer.protocol import Measurement

log = logging.getLogger(__name__)


def measure(config: Config, previous: Machine | None, total_steps: int, source: bytes | None) -> "Measurement":
    """As in training, settings that are `auto` fall back until a step works. `source` is a custom network's code."""
    from ...runtime.trainer import client, protocol

    with closing(client.TrainerClient(config)) as trainer:
        while True:
            machine = trainer.ask(protocol.Fit(config, previous, total_steps, source))
            try:
                return trainer.ask(protocol.Probe(config, machine, source))
            except (OutOfMemoryError, KilledError):
                failure: TrainerError = OutOfMemoryError(
                    "A step does not fit in this machine's memory, "
                    f"with micro-batches of {counted(machine.micro_batch_rows, 'row')}.",
                    "Lower hardware.micro_batch_rows or train.seq_len, or choose a smaller model.",
                )
            except CompileError as error:
                failure = error
                log.warning("%s", error.cause)
            fallback = None if has_launcher() else fallback_for(failure, machine, config.hardware)
            if not fallback:
                # Not a TrainerError, which would invite a retry: the same plan would fail in the same way.
                raise MilepostError(failure.cause, failure.remedy)
            previous = fallback.machine
