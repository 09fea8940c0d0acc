"""The optimizer seam. It gives each weight an update rule and a learning rate, and names the state that they keep."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .adamw import AdamW
from .distributed import ALONE, Distributed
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


def _placeholders(
    groups: Mapping[_Group, Mapping[str, Tensor]], network: Network, settings: Settings, machine: Machine
) -> list[UpdateRule]:
    """Builds the rules on the meta device, where their state has names and shapes and takes no memory."""
    return [
        UPDATE_RULES[group.rule](
            {name: torch.empty(it.shape, dtype=it.dtype, device="meta") for name, it in weights.items()},
            settings,
            network,
            machine,
        )
        for group, weights in groups.items()
    ]


def _owners(
    groups: Mapping[_Group, Mapping[str, Tensor]], machine: Machine, distributed: Distributed
) -> dict[str, int]:
    """Under DDP each matrix is updated by one rank. A vector is cheaper to update everywhere than to send."""
    if machine.parallel != "ddp":
        return {}
    return distributed.divide({name: it for name, it in each.items() if it.ndim > 1} for each in groups.values())


def _weight_of(key: str) -> str:
    return key.rpartition(".")[0]


def optimizer_bytes(network: Network, settings: Settings, machine: Machine) -> tuple[int, int]:
    """Returns the size of the state on the fullest rank, and the memory that a step needs beside it."""
    rules = _placeholders(groups := _groups(network, settings), network, settings, machine)
    owners, by_owner = _owners(groups, machine, Distributed(size=machine.processes)), Counter[int | None]()
    for key, tensor in (item for rule in rules for item in rule.state.items()):
        by_owner[owners.get(_weight_of(key))] += tensor.nbytes
    unowned = by_owner.pop(None, 0) // (machine.processes if machine.parallel == "fsdp" else 1)
    return unowned + max(by_owner.values(), default=0), max((rule.scratch_bytes for rule in rules), default=0)


class Optimizer:
    """Every rank keeps only its part of the state: under DDP that of some weights, and under FSDP that of its rows."""

    def __init__(self, network: Network, settings: Settings, machine: Machine, distributed: Distributed = ALONE):
        groups, self._distributed = _groups(network, settings), distributed
        self._weights = {name: weight for weights in groups.values() for name, weight in weights.items()}
        self._owners, rank = _owners(groups, machine, distributed), distributed.rank
        self._rules = {
            group: UPDATE_RULES[group.rule](own, settings, network, machine)
            for group, weights in groups.items()
            if (own := {name: weight for name, weight in weights.items() if self._owners.get(name, rank) == rank})
        }
        rules = [*(_placeholders(groups, network, settings, machine) if self._owners else ()), *self._rules.values()]
        self.state = {key: tensor for rule in rules for key, tensor in rule.state.items()}
        """This lists the state of all ranks, in an order that does not depend on them. Another's is on `meta`."""

    @torch.no_grad()
    def step(self, lr_multiplier: float, grad_scale: Tensor, skip: Tensor) -> None:
        for group, rule in self._rules.items():
            rule.step(group.lr * lr_multiplier, group.weight_decay, grad_scale, skip)
        self._distributed.share_updates(self._weights, self._owners)

    def gathered_state(self) -> Iterator[tuple[str, Tensor]]:
        """Gathers the state from all ranks, a tensor at a time."""
        owners = {key: self._owners[_weight_of(key)] for key in self.state if _weight_of(key) in self._owners}
        return gathered(self.state, self._distributed, owners)

    def load_state(self, arrays: Iterable[tuple[str, Array | Tensor]]) -> None:
        load_state(self.state, arrays)
