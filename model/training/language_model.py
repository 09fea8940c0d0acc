"""A network on its devices. It is all that evaluation and sampling need, and training builds on it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ...core.config import Config
from ...core.errors import BadInputError
from ...core.records import IGNORE, Machine
from ..network.custom import build_custom, split_output
from ..network.transformer import Transformer
from .distributed import Distributed
from .runtime import DTYPES, end_graph

Array = NDArray[Any]

ALONE = Distributed()


class Objective(nn.Module):
    """A network with its loss. DDP and FSDP wrap this, since ours never makes all its logits."""

    def __init__(self, network: nn.Module, vocab_size: int | None) -> None:
        super().__init__()
        self.network, self._vocab_size = network, vocab_size

    def forward(self, ids: Tensor, targets: Tensor | None = None, *documents: Tensor, **options: Any) -> Any:
        """The summed loss and the auxiliary loss. Without targets, the logits."""
        if isinstance(self.network, Transformer):
            output = self.network(ids, targets, *documents, **options)
            return output if targets is None else (output, None)
        logits, auxiliary = split_output(self.network(ids), ids, self._vocab_size)
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"), auxiliary


class LanguageModel:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = ALONE, source: bytes | None = None
    ) -> None:
        """`source` is that of `model.factory`. Our own network's weights are left to be initialised or loaded."""
        self.config, self.machine, self.distributed = config, machine, distributed
        self.sharded = machine.parallel == "fsdp"
        device = "cpu" if self.sharded else machine.device  # sharding moves it there a block at a time
        if not config.model.factory:
            self.network: nn.Module = Transformer.empty(config.model, device, dropout=any(config.train.ffn_dropout))
        elif source is None:
            raise BadInputError(f"The source of {config.model.factory} is not at hand.", "Use the run's config file.")
        else:
            self.network = build_custom(config.model, source, config.seed).to(device)
        self.parameters = sum(weight.numel() for weight in self.network.parameters())
        _require_size(config, self.parameters)

        self.blocks: list[nn.Module] = list(getattr(self.network, "blocks", ()))
        self.objective = Objective(self.network, config.model.vocab_size).eval()
        if self.sharded:
            distributed.shard(self.objective, self.blocks, machine.device)
        # Buffers that are saved count too. A tied weight appears once.
        saved = self.network.state_dict().keys()
        buffers = {name: buffer for name, buffer in self.network.named_buffers() if name in saved}
        self._parameters: dict[str, Tensor] = dict(self.network.named_parameters())
        self._buffer_names = list(buffers)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The live tensors. Buffers are looked up anew, since a network may assign new ones."""
        return self._parameters | {name: self.network.get_buffer(name) for name in self._buffer_names}

    def rows_at_once(self, seq_len: int) -> int:
        """In one pass of the whole distributed."""
        return self.distributed.size * max(1, self.machine.micro_batch_rows * self.machine.seq_len // seq_len)

    def set_progress(self, share: float) -> None:
        if hasattr(self.network, "set_progress"):
            self.network.set_progress(share)  # type: ignore[operator]

    @torch.no_grad()
    def nats(self, rows: Array, targets: Array, documents: Array) -> float:
        total = torch.zeros((), device=self.machine.device)
        for _, tensors in self._micro_batches(rows, targets, documents):
            with self._autocast():
                total += self.objective(*tensors)[0]
        end_graph(self.machine)
        return float(self.distributed.all_reduce(total))

    @torch.no_grad()
    def logits(self, ids: Tensor, **options: Any) -> Tensor:
        logits: Tensor = self.objective(ids.to(self.machine.device), **options)
        end_graph(self.machine)
        return logits

    def _autocast(self) -> AbstractContextManager[object]:
        precision = self.machine.precision
        return torch.autocast(self.machine.device, DTYPES[precision]) if precision != "fp32" else nullcontext()

    def _micro_batches(self, rows: Array, targets: Array, documents: Array) -> list[tuple[Array, list[Tensor]]]:
        """This process's passes: the numbers of the rows in each, and its tensors.

        All processes make the same number of passes, so one with no rows left gets a row without targets.
        """
        distributed, passes = self.distributed, -(-len(rows) // self.rows_at_once(targets.shape[1]))
        result = []
        for chosen in np.array_split(np.arange(len(rows)), passes * distributed.size)[
            distributed.rank :: distributed.size
        ]:
            which = chosen if len(chosen) else np.zeros(1, int)
            arrays = [rows[which, :-1], targets[which] if len(chosen) else np.full_like(targets[:1], IGNORE)]
            arrays += [documents[which]] if self.config.data.isolate_documents else []
            result.append((chosen, [self._to_device(array) for array in arrays]))
        return result

    def _to_device(self, array: Array) -> Tensor:
        tensor, device = torch.from_numpy(array), self.machine.device
        return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor.to(device)


def _require_size(config: Config, parameters: int) -> None:
    if (expected := config.model.expected_parameters) and parameters != expected:
        raise BadInputError(
            f"The network has {parameters:,} parameters, and model.expected_parameters is {expected:,}.",
            "Correct the model's settings, or the expected number.",
        )
