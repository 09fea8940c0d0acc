"""The state that training changes, and one step of it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ...core.config import Config
from ...core.errors import DamagedError, DivergedError
from ...core.records import IGNORE, GuardState, Machine
from ..network.transformer import Transformer
from .guard import judge
from .hardware import DTYPES
from .optimizer import Optimizer
from .schedule import rate_factor

Array = NDArray[Any]


class Measured(NamedTuple):
    loss: float
    lr: float
    grad_norm: float
    targets: int
    skipped: str | None


class Scorer:
    """A network on a device. It is all that evaluation and sampling need."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self.config, self.machine = config, machine
        self.network = Transformer.empty(config.model, machine.device)
        self.weights: dict[str, Tensor] = dict(self.network.named_parameters())

    @torch.no_grad()
    def nats(self, rows: Array, targets: Array, documents: Array) -> float:
        return sum(float(loss) for loss in self._losses(rows, targets, documents))

    def _losses(self, rows: Array, targets: Array, documents: Array) -> Iterator[Tensor]:
        """The summed loss of each micro-batch."""
        machine = self.machine
        arrays = (rows[:, :-1], targets, *([documents] if self.config.data.isolate_documents else []))
        tensors = [torch.from_numpy(array).to(machine.device).split(machine.micro_batch_rows) for array in arrays]
        for micro_batch in zip(*tensors, strict=True):
            with torch.autocast(machine.device, DTYPES[machine.precision], enabled=machine.precision != "fp32"):
                loss = self.network(*micro_batch)
            yield loss


class Learner(Scorer):
    def __init__(self, config: Config, machine: Machine) -> None:
        super().__init__(config, machine)
        muon_dtype = torch.bfloat16 if (machine.device, machine.precision) == ("cuda", "bf16") else torch.float32
        self.optimizer = Optimizer(self.network, config.train.optimizer, muon_dtype)
        self.guard = GuardState()
        if machine.compile:
            for block in self.network.blocks:
                block.compile(dynamic=False)

    @torch.no_grad()
    def initialise(self) -> None:
        for name, weight in self.weights.items():
            weight.copy_(self.network.initial_value(name, weight.shape, self.config.seed))

    def step(
        self, step: int, total_steps: int, rows: Array, targets: Array, documents: Array, on_pass: Callable[[], None]
    ) -> Measured:
        train = self.config.train
        factor = rate_factor(train.schedule, step, total_steps)
        lr = train.optimizer.lr * factor
        if not (count := int((targets != IGNORE).sum())):
            return Measured(loss=0.0, lr=lr, grad_norm=0.0, targets=0, skipped="no targets")

        scaled = self.machine.precision == "fp16"
        scale = self.guard.loss_scale if scaled else 1.0
        total = torch.zeros((), device=self.machine.device)
        for nats in self._losses(rows, targets, documents):
            # Divided by the targets of the whole batch, so that how it is cut makes no difference.
            (nats * (scale / count)).backward()
            total += nats.detach()
            on_pass()

        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        loss, grad_norm = torch.stack([total / count, torch.nn.utils.get_total_norm(gradients) / scale]).tolist()
        self.guard, skipped = judge(self.guard, train, loss, grad_norm, scaled=scaled)
        if not skipped:
            clip = min(1.0, train.clip_norm / (grad_norm + 1e-6)) if train.clip_norm else 1.0
            if clip != scale:
                torch._foreach_mul_(gradients, clip / scale)
            self.optimizer.step(factor)
        self.network.zero_grad()
        return Measured(loss, lr, grad_norm, count, skipped)


def arrays_of(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Array]]:
    """For saving. On the CPU these are views, and from a device one tensor is copied at a time."""
    for name, tensor in tensors.items():
        if not torch.stack(tensor.detach().aminmax()).isfinite().all():
            raise DivergedError(f"{name} is no longer finite.", "")
        yield name, tensor.detach().cpu().numpy()


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], arrays: Iterable[tuple[str, Array]]) -> None:
    unfilled = dict(tensors)
    for name, array in arrays:
        if name not in unfilled or unfilled[name].shape != array.shape:
            raise DamagedError(f"The stored tensor {name} does not fit this network.", "Upgrade Milepost.")
        unfilled.pop(name).copy_(torch.from_numpy(array))
    if unfilled:
        raise DamagedError(f"The checkpoint lacks {next(iter(unfilled))}.", "Upgrade Milepost.")
