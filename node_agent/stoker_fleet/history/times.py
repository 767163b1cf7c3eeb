"""Moments as operators type and read them. All are UTC."""

import os
import re
import time
from datetime import UTC, datetime

from stoker_core.errors import StokerError
from stoker_fleet.timeline import LAST_TIME

BUNDLE_SUFFIX = ".stoker"
EXAMPLES = "03:05, -10m or 2026-01-31T03:05"
_DAY_S = 86_400
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": _DAY_S}
_PART = r"(\d{1,9}(?:\.\d{1,6})?) ?(min|[smhd])"
_AGO = re.compile(rf"-?((?:{_PART} ?){{1,4}})(?:ago)?", re.ASCII)
_CLOCK = re.compile(r"(\d{1,2}):(\d\d)(?::(\d\d))? ?(?:z|utc)?", re.ASCII)
_UNIX = re.compile(r"\d{9,10}(?:\.\d{1,9})?", re.ASCII)
_LONGEST_CHARS = 64


class NotATimeError(StokerError):
    """It has the form of no time, so it may name something else."""


def parse_time(text: str, now: float) -> float:
    """A time of day is the most recent one."""
    word = " ".join(text.lower().split())
    if len(word) > _LONGEST_CHARS:
        raise NotATimeError(f"{text[:_LONGEST_CHARS]!r}… is not a time, such as {EXAMPLES}")
    if word == "now":
        return now
    if ago := _AGO.fullmatch(word):
        return max(0.0, now - sum(float(amount) * _UNIT_S[unit] for amount, unit in re.findall(_PART, ago[1])))
    if clock := _CLOCK.fullmatch(word):
        hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        if hours > 23 or minutes > 59 or seconds > 59:
            raise StokerError(f"{text!r} is not a time of day")
        at = now // _DAY_S * _DAY_S + hours * 3600 + minutes * 60 + seconds
        return at if at <= now else at - _DAY_S
    at = float(word) if _UNIX.fullmatch(word) else _from_iso(text, word)
    if not 0 <= at <= LAST_TIME:
        raise StokerError(f"{text!r} is not between 1970 and 2242")
    return at


def names_a_file(text: str) -> bool:
    """Whether it means a bundle, and not a time or an incident."""
    try:
        parse_time(text, time.time())
    except NotATimeError:
        return os.sep in text or text.endswith((BUNDLE_SUFFIX, ".zip", ".md")) or os.path.lexists(text)
    except StokerError:
        pass
    return False


def utc_time(at: float, beside: float | None = None) -> str:
    """Without its date, if it is on the day of `beside`."""
    same_day = beside is not None and at // _DAY_S == beside // _DAY_S
    return time.strftime("%H:%M:%S" if same_day else "%Y-%m-%d %H:%M:%S", time.gmtime(at))


def iso_time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def utc_range(since: float, until: float) -> str:
    return f"{utc_time(since)} to {utc_time(until, since)} UTC"


def length(seconds: float) -> str:
    """Such as "45 s", "3 min 20 s" or "2 h 5 min"."""
    minutes, rest_s = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "min")] if hours else [(minutes, "min"), (rest_s, "s")]
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount) or "under 1 s"


def _from_iso(text: str, word: str) -> float:
    try:
        if not re.match(r"\d{4}-\d\d-\d\d", word):
            raise ValueError(word)
        moment = datetime.fromisoformat(word.upper().removesuffix("UTC").strip())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise NotATimeError(f"{text!r} is not a time, such as {EXAMPLES}") from None
