"""A canary while it runs: the old version and the new, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, count, duration, percent, short_version
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, fit, fit_right, space, text
from stoker_console.ui.drawing.palette import BAD, FAINT, GOOD, MUTED, STRONG, TEXT
from stoker_console.ui.figures.lead import elapsed_s
from stoker_console.ui.panels.marks import CHANGING
from stoker_fleet.operation import CanarySide, Operation, OperationState, Reload, StepState

_LABEL_COLUMNS, _VALUE_COLUMNS, _GAP_COLUMNS = 17, 7, 3
_WIDEST_BAR_COLUMNS = 48


@dataclass(frozen=True)
class Figure:
    name: str
    of: Callable[[CanarySide], float | None]
    word: Callable[[float | None], str]
    in_fault: str | None = None  # how a canary's fault names it
    is_share: bool = False


def _failed_share(side: CanarySide) -> float | None:
    return side.failed / ended if (ended := side.completed + side.failed) else None


FIGURES = (
    Figure("answers", lambda side: side.completed, count),
    Figure("failures", _failed_share, percent, "failed", is_share=True),
    Figure("length cut-offs", lambda side: side.cut_short_share, percent, "length limit", is_share=True),
    Figure("bad tool calls", lambda side: side.malformed_share, percent, "tool call", is_share=True),
    Figure("TTFT p90", lambda side: side.ttft_p90_s, duration, "TTFT"),
    Figure("inter-token p90", lambda side: side.inter_token_p90_s, duration, "inter-token"),
)
CANARY_ROWS = FRAME_ROWS + len(FIGURES) + 2


def is_in_canary(operation: Operation) -> bool:
    """Or being undone because of one."""
    comparing = any(step.state is StepState.RUNNING and step.subject in operation.models for step in operation.steps)
    undoing = operation.state is OperationState.UNDOING
    return len(operation.canary) == 2 and operation.ended_at is None and (comparing or undoing)


def canary_box(operation: Operation, now: float, width: int) -> list[Line]:
    (old, new), fault = operation.canary, operation.canary_fault
    inner = width - FRAME_COLUMNS
    heads = (
        text(f"old {short_version(old.version)}", STRONG),
        text(f"new {short_version(new.version)}", CHANGING + STRONG),
    )
    lines = [
        pair_row([], *heads, inner),
        *figure_rows(FIGURES, old, new, fault, inner),
        pair_row(text("probe", MUTED), probe_mark(old), probe_mark(new), inner),
    ]
    share = operation.change.canary_share if isinstance(operation.change, Reload) else None
    title = text(f"Canary at {percent(share)} for {duration(elapsed_s(operation, now))}", STRONG)
    stage = "being rolled back" if operation.state is OperationState.UNDOING else f"by {operation.actor}"
    verdict = text(f"× {fault}", BAD) if fault else text("✓ nothing speaks against it so far", GOOD)
    top_captions = title, text(f"#{operation.id} {stage}", MUTED)
    return box(lines, width, CANARY_ROWS, top_captions, (verdict, []), BAD if fault else FAINT)


def pair_row(label: Line, before: Line, after: Line, width: int) -> Line:
    columns = _side_columns(width)
    return fit(label, _LABEL_COLUMNS) + fit(before, columns) + space(_GAP_COLUMNS) + clip(after, columns)


def figure_rows(
    figures: Sequence[Figure], old: CanarySide, new: CanarySide, fault: str | None, width: int
) -> list[Line]:
    rows, bar_columns = [], min(_side_columns(width) - _VALUE_COLUMNS - 1, _WIDEST_BAR_COLUMNS)
    for figure in figures:
        blamed = bool(fault and figure.in_fault and figure.in_fault in fault)
        values = figure.of(old), figure.of(new)
        top = 1.0 if figure.is_share else max(value or 0.0 for value in values) or 1.0
        before, after = (
            fit_right(text(figure.word(value), MUTED if value is None else style), _VALUE_COLUMNS)
            + space()
            + meter((value or 0.0) / top, bar_columns, style)
            for value, style in zip(values, (TEXT, BAD if blamed else CHANGING), strict=True)
        )
        label = text(f"{figure.name} ×", BAD) if blamed else text(figure.name, MUTED)
        rows.append(pair_row(label, before, after, width))
    return rows


def _side_columns(width: int) -> int:
    return (width - _LABEL_COLUMNS - _GAP_COLUMNS) // 2


def probe_mark(side: CanarySide) -> Line:
    if side.probe is None:
        return text(UNKNOWN, MUTED)
    if side.probe.error:
        return text(f"× {side.probe.error}", BAD)
    return text("ended " if side.probe.ended else "cut off ") + text(f'"{side.probe.text}"', MUTED)
