"""The files of a Hugging Face model, on the Hub or in a local folder."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field

from ..core.errors import BadInputError
from ..core.records import Record
from ..storage.store import urls

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE_FILE)
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
"""A tokenizer has one of these. The first that is there counts."""
MODEL_FILES = ("config.json", "generation_config.json")

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|onnx|incomplete)")
_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)


class SourceFiles(Record):
    """The settings that a model and its tokenizer were published with, as the text of their files."""

    files: dict[str, str] = Field(default_factory=dict)
    context: int = 0
    """A run that supplied the weights had reached this context."""
    is_chat_model: bool | None = None
    """Whether the weights were trained on conversations before this run. Earlier releases did not record it."""

    def parsed(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.files.get(name, "{}")))

    def with_json(self, name: str, content: dict[str, Any]) -> "SourceFiles":
        return self.replace(files=self.files | {name: json.dumps(content)})


def is_pretrained(name: str) -> bool:
    """Tells a model from a run. Loading a config makes every path absolute, so anything else is a Hub name."""
    return urls.is_local(name) and (not name.startswith("/") or os.path.exists(f"{name}/config.json"))


def is_architecture(name: str) -> bool:
    """Tells a model's `config.json`, which gives a network without weights, from a config of our own."""
    if not (name.endswith(".json") and urls.is_local_file(name)):
        return False
    with suppress(BadInputError):
        return "model_type" in (read_json(*os.path.split(name)) or ())
    return False


def model_files(name: str, config: dict[str, Any]) -> SourceFiles:
    files = SourceFiles().with_json("config.json", config)
    generation = read_json(name, "generation_config.json")
    return files.with_json("generation_config.json", generation) if generation else files


def has_no_weights(name: str) -> bool:
    """A folder with weights that we cannot read must be refused, and not trained from scratch."""
    return name.startswith("/") and not any(map(_WEIGHTS.match, os.listdir(name)))


def has_tokenizer(name: str) -> bool:
    return any(_file(name, file) for file in VOCABULARY_FILES)


def own_code(name: str, config: dict[str, Any]) -> bytes:
    """Returns the Python files that `auto_map` names, and those that they import, as one JSON object. None is run."""
    files: dict[str, str] = {}
    wanted = [config["auto_map"].get(key, "").rpartition(".")[0] for key in ("AutoConfig", "AutoModelForCausalLM")]
    for module in wanted:
        if (file := f"{module}.py") in files:
            continue
        if not (module.isidentifier() and (path := _file(name, file))):
            raise BadInputError(f"{name} names its own code, and lacks {file}.", "Put all of its files in one folder.")
        files[file] = Path(path).read_text("utf-8-sig")
        wanted += _RELATIVE_IMPORT.findall(files[file])
    return json.dumps(files, sort_keys=True).encode()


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
