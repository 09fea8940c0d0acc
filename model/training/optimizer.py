"""Decides which rule and rate each weight gets, and names the state that this keeps."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from ...core.config import Config
from ...core.config.recipe import Role
from ..network.transformer import Transformer
from .distributed import local
from .muon import Muon


class _Rule(NamedTuple):
    name: str
    lr: float
    weight_decay: float


def roles_of(network: nn.Module, vocab_size: int | None) -> dict[str, Role]:
    """Works for any network. An embedding that is tied to the head counts as the head."""
    modules = list(network.modules())
    embeddings = [module.weight for module in modules if isinstance(module, nn.Embedding)]
    heads = [module.weight for module in modules if isinstance(module, nn.Linear) and module.out_features == vocab_size]
    head = heads[-1] if heads and not (isinstance(network, Transformer) and network.head is None) else None
    head = next((weight for weight in embeddings if len(weight) == vocab_size), None) if head is None else head

    def role(weight: Tensor) -> Role:
        if weight is head:
            return "head"
        if any(weight is embedding for embedding in embeddings):
            return "embedding"
        return "matrices" if weight.ndim > 1 else "vectors"

    return {name: role(weight) for name, weight in network.named_parameters() if weight.requires_grad}


def _rules(network: nn.Module, config: Config) -> dict[_Rule, dict[str, Tensor]]:
    settings, weights = config.train.optimizer, dict(network.named_parameters())
    own_groups: list[dict[str, Any]] = getattr(network, "param_groups", list)()
    chosen = {id(weight): group for group in own_groups for weight in group["params"]}
    rules: dict[_Rule, dict[str, Tensor]] = defaultdict(dict)
    for name, role in roles_of(network, config.model.vocab_size).items():
        group = chosen.get(id(weights[name]))
        by_main_rule = role == "matrices" and (settings.name == "adamw" or (weights[name].ndim == 2 and not group))
        lr = None if by_main_rule else settings.embedding_lr if role == "embedding" else settings.head_lr
        rule = _Rule(
            name=settings.name if by_main_rule else "adamw",
            lr=(group or {}).get("lr", lr or settings.lr),
            weight_decay=(group or {}).get("weight_decay", settings.weight_decay * (role in settings.decay)),
        )
        rules[rule][name] = weights[name]
    return rules


class Optimizer:
    def __init__(self, network: nn.Module, config: Config, muon_dtype: torch.dtype) -> None:
        self._settings = config.train.optimizer
        self._rules = _rules(network, config)
        self._muons: dict[_Rule, Muon] = {}
        self.state: dict[str, Tensor] = {}
        """The live tensors, keyed `<weight's name>.<what>`. They exist from the start, so loading is a copy."""
        for rule, weights in self._rules.items():
            if rule.name == "muon":
                parts = (
                    {name: network.matrix_parts(name) for name in weights} if isinstance(network, Transformer) else {}
                )
                self._muons[rule] = Muon(weights, parts, muon_dtype)
                self.state |= {f"{name}.momentum": momentum for name, momentum in self._muons[rule].momenta.items()}
                continue
            for name, weight in weights.items():
                self.state[f"{name}.exp_avg"] = torch.zeros_like(weight)
                self.state[f"{name}.exp_avg_sq"] = torch.zeros_like(weight)
                self.state[f"{name}.step"] = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self, lr_multiplier: float, divisor: Tensor, skip: Tensor) -> None:
        """Divides the gradients by `divisor` and applies them. If `skip` is true, nothing changes."""
        for rule, weights in self._rules.items():
            lr = rule.lr * lr_multiplier
            if rule in self._muons:
                self._muons[rule].step(lr, self._settings.momentum, rule.weight_decay, divisor, skip)
            elif skip.device.type in ("cpu", "cuda"):
                self._adamw(weights, lr, rule.weight_decay, grad_scale=divisor, found_inf=skip.float())
            elif not skip:  # the other devices' kernels can neither divide nor skip
                for weight in weights.values():
                    local(weight.grad).div_(divisor)
                self._adamw(weights, lr, rule.weight_decay)

    def _adamw(self, weights: dict[str, Tensor], lr: float, weight_decay: float, **gates: Any) -> None:
        on_xla = next(iter(weights.values())).device.type == "xla"  # which has no fused kernel, and fuses by itself
        adamw(
            params=[local(weight) for weight in weights.values()],
            grads=[local(weight.grad) for weight in weights.values()],
            exp_avgs=[local(self.state[f"{name}.exp_avg"]) for name in weights],
            exp_avg_sqs=[local(self.state[f"{name}.exp_avg_sq"]) for name in weights],
            max_exp_avg_sqs=[],
            state_steps=[self.state[f"{name}.step"] for name in weights],
            foreach=False,
            fused=not on_xla,
            capturable=on_xla,
            amsgrad=False,
            maximize=False,
            beta1=self._settings.betas[0],
            beta2=self._settings.betas[1],
            eps=self._settings.eps,
            lr=lr,
            weight_decay=weight_decay,
            **gates,
        )
