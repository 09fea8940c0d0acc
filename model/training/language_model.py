"""`LanguageModel`: a network on its devices, with its precision and its micro-batches.

It has no optimizer, so it is all that evaluation and sampling need, and `Trainer` holds one. Under FSDP each forward
pass gathers weights from all ranks, so every rank must make the same number of passes.
"""

import logging
import math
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
from ..network.attention import documents_for, without_cudnn_attention
from ..network.build import build_network
from . import fp8
from .devices import DTYPES, end_graph, gpu_bytes
from .distributed import SINGLE_PROCESS, Distributed
from .memory import fits_gathered
from .state import Array

log = logging.getLogger(__name__)


class LanguageModel:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = SINGLE_PROCESS, source: bytes | None = None
    ) -> None:
        """`source` is the code of `model.factory`. The weights are left to be initialised or loaded."""
        self.config = config
        self.machine = machine
        self.distributed = replace(distributed, device=machine.device)
        self.sharded = machine.parallel == "fsdp"
        # Sharding moves the network to its device a block at a time.
        network = build_network(config, "cpu" if self.sharded else machine.device, source)
        self.network = network
        expected = config.model.expected_parameters
        if expected and network.parameter_count != expected:
            raise BadInputError(
                f"The network has {network.parameter_count:,} parameters, "
                f"and model.expected_parameters is {expected:,}.",
                "Correct the model's settings, or the expected number.",
            )
        network.attention_ranking = machine.attention or ()
        if machine.precision == "fp8":
            fp8.convert(network, machine)
        if self.sharded:
            dtype = DTYPES[machine.precision] if network.gathers_in_half_precision(machine) else None
            self.distributed.shard(network, network.blocks, dtype)
        self._parameters: dict[str, Tensor] = dict(network.module.named_parameters())
        persistent = network.module.state_dict().keys()
        self.buffer_names = [name for name, _ in network.module.named_buffers() if name in persistent]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint holds. Buffers are looked up anew, since a network may assign new ones."""
        return self._parameters | {name: self.network.module.get_buffer(name) for name in self.buffer_names}

    def rows_at_once(self, seq_len: int) -> int:
        """Returns the rows in one micro-batch of all ranks together. Shorter rows allow more of them."""
        micro_batch_tokens = self.machine.micro_batch_rows * self.machine.seq_len
        return self.distributed.size * max(1, micro_batch_tokens // seq_len)

    @torch.no_grad()
    def nats(self, rows: Array, targets: Array, documents: Array) -> float:
        """Returns the cross-entropy summed over the targets of the batch, and over all ranks."""
        total = torch.zeros((), device=self.machine.device)
        for _, tensors in self.micro_batches(rows, targets, documents, training=False):
            with self.autocast():
                total += self.network(*tensors)[0]
        end_graph(self.machine)
        return float(self.distributed.all_reduce(total))

    @torch.no_grad()
    def token_losses(self, rows: Array, targets: Array, documents: Array) -> Array:
        """Returns the terms of `nats`, in the shape of `targets`. It is for a model in one process."""
        losses = np.zeros(targets.shape, np.float32)
        for indices, tensors in self.micro_batches(rows, targets, documents, training=False):
            with self.autocast():
                losses[indices] = self.network.token_losses(*tensors).view(len(indices), -1).cpu().numpy()
            end_graph(self.machine)
        return losses

    @torch.no_grad()
    def logits(self, ids: Tensor, **options: Any) -> Tensor:
        with self.autocast() if self.sharded else nullcontext(), without_cudnn_attention():
            logits: Tensor = self.network(ids.to(self.machine.device), **options)
        end_graph(self.machine)
        return logits

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Under FSDP, gathers each block once for all the forward passes inside, if the device has room for that."""
        modules: list[Any] = [self.network, *self.network.blocks] if self.sharded else []
        if self.sharded and self.machine.device == "cuda":
            smallest_gpu_bytes = self.distributed.minimum(gpu_bytes())  # Every rank must decide the same.
            if not fits_gathered(self.network, self.machine, smallest_gpu_bytes):
                log.warning("The whole network does not fit one GPU, so samples and tasks are slow.")
                modules = []
        for module in modules:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for module in modules:
                module.set_reshard_after_forward(True, recurse=False)
                module.reshard()

    def autocast(self) -> AbstractContextManager[object]:
        if self.machine.precision == "fp32":
            return nullcontext()
        # Autocast's cache keeps a half-precision copy of every weight, which would undo what these two save.
        cached = not (self.machine.activation_checkpointing or self.sharded)
        return torch.autocast(self.machine.device, DTYPES[self.machine.precision], cache_enabled=cached)

    def micro_batches(
        self, rows: Array, targets: Array, documents: Array, *, training: bool = True
    ) -> list[tuple[Array, list[Tensor]]]:
        """Cuts a batch into micro-batches, and returns this rank's.

        Each is a pair: the indices of its rows in the batch, and the network's arguments on the device. All ranks must
        have equally many, so a micro-batch that has no rows gets a dummy row without targets.
        """
        ranks = self.distributed.size
        per_rank = math.ceil(len(rows) / self.rows_at_once(targets.shape[1]))
        splits = np.array_split(np.arange(len(rows)), per_rank * ranks)
        micro_batches = []
        for indices in splits[self.distributed.rank :: ranks]:
            if len(indices):
                taken = indices
                micro_targets = targets[taken]
            else:
                taken = np.zeros(1, int)
                micro_targets = np.full_like(targets[:1], IGNORE)
            arrays = [rows[taken, :-1], micro_targets]
            if self.config.data.isolates:
                arrays.append(documents_for(self.network.attention_kernel(training=training), documents[taken]))
            micro_batches.append((indices, [self.to_device(array) for array in arrays]))
        return micro_batches

    def to_device(self, array: Array) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.machine.device == "cuda":
            return tensor.pin_memory().to("cuda", non_blocking=True)
        return tensor.to(self.machine.device)
