"""The copy of a `tokenizers` tokenizer that encodes text."""

import json

import tokenizers


def encoder_for(tokenizer: tokenizers.Tokenizer, definition: str) -> tokenizers.Tokenizer:
    """It finds no special token in text, and otherwise gives the ids of `tokenizer`, which may be what is returned."""
    if isinstance(tokenizer.model, tokenizers.models.Unigram):
        tokenizer = _without_special_pieces(definition)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _without_special_pieces(definition: str) -> tokenizers.Tokenizer:
    """A Unigram model lists the special tokens among its pieces, and finds them in text unless they are renamed."""
    parsed, renamed = json.loads(definition), {}
    for added in parsed.get("added_tokens", ()):
        if added["special"]:
            renamed[added["content"]] = added["content"] = f"\U0010ffff{added['id']}"  # Unicode keeps it out of text.
    parsed["model"]["vocab"] = [[renamed.get(piece, piece), score] for piece, score in parsed["model"]["vocab"]]
    return tokenizers.Tokenizer.from_str(json.dumps(parsed))
