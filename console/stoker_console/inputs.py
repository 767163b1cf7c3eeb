"""What an operator types, on the command line or in a form. Each parser raises `ValueError` with the cause."""

import math
import os

from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS, DraftLength
from stoker_fleet.queue import MAX_THROTTLE

MOST_WORKERS = 10_000
_LONGEST_S = 86_400
_LONGEST_SOURCE_CHARS = 4096


def parse_share(typed: str) -> float:
    word = typed.strip()
    share = _number(word[:-1]) / 100 if word.endswith("%") else _number(word)
    if not 0 < share < 1:
        raise ValueError(f"{typed!r} is not a share above 0 and below 100%, such as 10% or 0.1")
    return share


def parse_percent(typed: str) -> float:
    """The sign is needed, since 1 could mean all or a hundredth."""
    word = typed.strip()
    percent = _number(word[:-1]) if word.endswith("%") else math.nan
    if not 0 <= percent <= 100:
        raise ValueError(f"{typed!r} is not a share from 0% to 100%, such as 25%")
    return abs(percent)


def parse_seconds(typed: str) -> float:
    seconds = _number(typed)
    if not 1 <= seconds <= _LONGEST_S:
        raise ValueError(f"{typed!r} is not a number of seconds from 1 to {_LONGEST_S}")
    return seconds


def parse_workers(typed: str) -> int:
    workers = _number(typed)
    if not (0 <= workers <= MOST_WORKERS and workers.is_integer()):
        raise ValueError(f"{typed!r} is not a whole number from 0 to {MOST_WORKERS}")
    return int(workers)


def parse_throttle(typed: str) -> int | None:
    if typed.strip().lower() == "off":
        return None
    items = _number(typed)
    if not (1 <= items <= MAX_THROTTLE and items.is_integer()):
        raise ValueError(f"{typed!r} is neither off nor a whole number from 1 to {MAX_THROTTLE:,}")
    return int(items)


def parse_draft_length(typed: str) -> DraftLength:
    word = typed.strip().lower()
    if word == AUTO:
        return AUTO
    tokens = 0.0 if word == "off" else _number(word)
    if not (0 <= tokens <= MAX_DRAFT_TOKENS and tokens.is_integer()):
        raise ValueError(f"{typed!r} is not auto, off or a whole number from 0 to {MAX_DRAFT_TOKENS}")
    return int(tokens)


def parse_source(typed: str) -> str:
    """A path that exists here is made absolute, since agents run in other folders. Links are kept."""
    if not typed.strip():
        raise ValueError("give a Hugging Face id or a folder")
    try:
        path = os.path.expanduser(typed)  # noqa: PTH111 (pathlib raises on an unknown user, and on a long name)
        source = os.path.abspath(path) if os.path.exists(path) else typed  # noqa: PTH100, PTH110
        source.encode()
    except ValueError:
        raise ValueError(f"{typed!r} is not valid text") from None
    if len(source) > _LONGEST_SOURCE_CHARS:
        raise ValueError(f"it is longer than {_LONGEST_SOURCE_CHARS} characters")
    return source


def _number(typed: str) -> float:
    """NaN, which is in no range, if it is none."""
    try:
        return float(typed)
    except ValueError:
        return math.nan
