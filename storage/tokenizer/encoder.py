"""The copy of a `tokenizers` tokenizer that encodes text."""

import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

import tokenizers


def encoder_for(tokenizer: tokenizers.Tokenizer, definition: str) -> tokenizers.Tokenizer:
    """It finds no special token in text, and otherwise gives the ids of `tokenizer`, which may be what is returned."""
    if isinstance(tokenizer.model, tokenizers.models.Unigram):
        tokenizer = _without_special_pieces(json.loads(definition))
    elif isinstance(tokenizer.model, tokenizers.models.BPE):
        tokenizer = _with_whole_words(tokenizer, definition) or tokenizer
    tokenizer.encode_special_tokens = True
    return tokenizer


def _without_special_pieces(parsed: dict[str, Any]) -> tokenizers.Tokenizer:
    """A Unigram model lists the special tokens among its pieces, and finds them in text unless they are renamed."""
    renamed = _rename_added(parsed, _special_pieces(parsed))
    parsed["model"]["vocab"] = [[renamed.get(piece, piece), score] for piece, score in parsed["model"]["vocab"]]
    return tokenizers.Tokenizer.from_str(json.dumps(parsed))


def _with_whole_words(tokenizer: tokenizers.Tokenizer, definition: str) -> tokenizers.Tokenizer | None:
    """Looking a word up is a tenth faster than merging its letters. None unless the two always agree."""
    model = tokenizer.model
    if model.ignore_merges or model.unk_token or model.byte_fallback:  # those find pieces by name, so none is renamed
        return None
    parsed = json.loads(definition)
    vocabulary = parsed["model"]["vocab"]
    strays = {piece for piece, token in vocabulary.items() if [it.id for it in model.tokenize(piece)] != [token]}
    if not strays <= _special_pieces(parsed):
        return None
    renamed = _rename_added(parsed, strays)
    parsed["model"]["vocab"] = {renamed.get(piece, piece): token for piece, token in vocabulary.items()}
    parsed["model"]["ignore_merges"] = True
    with suppress(Exception):  # tokenizers raises a bare one if a merge names a renamed piece
        return tokenizers.Tokenizer.from_str(json.dumps(parsed))
    return None


def _special_pieces(parsed: dict[str, Any]) -> set[str]:
    return {added["content"] for added in parsed.get("added_tokens", ()) if added["special"]}


def _rename_added(parsed: dict[str, Any], pieces: Container[str]) -> dict[str, str]:
    renamed = {}
    for added in parsed.get("added_tokens", ()):
        if added["content"] in pieces:
            renamed[added["content"]] = added["content"] = f"\U0010ffff{added['id']}"  # Unicode keeps it out of text
    return renamed
