"""Estimates how a network would train on a card that this machine lacks: what `auto` would choose, and a step's time.

The choices come from the rules and the memory estimate that training uses. The time rests on a curve of model FLOPs
utilisation (MFU) against width, which is fitted to runs that others have published for the H100. It is carried over to
another card by that card's arithmetic and memory bandwidth. No figure here is a measurement of Milepost on a GPU.
docs/reference/estimates.md has the runs and the errors.
"""

import math
from typing import NamedTuple

import numpy as np

from ...core.cards import AMPERE, CARDS, Card
from ...core.errors import BadInputError
from ...core.presets import FP8_PAYS_FROM_WIDTH, FP8_SLOWER_UP_TO_WIDTH
from ...core.records import Machine, Precision
from ..network.interface import Network
from . import fp8, hardware, kernel_trial, memory
from .devices import peak_flops


class Curve(NamedTuple):
    """MFU rises with the width, since products grow with its square, and all other work only in proportion."""

    ceiling: float
    """The MFU of a very wide network."""
    half_width: float
    """On an H100, a network of this width would reach half of that."""


PUBLISHED_CURVE = Curve(ceiling=0.491, half_width=125)
"""The least-squares fit to the runs in bf16 that tests/model/test_throughput.py lists."""

# No published run is narrower than this. It also stands in for a width that is unknown.
_NARROWEST_PUBLISHED = 768
# Below that, the curve falls as the null GPU's counts do, in which memory traffic is 30% of a step at that width.
_NARROW_HALF_WIDTH = 330
# nanochat and OLMo-core gained 23% and 18% from fp8. How much slower a narrow network is, they do not say.
_FP8_GAIN = 1.2
_NARROW_FP8_GAIN = 0.95

# By the data sheets, TF32 has half the peak of half precision, and a T4 or V100 has an eighth without tensor cores.
_TF32_SLOWDOWN = 2.0
_PLAIN_FP32_SLOWDOWN = 8.0
# Uncompiled, each small operation is a pass over memory. The first is a guess, and the second is nanochat's figure.
_UNCOMPILED_SLOWDOWN = 1.5
_UNCOMPILED_FP8_SLOWDOWN = 4.0
# Each of `short_conv` and `value_embeddings` adds this share to a step. The null GPU gives 8% for both.
_FAST_RECIPE_COST = 0.04
# Muon's iteration takes as much arithmetic as this many tokens for each unit of width.
_MUON_TOKENS_PER_WIDTH = 5

# The host takes this long to queue a block's passes and its update. A CUDA graph leaves only the update.
_QUEUE_BLOCK_SECONDS = 0.001
_QUEUE_REPLAYED_BLOCK_SECONDS = 0.0003

# Collectives reach about this share of a link's speed.
_LINK_EFFICIENCY = 0.6
CARDS_PER_MACHINE = 8
NETWORK_GB_PER_SECOND = 50
"""More cards than one machine has are taken to be joined by 400 Gbit/s."""
# The backward pass, behind which DDP hides its all-reduce, is this share of a micro-batch.
_BACKWARD_SHARE = 2 / 3


def machine_for(network: Network, card: Card, gpus: int, total_steps: int, life_seconds: float) -> Machine:
    """Chooses as `hardware.detect` would on these cards, if every kernel passed its trial.

    Raises DoesNotFitError or BadInputError, with what would help, if the network cannot train on them.
    """
    settings = network.config.hardware
    native: Precision = "bf16" if card.capability >= AMPERE else "fp16"
    precision = native if settings.precision == "auto" else settings.precision
    if precision == "fp8" and card.capability < fp8.CUDA_MIN_CAPABILITY:
        raise BadInputError(
            f"hardware.precision is fp8, but {card.name} has no fp8 arithmetic.", "Set hardware.precision=auto."
        )
    machine = hardware.first_choices(network, "cuda", card.device_name, gpus, precision, total_steps)
    if network.takes_attention_kernels:
        trial = kernel_trial.Trial.of(network, machine)
        fast = kernel_trial.candidates(trial, settings.attention, card.capability, trains=True)
        machine = machine.replace(attention=(*fast, trial.plain))
    candidates = hardware.ways_to_train(network, machine, life_seconds, total_steps)
    machine = memory.fit_to_gpu(network, candidates, card.memory_bytes)
    if memory.peak_bytes(network, machine) > memory.usable_bytes(card.memory_bytes, machine):
        raise memory.does_not_fit(network, machine, card.memory_bytes)  # Training would try it, and likely fail.
    return machine


def card_flops(card: Card) -> float:
    """The peak in half precision."""
    peak = peak_flops(card.device_name)
    assert peak
    return peak


def step_seconds(network: Network, machine: Machine, card: Card, curve: Curve = PUBLISHED_CURVE) -> float:
    """Adds the wait for other cards to the arithmetic, or to the host's queueing if that is slower."""
    config = network.config
    width = network.width or _NARROWEST_PUBLISHED
    rows = memory.rows_per_rank(config, machine)
    micro_batches = math.ceil(rows / machine.micro_batch_rows)
    # A user's network does not count its FLOPs, so it gets the usual 6 for each parameter.
    flops_per_token = network.flops_per_token(machine.seq_len) or 6 * network.parameter_count
    token_seconds = flops_per_token / (card_flops(card) * _utilisation(width, card, curve))
    token_seconds *= _slowdown(machine, card, width)

    passes = rows * machine.seq_len * token_seconds * memory.relative_step_time(machine)
    passes *= 1 + _FAST_RECIPE_COST * sum([config.model.short_conv, config.model.value_embeddings])
    update = 0.0
    if config.train.optimizer.name == "muon":
        update = _MUON_TOKENS_PER_WIDTH * width * token_seconds / machine.processes
    block_seconds = _QUEUE_REPLAYED_BLOCK_SECONDS if "cuda_graphs" in machine.fast_paths else _QUEUE_BLOCK_SECONDS
    queueing = micro_batches * len(network.blocks) * block_seconds
    return max(passes + update, queueing) + _waiting_seconds(network, machine, card, passes, micro_batches)


def _utilisation(width: int, card: Card, curve: Curve) -> float:
    """A card with more bandwidth for each FLOP than an H100 fares as a wider network would on an H100."""
    h100 = CARDS["h100"]
    on_an_h100 = width * (card.memory_gb_per_second / card_flops(card)) / (h100.memory_gb_per_second / card_flops(h100))
    utilisation = curve.ceiling / (1 + curve.half_width / max(on_an_h100, _NARROWEST_PUBLISHED))
    if on_an_h100 < _NARROWEST_PUBLISHED:
        utilisation *= (1 + _NARROW_HALF_WIDTH / _NARROWEST_PUBLISHED) / (1 + _NARROW_HALF_WIDTH / on_an_h100)
    return utilisation


def _slowdown(machine: Machine, card: Card, width: int) -> float:
    """The time of a token, where that of a compiled step in half precision is 1."""
    if machine.precision == "fp8":
        widths = (FP8_SLOWER_UP_TO_WIDTH, FP8_PAYS_FROM_WIDTH)
        gain = float(np.interp(width, widths, (_NARROW_FP8_GAIN, _FP8_GAIN)))
        return 1 / gain if machine.compile else _UNCOMPILED_FP8_SLOWDOWN
    slowdown = 1.0 if machine.compile else _UNCOMPILED_SLOWDOWN
    if card.capability < AMPERE and machine.precision != "fp16":  # It emulates bf16 in fp32.
        return slowdown * _PLAIN_FP32_SLOWDOWN
    return slowdown * _TF32_SLOWDOWN if machine.precision == "fp32" else slowdown


def _waiting_seconds(network: Network, machine: Machine, card: Card, passes: float, micro_batches: int) -> float:
    """The part of a step's traffic between cards that its `passes`, which are in seconds, do not hide."""
    gb_per_second = card.link_gb_per_second
    if machine.processes > CARDS_PER_MACHINE:
        gb_per_second = min(gb_per_second, NETWORK_GB_PER_SECOND)
    sent_bytes = sum(weight.nbytes for weight in network.parameters()) * (1 - 1 / machine.processes)
    transfer = sent_bytes / (_LINK_EFFICIENCY * gb_per_second * 1e9)
    if machine.parallel == "fsdp":  # Each micro-batch gathers the weights twice, and scatters the gradients.
        gathers = transfer if network.gathers_in_half_precision(machine) else 2 * transfer
        return max(0.0, micro_batches * (gathers + transfer) - passes)
    # DDP's all-reduce is two transfers, during the last backward pass. Each rank then sends the weights that it owns.
    return max(0.0, 2 * transfer - _BACKWARD_SHARE * passes / micro_batches) + transfer
