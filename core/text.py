"""Text that people write and read: counts, sizes, durations and costs, file encodings, and safe printing.

`B` is a billion, all multiples are powers of ten, and formatting rounds to about three digits. An encoding is taken
from the byte-order mark and never guessed, since a wrong guess would garble a corpus unnoticed. Text from a corpus or a
model may hold terminal escape codes, so it goes through `printable` before it is shown.
"""

import codecs
import re
from decimal import Decimal, DecimalException

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
_LARGEST_COUNT = 2**63 - 1  # A count must fit an int64.
# From this share of a multiple, three digits round up to it. So 999,600 is shown as 1M, and not as 1e+03k.
_ROUNDS_UP_FROM = 0.9995
# Tenths of a second matter only below this.
_SHORT_SECONDS = 10
# Two decimals would say too little about a cost below the first of these. One below the second is not worth a figure.
_SMALL_COST = 0.1
_NEGLIGIBLE_COST = 0.0001


def parse_count(value: object) -> int:
    """Reads a whole number written as `16384`, `16_384`, `1e6`, `1.5M` or `50B`."""
    text = str(value).strip().lower()
    multiple = _MULTIPLES.get(text[-1:], 1)
    digits = text[:-1] if multiple > 1 else text
    try:
        number = Decimal(digits) * multiple
        if abs(number) <= _LARGEST_COUNT and number == int(number):
            return int(number)
    except DecimalException:
        pass
    raise ValueError(f"{value!r} is not a whole number such as 2000, 16_384, 1.5M or 50B")


def parse_duration(text: str) -> float:
    """Reads `90s`, `45m` or `11h30m` as seconds. A bare number is refused: tools disagree on its unit."""
    lowered = text.strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", lowered):
        raise ValueError(f"{text!r} is not a duration such as 90s, 45m or 11h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, lowered))


def format_count(count: float) -> str:
    for suffix, multiple in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= multiple * _ROUNDS_UP_FROM:
            return f"{count / multiple:.3g}{suffix}"
    return f"{count:.0f}"


def format_bytes(size: float) -> str:
    for unit, multiple in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= multiple * _ROUNDS_UP_FROM:
            return f"{size / multiple:.3g} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < _SHORT_SECONDS:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{rest:02}s"
    return f"{rest}s"


def format_cost(cost: float) -> str:
    if cost == 0 or cost >= _SMALL_COST:
        return f"{cost:,.2f}"
    if cost >= _NEGLIGIBLE_COST:
        return f"{cost:.2g}"
    return f"under {_NEGLIGIBLE_COST}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Writes a count with its noun, as in `1 row` and `2,048 rows`."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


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
