"""One row of styled text, measured in terminal cells."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter

from rich.cells import cached_cell_len, cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style

from stoker_console.formatting import plain
from stoker_console.ui.drawing.palette import FAINT, MUTED, TEXT

Line = list[Segment]

_LONGEST_TEXT_CHARS = 2000
_TEXT_OF = itemgetter(0)  # of a `Segment`


def text(content: str, style: Style = TEXT) -> Line:
    """The one way that a string reaches the screen: cleaned, bounded, and never parsed as markup."""
    return [Segment(plain(content[:_LONGEST_TEXT_CHARS]), style)]


def space(width: int = 1) -> Line:
    return [_spaces(width)]


@lru_cache(maxsize=1024)
def _spaces(width: int) -> Segment:
    return Segment(" " * width, TEXT)


def figure(value: str, label: str, style: Style = TEXT) -> Line:
    """Such as "3 queued", with the number standing out."""
    return text(value, style) + text(f" {label}", MUTED)


def width_of(line: Line) -> int:
    return sum(map(cached_cell_len, map(_TEXT_OF, line)))  # a screen asks thousands of times, so no Python runs here


def clip(line: Line, width: int) -> Line:
    if width_of(line) <= width:
        return line
    if width <= 0:
        return []
    return Segment.adjust_line_length(line, width - 1) + text("…", MUTED)


def fit(line: Line, width: int) -> Line:
    if (spare := width - width_of(line)) < 0:
        line = clip(line, width)
        spare = width - width_of(line)
    return line + space(spare)


def fit_right(line: Line, width: int) -> Line:
    line = clip(line, width)
    return space(width - width_of(line)) + line


def fit_centre(line: Line, width: int) -> Line:
    return fit(space((width - width_of(line)) // 2) + line, width)


def spread(left: Line, right: Line, width: int) -> Line:
    """One part at each end. The left one gives way."""
    right = clip(right, width)
    return fit(clip(left, width - width_of(right) - 1), width - width_of(right)) + right


def joined(parts: Iterable[Line], width: int, separator: str = " · ") -> Line:
    """As many whole parts as fit, so list the most important first."""
    line: Line = []
    for part in filter(width_of, parts):
        longer = line + text(separator, FAINT) + part if line else part
        if line and width_of(longer) > width:
            break
        line = longer
    return clip(line, width)


def widest_that_fits(choices: Sequence[Line], width: int) -> Line:
    """`choices` run from longest to shortest."""
    return next((choice for choice in choices if width_of(choice) <= width), choices[-1])


def wrapped(content: str, width: int, style: Style = TEXT) -> list[Line]:
    width = max(width, 2)
    rows: list[str] = []
    for word in plain(content[:_LONGEST_TEXT_CHARS]).split():
        if rows and cell_len(rows[-1]) + 1 + cell_len(word) <= width:
            rows[-1] += f" {word}"
        else:
            rows += chop_cells(word, width)
    return [text(row, style) for row in rows]


def hanging(lead: Line, content: str, width: int, style: Style = TEXT) -> list[Line]:
    """`content` wrapped to the right of `lead`."""
    rows = wrapped(content, width - width_of(lead), style) or [[]]
    return [(space(width_of(lead)) if index else lead) + row for index, row in enumerate(rows)]


def window(total: int, focus: int, height: int) -> range:
    """Which `height` of `total` rows to show, so that `focus` is near their middle."""
    first = max(0, min(focus - (height - 1) // 2, total - height))
    return range(first, min(total, first + max(height, 0)))


def restyled(line: Line, style: Style) -> Line:
    """With `style` laid over every part."""
    return list(Segment.apply_style(line, post_style=style))


def beside(*blocks: Sequence[Line]) -> list[Line]:
    """Blocks of one height, left to right."""
    return [[segment for part in row for segment in part] for row in zip(*blocks, strict=True)]


def column_of(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    """Cut or padded to a block of that size."""
    return [fit(lines[row] if row < len(lines) else [], width) for row in range(height)]


def split_width(width: int, weights: Sequence[int]) -> list[int]:
    """Widths in proportion to `weights` that add up to `width`."""
    edges = [width * sum(weights[:index]) // sum(weights) for index in range(len(weights) + 1)]
    return [edges[index + 1] - edges[index] for index in range(len(weights))]
