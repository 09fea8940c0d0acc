"""Estimates a step's memory, and fits the micro-batch, activation checkpointing and DDP or FSDP to a device."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from ...core.config import Config
from ...core.errors import DoesNotFitError
from ...core.records import Machine
from ...core.units import counted, format_bytes
from ..network.interface import Network
from .optimizer import optimizer_bytes

_CPU_ACTIVATION_BYTES = 2 << 30
_CPU_MICRO_BATCH_TOKENS = 4096
# The allocator rounds and fragments, and the CUDA context and NCCL keep memory that torch does not count.
_USABLE_SHARE, _CONTEXT_BYTES, _NCCL_BYTES = 0.93, 8 * 10**8, 5 * 10**8
# Each micro-batch reads the weights and adds to the gradients, and FSDP also sends both. These are the tokens that
# take as long, from the ratios of arithmetic to memory and link speeds in data sheets. Nobody has tuned them.
_MICRO_BATCH_COST_TOKENS, _FSDP_COST_TOKENS = 400, 6000
_RECOMPUTATION_COST = 1 / 3


def peak_bytes(network: Network, machine: Machine) -> int:
    """Estimates the most that tensors take on the fullest GPU."""
    return _estimator(network, network.config, machine)(machine.micro_batch_rows)


def _estimator(network: Network, config: Config, machine: Machine) -> Callable[[int], int]:
    """Returns the peak as a function of the rows in a micro-batch."""
    shards = machine.processes if machine.parallel == "fsdp" else 1
    weights = sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers())) // shards
    gradients = sum(weight.nbytes for weight in network.parameters() if weight.requires_grad) // shards
    state, scratch = optimizer_bytes(network, config.train.optimizer, machine)
    gathered = _fsdp_bytes(network, machine) if shards > 1 else 0
    token_bytes = network.activation_bytes_per_token(machine)

    def peak(rows: int) -> int:
        tokens = rows * machine.seq_len
        activations, passing = tokens * token_bytes, network.workspace_bytes(machine, tokens) + gathered
        # In a step of one micro-batch, the gradients appear only as the activations go.
        accumulates = machine.parallel == "ddp" or rows < rows_of_a_rank(config, machine)
        backward = activations + passing + gradients if accumulates else max(activations + passing, gradients)
        return weights + state + max(backward, gradients + scratch + gathered)

    return peak


def _fsdp_bytes(network: Network, machine: Machine) -> int:
    """Counts what is outside the blocks, and a block with its gradients, its successor and their buffers."""
    blocks = [sum(weight.nbytes for weight in block.parameters()) for block in network.blocks]
    outside = sum(weight.nbytes for weight in network.parameters()) - sum(blocks)
    return outside + (3 if network.halves_blocks(machine) else 5) * max(blocks, default=outside)


def rows_of_a_rank(config: Config, machine: Machine) -> int:
    return -(-config.train.step_tokens // (machine.seq_len * machine.processes))


def even_size(rows: int, most: int) -> int:
    """Returns the size of the fewest equal micro-batches."""
    return -(-rows // -(-rows // max(1, most)))


def _usable(card_bytes: int, machine: Machine) -> int:
    return int(_USABLE_SHARE * card_bytes) - _CONTEXT_BYTES - _NCCL_BYTES * (machine.processes > 1)


def fit_to_host(network: Network, machine: Machine) -> Machine:
    """Off a GPU, a micro-batch is kept small enough for the caches and for a shared machine."""
    tokens = min(_CPU_MICRO_BATCH_TOKENS, _CPU_ACTIVATION_BYTES // network.activation_bytes_per_token(machine))
    rows = even_size(rows_of_a_rank(network.config, machine), tokens // machine.seq_len)
    return machine.replace(micro_batch_rows=machine.micro_batch_rows or rows)


def fit_to_gpu(network: Network, candidates: Sequence[Machine], card_bytes: int) -> Machine:
    """Gives each candidate the most rows that fit, unless it has its rows already, and returns the quickest.

    If the estimate lets none fit, the last one is still worth a real try, unless its state alone is too large.
    """
    config, fitting = network.config, []
    if ceiling := config.hardware.max_memory_gb:
        card_bytes = min(card_bytes, int((ceiling * 1e9 + _CONTEXT_BYTES) / _USABLE_SHARE))
    for machine in candidates:
        peak, usable = _estimator(network, config, machine), _usable(card_bytes, machine)
        batch_rows = rows_of_a_rank(config, machine)
        sizes = sorted({even_size(batch_rows, most) for most in range(1, batch_rows + 1)})
        sizes = [machine.micro_batch_rows] if machine.micro_batch_rows else sizes
        fitting += [machine.replace(micro_batch_rows=rows) for rows in sizes if peak(rows) <= usable][-1:]
    if fitting:
        return min(fitting, key=_cost)
    last = candidates[-1].replace(micro_batch_rows=candidates[-1].micro_batch_rows or 1)
    if not ceiling and _estimator(network, config, last)(0) > card_bytes:
        raise does_not_fit(network, last, card_bytes)
    return last


def _cost(machine: Machine) -> float:
    """Estimates the time of a step, where its arithmetic alone is 1."""
    each = _MICRO_BATCH_COST_TOKENS + _FSDP_COST_TOKENS * (machine.parallel == "fsdp")
    recomputation = _RECOMPUTATION_COST * bool(machine.activation_checkpointing)
    return 1 + recomputation + each / (machine.micro_batch_rows * machine.seq_len)


def fits_gathered(network: Network, machine: Machine, card_bytes: int) -> bool:
    """Says whether a rank of FSDP can hold the whole network beside its own shards."""
    weights = sum(weight.nbytes for weight in network.parameters())
    state = optimizer_bytes(network, network.config.train.optimizer, machine)[0]
    whole = weights // (2 if network.halves_blocks(machine) else 1)
    return weights // machine.processes + state + whole + _fsdp_bytes(network, machine) <= _usable(card_bytes, machine)


def does_not_fit(network: Network, machine: Machine, card_bytes: int) -> DoesNotFitError:
    needed = peak_bytes(network, machine)
    remedies = list(_what_would_fit(network, machine, card_bytes)) or ["a card that no other program uses"]
    return DoesNotFitError(
        f"A step does not fit on {machine.processes} x {machine.device_name}, with {format_bytes(card_bytes)} each. "
        f"With micro-batches of {counted(machine.micro_batch_rows, 'row')}, it needs about {format_bytes(needed)}.",
        f"By the estimate it would fit with {'; or '.join(remedies)}. Or choose a smaller model.",
    )


def _what_would_fit(network: Network, machine: Machine, card_bytes: int) -> Iterator[str]:
    config = network.config

    def fits(config: Config, machine: Machine) -> bool:
        return _estimator(network, config, machine)(machine.micro_batch_rows) <= _usable(card_bytes, machine)

    if fits(config, machine):
        return
    parallel = "fsdp" if machine.processes > 1 else None
    if fits(config, lean := machine.replace(micro_batch_rows=1, activation_checkpointing=True, parallel=parallel)):
        yield "`auto` for hardware.micro_batch_rows, hardware.activation_checkpointing and hardware.parallel"
        return
    for count in (2, 4, 8, 16, 32, 64):
        if count > machine.processes and fits(config, lean.replace(processes=count, parallel="fsdp")):
            yield f"{count} of these cards"
            break
    needed = peak_bytes(network, lean)
    enough = next(size for size in itertools.count(10**9, 10**9) if _usable(size, lean) >= needed)
    yield f"cards of {format_bytes(enough)}"
    muon = config.train.model_copy(update={"optimizer": config.train.optimizer.model_copy(update={"name": "muon"})})
    if fits(config.model_copy(update={"train": muon}), lean):
        yield "train.optimizer.name=muon"
    for seq_len in (machine.seq_len >> times for times in range(1, 6)):
        if seq_len >= 256 and fits(config, lean.replace(seq_len=seq_len)):
            yield f"train.seq_len={seq_len}"
            break
