"""Describes a tokenizer to llama.cpp, which knows a few ways to split text, each by a name.

llama.cpp has no normalizers. A tokenizer is refused if it would get other ids there on ordinary text. Some that are
widely used in llama.cpp differ only on rare text, as Qwen's does. For those, a warning says which text that is.
"""

import json
import logging
import re
from collections.abc import Iterator
from typing import Any

from ...core.errors import BadInputError
from ...data.tokenizer.bpe import WORD_PATTERN
from ...data.tokenizer.tokenizer import Tokenizer
from ...runtime.checkpoint_reader import Usage
from .tokenizer_files import definition_of

log = logging.getLogger(__name__)

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTE_LEVEL = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
    (WORD_PATTERN, "bytes"): "qwen35",
}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_NFC = {"type": "NFC"}


def add_vocabulary(writer: Any, tokenizer: Tokenizer, usage: Usage) -> None:
    definition = definition_of(tokenizer)
    model, splitter = definition["model"], _BYTE_LEVEL.get(tuple(map(_step_name, _steps(definition, "pre_tokenizer"))))
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    is_plain_bpe = model.get("type", "BPE") == "BPE" and not has_affixes
    is_sentencepiece = is_plain_bpe and _splits_as_sentencepiece(definition)
    if not (is_sentencepiece or (is_plain_bpe and splitter)):
        raise BadInputError(
            "Milepost knows no way to make llama.cpp split text as this run's tokenizer does.",
            "Export to a folder, and try llama.cpp's converter on that: convert_hf_to_gguf.py FOLDER",
        )
    _require_known_normalizers(definition, [_NFC, _PREPEND, _MARK_SPACES] if is_sentencepiece else [_NFC])
    for difference in _rare_differences(definition):
        log.warning("llama.cpp gives other ids than training did for %s.", difference)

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


def _splits_as_sentencepiece(definition: dict[str, Any]) -> bool:
    """llama.cpp then marks each space, and joins pieces all over the text."""
    model, steps = definition["model"], _steps(definition, "pre_tokenizer")
    if not model.get("byte_fallback"):
        return False
    marks_spaces = _MARK_SPACES in _steps(definition, "normalizer")
    for step in steps:
        if step["type"] == "Metaspace" and step["replacement"] == _SPACE:
            marks_spaces = True
            # A cut before each space changes nothing if no piece reaches over one.
            if step.get("split", True) and any(_SPACE in piece[1:] for piece in model["vocab"]):
                return False
        elif not (marks_spaces and step.get("pattern") == {"String": " "}):  # Gemma's cuts at spaces that are gone.
            return False
    return marks_spaces


def _require_known_normalizers(definition: dict[str, Any], known: list[Any]) -> None:
    if lacking := [step["type"] for step in _steps(definition, "normalizer") if step not in known]:
        raise BadInputError(
            f"This run's tokenizer changes text with a normalizer that llama.cpp lacks ({', '.join(lacking)}), "
            "so a GGUF file would give other ids than training did.",
            "Export to a folder, and run that with transformers or a server that reads tokenizer.json.",
        )


def _rare_differences(definition: dict[str, Any]) -> Iterator[str]:
    if _NFC in _steps(definition, "normalizer"):
        yield "text that is not in Unicode's NFC form, since it lacks that normalizer. Normalize your prompts to NFC"
    schemes = {step.get("prepend_scheme") for step in _steps(definition, "pre_tokenizer")}
    if schemes & {"first", "always"}:
        yield "text that starts with a space, since it puts another before that"
    if "first" in schemes:
        yield "text that follows a special token, since it puts a space between the two"
    added = definition.get("added_tokens") or ()
    if stripping := [it["content"] for it in added if it["lstrip"] or it["rstrip"] or it["single_word"]]:
        yield f"text around {stripping[0]}, since it has no rules for what stands beside a token"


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


def _steps(definition: dict[str, Any], part: str) -> list[dict[str, Any]]:
    step = definition.get(part)
    if not step or step["type"] != "Sequence":
        return [step] if step else []
    return [
        each for inner in step.get("pretokenizers", step.get("normalizers")) for each in _steps({part: inner}, part)
    ]


def _step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if keeps_matches and "Regex" in step["pattern"]:
        return str(step["pattern"]["Regex"])
    return json.dumps(step)


def _prepends(definition: dict[str, Any]) -> bool:
    steps = _steps(definition, "normalizer") + _steps(definition, "pre_tokenizer")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _kind_of(piece: str, model: dict[str, Any]) -> int:
    return _BYTE if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece) else _NORMAL
