"""Describes a tokenizer to llama.cpp, which knows a few ways to split text, each by a name."""

import json
import re
from typing import Any

from ...core.errors import BadInputError
from ...storage.run.usage import Usage
from ...storage.tokenizer.templates import template_of
from ...storage.tokenizer.tokenizer import Tokenizer
from .tokenizer_files import definition_of

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTE_LEVEL = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
}


def add_vocabulary(writer: Any, tokenizer: Tokenizer, usage: Usage) -> None:
    definition = definition_of(tokenizer)
    model, splitter = definition["model"], _BYTE_LEVEL.get(tuple(map(_step_name, _steps(definition, "pre_tokenizer"))))
    normalizers = [step["type"] for step in _steps(definition, "normalizer")]
    is_sentencepiece = model.get("byte_fallback") and set(normalizers) <= {"Prepend", "Replace"}
    if model.get("type", "BPE") != "BPE" or not (is_sentencepiece or (splitter and set(normalizers) <= {"NFC"})):
        raise BadInputError(
            "Milepost knows no way to make llama.cpp split text as this run's tokenizer does.",
            "Export to a folder, and try llama.cpp's converter on that: convert_hf_to_gguf.py FOLDER",
        )
    pieces = {token: (piece, _kind_of(piece, model)) for piece, token in model["vocab"].items()}
    for added in definition.get("added_tokens") or ():
        kind = (
            _UNKNOWN if added["content"] == model.get("unk_token") else _CONTROL if added["special"] else _USER_DEFINED
        )
        pieces[added["id"]] = added["content"], kind
    tokens, kinds = zip(
        *(pieces.get(it, (f"[UNUSED{it}]", _UNUSED)) for it in range(tokenizer.vocabulary)), strict=True
    )
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(splitter or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if is_sentencepiece:
        # It joins the pair that makes the piece with the best score, so a score is the first merge that makes a piece.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_prepends(definition))
    else:
        # llama.cpp wants at least one merge, and no text ever has this pair.
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["<|no merge|>"])
    _add_special_tokens(writer, tokenizer, usage)


def _add_special_tokens(writer: Any, tokenizer: Tokenizer, usage: Usage) -> None:
    writer.add_add_bos_token(bool(tokenizer.begin))
    writer.add_add_eos_token(False)
    writer.add_bos_token_id(tokenizer.added_tokens.get(tokenizer.bos_name or "", tokenizer.end_of_text))
    if isinstance(padding := usage.generation.get("pad_token_id"), int):
        writer.add_pad_token_id(padding)
    # The format has three places for stop ids, and templates read the first. The last stop is the one that we taught.
    stops = dict.fromkeys([tokenizer.end_of_text, *reversed(usage.stops)])
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False
    ):
        add(token)
    writer.add_chat_template(template_of(tokenizer))


def _steps(definition: dict[str, Any], part: str) -> list[dict[str, Any]]:
    step = definition.get(part)
    return list(step.get("pretokenizers", step.get("normalizers", [step]))) if step else []


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    return str(step.get("pattern", {}).get("Regex") or json.dumps(step))


def _prepends(definition: dict[str, Any]) -> bool:
    steps = _steps(definition, "normalizer") + _steps(definition, "pre_tokenizer")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _kind_of(piece: str, model: dict[str, Any]) -> int:
    return _BYTE if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece) else _NORMAL
