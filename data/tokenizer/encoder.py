"""Sets up a `tokenizers` tokenizer so that text which spells a special token stays text.

A chat template's own special tokens must still become their ids. So they are first replaced with placeholders, which
are made of code points that Unicode reserves as non-characters, and a second encoder knows those as added tokens.
"""

import json
import re

import tokenizers

PLACEHOLDER = re.compile("\U0010ffff([0-9]+)\U0010fffe")


def encoder_for(tokenizer: tokenizers.Tokenizer, definition: str) -> tokenizers.Tokenizer:
    """Returns an encoder with the ids of `tokenizer` that finds no special token in text. It may change `tokenizer`."""
    if isinstance(tokenizer.model, tokenizers.models.Unigram):
        tokenizer = _without_special_pieces(definition)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _without_special_pieces(definition: str) -> tokenizers.Tokenizer:
    """A Unigram model lists the special tokens among its pieces, and finds them in text unless they are renamed."""
    parsed = json.loads(definition)
    renamed = {}
    for added in parsed.get("added_tokens", ()):
        if added["special"]:
            name = f"\U0010ffff{added['id']}"  # Unicode keeps this code point out of text.
            renamed[added["content"]] = name
            added["content"] = name
    parsed["model"]["vocab"] = [[renamed.get(piece, piece), score] for piece, score in parsed["model"]["vocab"]]
    return tokenizers.Tokenizer.from_str(json.dumps(parsed))


def placeholder_for(token: int) -> str:
    """Stands for a special token in text, since its own spelling stays text."""
    return f"\U0010ffff{token}\U0010fffe"


def with_placeholders(definition: str) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """Returns an encoder that treats each placeholder as it would its special token, and the real id of each."""
    tokenizer = tokenizers.Tokenizer.from_str(definition)
    specials = {token: added for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
    encoder = encoder_for(tokenizer, definition)
    encoder.post_processor = None  # It would trim the offsets.
    placeholders = [
        tokenizers.AddedToken(
            placeholder_for(token), lstrip=added.lstrip, rstrip=added.rstrip, normalized=added.normalized
        )
        for token, added in specials.items()
    ]
    encoder.add_tokens(placeholders)
    ids = {added.content: token for token, added in encoder.get_added_tokens_decoder().items()}
    return encoder, {ids[placeholder_for(token)]: token for token in specials}
