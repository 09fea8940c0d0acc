"""Continues a prompt, one token at a time.

Tokens are drawn on the CPU with a generator of their own, so sampling does not disturb the random state of training.
A text may outgrow the model's context. The model then sees only its end.
"""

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
    """Yields up to `sampling.max_tokens` ids. `context` is the length that the network was trained on.

    Ids from `vocabulary` up only pad the embedding, and the ids in `gaps` have no token either. Neither is ever drawn.
    """
    generator = torch.Generator().manual_seed(sampling.seed)
    ids = list(prompt)
    context = min(context, len(prompt) + sampling.max_tokens)
    inputs = ids[-context:]
    caches = new_caches(context)
    for _ in range(sampling.max_tokens):
        if caches and caches[0].length == context:
            # Positions past the context were never trained, so start again from its later half.
            inputs = ids[-max(1, context // 2) :]
            caches = new_caches(context)
        scores = logits(torch.tensor([inputs]), caches=caches)[0, -1, :vocabulary].float().cpu()
        scores[list(gaps)] = -math.inf
        if repetition_penalty != 1:
            seen = scores[ids]
            scores[ids] = torch.where(seen > 0, seen / repetition_penalty, seen * repetition_penalty)
        token = choose(scores, sampling, generator)
        ids.append(token)
        inputs = [token] if caches else ids[-context:]
        yield token


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Draws one id, with top-k, temperature and top-p applied in that order."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    top_k = min(sampling.top_k or len(logits), len(logits))
    ranked, ids = logits.topk(top_k)
    probabilities = torch.softmax((ranked - ranked[0]).double() / sampling.temperature, dim=0)
    mass_before = probabilities.cumsum(0) - probabilities
    probabilities[mass_before >= sampling.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
