"""Writes a checkpoint as a Hugging Face folder."""

import base64
import json
import os
import pathlib
import tempfile
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from ..core.errors import BadInputError
from ..core.records import Record
from ..storage.run.reader import open_checkpoint
from ..storage.store import urls
from ..tasks.setup.target import run_of
from .model_card import model_card
from .training import Path

if TYPE_CHECKING:
    from torch import Tensor

    from ..storage.tokenizer.tokenizer import Tokenizer

SHARD_BYTES = 2 * 10**9


class Export(Record):
    folder: str
    step: int
    files: list[str]


def export(
    checkpoint: Path, folder: Path, *, raw: bool = False, dtype: Literal["float32", "bfloat16", "float16"] = "float32"
) -> Export:
    """The folder appears whole or not at all. `raw` keeps our own names, and works for any network."""
    import torch

    from ..model.network.build import network_class

    target = _empty_place(os.fspath(folder))
    with open_checkpoint(os.fspath(checkpoint), run_of) as opened:
        manifest, model, tokenizer = opened.manifest, opened.manifest.config.model, opened.tokenizer()
        context = max(manifest.config.train.seq_lens)
        tensors: Iterable[tuple[str, Tensor]] = ((name, torch.from_numpy(array)) for name, array in opened.weights())
        evaluation = None if opened.reference.average else opened.checkpoint.evaluation
        card = model_card(target.name, manifest, evaluation, opened.run.origins, raw=raw)
        texts: dict[str, Any] = {"README.md": card}
        texts |= _tokenizer_files(tokenizer, context, raw=raw) if tokenizer else {}
        if raw:
            texts["milepost.json"] = model.model_dump(mode="json")
            texts |= {"network.py": source} if (source := opened.network_source()) else {}
        else:
            end = tokenizer.end_of_text if tokenizer else None
            texts["config.json"], tensors = network_class(model).to_transformers(
                model, tensors, context=context, end_of_text=end, dtype=dtype
            )
            texts["generation_config.json"] = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
        typed = ((name, each.to(getattr(torch, dtype)) if each.is_floating_point() else each) for name, each in tensors)
        _publish(target, typed, texts)
    return Export(folder=str(target), step=manifest.step, files=sorted(os.listdir(target)))


def _empty_place(folder: str) -> pathlib.Path:
    target = pathlib.Path(url := urls.absolute(folder))
    if not urls.is_local(url) or target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise BadInputError(f"Cannot export to {url}.", "Give a new or empty folder on this machine.")
    return target


def _publish(target: pathlib.Path, tensors: Iterable[tuple[str, "Tensor"]], texts: dict[str, Any]) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
            (staged := pathlib.Path(scratch, "export")).mkdir()
            for name, content in (texts | _write_weights(staged, tensors)).items():
                text = content if isinstance(content, str | bytes) else json.dumps(content, indent=2) + "\n"
                (staged / name).write_bytes(text.encode() if isinstance(text, str) else text)
            staged.rename(target)
    except OSError as error:
        raise BadInputError(
            f"Cannot write {target}: {error.strerror}.", "Check its permissions and free space."
        ) from None


def _write_weights(folder: pathlib.Path, tensors: Iterable[tuple[str, "Tensor"]]) -> dict[str, Any]:
    """Returns the index, if there are several files."""
    from safetensors.torch import save_file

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


def _tokenizer_files(tokenizer: "Tokenizer", context: int, *, raw: bool) -> dict[str, Any]:
    """Set up to give our ids: no token is added at the start."""
    from ..storage.tokenizer.chat import PLAIN_TEMPLATE
    from ..storage.tokenizer.conversion import sentencepiece_as_json

    record = tokenizer.record
    end = next(name for name, token in tokenizer.special_tokens.items() if token == tokenizer.end_of_text)
    settings = {
        "bos_token": record.begin_of_text or end,
        "eos_token": end,
        "pad_token": end,
        "add_bos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "chat_template": record.chat_template or PLAIN_TEMPLATE,
    }
    definition = record.definition
    if record.kind == "sentencepiece":
        if raw:
            return {"tokenizer.model": base64.b64decode(definition)}
        definition = sentencepiece_as_json(base64.b64decode(definition))
    return {
        "tokenizer.json": json.dumps(json.loads(definition) | {"post_processor": None}, ensure_ascii=False),
        "tokenizer_config.json": settings | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
