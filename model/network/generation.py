"""Continues a prompt, one token at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ...core.records import Sampling
from .interface import Cache


def generate(
    logits: Callable[..., Tensor],
    prompt: Sequence[int],
    sampling: Sampling,
    *,
    context: int,
    vocabulary: int,
    new_caches: Callable[[int], list[Cache]],
    repetition_penalty: float = 1.0,
    gaps: Sequence[int] = (),
) -> Iterator[int]:
    """`context` is the length that the network was trained on.

    Ids from `vocabulary` up are only padding, and `gaps` have no token either. Neither is ever drawn.
    """
    generator = torch.Generator().manual_seed(sampling.seed)
    ids, context = list(prompt), min(context, len(prompt) + sampling.max_tokens)
    unread, caches = ids[-context:], new_caches(context)
    for _ in range(sampling.max_tokens):
        if caches and caches[0].length == context:
            # Positions past the context were never trained, so start again from its later half.
            unread, caches = ids[-max(1, context // 2) :], new_caches(context)
        scores = logits(torch.tensor([unread]), caches=caches)[0, -1, :vocabulary].float().cpu()
        scores[list(gaps)] = -math.inf
        if repetition_penalty != 1:
            scores[ids] = torch.where((seen := scores[ids]) > 0, seen / repetition_penalty, seen * repetition_penalty)
        ids.append(choose(scores, sampling, generator))
        unread = ids[-1:] if caches else ids[-context:]
        yield ids[-1]


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = torch.softmax((ranked - ranked[0]).double() / sampling.temperature, dim=0)
    probabilities[probabilities.cumsum(0) - probabilities >= sampling.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
