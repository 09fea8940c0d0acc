"""Decides which network runs a Hugging Face `config.json`, and edits such configs.

The built-in network is used where it computes the same as the config describes. Any other causal language model is
run by transformers, which is an optional dependency and is imported only then.
"""

from collections.abc import Mapping
from typing import Any

from ...core.errors import BadInputError, missing_extra
from .hf_config import NotImplementedHereError, model_settings

_MAIN_SIZES = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads"}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens")


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", purpose) from None
    transformers.logging.disable_progress_bar()  # Its bars would break into ours, and into a log.
    return transformers


def settings_for(config: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Returns the `model` section for a `config.json`. `origin` names the model in errors."""
    try:
        return model_settings(config, origin)
    except NotImplementedHereError as error:
        transformers = import_transformers(f"{origin}, which uses {error.settings},")
    if has_own_code(config):
        sizes = dict(config)
    else:
        parsed = _parse_config(transformers, config, origin).get_text_config()
        sizes = {name: getattr(parsed, name, None) for name in (*_MAIN_SIZES.values(), "vocab_size")}
    if not sizes.get("vocab_size"):
        raise BadInputError(f"The config of {origin} lacks vocab_size.", "Use a complete config.json.")
    # The sizes only choose defaults, such as the batch's. The network is built from the config itself.
    settings = {ours: sizes[theirs] for ours, theirs in _MAIN_SIZES.items() if isinstance(sizes.get(theirs), int)}
    return settings | {"vocab_size": sizes["vocab_size"], "transformers": dict(config)}


def has_own_code(config: Mapping[str, Any]) -> bool:
    """Whether the model needs its own code. Many name some in `auto_map` though transformers now has their class."""
    if "AutoModelForCausalLM" not in (config.get("auto_map") or ()):
        return False
    return config.get("model_type") not in import_transformers("A model with its own code").CONFIG_MAPPING


def with_text_settings(config: Mapping[str, Any], **settings: Any) -> dict[str, Any]:
    """Changes settings of the language model. A multimodal config has them in `text_config`, and may repeat some."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return dict(config) | settings
    repeated = {key: value for key, value in settings.items() if key in config}
    return dict(config) | repeated | {"text_config": text | settings}


def with_vocabulary(config: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """Returns the config of the same model with only the first `vocabulary` ids."""
    config = with_ids_below(with_text_settings(config, vocab_size=vocabulary), vocabulary)
    if not has_own_code(config):
        # The embedding must have a row for the padding id, also where that is the family's default.
        parsed = _parse_config(import_transformers("This model"), config, "the model").get_text_config()
        if (getattr(parsed, "pad_token_id", None) or 0) >= vocabulary:
            return with_text_settings(config, pad_token_id=None)
    return config


def with_ids_below(settings: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """Removes the token ids from `vocabulary` up from a config or a generation config."""
    result = dict(settings)
    for key in _TOKEN_IDS:
        ids = settings.get(key)
        if isinstance(ids, list):
            result[key] = [token for token in ids if token < vocabulary] or None
        elif isinstance(ids, int) and ids >= vocabulary:
            result[key] = None
    text = settings.get("text_config")
    if isinstance(text, dict):
        result["text_config"] = with_ids_below(text, vocabulary)
    return result


def _parse_config(transformers: Any, config: Mapping[str, Any], origin: str) -> Any:
    """Returns transformers' config object, and refuses a model that cannot be trained as a causal one."""
    family = config.get("model_type")
    if family not in transformers.CONFIG_MAPPING:
        raise BadInputError(
            f"{origin} has model_type={family!r}, which transformers {transformers.__version__} does not know.",
            "Upgrade transformers, or bring the network as a model.factory.",
        )
    try:
        parsed = transformers.CONFIG_MAPPING[family].from_dict(dict(config))
    except Exception as error:  # Each family has checks of its own.
        raise BadInputError(f"transformers refuses the config of {origin}: {error}", "Correct config.json.") from None
    is_encoder = any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ())
    if type(parsed) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or parsed.is_encoder_decoder or is_encoder:
        raise BadInputError(f"{origin} is a {family} model, and no causal language model.", "Name one that is.")
    if config.get("quantization_config"):
        raise BadInputError(f"{origin} is quantized, so its weights cannot be trained.", "Name the unquantized model.")
    return parsed
