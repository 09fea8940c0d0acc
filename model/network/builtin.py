"""Milepost's own Llama-family network, behind the network seam."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.config import Config, Model
from ...core.records import Machine
from . import hf_weights
from .attention import KVCache, kept_probabilities
from .hf_config import config_json
from .interface import Cache, NamedTensors, Network, cut_to
from .loss import piece_tokens
from .short_conv import KERNEL
from .transformer import Transformer


class BuiltInNetwork(Network):
    module: Transformer
    has_half_precision_blocks = True

    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        super().__init__(config, device, source)
        self.is_random, self.width = any(config.train.ffn_dropout), config.model.hidden
        self.module = Transformer.empty(config.model, device, dropout=self.is_random)

    @classmethod
    def serves(cls, model: Model) -> bool:
        return True

    def logits(self, ids: Tensor, caches: Sequence[Cache] = ()) -> Tensor:
        logits: Tensor = self.module(ids, caches=caches)
        return logits

    def loss(
        self, ids: Tensor, targets: Tensor, documents: Tensor | None = None, gradient_scale: Tensor | None = None
    ) -> tuple[Tensor, None]:
        return self.module(ids, targets, documents, gradient_scale=gradient_scale), None

    def compile_blocks(self) -> None:
        super().compile_blocks()
        self.module.compiled = True

    def new_caches(self, context: int) -> list[Cache]:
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
        model = self.config.model
        taps = 2 * KERNEL * model.hidden * model.layers * model.short_conv
        return 6 * (sum(weight.numel() for weight in matrices) + taps) + 12 * attention * seq_len

    def activation_bytes_per_token(self, machine: Machine) -> int:
        model, on_gpu = self.config.model, machine.device == "cuda"
        if on_gpu:
            block = self._block_bytes_on_a_gpu(machine)
        elif machine.compile and machine.device == "cpu":
            probabilities = model.heads * kept_probabilities(machine.seq_len)
            block = (9 * model.hidden + 3 * model.ffn + probabilities) * machine.activation_bytes
        else:
            block = (18 * model.hidden + 5 * model.ffn) * machine.activation_bytes
        if model.attention_softcap:
            block += 12 * model.heads * machine.seq_len
        if model.short_conv:  # Each of the two keeps its input in fp32, and uncompiled also what each tap reads.
            copies = 1 if machine.compile else 2 + (KERNEL - 1) * self.config.data.isolates
            block += 2 * 4 * copies * model.hidden
        looked_up = 4 * model.kv_heads * model.head_width * model.value_embeddings
        kept = 4 * model.hidden + looked_up if machine.activation_checkpointing else block
        return block + (model.layers - 1) * kept + (on_gpu * 16 + model.value_embeddings * 8) * model.hidden

    def _block_bytes_on_a_gpu(self, machine: Machine) -> int:
        """Counts the tensors that autograd saves. Norms keep their input in fp32, and a compiled block keeps less."""
        model, size = self.config.model, 4 if machine.precision == "fp32" else 2
        queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
        masked = self.config.data.isolates and not (machine.compile and machine.precision == "bf16")
        has_flash = machine.precision == "bf16" and not masked  # Any other kernel needs the key heads repeated.
        attention = size * (2 * queries + 2 * (keys if has_flash else queries) + 2 * queries * model.attention_gate)
        if machine.compile:
            rest = (4 + 3 * size) * model.hidden + size * (3 * model.ffn + queries + 2 * keys)
        else:
            rest = (8 + 2 * size) * model.hidden + size * (4 * model.ffn + keys + queries * has_flash)
            rest += 4 * (queries + keys) * model.qk_norm
        return attention + rest + 5 * model.ffn * self.is_random + size * machine.seq_len * masked

    def workspace_bytes(self, machine: Machine, tokens: int) -> int:
        """Counts autocast's copies of the weights, the head's gradient and the logits of one piece of the loss."""
        copy, head = 2 * (machine.precision != "fp32"), self.head()
        copied = [] if machine.parallel == "fsdp" else self.blocks[: 1 if machine.activation_checkpointing else None]
        logits = min(tokens, piece_tokens(len(head), on_cpu=False)) * len(head) * (4 if machine.compile else 8)
        weights = sum(weight.numel() for block in copied for weight in block.parameters())
        # Under FSDP the tables' gradients are whole until the backward pass ends.
        whole = self.module.value_embeddings.parameters() if machine.parallel == "fsdp" else ()
        tables = sum(weight.nbytes for weight in whole)
        return copy * weights + (4 + 2 * copy) * head.numel() + logits + tables

    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        return hf_weights.counterparts(self.config.model)

    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        return hf_weights.to_ours(tensors, self.config.model, origin)

    @classmethod
    def without_padding(cls, model: Model, tensors: NamedTensors, vocabulary: int) -> tuple[Model, NamedTensors]:
        model = model.model_copy(update={"vocab_size": vocabulary})
        shapes = {name: weight.shape for name, weight in Transformer.empty(model, "meta").named_parameters()}
        return model, cut_to(tensors, shapes)

    @classmethod
    def to_transformers(
        cls, model: Model, tensors: NamedTensors, *, context: int, end_of_text: int | None, dtype: str
    ) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        settings = config_json(model, context=context, end_of_text=end_of_text, dtype=dtype)
        return settings, hf_weights.to_theirs(tensors, model)
