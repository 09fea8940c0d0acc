"""Writes our own network as a GGUF file, in llama.cpp's `llama` or `qwen3` architecture."""

import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.config import Model
from ...core.config.model import BEYOND_LLAMA
from ...core.errors import BadInputError, missing_extra
from ...data.tokenizer.templates import template_of
from ...model.network.attention import rope_frequencies
from ...model.network.builtin import BuiltInNetwork
from ...runtime.checkpoint_reader import OpenedCheckpoint, is_chat_model, usage_of
from .gguf_vocabulary import add_vocabulary

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


def write_gguf(opened: OpenedCheckpoint, path: pathlib.Path, dtype: str) -> None:
    model, tokenizer = opened.manifest.config.model, opened.tokenizer()
    _require_equivalent(model)
    if not tokenizer:
        raise BadInputError("A GGUF file needs a tokenizer, and this run has none.", "Export to a folder instead.")
    try:
        import gguf
    except ImportError:
        raise missing_extra("gguf", "A GGUF file") from None
    usage, architecture = usage_of(opened, opened.source_files(), tokenizer), "qwen3" if model.qk_norm else "llama"
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[f"{'ALL' if dtype == 'float32' else 'MOSTLY'}_{_TYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model, usage.context)
    add_vocabulary(writer, tokenizer, usage)
    if is_chat_model(opened):  # Ollama wraps every prompt in a template that it finds, which spoils a base model's.
        writer.add_chat_template(template_of(tokenizer))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.layers)
    for name, array in _arrays(opened, tokenizer.vocabulary):
        kind = gguf.GGMLQuantizationType[_TYPES[dtype] if array.ndim > 1 else "F32"]
        if array.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:  # Its rows are no whole number of blocks.
            kind = gguf.GGMLQuantizationType.F16
        writer.add_tensor(names.get_name(name, (".weight",)) or name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _require_equivalent(model: Model) -> None:
    if model.transformers:
        raise BadInputError(
            "Milepost writes GGUF only for its own network, and this is a model of transformers.",
            "Export it to a folder, and run llama.cpp's converter on that: convert_hf_to_gguf.py FOLDER",
        )
    ours_alone = [key for key in ("factory", *BEYOND_LLAMA) if getattr(model, key)]
    if ours_alone := ours_alone + ["rope_scaling with model.qk_norm"] * bool(model.rope_scaling and model.qk_norm):
        raise BadInputError(
            f"model.{ours_alone[0]} has no equivalent in llama.cpp's Llama or Qwen3.",
            "Export to a folder instead, with --raw if transformers has no equivalent either.",
        )


def _add_shape(writer: Any, model: Model, context: int) -> None:
    writer.add_context_length(context)
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.ffn)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_width)
    writer.add_value_length(model.head_width)
    writer.add_rope_dimension_count(model.head_width)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_eps)


def _arrays(opened: OpenedCheckpoint, vocabulary: int) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Yields the weights under transformers' names, in the arrangement that llama.cpp expects."""
    model = opened.manifest.config.model
    ours = ((name, torch.from_numpy(array)) for name, array in opened.weights())
    for name, tensor in BuiltInNetwork.to_transformers(model, ours, context=1, end_of_text=None, dtype="float32")[1]:
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = tensor[:vocabulary]  # The rows that pad it stand for no token.
        if name.endswith(("q_proj.weight", "k_proj.weight")) and not model.qk_norm:
            # Its Llama rotates neighbouring channels, where we pair each with the one half a head away.
            tensor = tensor.unflatten(0, (-1, 2, model.head_width // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor.contiguous().numpy()
    if model.rope_scaling:
        unscaled = rope_frequencies(model.model_copy(update={"rope_scaling": None}), torch.device("cpu"))
        yield "rope_freqs.weight", (unscaled / rope_frequencies(model, torch.device("cpu"))).numpy()
