"""Byte counts as people type them."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgtp])(i?))?(b?)", re.IGNORECASE | re.ASCII)
_PREFIXES = "kmgtp"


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
    return int(size)
