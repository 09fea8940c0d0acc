"""The state that training changes, and one step of it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.config import Config
from ...core.records import IGNORE, Machine, StepState, Timeline
from ..network.transformer import seed_for
from .average import WeightAverage
from .distributed import ALONE, Distributed
from .guard import check_step, next_loss_scale, will_skip
from .language_model import LanguageModel
from .optimizer import Optimizer
from .runtime import end_graph, read_later, recomputing, seed_device
from .schedule import UNAMENDED, dropout_at, is_averaged, lr_multiplier, progress_after
from .shards import local
from .state import Array, load_state


class StepResult(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    targets: int
    skipped: str | None
    dropout: float = 0.0
    auxiliary_loss: float = 0.0


def clip_grad_divisor(grad_norm: Tensor, clip_norm: float) -> Tensor:
    """Clips as `clip_grad_norm_` does. The optimizer divides by this as it applies the gradients, saving a pass."""
    return ((grad_norm + 1e-6) / clip_norm).clamp(min=1) if clip_norm else torch.ones_like(grad_norm)


class Trainer:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = ALONE, source: bytes | None = None
    ) -> None:
        self.config, self.machine = config, machine
        self.model = LanguageModel(config, machine, distributed, source)
        network, self.distributed = self.model.network, self.model.distributed
        self.optimizer = Optimizer(network, config.train.optimizer, machine, self.distributed)
        self.step_state = StepState()
        """This is up to date with the last step whose result has been read."""
        self._trained = [weight for weight in network.parameters() if weight.requires_grad]
        self._unread: Callable[[], StepResult] | None = None
        self._next_loss_scale: Tensor | None = None
        if machine.compile:
            network.compile_blocks()
        if machine.activation_checkpointing:
            # This goes around the compiled function, since Dynamo compiles nothing that it enters through here.
            for block in network.blocks or [network.module]:
                block.forward = recomputing(machine, block.forward)
        self._parallel: Any = self.distributed.replicate(network) if machine.parallel == "ddp" else network

    @functools.cached_property
    def average(self) -> WeightAverage:
        """The mean of `step_state.averaged` copies of the weights. It takes no memory until it is needed."""
        return WeightAverage(self.model.weights, self.distributed)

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
    ) -> Callable[[], StepResult]:
        """Queues one training step: forward, backward, clip, optimizer step.

        Returns a function that waits for the result. The next step may be queued first, which changes no bit.
        """
        train = self.config.train
        multiplier = lr_multiplier(train.schedule, step, total_steps, timeline)
        lr, dropout = train.optimizer.lr * multiplier, dropout_at(train, step, total_steps, timeline)
        result, read_figures = StepResult(0.0, lr, 0.0, int((targets != IGNORE).sum()), "no targets", dropout), None
        if result.targets:
            loss_scale = self._loss_scale()
            self.model.network.set_progress(progress_after(step - 1, total_steps, timeline), dropout)
            batch = rows, targets, documents
            losses = self._forward_backward(step, batch, result.targets, loss_scale, on_micro_batch)
            loss, _, grad_norm = figures = self._losses_and_grad_norm(losses, loss_scale)
            read_figures = read_later(figures)
            self._catch_up()  # Whether this step is skipped depends on the one before.
            skip = will_skip(self.step_state, train, loss, grad_norm)
            self.optimizer.step(multiplier, clip_grad_divisor(grad_norm, train.clip_norm) * loss_scale, skip)
            self._zero_gradients()
            if isinstance(loss_scale, Tensor):
                self._next_loss_scale = next_loss_scale(self.step_state, loss, grad_norm, skip)
        self._catch_up()
        self._update_average(is_averaged(train, step, total_steps, timeline))
        end_graph(self.machine)
        self._unread = functools.cache(lambda: self._read(result, read_figures))
        return self._unread

    def _catch_up(self) -> None:
        if self._unread:
            self._unread()

    def _read(self, result: StepResult, read_figures: Callable[[], list[float]] | None) -> StepResult:
        self._unread = self._next_loss_scale = None
        if not read_figures:
            return result
        (loss, auxiliary_loss, grad_norm), fp16 = read_figures(), self.machine.precision == "fp16"
        self.step_state, skipped = check_step(self.step_state, self.config.train, loss, grad_norm, scaled=fp16)
        return result._replace(loss=loss, grad_norm=grad_norm, skipped=skipped, auxiliary_loss=auxiliary_loss)

    def _loss_scale(self) -> Tensor | float:
        if self.machine.precision != "fp16":
            return 1.0
        if self._next_loss_scale is not None:
            return self._next_loss_scale
        return torch.full((), self.step_state.loss_scale, device=self.machine.device)

    def _forward_backward(
        self,
        step: int,
        batch: tuple[Array, Array, Array],
        target_count: int,
        loss_scale: Tensor | float,
        on_micro_batch: Callable[[], None],
    ) -> Tensor:
        """Accumulates the gradients. Returns this rank's share of the loss and of the auxiliary loss."""
        network, micro_batches = self.model.network, self.model.micro_batches(*batch)
        losses = torch.zeros(2, device=self.machine.device)
        scale = loss_scale * self.distributed.size  # DDP and FSDP take the mean over the ranks, and we want the sum.
        options = {"gradient_scale": scale / target_count} if isinstance(scale, Tensor) else {}
        network.train()
        for number, (rows, tensors) in enumerate(micro_batches, 1):
            if network.is_random:
                seed_device(self.machine, seed_for(self.config.seed, step, rows[:1].tolist()))
            # DDP sums the ranks' gradients once a step. FSDP does so each time, or it would have to keep them whole.
            waits = number < len(micro_batches) and self._parallel is not network
            with self._parallel.no_sync() if waits else nullcontext():
                with self.model.autocast():
                    nats, auxiliary = self._parallel(*tensors, **options)
                # Dividing by the targets of the whole batch makes the result independent of how it is cut.
                loss = nats / target_count
                auxiliary = torch.zeros_like(loss) if auxiliary is None else auxiliary * (len(rows) / len(batch[0]))
                ((loss + auxiliary) * scale).backward()
            losses += torch.stack([loss, auxiliary]).detach()
            end_graph(self.machine)
            on_micro_batch()
        network.eval()
        return losses

    def _losses_and_grad_norm(self, losses: Tensor, loss_scale: Tensor | float) -> Tensor:
        """Returns the loss, the auxiliary loss and the gradient's norm, over all ranks."""
        for weight in self._trained:
            if weight.grad is None:  # An expert that no token chose has none.
                weight.grad = torch.zeros_like(weight)
        squares = (torch.nn.utils.get_total_norm([local(weight.grad) for weight in self._trained]) / loss_scale) ** 2
        counted = self.model.sharded or self.distributed.rank == 0  # Replicas all hold the same gradient.
        totals = self.distributed.all_reduce(torch.cat([losses, squares[None] * counted]))
        return torch.cat([totals[:2], totals[2:].sqrt()])

    def _zero_gradients(self) -> None:
        if self.machine.parallel == "ddp":
            torch._foreach_zero_([local(weight.grad) for weight in self._trained])
        else:
            self.model.network.zero_grad()

    def _update_average(self, due: bool | None) -> None:
        count = 0 if due is None else self.step_state.averaged + due
        self.step_state = self.step_state.replace(averaged=count)
        if due:
            self.average.include(self.model.weights, count)
