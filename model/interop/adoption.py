"""Puts another trainer's weights and AdamW state into our trainer."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.errors import BadInputError
from ..training.state import load_state
from ..training.trainer import Trainer
from .foreign import Foreign
from .moments import Moments, named_moments

log = logging.getLogger(__name__)


def has_peak_rates(foreign: Foreign) -> bool:
    """torch's schedulers keep the peak as `initial_lr`. A loop that sets the rate by hand leaves only the latest."""
    return all("initial_lr" in group for group in foreign.optimizer["param_groups"])


def adopt(trainer: Trainer, foreign: Foreign) -> dict[str, Any]:
    """Returns the optimizer settings that the checkpoint was trained with."""
    network = trainer.model.network
    if not foreign.model and not trainer.config.model.factory:
        raise BadInputError(
            "The checkpoint is of its author's own network.", "Name that network in the config, with model.factory."
        )
    load_state(trainer.model.weights, network.from_foreign(foreign.weights, "the checkpoint"))
    roles, pairs = network.roles(), network.counterparts()
    shapes = {name: shape for theirs in pairs.values() for name, shape in theirs.items()}
    moments = named_moments(foreign.optimizer, shapes, {name: roles[ours] for ours in pairs for name in pairs[ours]})
    by_our_name = {ours: [moments[name] for name in theirs] for ours, theirs in pairs.items()}
    trainer.optimizer.load_state(_state(by_our_name))
    if foreign.loss_scale:
        trainer.step_state = trainer.step_state.replace(loss_scale=foreign.loss_scale)
    return _settings(_by_role({name: parts[0].group for name, parts in by_our_name.items()}, roles))


def _by_role(groups: Mapping[str, Mapping[str, Any]], roles: Mapping[str, str]) -> dict[str, Mapping[str, Any]]:
    """Our weight decay is set for a whole role. Where theirs differs within one, the role takes the least."""
    by_role = {roles[name]: groups[name] for name in sorted(groups, key=lambda name: -groups[name]["weight_decay"])}
    if changed := [name for name, it in groups.items() if it["weight_decay"] != by_role[roles[name]]["weight_decay"]]:
        log.warning(
            "%s and %d other weights had more weight decay than the rest of their role, and now go with the rest. "
            "train.optimizer.decay names the roles that decay.",
            changed[0],
            len(changed) - 1,
        )
    return by_role


def _state(moments: Mapping[str, list[Moments]]) -> Iterator[tuple[str, Tensor]]:
    for name, parts in moments.items():
        for what in ("exp_avg", "exp_avg_sq"):
            tensors = [getattr(part, what) for part in parts]
            yield f"{name}.{what}", torch.cat(tensors) if len(tensors) > 1 else tensors[0]
        yield f"{name}.step", parts[0].step


def _settings(groups: Mapping[Any, Mapping[str, Any]]) -> dict[str, Any]:
    """Reads the settings from the group of each role."""
    rates = {role: float(group.get("initial_lr", group["lr"])) for role, group in groups.items()}
    main, lr = groups.get("matrices") or next(iter(groups.values())), rates.get("matrices") or max(rates.values())
    own_rates = {f"{role}_lr": rates[role] for role in ("embedding", "head") if rates.get(role, lr) != lr}
    return own_rates | {
        "name": "adamw",
        "betas": list(main["betas"]),
        "eps": main["eps"],
        "weight_decay": max(group["weight_decay"] for group in groups.values()),
        "decay": sorted(role for role, group in groups.items() if group["weight_decay"]),
        **({"lr": lr} if lr else {}),
    }
