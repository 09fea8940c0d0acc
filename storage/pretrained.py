"""The files of a Hugging Face model, on the Hub or in a local folder."""

import json
import os
from typing import Any

from ..core.errors import BadInputError
from .store import urls


def is_pretrained(name: str) -> bool:
    """Tells a model from a run. Loading a config makes every path absolute, so anything else is a Hub name."""
    return urls.is_local(name) and (not name.startswith("/") or os.path.exists(f"{name}/config.json"))


def _file(name: str, file: str) -> str | None:
    if not name.startswith("/"):
        return hub_file(name, file)
    return path if os.path.isfile(path := f"{name}/{file}") else None


def read_json(name: str, file: str) -> dict[str, Any] | None:
    if not (path := _file(name, file)):
        return None
    try:
        with open(path, "rb") as opened:
            return dict(json.load(opened))
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{file} of {name} is not valid JSON: {error}", "Download or copy it again.") from None


def weight_files(name: str) -> list[str]:
    """Local paths, downloaded if need be."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if path := _file(name, single):
            return [path]
        if index := read_json(name, f"{single}.index.json"):
            paths = {shard: _file(name, shard) for shard in sorted(set(index.get("weight_map", {}).values()))}
            if missing := [shard for shard, path in paths.items() if not path]:
                raise BadInputError(f"{name} lacks {missing[0]}.", "Download or copy all of it.")
            return list(filter(None, paths.values()))
    raise BadInputError(f"{name} holds no model.safetensors.", "Name a model with its weights.")


def hub_file(repository: str, name: str) -> str | None:
    """The path of a cached copy, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return str(hf_hub_download(repository, name))
    except Exception as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if offline and getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # a mirror's plain 404, without the Hub's own error header
        if offline and try_to_load_from_cache(repository, name) is not None:
            return None  # the cache remembers that there is none
        if not offline and isinstance(error, errors.EntryNotFoundError):
            return None
        raise BadInputError(
            f"{repository} is not a path here, and Hugging Face did not supply it ({type(error).__name__}).",
            "Check the name and the network, and set HF_TOKEN if it is gated. A local folder works too.",
        ) from None
