"""Continues a prompt, one token at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...core.records import Sampling
from .attention import KVCache
from .transformer import Transformer


@torch.no_grad()
def generate(
    network: Transformer, prompt: Sequence[int], sampling: Sampling, *, context: int, vocabulary: int
) -> Iterator[int]:
    """`context` is the length that the network was trained on. Ids from `vocabulary` up are only padding."""
    device = next(network.parameters()).device
    generator = torch.Generator().manual_seed(sampling.seed)
    ids = list(prompt)
    unread, caches = ids[-context:], [KVCache(context) for _ in network.blocks]
    for _ in range(sampling.max_tokens):
        if caches[0].length == context:
            # Positions past the context were never trained, so start again from its later half.
            unread, caches = ids[-max(1, context // 2) :], [KVCache(context) for _ in network.blocks]
        logits = network(torch.tensor([unread], device=device), caches=caches)
        ids.append(choose(logits[0, -1, :vocabulary].float().cpu(), sampling, generator))
        unread = ids[-1:]
        yield ids[-1]


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    ranked, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = torch.softmax((ranked - ranked[0]).double() / sampling.temperature, dim=0)
    probabilities[probabilities.cumsum(0) - probabilities >= sampling.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
