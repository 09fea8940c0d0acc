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
"""SentencePiece's mark for a space."""

# GGUF's token types.
_NORMAL = 1
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_UNUSED = 5
_BYTE = 6

# The pattern of Llama 3 and Qwen2, which differ only in how many digits they take at once.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTE_LEVEL = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS % r"\p{N}{1,3}", "bytes"): "llama-bpe",
    (_WORDS % r"\p{N}", "bytes"): "qwen2",
    (WORD_PATTERN, "bytes"): "qwen35",
}
"""llama.cpp's name for each byte-level pre-tokenizer, by its steps as `_step_name` gives them."""

# Normalizers, as they are in a tokenizer.json.
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_NFC = {"type": "NFC"}


def add_vocabulary(writer: Any, tokenizer: Tokenizer, usage: Usage) -> None:
    definition = definition_of(tokenizer)
    model = definition["model"]
    step_names = tuple(_step_name(step) for step in _steps(definition, "pre_tokenizer"))
    splitter = _BYTE_LEVEL.get(step_names)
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

    tokens, kinds = _tokens_and_kinds(definition, tokenizer.vocabulary)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_tokenizer_pre(splitter or "default")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if is_sentencepiece:
        # llama.cpp merges the pair that gives the piece with the highest score. So a piece's score is minus the rank
        # of the first merge that makes it.
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(merges):
            ranks.setdefault("".join(merge), rank)
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_prepends_space(definition))
    else:
        # llama.cpp wants at least one merge, and no text ever has this pair.
        writer.add_token_merges([" ".join(merge) for merge in merges] or ["<|no merge|>"])
    _add_special_tokens(writer, tokenizer, usage)


def _tokens_and_kinds(definition: dict[str, Any], vocabulary: int) -> tuple[list[str], list[int]]:
    """The text and the GGUF type of each id. An id without a token gets a placeholder."""
    model = definition["model"]
    by_id = {token_id: (piece, _kind_of(piece, model)) for piece, token_id in model["vocab"].items()}
    for added in definition.get("added_tokens") or ():
        if added["content"] == model.get("unk_token"):
            kind = _UNKNOWN
        elif added["special"]:
            kind = _CONTROL
        else:
            kind = _USER_DEFINED
        by_id[added["id"]] = (added["content"], kind)
    tokens = []
    kinds = []
    for token_id in range(vocabulary):
        piece, kind = by_id.get(token_id, (f"[UNUSED{token_id}]", _UNUSED))
        tokens.append(piece)
        kinds.append(kind)
    return tokens, kinds


def _splits_as_sentencepiece(definition: dict[str, Any]) -> bool:
    """Whether the tokenizer does what llama.cpp's SentencePiece does: mark spaces, and merge over the whole text."""
    model = definition["model"]
    if not model.get("byte_fallback"):
        return False
    marks_spaces = _MARK_SPACES in _steps(definition, "normalizer")
    for step in _steps(definition, "pre_tokenizer"):
        if step["type"] == "Metaspace" and step["replacement"] == _SPACE:
            marks_spaces = True
            # A cut before each space changes nothing if no piece reaches over one.
            if step.get("split", True) and any(_SPACE in piece[1:] for piece in model["vocab"]):
                return False
        elif marks_spaces and step.get("pattern") == {"String": " "}:
            continue  # Gemma's tokenizer splits at spaces after it has replaced them all, which does nothing.
        else:
            return False
    return marks_spaces


def _require_known_normalizers(definition: dict[str, Any], known: list[Any]) -> None:
    lacking = [step["type"] for step in _steps(definition, "normalizer") if step not in known]
    if lacking:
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
    stripping = [token["content"] for token in added if token["lstrip"] or token["rstrip"] or token["single_word"]]
    if stripping:
        yield f"text around {stripping[0]}, since it has no rules for what stands beside a token"


def _add_special_tokens(writer: Any, tokenizer: Tokenizer, usage: Usage) -> None:
    writer.add_add_bos_token(bool(tokenizer.begin))
    writer.add_add_eos_token(False)
    writer.add_bos_token_id(tokenizer.added_tokens.get(tokenizer.bos_name or "", tokenizer.end_of_text))
    padding = usage.generation.get("pad_token_id")
    if isinstance(padding, int):
        writer.add_pad_token_id(padding)
    # GGUF has three fields for stop ids, and chat templates read the first. The others are filled from the end of
    # the list, since the last stop is the one that the run was trained with.
    stops = dict.fromkeys([tokenizer.end_of_text, *reversed(usage.stops)])
    fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token in zip(fields, stops, strict=False):
        add(token)


def _steps(definition: dict[str, Any], part: str) -> list[dict[str, Any]]:
    """The steps of the normalizer or the pre-tokenizer, with nested sequences flattened."""
    step = definition.get(part)
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    steps = []
    for inner in step.get("pretokenizers", step.get("normalizers")):
        steps += _steps({part: inner}, part)
    return steps


def _step_name(step: dict[str, Any]) -> str:
    """Names what a pre-tokenizer's step splits off, so that different spellings of one step compare equal."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    keeps_matches = (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True))
    if keeps_matches and "Regex" in step["pattern"]:
        return str(step["pattern"]["Regex"])
    return json.dumps(step)


def _prepends_space(definition: dict[str, Any]) -> bool:
    steps = _steps(definition, "normalizer") + _steps(definition, "pre_tokenizer")
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _kind_of(piece: str, model: dict[str, Any]) -> int:
    return _BYTE if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", piece) else _NORMAL
