"""Writes the built-in network as a GGUF file, for llama.cpp and Ollama.

The file declares llama.cpp's `llama` architecture, or `qwen3` if queries and keys are normalized. A network with a
setting that those lack is refused, since llama.cpp would compute something else. The optional `gguf` package writes the
container and quantizes the weights.
"""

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
    model = opened.manifest.config.model
    tokenizer = opened.tokenizer()
    _require_equivalent(model)
    if not tokenizer:
        raise BadInputError("A GGUF file needs a tokenizer, and this run has none.", "Export to a folder instead.")
    try:
        import gguf
    except ImportError:
        raise missing_extra("gguf", "A GGUF file") from None
    usage = usage_of(opened, opened.source_files(), tokenizer)
    architecture = "qwen3" if model.qk_norm else "llama"
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    writer.add_name(path.stem)
    file_type = "ALL_F32" if dtype == "float32" else f"MOSTLY_{_TYPES[dtype]}"
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model, usage.context)
    add_vocabulary(writer, tokenizer, usage)
    if is_chat_model(opened):  # Ollama wraps every prompt in a template that it finds, which spoils a base model's.
        writer.add_chat_template(template_of(tokenizer))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], model.layers)
    for name, array in _arrays(opened, tokenizer.vocabulary):
        kind = gguf.GGMLQuantizationType[_TYPES[dtype] if array.ndim > 1 else "F32"]
        block_size, _ = gguf.GGML_QUANT_SIZES[kind]
        if array.shape[-1] % block_size:  # A row can be quantized only in whole blocks.
            kind = gguf.GGMLQuantizationType.F16
        gguf_name = names.get_name(name, try_suffixes=(".weight",)) or name
        writer.add_tensor(gguf_name, gguf.quantize(array, kind), raw_dtype=kind)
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
    unsupported = [key for key in ("factory", *BEYOND_LLAMA) if getattr(model, key)]
    if model.rope_scaling and model.qk_norm:
        unsupported.append("rope_scaling with model.qk_norm")
    if unsupported:
        raise BadInputError(
            f"model.{unsupported[0]} has no equivalent in llama.cpp's Llama or Qwen3.",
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
    _, theirs = BuiltInNetwork.to_transformers(model, ours, context=1, end_of_text=None, dtype="float32")
    for name, tensor in theirs:
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensor = tensor[:vocabulary]  # The rows that pad it stand for no token.
        if name.endswith(("q_proj.weight", "k_proj.weight")) and not model.qk_norm:
            # llama.cpp's Llama rotates neighbouring channels, where we pair each with the one half a head away.
            tensor = tensor.unflatten(0, (-1, 2, model.head_width // 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor.contiguous().numpy()
    if model.rope_scaling:
        # llama.cpp takes the scaling as a divisor for each frequency.
        unscaled = rope_frequencies(model.model_copy(update={"rope_scaling": None}), torch.device("cpu"))
        yield "rope_freqs.weight", (unscaled / rope_frequencies(model, torch.device("cpu"))).numpy()
