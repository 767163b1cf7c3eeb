"""Figures three rows tall."""

import re

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, fit_centre, text
from stoker_console.ui.drawing.palette import MUTED, STRONG

DIGITS_COLUMNS = 12

_CHARACTERS = "0123456789"
_ROWS = (
    "┏━┓╺┓ ╺━┓╺━┓╻ ╻┏━╸┏━╸╺━┓┏━┓┏━┓",
    "┃ ┃ ┃ ┏━┛ ━┫┗━┫┗━┓┣━┓  ┃┣━┫┗━┫",
    "┗━┛╺┻╸┗━╸╺━┛  ╹╺━┛┗━┛  ╹┗━┛╺━┛",
)


def big_percent(figure: str, style: Style) -> list[Line]:
    """Whatever is not a plain percentage, such as "n/a", stays small."""
    number = figure.removesuffix("%")
    if number.isdigit():
        rows = [" ".join(row[3 * _CHARACTERS.index(digit) :][:3] for digit in number) for row in _ROWS]
        rows = [row + tail for row, tail in zip(rows, "  %", strict=True)]
    else:
        rows = ["", figure, ""]
    return [fit_centre(text(row, style), DIGITS_COLUMNS) for row in rows]


def big_figure(figure: str, label: str, style: Style) -> list[Line]:
    """Such as "2.4 s", whose unit stays small, under `label`. Whatever is not a number stays small too."""
    if not (match := re.fullmatch(r"([0-9.]+) ?(.*)", figure)):
        return [[], text(figure, style + STRONG) + text(f" {label}", MUTED), []]
    number, unit = match.groups()
    rows = [
        "".join(point if char == "." else row[3 * _CHARACTERS.index(char) :][:3] for char in number)
        for row, point in zip(_ROWS, "  ╹", strict=True)
    ]
    tails = [[], text(f" {label}", MUTED), text(f" {unit}", style + STRONG)]
    return [text(row, style + STRONG) + tail for row, tail in zip(rows, tails, strict=True)]
