"""Translates between our model settings and a `config.json` of Llama, Qwen3 or our own family. This needs no torch."""

from collections.abc import Mapping
from typing import Any

from ...core.config import Model
from ...core.config.model import BEYOND_LLAMA
from ...core.errors import BadInputError

OWN_FAMILY, OWN_MODULE = "milepost", "modeling_milepost"

_FAMILIES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM", OWN_FAMILY: "MilepostForCausalLM"}
_OWN_OPTIONS = ("short_conv", "value_embeddings")
_OWN_KEYS = ("qk_norm", *_OWN_OPTIONS)
_OWN_CLASSES = {"AutoConfig": "MilepostConfig", "AutoModelForCausalLM": _FAMILIES[OWN_FAMILY]}
_SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab_size": "vocab_size",
}
_TRANSLATED = {*_SIZES.values(), "model_type", "num_key_value_heads", "head_dim", "rms_norm_eps", "rope_theta"}
_TRANSLATED |= {"rope_scaling", "rope_parameters", "tie_word_embeddings", "max_position_embeddings"}
# These have no effect on what the network computes. A sliding window counts only with `use_sliding_window`.
_IRRELEVANT = {"architectures", "dtype", "torch_dtype", "initializer_range", "use_cache", "is_llama_config"}
_IRRELEVANT |= {"pretraining_tp", "max_window_layers", "sliding_window", "transformers.js_config", "unsloth_fixed"}
_IMPLEMENTED_VALUES = {"hidden_act": "silu", "partial_rotary_factor": 1.0}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class NotImplementedHereError(BadInputError):
    """Our own network has no equivalent of some settings."""

    settings = ""


def model_settings(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Whatever we do not implement is refused by name, unless it is switched off."""
    if (family := config.get("model_type")) not in _FAMILIES:
        raise _unsupported(origin, [f"model_type={family!r}"])
    if missing := [key for key in _SIZES.values() if key not in config]:
        raise BadInputError(f"The config of {origin} lacks {', '.join(missing)}.", "Use a complete config.json.")
    own: dict[str, bool] = {}
    if family == OWN_FAMILY:
        own = {key: bool(config.get(key)) for key in _OWN_KEYS}
        config = {key: value for key, value in config.items() if key not in (*_OWN_KEYS, "auto_map")}
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    old_name = rope.pop("type", "default")
    rope_type, theta = rope.pop("rope_type", old_name), rope.pop("rope_theta")
    scaling = {key: rope.pop(key) for key in _LLAMA3_ROPE if key in rope} if rope_type == "llama3" else None

    refused = [f"rope_type={rope_type!r}"] * (rope_type not in ("default", "llama3"))
    refused += [f"{key}={value!r:.60}" for key, value in (*config.items(), *rope.items()) if _matters(key, value)]
    if refused:
        raise _unsupported(origin, refused)
    settings = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    head_dim = config.get("head_dim") or (None if family == "llama" else 128)
    return settings | {
        "kv_heads": config.get("num_key_value_heads") or settings["heads"],
        "head_dim": None if head_dim and head_dim * settings["heads"] == settings["hidden"] else head_dim,
        "qk_norm": family == "qwen3",
        "tie_embeddings": bool(config.get("tie_word_embeddings")),
        "norm_eps": config.get("rms_norm_eps", 1e-6),
        "rope_theta": theta,
        "rope_scaling": scaling,
        **own,
    }


def _matters(key: str, value: Any) -> bool:
    if key in _TRANSLATED or key in _IRRELEVANT or key.startswith("_") or key.endswith(("_token_id", "_version")):
        return False
    if key == "layer_types":
        return set(value or ()) - {"full_attention"} != set()
    return bool(value) and value != _IMPLEMENTED_VALUES.get(key)


def _unsupported(origin: str, settings: list[str]) -> NotImplementedHereError:
    error = NotImplementedHereError(
        f"{origin} uses what Milepost's network does not implement: {', '.join(settings)}.",
        "An import reads the Llama and Qwen3 families. `init_from` takes the weights of any other.",
    )
    error.settings = ", ".join(settings)
    return error


def no_equivalent(keys: list[str]) -> BadInputError:
    return BadInputError(
        f"{', '.join(f'model.{key}' for key in keys)} has no equivalent in transformers' Llama or Qwen3.",
        "Write the plain weights with --raw.",
    )


def config_json(model: Model, *, context: int, end_of_text: int | None, dtype: str) -> dict[str, Any]:
    if ours_alone := [key for key in BEYOND_LLAMA if getattr(model, key) and key not in _OWN_OPTIONS]:
        raise no_equivalent(ours_alone)
    family = "qwen3" if model.qk_norm else "llama"
    own: dict[str, Any] = {}
    if any(getattr(model, key) for key in _OWN_OPTIONS):
        family, own = OWN_FAMILY, {key: getattr(model, key) for key in _OWN_KEYS}
        own["auto_map"] = {auto: f"{OWN_MODULE}.{name}" for auto, name in _OWN_CLASSES.items()}
    scaling = model.rope_scaling and {"rope_type": "llama3", **model.rope_scaling.model_dump()}
    stretched = (
        int(model.rope_scaling.original_max_position_embeddings * model.rope_scaling.factor)
        if model.rope_scaling
        else 0
    )
    return {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()} | {
        "architectures": [_FAMILIES[family]],
        "model_type": family,
        **own,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "tie_word_embeddings": model.tie_embeddings,
        "max_position_embeddings": max(context, stretched),
        # transformers 4 reads the first two, and would silently use a theta of 10,000. Version 5 reads the third.
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta} | (scaling or {}),
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
        "torch_dtype": dtype,
        "dtype": dtype,
    }


def changed_from(source: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """Returns the `config.json` that the model came with, and in it only the changes of our own settings."""
    before, after = (
        config_json(each, context=0, end_of_text=None, dtype="")
        for each in (Model.model_validate(model_settings(source, "The source")), model)
    )
    changes = {key: value for key, value in after.items() if value != before[key] and key != "max_position_embeddings"}
    return dict(source) | changes | ({"rope_theta": after["rope_theta"]} if "rope_parameters" in changes else {})
