"""Reads the checkpoints of other trainers. docs/reference/models.md lists their layouts.

The layout is recognised by the names of the files. Each gives the same record: the step, the weights, the optimizer's
state and, for a known family, the model's settings. No code in a pickle is run.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...core.errors import BadInputError
from ..network.hf_config import DEFAULT_ROPE_THETA, model_settings
from .weight_files import config_as_loaded, load_pickle, read_weight_files

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")
"""What DDP, `torch.compile` and activation checkpointing insert into the names of weights."""


@dataclass(frozen=True)
class Foreign:
    """A checkpoint of another trainer, with that trainer's names of weights."""

    step: int
    tokens: int | None
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    model: dict[str, Any] | None
    """Our settings, for a Llama. None for a network of its author's own."""
    sha256: str
    loss_scale: float | None = None


def read_foreign(source: Path) -> Foreign:
    try:
        if source.is_file() and not (source.parent / "manifest.json").exists():
            return _from_state(load_pickle(source), _sha256(source))
        if source.is_file() or (source / "checkpoint.pt").exists():
            return _with_manifest(source.parent if source.is_file() else source)
        if (source / "trainer_state.pt").exists():
            state = load_pickle(source / "trainer_state.pt")
            return _from_folder(source / "model", state["optimizer"], state["step"], None)
        if (source / "trainer_state.json").exists():
            state = json.loads((source / "trainer_state.json").read_bytes())
            optimizer = load_pickle(source / "optimizer.pt")
            return _from_folder(source, optimizer, state["global_step"], state.get("num_input_tokens_seen"))
    except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise BadInputError(f"{source} is not a whole checkpoint: {problem}.", "Copy all of it again.") from None
    raise BadInputError(
        f"{source} is not a checkpoint that Milepost knows.",
        "Give a .pt file, or a local folder with checkpoint.pt, trainer_state.pt or trainer_state.json.",
    )


def _with_manifest(folder: Path) -> Foreign:
    """Reads checkpoint.pt, once it has been checked against manifest.json and the marker READY."""
    manifest = json.loads((folder / "manifest.json").read_bytes())
    path = folder / "checkpoint.pt"
    if manifest["format"] != "pear15.cloud_checkpoint.v1":
        raise ValueError(f"its format {manifest['format']!r} is unknown")
    if (folder / "READY").read_text().split() != [manifest["format"], manifest["sha256"]]:
        raise ValueError("READY does not match manifest.json")
    size = path.stat().st_size
    if size != manifest["bytes"]:
        raise ValueError(f"checkpoint.pt is truncated or changed: it has {size:,} of {manifest['bytes']:,} bytes")
    if _sha256(path) != manifest["sha256"]:
        raise ValueError("checkpoint.pt fails the hash in manifest.json")
    return _from_state(load_pickle(path), manifest["sha256"])


def _from_state(state: dict[str, Any], sha256: str) -> Foreign:
    """Reads a dictionary that holds the whole checkpoint."""
    weights = _unwrapped(state["model"])
    model = None
    config = state.get("model_config")
    if isinstance(config, dict) and "model_type" in config:
        # Such a config may leave these out.
        implied = {
            "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
            "rms_norm_eps": 1e-5,
            "rope_theta": (state.get("training_config") or {}).get("rope_theta", DEFAULT_ROPE_THETA),
        }
        model = _checkpoint_settings(implied | config, weights, "the checkpoint")
    tokens = state.get("token_count", state.get("tokens_seen"))
    return Foreign(
        step=int(state["step"]),
        tokens=None if tokens is None else int(tokens),
        weights=weights,
        optimizer=state["optimizer"],
        model=model,
        sha256=sha256,
        loss_scale=(state.get("scaler") or {}).get("scale"),
    )


def _from_folder(folder: Path, optimizer: dict[str, Any], step: int, tokens: int | None) -> Foreign:
    """Reads the weights from a folder that `save_pretrained` wrote."""
    config = json.loads((folder / "config.json").read_bytes())
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    weights = _unwrapped(read_weight_files(map(str, files)))
    return Foreign(
        step=int(step),
        tokens=tokens or None,
        weights=weights,
        optimizer=optimizer,
        model=_checkpoint_settings(config, weights, str(folder)),
        sha256=hashlib.sha256("".join(map(_sha256, files)).encode()).hexdigest(),
    )


def _checkpoint_settings(config: dict[str, Any], weights: dict[str, Tensor], origin: str) -> dict[str, Any]:
    settings = model_settings(config, origin)  # This refuses what the built-in network cannot run.
    is_tied = bool(config_as_loaded(config, weights, origin).get("tie_word_embeddings"))
    return settings | {"tie_embeddings": is_tied}


def _unwrapped(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
