"""Writes a checkpoint as a Hugging Face folder. It keeps all that the model came with and training did not change.

The rows that only pad the vocabulary are left out. They stand for no token, and other programs would sample them.
"""

import json
import pathlib
from collections.abc import Iterable
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...core.config import Model
from ...data.pretrained import SourceFiles
from ...data.tokenizer.tokenizer import Tokenizer
from ...model.network.build import network_class
from ...model.network.hf_architecture import with_ids_below
from ...model.network.hf_config import OWN_FAMILY, OWN_MODULE, changed_from
from ...runtime.checkpoint_reader import OpenedCheckpoint, Usage, usage_of
from ...storage.run.scores import scores_of
from .model_card import model_card
from .tokenizer_files import checked_tokenizer_files, tokenizer_files

SHARD_BYTES = 2 * 10**9

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def write_folder(opened: OpenedCheckpoint, folder: pathlib.Path, dtype: str, *, raw: bool) -> None:
    manifest, model, tokenizer = opened.manifest, opened.manifest.config.model, opened.tokenizer()
    usage = usage_of(opened, source := opened.source_files(), tokenizer)
    tensors: Iterable[tuple[str, Tensor]] = ((name, torch.from_numpy(array)) for name, array in opened.weights())
    evaluation = None if opened.reference.average else opened.checkpoint.evaluation
    scores = {} if opened.reference.average else scores_of(opened.store, [opened.checkpoint])
    texts: dict[str, Any] = {}
    if (code := opened.network_source()) and model.transformers:
        texts |= {pathlib.Path(name).name: text for name, text in json.loads(code).items()}
    elif code:
        texts["network.py"] = code
    if raw:
        texts["milepost.json"] = model.model_dump(mode="json")
    else:
        if tokenizer and tokenizer.vocabulary < (model.vocab_size or 0):
            model, tensors = network_class(model).without_padding(model, tensors, tokenizer.vocabulary)
        end = tokenizer.end_of_text if tokenizer else None
        config, tensors = network_class(model).to_transformers(
            model, tensors, context=usage.context, end_of_text=end, dtype=dtype
        )
        texts["config.json"] = _config(config, model, source, usage, dtype)
        texts["generation_config.json"] = _generation_config(usage, model, tokenizer)
        if config.get("model_type") == OWN_FAMILY and not model.transformers:
            texts[f"{OWN_MODULE}.py"] = pathlib.Path(__file__).with_name(f"{OWN_MODULE}.py").read_bytes()
    tasks, has_code = scores.get(opened.checkpoint.id, {}), any(name.endswith(".py") for name in texts)
    if tokenizer and raw:
        texts |= tokenizer_files(tokenizer, source, usage.context, raw=True)
    elif tokenizer:
        texts |= checked_tokenizer_files(tokenizer, source, usage.context, texts["config.json"])
    padding = range(tokenizer.vocabulary, model.vocab_size or 0) if tokenizer else range(0)
    texts["README.md"] = model_card(
        folder.name, manifest, evaluation, tasks, opened.run.origins, raw=raw, has_code=has_code, padding=padding
    )
    typed = ((name, each.to(getattr(torch, dtype)) if each.is_floating_point() else each) for name, each in tensors)
    folder.mkdir()
    for name, content in (texts | _write_weights(folder, typed)).items():
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2) + "\n"
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)


def _config(ours: dict[str, Any], model: Model, source: SourceFiles, usage: Usage, dtype: str) -> dict[str, Any]:
    """A model that came with a config keeps it, but for what training has changed."""
    published = source.parsed("config.json")
    config = ours if model.transformers or not published else changed_from(published, model)
    if not any(key in published for key in _IDS):
        config |= {
            key: usage.generation[key] for key in _IDS if key in usage.generation and (key in config or published)
        }
    if "max_position_embeddings" in config:
        config["max_position_embeddings"] = max(config["max_position_embeddings"], usage.context)
    config = with_ids_below(config, model.vocab_size or 0)
    return config | dict.fromkeys({"dtype", "torch_dtype"} & config.keys(), dtype)


def _generation_config(usage: Usage, model: Model, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Suppresses the ids without a token that could not be cut off, such as those in a gap of the vocabulary."""
    rows = model.vocab_size or 0
    generation = with_ids_below(usage.generation, rows)
    if tokenizer and (unused := [*tokenizer.gaps, *range(tokenizer.vocabulary, rows)]):
        generation["suppress_tokens"] = sorted({*unused, *(generation.get("suppress_tokens") or ())})
    return generation


def _write_weights(folder: pathlib.Path, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Any]:
    """Returns the index, if there are several files."""
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(waiting, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        if waiting and sum(each.nbytes for each in (*waiting.values(), tensor)) > SHARD_BYTES:
            flush()
        waiting[name] = tensor.clone()  # the parts of a fused weight may not share memory
        total += tensor.nbytes
    flush()
    count = len(shards)
    files = (
        [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        if count > 1
        else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
    return (
        {"model.safetensors.index.json": {"metadata": {"total_size": total}, "weight_map": weight_map}}
        if count > 1
        else {}
    )
