"""Operations as the console and the command line both draw them: a list, and one in full."""

from collections.abc import Callable, Mapping, Sequence

from rich.style import Style

from stoker_console.formatting import count, duration, percent, short_version
from stoker_console.ui.drawing.lines import Line, clip, fit, hanging, space, text, width_of
from stoker_console.ui.drawing.palette import BAD, FAINT, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.lead import elapsed_s, longest_phases_s
from stoker_console.ui.panels.canary import probe_mark
from stoker_console.ui.panels.marks import CHANGING, progress_mark, utc_clock, utc_moment
from stoker_fleet.operation import CanarySide, Operation, OperationState, Step, StepState

_OPERATION_MARKS = {
    OperationState.RUNNING: ("◐", CHANGING),
    OperationState.UNDOING: ("◑", WARNING),
    OperationState.DONE: ("✓", GOOD),
    OperationState.FAILED: ("×", BAD),
    OperationState.CANCELLED: ("○", WARNING),
}
_STEP_MARKS = {
    StepState.WAITING: ("·", FAINT),
    StepState.RUNNING: ("◐", CHANGING),
    StepState.DONE: ("✓", GOOD),
    StepState.FAILED: ("×", BAD),
    StepState.SKIPPED: ("-", MUTED),
}
_CANARY_FIGURES: dict[str, Callable[[CanarySide], str]] = {
    "DONE": lambda side: count(side.completed),
    "FAILED": lambda side: count(side.failed),
    "TTFT p90": lambda side: duration(side.ttft_p90_s),
    "ITL p90": lambda side: duration(side.inter_token_p90_s),
    "MEAN TOKENS": lambda side: count(side.mean_output_tokens),
    "CUT SHORT": lambda side: percent(side.cut_short_share),
}
_PRESSING = (StepState.RUNNING, StepState.FAILED, StepState.WAITING)
_LONGEST_SUBJECT_COLUMNS = 20
_WIDE_COLUMNS = 130
_DAY_S = 86_400


def operation_mark(operation: Operation) -> Line:
    glyph, style = _OPERATION_MARKS[operation.state]
    return text(f"{glyph} {operation.state}", style)


def history_table(operations: Sequence[Operation], now: float, width: int) -> list[Line]:
    """A narrow one leaves out the reasons, and the date of what began in the last day."""
    wide = width >= _WIDE_COLUMNS

    def row(operation: Operation) -> list[Line]:
        recent = not wide and now - operation.started_at < _DAY_S
        began = utc_clock(operation.started_at) if recent else utc_moment(operation.started_at)[: 19 if wide else 10]
        return [
            text(str(operation.id), MUTED),
            text(began, MUTED),
            operation_mark(operation),
            text(duration(elapsed_s(operation, now))),
            clip(text(operation.actor), width // 6),
            text(operation.summary),
            text(_why(operation), MUTED) if wide else [],
        ]

    headings = ["ID", "UTC", "STATE", "TOOK", "BY", "OPERATION", "WHY" if wide else ""]
    return table(headings, [row(operation) for operation in operations], width, right=(0, 3))


def history_lines(operations: Sequence[Operation], now: float, width: int) -> list[Line]:
    """The table, with any reason that it leaves out under its row."""
    heading, *rows = history_table(operations, now, width)
    lines = [heading]
    for row, operation in zip(rows, operations, strict=True):
        why = _why(operation) if width < _WIDE_COLUMNS else ""
        lines += [row, *(hanging(space(4), why, width, MUTED) if why else [])]
    return lines


def _why(operation: Operation) -> str:
    return "; ".join(filter(None, (operation.reason, operation.cause)))


def operation_lines(operation: Operation, width: int) -> list[Line]:
    """All that is recorded of it."""
    lines = hanging(text(f"#{operation.id} ", MUTED), operation.summary, width, STRONG) + fact_lines(operation, width)
    for part in (canary_lines(operation, width), step_lines(operation, width), phase_lines(operation, width)):
        lines += [[], *part] if part else []
    return lines


def fact_lines(operation: Operation, width: int, with_state: bool = True) -> list[Line]:
    outcome = operation.state.value
    if operation.ended_at:
        outcome += f" after {duration(operation.ended_at - operation.started_at)}"
    facts = [
        ("began", f"{utc_moment(operation.started_at)} UTC by {operation.actor}", TEXT),
        ("why", operation.reason, TEXT),
        ("state", outcome if with_state else None, _OPERATION_MARKS[operation.state][1]),
        ("cause", operation.cause, WARNING if operation.cancelled_by else BAD),
    ]
    return [
        line for label, fact, style in facts if fact for line in hanging(fit(text(label, MUTED), 6), fact, width, style)
    ]


def canary_lines(operation: Operation, width: int) -> list[Line]:
    def row(age: str, side: CanarySide) -> list[Line]:
        name = text(f"{age} {short_version(side.version)}", CHANGING if age == "new" else TEXT)
        return [
            name,
            *(
                text(show(side), BAD if side.failed and key == "FAILED" else TEXT)
                for key, show in _CANARY_FIGURES.items()
            ),
        ]

    rows = [row(age, side) for age, side in zip(("old", "new"), operation.canary, strict=False)]
    if not rows:
        return []
    lines = table(["CANARY", *_CANARY_FIGURES], rows, width, right=range(1, 7))
    for age, side in zip(("old", "new"), operation.canary, strict=False):
        lines += [clip(text(f"{age} probe  ", MUTED) + probe_mark(side), width)] if side.probe else []
    if operation.canary_fault and operation.canary_fault not in (operation.cause or ""):
        lines += hanging(text("× ", BAD), operation.canary_fault, width, BAD)
    return lines


def phase_lines(operation: Operation, width: int) -> list[Line]:
    phases_s = longest_phases_s(operation)
    return _packed(text("Longest of each phase: ", MUTED), _phase_times(phases_s), width, TEXT) if phases_s else []


def _phase_times(phases_s: Mapping[str, float]) -> list[str]:
    return [f"{phase} {duration(seconds)}" for phase, seconds in phases_s.items()]


def _packed(lead: Line, items: Sequence[str], width: int, style: Style) -> list[Line]:
    """A list to the right of `lead`, broken only between items."""
    lines = [lead]
    for index, item in enumerate(items):
        part = text(item + (", " if index < len(items) - 1 else ""), style)
        if index and width_of(lines[-1] + part) > width:
            lines.append(space(width_of(lead)))
        lines[-1] = lines[-1] + part
    return lines


def step_lines(operation: Operation, width: int, height: int | None = None) -> list[Line]:
    """With a `height`, those that are running or that failed, then their neighbours."""
    steps = operation.steps
    subject_width = min(max((width_of(text(step.subject)) for step in steps), default=0), _LONGEST_SUBJECT_COLUMNS)
    if height is None:
        return [line for step in steps for line in _step(step, subject_width, width)]
    states = [step.state for step in steps]
    focus = next((states.index(state) for state in _PRESSING if state in states), len(steps) - 1)
    chosen: dict[int, list[Line]] = {}
    for index in sorted(range(len(steps)), key=lambda at: (states[at] not in _PRESSING[:2], abs(at - focus))):
        lines = _step(steps[index], subject_width, width)
        if len(lines) > height and chosen:
            break
        chosen[index] = lines[:height]
        height -= len(chosen[index])
    return [line for index in sorted(chosen) for line in chosen[index]]


def step_detail(step: Step) -> str:
    return "; ".join(filter(None, (step.note, ", ".join(_phase_times(step.phases_s)))))


def _step(step: Step, subject_width: int, width: int) -> list[Line]:
    glyph, style = _STEP_MARKS[step.state]
    shade = MUTED if step.state in (StepState.WAITING, StepState.SKIPPED) else TEXT
    lead = text(f"{glyph} ", style) + fit(text(step.subject, shade + STRONG), subject_width) + space(2)
    lines = hanging(lead, step.text, width, shade)
    free = width - width_of(lines[-1]) - 2
    if step.state is StepState.RUNNING and step.progress:
        inline, spent_s = free >= 26, step.phases_s.get(step.progress.phase, 0.0)
        doing = progress_mark(step.progress, min(30, (free if inline else width - width_of(lead)) - 18))
        if spent_s >= 1 and not step.progress.total_bytes:
            doing += text(f" {duration(int(spent_s))}", MUTED)
        return [*lines[:-1], lines[-1] + space(2) + doing] if inline else [*lines, space(width_of(lead)) + doing]
    detail, shade = step_detail(step), BAD if step.state is StepState.FAILED else MUTED
    if width_of(text(detail)) <= free or not detail:
        return [*lines[:-1], lines[-1] + (space(2) + text(detail, shade) if detail else [])]
    indent = space(width_of(lead) if width_of(lead + text(detail)) <= width else 4)
    lines += hanging(indent, step.note, width, shade) if step.note else []
    return lines + (_packed(indent, _phase_times(step.phases_s), width, MUTED) if step.phases_s else [])
