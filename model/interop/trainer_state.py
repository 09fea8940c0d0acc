"""Loads another trainer's weights and AdamW state into our trainer.

AdamW's state knows each weight only by its number, counted through the parameter groups, and does not say how
the groups were formed. So the usual ways to group weights are tried, and the first is taken in which all sizes
and shapes match. The moments of a fused weight are then concatenated as the weight itself is.

The other trainer has settings for each group, and we have them for each role: embedding, head, matrices and
vectors. Where weight decay differs within a role, it cannot be kept exactly, and a warning says so.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.errors import BadInputError
from ..training.state import load_state
from ..training.trainer import Trainer
from .foreign import Foreign

log = logging.getLogger(__name__)

Shapes = Mapping[str, torch.Size]


class Moments(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    step: Tensor
    group: Mapping[str, Any]
    """The weight's parameter group, with its learning rate and other settings."""


def named_moments(optimizer: Mapping[str, Any], shapes: Shapes, roles: Mapping[str, str]) -> dict[str, Moments]:
    """`shapes` must be in the order of the other trainer's `parameters()`."""
    groups = optimizer.get("param_groups")
    state = optimizer.get("state")
    if not groups or not state or "betas" not in groups[0] or any("exp_avg_sq" not in each for each in state.values()):
        raise BadInputError("The checkpoint holds no AdamW state.", "Start from its weights alone, with `init_from`.")
    groups = [group for group in groups if group["params"]]
    group_sizes = [len(group["params"]) for group in groups]
    for grouping in _groupings(list(shapes), roles, len(groups)):
        if [len(names) for names in grouping] != group_sizes:
            continue
        moments = {}
        for names, group in zip(grouping, groups, strict=True):
            for name, number in zip(names, group["params"], strict=True):
                moments[name] = _moments(state.get(number), shapes[name], group)
        if all(each.exp_avg.shape == shapes[name] for name, each in moments.items()):
            return moments
    raise BadInputError(
        f"The optimizer's groups of {group_sizes} weights do not match the shapes of the network's {len(shapes)}.",
        "Use the network that it was trained with, with its weights defined in the same order.",
    )


def _moments(state: Mapping[str, Any] | None, shape: torch.Size, group: Mapping[str, Any]) -> Moments:
    if state is None:  # a weight that never had a gradient
        return Moments(torch.zeros(shape), torch.zeros(shape), torch.zeros(()), group)
    return Moments(state["exp_avg"], state["exp_avg_sq"], torch.tensor(float(state["step"])), group)


def _groupings(names: list[str], roles: Mapping[str, str], groups: int) -> Iterator[tuple[list[str], ...]]:
    """Yields each usual way to split the weights into this many groups, with the groups in every order."""
    group_keys: list[Callable[[str], object]] = [
        lambda name: None,  # one group
        lambda name: roles[name] == "vectors",
        lambda name: roles[name] in ("vectors", "embedding"),
        lambda name: roles[name] == "matrices",
        lambda name: roles[name] if roles[name] in ("vectors", "matrices") else None,
        lambda name: roles[name],
        lambda name: "norm" in name or "bias" in name,  # The Trainer of transformers goes by the name.
    ]
    for group_key in group_keys:
        by_key: dict[object, list[str]] = {}
        for name in names:
            by_key.setdefault(group_key(name), []).append(name)
        if len(by_key) == groups:
            yield from itertools.permutations(by_key.values())


def has_peak_rates(foreign: Foreign) -> bool:
    """torch's schedulers keep the peak as `initial_lr`. A loop that sets the rate by hand leaves only the latest."""
    return all("initial_lr" in group for group in foreign.optimizer["param_groups"])


def adopt(trainer: Trainer, foreign: Foreign) -> dict[str, Any]:
    """Loads the checkpoint, and returns the `train.optimizer` settings that it was trained with."""
    network = trainer.model.network
    if not foreign.model and not trainer.config.model.factory:
        raise BadInputError(
            "The checkpoint is of its author's own network.", "Name that network in the config, with model.factory."
        )
    load_state(trainer.model.weights, network.from_foreign(foreign.weights, "the checkpoint"))

    roles = network.roles()
    counterparts = network.counterparts()
    their_shapes: dict[str, torch.Size] = {}
    their_roles: dict[str, str] = {}
    for ours, parts in counterparts.items():
        for theirs, shape in parts.items():
            their_shapes[theirs] = shape
            their_roles[theirs] = roles[ours]
    their_moments = named_moments(foreign.optimizer, their_shapes, their_roles)
    moments = {ours: [their_moments[theirs] for theirs in parts] for ours, parts in counterparts.items()}
    trainer.optimizer.load_state(_optimizer_state(moments))
    if foreign.loss_scale:
        trainer.step_state = trainer.step_state.replace(loss_scale=foreign.loss_scale)

    group_of_weight = {name: parts[0].group for name, parts in moments.items()}
    return _optimizer_settings(_groups_by_role(group_of_weight, roles))


def _groups_by_role(groups: Mapping[str, Mapping[str, Any]], roles: Mapping[str, str]) -> dict[str, Mapping[str, Any]]:
    """Picks one parameter group for each role. Where a role's weights are in several, the least decay wins."""
    decay = {name: group["weight_decay"] for name, group in groups.items()}
    by_role = {}
    for name in sorted(groups, key=lambda name: -decay[name]):
        by_role[roles[name]] = groups[name]
    changed = [name for name in groups if decay[name] != by_role[roles[name]]["weight_decay"]]
    if changed:
        log.warning(
            "%s and %d other weights had more weight decay than the rest of their role, and now go with the rest. "
            "train.optimizer.decay names the roles that decay.",
            changed[0],
            len(changed) - 1,
        )
    return by_role


def _optimizer_state(moments: Mapping[str, list[Moments]]) -> Iterator[tuple[str, Tensor]]:
    for name, parts in moments.items():
        for key in ("exp_avg", "exp_avg_sq"):
            tensors = [getattr(part, key) for part in parts]
            yield f"{name}.{key}", torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        yield f"{name}.step", parts[0].step


def _optimizer_settings(groups: Mapping[Any, Mapping[str, Any]]) -> dict[str, Any]:
    """Reads the settings from the group of each role."""
    rates = {role: float(group.get("initial_lr", group["lr"])) for role, group in groups.items()}
    main = groups.get("matrices") or next(iter(groups.values()))
    lr = rates.get("matrices") or max(rates.values())
    settings: dict[str, Any] = {}
    for role in ("embedding", "head"):
        if role in rates and rates[role] != lr:
            settings[f"{role}_lr"] = rates[role]
    settings |= {
        "name": "adamw",
        "betas": list(main["betas"]),
        "eps": main["eps"],
        "weight_decay": max(group["weight_decay"] for group in groups.values()),
        "decay": sorted(role for role, group in groups.items() if group["weight_decay"]),
    }
    if lr:
        settings["lr"] = lr
    return settings
