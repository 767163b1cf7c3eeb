"""Figures and untrusted text as the console and the command line print them. Unknown is always "n/a"."""

import math
import re
import unicodedata

from stoker_core.report import Progress
from stoker_core.words import noun_for

UNKNOWN = "n/a"

_ESCAPE_SEQUENCE = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x80-\x9f]*(?:\x07|\x1b\\|\x9c)"  # titles, links, the clipboard
    r"|\x1b[ -/]*[0-~]"
)
_LINE_BREAKS = re.compile(r"[\t\n\v\f\r\x85\u2028\u2029]+")
_UNPRINTABLE_CATEGORIES = {"Cc", "Cf", "Cs"}  # controls, invisible formatting such as bidi overrides, lone surrogates


def plain(text: str) -> str:
    """One line that cannot restyle, reorder or move anything in a terminal. Markup is kept: never parse the result."""
    if text.isprintable():
        return text
    line = _LINE_BREAKS.sub(" ", _ESCAPE_SEQUENCE.sub("", text))
    return "".join(char for char in line if unicodedata.category(char) not in _UNPRINTABLE_CATEGORIES).strip()


def size(n_bytes: int | None) -> str:
    """Such as "512 B", "1.5 MiB" or "80 GiB"."""
    if n_bytes is None:
        return UNKNOWN
    if abs(n_bytes) < 1000:
        return f"{n_bytes} B"
    return _scaled(n_bytes / 1024, 1024, (" KiB", " MiB", " GiB", " TiB", " PiB"))


def byte_rate(bytes_per_s: float | None) -> str:
    return UNKNOWN if bytes_per_s is None else f"{size(round(bytes_per_s))}/s"


def duration(seconds: float | None) -> str:
    """Such as "4.2 ms", "480 ms", "1.3 s", "45 s", "12 min", "3.5 h" or "2 d"."""
    if seconds is None or not math.isfinite(seconds):
        return UNKNOWN
    if seconds <= 0:  # an age is negative when two hosts' clocks differ
        return "0 s"
    if seconds < 0.9995:
        return f"{_digits(seconds * 1000)} ms"
    if seconds < 99.5:
        return f"{_digits(seconds)} s"
    if seconds < 99.5 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{_digits(seconds / 3600)} h"
    return f"{_digits(seconds / 86400)} d"


def age(seconds: float) -> str:
    """In whole seconds and never zero, so that it holds still."""
    return duration(max(1, int(seconds)))


def count(n: float | None) -> str:
    """Such as "0.4", "62", "1.2k" or "35M": at most four characters."""
    if n is None or not math.isfinite(n):
        return UNKNOWN
    if 0 < n < 0.05:
        return "<0.1"
    return _scaled(n, 1000, ("", "k", "M", "G", "T"))


def count_of(n: int | None, noun: str) -> str:
    """Such as "1 token" or "1.2k tokens"."""
    return f"{count(n)} {noun_for(n or 0, noun)}"


def percent(share: float | None) -> str:
    """A share of 1 in whole percent."""
    if share is None or not math.isfinite(share):
        return UNKNOWN
    return "<1%" if 0 < share <= 0.005 else f"{share:.0%}"


def money(amount: float | None) -> str:
    """Such as "1,204.50", "0.0312" or "<0.0001". It has no currency, as the fleet file's prices have none."""
    if amount is None:
        return UNKNOWN
    if 0 < amount < 0.00005:
        return "<0.0001"
    return f"{amount:.4f}" if 0 < amount < 0.99995 else f"{amount:,.2f}"


def ratio(value: float | None) -> str:
    """Such as "20:1" or "1:2.5"."""
    if value is None or not math.isfinite(value) or value <= 0:
        return UNKNOWN
    return f"{count(value)}:1" if value >= 1 else f"1:{count(1 / value)}"


def doing(progress: Progress) -> str:
    """Such as "downloading 40% of 16 GiB"."""
    if not progress.total_bytes:
        return progress.phase
    return f"{progress.phase} {percent(progress.done_bytes / progress.total_bytes)} of {size(progress.total_bytes)}"


def short_version(version_id: str | None) -> str:
    return version_id[:8] if version_id else UNKNOWN


def _scaled(value: float, step: int, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return _digits(value) + unit
        value /= step
    return _digits(value) + units[-1]


def _digits(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0") if abs(value) < 9.95 else f"{value:.0f}"
