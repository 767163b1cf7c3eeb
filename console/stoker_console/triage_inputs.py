"""What an operator types about an incident. Each parser raises `ValueError` with the cause."""

import re

from stoker_console.formatting import plain

LONGEST_SILENCE_S = 7 * 86_400
LONGEST_NOTE_CHARS = 2000
_UNITS_S = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([a-z]+) *"


def parse_silence(typed: str) -> float:
    """In seconds. A bare number is refused: 30 may mean seconds or minutes."""
    words = typed.strip().lower()
    if words in ("0", "off"):
        return 0.0
    parts = re.findall(_PART, words) if re.fullmatch(f"(?:{_PART}){{1,4}}", words) else []
    if not parts or any(unit not in _UNITS_S for _, unit in parts):
        raise ValueError(f"{typed[:40]!r} is not a time with its unit, such as 30m, 2h or 1d; 0 ends a silence")
    seconds = sum(float(number) * _UNITS_S[unit] for number, unit in parts)
    if seconds > LONGEST_SILENCE_S:
        raise ValueError(f"{typed!r} is longer than {LONGEST_SILENCE_S // 86_400} days")
    return seconds


def parse_note(typed: str) -> str:
    note = plain(typed).strip()
    if not note:
        raise ValueError("it is empty")
    if len(note) > LONGEST_NOTE_CHARS:
        raise ValueError(f"it has {len(note):,} characters, and may have {LONGEST_NOTE_CHARS:,}")
    return note
