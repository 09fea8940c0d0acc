"""A tokenizer, and the form in which it is stored."""

import base64
import re
from array import array
from collections.abc import Sequence, Sized
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import tokenizers
from numpy.typing import NDArray

from ...core.errors import missing_extra
from ...core.records import Record
from ..store import Store, StoredFile, digest_of, seal
from .encoder import PLACEHOLDER, encoder_for, with_placeholders
from .fast import Encoded, FastEncoder

END_OF_TEXT = "<|endoftext|>"

Ids = NDArray[np.uint32]
Located = tuple[list[int], list[tuple[int, int]]]
"""Ids, and the range of characters that each stands for."""


def _byte_letters() -> list[str]:
    """ByteLevel spells each printable byte as itself, and the others as the characters from 256 up."""
    alphabet, spare = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()), iter(range(256, 512))
    return [chr(byte) if chr(byte) in alphabet else chr(next(spare)) for byte in range(256)]


BYTE_LETTERS = _byte_letters()
_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in enumerate(BYTE_LETTERS)}


class TokenizerRecord(Record):
    kind: Literal["bytes", "tokenizers", "sentencepiece"]
    definition: str
    """The text of a `tokenizer.json`, or a SentencePiece model in base 64."""
    end_of_text: int
    begin_of_text: str | None = None
    """This is the name of the BOS token, which chat templates use."""
    chat_template: str | None = None
    tool_template: str | None = None
    """A few tokenizers have a second template, for conversations with tools."""
    begin: tuple[int, ...] = ()
    """Each document of text starts with this id, if there is one."""


class Tokenizer:
    """Text that spells a special token stays text, and no token is added unasked."""

    def __init__(self, record: TokenizerRecord) -> None:
        self.record = record
        self.end_of_text, self.begin = record.end_of_text, record.begin
        self._engine = (_SentencePiece if record.kind == "sentencepiece" else _HuggingFace)(record.definition)

    @cached_property
    def sha256(self) -> str:
        return digest_of(self.record.model_dump(exclude_defaults=True))

    @cached_property
    def vocabulary(self) -> int:
        """The size is one more than the largest id. Added tokens count."""
        return max(self._engine.pieces) + 1

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        return self._engine.special_tokens()

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """These are the special tokens, and the others that text is searched for before it is split into words."""
        return self._engine.added_tokens()

    @property
    def bos_name(self) -> str | None:
        return self.record.begin_of_text or next(map(self.name_of, self.begin), None)

    def name_of(self, token: int) -> str:
        return self._names.get(token) or self._engine.pieces[token]

    @cached_property
    def _names(self) -> dict[int, str]:
        return {token: name for name, token in self.added_tokens.items()}

    @cached_property
    def spellings(self) -> list[bytes]:
        """The text that each id stands for. Special tokens stand for none."""
        spelt = self._engine.spellings() | dict.fromkeys(self.special_tokens.values(), b"")
        return [spelt.get(token, b"") for token in range(self.vocabulary)]

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        return np.array([len(text) for text in self.spellings], np.int64)

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        ids, stops = self.encode_flat(texts)
        return np.split(ids, stops)[:-1]

    def encode_flat(self, texts: Sequence[str]) -> Encoded:
        if self.record.kind == "bytes":
            encoded = [text.encode() for text in texts]
            return Encoded(np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32), _stops(encoded))
        return self.fast_encoder.encode(texts) if self.record.kind == "tokenizers" else self.encode_by_reference(texts)

    def encode_by_reference(self, texts: Sequence[str]) -> Encoded:
        each = self._engine.encode(list(texts))
        # `array` reads a list of integers in half the time that NumPy takes.
        return Encoded(np.frombuffer(b"".join(array("I", ids) for ids in each), np.uint32), _stops(each))

    @cached_property
    def fast_encoder(self) -> FastEncoder:
        return FastEncoder(self.record.definition, self.encode_by_reference)

    def release_fast_encoder(self) -> None:
        """Its caches of words take over 100 MB, and training has no use for them."""
        vars(self).pop("fast_encoder", None)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Located]:
        """Here a placeholder gives its special token."""
        return self._engine.encode_with_offsets(list(texts))

    def continuing(self, text: str) -> str:
        """Returns what to encode for `text` to get the ids that it has in the middle of a document."""
        return text.removeprefix(" ") if self._supplies_first_space else text

    @cached_property
    def _supplies_first_space(self) -> bool:
        first, second, both = (ids.tolist() for ids in self.encode(["one", "two", "one two"]))
        return bool(first + second == both)

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode(list(ids))

    def save(self, data: Store) -> StoredFile:
        sealed = seal(self.record)
        path = f"tokenizers/{self.sha256}.json"
        return StoredFile.of(path, sealed) if data.read(path) == sealed else data.put(path, sealed)

    @classmethod
    def fetch(cls, data: Store, file: StoredFile | None) -> "Tokenizer | None":
        """A run on tokens that were made elsewhere has no file, and so no tokenizer."""
        return tokenizer_of(data.fetch_record(file, TokenizerRecord)) if file else None


def _stops(texts: Sequence[Sized]) -> NDArray[np.int64]:
    return np.cumsum([len(text) for text in texts], dtype=np.int64)


tokenizer_of = lru_cache(maxsize=1)(Tokenizer)  # Every stage, and every piece of a corpus, asks for the same one.


class _HuggingFace:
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

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, texts: list[str]) -> list[Located]:
        encoder, real_ids = self._with_placeholders
        located = []
        for text, encoding in zip(texts, encoder.encode_batch(texts, add_special_tokens=False), strict=True):
            ids, offsets = encoding.ids, encoding.offsets
            places = (place for place, token in enumerate(ids) if token in real_ids)
            # A special token may take the white space around it, which is no part of its own range.
            for place, match in zip(places, PLACEHOLDER.finditer(text), strict=True):
                ids[place], offsets[place] = real_ids[ids[place]], match.span()
            located.append((ids, offsets))
        return located

    @cached_property
    def _with_placeholders(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        return with_placeholders(self._definition)

    def added_tokens(self) -> dict[str, int]:
        return {piece.content: token for token, piece in self._tokenizer.get_added_tokens_decoder().items()}

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class _SentencePiece:
    def __init__(self, definition: str) -> None:
        self._model = open_sentencepiece(base64.b64decode(definition))

    @cached_property
    def pieces(self) -> dict[int, str]:
        return {token: self._model.id_to_piece(token) for token in range(len(self._model))}

    def spellings(self) -> dict[int, bytes]:
        return {token: _spell_piece(piece) for token, piece in self.pieces.items()}

    def special_tokens(self) -> dict[str, int]:
        return {piece: token for token, piece in self.pieces.items() if self._model.is_control(token)}

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._model.encode(texts))

    def encode_with_offsets(self, texts: list[str]) -> list[Located]:
        return list(map(self._located, texts))

    def _located(self, text: str) -> Located:
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        at = 0
        for match in [*PLACEHOLDER.finditer(text), None]:
            stretch = self._model.encode(text[at : match.start() if match else None], return_type="offset_mapping")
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
    is_byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(is_byte[1]) if is_byte else piece.replace("▁", " ").encode()


def open_sentencepiece(model: bytes) -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise missing_extra("sentencepiece", "A SentencePiece tokenizer") from None
    return sentencepiece.SentencePieceProcessor(model_proto=model)
