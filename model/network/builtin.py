"""The built-in transformer as a `Network`.

`transformer` has the computation. This module adds what the rest of Milepost asks of a network: estimates of FLOPs and
memory, and conversion from and to the weights of transformers. The memory estimates count the tensors that a block
saves for its backward pass, so a change to the block needs a change here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...core.config import Config, Model
from ...core.records import FastPath, Machine
from . import hf_weights
from .attention import Attention, KVCache, kept_probabilities
from .hf_config import config_json
from .interface import Cache, NamedTensors, Network, truncate_tensors
from .loss import piece_tokens
from .transformer import KERNEL, Transformer, blocks_per_graph

_FP32_BYTES = 4
_HALF_BYTES = 2


def _stream_bytes(machine: Machine) -> int:
    """The size of one value of the residual stream."""
    return _HALF_BYTES if "half_activations" in machine.fast_paths else _FP32_BYTES


class BuiltInNetwork(Network):
    module: Transformer
    has_half_precision_blocks = True
    takes_attention_kernels = True

    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        super().__init__(config, device, source)
        self.is_random = any(config.train.ffn_dropout)
        self.width = config.model.hidden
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
        kernel = self.attention_kernel(training=self.training)
        return self.module(ids, targets, documents, gradient_scale=gradient_scale, kernel=kernel), None

    def token_losses(self, ids: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        kernel = self.attention_kernel(training=False)
        losses: Tensor = self.module(ids, targets, documents, kernel=kernel, by_token=True)
        return losses

    def compile_blocks(self) -> None:
        self.module.compile_blocks()

    def fast_paths(self) -> set[FastPath]:
        paths: set[FastPath] = {"half_activations", "fused_loss", "fused_layers", "fused_accumulation", "cuda_graphs"}
        if blocks_per_graph(self.config.model.layers) > 1:
            paths.add("joined_blocks")
        return paths

    def take_fast_paths(self, paths: Sequence[FastPath]) -> None:
        self.module.fast_paths = tuple(paths)

    def cast_weights(self, dtype: torch.dtype) -> None:
        self.module.cast_weights(dtype)

    def new_caches(self, context: int) -> list[Cache]:
        return [KVCache(context) for _ in self.blocks]

    def initial_weights(self) -> NamedTensors:
        for name, weight in self.module.named_parameters():
            yield name, self.module.initial_value(name, weight.shape, self.config.seed)

    def set_progress(self, share: float, dropout: float = 0.0) -> None:
        self.module.set_dropout(dropout)

    @contextmanager
    def watching_attention(self, on_largest_logit: Callable[[Tensor], None]) -> Iterator[None]:
        attentions = [block.attention for block in self.blocks if isinstance(block.attention, Attention)]
        for attention in attentions:
            attention.on_largest_logit = on_largest_logit
        try:
            yield
        finally:
            for attention in attentions:
                attention.on_largest_logit = None

    def head(self) -> Tensor:
        return (self.module.head or self.module.embedding).weight

    def matrix_parts(self, name: str) -> list[int] | None:
        return self.module.matrix_parts(name)

    def flops_per_token(self, seq_len: int) -> int:
        """The usual estimate: 6 FLOPs for each weight of a product, and attention in full though half is masked."""
        model = self.config.model
        weights = self.head().numel()
        weights += sum(weight.numel() for weight in self.module.blocks.parameters() if weight.ndim == 2)
        if model.short_conv:
            weights += 2 * KERNEL * model.hidden * model.layers  # two convolutions in each block
        attention_width = sum(block.get_parameter("attention.out.weight").shape[1] for block in self.blocks)
        return 6 * weights + 12 * attention_width * seq_len

    def activation_bytes_per_token(self, machine: Machine) -> int:
        model = self.config.model
        block = self._block_bytes(machine)
        stream_bytes = _stream_bytes(machine)
        if machine.activation_checkpointing:
            # Only one block at a time has all its activations. The others keep their inputs.
            other_block = stream_bytes * model.hidden
            if model.value_embeddings:
                other_block += _FP32_BYTES * model.kv_heads * model.head_width
        else:
            other_block = block
        outside_blocks = 0
        if machine.device == "cuda":
            outside_blocks += 4 * stream_bytes * model.hidden
        if model.value_embeddings:
            outside_blocks += 2 * stream_bytes * model.hidden
        return block + (model.layers - 1) * other_block + outside_blocks

    def _block_bytes(self, machine: Machine) -> int:
        """The bytes that one block saves for the backward pass, for each token."""
        model = self.config.model
        if machine.device == "cuda":
            total = self._block_bytes_on_a_gpu(machine)
        elif machine.compile and machine.device == "cpu":
            probabilities = model.heads * kept_probabilities(machine.seq_len)
            total = (9 * model.hidden + 3 * model.ffn + probabilities) * machine.activation_bytes
        else:
            total = (18 * model.hidden + 5 * model.ffn) * machine.activation_bytes
        if model.attention_softcap and machine.attention_kernel != "flex":  # The whole matrix of scores is computed.
            total += 3 * _FP32_BYTES * model.heads * machine.seq_len
        if model.short_conv and "fused_layers" in machine.fast_paths:
            total += _stream_bytes(machine) * model.hidden  # The second one keeps the stream as attention left it.
        elif model.short_conv:
            # Each of the two convolutions keeps its input in fp32, and uncompiled also what each tap reads.
            if machine.compile:
                copies = 1
            elif self.config.data.isolates:
                copies = 2 + (KERNEL - 1)
            else:
                copies = 2
            total += 2 * _FP32_BYTES * copies * model.hidden
        return total

    def _block_bytes_on_a_gpu(self, machine: Machine) -> int:
        """Counts the tensors that autograd saves. Norms keep their input in fp32, and a compiled block keeps less."""
        model = self.config.model
        value_bytes = _FP32_BYTES if machine.precision == "fp32" else _HALF_BYTES
        query_width = model.heads * model.head_width
        key_width = model.kv_heads * model.head_width
        is_bf16 = machine.precision in ("bf16", "fp8")
        if machine.attention_kernel:
            has_dense_mask = machine.attention_kernel == "dense"
        else:  # This is how a trial would probably end.
            has_dense_mask = self.config.data.isolates and not is_bf16
        has_flash = is_bf16 and not has_dense_mask

        # Attention keeps its queries, output, keys and values. Any kernel but flash needs the key heads repeated.
        saved_key_width = key_width if has_flash else query_width
        total = value_bytes * (2 * query_width + 2 * saved_key_width)
        if model.attention_gate:
            total += value_bytes * 2 * query_width
        if has_dense_mask:
            total += value_bytes * machine.seq_len

        if machine.compile:
            total += (_stream_bytes(machine) + 3 * value_bytes) * model.hidden
            total += value_bytes * (3 * model.ffn + query_width + 2 * key_width)
        else:
            total += 2 * (_FP32_BYTES + value_bytes) * model.hidden
            total += value_bytes * (4 * model.ffn + key_width)
            if has_flash:
                total += value_bytes * query_width
            if model.qk_norm:
                total += _FP32_BYTES * (query_width + key_width)
        if self.is_random:  # dropout
            total += 5 * model.ffn
        return total

    def workspace_bytes(self, machine: Machine, tokens: int) -> int:
        """Counts autocast's copies of the weights, the head's gradient and the logits of one piece of the loss."""
        head = self.head()
        vocabulary = len(head)
        copy_bytes = 0 if machine.precision == "fp32" else _HALF_BYTES
        if "fused_accumulation" in machine.fast_paths:  # The head's gradient has no buffer of its own.
            total = copy_bytes * head.numel()
        else:
            total = (_FP32_BYTES + 2 * copy_bytes) * head.numel()

        logit_bytes = 4 if machine.compile else 8
        total += min(tokens, piece_tokens(vocabulary, on_cpu=False)) * vocabulary * logit_bytes

        if machine.parallel == "fsdp":
            # The blocks arrive in half precision, so autocast makes no copies. The gradients of the value embeddings
            # are whole until the backward pass ends.
            total += sum(weight.nbytes for weight in self.module.value_embeddings.parameters())
        else:
            copied_blocks = self.blocks[:1] if machine.activation_checkpointing else self.blocks
            for block in copied_blocks:
                total += copy_bytes * sum(weight.numel() for weight in block.parameters())
        return total

    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        return hf_weights.counterparts(self.config.model)

    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        return hf_weights.to_ours(tensors, self.config.model, origin)

    @classmethod
    def without_padding(cls, model: Model, tensors: NamedTensors, vocabulary: int) -> tuple[Model, NamedTensors]:
        model = model.model_copy(update={"vocab_size": vocabulary})
        shapes = {name: weight.shape for name, weight in Transformer.empty(model, "meta").named_parameters()}
        return model, truncate_tensors(tensors, shapes)

    @classmethod
    def to_transformers(
        cls, model: Model, tensors: NamedTensors, *, context: int, end_of_text: int | None, dtype: str
    ) -> tuple[dict[str, Any], Iterator[tuple[str, Tensor]]]:
        settings = config_json(model, context=context, end_of_text=end_of_text, dtype=dtype)
        return settings, hf_weights.to_theirs(tensors, model)
