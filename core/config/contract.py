"""The contract: the settings that determine a run's result."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import BadInputError
from ..presets import batch_for, round_up
from .schema import Config

CONTRACT_SECTIONS = ("seed", "data", "tokenizer", "model", "init_from", "train")

# Saved weights and optimizer state would no longer fit, or would mean something else.
FIXED_MODEL_KEYS = (
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "head_dim",
    "ffn",
    "vocab_size",
    "qk_norm",
    "tie_embeddings",
    "attention_gate",
    "short_conv",
    "value_embeddings",
    "factory",
)
_FIXED = {"tokenizer", "init_from", "data.store", "data.bos", "data.offset_tokens", "train.optimizer.name"}
_FIXED |= {f"model.{key}" for key in FIXED_MODEL_KEYS}


class Difference(NamedTuple):
    key: str
    change: str

    def __str__(self) -> str:
        return f"{self.key}: {self.change}"

    @property
    def amendable(self) -> bool:
        return self.key not in _FIXED and not self.key.startswith("model.transformers")


def differences(stored: Config, wanted: Config) -> list[Difference]:
    """Differing settings. The corpus and the tokenizer are compared by content, not here by name."""
    before, after = dict(_terms(stored)), dict(_terms(wanted))
    return [
        Difference(key, f"{json.dumps(before.get(key))} -> {json.dumps(after.get(key))}")
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _terms(config: Config) -> Iterator[tuple[str, Any]]:
    yield "seed", config.seed
    yield "data.validation", "sources" if config.data.validation_sources else config.data.validation_share
    yield "data.train.weight", config.data.weights
    yield "data.offset_tokens", config.data.offset_tokens
    yield "data.isolate_documents", config.data.isolates
    yield "data.deduplicate", config.data.deduplicate
    yield "data.packing", config.data.packing
    yield "data.bos", config.data.bos
    yield from flatten(config.model.model_dump(mode="json", exclude={"size", "factory"}), "model")
    yield "model.factory", config.model.factory and config.model.factory.rpartition(":")[2]  # its file may move
    yield from flatten(config.train.model_dump(mode="json", exclude={"on_divergence"}), "train")


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting with its dotted key."""
    if isinstance(value, dict):
        for name, child in value.items():
            yield from flatten(child, f"{key}.{name}" if key else name)
    else:
        yield key, value


def with_contract(config: Config, source: Config) -> Config:
    sections = {name: getattr(source, name) for name in CONTRACT_SECTIONS}
    sections["train"] = source.train.model_copy(update={"on_divergence": config.train.on_divergence})
    return config.model_copy(update=sections)


def with_batch(config: Config, epoch_tokens: int = 0, epoch_words: int | None = None) -> Config:
    """Resolves `batch_tokens: auto`. A run that is counted in steps gets the batch of a long one."""
    if (train := config.train).batch_tokens != "auto":
        return config
    epochs = train.words / epoch_words if train.words and epoch_words else train.epochs
    batch = batch_for(config.model.hidden, train.tokens or (epochs and epochs * epoch_tokens))
    train = train.model_copy(update={"batch_tokens": round_up(batch, math.lcm(*train.seq_lens))})
    return config.model_copy(update={"train": train})


def resolve(config: Config, *, vocabulary: int, total_steps: int) -> Config:
    """Fills in the defaults that depend on the data, so that the stored contract leaves nothing open."""
    vocab_size = config.model.vocab_size or round_up(vocabulary, 64)
    require_vocabulary_fits(config, vocabulary)
    schedule = config.train.schedule
    if schedule.warmup_steps is None and schedule.warmup_ratio is None:
        schedule = schedule.model_copy(update={"warmup_steps": min(1000, total_steps // 50)})
    return config.model_copy(
        update={
            "model": config.model.model_copy(update={"vocab_size": vocab_size}),
            "train": config.train.model_copy(update={"schedule": schedule}),
        }
    )


def require_vocabulary_fits(config: Config, vocabulary: int) -> None:
    if config.model.vocab_size is not None and config.model.vocab_size < vocabulary:
        raise BadInputError(
            f"model.vocab_size is {config.model.vocab_size:,}, but the tokenizer has {vocabulary:,} ids.",
            "Raise model.vocab_size, or leave it out.",
        )
