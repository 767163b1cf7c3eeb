"""Marks on the rows of a `list_box`."""

from collections.abc import Container

from stoker_console.ui.drawing.boxes import FRAME_ROWS
from stoker_console.ui.drawing.lines import Line, text, window
from stoker_console.ui.drawing.palette import BRAND, STRONG
from stoker_console.ui.panels.workers import MARK


def with_marks(drawn: list[Line], rows: int, selected: int, marked: Container[int]) -> list[Line]:
    """Each takes the place of its row's left edge. `rows` counts those out of view too."""
    for line, index in enumerate(window(rows, selected, len(drawn) - FRAME_ROWS - 1), 2):
        if index in marked:
            edge = drawn[line][0]
            drawn[line] = text(MARK, BRAND + STRONG) + text(edge.text[1:], edge.style or STRONG) + drawn[line][1:]
    return drawn
