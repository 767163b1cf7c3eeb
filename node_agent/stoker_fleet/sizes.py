"""Byte counts as people type them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgtp])(i?))?(b?)", re.IGNORECASE | re.ASCII)
_PREFIXES = "kmgtp"
MAX_SIZE_BYTES = 2**60


def parse_size(text: str) -> int:
    """`64MiB` and `64Mi` count in 1024s, `2 TB` in 1000s. Raises `ValueError`."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if match is None:
        raise ValueError(f"{text!r} is not a size, such as 64MiB or 2TB")
    number, prefix, binary, unit = match.groups()
    if prefix and not binary and not unit:
        raise ValueError(f"{text!r} is ambiguous: write {number}{prefix.upper()}iB or {number}{prefix.upper()}B")
    size = Decimal(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1 if prefix else 0)
    if not prefix and size != int(size):
        raise ValueError(f"{text!r} is not a whole number of bytes; is its unit missing?")
    if size > MAX_SIZE_BYTES:
        raise ValueError(f"{text!r} is too large: a size is at most 1024PiB")
    return int(size)


def spell_size(size_bytes: int) -> str:
    """The shortest text that `parse_size` reads as exactly this."""
    spellings = [str(size_bytes)]
    for power, prefix in enumerate(_PREFIXES.upper(), 1):
        units = {f"{prefix}iB": 1024**power, f"{prefix}B": 1000**power}
        spellings += [f"{size_bytes // scale}{unit}" for unit, scale in units.items() if size_bytes % scale == 0]
    return min(spellings, key=len)


def about_size(size_bytes: int) -> str:
    """To three digits or so, such as "1.82 TiB"."""
    power = min(len(_PREFIXES), max(0, size_bytes.bit_length() - 1) // 10)
    if power == 0:
        return f"{size_bytes} B"
    value = size_bytes / 1024**power
    return f"{round(value, 2 if value < 10 else 1 if value < 100 else 0):g} {_PREFIXES[power - 1].upper()}iB"
