"""Encodes with fastokens, which is many times faster than `tokenizers`, wherever it is seen to give the same ids.

`tokenizers` is the reference. The two are compared on hard cases and on a sample of the first large batch, and then on
a little of every batch. At the first difference, the reference encodes that batch and all later ones.
"""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fastokens
import numpy as np
from numpy.typing import NDArray

from .engines import BYTE_LETTERS

log = logging.getLogger(__name__)

WORTH_LOADING_CHARACTERS = 1 << 18
"""For a smaller batch, loading and checking fastokens takes longer than encoding with the reference."""

# The characters that are compared in the first large batch, and in every batch. Both go at the reference's speed.
_PROOF_CHARACTERS = 1 << 17
_AUDIT_CHARACTERS = 1 << 11
# The first comparison covers up to this many added tokens, since some tokenizers have thousands.
_MOST_ADDED_TOKENS = 500
# A sample may well lack these, and they are where two engines are likeliest to differ.
_HARD_TEXTS = (
    "",
    " It's 12345.67 o'clock, I'LL say:\r\n\r\n\t  x = f(a,b)   \n \n  9\x00\x1c\x85\xa0\u2028\u3000end  ",
    "e\u0301 \xe9 \u212b \ufb01 \u0130\xdf \u1100\u1161\u11a8 \u6f22\u5b57\u3042 \u0663\xbd\u2167 \u0915\u094d\u0937",
    "\U0001f468\u200d\U0001f469\ufe0f \u2581 \ufeff\ufffd \U0010fffd" + " " * 70 + "a" * 300 + "=" * 99 + "\n" * 9,
)


class Encoded(NamedTuple):
    """The ids of several texts in one array."""

    ids: NDArray[np.uint32]
    stops: NDArray[np.int64]
    """Each text's ids end here."""


class FastEncoder:
    """Encodes with fastokens for as long as that agrees with `reference`."""

    def __init__(self, definition: str, reference: Callable[[Sequence[str]], Encoded]) -> None:
        self._definition = definition
        self._reference = reference
        self._engine: fastokens.Tokenizer | None = None
        self._tried = False
        self._lock = threading.Lock()

    @property
    def in_use(self) -> bool:
        return self._engine is not None

    def encode(self, texts: Sequence[str]) -> Encoded:
        with self._lock:
            if not self._tried and sum(map(len, texts)) >= WORTH_LOADING_CHARACTERS:
                self._engine = self._proven_on(texts)
                self._tried = True
        engine = self._engine  # Another thread may drop it.
        if engine:
            if self._agrees(engine, _sample(texts, _AUDIT_CHARACTERS)):
                encoded = _encode(engine, texts)
                if encoded is not None:
                    return encoded
            self._engine = None
            log.warning("fastokens fails or gives other ids on some of this text, so `tokenizers` encodes the rest.")
        return self._reference(texts)

    def _proven_on(self, texts: Sequence[str]) -> fastokens.Tokenizer | None:
        parsed = json.loads(self._definition) | {"post_processor": None, "decoder": None}  # Neither plays a part.
        if _lacks_bytes(parsed):
            # Its quickest way through a lone ByteLevel fails on a byte that has no token. A sequence takes another.
            parsed["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [parsed["pre_tokenizer"]]}
        try:
            engine = fastokens.Tokenizer.from_json_str(json.dumps(parsed))
        except ValueError:  # It knows only some kinds of BPE.
            return None
        added = [token["content"] for token in parsed.get("added_tokens") or ()][:_MOST_ADDED_TOKENS]
        spelt = [f"{token}a {token} b\n{token}{token}  {token.upper()}" for token in added]
        if not self._agrees(engine, [*_HARD_TEXTS, *spelt, *_sample(texts, _PROOF_CHARACTERS)]):
            return None
        return engine

    def _agrees(self, engine: fastokens.Tokenizer, texts: Sequence[str]) -> bool:
        fast = _encode(engine, texts)
        right = self._reference(texts)
        return fast is not None and np.array_equal(fast.ids, right.ids) and np.array_equal(fast.stops, right.stops)


def _lacks_bytes(definition: dict[str, Any]) -> bool:
    is_byte_level = (definition.get("pre_tokenizer") or {}).get("type") == "ByteLevel"
    return is_byte_level and not all(letter in definition["model"]["vocab"] for letter in BYTE_LETTERS)


def _encode(engine: fastokens.Tokenizer, texts: Sequence[str]) -> Encoded | None:
    try:
        ids, offsets = engine.encode_batch_flat(list(texts), split_special_tokens=True)
    except ValueError:  # Its regular expressions have limits.
        return None
    return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:])


def _sample(texts: Sequence[str], characters: int) -> list[str]:
    """Takes about so many characters, from texts all over the batch."""
    stride = max(1, sum(map(len, texts)) // characters)
    return [text[:characters] for text in texts[::stride]]
