"""A block of drawn lines."""

from rich.segment import Segment
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from stoker_console.ui.drawing.lines import Line


def to_strip(line: Line, widget: Widget) -> Strip:
    """In the widget's colours and exactly its width."""
    style = widget.rich_style
    strip = Strip(Segment.simplify(Segment.apply_style(line, style)))
    return strip.adjust_cell_length(widget.size.width, style)


class LinesView(Widget):
    """As tall as the lines that it was last given."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[Line] = []

    def show(self, lines: list[Line]) -> None:
        before, self._lines = self._lines, lines
        if len(lines) != len(before):
            self.styles.height = len(lines)
            self.refresh()
            return
        for y, line in enumerate(lines):
            if line != before[y]:
                self.refresh(Region(0, y, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        return to_strip(self._lines[y] if y < len(self._lines) else [], self)
