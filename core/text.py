"""Decodes users' files, and makes their text safe to print.

An encoding is taken from the byte-order mark and never guessed, since a wrong guess would garble a corpus unnoticed.
Text from a corpus or a model may hold terminal escape codes, so it goes through `printable` before it is shown.
"""

import codecs
import re

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Control characters drive a terminal, and direction overrides reorder what stands around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encoding_of(head: bytes) -> str:
    """Returns the encoding that a file's first bytes declare, or else UTF-8. Each of these codecs drops the mark."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    return "utf-8-sig"


def printable(text: str) -> str:
    """Replaces each unsafe character with its Python escape. Tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
