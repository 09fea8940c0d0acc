"""AdamW as an `UpdateRule`.

It calls torch's functional `adamw` with state of its own, so that each tensor has a name for the checkpoint. The fused
kernel can divide the gradients and skip the step by itself, which spares the host a wait for the GPU. Only the CPU's
and CUDA's kernels can do that, so on other devices the host does wait.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ...core.config import Optimizer as Settings
from ...core.records import Machine
from ..network.interface import Network
from .distributed import local


class AdamW:
    scratch_bytes = 0

    def __init__(self, weights: Mapping[str, Tensor], settings: Settings, network: Network, machine: Machine) -> None:
        self._weights = weights
        self._settings = settings
        self._device = machine.device
        self.state: dict[str, Tensor] = {}
        for name, weight in weights.items():
            self.state[f"{name}.exp_avg"] = torch.zeros_like(weight)
            self.state[f"{name}.exp_avg_sq"] = torch.zeros_like(weight)
            self.state[f"{name}.step"] = torch.zeros((), device=weight.device)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return True

    def step(self, lr: float, weight_decay: float, grad_scale: Tensor, skip: Tensor) -> None:
        if self._device in ("cpu", "cuda"):
            self._update(lr, weight_decay, grad_scale=grad_scale, found_inf=skip.float())
        elif not skip:  # The other devices' kernels can neither divide nor skip.
            for weight in self._weights.values():
                local(weight.grad).div_(grad_scale)
            self._update(lr, weight_decay)

    def _update(self, lr: float, weight_decay: float, **kernel_options: Any) -> None:
        weights = self._weights
        on_xla = self._device == "xla"  # XLA has no fused kernel, and fuses by itself.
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
            **kernel_options,
        )
