"""Horizontal bars. Their parts differ in shape, so they read without colour."""

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import FAINT

SOLID, HOLLOW, EMPTY = "■", "□", "·"


def meter(share: float | None, width: int, style: Style) -> Line:
    return stacked_meter(share or 0.0, 0.0, width, style)


def stacked_meter(solid_share: float, hollow_share: float, width: int, style: Style) -> Line:
    """Any share above zero gets a cell: one request's blocks in a large pool must still show."""
    solid = _cells(solid_share, width)
    hollow = min(width - solid, max(_cells(solid_share + hollow_share, width) - solid, int(hollow_share > 0)))
    return text(SOLID * solid + HOLLOW * hollow, style) + text(EMPTY * (width - solid - hollow), FAINT)


def _cells(share: float, width: int) -> int:
    return min(width, max(1, round(min(share, 1.0) * width))) if share > 0 else 0
