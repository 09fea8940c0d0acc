"""The state that training changes, and one step of it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core.config import Config
from ...core.records import IGNORE, Machine, StepState, Timeline
from ..network.transformer import seed_for
from .distributed import ALONE, Distributed, local
from .guard import check_step, will_skip
from .language_model import LanguageModel
from .optimizer import Optimizer
from .runtime import end_graph, read_later, seed_device
from .schedule import UNAMENDED, dropout_at, is_averaged, lr_multiplier, progress_after
from .state import Array, load_state


class StepResult(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    targets: int
    skipped: str | None
    dropout: float = 0.0
    auxiliary_loss: float = 0.0


def clip_divisor(grad_norm: Tensor, clip_norm: float) -> Tensor:
    """Gradient clipping. The optimizer divides the gradients by this as it applies them, which saves a pass."""
    return ((grad_norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else torch.ones_like(grad_norm)


class Trainer:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = ALONE, source: bytes | None = None
    ) -> None:
        self.config, self.machine, self.distributed = config, machine, distributed
        self.model = LanguageModel(config, machine, distributed, source)
        network = self.model.network
        self.optimizer = Optimizer(network, config.train.optimizer, machine)
        self.step_state = StepState()
        self._trained = [weight for weight in network.parameters() if weight.requires_grad]
        if config.hardware.activation_checkpointing:
            for block in network.blocks or [network.module]:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        if machine.compile:
            network.compile_blocks()
        self._parallel: Any = distributed.replicate(network) if machine.parallel == "ddp" else network

    @functools.cached_property
    def average(self) -> dict[str, Tensor]:
        """The mean of `step_state.averaged` copies of the weights. It takes no memory until it is needed."""
        return {name: weight.detach().clone() for name, weight in self.model.weights.items()}

    def initialise(self) -> None:
        if weights := self.model.network.initial_weights():
            load_state(self.model.weights, weights)

    def step(
        self,
        step: int,
        total_steps: int,
        rows: Array,
        targets: Array,
        documents: Array,
        on_micro_batch: Callable[[], None] = lambda: None,
        timeline: Timeline = UNAMENDED,
    ) -> StepResult:
        """Takes one training step: forward, backward, clip, optimizer step."""
        train, fp16 = self.config.train, self.machine.precision == "fp16"
        multiplier = lr_multiplier(train.schedule, step, total_steps, timeline)
        lr, dropout = train.optimizer.lr * multiplier, dropout_at(train, step, total_steps, timeline)
        result = StepResult(0.0, lr, 0.0, 0, "no targets", dropout)
        if target_count := int((targets != IGNORE).sum()):
            loss_scale = self.step_state.loss_scale if fp16 else 1.0
            self.model.network.set_progress(progress_after(step - 1, total_steps, timeline), dropout)

            losses = self._forward_backward(step, (rows, targets, documents), target_count, loss_scale, on_micro_batch)
            figures = self._losses_and_grad_norm(losses, loss_scale)
            # The figures are read only once the update is queued, so a GPU has work while the host goes on.
            read_figures = read_later(figures)
            grad_scale = clip_divisor(figures[2], train.clip_norm) * loss_scale
            self.optimizer.step(multiplier, grad_scale, will_skip(self.step_state, train, figures[0], figures[2]))
            for weight in self._trained:
                weight.grad = None

            loss, auxiliary_loss, grad_norm = read_figures()
            self.step_state, skipped = check_step(self.step_state, train, loss, grad_norm, scaled=fp16)
            result = StepResult(loss, lr, grad_norm, target_count, skipped, dropout, auxiliary_loss)
        self._update_average(is_averaged(train, step, total_steps, timeline))
        end_graph(self.machine)
        return result

    def _forward_backward(
        self,
        step: int,
        batch: tuple[Array, Array, Array],
        target_count: int,
        loss_scale: float,
        on_micro_batch: Callable[[], None],
    ) -> Tensor:
        """Accumulates the gradients. Returns this rank's share of the loss and of the auxiliary loss."""
        network, micro_batches = self.model.network, self.model.micro_batches(*batch)
        losses = torch.zeros(2, device=self.machine.device)
        network.train()
        for number, (rows, tensors) in enumerate(micro_batches, 1):
            if network.is_random:
                seed_device(self.machine, seed_for(self.config.seed, step, rows[:1].tolist()))
            with self._syncing_gradients(number == len(micro_batches)):
                with self.model.autocast():
                    nats, auxiliary = self._parallel(*tensors)
                # Dividing by the targets of the whole batch makes the result independent of how it is cut.
                loss = nats / target_count
                auxiliary = torch.zeros_like(loss) if auxiliary is None else auxiliary * (len(rows) / len(batch[0]))
                # DDP and FSDP take the mean over the ranks, and we want the sum.
                ((loss + auxiliary) * (loss_scale * self.distributed.size)).backward()
            losses += torch.stack([loss, auxiliary]).detach()
            end_graph(self.machine)
            on_micro_batch()
        network.eval()
        return losses

    def _syncing_gradients(self, now: bool) -> Any:
        if self.model.sharded:
            self._parallel.set_requires_gradient_sync(now)
        return self._parallel.no_sync() if self.machine.parallel == "ddp" and not now else nullcontext()

    def _losses_and_grad_norm(self, losses: Tensor, loss_scale: float) -> Tensor:
        """Returns the loss, the auxiliary loss and the gradient's norm, over all ranks."""
        for weight in self._trained:
            if weight.grad is None:  # An expert that no token chose has none.
                weight.grad = torch.zeros_like(weight)
        squares = (torch.nn.utils.get_total_norm([local(weight.grad) for weight in self._trained]) / loss_scale) ** 2
        counted = self.model.sharded or self.distributed.rank == 0  # Replicas all hold the same gradient.
        totals = self.distributed.all_reduce(torch.cat([losses, squares[None] * counted]))
        return torch.cat([totals[:2], totals[2:].sqrt()])

    @torch.no_grad()
    def _update_average(self, due: bool | None) -> None:
        count = 0 if due is None else self.step_state.averaged + due
        self.step_state = self.step_state.replace(averaged=count)
        for name, weight in self.model.weights.items() if due else ():
            mean = local(self.average[name])
            if count > 1 and mean.is_floating_point():
                mean.lerp_(local(weight), 1 / count)
            else:
                mean.copy_(local(weight))
