"""Translates between the built-in network's weights and those of transformers.

We fuse the query, key and value projections into one matrix, and likewise the gate and up projections. So one of our
weights is one or more of theirs, concatenated by rows. `counterparts` has that mapping, and both directions use it.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from ...core.config import Model
from ...core.errors import BadInputError
from .transformer import Transformer

_IN_A_BLOCK = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": ("self_attn.o_proj",),
    "attention.q_norm": ("self_attn.q_norm",),
    "attention.k_norm": ("self_attn.k_norm",),
    "ffn.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "ffn.down": ("mlp.down_proj",),
    "attention_norm": ("input_layernorm",),
    "ffn_norm": ("post_attention_layernorm",),
    "attention_conv": ("attention_conv",),
    "ffn_conv": ("ffn_conv",),
}


def counterparts(model: Model) -> dict[str, dict[str, torch.Size]]:
    """Maps each of our weights to the names and shapes of its parts in transformers.

    The order is that of `parameters()` there, by which an imported optimizer's state is matched to the weights.
    """
    names: dict[str, tuple[str, ...]] = {"embedding": ("model.embed_tokens",)}
    for layer in range(model.layers):
        names[f"blocks.{layer}.embedding_mix"] = (f"model.layers.{layer}.embedding_mix",)
        for ours, theirs in _IN_A_BLOCK.items():
            names[f"blocks.{layer}.{ours}"] = tuple(f"model.layers.{layer}.{name}" for name in theirs)
        names[f"value_embeddings.{layer}"] = (f"model.layers.{layer}.value_embedding",)
    names |= {"norm": ("model.norm",), "head": ("lm_head",)}

    network = Transformer.empty(model, "meta")
    weights = dict(network.named_parameters())
    result = {}
    for ours, theirs in names.items():
        suffix = "" if ours in weights else ".weight"  # `embedding_mix` is a parameter, and the others are modules.
        name = ours + suffix
        if name not in weights:  # These settings leave it out.
            continue
        weight = weights[name]
        parts = weight.split(network.matrix_parts(name) or len(weight))
        result[name] = {their_name + suffix: part.shape for their_name, part in zip(theirs, parts, strict=True)}
    return result


def to_ours(tensors: Mapping[str, Tensor], model: Model, origin: str) -> Iterator[tuple[str, Tensor]]:
    """Checks every name and shape before it yields anything."""
    pairs = counterparts(model)
    shapes = {name: shape for theirs in pairs.values() for name, shape in theirs.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if model.tie_embeddings and "lm_head.weight" in tensors:
        # A file may hold the tied weight under either name, or under both.
        head = tensors.pop("lm_head.weight")
        embedding = tensors.setdefault("model.embed_tokens.weight", head)
        if not torch.equal(embedding, head):
            raise BadInputError(f"{origin} has a head of its own.", "Set model.tie_embeddings to false.")
    for name in shapes | tensors:
        found = list(tensors[name].shape) if name in tensors else "absent"
        wanted = list(shapes[name]) if name in shapes else "absent"
        if found != wanted:
            raise BadInputError(
                f"{name} is {found} in {origin}, and the model's settings make it {wanted}.",
                "Leave the model's shape out of the config, so that it is taken from the source.",
            )
    return ((ours, torch.cat([tensors[name] for name in theirs]).float()) for ours, theirs in pairs.items())


def to_theirs(tensors: Iterable[tuple[str, Tensor]], model: Model) -> Iterator[tuple[str, Tensor]]:
    pairs = counterparts(model)
    for name, tensor in tensors:
        parts = pairs[name]
        rows = [shape[0] for shape in parts.values()]
        yield from zip(parts, tensor.split(rows), strict=True)
