"""A user's own `nn.Module` as a `Network`. docs/reference/networks.md describes what the module must provide.

`model.factory` names a function in a Python file. The file's source is stored with the run, so that any machine can
continue it, and is executed from those bytes. The caller must have decided to trust it. The module's structure is not
known, so its memory is a rough estimate, and it cannot be exported for transformers.
"""

import hashlib
import linecache
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...core.config import Config, Model
from ...core.errors import BadInputError
from ...core.records import Machine
from .hf_config import no_equivalent
from .interface import FULL_LOGIT_BYTES, Cache, NamedTensors, Network

_TRACEBACK_FRAMES = 3
"""An error of the factory shows only the innermost frames, since the outer ones are Milepost's."""


class CustomNetwork(Network):
    def __init__(self, config: Config, device: str, source: bytes | None) -> None:
        super().__init__(config, device, source)
        if source is None:
            raise BadInputError(f"The source of {config.model.factory} is not at hand.", "Use the run's config file.")
        if device == "meta":
            # A factory that reads the values of its tensors cannot run there, and is built for real instead.
            with suppress(BadInputError), torch.device("meta"):
                self.module = _run_factory(config.model, source, config.seed)
                return
        self.module = _run_factory(config.model, source, config.seed).to(device)

    @classmethod
    def serves(cls, model: Model) -> bool:
        return bool(model.factory)

    def logits(self, ids: Tensor, caches: Sequence[Cache] = ()) -> Tensor:
        logits, _ = _split_output(self.module(ids), ids, self.config.model.vocab_size)
        return logits

    def loss(
        self, ids: Tensor, targets: Tensor, documents: Tensor | None = None, gradient_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        logits, auxiliary = _split_output(self.module(ids), ids, self.config.model.vocab_size)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"), auxiliary

    def set_progress(self, share: float, dropout: float = 0.0) -> None:
        module: Any = self.module
        if hasattr(module, "set_progress"):
            module.set_progress(share)

    def probe_tokens(self, rows: int, seq_len: int) -> int:
        """A user's module need not take rows of any other length."""
        return seq_len

    def param_groups(self) -> list[dict[str, Any]]:
        module: Any = self.module
        if hasattr(module, "param_groups"):
            return list(module.param_groups())
        return []

    def activation_bytes_per_token(self, machine: Machine) -> int:
        """Assumes that each matrix keeps its input and its output twice, and that all logits exist at once."""
        matrices = [self.module.get_parameter(name) for name, role in self.roles().items() if role == "matrices"]
        kept = 2 * sum(sum(weight.shape[-2:]) for weight in matrices) * machine.activation_bytes
        if machine.activation_checkpointing and self.blocks:
            kept //= len(self.blocks)
        return kept + FULL_LOGIT_BYTES * (self.config.model.vocab_size or 0)

    def counterparts(self) -> dict[str, dict[str, torch.Size]]:
        return {name: {name: self.module.get_parameter(name).shape} for name in self.roles()}

    def from_foreign(self, tensors: Mapping[str, Tensor], origin: str) -> NamedTensors:
        """The names stay as they are. A tied weight has two, and is loaded under the first only."""
        first_names = {name for name, _ in (*self.module.named_parameters(), *self.module.named_buffers())}
        second_names = self.module.state_dict().keys() - first_names
        first_name_of = {id(weight): name for name, weight in self.module.named_parameters()}
        for name, weight in self.module.named_parameters(remove_duplicate=False):
            first = first_name_of[id(weight)]
            if name != first and {name, first} <= tensors.keys() and not torch.equal(tensors[name], tensors[first]):
                raise BadInputError(
                    f"{name} and {first} differ in {origin}, and the network ties them.",
                    "Give each a weight of its own in the network.",
                )
        return ((name, tensor) for name, tensor in tensors.items() if name not in second_names)

    @classmethod
    def to_transformers(cls, model: Model, tensors: NamedTensors, **_: Any) -> NoReturn:
        raise no_equivalent(["factory"])


def _run_factory(model: Model, source: bytes, seed: int) -> nn.Module:
    """Runs `source`, which the caller has decided to trust."""
    assert model.factory
    path, _, function = model.factory.rpartition(":")
    module = types.ModuleType(f"milepost_network_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = f"{module.__name__}/{path.rpartition('/')[2]}"
    # Tracebacks and torch.compile look the source up, and the file itself may be on another machine.
    lines = source.decode(errors="replace").splitlines(keepends=True)
    linecache.cache[module.__file__] = (len(source), None, lines, path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network = getattr(module, function)(vocab_size=model.vocab_size, **model.options)
    except Exception as error:
        trace = "".join(traceback.format_exception(error, limit=-_TRACEBACK_FRAMES)).rstrip()
        raise BadInputError(
            f"{model.factory} failed:\n{trace}",
            "It is called with `vocab_size` and each of model.options. Only this one file is kept with the run.",
        ) from None
    if not isinstance(network, nn.Module):
        raise BadInputError(f"{model.factory} returned a {type(network).__name__}.", "Return a torch.nn.Module.")
    return network.float()


def _split_output(output: object, ids: Tensor, vocab_size: int | None) -> tuple[Tensor, Tensor | None]:
    """The logits, and the auxiliary loss if there is one."""
    logits = output
    auxiliary = None
    if isinstance(output, tuple) and len(output) == 2:
        logits, auxiliary = output
    logits = getattr(logits, "logits", logits)  # as transformers' models return them
    if not isinstance(logits, Tensor) or logits.shape != (*ids.shape, vocab_size):
        found = f"a tensor of shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise BadInputError(
            f"The network's forward gave {found}, not logits of shape {[*ids.shape, vocab_size]}.",
            "Return the logits, or a pair of the logits and an auxiliary loss.",
        )
    return logits, auxiliary
