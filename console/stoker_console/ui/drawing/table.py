"""Small tables whose columns are as wide as their contents."""

from collections.abc import Container, Sequence

from stoker_console.ui.drawing.lines import Line, fit, fit_right, space, text, width_of
from stoker_console.ui.drawing.palette import MUTED

_GAP_COLUMNS = 2
_NARROWEST_COLUMNS = 6


def table(
    headings: Sequence[str], rows: Sequence[Sequence[Line]], width: int, right: Container[int] = ()
) -> list[Line]:
    """The headings, then the rows. The widest columns give way first; those in `right` are aligned right."""
    cells = [[text(heading, MUTED) for heading in headings], *rows]
    widths = [min(max(map(width_of, column)), width) for column in zip(*cells, strict=True)]
    for _ in range(sum(widths) + _GAP_COLUMNS * (sum(map(bool, widths)) - 1) - width):
        if max(widths) > _NARROWEST_COLUMNS:
            widths[widths.index(max(widths))] -= 1

    def line(row: Sequence[Line]) -> Line:
        fitted = [(fit_right if at in right else fit)(cell, widths[at]) for at, cell in enumerate(row) if widths[at]]
        return [segment for cell in fitted for segment in cell + space(_GAP_COLUMNS)][:-1]

    return [line(row) for row in cells]
