"""Builds a user's own network from its source. docs/networks.md has the protocol."""

import hashlib
import linecache
import sys
import traceback
import types

import torch
from torch import Tensor, nn

from ...core.config import Model
from ...core.errors import BadInputError


def build_custom(model: Model, source: bytes, seed: int) -> nn.Module:
    """Runs `source`, which the caller has decided to trust."""
    assert model.factory
    path, _, function = model.factory.rpartition(":")
    module = types.ModuleType(f"milepost_network_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = f"{module.__name__}/{path.rpartition('/')[2]}"
    # Tracebacks and torch.compile look the source up, and the file itself may be on another machine.
    linecache.cache[module.__file__] = len(source), None, source.decode(errors="replace").splitlines(True), path
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network = getattr(module, function)(vocab_size=model.vocab_size, **model.options)
    except Exception as error:
        raise BadInputError(
            f"{model.factory} failed:\n{''.join(traceback.format_exception(error, limit=-3)).rstrip()}",
            "It is called with `vocab_size` and each of model.options. Only this one file is kept with the run.",
        ) from None
    if not isinstance(network, nn.Module):
        raise BadInputError(f"{model.factory} returned a {type(network).__name__}.", "Return a torch.nn.Module.")
    return network.float()


def split_output(output: object, ids: Tensor, vocab_size: int | None) -> tuple[Tensor, Tensor | None]:
    """The logits, and the auxiliary loss if there is one."""
    logits, auxiliary = output if isinstance(output, tuple) and len(output) == 2 else (output, None)
    logits = getattr(logits, "logits", logits)  # as transformers' models return them
    if not isinstance(logits, Tensor) or logits.shape != (*ids.shape, vocab_size):
        found = f"a tensor of shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        raise BadInputError(
            f"The network's forward gave {found}, not logits of shape {[*ids.shape, vocab_size]}.",
            "Return the logits, or a pair of the logits and an auxiliary loss.",
        )
    return logits, auxiliary
