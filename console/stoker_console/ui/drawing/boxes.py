"""Rounded frames whose edges carry captions, which saves rows on a small terminal."""

from collections.abc import Container, Sequence

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, clip, fit, restyled, space, text, width_of, window
from stoker_console.ui.drawing.palette import BRAND, FAINT, MUTED, SELECTED, STRONG

FRAME_COLUMNS = 4  # a border and a space on each side
FRAME_ROWS = 2

Captions = tuple[Line, Line]  # left and right; the right one is left out when both do not fit
_NO_CAPTIONS: Captions = ([], [])


def box(
    body: Sequence[Line], width: int, height: int, top: Captions, bottom: Captions = _NO_CAPTIONS, frame: Style = FAINT
) -> list[Line]:
    rows = [framed(body[index] if index < len(body) else [], width, frame) for index in range(height - FRAME_ROWS)]
    return [top_edge(top, width, frame), *rows, bottom_edge(bottom, width, frame)]


def list_box(
    lines: Sequence[Line],
    selected: int,
    width: int,
    height: int,
    top: Captions,
    caption: Line | None = None,
    marked: Container[int] = (),
) -> list[Line]:
    """A heading, then as many rows as fit around the selected one."""
    heading, *rows = lines
    shown = window(len(rows), selected, height - FRAME_ROWS - 1)
    position = text(f"{selected + 1} of {len(rows)}", MUTED) if len(shown) < len(rows) else []
    drawn = box([heading], width, height, top, (caption or [], position))
    for at, index in enumerate(shown, 2):
        drawn[at] = list_row(rows[index], width, index == selected, index in marked)
    return drawn


def list_row(row: Line, width: int, selected: bool, marked: bool = False) -> Line:
    """One row of a box. The cursor is in its margin, and a mark takes the place of its left edge."""
    inner = (text("►", BRAND) if selected else space()) + fit(row, width - FRAME_COLUMNS) + space()
    return left_edge(marked) + (restyled(inner, SELECTED) if selected else inner) + text("│", FAINT)


def left_edge(marked: bool) -> Line:
    return text("*", BRAND + STRONG) if marked else text("│", FAINT)


def framed(line: Line, width: int, frame: Style = FAINT) -> Line:
    return text("│ ", frame) + fit(line, width - FRAME_COLUMNS) + text(" │", frame)


def top_edge(captions: Captions, width: int, frame: Style = FAINT) -> Line:
    return text("╭", frame) + _rule(captions, width - 2, frame) + text("╮", frame)


def bottom_edge(captions: Captions, width: int, frame: Style = FAINT) -> Line:
    return text("╰", frame) + _rule(captions, width - 2, frame) + text("╯", frame)


def _rule(captions: Captions, width: int, frame: Style) -> Line:
    left, right = (space() + clip(caption, width - 2) + space() if caption else [] for caption in captions)
    if width_of(left) + width_of(right) > width:
        right = []
    return left + text("─" * (width - width_of(left) - width_of(right)), frame) + right
