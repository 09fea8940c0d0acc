"""Writes a first config, with a comment on each setting.

The text comes from a template, since a YAML dump has no comments. The options are validated as a config before
anything is written. Paths inside the config's folder are written as relative ones, so that the folder can be moved.
With a budget, the size and the length are chosen, and budget_config.py explains them.
"""

import json
import logging
import os
import re
from collections.abc import Sequence

from ..core.cards import Prices
from ..core.config import Config, Data
from ..core.config.loading import MAX_CONFIG_BYTES, parse_settings, validate, validate_part
from ..core.errors import BadInputError
from ..data.corpus.listing import find_files
from ..runtime.setup.target import anchored
from ..storage.store import open_store, urls
from .budget_config import budget_fields, open_budget
from .files import write_file
from .training import Path

log = logging.getLogger(__name__)

_TEMPLATE = """\
{explanation}# Paths are relative to this file. docs/reference/config.md lists every setting.
run: {run}  # a folder, or s3://bucket/prefix for a run that outlives its machine
data:
  train: {data}  # a file, folder, glob or URL, or a list of them
  validation: 0.01  # the share to hold out, or sources of its own
tokenizer: {tokenizer}  # a Hugging Face name, a tokenizer.json, bytes, or {{vocab_size: N}} to train one
model:
{shape}{recipe}train:
  {unit}: {length}  # one of steps, tokens and epochs
  seq_len: auto  # tokens in a training sequence; auto suits the model, and fits conversations
  batch_tokens: {batch}  # in each step, over all devices; auto suits the model and the length
{recover}{limit}{hardware}chunk:
  minutes: auto  # the most work that a kill can cost; auto weighs that against the cost of saving
evaluate:
  prompts: []  # each evaluation continues these, as in ["Once upon a time"]
"""
_STAGED_TEMPLATE = """\
{explanation}\
# Paths are relative to this file. docs/guides/stages.md explains stages, and docs/reference/config.md every setting.
run: {run}  # a folder, or s3://bucket/prefix for a run that outlives its machine
tokenizer: {tokenizer}  # a Hugging Face name, a tokenizer.json, bytes, or {{vocab_size: N}} to train one
model:
{shape}{recipe}train:
{recover}{shared_limit}{hardware}chunk:
  minutes: auto  # the most work that a kill can cost; auto weighs that against the cost of saving
stages:  # each starts from the weights of the one above, and shares the settings outside this list
  - name: pretrain
    data:
      train: {data}  # a file, folder, glob or URL, or a list of them
    train:
      {unit}: {length}  # one of steps, tokens and epochs
{pretrain_more}    evaluate:
      prompts: []  # each evaluation continues these, as in ["Once upon a time"]
  - name: chat
    data:
      train: {chat}  # conversations; only the answers are trained on
    train:
{chat_train}    evaluate:
      prompts: []  # each evaluation answers these, as in ["What is the capital of France?"]
    export: {export}  # a folder, a .gguf file, a bucket's URL or hf://OWNER/NAME, or a list of them
"""
_FAST_RECIPE = """\
  # These two reach a loss sooner. The export then needs trust_remote_code in transformers, and has no GGUF.
  short_conv: true
  value_embeddings: true  # adds a table to each block, so it takes more memory
"""
_RECOVER = "  on_divergence: recover  # if the loss blows up, go back and skip those batches; or stop, or continue\n"
_WITHOUT_A_BUDGET = {
    "explanation": "",
    "batch": "auto",
    "limit": "",
    "shared_limit": "",
    "hardware": "",
    "pretrain_more": "",
    "chat_train": "      epochs: 2\n",
}


class _Default(str):
    """Tells a value that was left out from the same value when it is given."""


DEFAULT_SIZE = _Default("nano")
"""A budget replaces this size, and keeps one that is given."""


def init(
    path: Path = "config.yaml",
    *,
    data: Path | Sequence[Path],
    chat: Path | Sequence[Path] = (),
    run: Path | None = None,
    size: str = DEFAULT_SIZE,
    tokenizer: str | None = None,
    steps: int | str | None = None,
    tokens: int | str | None = None,
    epochs: float | None = None,
    budget: float | str | None = None,
    gpu: str | None = None,
    gpus: int | None = None,
    price: Prices = None,
    sweep: Path | None = None,
    fast: bool = False,
    force: bool = False,
) -> str:
    """Writes a config, and returns its URL. Relative paths start at the working folder.

    The default is `nano`, for one epoch. `fast` chooses the recipe that reaches a loss sooner, and whose export is no
    stock class of transformers. With `chat`, a second stage trains on those conversations, and exports the model.

    A `budget` is money, or a time such as "12h", on `gpus` cards of the kind `gpu`, each at `price` for an hour. The
    size, tokens and batch are then those that should give the lowest loss, by a published law or by that of `sweep`.
    """
    url = urls.absolute(os.fspath(path))
    home = urls.parent(url)
    name = urls.basename(url)
    if not name.lower().endswith((".yaml", ".yml")):
        raise BadInputError(f"{url} is not named as a config.", "Give a name that ends in .yaml, and text with --data.")
    stem = name.rpartition(".")[0]
    settings = {"run": os.fspath(run or f"{home}/runs/{stem}"), "data": {"train": _listed(data)}}
    lengths = {"steps": steps, "tokens": tokens, "epochs": epochs}
    lengths = {unit: value for unit, value in lengths.items() if value is not None}
    spending = open_budget(budget, gpu, gpus, price, sweep, given_length=next(iter(lengths), None))
    if tokenizer:
        settings["tokenizer"] = tokenizer
    settings = anchored(settings, None)
    if spending:
        settings = spending.with_tokenizer(settings)
    lengths = lengths or {"epochs": 1}
    config = validate(settings | {"model": {"size": str(size)}, "train": lengths}, "The options")
    _require_files(config.data, "--data", "your text")
    conversations = _conversations(_listed(chat)) if chat else None

    [(unit, length)] = lengths.items()  # The validation has refused more than one.
    fields = _WITHOUT_A_BUDGET | {"unit": unit, "length": str(length), "recipe": _FAST_RECIPE if fast else ""}
    fields["recover"] = _RECOVER
    fields["shape"] = f"  size: {config.model.size}  # nano, micro, small, base, large or xl\n"
    explanation: list[str] = []
    if spending:
        given_size = None if size is DEFAULT_SIZE else size
        chosen = budget_fields(spending, settings, conversations, size=given_size, fast=fast)
        fields |= chosen.fields
        explanation = chosen.explanation
        config = validate(settings | {"model": chosen.model, "train": lengths}, "The options")  # For its tokenizer.
    fields |= _paths_as_yaml(config, home)
    if conversations:
        export = _path_as_yaml(f"models/{stem}", home)
        text = _STAGED_TEMPLATE.format(**fields, chat=_sources_as_yaml(conversations, home), export=export)
    else:
        text = _TEMPLATE.format(**fields)
    existing = open_store(home).read(name, 0, MAX_CONFIG_BYTES)
    if existing != text.encode():
        if existing is not None and not force:
            raise BadInputError(f"{url} exists.", "Give another name, or replace it with --force.")
        write_file(url, text.encode())
    for sentence in explanation:
        log.info("%s", sentence)
    return url


def _listed(paths: Path | Sequence[Path]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def _require_files(data: Data, option: str, content: str) -> None:
    for source in data.train:
        if not find_files(source.path):
            raise BadInputError(
                f"No file is at {source.path}.", f"Give {option} a file, folder, glob or URL with {content}."
            )


def _conversations(paths: list[str]) -> Data:
    from ..runtime.setup.conversations import sources_hold_conversations

    data = validate_part(Data, anchored({"data": {"train": paths}}, None)["data"], "--chat")
    _require_files(data, "--chat", "conversations")
    if not sources_hold_conversations(data):
        raise BadInputError(
            f"{', '.join(paths)} holds plain text, and no conversations.",
            "Give --chat records with `messages`, or with a question and an answer. docs/guides/chat.md has the forms.",
        )
    return data


def _sources_as_yaml(data: Data, home: str) -> str:
    paths = [_path_as_yaml(source.path, home) for source in data.train]
    return paths[0] if len(paths) == 1 else f"[{', '.join(paths)}]"


def _paths_as_yaml(config: Config, home: str) -> dict[str, str]:
    """Returns the template's fields that may hold a path. `home` is the folder of the config file."""
    if isinstance(config.tokenizer, str):
        tokenizer = _path_as_yaml(config.tokenizer, home)
    else:
        settings = config.tokenizer.model_dump(mode="json", exclude_defaults=True)  # A sweep's may have more keys.
        tokenizer = "{" + ", ".join(f"{key}: {json.dumps(value)}" for key, value in settings.items()) + "}"
    return {"run": _path_as_yaml(config.run, home), "data": _sources_as_yaml(config.data, home), "tokenizer": tokenizer}


def _path_as_yaml(path: str, home: str) -> str:
    """Quotes the path, unless YAML reads it back as it is."""
    text = path.removeprefix(f"{home}/")
    if text.startswith("~"):
        text = f"./{text}"  # Otherwise it would be read as a home folder.
    is_plain = re.fullmatch(r"[\w/][\w/.*:-]*\w", text) and parse_settings(f"a: [{text}]", "A path")["a"] == [text]
    return text if is_plain else json.dumps(text, ensure_ascii=False)
