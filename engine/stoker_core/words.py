"""Amounts and lists, as every message words them."""

from collections.abc import Sequence


def noun_for(amount: float, noun: str) -> str:
    """For a noun whose plural takes an s."""
    return noun if amount == 1 else f"{noun}s"


def counted(amount: int, noun: str) -> str:
    """Such as "1 token" or "1,024 tokens"."""
    return f"{amount:,} {noun_for(amount, noun)}"


def named(names: Sequence[str], most: int = 4) -> str:
    """Such as "a, b and 7 more"."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
