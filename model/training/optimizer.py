"""The optimizer seam. It gives each weight an update rule and a learning rate, and names the state that they keep."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .adamw import AdamW
from .muon import Muon
from .state import Array, load_state, state_arrays


class UpdateRule(Protocol):
    state: dict[str, Tensor]
    """The live tensors, keyed `<weight's name>.<what>`. They exist from the start, so loading is a copy."""

    def __init__(self, weights: Mapping[str, Tensor], settings: Settings, network: Network, machine: Machine): ...

    @staticmethod
    def suits(weight: Tensor) -> bool:
        """Says whether the rule can train this matrix. AdamW takes those that it cannot."""

    def step(self, lr: float, weight_decay: float, grad_scale: Tensor, skip: Tensor) -> None:
        """Divides the gradients by `grad_scale` and applies them. If `skip` is true, nothing changes.

        Both are tensors on the device, and reading them would make a GPU wait.
        """


UPDATE_RULES: dict[str, type[UpdateRule]] = {"adamw": AdamW, "muon": Muon}


class _Group(NamedTuple):
    rule: str
    lr: float
    weight_decay: float


def _groups(network: Network, settings: Settings) -> dict[_Group, dict[str, Tensor]]:
    own = {id(weight): group for group in network.param_groups() for weight in group["params"]}
    groups: dict[_Group, dict[str, Tensor]] = defaultdict(dict)
    for name, role in network.roles().items():
        asked = own.get(id(weight := network.module.get_parameter(name)), {})
        rule = settings.name if role == "matrices" and not asked else "adamw"
        rule = rule if UPDATE_RULES[rule].suits(weight) else "adamw"
        lr = settings.embedding_lr if role == "embedding" else settings.head_lr
        lr = settings.lr if not lr or (role == "matrices" and rule == settings.name) else lr
        weight_decay = settings.weight_decay * (role in settings.decay)
        groups[_Group(rule, asked.get("lr", lr), asked.get("weight_decay", weight_decay))][name] = weight
    return groups


class Optimizer:
    def __init__(self, network: Network, settings: Settings, machine: Machine) -> None:
        self._rules = {
            group: UPDATE_RULES[group.rule](weights, settings, network, machine)
            for group, weights in _groups(network, settings).items()
        }
        self.state = {name: tensor for rule in self._rules.values() for name, tensor in rule.state.items()}

    @torch.no_grad()
    def step(self, lr_multiplier: float, grad_scale: Tensor, skip: Tensor) -> None:
        for group, rule in self._rules.items():
            rule.step(group.lr * lr_multiplier, group.weight_decay, grad_scale, skip)

    def state_arrays(self) -> Iterator[tuple[str, Array]]:
        """Gathers the state from all ranks, a tensor at a time."""
        return state_arrays(self.state)

    def load_state(self, arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
        load_state(self.state, arrays)
