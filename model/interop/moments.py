"""Gives names to the state of a torch AdamW, which knows its weights only by number."""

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


def named_moments(optimizer: Mapping[str, Any], shapes: Shapes, roles: Mapping[str, str]) -> dict[str, Moments]:
    """`shapes` is in `parameters()` order. Of the usual ways to group that, the one whose shapes match is taken."""
    groups, state = optimizer.get("param_groups"), optimizer.get("state")
    if not groups or not state or any("exp_avg_sq" not in each or "betas" not in groups[0] for each in state.values()):
        raise BadInputError("The checkpoint holds no AdamW state.", "Start from its weights alone, with `init_from`.")
    groups = [group for group in groups if group["params"]]
    for grouping in _groupings(list(shapes), roles, len(groups)):
        if [len(names) for names in grouping] != [len(group["params"]) for group in groups]:
            continue
        moments = {
            name: _moments(state.get(number), shapes[name], group)
            for names, group in zip(grouping, groups, strict=True)
            for name, number in zip(names, group["params"], strict=True)
        }
        if all(each.exp_avg.shape == shapes[name] for name, each in moments.items()):
            return moments
    raise BadInputError(
        f"The optimizer's groups of {[len(group['params']) for group in groups]} weights do not match the shapes "
        f"of the network's {len(shapes)}.",
        "Use the network that it was trained with, with its weights defined in the same order.",
    )


def _moments(state: Mapping[str, Any] | None, shape: torch.Size, group: Mapping[str, Any]) -> Moments:
    if state is None:  # a weight that never had a gradient
        return Moments(torch.zeros(shape), torch.zeros(shape), torch.zeros(()), group)
    return Moments(state["exp_avg"], state["exp_avg_sq"], torch.tensor(float(state["step"])), group)


def _groupings(names: list[str], roles: Mapping[str, str], groups: int) -> Iterator[tuple[list[str], ...]]:
    sortings: list[Callable[[str], object]] = [
        lambda name: None,
        lambda name: roles[name] == "vectors",
        lambda name: roles[name] in ("vectors", "embedding"),
        lambda name: roles[name] == "matrices",
        lambda name: roles[name] if roles[name] in ("vectors", "matrices") else None,
        lambda name: roles[name],
        lambda name: "norm" in name or "bias" in name,  # The Trainer of transformers goes by the name.
    ]
    for sorting in sortings:
        by_kind: dict[object, list[str]] = {}
        for name in names:
            by_kind.setdefault(sorting(name), []).append(name)
        if len(by_kind) == groups:
            yield from itertools.permutations(by_kind.values())
