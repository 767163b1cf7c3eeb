"""The grid of hand-offs: senders down, receivers across, and the median pull in each cell."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from stoker_console.formatting import byte_rate, duration, plain, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_row
from stoker_console.ui.drawing.lines import (
    Line,
    figure,
    fit,
    fit_right,
    joined,
    restyled,
    space,
    text,
    window,
)
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, FAINT, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.transfers import Cell, Grid, Heat
from stoker_console.ui.panels.marks import ROLE_STYLES
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.tracing import ANY, WINDOW_S

DETAIL_ROWS = FRAME_ROWS + 2

HEAT_LOOKS = {
    Heat.USUAL: ("░", GOOD),
    Heat.SLOW: ("▒", WARNING),
    Heat.VERY_SLOW: ("█", BAD),
    Heat.FAILING: ("×", BAD + STRONG),
}
_MEANINGS = {Heat.USUAL: "usual", Heat.SLOW: "3× slower", Heat.VERY_SLOW: "10×", Heat.FAILING: "failing"}
# Of a cell, with the gap before it.
_WIDEST_COLUMNS, _FIGURE_COLUMNS, _TILE_COLUMNS = 24, 10, 4
_TIME_COLUMNS = 7


class _Layout(NamedTuple):
    name_width: int
    cell_width: int
    column_count: int  # of receivers


def grid_height(senders: Sequence[str]) -> int:
    return FRAME_ROWS + 2 + len(senders)


def fits(grid: Grid, width: int, height: int) -> bool:
    columns = _layout(grid, width - FRAME_COLUMNS).column_count
    return columns >= len(grid.receivers) and grid_height(grid.senders) <= height


def grid_rows(grid: Grid, senders: Sequence[str], width: int, cursor: Cell | None = None) -> tuple[list[Line], int]:
    """The headings and a row for each of `senders`, and how many receivers are left out."""
    layout = _layout(grid, width)
    focus = grid.receivers.index(cursor[1]) if cursor and cursor[1] in grid.receivers else 0
    receivers = [grid.receivers[index] for index in window(len(grid.receivers), focus, layout.column_count)]
    headings = fit(text("FROM ↓  TO →", MUTED), layout.name_width) + fit_right(text("all ", MUTED), _FIGURE_COLUMNS)
    headings += text("│", FAINT)
    for name in receivers:
        style = STRONG if cursor and name == cursor[1] else ROLE_STYLES[Role.DECODE]
        headings += fit_right(text(_tail(name, layout.cell_width - 1), style), layout.cell_width)
    lines = [headings]
    for sender in senders:
        label = (
            text("all", MUTED) if sender == ANY else text(_tail(sender, layout.name_width), ROLE_STYLES[Role.PREFILL])
        )
        line = fit(label, layout.name_width) + _cell(grid, (sender, ANY), _FIGURE_COLUMNS, cursor) + text("│", FAINT)
        for receiver in receivers:
            line += _cell(grid, (sender, receiver), layout.cell_width, cursor)
        lines.append(line)
    return lines, len(grid.receivers) - len(receivers)


def grid_box(
    grid: Grid, senders: Sequence[str], cursor: Cell, marks: Container[object], size: tuple[int, int], note: Line
) -> list[Line]:
    """The totals stay at the top while `senders` scroll."""
    width, height = size
    selected = senders.index(cursor[0]) if cursor[0] in senders else 0
    shown = [ANY, *(senders[index] for index in window(len(senders), selected, height - FRAME_ROWS - 2))]
    (headings, *rows), hidden = grid_rows(grid, shown, width - FRAME_COLUMNS, cursor)
    title = text("KV transfers", STRONG) + text(f" by {'node' if grid.by_node else 'worker'}", MUTED)
    beyond = [
        text(f"+{counted(amount, noun)}", MUTED)
        for amount, noun in ((len(senders) + 1 - len(shown), "row"), (hidden, "column"))
        if amount
    ]
    top = (title, note or text(f"median pull, last {WINDOW_S} s", MUTED))
    drawn = box([headings], width, height, top, (legend(), joined(beyond, width)))
    for offset, (sender, row) in enumerate(zip(shown, rows, strict=True), 2):
        if offset < height - 1:
            drawn[offset] = list_row(row, width, sender == cursor[0], sender in marks)
    return drawn


def legend() -> Line:
    return joined([text(*HEAT_LOOKS[heat]) + text(f" {_MEANINGS[heat]}", MUTED) for heat in Heat], 60, "  ")


def verdict(grid: Grid) -> str:
    if grid.worst is None or (total := grid.at(grid.worst)) is None:
        return f"Nothing stands out: the usual pull takes {duration(grid.usual_s)}."
    who = " ".join(f"{way} {end}" for way, end in zip(("from", "to"), grid.worst, strict=True) if end != ANY)
    if grid.heat(grid.worst) is Heat.FAILING:
        return f"{total.failed:,} of {counted(total.count, 'pull')} {who} failed; their KV was recomputed."
    return f"Pulls {who} take {duration(total.seconds.percentile_s(50))}; the usual is {duration(grid.usual_s)}."


def details_box(grid: Grid, cursor: Cell, node: str | None, width: int) -> list[Line]:
    inner = width - FRAME_COLUMNS
    sender, receiver = (("all" if end == ANY else _tail(end, inner // 4)) for end in cursor)
    figures = text(f"No pull in the last {WINDOW_S} s", MUTED)
    if total := grid.at(cursor):
        parts = [
            text(counted(total.count, "pull")),
            figure(f"{total.failed:,}", "failed", BAD) if total.failed else [],
            *(text(f"p{at} ", MUTED) + text(duration(total.seconds.percentile_s(at))) for at in (50, 90, 99)),
            figure(size(total.moved_bytes), "moved"),
            figure(byte_rate(total.moved_bytes / WINDOW_S), "over the window"),
        ]
        figures = joined(parts, inner)
    lead, style = (text("▲ ", BAD), BAD) if grid.worst else (text("✓ ", GOOD), MUTED)
    lines = [figures, lead + text(verdict(grid), style)]
    goes_to = text("⏎ ", BRAND) + text(node) if node else []
    return box(lines, width, DETAIL_ROWS, (text(f"{sender} → {receiver}", STRONG), goes_to))


def _layout(grid: Grid, width: int) -> _Layout:
    name_width = max(12, min(max(map(cell_len, grid.senders), default=0), width // 5))
    room, count = width - name_width - _FIGURE_COLUMNS - 1, max(len(grid.receivers), 1)
    cell_width = max(_TILE_COLUMNS, min(room // count, _WIDEST_COLUMNS))
    return _Layout(name_width, cell_width, max(1, room // cell_width))


def _cell(grid: Grid, cell: Cell, width: int, cursor: Cell | None) -> Line:
    if (total := grid.at(cell)) is None:
        content = fit_right(text("·", FAINT), width - 1)
    else:
        heat = grid.heat(cell)
        glyph, style = HEAT_LOOKS[heat]
        if width < _FIGURE_COLUMNS - 1:
            content = text(glyph * (width - 1), style)
        else:
            time = text(duration(total.seconds.percentile_s(50)), style + STRONG if heat else TEXT)
            content = text(glyph * (width - 1 - _TIME_COLUMNS), style) + fit_right(time, _TIME_COLUMNS)
    # Reverse would turn a solid tile into a blank, so the cursor also has a shape.
    return text("›", BRAND + STRONG) + _highlighted(content) if cell == cursor else space() + content


def _highlighted(content: Line) -> Line:
    return content[:-1] + restyled(content[-1:], BADGE) if content[-1].text[-1:].isalpha() else content


def _tail(name: str, width: int) -> str:
    """Names differ at their ends."""
    name = plain(name[-200:])
    if cell_len(name) <= width:
        return name
    number = name[len(name.rstrip("0123456789")) :]
    if 0 < len(number) <= width < len(number) + 4:
        return number
    while cell_len(name) > width - 1:
        name = name[1:]
    return f"…{name}"
