"""A network of your own: each token goes through one of several FFNs, and an auxiliary loss evens their load."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RoutedFFN(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(experts)
        )
        self.noise = 0.0

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = x.flatten(0, 1)
        scores = self.router(tokens).float()
        if self.training:
            scores = scores + self.noise * torch.randn_like(scores)
        probabilities = scores.softmax(-1)
        confidence, choice = probabilities.max(-1)

        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            (chosen,) = torch.where(choice == number)
            output = output.index_add(0, chosen, confidence[chosen, None] * expert(tokens[chosen]))
        load = F.one_hot(choice, len(self.experts)).float().mean(0)
        return output.view_as(x), len(self.experts) * (load * probabilities.mean(0)).sum()


class Block(nn.Module):
    def __init__(self, width: int, heads: int, experts: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ffn = RoutedFFN(width, experts)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        routed, imbalance = self.ffn(self.ffn_norm(x))
        return x + routed, imbalance


class RoutedNetwork(nn.Module):
    def __init__(self, vocab_size: int, width: int, layers: int, heads: int, experts: int, context: int = 1024) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        # Optional: `blocks` are what is compiled, checkpointed and sharded, one at a time.
        self.blocks = nn.ModuleList(Block(width, heads, experts) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        return self.head(self.norm(x)), 0.01 * torch.stack(imbalances).mean()

    def set_progress(self, share: float) -> None:
        """Optional: called before each step, with the share of the run that is done."""
        for ffn in self._routed():
            ffn.noise = 1 - share

    def param_groups(self) -> list[dict[str, Any]]:
        """Optional: these weights get AdamW with settings of their own."""
        return [{"params": [ffn.router.weight for ffn in self._routed()], "lr": 1e-3, "weight_decay": 0.0}]

    def _routed(self) -> list[RoutedFFN]:
        return [module for module in self.modules() if isinstance(module, RoutedFFN)]


def build(vocab_size: int, **options: int) -> nn.Module:
    return RoutedNetwork(vocab_size, **options)
