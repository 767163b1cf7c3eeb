"""A percentage three rows tall."""

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, fit_centre, text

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
