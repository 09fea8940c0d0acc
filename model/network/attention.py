"""Grouped-query attention with rotary positions."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from ...core.config import Model

# Stripes keep their probabilities for the backward pass, which takes memory that grows with the square of the length.
_STRIPE, _LONGEST_IN_STRIPES = 128, 512

AttentionMask = Tensor | BlockMask | None


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(self.weight.dtype, torch.float32)  # FSDP may send the weight in half precision.
        return F.rms_norm(x.to(dtype), self.weight.shape, self.weight.to(dtype), self.eps)


def rope_frequencies(model: Model, device: torch.device) -> Tensor:
    exponents = torch.arange(0, model.head_width, 2, device=device).float() / model.head_width
    frequencies: Tensor = 1.0 / model.rope_theta**exponents
    if scaling := model.rope_scaling:
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies


class RotaryEmbedding(NamedTuple):
    cos: Tensor  # [positions, 1, head width]
    sin: Tensor

    @classmethod
    def at(cls, model: Model, positions: Tensor) -> "RotaryEmbedding":
        angles = positions.float()[:, None, None] * rope_frequencies(model, positions.device)
        return cls(angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=-1))

    def apply(self, x: Tensor) -> Tensor:
        """Pairs each channel with the one half a head away, as Hugging Face checkpoints do."""
        first, second = x.chunk(2, dim=-1)
        return torch.addcmul(x * self.cos, torch.cat([second, first], dim=-1), self.sin)


class KVCache:
    """One block's keys and values so far, for generation."""

    def __init__(self, capacity: int) -> None:
        self.length = 0
        self.conv_inputs: dict[nn.Module, Tensor] = {}
        """These are the last inputs of each short convolution."""
        self._capacity = capacity
        self._stored: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        rows, heads, new, width = keys.shape
        if self._stored is None:
            self._stored = keys.new_empty(2, rows, heads, self._capacity, width)
        self._stored[:, :, :, self.length : self.length + new] = torch.stack([keys, values])
        self.length += new
        return self._stored[0, :, :, : self.length], self._stored[1, :, :, : self.length]


def document_mask(documents: Tensor, flex: bool) -> AttentionMask:
    """Lets each position see those up to itself in its own document. With `flex`, whole blocks are passed over."""
    if not flex:
        return (documents[:, None, :, None] == documents[:, None, None]).tril()

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (documents[row, query] == documents[row, key]) & (key <= query)

    rows, length = documents.shape
    create = _compiled_create_block_mask() if documents.is_cuda else create_block_mask
    return create(sees, rows, None, length, length, documents.device)


@functools.cache
def _compiled_create_block_mask() -> Callable[..., BlockMask]:
    """Uncompiled, it would make the dense mask on the way."""
    return torch.compile(create_block_mask, dynamic=False)


class Attention(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        width = model.head_width
        self.head_counts = [model.heads, model.kv_heads, model.kv_heads]
        self.qkv = nn.Linear(model.hidden, sum(self.head_counts) * width, bias=False)
        self.out = nn.Linear(model.heads * width, model.hidden, bias=False)
        self.gate = nn.Linear(model.hidden, model.heads * width, bias=False) if model.attention_gate else None
        self.softcap = model.attention_softcap
        self.q_norm = RMSNorm(width, model.norm_eps) if model.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, model.norm_eps) if model.qk_norm else nn.Identity()

    def forward(
        self,
        x: Tensor,
        rotary: RotaryEmbedding,
        attention_mask: AttentionMask,
        cache: KVCache | None,
        embedded_values: Tensor | None,
    ) -> Tensor:
        """`attention_mask` says which keys each query sees. None means all those up to itself."""
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.head_counts), -1)).split(self.head_counts, dim=2)
        if embedded_values is not None:
            v = v + embedded_values.view(v.shape).to(v.dtype)
        q, k = rotary.apply(self.q_norm(q)), rotary.apply(self.k_norm(k))
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))  # [rows, heads, positions, width]
        if cache is not None:
            k, v = cache.extend(k, v)
        mixed = _attend(q, k, v, attention_mask, self.softcap).transpose(1, 2).flatten(2)
        output: Tensor = self.out(mixed if self.gate is None else mixed * self.gate(x).sigmoid())
        return output


def _attend(q: Tensor, k: Tensor, v: Tensor, attention_mask: AttentionMask, softcap: float | None) -> Tensor:
    if isinstance(attention_mask, BlockMask):
        capped = (lambda score, _row, _head, _query, _key: softcap * torch.tanh(score / softcap)) if softcap else None
        return flex_attention(q, k, v, capped, attention_mask, enable_gqa=True)
    causal = attention_mask is None and q.shape[2] > 1
    if causal and not softcap and q.is_cpu and q.shape[2] <= _LONGEST_IN_STRIPES:
        return _attend_in_stripes(q, k, v)
    # On a GPU only the flash kernel shares key heads. The others would fall back to quadratic memory.
    if softcap or (not q.is_cpu and (attention_mask is not None or q.dtype != torch.bfloat16)):
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    if not softcap:
        return F.scaled_dot_product_attention(
            q, k, v, attention_mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
    scores = softcap * torch.tanh((q @ k.mT).float() / (softcap * math.sqrt(q.shape[3])))
    if causal:
        attention_mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    return (scores if attention_mask is None else scores.masked_fill(~attention_mask, -math.inf)).softmax(-1).to(
        v.dtype
    ) @ v


def kept_probabilities(seq_len: int) -> int:
    """On a CPU, each head keeps about this many attention probabilities for each token."""
    return min(seq_len, (seq_len + _STRIPE) // 2) if seq_len <= _LONGEST_IN_STRIPES else 0


def _attend_in_stripes(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each stripe of queries meets only the keys up to its end. At these lengths torch's CPU kernel takes them all."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    mixed, stop = [], 0
    for stripe in q.reshape(-1, group, *q.shape[2:]).split(_STRIPE, dim=2):  # [rows * KV heads, group, stripe, width]
        length = stripe.shape[2]
        stop += length
        future = q.new_full((length, stop), -math.inf).triu(stop - length + 1).repeat(group, 1)
        scores = torch.baddbmm(future, stripe.flatten(1, 2), k[:, :stop].mT, alpha=scale)
        mixed.append((scores.softmax(-1) @ v[:, :stop]).unflatten(1, (group, length)))
    return torch.cat(mixed, dim=2).view(q.shape)
