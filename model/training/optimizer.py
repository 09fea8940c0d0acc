"""The optimizer: it gives each weight an update rule, a learning rate and a weight decay.

An `UpdateRule`, such as AdamW or Muon, updates one group of weights. Its state is named after the weights, so a
checkpoint loads under any number of ranks. A rank holds only part of that state: under DDP that of the matrices which
it owns, and under FSDP that of its rows. To add an optimizer, write an `UpdateRule` and list it in `UPDATE_RULES`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .adamw import AdamW
from .distributed import SINGLE_PROCESS, Distributed
from .muon import Muon
from .state import Array, gathered, load_state


class UpdateRule(Protocol):
    state: dict[str, Tensor]
    """The live tensors, keyed `<weight's name>.<what>`. They exist from the start, so loading is a copy."""
    scratch_bytes: int
    """A step takes about this much more memory while it runs."""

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


_Groups = Mapping[_Group, Mapping[str, Tensor]]
"""The weights of each group, by name."""


def _group_weights(network: Network, settings: Settings) -> _Groups:
    # A network may define `param_groups` of its own, as for a torch optimizer.
    overrides = {id(weight): group for group in network.param_groups() for weight in group["params"]}
    groups: dict[_Group, dict[str, Tensor]] = defaultdict(dict)
    for name, role in network.roles().items():
        weight = network.module.get_parameter(name)
        group = _group_of(weight, role, overrides.get(id(weight), {}), settings)
        groups[group][name] = weight
    return groups


def _group_of(weight: Tensor, role: str, override: Mapping[str, Any], settings: Settings) -> _Group:
    """The configured rule trains the matrices that it suits, unless the network overrides them. AdamW has the rest."""
    if role == "matrices" and not override and UPDATE_RULES[settings.name].suits(weight):
        rule = settings.name
    else:
        rule = "adamw"

    if role == "matrices" and rule == settings.name:
        lr = settings.lr
    elif role == "embedding":
        lr = settings.embedding_lr or settings.lr
    else:
        lr = settings.head_lr or settings.lr

    weight_decay = settings.weight_decay if role in settings.decay else 0.0
    return _Group(rule, override.get("lr", lr), override.get("weight_decay", weight_decay))


def _meta_rules(groups: _Groups, network: Network, settings: Settings, machine: Machine) -> list[UpdateRule]:
    """Builds the rules on the meta device, where their state has names and shapes and takes no memory."""
    rules = []
    for group, weights in groups.items():
        on_meta = {
            name: torch.empty(weight.shape, dtype=weight.dtype, device="meta") for name, weight in weights.items()
        }
        rules.append(UPDATE_RULES[group.rule](on_meta, settings, network, machine))
    return rules


def _assign_owners(groups: _Groups, machine: Machine, distributed: Distributed) -> dict[str, int]:
    """Under DDP, gives each matrix one rank that updates it. A vector is cheaper to update everywhere than to send."""
    if machine.parallel != "ddp":
        return {}
    matrices_by_group = []
    for weights in groups.values():
        matrices_by_group.append({name: weight for name, weight in weights.items() if weight.ndim > 1})
    return distributed.divide(matrices_by_group)


def _weight_name(state_key: str) -> str:
    return state_key.rpartition(".")[0]


def optimizer_bytes(network: Network, settings: Settings, machine: Machine) -> tuple[int, int]:
    """Returns the size of the state on the fullest rank, and the memory that a step needs beside it."""
    groups = _group_weights(network, settings)
    rules = _meta_rules(groups, network, settings, machine)
    owners = _assign_owners(groups, machine, Distributed(size=machine.processes))
    owned_bytes = [0] * machine.processes
    unowned_bytes = 0
    for rule in rules:
        for key, tensor in rule.state.items():
            owner = owners.get(_weight_name(key))
            if owner is None:
                unowned_bytes += tensor.nbytes
            else:
                owned_bytes[owner] += tensor.nbytes
    if machine.parallel == "fsdp":
        unowned_bytes //= machine.processes
    scratch_bytes = max((rule.scratch_bytes for rule in rules), default=0)
    return unowned_bytes + max(owned_bytes), scratch_bytes


class Optimizer:
    def __init__(
        self, network: Network, settings: Settings, machine: Machine, distributed: Distributed = SINGLE_PROCESS
    ):
        groups = _group_weights(network, settings)
        self._distributed = distributed
        self._weights = {name: weight for weights in groups.values() for name, weight in weights.items()}
        self._owners = _assign_owners(groups, machine, distributed)
        self._rules: dict[_Group, UpdateRule] = {}
        for group, weights in groups.items():
            ours = {name: weight for name, weight in weights.items() if self._is_updated_here(name)}
            if ours:
                self._rules[group] = UPDATE_RULES[group.rule](ours, settings, network, machine)

        self.state: dict[str, Tensor] = {}
        """The state of all ranks, in the same order on each. What another rank owns is on the meta device."""
        if self._owners:
            for rule in _meta_rules(groups, network, settings, machine):
                self.state.update(rule.state)
        for rule in self._rules.values():
            self.state.update(rule.state)

    def _is_updated_here(self, name: str) -> bool:
        return name not in self._owners or self._owners[name] == self._distributed.rank

    @torch.no_grad()
    def step(self, lr_multiplier: float, grad_scale: Tensor, skip: Tensor) -> None:
        for group, rule in self._rules.items():
            rule.step(group.lr * lr_multiplier, group.weight_decay, grad_scale, skip)
        self._distributed.broadcast_from_owners(self._weights, self._owners)

    def gathered_state(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the state from all ranks, a tensor at a time."""
        owners = {key: self._owners[_weight_name(key)] for key in self.state if _weight_name(key) in self._owners}
        return gathered(self.state, self._distributed, owners)

    def load_state(self, arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
        load_state(self.state, arrays)
