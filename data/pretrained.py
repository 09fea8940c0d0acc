"""The files of a Hugging Face model, on the Hub or in a local folder.

A name that starts with a slash is a folder, and any other is a repository, whose files are downloaded one at a time
into the Hub's cache. Nothing here imports transformers or runs a model's code.
"""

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
    """The context length that the weights had reached, if a run supplied them."""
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
    if generation:
        files = files.with_json("generation_config.json", generation)
    return files


def has_no_weights(name: str) -> bool:
    """Any kind of weights counts, so that a folder whose weights we cannot read is refused, not trained anew."""
    return name.startswith("/") and not any(map(_WEIGHTS.match, os.listdir(name)))


def has_tokenizer(name: str) -> bool:
    return any(_file(name, file) for file in VOCABULARY_FILES)


def own_code(name: str, config: dict[str, Any]) -> bytes:
    """Returns the Python files that `auto_map` names, and those that they import, as one JSON object. None is run."""
    files: dict[str, str] = {}
    wanted = [config["auto_map"].get(key, "").rpartition(".")[0] for key in ("AutoConfig", "AutoModelForCausalLM")]
    for module in wanted:  # The list grows as imports are found.
        file = f"{module}.py"
        if file in files:
            continue
        path = _file(name, file) if module.isidentifier() else None
        if not path:
            raise BadInputError(f"{name} names its own code, and lacks {file}.", "Put all of its files in one folder.")
        files[file] = Path(path).read_text("utf-8-sig")
        wanted += _RELATIVE_IMPORT.findall(files[file])
    return json.dumps(files, sort_keys=True).encode()


def _file(name: str, file: str) -> str | None:
    if not name.startswith("/"):
        return hub_file(name, file)
    path = f"{name}/{file}"
    return path if os.path.isfile(path) else None


def read_json(name: str, file: str) -> dict[str, Any] | None:
    path = _file(name, file)
    if not path:
        return None
    try:
        with open(path, "rb") as opened:
            return dict(json.load(opened))
    except (ValueError, TypeError) as error:
        raise BadInputError(f"{file} of {name} is not valid JSON: {error}", "Download or copy it again.") from None


def weight_files(name: str) -> list[str]:
    """Returns the local paths of a model's weights, which are downloaded if need be."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        path = _file(name, single)
        if path:
            return [path]
        index = read_json(name, f"{single}.index.json")
        if index:
            paths = {shard: _file(name, shard) for shard in sorted(set(index.get("weight_map", {}).values()))}
            missing = [shard for shard, path in paths.items() if not path]
            if missing:
                raise BadInputError(f"{name} lacks {missing[0]}.", "Download or copy all of it.")
            return [path for path in paths.values() if path]
    raise BadInputError(f"{name} holds no model.safetensors.", "Name a model with its weights.")


def hub_file(repository: str, name: str) -> str | None:
    """The path of a cached copy, or None if the repository has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return str(hf_hub_download(repository, name))
    except Exception as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        response = getattr(error.__cause__, "response", None)
        if offline and getattr(response, "status_code", None) == 404:
            return None  # a mirror's plain 404, without the Hub's own error header
        if offline and try_to_load_from_cache(repository, name) is not None:
            return None  # the cache remembers that there is none
        if not offline and isinstance(error, errors.EntryNotFoundError):
            return None
        raise BadInputError(
            f"{repository} is not a path here, and Hugging Face did not supply it ({type(error).__name__}).",
            "Check the name and the network, and set HF_TOKEN if it is gated. A local folder works too.",
        ) from None
