"""Prints the console's drawn lines as a command's output."""

import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import SIMULATED
from stoker_console.ui.figures.lead import is_simulated
from stoker_fleet.view import FleetView

UNFOLDED_COLUMNS = 5000  # so that a line is never folded on its way to grep


class Output:
    """With `as_json`, stdout is left to the JSON."""

    def __init__(self, as_json: bool = False) -> None:
        self.console = Console(file=sys.stderr if as_json else sys.stdout, highlight=False)

    @property
    def width(self) -> int:
        return self.console.width if self.console.is_terminal else UNFOLDED_COLUMNS

    def say(self, *sentences: str) -> None:
        for sentence in sentences:
            self.console.print(Text(plain(sentence)), soft_wrap=True)

    def draw(self, lines: Iterable[Line]) -> None:
        self.console.print(as_text(lines), soft_wrap=True)

    def label_if_simulated(self, view: FleetView) -> None:
        if is_simulated(view):
            self.draw(
                [text("SIMULATED", SIMULATED) + text(" fleet: no model runs, and timings come from a cost model")]
            )


def as_text(lines: Iterable[Line]) -> Text:
    rows = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in lines]
    for row in rows:
        row.rstrip()
    return Text("\n", no_wrap=True).join(rows)
