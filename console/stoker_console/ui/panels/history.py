"""The operations screen: the list, and the selected one's steps."""

from collections import Counter
from collections.abc import Container, Sequence
from itertools import pairwise

from stoker_console.formatting import duration
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.lines import Line, clip, text, width_of
from stoker_console.ui.drawing.palette import BRAND, MUTED, STRONG, WARNING
from stoker_console.ui.figures.lead import elapsed_s, finished_steps, lead_problem, steps_words
from stoker_console.ui.panels.marks import CHANGING
from stoker_console.ui.panels.operation import (
    canary_lines,
    fact_lines,
    history_table,
    operation_mark,
    phase_lines,
    step_lines,
)
from stoker_fleet.operation import Operation
from stoker_fleet.view import FleetView

_FEWEST_STEP_ROWS = 3


def history_body(
    view: FleetView, operations: Sequence[Operation], selected: int, marked: Container[int], width: int, height: int
) -> list[Line]:
    title = text("Operations", STRONG)
    if not operations:
        known = view.lead is not None
        empty = "None yet. Rebalances, scalings, reloads, rollbacks and moves come here." if known else "n/a"
        empty = "no operation matches the filter" if view.lead and view.lead.operations else empty
        return box([text(empty, MUTED)], width, height, (title, []))
    rows = FRAME_ROWS + 1 + min(len(operations), max(1, height // 3 - FRAME_ROWS - 1))
    listed = history_table(operations, view.at, width - FRAME_COLUMNS)
    order = "newest first" if all(a.id > b.id for a, b in pairwise(operations)) else ""
    lines = list_box(listed, selected, width, rows, (title, text(order, MUTED)), marked=marked)
    return lines + operation_box(view, operations[selected], width, height - rows)


def operation_box(view: FleetView, operation: Operation, width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    body = fact_lines(operation, inner, with_state=False)
    canary, phases = canary_lines(operation, inner), phase_lines(operation, inner) if operation.ended_at else []
    body = body[: max(1, rows - len(canary) - _FEWEST_STEP_ROWS)]
    if rows - len(body + canary + phases) < _FEWEST_STEP_ROWS:
        phases = []
    steps = step_lines(operation, inner, max(0, rows - len(body + canary + phases)))
    parts = [part for part in (canary, steps, phases) if part]
    roomy = len(body) + sum(len(part) + 1 for part in parts) <= rows
    for part in parts:
        body += [[], *part] if roomy else part

    state = operation_mark(operation) + text(f" {duration(elapsed_s(operation, view.at))}", MUTED)
    if operation.ended_at is None and lead_problem(view):
        state = text("waits for the lead", WARNING)
    title = text(f"#{operation.id} ", BRAND + STRONG) + text(operation.summary, STRONG)
    return box(body, width, height, (clip(title, inner - width_of(state) - 3), state), (_tally(operation, inner), []))


def _tally(operation: Operation, width: int) -> Line:
    done, total = finished_steps(operation), len(operation.steps)
    if total and operation.ended_at is None:
        return meter(done / total, min(total, width // 3), CHANGING) + text(f" {steps_words(operation)}", MUTED)
    states = Counter(step.state for step in operation.steps)
    tallies = ", ".join(f"{amount:,} {state}" for state, amount in sorted(states.items()))
    return text(f"steps: {tallies}", MUTED) if tallies else []
