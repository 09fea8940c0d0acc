"""The state that training changes, and one step of it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...core.config import Config
from ...core.records import IGNORE, Machine, StepState, Timeline
from ..network.transformer import Transformer, seed_for
from .distributed import Distributed, local
from .guard import check_step, will_skip
from .language_model import ALONE, Array, LanguageModel
from .optimizer import Optimizer
from .runtime import end_graph, read_later, seed_device
from .schedule import UNAMENDED, dropout_at, is_averaged, lr_multiplier, progress_after
from .state import load_state


class Measured(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    targets: int
    skipped: str | None
    dropout: float = 0.0
    auxiliary_loss: float = 0.0


class Trainer(LanguageModel):
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = ALONE, source: bytes | None = None
    ) -> None:
        super().__init__(config, machine, distributed, source)
        muon_dtype = torch.bfloat16 if machine.precision == "bf16" else torch.float32
        self.optimizer = Optimizer(self.network, config, muon_dtype)
        self.step_state = StepState()
        self._trained = [weight for weight in self._parameters.values() if weight.requires_grad]
        for block in self.blocks or [self.network]:
            if config.hardware.activation_checkpointing:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            if machine.compile:
                block.compile(dynamic=False)
        if isinstance(self.network, Transformer):
            self.network.compiles_loss = machine.compile
        self._parallel: Any = distributed.replicate(self.objective) if machine.parallel == "ddp" else self.objective

    @functools.cached_property
    def average(self) -> dict[str, Tensor]:
        """The mean of `step_state.averaged` copies of the weights. It takes no memory until it is needed."""
        return {name: weight.detach().clone() for name, weight in self.weights.items()}

    def initialise(self) -> None:
        """A user's network was initialised by its own factory."""
        if isinstance(network := self.network, Transformer):
            weights = self.weights
            load_state(
                weights,
                ((name, network.initial_value(name, weights[name].shape, self.config.seed)) for name in weights),
            )

    def step(
        self,
        step: int,
        total_steps: int,
        rows: Array,
        targets: Array,
        documents: Array,
        on_pass: Callable[[], None],
        timeline: Timeline = UNAMENDED,
    ) -> Measured:
        train = self.config.train
        factor = lr_multiplier(train.schedule, step, total_steps, timeline)
        dropout = dropout_at(train, step, total_steps, timeline)
        measured = Measured(
            0.0, train.optimizer.lr * factor, 0.0, int((targets != IGNORE).sum()), "no targets", dropout
        )
        if measured.targets:
            scaled = self.machine.precision == "fp16"
            scale = self.step_state.loss_scale if scaled else 1.0
            with self._training(progress_after(step - 1, total_steps, timeline), dropout):
                losses = self._accumulate(step, rows, targets, documents, measured.targets, scale, on_pass)
            loss, auxiliary_loss, grad_norm = self._update(self._measure(losses, scale), factor, scale)
            self.step_state, skipped = check_step(self.step_state, train, loss, grad_norm, scaled=scaled)
            measured = measured._replace(loss=loss, grad_norm=grad_norm, skipped=skipped, auxiliary_loss=auxiliary_loss)
        for weight in self._trained:
            weight.grad = None
        self._update_average(is_averaged(train, step, total_steps, timeline))
        end_graph(self.machine)
        return measured

    @contextmanager
    def _training(self, progress: float, dropout: float) -> Iterator[None]:
        self.set_progress(progress)
        if isinstance(self.network, Transformer):
            self.network.set_dropout(dropout)
        self.objective.train()
        try:
            yield
        finally:
            self.objective.eval()

    def _accumulate(
        self,
        step: int,
        rows: Array,
        targets: Array,
        documents: Array,
        count: int,
        scale: float,
        on_pass: Callable[[], None],
    ) -> Tensor:
        """Makes the gradients. Returns this process's share of the loss and of the auxiliary loss."""
        losses = torch.zeros(2, device=self.machine.device)
        passes = self._micro_batches(rows, targets, documents)
        for number, (chosen, tensors) in enumerate(passes, 1):
            if self.config.model.factory or any(self.config.train.ffn_dropout):
                seed_device(self.machine, seed_for(self.config.seed, step, chosen[:1].tolist()))
            with self._syncing(number == len(passes)):
                with self._autocast():
                    nats, auxiliary = self._parallel(*tensors)
                # Divided by the targets of the whole batch, so that how it is cut makes no difference.
                loss = nats / count
                auxiliary = torch.zeros_like(loss) if auxiliary is None else auxiliary * (len(chosen) / len(rows))
                # DDP and FSDP take the mean over the distributed, and we want the sum.
                ((loss + auxiliary) * (scale * self.distributed.size)).backward()
            losses += torch.stack([loss, auxiliary]).detach()
            end_graph(self.machine)
            on_pass()
        return losses

    def _syncing(self, now: bool) -> Any:
        if self.sharded:
            self._parallel.set_requires_gradient_sync(now)
        replicated = isinstance(self._parallel, nn.parallel.DistributedDataParallel)
        return self._parallel.no_sync() if replicated and not now else nullcontext()

    def _measure(self, losses: Tensor, scale: float) -> Tensor:
        """The loss, the auxiliary loss and the gradient's norm, over the whole distributed."""
        for weight in self._trained:
            if weight.grad is None:  # such as an expert that no token chose
                weight.grad = torch.zeros_like(weight)
        squares = (torch.nn.utils.get_total_norm([local(weight.grad) for weight in self._trained]) / scale) ** 2
        counted = self.sharded or self.distributed.rank == 0  # replicas all hold the same gradient
        totals = self.distributed.all_reduce(torch.cat([losses, squares[None] * counted]))
        return torch.cat([totals[:2], totals[2:].sqrt()])

    def _update(self, figures: Tensor, lr_multiplier: float, scale: float) -> list[float]:
        """Reads the figures only once the update is queued, so a GPU has work while the host starts the next step."""
        read, train, (loss, _, grad_norm) = read_later(figures), self.config.train, figures
        excess = ((grad_norm + 1e-6) / train.clip_norm).clamp(min=1) if train.clip_norm else torch.ones_like(loss)
        self.optimizer.step(lr_multiplier, excess * scale, will_skip(self.step_state, train, loss, grad_norm))
        return read()

    @torch.no_grad()
    def _update_average(self, due: bool | None) -> None:
        count = 0 if due is None else self.step_state.averaged + due
        self.step_state = self.step_state.replace(averaged=count)
        for name, weight in self.weights.items() if due else ():
            mean = local(self.average[name])
            if count > 1 and mean.is_floating_point():
                mean.lerp_(local(weight), 1 / count)
            else:
                mean.copy_(local(weight))
