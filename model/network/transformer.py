"""A Llama-family network."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.config import Model
from .attention import Attention, AttentionMask, KVCache, RMSNorm, RotaryEmbedding, document_mask
from .loss import capped, summed_loss
from .short_conv import ShortConv, conv_mask


class FeedForward(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate_up = nn.Linear(model.hidden, 2 * model.ffn, bias=False)
        self.down = nn.Linear(model.ffn, model.hidden, bias=False)

    def forward(self, x: Tensor, dropout: Tensor | None) -> Tensor:
        """The rate is a tensor, so that a schedule does not recompile the block at every step."""
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        inner = F.silu(gate) * up
        if dropout is not None:
            inner = inner * (torch.rand_like(inner, dtype=torch.float32) >= dropout) / (1 - dropout)
        output: Tensor = self.down(inner)
        return output


class BlockInputs(NamedTuple):
    """Every block gets these. None has a gradient, since XLA's activation checkpointing does not look in a tuple."""

    rotary: RotaryEmbedding
    attention_mask: AttentionMask
    conv_mask: Tensor | None
    dropout: Tensor | None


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
        if embedded is not None:
            x = torch.addcmul(x, embedded, self.embedding_mix)
        normed = self.attention_norm(x)
        if self.attention_conv:
            normed = self.attention_conv(normed, inputs.conv_mask, cache)
        x = x + self.attention(normed, inputs.rotary, inputs.attention_mask, cache, embedded_values)
        normed = self.ffn_norm(x)
        if self.ffn_conv:
            normed = self.ffn_conv(normed, inputs.conv_mask, cache)
        output: Tensor = x + self.ffn(normed, inputs.dropout)
        return output


def _table(rows: int, width: int) -> nn.Embedding:
    """`from_pretrained` skips the default initialisation, which on the meta device imports the compiler."""
    table: nn.Embedding = nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
    return table


class _Tied(torch.autograd.Function):
    """The rows of `ids`, and the weight to use as the head. One gradient serves both, where autograd would make two."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return F.embedding(ids, weight), weight

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (ids,), (of_rows, of_head) = ctx.saved_tensors, gradients
        return of_head.index_add_(0, ids.flatten(), of_rows.flatten(0, 1)), None


class Transformer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.vocab_size
        self.model = model
        self.compiled = False
        self._dropout: Tensor | None = None
        self.embedding = _table(model.vocab_size, model.hidden)
        # These stay outside the blocks: compiled, a lookup's gradient is summed in no fixed order.
        self.value_embeddings = nn.ModuleList(
            _table(model.vocab_size, model.kv_heads * model.head_width)
            for _ in range(model.layers * model.value_embeddings)
        )
        self.blocks = nn.ModuleList(Block(model) for _ in range(model.layers))
        self.norm = RMSNorm(model.hidden, model.norm_eps)
        self.head = None if model.tie_embeddings else nn.Linear(model.hidden, model.vocab_size, bias=False)

    @classmethod
    def empty(cls, model: Model, device: str, *, dropout: bool = False) -> "Transformer":
        """With weights that are allocated, and still to be initialised or loaded."""
        with torch.device("meta"):
            network = cls(model)
        network._dropout = torch.zeros(()) if dropout else None
        return network.to_empty(device=device)

    def set_dropout(self, rate: float) -> None:
        if self._dropout is not None:
            self._dropout = torch.full((), rate, device=self.norm.weight.device)

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        documents: Tensor | None = None,
        caches: Sequence[KVCache] | None = None,
        gradient_scale: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits, or with `targets` the summed loss. With `documents`, nothing passes from one to the next.

        With `caches`, `ids` is a whole prompt or the one token after it, and only the last logits are made.
        """
        first = caches[0].length if caches else 0
        x, head = (self.embedding(ids), self.head.weight) if self.head else _Tied.apply(self.embedding.weight, ids)
        inputs = BlockInputs(
            rotary=RotaryEmbedding.at(self.model, torch.arange(first, first + ids.shape[1], device=ids.device)),
            attention_mask=None if documents is None else document_mask(documents, self._has_flex_attention(ids)),
            conv_mask=conv_mask(documents) if documents is not None and self.model.short_conv else None,
            dropout=self._dropout if self.training else None,
        )
        # A copy keeps the first block from seeing one tensor twice, which would compile it apart from the rest.
        embedded = x.clone() if self.value_embeddings else None
        for index, block in enumerate(self.blocks):
            embedded_values = self.value_embeddings[index](ids) if self.value_embeddings else None
            x = block(x, embedded, embedded_values, inputs, caches[index] if caches else None)
        x = self.norm(x[:, -1:] if caches else x)
        if targets is None:
            return capped(F.linear(x, head), self.model.logit_softcap)
        return summed_loss(
            x.flatten(0, 1),
            head,
            targets.flatten(),
            self.model.logit_softcap,
            compiled=self.compiled,
            gradient_scale=gradient_scale,
        )

    def _has_flex_attention(self, ids: Tensor) -> bool:
        """FlexAttention is fast only when compiled, which evaluation is not, and only from Ampere on."""
        suits = self.compiled and self.training and ids.is_cuda and self.model.head_width in (16, 32, 64, 128, 256)
        return suits and ids.shape[1] >= 128 and torch.cuda.get_device_capability() >= (8, 0)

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
        """For a fused projection, the rows of each matrix in it."""
        if name.endswith("attention.qkv.weight"):
            return [heads * self.model.head_width for heads in (self.model.heads, *[self.model.kv_heads] * 2)]
        return [self.model.ffn] * 2 if name.endswith("ffn.gate_up.weight") else None


def seed_for(*purpose: object) -> int:
    """A seed that is unrelated to that of any other purpose."""
    return int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:7])
