"""Grouped-query attention with rotary positions, its masks and its cache for generation.

No one kernel suits every case. On a GPU, model/training/kernel_trial.py ranks cuDNN's kernel, the kernel for variable
lengths and FlexAttention. `mask_for` then makes the mask that the chosen one needs, and `attend` tells the kernel by
its mask. The plain path is torch's `scaled_dot_product_attention`, with two exceptions: soft-capped scores are computed
in full, and short sequences on a CPU go through a loop over stripes of queries. The kernels round differently, so the
choice changes the last bits of a result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.overrides import TorchFunctionMode

from ...core.config import Model
from ...core.records import AttentionKernel
from .accumulation import Linear
from .loss import capped

_STRIPE = 128
"""Number of queries in a stripe. See `_attend_in_stripes`."""
_LONGEST_IN_STRIPES = 512
"""Stripes keep their probabilities for the backward pass, and that memory grows with the square of the length."""
_MOST_VARLEN_DOCUMENTS = 65_535
"""The kernel gives each document a row of its launch grid, and CUDA allows this many."""


class CudnnCausal:
    """Stands for a causal mask, and asks for cuDNN's kernel."""


class DocumentStarts(NamedTuple):
    """Stands for a causal mask within each document, and asks for the kernel for variable lengths."""

    offsets: Tensor
    """See `document_offsets`."""


AttentionMask = Tensor | BlockMask | CudnnCausal | DocumentStarts | None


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
    scaling = model.rope_scaling
    if scaling:
        # Llama 3's scaling: a channel that turns often within the original context keeps its frequency, one that
        # turns seldom is slowed by `factor`, and those in between are interpolated.
        turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
    return frequencies


class RotaryEmbedding(NamedTuple):
    cos: Tensor  # [positions, 1, head width]
    sin: Tensor  # The first half is negated, so that `apply` only has to swap the halves of its input.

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
        """The last inputs of each short convolution."""
        self._capacity = capacity
        self._stored: Tensor | None = None

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Appends to the cache, and returns all keys and values so far, as [rows, heads, positions, width]."""
        rows, heads, new, width = keys.shape
        if self._stored is None:
            self._stored = keys.new_empty(2, rows, heads, self._capacity, width)
        self._stored[:, :, :, self.length : self.length + new] = torch.stack([keys, values])
        self.length += new
        return self._stored[0, :, :, : self.length], self._stored[1, :, :, : self.length]


def kernel_for(ranking: Sequence[AttentionKernel], *, compiled: bool) -> AttentionKernel | None:
    """Returns the first kernel that suits a pass. Uncompiled, FlexAttention would compute every score."""
    return next((kernel for kernel in ranking if compiled or kernel != "flex"), None)


def documents_for(kernel: AttentionKernel | None, documents: NDArray[np.int64]) -> NDArray[np.integer]:
    """Puts a micro-batch's documents into the form that `kernel` needs.

    This runs on the host, since counting the documents on a GPU would make the host wait for it.
    """
    if kernel != "varlen":
        return documents
    offsets = document_offsets(documents)
    return offsets if len(offsets) <= _MOST_VARLEN_DOCUMENTS + 1 else documents


def document_offsets(documents: NDArray[np.int64]) -> NDArray[np.int32]:
    """Where each document starts, with the rows laid end to end, and then where the last one ends."""
    is_start = np.ones(documents.shape, bool)
    is_start[:, 1:] = documents[:, 1:] != documents[:, :-1]
    return np.append(np.flatnonzero(is_start), documents.size).astype(np.int32)


def document_numbers(documents: Tensor, ids: Tensor) -> Tensor:
    """Gives each token the number of its document, from either form that `documents_for` returns."""
    if documents.ndim == 2:
        return documents
    tokens = torch.arange(ids.numel(), dtype=documents.dtype, device=ids.device)
    return torch.searchsorted(documents, tokens, right=True).view(ids.shape)


def mask_for(kernel: AttentionKernel | None, ids: Tensor, documents: Tensor | None) -> AttentionMask:
    """`documents` comes from `documents_for`, or is None where every token sees all those before it."""
    if documents is None:
        if kernel == "flex":
            return document_mask(torch.zeros_like(ids), flex=True)
        return CudnnCausal() if kernel == "cudnn" else None
    if documents.ndim == 2:
        return document_mask(documents, flex=kernel == "flex")
    if not torch.compiler.is_compiling():
        torch._dynamo.maybe_mark_dynamic(documents, 0)  # Otherwise each number of documents would be compiled anew.
    return DocumentStarts(documents)


def document_mask(documents: Tensor, flex: bool) -> AttentionMask:
    """A causal mask that also keeps each token within its document. `documents` has a number for each token.

    With `flex`, it is a block mask, with which FlexAttention skips the blocks that are masked entirely.
    """
    if not flex:
        return (documents[:, None, :, None] == documents[:, None, None]).tril()

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (documents[row, query] == documents[row, key]) & (key <= query)

    rows, length = documents.shape
    create = _compiled_create_block_mask() if documents.is_cuda else create_block_mask
    return create(sees, rows, None, length, length, documents.device)


@functools.cache
def _compiled_create_block_mask() -> Callable[..., BlockMask]:
    """Uncompiled, `create_block_mask` allocates the whole dense mask first."""
    return torch.compile(create_block_mask, dynamic=False)


class Attention(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        width = model.head_width
        self.head_counts = [model.heads, model.kv_heads, model.kv_heads]
        self.qkv = Linear(model.hidden, sum(self.head_counts) * width)
        self.out = Linear(model.heads * width, model.hidden)
        self.gate = Linear(model.hidden, model.heads * width) if model.attention_gate else None
        self.softcap = model.attention_softcap
        self.q_norm = RMSNorm(width, model.norm_eps) if model.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, model.norm_eps) if model.qk_norm else nn.Identity()
        self.on_largest_logit: Callable[[Tensor], None] | None = None
        """Is set only while the layers are measured."""

    def forward(
        self,
        x: Tensor,
        rotary: RotaryEmbedding,
        attention_mask: AttentionMask,
        cache: KVCache | None,
        embedded_values: Tensor | None,
    ) -> Tensor:
        """`attention_mask` says which keys each query sees. None means a plain causal mask."""
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.head_counts), -1)).split(self.head_counts, dim=2)
        if embedded_values is not None:
            v = v + embedded_values.view(v.shape).to(v.dtype)
        q = rotary.apply(self.q_norm(q))
        k = rotary.apply(self.k_norm(k))
        q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))  # [rows, heads, positions, width]
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.on_largest_logit is not None:
            self.on_largest_logit(capped(largest_logit(q, k), self.softcap))
        mixed = attend(q, k, v, attention_mask, self.softcap).transpose(1, 2).flatten(2)
        if self.gate is not None:
            mixed = mixed * self.gate(x).sigmoid()
        output: Tensor = self.out(mixed)
        return output


def attend(q: Tensor, k: Tensor, v: Tensor, attention_mask: AttentionMask, softcap: float | None) -> Tensor:
    """The tensors are [rows, heads, positions, width]. Keys and values may have fewer heads than the queries."""
    if isinstance(attention_mask, CudnnCausal):
        return _attend_with_cudnn(q, k, v)
    if isinstance(attention_mask, DocumentStarts):
        return _attend_with_varlen(q, k, v, attention_mask.offsets)
    if isinstance(attention_mask, BlockMask):
        return _attend_with_flex(q, k, v, attention_mask, softcap)
    length = q.shape[2]
    causal = attention_mask is None and length > 1  # A single query is the newest token, and sees every cached key.
    if softcap:
        return _attend_with_softcap(q, _repeat_heads(k, q), _repeat_heads(v, q), attention_mask, causal, softcap)
    if causal and q.is_cpu and length <= _LONGEST_IN_STRIPES:
        return _attend_in_stripes(q, k, v)
    # On a GPU only the flash kernel shares key heads. The others would fall back to quadratic memory.
    can_use_flash = attention_mask is None and q.dtype == torch.bfloat16
    if not q.is_cpu and not can_use_flash:
        k = _repeat_heads(k, q)
        v = _repeat_heads(v, q)
    shares_heads = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, attention_mask, is_causal=causal, enable_gqa=shares_heads)


def without_cudnn_attention() -> AbstractContextManager[object]:
    """Keeps the plain path from cuDNN, which torch may prefer, but which builds a new plan for each new shape."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _attend_with_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Names the operator, since torch has no other way to ask for a kernel that suits its cache of compiled graphs.

    The cache's key leaves out the global preference, and a graph that contains `sdpa_kernel` is not cached.
    """
    outputs = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, attn_bias=None, compute_log_sumexp=torch.is_grad_enabled(), is_causal=True
    )
    mixed: Tensor = outputs[0]
    return mixed


def _attend_with_varlen(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    # Older releases of torch lack this or its arguments, which the trial finds out. It also imports the compiler.
    from torch.nn.attention.varlen import varlen_attn

    rows, _, length, _ = q.shape
    q, k, v = (part.transpose(1, 2).flatten(0, 1) for part in (q, k, v))  # [tokens, heads, width]
    causal = (-1, 0)  # The window has no limit to the left, and ends at the query.
    mixed = varlen_attn(q, k, v, offsets, offsets, length, length, window_size=causal, enable_gqa=True)
    assert isinstance(mixed, Tensor)
    return torch.unflatten(mixed, 0, (rows, length)).transpose(1, 2)


def _repeat_heads(keys_or_values: Tensor, q: Tensor) -> Tensor:
    """Gives each query head a copy of the head that its group shares."""
    return keys_or_values.repeat_interleave(q.shape[1] // keys_or_values.shape[1], dim=1)


def _attend_with_flex(q: Tensor, k: Tensor, v: Tensor, block_mask: BlockMask, softcap: float | None) -> Tensor:
    if not softcap:
        return flex_attention(q, k, v, None, block_mask, enable_gqa=True)

    def cap(score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap)

    return flex_attention(q, k, v, cap, block_mask, enable_gqa=True)


def _attend_with_softcap(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, softcap: float) -> Tensor:
    """`scaled_dot_product_attention` cannot cap scores, so this computes the whole matrix of them."""
    scores = softcap * torch.tanh((q @ k.mT).float() / (softcap * math.sqrt(q.shape[3])))
    if causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores.softmax(-1).to(v.dtype) @ v


def _attend_in_stripes(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention that skips most masked scores. At these lengths, torch's CPU kernel computes them all.

    The queries are split into stripes of consecutive positions, and each is multiplied with the keys up to its end.
    """
    group = q.shape[1] // k.shape[1]  # query heads for each key head
    scale = q.shape[3] ** -0.5
    k = k.flatten(0, 1)
    v = v.flatten(0, 1)
    mixed = []
    stop = 0
    for stripe in q.reshape(-1, group, *q.shape[2:]).split(_STRIPE, dim=2):  # [rows * KV heads, group, stripe, width]
        length = stripe.shape[2]
        stop += length
        causal_bias = q.new_full((length, stop), -math.inf).triu(stop - length + 1).repeat(group, 1)
        scores = torch.baddbmm(causal_bias, stripe.flatten(1, 2), k[:, :stop].mT, alpha=scale)
        mixed.append((scores.softmax(-1) @ v[:, :stop]).unflatten(1, (group, length)))
    return torch.cat(mixed, dim=2).view(q.shape)


def kept_probabilities(seq_len: int) -> int:
    """About how many attention probabilities a CPU keeps for the backward pass, for each head and token."""
    if seq_len > _LONGEST_IN_STRIPES:
        return 0
    return min(seq_len, (seq_len + _STRIPE) // 2)


def largest_logit(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """The largest magnitude of a causal attention score. The tensors end in [heads, positions, width]."""
    if q.ndim > 2 and q.shape[-3] > k.shape[-3]:
        k = k.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3)
    largest = []
    with torch.autocast(q.device.type, enabled=False):  # The scores can outgrow fp16.
        for first in range(0, q.shape[-2], _STRIPE):  # All the scores of a long row would take gigabytes.
            scores = q[..., first : first + _STRIPE, :].float() @ k.float().mT
            largest.append(scores.abs_().tril_(first).amax())
    return functools.reduce(torch.maximum, largest) * (q.shape[-1] ** -0.5 if scale is None else scale)


class AttentionWatcher(TorchFunctionMode):
    """Inside it, each call of torch's `scaled_dot_product_attention` reports its largest logit."""

    def __init__(self, on_largest_logit: Callable[[Tensor], None]) -> None:
        self._on_largest_logit = on_largest_logit

    def __torch_function__(
        self, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            named = dict(zip(("query", "key"), args, strict=False)) | kwargs
            self._on_largest_logit(largest_logit(named["query"], named["key"], named.get("scale")))
        return function(*args, **kwargs)
