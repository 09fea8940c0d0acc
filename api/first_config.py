"""Writes a first config."""

import json
import os
import re
from collections.abc import Sequence

from ..core.config.loading import MAX_CONFIG_BYTES, parse_settings, validate
from ..core.errors import BadInputError
from ..data.corpus.listing import find_files
from ..runtime.setup.target import anchored
from ..storage.store import open_store, urls
from .files import write_file
from .training import Path

_TEMPLATE = """\
# Paths are relative to this file. docs/config.md lists every setting.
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
    """Returns where it is. Relative paths start at the working folder, and the default length is one epoch.

    `fast` chooses the recipe that reaches a loss sooner, and that exports as no stock class.
    """
    url = urls.absolute(os.fspath(path))
    home, name = urls.parent(url), urls.basename(url)
    if not name.lower().endswith((".yaml", ".yml")):
        raise BadInputError(f"{url} is not named as a config.", "Give a name that ends in .yaml, and text with --data.")
    sources = [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]
    lengths = {"steps": steps, "tokens": tokens, "epochs": epochs}
    lengths = {unit: value for unit, value in lengths.items() if value is not None} or {"epochs": 1}
    settings = {"run": os.fspath(run or f"{home}/runs/{name.rpartition('.')[0]}"), "data": {"train": sources}}
    settings |= {"tokenizer": tokenizer} if tokenizer else {}
    config = validate(anchored(settings, None) | {"model": {"size": size}, "train": lengths}, "The options")
    paths = [source.path for source in config.data.train]
    if absent := [source for source in paths if not find_files(source)]:
        raise BadInputError(f"No file is at {absent[0]}.", "Give --data a file, folder, glob or URL with your text.")

    def written(value: str) -> str:
        relative = value.removeprefix(f"{home}/")
        return _scalar(f"./{relative}" if relative.startswith("~") else relative)

    [(unit, length)] = lengths.items()
    text = _TEMPLATE.format(
        run=written(config.run),
        data=written(paths[0]) if len(paths) == 1 else f"[{', '.join(map(written, paths))}]",
        tokenizer=written(choice)
        if isinstance(choice := config.tokenizer, str)
        else f"{{vocab_size: {choice.vocab_size}}}",
        size=size,
        recipe=_FAST_RECIPE if fast else "",
        unit=unit,
        length=length,
    )
    existing = open_store(home).read(name, 0, MAX_CONFIG_BYTES)
    if existing == text.encode():
        return url
    if existing is not None and not force:
        raise BadInputError(f"{url} exists.", "Give another name, or replace it with --force.")
    write_file(url, text.encode())
    return url


def _scalar(text: str) -> str:
    """Quoted, unless YAML reads it back as it is."""
    plain = re.fullmatch(r"[\w/][\w/.*:-]*\w", text) and parse_settings(f"a: [{text}]", "A path")["a"] == [text]
    return text if plain else json.dumps(text, ensure_ascii=False)
