"""Numbers and durations, as people write and read them."""

import re
from decimal import Decimal, DecimalException

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_SECONDS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*([dhms])\s*"
_LARGEST_COUNT = 2**63 - 1


def parse_count(value: object) -> int:
    """A whole number written as `16384`, `16_384`, `1e6`, `1.5M` or `50B`."""
    text = str(value).strip().lower()
    multiple = _MULTIPLES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if multiple > 1 else text) * multiple
        if abs(number) <= _LARGEST_COUNT and number == int(number):
            return int(number)
    except DecimalException:
        pass
    raise ValueError(f"{value!r} is not a whole number such as 2000, 16_384, 1.5M or 50B")


def parse_duration(text: str) -> float:
    """Reads `90s`, `45m` or `11h30m` as seconds. A bare number is refused: tools disagree on its unit."""
    if not re.fullmatch(f"(?:{_DURATION_PART})+", lowered := text.strip().lower()):
        raise ValueError(f"{text!r} is not a duration such as 90s, 45m or 11h30m")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, lowered))


def format_count(count: float) -> str:
    for suffix, multiple in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= multiple * 0.9995:
            return f"{count / multiple:.3g}{suffix}"
    return f"{count:.0f}"


def format_bytes(size: float) -> str:
    for unit, multiple in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= multiple * 0.9995:
            return f"{size / multiple:.3g} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def format_cost(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 0.1 or not cost else f"{cost:.2g}" if cost >= 1e-4 else "under 0.0001"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"
