"""A split: a name's own model and the one that takes a share of it, side by side."""

from stoker_console.formatting import UNKNOWN, count
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import BAD, FAINT, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.panels.canary import FIGURES, Figure, figure_rows, pair_row
from stoker_console.ui.panels.marks import CHANGING
from stoker_fleet.split_view import Comparison, SplitSide

_FIGURES = (*FIGURES, Figure("mean output", lambda side: side.mean_output_tokens, count))
_VERDICT_MARKS = {"good": ("✓", GOOD), "bad": ("×", BAD), "unknown": ("·", MUTED)}


def split_box(comparison: Comparison, width: int) -> list[Line]:
    lines = split_rows(comparison, width - FRAME_COLUMNS)
    top = split_title(comparison), text("since it last changed", MUTED)
    frame = BAD if comparison.verdict == "bad" else FAINT
    return box(lines, width, FRAME_ROWS + len(lines), top, (verdict_line(comparison), []), frame)


def split_title(comparison: Comparison) -> Line:
    return text(f"Split of {comparison.split.model}: {comparison.split.words}", STRONG)


def split_rows(comparison: Comparison, width: int) -> list[Line]:
    old, new, percent = comparison.old, comparison.new, comparison.split.percent
    heads = text(f"{100 - percent:g}% {old.model}", STRONG), text(f"{percent:g}% {new.model}", CHANGING + STRONG)
    fault = comparison.advice.removeprefix(new.model) if comparison.verdict == "bad" else None
    return [
        pair_row([], *heads, width),
        pair_row(text("workers", MUTED), _pool(old), _pool(new), width),
        *figure_rows(_FIGURES, old.traffic, new.traffic, fault, width),
    ]


def verdict_line(comparison: Comparison) -> Line:
    mark, style = _VERDICT_MARKS[comparison.verdict]
    return text(f"{mark} {comparison.advice}", style)


def _pool(side: SplitSide) -> Line:
    if not side.workers:
        return text("none", MUTED)
    ready = text(f"{side.ready_workers}/{side.workers} ready", TEXT if side.ready_workers == side.workers else WARNING)
    return ready + text(" on ", MUTED) + text(side.engine or UNKNOWN)
