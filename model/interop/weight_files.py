"""Reads the weight files of other trainers: safetensors, and pickles from `torch.save`.

A pickle can name any function to call. It is loaded with `weights_only`, which alone would refuse the many checkpoints
that hold a config object beside their tensors. So each unknown class is replaced by a placeholder that does nothing. A
file that names a part of the standard library other than plain data is refused.
"""

import itertools
import logging
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ...core.errors import BadInputError
from ..network.hf_config import has_own_code, settings_for, with_text_settings
from ..network.wrapped import is_untied_by_loading

log = logging.getLogger(__name__)

# Plain data that trainers keep beside their tensors. Anything else from the standard library is taken for a call.
_STANDARD_DATA = ("argparse.Namespace", "types.SimpleNamespace", "pathlib.", "datetime.", "builtins.slice")
_HEAD = "lm_head.weight"


class _Placeholder:
    """Stands in for a class or function that the file names, such as its author's config or NumPy's state."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def load_pickle(path: Path) -> dict[Any, Any]:
    if not path.is_file():
        raise BadInputError(f"{path} is missing.", "Copy the whole checkpoint.")
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        unsafe = [name for name in named if _is_unsafe(name)]
        if unsafe:
            raise BadInputError(
                f"{path} would call {', '.join(unsafe)} when it is unpickled. Nothing of it was run.",
                "Do not load it with torch.load either. Save only tensors and plain values.",
            )
        placeholders = [(type("Inert", (_Placeholder,), {}), name) for name in named]
        with torch.serialization.safe_globals([*placeholders]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except BadInputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        # torch wraps the cause in paragraphs of advice. Keep the cause's first sentence.
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip()
        first_line = cause.partition("\n")[0]
        detail = first_line.partition(". ")[0]
        raise BadInputError(
            f"{path} is truncated, or is not a checkpoint from torch.save: {detail}", "Copy it again."
        ) from None
    if not isinstance(content, dict):
        raise BadInputError(f"{path} holds no dictionary.", "Give a checkpoint with `model`, `optimizer` and `step`.")
    return content


def _is_unsafe(name: str) -> bool:
    package = name.partition(".")[0]
    return package in sys.stdlib_module_names and package != "__main__" and not name.startswith(_STANDARD_DATA)


def read_weight_files(paths: Iterable[str]) -> dict[str, Tensor]:
    """The files are mapped, not read, so this takes little memory."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            tensors |= load_pickle(Path(path))
            continue
        try:
            with safetensors.safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError as error:
            raise BadInputError(f"{path} is truncated or damaged: {error}", "Download or copy it again.") from None
    return tensors


def config_as_loaded(config: Mapping[str, Any], tensors: Mapping[str, Tensor], origin: str) -> dict[str, Any]:
    """Returns the `config.json` of the model that transformers makes of these weights.

    A config may say that the head is tied to the embedding while the files hold two that differ. Both are then kept.
    """
    settings = settings_for(config, origin)
    if not settings.get("transformers"):
        is_untied = settings["tie_embeddings"] and _has_own_head(tensors)
    elif has_own_code(config):  # Its code is not trusted yet. Such a class is tied by default.
        is_untied = config.get("tie_word_embeddings", True) and _has_own_head(tensors)
    else:
        # Each family has its own names and default, so transformers is asked. That loads the model, and is rare.
        tables = [tensor for tensor in tensors.values() if tensor.ndim == 2 and len(tensor) == settings["vocab_size"]]
        may_be_untied = any(_differ(*pair) for pair in itertools.combinations(tables, 2))
        is_untied = may_be_untied and is_untied_by_loading(config, tensors)
    if not is_untied:
        return dict(config)
    log.warning("%s says that its head is tied, but has a different one. Both are kept, as in transformers.", origin)
    return with_text_settings(config, tie_word_embeddings=False)


def _has_own_head(tensors: Mapping[str, Tensor]) -> bool:
    """Whether there is a head, and every tensor that could be the embedding differs from it."""
    head = tensors.get(_HEAD)
    if head is None:
        return False
    same_shape = [tensor for name, tensor in tensors.items() if name != _HEAD and tensor.shape == head.shape]
    return bool(same_shape) and all(_differ(tensor, head) for tensor in same_shape)


def _differ(one: Tensor, other: Tensor) -> bool:
    """Says whether two tensors of one shape have different values."""
    return one.shape == other.shape and not torch.equal(one, other)
