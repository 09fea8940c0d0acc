"""Writes a first config, with a comment on each setting.

The text comes from a template, since a YAML dump has no comments. The options are validated as a config before
anything is written. Paths inside the config's folder are written as relative ones, so that the folder can be moved.
"""

import json
import os
import re
from collections.abc import Sequence

from ..core.config import Config
from ..core.config.loading import MAX_CONFIG_BYTES, parse_settings, validate
from ..core.errors import BadInputError
from ..data.corpus.listing import find_files
from ..runtime.setup.target import anchored
from ..storage.store import open_store, urls
from .files import write_file
from .training import Path

_TEMPLATE = """\
# Paths are relative to this file. docs/reference/config.md lists every setting.
run: {run}  # a folder, or s3://bucket/prefix for a run that outlives its machine
data:
  train: {data}  # a file, folder, glob or URL, or a list of them
  validation: 0.01  # the share to hold out, or sources of its own
tokenizer: {tokenizer}  # a Hugging Face name, a tokenizer.json, bytes, or {{vocab_size: N}} to train one
model:
  size: {size}  # nano, micro, small, base, large or xl
{recipe}train:
  {unit}: {length}  # one of steps, tokens and epochs
  seq_len: auto  # tokens in a training sequence; auto suits the model, and fits conversations
  batch_tokens: auto  # in each step, over all devices; auto suits the model and the length
chunk:
  minutes: auto  # the most work that a kill can cost; auto weighs that against the cost of saving
evaluate:
  prompts: []  # each evaluation continues these, as in ["Once upon a time"]
"""
_FAST_RECIPE = """\
  # These two reach a loss sooner. The export then needs trust_remote_code in transformers, and has no GGUF.
  short_conv: true
  value_embeddings: true  # adds a table to each block, so it takes more memory
"""


def init(
    path: Path = "config.yaml",
    *,
    data: Path | Sequence[Path],
    run: Path | None = None,
    size: str = "nano",
    tokenizer: str | None = None,
    steps: int | str | None = None,
    tokens: int | str | None = None,
    epochs: float | None = None,
    fast: bool = False,
    force: bool = False,
) -> str:
    """Writes a config, and returns its URL. Relative paths start at the working folder.

    The default length is one epoch. `fast` chooses the recipe that reaches a loss sooner, and whose export is no stock
    class of transformers.
    """
    url = urls.absolute(os.fspath(path))
    home = urls.parent(url)
    name = urls.basename(url)
    if not name.lower().endswith((".yaml", ".yml")):
        raise BadInputError(f"{url} is not named as a config.", "Give a name that ends in .yaml, and text with --data.")
    sources = [data] if isinstance(data, str | os.PathLike) else data
    stem = name.rpartition(".")[0]
    settings = {"run": os.fspath(run or f"{home}/runs/{stem}"), "data": {"train": [os.fspath(it) for it in sources]}}
    if tokenizer:
        settings["tokenizer"] = tokenizer
    lengths = {"steps": steps, "tokens": tokens, "epochs": epochs}
    lengths = {unit: value for unit, value in lengths.items() if value is not None} or {"epochs": 1}
    config = validate(anchored(settings, None) | {"model": {"size": size}, "train": lengths}, "The options")
    for source in config.data.train:
        if not find_files(source.path):
            raise BadInputError(
                f"No file is at {source.path}.", "Give --data a file, folder, glob or URL with your text."
            )

    [(unit, length)] = lengths.items()  # The validation has refused more than one.
    recipe = _FAST_RECIPE if fast else ""
    text = _TEMPLATE.format(**_paths_as_yaml(config, home), size=size, recipe=recipe, unit=unit, length=length)
    existing = open_store(home).read(name, 0, MAX_CONFIG_BYTES)
    if existing == text.encode():
        return url
    if existing is not None and not force:
        raise BadInputError(f"{url} exists.", "Give another name, or replace it with --force.")
    write_file(url, text.encode())
    return url


def _paths_as_yaml(config: Config, home: str) -> dict[str, str]:
    """Returns the template's fields that may hold a path. `home` is the folder of the config file."""
    paths = [_path_as_yaml(source.path, home) for source in config.data.train]
    data = paths[0] if len(paths) == 1 else f"[{', '.join(paths)}]"
    if isinstance(config.tokenizer, str):
        tokenizer = _path_as_yaml(config.tokenizer, home)
    else:
        tokenizer = f"{{vocab_size: {config.tokenizer.vocab_size}}}"
    return {"run": _path_as_yaml(config.run, home), "data": data, "tokenizer": tokenizer}


def _path_as_yaml(path: str, home: str) -> str:
    """Quotes the path, unless YAML reads it back as it is."""
    text = path.removeprefix(f"{home}/")
    if text.startswith("~"):
        text = f"./{text}"  # Otherwise it would be read as a home folder.
    is_plain = re.fullmatch(r"[\w/][\w/.*:-]*\w", text) and parse_settings(f"a: [{text}]", "A path")["a"] == [text]
    return text if is_plain else json.dumps(text, ensure_ascii=False)
