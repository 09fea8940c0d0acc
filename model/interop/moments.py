"""Matches the saved state of a torch AdamW to the names of the weights.

The state knows each weight only by its number, counted through the parameter groups, and does not say how the trainer
formed those groups. So the usual ways to group weights are tried in turn, and the first is taken in which the sizes of
the groups and all shapes match.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.errors import BadInputError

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
