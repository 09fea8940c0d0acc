"""A network on its devices. It is all that evaluation and sampling need, and the trainer holds one."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.config import Config
from ...core.errors import BadInputError
from ...core.records import IGNORE, Machine
from ..network.build import build_network
from .devices import gpu_bytes
from .distributed import ALONE, Distributed
from .memory import fits_gathered
from .runtime import DTYPES, end_graph
from .state import Array

log = logging.getLogger(__name__)


class LanguageModel:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = ALONE, source: bytes | None = None
    ) -> None:
        """`source` is the code of `model.factory`. The weights are left to be initialised or loaded."""
        self.config, self.machine, self.distributed = config, machine, replace(distributed, device=machine.device)
        self.sharded = machine.parallel == "fsdp"
        # Sharding moves the network to its device a block at a time.
        self.network = network = build_network(config, "cpu" if self.sharded else machine.device, source)
        if (expected := config.model.expected_parameters) and (count := network.parameter_count) != expected:
            raise BadInputError(
                f"The network has {count:,} parameters, and model.expected_parameters is {expected:,}.",
                "Correct the model's settings, or the expected number.",
            )
        if self.sharded:
            dtype = DTYPES[machine.precision] if network.halves_blocks(machine) else None
            self.distributed.shard(network, network.blocks, dtype)
        self._parameters: dict[str, Tensor] = dict(network.module.named_parameters())
        saved = network.module.state_dict().keys()
        self._buffer_names = [name for name, _ in network.module.named_buffers() if name in saved]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds. Buffers are looked up anew, since a network may assign new ones."""
        return self._parameters | {name: self.network.module.get_buffer(name) for name in self._buffer_names}

    def rows_at_once(self, seq_len: int) -> int:
        """Returns the rows in one micro-batch of every rank together."""
        return self.distributed.size * max(1, self.machine.micro_batch_rows * self.machine.seq_len // seq_len)

    @torch.no_grad()
    def nats(self, rows: Array, targets: Array, documents: Array) -> float:
        """Returns the loss summed over the targets of the batch."""
        total = torch.zeros((), device=self.machine.device)
        for _, tensors in self.micro_batches(rows, targets, documents):
            with self.autocast():
                total += self.network(*tensors)[0]
        end_graph(self.machine)
        return float(self.distributed.all_reduce(total))

    @torch.no_grad()
    def logits(self, ids: Tensor, **options: Any) -> Tensor:
        with self.autocast() if self.sharded else nullcontext():
            logits: Tensor = self.network(ids.to(self.machine.device), **options)
        end_graph(self.machine)
        return logits

    @contextmanager
    def kept_whole(self) -> Iterator[None]:
        """Under FSDP, gathers each block once for all the forward passes inside, if the device has room for that."""
        parts: list[Any] = [self.network, *self.network.blocks] if self.sharded else []
        on_gpus = parts and self.machine.device == "cuda"
        if on_gpus and not fits_gathered(self.network, self.machine, self.distributed.minimum(gpu_bytes())):
            log.warning("The whole network does not fit one GPU, so samples and tasks are slow.")
            parts = []
        for part in parts:
            part.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for part in parts:
                part.set_reshard_after_forward(True, recurse=False)
                part.reshard()

    def autocast(self) -> AbstractContextManager[object]:
        if self.machine.precision == "fp32":
            return nullcontext()
        # The cache would keep a half-precision copy of every weight, which is what these two are there to avoid.
        cached = not (self.machine.activation_checkpointing or self.sharded)
        return torch.autocast(self.machine.device, DTYPES[self.machine.precision], cache_enabled=cached)

    def micro_batches(self, rows: Array, targets: Array, documents: Array) -> list[tuple[Array, list[Tensor]]]:
        """Returns this rank's micro-batches, each as the numbers of its rows and its tensors.

        All ranks must have equally many, so one with no rows left gets a row without targets.
        """
        rank, ranks = self.distributed.rank, self.distributed.size
        count, result = -(-len(rows) // self.rows_at_once(targets.shape[1])), []
        for chosen in np.array_split(np.arange(len(rows)), count * ranks)[rank::ranks]:
            which = chosen if len(chosen) else np.zeros(1, int)
            arrays = [rows[which, :-1], targets[which] if len(chosen) else np.full_like(targets[:1], IGNORE)]
            arrays += [documents[which]] if self.config.data.isolates else []
            result.append((chosen, [self._to_device(array) for array in arrays]))
        return result

    def _to_device(self, array: Array) -> Tensor:
        tensor, device = torch.from_numpy(array), self.machine.device
        return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor.to(device)
