"""Decides which rule and rate each weight gets, and names the state that this keeps."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...core.config import Optimizer as Settings
from ..network.transformer import Transformer
from .muon import Muon


class _Group(NamedTuple):
    weights: dict[str, Tensor]
    lr: float
    weight_decay: float


class Optimizer:
    def __init__(self, network: Transformer, settings: Settings, muon_dtype: torch.dtype) -> None:
        self._settings = settings
        rest: dict[str, Tensor] = dict(network.named_parameters())
        matrices = {name: rest.pop(name) for name in list(rest) if name.startswith("blocks.") and rest[name].ndim == 2}
        embedding = {"embedding.weight": rest.pop("embedding.weight")} if network.head else {}
        self._groups = [
            _Group(embedding, settings.embedding_lr or settings.lr, 0.0),
            _Group(rest, settings.head_lr or settings.lr, 0.0),
        ]
        self._muon = None
        if settings.name == "muon":
            self._muon = Muon(matrices, {name: network.matrix_parts(name) for name in matrices}, muon_dtype)
        else:
            self._groups.append(_Group(matrices, settings.lr, settings.weight_decay))

        self.state: dict[str, Tensor] = {}
        """The live tensors, keyed `<weight's name>.<what>`. They exist from the start, so loading is a copy."""
        for name, weight in (item for group in self._groups for item in group.weights.items()):
            self.state[f"{name}.exp_avg"] = torch.zeros_like(weight)
            self.state[f"{name}.exp_avg_sq"] = torch.zeros_like(weight)
            self.state[f"{name}.step"] = torch.zeros((), device=weight.device)
        if self._muon:
            self.state |= {f"{name}.momentum": momentum for name, momentum in self._muon.momenta.items()}

    @torch.no_grad()
    def step(self, rate_factor: float) -> None:
        settings = self._settings
        for group in self._groups:
            self._adamw(group, rate_factor)
        if self._muon:
            self._muon.step(settings.lr * rate_factor, settings.momentum, settings.weight_decay)

    def _adamw(self, group: _Group, rate_factor: float) -> None:
        used = {name: (weight, weight.grad) for name, weight in group.weights.items() if weight.grad is not None}
        adamw(
            params=[weight for weight, _ in used.values()],
            grads=[gradient for _, gradient in used.values()],
            exp_avgs=[self.state[f"{name}.exp_avg"] for name in used],
            exp_avg_sqs=[self.state[f"{name}.exp_avg_sq"] for name in used],
            max_exp_avg_sqs=[],
            state_steps=[self.state[f"{name}.step"] for name in used],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            eps=self._settings.eps,
            lr=group.lr * rate_factor,
            weight_decay=group.weight_decay,
        )
