"""Log records, as the console and the command line both draw them."""

import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass

from rich.cells import chop_cells
from rich.segment import Segment
from rich.style import Style

from stoker_console.formatting import plain
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, left_edge
from stoker_console.ui.drawing.lines import Line, fit, restyled, space, text, width_of
from stoker_console.ui.drawing.palette import BAD, BRAND, FAINT, MUTED, SELECTED, STRONG, TEXT, WARNING
from stoker_console.ui.log_feed import Entry
from stoker_console.ui.panels.marks import utc_clock, utc_moment
from stoker_fleet.logs import LogLine

_LEVELS = {  # its word, that word's style, and the text's
    "DEBUG": ("debug", FAINT, MUTED),
    "INFO": ("info", MUTED, TEXT),
    "WARNING": ("WARN", WARNING + STRONG, WARNING),
    "ERROR": ("ERROR", BAD + STRONG, BAD),
    "CRITICAL": ("FATAL", BAD + STRONG, BAD + STRONG),
}
_NO_LEVEL = ("", MUTED, TEXT)
_LEVEL_COLUMNS = 5
_SOURCE_STYLES = [palette.accent(each) for each in (palette.BLUE, palette.TEAL, palette.VIOLET, palette.GREEN)]
_LONGEST_NAME_COLUMNS = 20
_NODE_FROM_COLUMNS = 100
_INDENT = 2


@dataclass(frozen=True)
class Columns:
    node: int  # 0 leaves it out
    source: int


def columns_for(lines: Sequence[LogLine], width: int, one_node: bool) -> Columns:
    def widest(names: set[str]) -> int:
        return min(max((width_of(text(name)) for name in names), default=0), _LONGEST_NAME_COLUMNS, width // 6)

    node = widest({line.node for line in lines}) if width >= _NODE_FROM_COLUMNS and not one_node else 0
    return Columns(node, widest({line.source for line in lines}))


def _lead(line: LogLine, columns: Columns, moment: str) -> Line:
    word, style, _ = _LEVELS.get(line.level, _NO_LEVEL)
    colour = _SOURCE_STYLES[zlib.crc32(line.source.encode(errors="replace")) % len(_SOURCE_STYLES)]
    node = fit(text(line.node, MUTED), columns.node) + space() if columns.node else []
    named = node + fit(text(line.source, colour), columns.source)
    return text(f"{moment} ", MUTED) + named + space() + fit(text(word, style), _LEVEL_COLUMNS) + space()


def _cleaned(part: str) -> str:
    """With its indentation, which a traceback needs."""
    part = part.expandtabs(4)
    return " " * min(len(part) - len(part.lstrip(" ")), 40) + plain(part.lstrip(" "))


def _folded(content: str, width: int) -> list[str]:
    """At a space, where there is one in the second half of the row."""
    rows, width = [], max(width, 8)
    while len(first := chop_cells(content[: 2 * width + 2], width)[:1]) and len(first[0]) < len(content):
        end = first[0].rfind(" ", len(first[0]) // 2) + 1 or len(first[0])
        rows.append(content[:end])
        content = content[end:]
    return [*rows, content]


def record_rows(line: LogLine, columns: Columns, width: int, most_rows: int) -> list[Line]:
    """Later lines of a record take the whole width, since a traceback's are long."""
    lead, style = _lead(line, columns, utc_clock(line.at)), _LEVELS.get(line.level, _NO_LEVEL)[2]
    first, *rest = line.text.split("\n")
    folded = _folded(_cleaned(first), width - width_of(lead))
    rows = [(space(width_of(lead)) if index else lead) + text(row, style) for index, row in enumerate(folded)]
    if not rest and len(rows) <= most_rows:
        return rows
    bar = text("│ ", FAINT)
    for part in rest[:most_rows]:
        rows += [bar + text(row) for row in _folded(_cleaned(part), width - _INDENT)]
    if len(rows) <= most_rows:
        return rows
    last = [bar + text(_cleaned(rest[-1]))] if rest else []  # a traceback names its cause there
    more = f"… {len(rest) + 1:,} lines in all" if rest else "… it goes on"
    return [*rows[: max(1, most_rows - 1 - len(last))], bar + text(more, MUTED), *last]


def last_rows(lines: Sequence[LogLine], width: int, height: int) -> list[Line]:
    """The end of one node's log."""
    columns, rows = columns_for(lines, width, one_node=True), list[Line]()
    for line in reversed(lines):
        if len(rows) < height:
            rows[:0] = record_rows(line, columns, width, max(4, height // 2))
    return rows[-height:]


def record_page(line: LogLine, width: int) -> list[Line]:
    word, style, _ = _LEVELS.get(line.level, _NO_LEVEL)
    title = text(f"{utc_moment(line.at)} UTC ", MUTED) + text(f"{line.node} {line.source} ", STRONG)
    title += text(f"{word} ", style) + text(line.logger, MUTED)
    return [title, [], *(text(row) for part in line.text.split("\n") for row in _folded(_cleaned(part), width))]


def printed_rows(line: LogLine, columns: Columns) -> list[Line]:
    """Never folded, for a pipe or a clipboard."""
    first, *rest = line.text.split("\n")
    lead = _lead(line, columns, f"{utc_moment(line.at)}.{int(line.at * 1000 + 0.5) % 1000:03}Z")
    style = _LEVELS.get(line.level, _NO_LEVEL)[2]
    return [lead + text(_cleaned(first), style), *(space(2 * _INDENT) + text(_cleaned(part)) for part in rest)]


@dataclass(frozen=True)
class Look:
    columns: Columns
    marks: Container[object]
    found: Sequence[str]  # words to pick out


def scrolled_rows(
    entries: Sequence[Entry], selected: int, top: int, look: Look, width: int, height: int
) -> tuple[list[Line], int]:
    """Framed at the sides. They begin with entry `top`, moved as little as shows `selected`; it is returned too."""
    drawn: dict[int, list[Line]] = {}

    def rows_of(index: int) -> list[Line]:
        if index not in drawn:
            most_rows = max(4, height * 2 // 3 if index == selected else height // 4)
            drawn[index] = record_rows(entries[index].line, look.columns, width - FRAME_COLUMNS, most_rows)
        return drawn[index]

    def highest_top(last: int) -> int:
        first, used = last, len(rows_of(last))
        while first and used + len(rows_of(first - 1)) <= height:
            first -= 1
            used += len(rows_of(first))
        return first

    top = min(max(top, highest_top(selected)), selected, highest_top(len(entries) - 1))
    lines: list[Line] = []
    for index in range(top, min(len(entries), top + height)):
        if len(lines) < height:
            marked = entries[index].serial in look.marks
            for number, row in enumerate(rows_of(index)):
                lines.append(_framed(_picked_out(row, look.found), width, index == selected, marked, not number))
    if top and len(lines) < height:  # the end of the record before fills the rest
        before = rows_of(top - 1)[len(lines) - height :]
        lines = [_framed(_picked_out(row, look.found), width) for row in before] + lines
    return lines[:height] + [_framed([], width)] * (height - len(lines)), top


def _framed(row: Line, width: int, selected: bool = False, marked: bool = False, first: bool = False) -> Line:
    """A record may take several rows, so the selection is not bold, and only the first has the cursor."""
    inner = text("►" if selected and first else " ", BRAND) + fit(row, width - FRAME_COLUMNS) + space()
    return left_edge(marked) + (restyled(inner, SELECTED.background_style) if selected else inner) + text("│", FAINT)


def _picked_out(row: Line, words: Sequence[str]) -> Line:
    for word in words:
        row = [piece for segment in row for piece in _split_at(segment, word.lower())]
    return row


def _split_at(segment: Segment, word: str) -> Line:
    content, lowered, style, pieces = segment.text, segment.text.lower(), segment.style or TEXT, []
    while len(lowered) == len(content) and (start := lowered.find(word)) >= 0:
        end = start + len(word)
        pieces += [Segment(content[:start], style), Segment(content[start:end], style + Style(reverse=True))]
        content, lowered = content[end:], lowered[end:]
    return [*pieces, Segment(content, style)]
