"""The built-in network: a Llama-family transformer.

Each block is pre-norm attention followed by a SwiGLU feed-forward layer. Settings add query and key norms,
value embeddings, soft caps and short convolutions. A short convolution (Allen-Zhu's Canon layer) is causal and
depthwise, over each position and the two before it. It is written as a sum of shifted copies of its input, so
that a mask can keep it from reading the document before.

The blocks are compiled one or a few at a time, and share their compiled code only if all get inputs of the same kind.
The names of the parameters are stored in checkpoints and seed their initial values, so they must not change.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.config import Model
from ...core.records import AttentionKernel, FastPath
from .accumulation import Accumulator, Linear, accumulating_lookup, refreshed
from .attention import Attention, AttentionMask, KVCache, RMSNorm, RotaryEmbedding, document_numbers, mask_for
from .fused import COMPILER_OPTIONS, FusedRotaryEmbedding, fused_convolution
from .loss import capped, product_dtype, summed_loss, token_losses

KERNEL = 3


def conv_mask(documents: Tensor) -> Tensor:
    """Says for each earlier tap, row and position whether the tap reads from that position's own document."""
    padded = F.pad(documents, (KERNEL - 1, 0))
    length = documents.shape[1]
    return torch.stack([padded[:, tap : tap + length] == documents for tap in range(KERNEL - 1)])[..., None]


class ShortConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        # The taps lie end to end, oldest first. As one vector they go to AdamW, and FSDP shards them evenly.
        self.weight = nn.Parameter(torch.zeros(KERNEL * width))

    def forward(self, x: Tensor, mask: Tensor | None, cache: KVCache | None, fused: bool = False) -> Tensor:
        """Adds the convolution to `x`, which is [rows, positions, width]. Zeros come before the first position."""
        if fused:
            return fused_convolution(x, self.weight.to(x.dtype).view(KERNEL, -1), mask, product_dtype(x))
        *earlier_taps, own_tap = self.weight.to(x.dtype).chunk(KERNEL)
        if cache is not None and self in cache.conv_inputs:
            padded = torch.cat([cache.conv_inputs[self], x], dim=1)
        else:
            padded = F.pad(x, (0, 0, KERNEL - 1, 0))
        if cache is not None:
            cache.conv_inputs[self] = padded[:, 1 - KERNEL :].clone()
        output = x * (1 + own_tap)
        for tap, weight in enumerate(earlier_taps):
            earlier = padded[:, tap : tap + x.shape[1]]
            if mask is not None:
                earlier = earlier * mask[tap]
            output = torch.addcmul(output, earlier, weight)
        return output


class FeedForward(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate_up = Linear(model.hidden, 2 * model.ffn)
        self.down = Linear(model.ffn, model.hidden)

    def forward(self, x: Tensor, dropout: Tensor | None) -> Tensor:
        """The dropout rate is a tensor, so that a schedule does not recompile the block at every step."""
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        inner = F.silu(gate) * up
        if dropout is not None:
            inner = inner * (torch.rand_like(inner, dtype=torch.float32) >= dropout) / (1 - dropout)
        output: Tensor = self.down(inner)
        return output


class BlockInputs(NamedTuple):
    """What every block gets. None may need a gradient, since XLA's activation checkpointing ignores a tuple."""

    rotary: RotaryEmbedding
    attention_mask: AttentionMask
    conv_mask: Tensor | None
    dropout: Tensor | None
    fused: bool = False


class Block(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(model.hidden, model.norm_eps)
        self.attention = Attention(model)
        self.ffn_norm = RMSNorm(model.hidden, model.norm_eps)
        self.ffn = FeedForward(model)
        self.attention_conv = ShortConv(model.hidden) if model.short_conv else None
        self.ffn_conv = ShortConv(model.hidden) if model.short_conv else None
        if model.value_embeddings:
            self.embedding_mix = nn.Parameter(torch.zeros(model.hidden))

    def forward(
        self,
        x: Tensor,
        embedded: Tensor | None,
        embedded_values: Tensor | None,
        inputs: BlockInputs,
        cache: KVCache | None,
    ) -> Tensor:
        """With value embeddings, `embedded` is the tokens' input embedding and `embedded_values` this block's own."""
        if embedded is not None:
            x = torch.addcmul(x, embedded, self.embedding_mix).to(x.dtype)
        normed = self.attention_norm(x)
        if self.attention_conv:
            normed = self.attention_conv(normed, inputs.conv_mask, cache, inputs.fused)
        x = x + self.attention(normed, inputs.rotary, inputs.attention_mask, cache, embedded_values)
        normed = self.ffn_norm(x)
        if self.ffn_conv:
            normed = self.ffn_conv(normed, inputs.conv_mask, cache, inputs.fused)
        output: Tensor = x + self.ffn(normed, inputs.dropout)
        return output


# Each block that joins a graph adds as much compile time as the last, and saves less. Under DDP, a graph's gradients
# also cannot be sent before all of it has run.
_MOST_BLOCKS_PER_GRAPH = 4


def blocks_per_graph(layers: int) -> int:
    """Joined blocks form groups of one size, so that one compiled graph serves all."""
    return max(size for size in range(1, _MOST_BLOCKS_PER_GRAPH + 1) if layers % size == 0)


def _run_blocks(
    blocks: list[nn.Module], x: Tensor, embedded: Tensor | None, values: list[Tensor | None], inputs: BlockInputs
) -> Tensor:
    for block, embedded_values in zip(blocks, values, strict=True):
        x = block(x, embedded, embedded_values, inputs, None)
    return x


def _last_norm(norm: RMSNorm, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Includes the cast for the head's product, so that no fp32 copy of the hidden states is written."""
    normed: Tensor = norm(x)
    return normed.to(dtype)


def _empty_embedding(rows: int, width: int) -> nn.Embedding:
    """`from_pretrained` skips the default initialisation, which on the meta device imports the compiler."""
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
    return table


class _TiedEmbedding(torch.autograd.Function):
    """Returns the embeddings of `ids`, and the same weight for use as the head.

    The embedding's gradient is added into the head's. Autograd would allocate a second tensor of that size.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight), weight

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        embedded_gradient, head_gradient = gradients
        return head_gradient.index_add_(0, ids.flatten(), embedded_gradient.flatten(0, 1)), None


class Transformer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.vocab_size
        self.model = model
        self.compiled = False
        self.fast_paths: tuple[FastPath, ...] = ()
        """They apply to training alone."""
        self._run_blocks = _run_blocks
        self._last_norm = _last_norm
        self._head_accumulator: Accumulator | None = None
        self._dropout: Tensor | None = None
        self.embedding = _empty_embedding(model.vocab_size, model.hidden)
        # These stay outside the blocks: compiled, a lookup's gradient is summed in no fixed order.
        self.value_embeddings = nn.ModuleList()
        if model.value_embeddings:
            for _ in range(model.layers):
                self.value_embeddings.append(_empty_embedding(model.vocab_size, model.kv_heads * model.head_width))
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.layers))
        self.norm = RMSNorm(model.hidden, model.norm_eps)
        self.head = None if model.tie_embeddings else nn.Linear(model.hidden, model.vocab_size, bias=False)

    @classmethod
    def empty(cls, model: Model, device: str, *, dropout: bool = False) -> "Transformer":
        """Builds the network with weights that are allocated, but still have to be initialised or loaded."""
        with torch.device("meta"):
            network = cls(model)
        network._dropout = torch.zeros(()) if dropout else None
        return network.to_empty(device=device)

    def set_dropout(self, rate: float) -> None:
        if self._dropout is not None:
            self._dropout = torch.full((), rate, device=self.norm.weight.device)

    def compile_blocks(self) -> None:
        options: Any = COMPILER_OPTIONS if "fused_layers" in self.fast_paths else None
        if "joined_blocks" in self.fast_paths:
            self._run_blocks = torch.compile(_run_blocks, dynamic=False, options=options)
        else:
            for block in self.blocks:
                block.forward = torch.compile(block.forward, dynamic=False, options=options)
        self._last_norm = torch.compile(_last_norm, dynamic=False)
        self.compiled = True

    def cast_weights(self, dtype: torch.dtype) -> None:
        """Readies the head and the blocks' linear layers for a step of `fused_accumulation`."""
        layers = [module for module in self.blocks.modules() if isinstance(module, Linear)]
        weights: list[Tensor] = [(self.head or self.embedding).weight, *(layer.weight for layer in layers)]
        earlier = [self._head_accumulator, *(layer.accumulator for layer in layers)]
        self._head_accumulator, *accumulators = refreshed(weights, earlier, dtype)
        for layer, accumulator in zip(layers, accumulators, strict=True):
            layer.accumulator = accumulator

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        documents: Tensor | None = None,
        caches: Sequence[KVCache] | None = None,
        gradient_scale: Tensor | None = None,
        kernel: AttentionKernel | None = None,
        by_token: bool = False,
    ) -> Tensor:
        """Returns the logits, or with `targets` the summed loss, or with `by_token` too the loss of each target.

        With `documents`, no token sees another document. It is what `documents_for` returns for attention's `kernel`.
        With `caches`, `ids` is a whole prompt or the one token after it, and only the last logits are made.
        """
        start = caches[0].length if caches else 0
        paths = self.fast_paths if self.training else ()
        accumulates = "fused_accumulation" in paths

        def embed(table: Any) -> Tensor:
            return accumulating_lookup(table.weight, ids) if accumulates else table(ids)

        if self.head or accumulates:
            x = embed(self.embedding)
            head: Tensor = (self.head or self.embedding).weight
        else:
            x, head = _TiedEmbedding.apply(self.embedding.weight, ids)
        if "half_activations" in paths:
            x = x.to(product_dtype(x))
        positions = torch.arange(start, start + ids.shape[1], device=ids.device)
        inputs = BlockInputs(
            rotary=(FusedRotaryEmbedding if "fused_layers" in paths else RotaryEmbedding).at(self.model, positions),
            attention_mask=mask_for(kernel, ids, documents),
            conv_mask=self._conv_mask(ids, documents),
            dropout=self._dropout if self.training else None,
            fused="fused_layers" in paths,
        )
        # A copy keeps the first block from seeing one tensor twice, which would compile it apart from the rest.
        embedded = x.clone() if self.value_embeddings else None
        is_joined = "joined_blocks" in paths
        group_size = blocks_per_graph(len(self.blocks)) if is_joined else 1
        for first in range(0, len(self.blocks), group_size):
            group = range(first, first + group_size)
            values = [embed(self.value_embeddings[index]) if self.value_embeddings else None for index in group]
            if is_joined:
                x = self._run_blocks([self.blocks[index] for index in group], x, embedded, values, inputs)
            else:
                x = self.blocks[first](x, embedded, values[0], inputs, caches[first] if caches else None)
        if caches:
            x = x[:, -1:]
        x = self._last_norm(self.norm, x, product_dtype(x)) if "fused_loss" in paths else self.norm(x)
        if targets is None:
            return capped(F.linear(x, head), self.model.logit_softcap)
        if by_token:
            return token_losses(x.flatten(0, 1), head, targets.flatten(), self.model.logit_softcap)
        return summed_loss(
            x.flatten(0, 1),
            head,
            targets.flatten(),
            self.model.logit_softcap,
            compiled=self.compiled,
            gradient_scale=gradient_scale,
            fused="fused_loss" in paths,
            accumulator=self._head_accumulator if accumulates else None,
        )

    def _conv_mask(self, ids: Tensor, documents: Tensor | None) -> Tensor | None:
        if documents is None or not self.model.short_conv:
            return None
        return conv_mask(document_numbers(documents, ids))

    def initial_value(self, name: str, shape: torch.Size, seed: int) -> Tensor:
        """Draws a weight on the CPU from the seed and its name, so every machine starts from the same one."""
        model = self.model
        if len(shape) == 1:
            return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
        if model.zero_init_outputs and name.endswith(("attention.out.weight", "ffn.down.weight")):
            return torch.zeros(shape)
        is_untied_embedding = name.startswith("value_embeddings.") or (name == "embedding.weight" and self.head)
        scale = model.embedding_init_scale if is_untied_embedding else 1.0
        generator = torch.Generator().manual_seed(seed_for(seed, name))
        return torch.randn(shape, generator=generator).mul_(model.init_std * scale)

    def matrix_parts(self, name: str) -> list[int] | None:
        """For a fused projection, the number of rows of each matrix in it."""
        model = self.model
        if name.endswith("attention.qkv.weight"):
            return [heads * model.head_width for heads in (model.heads, model.kv_heads, model.kv_heads)]
        if name.endswith("ffn.gate_up.weight"):
            return [model.ffn, model.ffn]
        return None


def seed_for(*purpose: object) -> int:
    """Hashes the arguments into a seed, so that each use of random numbers has an independent stream."""
    digest = hashlib.sha256(repr(purpose).encode()).digest()
    return int.from_bytes(digest[:7])
