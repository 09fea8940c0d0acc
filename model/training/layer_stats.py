"""Measures each layer of the network at some steps: the sizes of its weights, gradients, update and activations.

The training passes are compiled, fused or replayed from a graph, and watching them would change them. So the
activations and the logits come from a probe: one more forward pass after the update, uncompiled and without gradients,
on the start of the batch's first row. The update's norm is estimated from a sample of each weight, since the exact one
would need a copy of them all. Nothing here waits for the device, and nothing that training reads is written.
"""

import itertools
import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core.config import Config
from ...core.records import LayerStats, Machine, PerLayer
from ..network.attention import without_cudnn_attention
from ..network.interface import Network
from .devices import DTYPES, read_later
from .distributed import local
from .language_model import LanguageModel
from .state import Array

log = logging.getLogger(__name__)

# `auto` measures every so many steps, up to each of these steps. A short run needs enough points to show a trend, and
# a long one must stay quick to read. The run's length plays no part, since a deadline can change it.
_AUTO_INTERVALS = {1000: 10, 2000: 20, 5000: 50, 100_000: 100, math.inf: 200}
# This many values of a weight give its update's norm to within about 1%.
_SAMPLED_VALUES = 1 << 14
# More digits would only make the metrics files larger.
_DIGITS = 4


def is_measured(step: int, config: Config, machine: Machine) -> bool:
    every = config.log.layers_every_steps
    # XLA would compile another graph for such a step, which might also round differently.
    if every == "off" or machine.device == "xla":
        return False
    if every == "auto":
        every = next(interval for last_step, interval in _AUTO_INTERVALS.items() if step <= last_step)
    return step % every == 0


class _Layer(NamedTuple):
    name: str
    weights: list[int]
    """The places of its weights in the list of all that are trained."""


class BeforeUpdate(NamedTuple):
    """What must be noted of each weight before the optimizer runs."""

    weight_norms: Tensor
    grad_norms: Tensor
    samples: list[Tensor]


_Probed = dict[tuple[str, int], Tensor]
"""The probe's values on the device, by the name of the figure and the number of the layer."""


class LayerMeter:
    """Every rank must make the same calls, since FSDP gathers the weights for the probe."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._weights: list[Tensor] = [weight for weight in model.network.parameters() if weight.requires_grad]
        self._layers = _layers_of(model.network, self._weights)
        self._strides = [_stride_for(local(weight).numel()) for weight in self._weights]
        self._can_probe = True

    @torch.no_grad()
    def before_update(self, loss_scale: Tensor | float) -> BeforeUpdate:
        """Every weight must have its gradient."""
        return BeforeUpdate(
            weight_norms=torch.stack(torch._foreach_norm([local(weight) for weight in self._weights])),
            grad_norms=torch.stack(torch._foreach_norm([local(weight.grad) for weight in self._weights])) / loss_scale,
            samples=[sample.clone() for sample in self._samples()],
        )

    @torch.no_grad()
    def after_update(self, step: int, before: BeforeUpdate, rows: Array) -> Callable[[], LayerStats]:
        """Queues the rest of the work, and returns a function that waits for the result."""
        torch._foreach_sub_(before.samples, self._samples())
        sampled_norms = torch._foreach_norm(before.samples)
        scales = [
            math.sqrt(local(weight).numel() / max(1, len(sample)))
            for weight, sample in zip(self._weights, before.samples, strict=True)
        ]
        update_norms = torch.stack(torch._foreach_mul(sampled_norms, scales))
        squares = torch.cat([before.weight_norms, before.grad_norms, update_norms]).float().square()
        if self._model.sharded:  # Under DDP every rank has the same values already.
            squares = self._model.distributed.all_reduce(squares)
        probed = self._probe_if_possible(rows)
        places = list(probed)
        read = read_later(torch.cat([squares, torch.stack(list(probed.values()))]) if probed else squares)
        return lambda: self._stats(step, read(), places)

    def _samples(self) -> list[Tensor]:
        pairs = zip(self._weights, self._strides, strict=True)
        return [local(weight).reshape(-1)[::stride] for weight, stride in pairs]

    def _probe_if_possible(self, rows: Array) -> _Probed:
        """A user's network may fail in any way, and its statistics are not worth its run."""
        if not self._can_probe:
            return {}
        try:
            return self._probe(rows)
        except Exception as error:
            self._can_probe = False
            log.warning("The layers' statistics will lack activations and logits, since measuring failed: %r", error)
            if self._model.sharded:
                _abandon_sharded_pass(self._model.network)
            return {}

    def _probe(self, rows: Array) -> _Probed:
        network = self._model.network
        ids = self._model.to_device(rows[:1, : network.probe_tokens(len(rows), rows.shape[1] - 1)])
        probed: _Probed = {}
        current_layer = 1  # A network without blocks has one layer between its embedding and its head.

        def on_attention(largest: Tensor) -> None:
            place = ("max_attention_logit", current_layer)
            probed[place] = torch.maximum(probed[place], largest) if place in probed else largest

        def note_activations(layer: int, values: Any) -> None:
            tensor = _first_activations(values)
            if tensor is not None:
                norm = torch.linalg.vector_norm(tensor, dtype=torch.float32)
                probed["activation_rms", layer] = norm / math.sqrt(tensor.numel())

        def watch(layer: int, block: nn.Module, hooks: ExitStack) -> None:
            def on_input(_: nn.Module, arguments: Any, keywords: dict[str, Any]) -> None:
                nonlocal current_layer
                current_layer = layer
                if ("activation_rms", 0) not in probed:
                    note_activations(0, (*arguments, *keywords.values()))

            hooks.enter_context(block.register_forward_pre_hook(on_input, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(lambda _, __, output: note_activations(layer, output)))

        with _like_evaluation(self._model), network.watching_attention(on_attention), ExitStack() as hooks:
            for layer, block in enumerate(network.blocks, 1):
                watch(layer, block, hooks)
            logits = network(ids)
        head = len(self._layers) - 1
        note_activations(head, logits)
        probed["max_output_logit", head] = torch.stack(logits.aminmax()).abs().amax().float()
        return probed

    def _stats(self, step: int, values: list[float], places: list[tuple[str, int]]) -> LayerStats:
        """`values` has three squared norms for each weight, and then the probe's value for each of `places`."""
        count = len(self._weights)
        probed = {place: _rounded(value) for place, value in zip(places, values[3 * count :], strict=True)}

        def norms(first: int) -> PerLayer:
            return tuple(
                _rounded(math.sqrt(sum(values[first + index] for index in layer.weights))) if layer.weights else None
                for layer in self._layers
            )

        def from_probe(figure: str) -> PerLayer:
            return tuple(probed.get((figure, layer)) for layer in range(len(self._layers)))

        return LayerStats(
            step=step,
            names=tuple(layer.name for layer in self._layers),
            weight_norm=norms(0),
            grad_norm=norms(count),
            update_norm=norms(2 * count),
            activation_rms=from_probe("activation_rms"),
            max_attention_logit=from_probe("max_attention_logit"),
            max_output_logit=from_probe("max_output_logit")[-1],
        )


def _layers_of(network: Network, weights: list[Tensor]) -> list[_Layer]:
    """Sorts the weights into layers. One that is shared, such as a tied embedding, belongs to each that uses it."""
    places = {id(weight): place for place, weight in enumerate(weights)}

    def places_of(found: Any) -> set[int]:
        return {places[id(weight)] for weight in found if id(weight) in places}

    tables = places_of(module.weight for module in network.modules() if isinstance(module, nn.Embedding))
    head = places_of([network.head()])
    middle = {f"block {number}": places_of(block.parameters()) for number, block in enumerate(network.blocks)}
    if not middle:
        middle = {"body": set(places.values()) - tables - head}
    in_middle = set[int]().union(*middle.values())
    # The rest, such as the last norm, goes by whether the network defines it before its blocks or after them.
    rest = set(places.values()) - in_middle - tables - head
    early = {place for place in rest if place < min(in_middle, default=0)}
    layers = {"embedding": (tables - in_middle) | early, **middle, "head": head | (rest - early)}
    return [_Layer(name, sorted(found)) for name, found in layers.items()]


def _stride_for(values: int) -> int:
    """A stride that shared a factor with the length of a row would sample some columns only."""
    shortest = max(1, math.ceil(values / _SAMPLED_VALUES))
    return next(stride for stride in itertools.count(shortest) if math.gcd(stride, values) == 1)


def _first_activations(values: Any) -> Tensor | None:
    """Finds the hidden states among a block's arguments or results, where by custom they come first."""
    for value in values if isinstance(values, tuple | list) else [values]:
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            return value
    return None


@contextmanager
def _like_evaluation(model: LanguageModel) -> Iterator[None]:
    """Inside, a forward pass compiles nothing, keeps no cast weights, and leaves the network's buffers as they were."""
    machine = model.machine
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # A user's network may compile parts of itself.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if machine.precision != "fp32":
            stack.enter_context(torch.autocast(machine.device, DTYPES[machine.precision], cache_enabled=False))
        if machine.device == "cuda":
            stack.enter_context(without_cudnn_attention())
        for name in model.buffer_names:
            path, _, attribute = name.rpartition(".")
            owner = model.network.module.get_submodule(path)
            buffer = getattr(owner, attribute)
            setattr(owner, attribute, buffer.clone())
            stack.callback(setattr, owner, attribute, buffer)
        yield


def _abandon_sharded_pass(network: Any) -> None:
    """Has FSDP forget a forward pass that broke off, and free what it had gathered."""
    if hasattr(network, "reset_iter_state"):
        network.reset_iter_state()
        return
    for module in (network, *network.blocks):  # Older releases of torch can only do this much.
        module.reshard()


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
