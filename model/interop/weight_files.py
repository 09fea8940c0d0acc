"""Reads the weight files of other trainers. A file from `torch.save` is read without running any code that it names."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ...core.errors import BadInputError

# Plain data that trainers keep beside their tensors. Any other part of the standard library is there to act.
_STANDARD_DATA = ("argparse.Namespace", "types.SimpleNamespace", "pathlib.", "datetime.", "builtins.slice")


class _Inert:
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
        if acting := [name for name in named if _acts(name)]:
            raise BadInputError(
                f"{path} would call {', '.join(acting)} when it is unpickled. Nothing of it was run.",
                "Do not load it with torch.load either. Save only tensors and plain values.",
            )
        stand_ins = [(type("Inert", (_Inert,), {}), name) for name in named]
        with torch.serialization.safe_globals([*stand_ins]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except BadInputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        detail = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0].partition(". ")[0]
        raise BadInputError(
            f"{path} is truncated, or is not a checkpoint from torch.save: {detail}", "Copy it again."
        ) from None
    if not isinstance(content, dict):
        raise BadInputError(f"{path} holds no dictionary.", "Give a checkpoint with `model`, `optimizer` and `step`.")
    return content


def _acts(name: str) -> bool:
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
