"""The last row: what has been done to the list and the keys that fit, or the line being typed."""

from collections.abc import Sequence
from typing import Any

from stoker_console.ui.drawing.lines import Line, clip, joined, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BADGE, BRAND, STRONG, WARNING
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.marks import key_hint
from stoker_console.ui.typing_line import TypingLine

Hint = tuple[str, str]  # a key, and what it does


def footer(listing: Listing[Any] | None, keys: Sequence[Hint], always: Sequence[Hint], width: int) -> Line:
    """`keys` give way from their end; `always` stay."""
    right = _hints(always, width) + space()
    left = clip(_arrangement(listing, width // 4), width - width_of(right) - 2) if listing else []
    room = width - width_of(left + right) - 3
    shown = _hints(keys, room) if keys and width_of(_hints(keys[:1], width)) <= room else []
    return spread(left + space() + shown, right, width)


def typing_row(lead: str, line: TypingLine, hint: Line, width: int) -> Line:
    """A long line scrolls, so that the cursor stays in sight."""
    before, after = line.value[: line.cursor][-width:], line.value[line.cursor :]
    while before and width_of(text(before)) > width - len(lead) - 4:
        before = before[1:]
    left = text(f" {lead}", BRAND + STRONG) + text(before, STRONG) + text(after[:1] or " ", BADGE)
    left += text(after[1:], STRONG)
    room = width - width_of(left) - 3
    return clip(left + (space(2) + clip(hint, room) if room > 8 else []), width)


def match_count(listing: Listing[Any]) -> str:
    return "" if listing.counts is None else "{:,} of {:,}".format(*listing.counts)


def _arrangement(listing: Listing[Any], filter_width: int) -> Line:
    line: Line = []
    if listing.filter:
        line += clip(text(f" /{listing.filter}", WARNING + BADGE), filter_width) + text(" ", WARNING + BADGE)
        line += text(f" {count} ", WARNING) if (count := match_count(listing)) else []
    if listing.sort or listing.reverse:
        line += text(f" {'↑' if listing.reverse else '↓'} {listing.sort or 'inverted'} ", WARNING)
    if listing.marks:
        line += text(f" {len(listing.marks):,} marked ", WARNING)
    return line


def _hints(hints: Sequence[Hint], width: int) -> Line:
    return joined([key_hint(key, meaning) for key, meaning in hints], width, "  ")
