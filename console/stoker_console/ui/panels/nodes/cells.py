"""Columns that hold still as figures change, and the cells that several of the screen's tables share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rich.cells import cell_len

from stoker_console.formatting import UNKNOWN, percent, size
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import HOLLOW, SOLID, meter, parts_bar
from stoker_console.ui.drawing.lines import Line, fit, fit_right, space, text
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, TEXT, WARNING, pressure
from stoker_console.ui.figures.nodes import MemorySplit, Trouble
from stoker_console.ui.panels.marks import figure_mark

Row = TypeVar("Row")

_PARTS = (
    ("weights", SOLID, palette.accent(palette.VIOLET)),
    ("KV", HOLLOW, palette.accent(palette.TEAL)),
    ("overhead", "━", palette.accent(palette.AMBER)),
)
_ROOM_TO_GROW_COLUMNS = 6
_WARM_C, _HOT_C = 80, 88


@dataclass(frozen=True)
class Column(Generic[Row]):
    heading: str
    width: int  # the least, if it grows
    cell: Callable[[Row, int], Line]  # given its width
    right: bool = False
    grows: int = 0  # its share of the room that is left over
    from_columns: int = 0  # the narrowest table that has it


def tabulate(columns: Sequence[Column[Row]], rows: Sequence[Row], width: int) -> list[Line]:
    """The headings, then the rows."""
    shown = [column for column in columns if width >= column.from_columns]
    gap = 2 if width >= sum(column.width + 2 for column in shown) + _ROOM_TO_GROW_COLUMNS else 1
    spare = max(0, width - sum(column.width + gap for column in shown) + gap)
    shares = max(1, sum(column.grows for column in shown))
    sized = [(column, column.width + spare * column.grows // shares) for column in shown]

    def line(cell: Callable[[Column[Row], int], Line]) -> Line:
        cells = [(fit_right if column.right else fit)(cell(column, room), room) for column, room in sized]
        return [segment for each in cells for segment in each + space(gap)][:-1]

    def row_line(row: Row) -> Line:
        return line(lambda column, room: column.cell(row, room))

    return [line(lambda column, _: text(column.heading, MUTED)), *map(row_line, rows)]


def name_width(names: Sequence[str], least: int, most: int) -> int:
    return max(least, min(most, max((cell_len(name[:most]) for name in names), default=0)))


def gauge(share: float | None, width: int, *, scarce: bool = False) -> Line:
    """A busy processor is doing its job; only what is `scarce` turns red as it fills."""
    bar = meter(share, width - 5, pressure(share) if scarce else GOOD) + space() if width >= 9 else []
    return bar + fit_right(figure_mark(percent(share)), 4)


def memory_bar(split: MemorySplit | None, total_bytes: int | None, width: int) -> Line:
    if split is None or not total_bytes:
        return text(UNKNOWN, MUTED)
    parts = zip(part_sizes(split), _PARTS, strict=True)
    return parts_bar([(size_bytes / total_bytes, glyph, style) for size_bytes, (_, glyph, style) in parts], width)


def memory_columns(split_of: Callable[[Row], MemorySplit | None], from_columns: int) -> list[Column[Row]]:
    def column(index: int, name: str) -> Column[Row]:
        def cell(row: Row, _: int) -> Line:
            split = split_of(row)
            return figure_mark(size(part_sizes(split)[index] if split else None))

        return Column(name.upper(), 8, cell, right=True, from_columns=from_columns)

    return [column(index, name) for index, (name, _, _) in enumerate(_PARTS)]


def part_sizes(split: MemorySplit) -> tuple[int, int, int]:
    return split.weights_bytes, split.kv_bytes, split.overhead_bytes


def memory_legend() -> Line:
    parts = [text(glyph, style) + text(f" {name}", MUTED) + space(2) for name, glyph, style in _PARTS]
    return [segment for part in parts for segment in part][:-1]


def watts(power_w: float | None) -> str:
    if power_w is None:
        return UNKNOWN
    return f"{power_w:.0f} W" if power_w < 999.5 else f"{power_w / 1000:.1f} kW"


def temperature(temperature_c: float | None) -> Line:
    if temperature_c is None:
        return text(UNKNOWN, MUTED)
    return text(
        f"{temperature_c:.0f}°C", BAD if temperature_c >= _HOT_C else WARNING if temperature_c >= _WARM_C else TEXT
    )


def trouble_mark(trouble: Trouble, width: int) -> Line:
    words = trouble.full if cell_len(trouble.full[:width]) + 2 <= width else trouble.brief
    return text(f"{'×' if trouble.severe else '▲'} {words}", BAD if trouble.severe else WARNING)
