"""Chooses a GPU's attention kernels by a short trial, and tests fp8 before a run relies on it.

Which kernel is fastest, and whether it works at all, depends on the card, on torch and cuDNN, and on the shape of the
heads. So each candidate runs forward and backward on random inputs of the run's shape. Its output and gradients must
match the plain path's in fp32, and those that do are ranked by their time. The ranking is stored with the run's other
choices, and a resume on the same hardware has no trial.

Under `hardware.deterministic` the clock must not decide, or two runs of one config could differ. The kernels then keep
the order in which `candidates` lists them, and each must give the same bits twice.

A faulty kernel can crash or hang its process, or leave the GPU unusable to it. So the trial runs in a child, which
prints a line of JSON as it finishes each kernel. That costs the seconds that it takes to import torch again.
"""

import logging
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.cards import AMPERE
from ...core.config import Hardware
from ...core.errors import DeviceError
from ...core.records import PLAIN_ATTENTION, AttentionKernel, Machine, Record
from ..network.attention import attend, documents_for, mask_for, without_cudnn_attention
from ..network.interface import Network
from . import devices, fp8
from .state import Array

log = logging.getLogger(__name__)

Kernel = AttentionKernel | Literal["fp8"]

_HOPPER = (9, 0)
# The kernels of cuDNN and for variable lengths take heads whose width is a multiple of the first, up to the second.
_HEAD_ALIGNMENT = 8
_WIDEST_HEAD = 256
# FlexAttention is used with these head widths, on sequences of at least one block of its mask.
_FLEX_HEAD_WIDTHS = (16, 32, 64, 128, 256)
_FLEX_BLOCK_SIZE = 128
# Before this version, cuDNN has a fault with sequences that are not a whole number of its tiles.
_CUDNN_FOR_ANY_LENGTH = 91501
_CUDNN_TILE = 128
# A change in one of these fields of `Machine` calls for a new trial.
_TRIAL_DEPENDS_ON = ("precision", "deterministic", "seq_len", "torch_version")

# With fewer tokens, a pass of `small`'s attention would take less time than the host needs to queue it.
_TRIAL_TOKENS = 1 << 16
_DOCUMENTS_PER_ROW = 3
_TIMED_PASSES = 10
# These limit `worst_error`. Rounding to bf16 gives 0.005, or 0.02 with narrow heads, and rounding to fp8 gives 0.04.
_ATTENTION_TOLERANCE = 0.06
_FP8_TOLERANCE = 0.15
_FP8_TRIAL_WIDTH = 256
# This leaves room to compile FlexAttention and fp8 on a slow host. A child that takes longer has hung.
_TIMEOUT_SECONDS = 300
# The child ends with this code if it cannot start the GPU.
_EXIT_NO_DEVICE = 69
# A fault goes into one line of the log.
_MOST_CHARACTERS = 200


class Trial(Record):
    """The conditions under which kernels are tried."""

    machine: Machine
    heads: int
    kv_heads: int
    head_width: int
    softcap: float | None
    isolates: bool
    seq_lens: tuple[int, ...]
    tokens: int

    @classmethod
    def of(cls, network: Network, machine: Machine) -> "Trial":
        config = network.config
        return cls(
            machine=machine,
            heads=config.model.heads,
            kv_heads=config.model.kv_heads,
            head_width=config.model.head_width,
            softcap=config.model.attention_softcap,
            isolates=config.data.isolates,
            seq_lens=tuple(config.train.seq_lens),
            tokens=min(_TRIAL_TOKENS, config.train.step_tokens // machine.processes),
        )

    @property
    def plain(self) -> AttentionKernel:
        return "dense" if self.isolates else "sdpa"


class Outcome(Record):
    kernel: Kernel
    fault: str | None = None
    """Why the kernel must not be used."""
    error: float | None = None
    """How far its values are from the plain path's. See `worst_error`."""
    seconds: float | None = None
    """The time of a forward and a backward pass."""


def choose_kernels(network: Network, machine: Machine, previous: Machine | None, *, trains: bool) -> Machine:
    """Sets `attention`, and goes from fp8 to bf16 if that fails. `previous` is from the same hardware."""
    capability = devices.gpu_capability(machine.device)
    if not capability:
        return machine
    trial = Trial.of(network, machine)
    setting = network.config.hardware.attention
    ranking = None
    to_try: list[Kernel] = []
    fast = []
    if network.takes_attention_kernels:
        fast = candidates(trial, setting, capability, trains=trains)
        if setting not in ("auto", "plain", *fast):
            log.warning("%s attention does not suit this model, card or precision, so it is not used.", setting)
        ranking = _stored_ranking(trial, previous, fast, setting) if fast else (trial.plain,)
        if not ranking:
            to_try += [*fast, trial.plain]
    if machine.precision == "fp8" and not _has_run_fp8(machine, previous):
        to_try.append("fp8")

    outcomes = run_trial(trial, to_try)
    if fast and not ranking:
        ranking = _rank(trial, fast, outcomes, by_time=setting == "auto" and not machine.deterministic)
    machine = machine.replace(attention=ranking)
    if "fp8" in outcomes and outcomes["fp8"].fault:
        log.warning("fp8 failed its trial, so the run goes on in bf16: %s", outcomes["fp8"].fault)
        return machine.replace(precision="bf16", fp8_failed=True)
    return machine


def candidates(trial: Trial, setting: str, capability: tuple[int, int], *, trains: bool) -> list[AttentionKernel]:
    """Lists the kernels that are worth a trial beside the plain one, the likeliest to win first."""
    machine = trial.machine
    if setting == "plain" or capability < AMPERE:
        return []
    suits_fused = (
        machine.precision != "fp32"
        and not trial.softcap
        and trial.head_width % _HEAD_ALIGNMENT == 0
        and trial.head_width <= _WIDEST_HEAD
    )
    suits_flex = machine.compile and trial.head_width in _FLEX_HEAD_WIDTHS and min(trial.seq_lens) >= _FLEX_BLOCK_SIZE
    # cuDNN's backward pass does not repeat exactly, and evaluation alone would not repay its trial.
    suits_cudnn = suits_fused and not trial.isolates and not machine.deterministic and trains

    kernels: list[AttentionKernel] = []
    if suits_flex and setting == "flex":
        kernels.append("flex")
    if suits_fused and trial.isolates:  # Evaluation needs it whichever kernel trains.
        kernels.append("varlen")
    if suits_cudnn and (setting == "cudnn" or (setting == "auto" and _cudnn_may_win(capability))):
        kernels.append("cudnn")
    # Where the plain path is the flash kernel, FlexAttention would not repay its compiling.
    if suits_flex and setting == "auto" and (trial.isolates or trial.softcap):
        kernels.append("flex")
    return kernels


def _cudnn_may_win(capability: tuple[int, int]) -> bool:
    """torch's flash kernel was written for Ampere, and lacks the instructions that came with Hopper."""
    is_unwanted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"  # This is torch's own switch.
    return capability >= _HOPPER and not torch.version.hip and not is_unwanted


def _stored_ranking(
    trial: Trial, previous: Machine | None, fast: Sequence[AttentionKernel], setting: str
) -> tuple[AttentionKernel, ...] | None:
    """Returns the earlier ranking if it still holds. A kernel that has failed since is no longer in it."""
    machine = trial.machine
    if not previous or not previous.attention or previous.attention[-1] != trial.plain:
        return None
    if any(getattr(machine, field) != getattr(previous, field) for field in _TRIAL_DEPENDS_ON):
        return None
    if machine.compile and not previous.compile:  # FlexAttention has had no trial.
        return None
    if setting != "auto" and previous.attention_kernel != setting:
        return None
    return tuple(kernel for kernel in previous.attention if kernel in (*fast, trial.plain))


def _has_run_fp8(machine: Machine, previous: Machine | None) -> bool:
    return previous is not None and (previous.precision, previous.torch_version) == ("fp8", machine.torch_version)


def _rank(
    trial: Trial, fast: Sequence[AttentionKernel], outcomes: dict[Kernel, Outcome], *, by_time: bool
) -> tuple[AttentionKernel, ...]:
    """The plain kernel comes last. Its own failure, as for want of memory, only means that any other beats it."""
    passed = []
    for kernel in fast:
        if outcomes[kernel].fault:
            log.warning("%s attention failed its trial, and is not used: %s", kernel, outcomes[kernel].fault)
        else:
            passed.append(kernel)
    seconds = {kernel: outcomes[kernel].seconds or math.inf for kernel in (*passed, trial.plain)}
    if by_time:
        passed = [kernel for kernel in passed if seconds[kernel] <= seconds[trial.plain]]
        passed.sort(key=lambda kernel: seconds[kernel])
    ranking = (*passed, trial.plain)
    times = ", ".join(f"{kernel} {1000 * time:.2f} ms" for kernel, time in seconds.items() if time < math.inf)
    log.info("Attention uses the %s kernel. Its trial measured %s.", ranking[0], times or "nothing")
    return ranking


def run_trial(trial: Trial, kernels: Sequence[Kernel]) -> dict[Kernel, Outcome]:
    """Tries the kernels in a child. If one of them ends it, another child takes the rest."""
    outcomes: dict[Kernel, Outcome] = {}
    while remaining := [kernel for kernel in kernels if kernel not in outcomes]:
        command = [sys.executable, "-P", "-m", __name__, trial.model_dump_json(), *remaining]
        try:
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired as expired:
            printed = expired.stdout or b""
            death = f"It had not finished after {_TIMEOUT_SECONDS} seconds."
        else:
            if child.returncode == _EXIT_NO_DEVICE:  # A GPU in exclusive mode serves only this process.
                return outcomes | {kernel: try_kernel(trial, kernel) for kernel in remaining}
            printed = child.stdout
            last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            death = f"Its process ended with code {child.returncode}. {last_words[:_MOST_CHARACTERS]}".strip()

        reported = _read_outcomes(printed)
        outcomes |= {outcome.kernel: outcome for outcome in reported}
        stopped_by_itself = bool(reported and reported[-1].fault)
        if len(reported) < len(remaining) and not stopped_by_itself:
            culprit = remaining[len(reported)]
            outcomes[culprit] = Outcome(kernel=culprit, fault=death)
    return outcomes


def _read_outcomes(printed: bytes) -> list[Outcome]:
    outcomes = []
    for line in printed.splitlines():
        with suppress(ValueError):  # Libraries print too.
            outcomes.append(Outcome.model_validate_json(line))
    return outcomes


def try_kernel(trial: Trial, kernel: Kernel) -> Outcome:
    """Tries one kernel in this process."""
    if trial.machine.deterministic:
        devices.set_deterministic(True)
    try:
        with without_cudnn_attention():
            return _try_fp8(trial.machine) if kernel == "fp8" else _try_attention(trial, kernel)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return Outcome(kernel=kernel, fault=f"{type(error).__name__}: {first_line}"[:_MOST_CHARACTERS])


def _try_attention(trial: Trial, kernel: AttentionKernel) -> Outcome:
    """Checks the values on the run's shortest and longest rows, and times the longest."""
    errors = []
    for seq_len in sorted({min(trial.seq_lens), max(trial.seq_lens)}):
        tensors, documents = _random_inputs(trial, seq_len)
        if kernel == "cudnn" and not _cudnn_accepts(trial, *tensors[:3]):
            return Outcome(kernel=kernel, fault="This build of torch or of cuDNN does not take this shape.")
        run_passes = _attention_passes(trial, kernel, tensors, documents)
        results = run_passes()
        if kernel in PLAIN_ATTENTION:
            continue
        # The last row shows a wrong offset, and one row keeps the reference small.
        last_row = [tensor[-1:].float() for tensor in tensors]
        expected = _attention_passes(trial, trial.plain, last_row, None if documents is None else documents[-1:])()
        errors.append(worst_error([_by_token(result[-1:]) for result in results], [*map(_by_token, expected)]))
        fault = _fault_in(trial.machine, errors[-1], _ATTENTION_TOLERANCE, results, run_passes)
        if fault:
            return Outcome(kernel=kernel, fault=fault)
    return Outcome(kernel=kernel, error=max(errors, default=None), seconds=_seconds(trial.machine, run_passes))


def _random_inputs(trial: Trial, seq_len: int) -> tuple[list[Tensor], Array | None]:
    """Returns queries, keys, values and the output's gradient, laid out as in a block, and the tokens' documents."""
    machine = trial.machine
    rows = max(2, trial.tokens // seq_len)
    generator = torch.Generator(machine.device).manual_seed(0)

    def random(heads: int) -> Tensor:
        shape = (rows, seq_len, heads, trial.head_width)
        return torch.randn(shape, generator=generator, dtype=devices.DTYPES[machine.precision], device=machine.device)

    # The values are a slice of the fused projection, so their strides differ from the keys'.
    values = random(trial.heads + 2 * trial.kv_heads)[:, :, -trial.kv_heads :]
    tensors = [random(trial.heads), random(trial.kv_heads), values, random(trial.heads)]
    documents = None
    if trial.isolates:
        is_start = np.random.default_rng(0).random((rows, seq_len)) < _DOCUMENTS_PER_ROW / seq_len
        is_start[-1, [seq_len // 2, -1]] = True  # The row that is checked has several, and one of a single token.
        documents = is_start.cumsum(axis=1)
    return [tensor.transpose(1, 2) for tensor in tensors], documents


def _cudnn_accepts(trial: Trial, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Asks what `scaled_dot_product_attention` would ask, since the operator itself checks little."""
    has_whole_tiles = all(seq_len % _CUDNN_TILE == 0 for seq_len in trial.seq_lens)
    if not has_whole_tiles and (torch.backends.cudnn.version() or 0) < _CUDNN_FOR_ANY_LENGTH:
        return False
    q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    mask, dropout, is_causal, shares_heads = None, 0.0, True, True
    parameters = torch.backends.cuda.SDPAParams(q, k, v, mask, dropout, is_causal, shares_heads)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.backends.cuda.can_use_cudnn_attention(parameters)


def _attention_passes(
    trial: Trial, kernel: AttentionKernel, tensors: Sequence[Tensor], documents: Array | None
) -> Callable[[], list[Tensor]]:
    """Returns a function that computes the output, and the gradients of the queries, keys and values."""
    q, k, v = (tensor.detach().requires_grad_() for tensor in tensors[:3])
    ids = torch.zeros(q.shape[0], q.shape[2], dtype=torch.long, device=q.device)
    on_device = None if documents is None else torch.from_numpy(documents_for(kernel, documents)).to(q.device)
    mask = mask_for(kernel, ids, on_device)
    function = torch.compile(attend, dynamic=False) if kernel == "flex" else attend

    def run_passes() -> list[Tensor]:
        output = function(q, k, v, mask, trial.softcap)
        return [output.detach(), *torch.autograd.grad(output, (q, k, v), tensors[3])]

    return run_passes


def _by_token(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def _try_fp8(machine: Machine) -> Outcome:
    """Compares one layer with the same in fp32. It is compiled if the run is, since the casts are generated code."""
    width = _FP8_TRIAL_WIDTH
    generator = torch.Generator(machine.device).manual_seed(0)
    x, output_gradient, weight = torch.randn(3, width, width, generator=generator, device=machine.device)
    layer = nn.Linear(width, width, bias=False, device="meta")
    layer.weight = nn.Parameter(weight.clone())
    converted = fp8.to_fp8(layer, machine.device)
    forward = torch.compile(converted.forward, dynamic=False) if machine.compile else converted.forward

    def run_passes() -> list[Tensor]:
        inputs = x.bfloat16().requires_grad_()
        output = forward(inputs)
        return [output.detach(), *torch.autograd.grad(output, (inputs, layer.weight), output_gradient.bfloat16())]

    results = run_passes()
    error = worst_error(results, [x @ weight.T, output_gradient @ weight, output_gradient.T @ x])
    fault = _fault_in(machine, error, _FP8_TOLERANCE, results, run_passes)
    return Outcome(kernel="fp8", fault=fault, error=None if fault else error)


def worst_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error of any vector along the last dimension, as a share of its length plus the mean length.

    An error over a whole tensor would hide a fault in a few tokens, and some tokens' gradients are rightly zero.
    """
    errors = []
    for result, reference in zip(results, expected, strict=True):
        lengths = reference.norm(dim=-1)
        errors.append(((result.float() - reference).norm(dim=-1) / (lengths + lengths.mean())).max())
    return float(torch.stack(errors).max())


def _fault_in(
    machine: Machine, error: float, tolerance: float, results: list[Tensor], run_passes: Callable[[], list[Tensor]]
) -> str | None:
    has_non_finite = any(bool((~result.isfinite()).any()) for result in results)
    if has_non_finite:
        return "Some of its values are not finite."
    if error > tolerance:
        return f"Its values differ from the plain path's by {error:.0%}."
    if machine.deterministic:
        for first, second in zip(results, run_passes(), strict=True):
            if (first != second).any():
                return "It does not repeat exactly."
    return None


def _seconds(machine: Machine, run_passes: Callable[[], object]) -> float:
    """The best time counts, since a GPU that was idle takes a while to reach its speed."""
    stopwatches = []
    for _ in range(_TIMED_PASSES):
        stopwatch = devices.Stopwatch(machine)
        run_passes()
        stopwatch.stop()
        stopwatches.append(stopwatch)
    return min(stopwatch.seconds for stopwatch in stopwatches)


def main(trial_json: str, *kernels: Any) -> None:
    trial = Trial.model_validate_json(trial_json)
    try:
        devices.start_device(Hardware.model_validate({"device": trial.machine.device}))
    except DeviceError:
        sys.exit(_EXIT_NO_DEVICE)
    for kernel in kernels:
        outcome = try_kernel(trial, kernel)
        print(f"\n{outcome.model_dump_json()}", flush=True)
        if outcome.fault:  # It may have left the GPU unusable, which would be blamed on the next.
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
