"""Horizontal bars. Their parts differ in shape, so they read without colour."""

from collections.abc import Sequence

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import FAINT

SOLID, HOLLOW, EMPTY = "■", "□", "·"


def meter(share: float | None, width: int, style: Style) -> Line:
    return stacked_meter(share or 0.0, 0.0, width, style)


def stacked_meter(solid_share: float, hollow_share: float, width: int, style: Style) -> Line:
    return parts_bar([(solid_share, SOLID, style), (hollow_share, HOLLOW, style)], width)


def parts_bar(parts: Sequence[tuple[float, str, Style]], width: int, least_cells: int = 1) -> Line:
    """Any share above zero gets `least_cells`: one request's blocks in a large pool must still show."""
    line: Line = []
    drawn, total_share = 0, 0.0
    for share, glyph, style in parts:
        total_share += share
        cells = min(width - drawn, max(_cells(total_share, width) - drawn, least_cells * (share > 0)))
        line += text(glyph * cells, style)
        drawn += cells
    return line + text(EMPTY * (width - drawn), FAINT)


def _cells(share: float, width: int) -> int:
    return min(width, max(1, round(min(share, 1.0) * width))) if share > 0 else 0
