"""The libraries that run a tokenizer, `tokenizers` and SentencePiece, behind the same methods.

Both call an entry of the vocabulary a piece. Its spelling is the bytes of text that it stands for, which differ
from its name: a byte-level BPE writes a space as "Ġ", and SentencePiece as "▁".

Text that spells a special token stays text, yet a chat template's own special tokens must become their ids. So
those are first replaced with placeholders, which are made of code points that Unicode reserves as
non-characters, and a second encoder knows the placeholders as added tokens.
"""

import base64
import json
import re
from functools import cached_property
from typing import Any

import tokenizers

from ...core.errors import missing_extra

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


Located = tuple[list[int], list[tuple[int, int]]]
"""Ids, and the range of characters that each stands for."""


def _byte_letters() -> list[str]:
    """ByteLevel spells each printable byte as itself, and the others as the characters from 256 up."""
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = iter(range(256, 512))
    return [chr(byte) if chr(byte) in alphabet else chr(next(spare)) for byte in range(256)]


BYTE_LETTERS = _byte_letters()
_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in enumerate(BYTE_LETTERS)}


class HuggingFaceEngine:
    def __init__(self, definition: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._definition = definition
        self._decoder = repr(self._tokenizer.decoder)

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        return encoder_for(self._tokenizer, self._definition)

    @cached_property
    def pieces(self) -> dict[int, str]:
        return {token: piece for piece, token in self._tokenizer.get_vocab(with_added_tokens=True).items()}

    def spellings(self) -> dict[int, bytes]:
        def spell(piece: str) -> bytes:
            if "ByteLevel" in self._decoder:
                return piece.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
            if "WordPiece" in self._decoder:
                return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
            return _spell_piece(piece)

        added = {token: piece.content.encode() for token, piece in self._tokenizer.get_added_tokens_decoder().items()}
        return {token: spell(piece) for token, piece in self.pieces.items()} | added

    def special_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {piece.content: token for token, piece in added.items() if piece.special}

    def unknown(self) -> int | None:
        if isinstance(self._tokenizer.model, tokenizers.models.Unigram):  # Its Python class does not expose the id.
            token: int | None = json.loads(self._definition)["model"].get("unk_id")
        else:
            name = self._tokenizer.model.unk_token
            token = self._tokenizer.token_to_id(name) if name else None
        return token

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: list[str]) -> list[Located]:
        encoder, real_ids = self._with_placeholders
        located = []
        for text, encoding in zip(texts, encoder.encode_batch(texts, add_special_tokens=False), strict=True):
            ids = encoding.ids
            offsets = encoding.offsets
            places = (place for place, token in enumerate(ids) if token in real_ids)
            # A special token may take the white space around it, which is no part of its own range.
            for place, match in zip(places, PLACEHOLDER.finditer(text), strict=True):
                ids[place] = real_ids[ids[place]]
                offsets[place] = match.span()
            located.append((ids, offsets))
        return located

    @cached_property
    def _with_placeholders(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        return with_placeholders(self._definition)

    def added_tokens(self) -> dict[str, int]:
        return {piece.content: token for token, piece in self._tokenizer.get_added_tokens_decoder().items()}

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class SentencePieceEngine:
    def __init__(self, definition: str) -> None:
        self._model = open_sentencepiece(base64.b64decode(definition))

    @cached_property
    def pieces(self) -> dict[int, str]:
        return {token: self._model.id_to_piece(token) for token in range(len(self._model))}

    def spellings(self) -> dict[int, bytes]:
        return {token: _spell_piece(piece) for token, piece in self.pieces.items()}

    def special_tokens(self) -> dict[str, int]:
        return {piece: token for token, piece in self.pieces.items() if self._model.is_control(token)}

    def unknown(self) -> int | None:
        return int(self._model.unk_id())

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._model.encode(texts))

    def encode_with_offsets(self, texts: list[str]) -> list[Located]:
        return list(map(self._located, texts))

    def _located(self, text: str) -> Located:
        """Encodes the text between the placeholders, a stretch at a time."""
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        at = 0
        for match in [*PLACEHOLDER.finditer(text), None]:
            end = match.start() if match else len(text)
            stretch = self._model.encode(text[at:end], return_type="offset_mapping")
            ids += stretch["ids"]
            offsets += ((at + start, at + stop) for start, stop in stretch["offsets"])
            if match:
                ids.append(int(match[1]))
                offsets.append(match.span())
                at = match.end()
        return ids, offsets

    added_tokens = special_tokens

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode([token for token in ids if token < len(self._model)]))


def _spell_piece(piece: str) -> bytes:
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    if byte:
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def open_sentencepiece(model: bytes) -> Any:
    return require_sentencepiece().SentencePieceProcessor(model_proto=model)


def require_sentencepiece() -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise missing_extra("sentencepiece", "A SentencePiece tokenizer") from None
    return sentencepiece
