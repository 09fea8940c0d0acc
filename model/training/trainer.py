"""`Trainer`: the model and its optimizer, and one training step on them.

A step is forward and backward over the micro-batches, gradient clipping, and the optimizer's update. Reading the loss
would make the host wait for the GPU, so `Trainer.step` only queues the work, and returns a function that reads the
result. `step_state` therefore lags by one step until that function is called.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.config import Config
from ...core.errors import SOME_PATH, blamed_on
from ...core.records import IGNORE, LayerStats, Machine, RunningMoments, StepState, Timeline
from ..network.transformer import seed_for
from .cuda_graphs import Replayed
from .devices import DTYPES, end_graph, read_later, seed_device, with_activation_checkpointing
from .distributed import SINGLE_PROCESS, Distributed, local
from .language_model import LanguageModel
from .layer_stats import LayerMeter, is_measured
from .memory import keeps_gradients
from .optimizer import Optimizer
from .schedule import UNAMENDED, dropout_at, is_averaged, lr_multiplier, progress_after
from .state import Array, WeightAverage, load_state
from .step_guard import check_step, next_loss_scale, will_skip

# The same as in `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6


class StepResult(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    targets: int
    skipped: str | None
    dropout: float = 0.0
    auxiliary_loss: float = 0.0
    layers: LayerStats | None = None


def clip_grad_divisor(grad_norm: Tensor, clip_norm: float) -> Tensor:
    """Clips as `clip_grad_norm_` does. The optimizer divides by this as it applies the gradients, saving a pass."""
    if not clip_norm:
        return torch.ones_like(grad_norm)
    return ((grad_norm + _CLIP_EPSILON) / clip_norm).clamp(min=1)


class Trainer:
    def __init__(
        self, config: Config, machine: Machine, distributed: Distributed = SINGLE_PROCESS, source: bytes | None = None
    ) -> None:
        self.config = config
        self.machine = machine
        self.model = LanguageModel(config, machine, distributed, source)
        self.distributed = self.model.distributed
        network = self.model.network
        self.optimizer = Optimizer(network, config.train.optimizer, machine, self.distributed)
        self.step_state = StepState()
        """Up to date with the last step whose result has been read."""
        self._trained = [weight for weight in network.parameters() if weight.requires_grad]
        self._layer_meter = LayerMeter(self.model)
        self._unread: Callable[[], StepResult] | None = None
        """Reads the result of the latest step, if nobody has yet."""
        self._next_loss_scale: Tensor | None = None
        """Under fp16, the scale that follows the unread step, as the device has computed it."""
        network.take_fast_paths(machine.fast_paths)
        if machine.compile:
            network.compile_blocks()
        if machine.activation_checkpointing:
            # Checkpointing wraps the compiled function, since Dynamo compiles nothing that it enters through it.
            for block in network.blocks or [network.module]:
                block.forward = with_activation_checkpointing(machine, block.forward)
        self._wrapped_network: Any = self.distributed.replicate(network) if machine.parallel == "ddp" else network
        self._accumulates = "fused_accumulation" in machine.fast_paths
        self._replayed_passes = Replayed(self._passes) if "cuda_graphs" in machine.fast_paths else None
        self._proven_shapes: set[tuple[int, ...]] = set()

    @functools.cached_property
    def average(self) -> WeightAverage:
        """The mean of `step_state.averaged` copies of the weights. It takes no memory until it is needed."""
        return WeightAverage(self.model.weights, self.distributed)

    def initialise(self) -> None:
        weights = self.model.network.initial_weights()
        if weights:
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
        dropout = dropout_at(train, step, total_steps, timeline)
        target_count = int((targets != IGNORE).sum())
        # `_read` fills in the rest. A batch without targets trains nothing, and its result stays as it is here.
        result = StepResult(
            loss=0.0,
            lr=train.optimizer.lr * multiplier,
            grad_norm=0.0,
            targets=target_count,
            skipped="no targets",
            dropout=dropout,
        )
        read_metrics = None
        read_layers = None
        if target_count:
            loss_scale = self._loss_scale()
            self.model.network.set_progress(progress_after(step - 1, total_steps, timeline), dropout)
            # Once the fast paths have worked for a shape, a fault has another cause, and must not change the rounding.
            are_on_trial = self.machine.fast_paths and rows.shape not in self._proven_shapes
            with blamed_on(SOME_PATH if are_on_trial else None):
                batch = (rows, targets, documents)
                losses = self._forward_backward(step, batch, target_count, loss_scale, on_micro_batch)
            self._proven_shapes.add(rows.shape)
            metrics = self._losses_and_grad_norm(losses, loss_scale)
            loss, _, grad_norm = metrics
            read_metrics = read_later(metrics)

            self._read_previous_step()  # Whether this step is skipped depends on the one before.
            skip = will_skip(self.step_state, train, loss, grad_norm)
            grad_scale = clip_grad_divisor(grad_norm, train.clip_norm) * loss_scale
            before_update = None
            if is_measured(step, self.config, self.machine):
                before_update = self._layer_meter.before_update(loss_scale)
            self.optimizer.step(multiplier, grad_scale, skip)
            self._zero_gradients()
            if before_update:
                read_layers = self._layer_meter.after_update(step, before_update, rows)
            if isinstance(loss_scale, Tensor):
                self._next_loss_scale = next_loss_scale(self.step_state, loss, grad_norm, skip)
        self._read_previous_step()
        self._update_average(is_averaged(train, step, total_steps, timeline))
        end_graph(self.machine)
        # Reading advances `step_state`, so it must happen only once, however often the function is called.
        self._unread = functools.cache(lambda: self._read(result, read_metrics, read_layers))
        return self._unread

    def expect_new_level(self) -> None:
        """Forgets the running means by which spikes are found, since the next step has another mixture."""
        self._read_previous_step()
        self.step_state = self.step_state.replace(loss=RunningMoments(), grad_norm=RunningMoments())

    def _read_previous_step(self) -> None:
        if self._unread:
            self._unread()

    def _read(
        self,
        result: StepResult,
        read_metrics: Callable[[], list[float]] | None,
        read_layers: Callable[[], LayerStats] | None,
    ) -> StepResult:
        """Waits for a step's metrics, and brings `step_state` up to date with them."""
        self._unread = None
        self._next_loss_scale = None
        if not read_metrics:
            return result
        loss, auxiliary_loss, grad_norm = read_metrics()
        is_fp16 = self.machine.precision == "fp16"
        self.step_state, skipped = check_step(self.step_state, self.config.train, loss, grad_norm, scaled=is_fp16)
        if read_layers:
            result = result._replace(layers=read_layers())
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
        network = self.model.network
        micro_batches = self.model.micro_batches(*batch)
        batch_rows = len(batch[0])
        losses = torch.zeros(2, device=self.machine.device)
        scale = loss_scale * self.distributed.size  # DDP and FSDP take the mean over the ranks, and we want the sum.
        gradient_scale = None  # A fused loss may need to know its gradient ahead of time.
        if isinstance(scale, Tensor):
            gradient_scale = scale / target_count
        elif self._accumulates or self._replayed_passes:
            gradient_scale = torch.full((), scale / target_count, device=self.machine.device)
        options = {} if gradient_scale is None else {"gradient_scale": gradient_scale}
        if keeps_gradients(self.machine):
            self._fill_missing_gradients()
        if self._accumulates:
            network.cast_weights(DTYPES[self.machine.precision])
        is_ddp = self._wrapped_network is not network
        network.train()
        for number, (row_indices, tensors) in enumerate(micro_batches, 1):
            if network.is_random:
                # The seed depends only on the step and the first row, so a checkpoint needs no generator's state.
                seed_device(self.machine, seed_for(self.config.seed, step, row_indices[:1].tolist()))
            # DDP sums the ranks' gradients once a step. FSDP does so each time, or it would have to keep them whole.
            defers_sync = is_ddp and number < len(micro_batches)
            # A graph holds one shape, and a batch that is cut unevenly has two.
            if self._replayed_passes and gradient_scale is not None and batch_rows % len(micro_batches) == 0:
                loss = self._replayed_passes(gradient_scale, *tensors) / target_count
                auxiliary = torch.zeros_like(loss)
            else:
                with self._wrapped_network.no_sync() if defers_sync else nullcontext():
                    with self.model.autocast():
                        summed_loss, auxiliary = self._wrapped_network(*tensors, **options)
                    # Dividing by the targets of the whole batch makes the result independent of how it is cut.
                    loss = summed_loss / target_count
                    share_of_rows = len(row_indices) / batch_rows
                    auxiliary = torch.zeros_like(loss) if auxiliary is None else auxiliary * share_of_rows
                    ((loss + auxiliary) * scale).backward()
            losses += torch.stack([loss, auxiliary]).detach()
            end_graph(self.machine)
            on_micro_batch()
        network.eval()
        return losses

    def _passes(self, gradient_scale: Tensor, *tensors: Tensor) -> Tensor:
        """One micro-batch as a CUDA graph can hold it, with no number from the host. Returns the summed loss."""
        with self.model.autocast():
            summed_loss: Tensor = self.model.network(*tensors, gradient_scale=gradient_scale)[0]
        summed_loss.backward(gradient_scale)
        return summed_loss.detach()

    def _fill_missing_gradients(self) -> None:
        for weight in self._trained:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    def _losses_and_grad_norm(self, losses: Tensor, loss_scale: Tensor | float) -> Tensor:
        """Returns the loss, the auxiliary loss and the gradient's norm, over all ranks."""
        self._fill_missing_gradients()  # An expert that no token chose has none.
        local_norm = torch.nn.utils.get_total_norm([local(weight.grad) for weight in self._trained]) / loss_scale
        # Shards add up to the whole gradient. Replicas all hold the same one, so only that of rank 0 is counted.
        is_counted = self.model.sharded or self.distributed.rank == 0
        squared_norm = local_norm[None] ** 2 * (1.0 if is_counted else 0.0)
        totals = self.distributed.all_reduce(torch.cat([losses, squared_norm]))
        return torch.cat([totals[:2], totals[2:].sqrt()])

    def _zero_gradients(self) -> None:
        if keeps_gradients(self.machine):
            torch._foreach_zero_([local(weight.grad) for weight in self._trained])
        else:
            self.model.network.zero_grad()

    def _update_average(self, is_due: bool | None) -> None:
        """`is_due` is None outside the stretch of the run that is averaged, which discards any average so far."""
        if is_due is None:
            self.step_state = self.step_state.replace(averaged=0)
        elif is_due:
            count = self.step_state.averaged + 1
            self.step_state = self.step_state.replace(averaged=count)
            self.average.include(self.model.weights, count)
