"""Milepost's own Llama-family network, behind the network seam."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.config import Config, Model
from ...core.records import Machine
from . import hf_weights
from .attention import KVCache
from .hf_config import config_json
from .interface import NamedTensors, Network
from .transformer import Transformer


class BuiltInNetwork(Network):
    module: Transformer

    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        super().__init__(config, device, source)
        self.is_random, self.width = any(config.train.ffn_dropout), config.model.hidden
        self.module = Transformer.empty(config.model, device, dropout=self.is_random)

    @classmethod
    def serves(cls, model: Model) -> bool:
        return True

    def logits(self, ids: Tensor, caches: Sequence[KVCache] = ()) -> Tensor:
        logits: Tensor = self.module(ids, caches=caches)
        return logits

    def loss(self, ids: Tensor, targets: Tensor, documents: Tensor | None = None) -> tuple[Tensor, None]:
        return self.module(ids, targets, documents), None

    def compile_blocks(self) -> None:
        super().compile_blocks()
        self.module.compiles_loss = True

    def new_caches(self, context: int) -> list[KVCache]:
        return [KVCache(context) for _ in self.blocks]

    def initial_weights(self) -> NamedTensors:
        for name, weight in self.module.named_parameters():
            yield name, self.module.initial_value(name, weight.shape, self.config.seed)

    def set_progress(self, share: float, dropout: float = 0.0) -> None:
        self.module.set_dropout(dropout)

    def head(self) -> Tensor:
        return (self.module.head or self.module.embedding).weight

    def matrix_parts(self, name: str) -> list[int] | None:
        return self.module.matrix_parts(name)

    def flops_per_token(self, seq_len: int) -> int:
        """Attention counts in full, as is usual, though half of it is masked."""
        matrices = [self.head(), *(weight for weight in self.module.blocks.parameters() if weight.ndim == 2)]
        attention = sum(block.get_parameter("attention.out.weight").shape[1] for block in self.blocks)
        return 6 * sum(weight.numel() for weight in matrices) + 12 * attention * seq_len

    def activation_bytes_per_token(self, machine: Machine) -> int:
        hidden, ffn = self.blocks[0].get_parameter("ffn.down.weight").shape
        recomputes = machine.compile and machine.device == "cpu"
        block = (6 * hidden + 2 * ffn if recomputes else 18 * hidden + 5 * ffn) * machine.activation_bytes
        if self.config.model.attention_softcap:
            block += 12 * self.config.model.heads * machine.seq_len
        kept = 4 * hidden if self.config.hardware.activation_checkpointing else block
        return block + (len(self.blocks) - 1) * kept

    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        return hf_weights.counterparts(self.config.model)

    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        return hf_weights.to_ours(tensors, self.config.model, origin)

    @classmethod
    def to_transformers(
        cls, model: Model, tensors: NamedTensors, *, context: int, end_of_text: int | None, dtype: str
    ) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        settings = config_json(model, context=context, end_of_text=end_of_text, dtype=dtype)
        return settings, hf_weights.to_theirs(tensors, model)
