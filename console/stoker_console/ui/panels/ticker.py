"""The lines under the header: an incident, a lead that is down, operations, advice, an old file, or the last change."""

from stoker_console.formatting import age, duration
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.lines import Line, clip, fit, joined, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, MUTED, STRONG, WARNING
from stoker_console.ui.figures.fleet_files import file_problem
from stoker_console.ui.figures.lead import (
    advice_of,
    advised,
    current_step,
    elapsed_s,
    finished_steps,
    lead_problem,
    running_operations,
)
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.marks import CHANGING, progress_mark
from stoker_console.ui.panels.operation import operation_mark
from stoker_fleet.history.frames import UNRECORDED
from stoker_fleet.incident import Incident, Severity
from stoker_fleet.operation import Advice, LeadStatus, Operation, OperationState
from stoker_fleet.view import FleetView

_MOST_ROWS = 3


def news_count(view: FleetView) -> int:
    if lead_problem(view):
        return 1
    return len(running_operations(view)) + len(advice_of(view)) + bool(file_problem(view))


def ticker(view: FleetView, session: Session, width: int) -> list[Line]:
    """A few at most, the most pressing first."""
    if any(node.id == view.lead_id and node.error == UNRECORDED for node in view.nodes):
        return [fit(space() + text("▲ The lead recorded nothing at this time", BAD + STRONG), width)]
    if problem := lead_problem(view):
        parts = [text(f"▲ {problem}", BAD + STRONG), text("operations wait", BAD), text("other nodes go on", MUTED)]
        return [fit(space() + joined(parts, width - 2), width)]
    lines = [_progress(operation, view.at, width - 2) for operation in running_operations(view)]
    offered = not (session.readonly or session.printed or view.open_incidents)  # then `A` applies a remedy
    lines += [_advice(view, each, offered and not index, width - 2) for index, each in enumerate(advice_of(view))]
    if problem := file_problem(view):
        lines.append(text(f"▲ {problem}", WARNING))
    if view.lead and not lines:
        lines = [_at_rest(view.lead, view.at, width - 2)]
    return [fit(space() + line, width) for line in lines[:_MOST_ROWS]]


def incident_line(incident: Incident, view: FleetView, offered: bool, width: int) -> Line:
    """`offered` says that `A` would apply this one's remedy."""
    style, remedy = BAD if incident.severity is Severity.CRITICAL else WARNING, incident.remedy
    left = text(f" ▲ {incident.summary}", style + STRONG)
    right = text(f" {age(view.at - incident.opened_at)}", MUTED)
    if offered:
        right += text("  A", BRAND + STRONG) + text(" fix" if remedy.has_fix else " what to do", MUTED)
    return spread(joined([left, text(remedy.text, MUTED)], width - width_of(right) - 2), right + space(), width)


def _progress(operation: Operation, now: float, width: int) -> Line:
    undoing = operation.state is OperationState.UNDOING
    style, done, total = WARNING if undoing else CHANGING, finished_steps(operation), len(operation.steps)
    right = text(duration(elapsed_s(operation, now)), MUTED)
    if total:
        right = meter(done / total, width // 10, style) + text(f" {done}/{total} ", STRONG) + right
    badge = text(f" #{operation.id} {'UNDOING ' if undoing else ''}", style + BADGE) + space()
    room, doing = width - width_of(badge + right) - 2, []
    if step := current_step(operation):
        doing = text(f"{step.subject[:20]} ", MUTED)
        doing += progress_mark(step.progress, 0) if step.progress else text(step.text, MUTED)
    summary = clip(text(operation.summary, STRONG), max(room // 2, room - width_of(doing) - 3))
    return spread(badge + joined([summary, clip(doing, room - width_of(summary) - 3)], room), right, width)


def _advice(view: FleetView, advice: Advice, offered: bool, width: int) -> Line:
    left = text(" ADVICE ", WARNING + BADGE) + text(f" {advised(view, advice.change)}", STRONG)
    key = text(" A", BRAND + STRONG) + text(" apply", MUTED) if offered else []
    return spread(left + text(f": {advice.reason}"), key, width)


def _at_rest(lead: LeadStatus, now: float, width: int) -> Line:
    left = text("autopilot ", MUTED) + text(lead.autopilot)
    if not lead.operations:
        return left + text(" · no operation yet", MUTED)
    last = lead.operations[-1]
    left += text(f" · last: #{last.id} {last.summary}", MUTED)
    ago = text(f" {age(now - (last.ended_at or now))} ago", MUTED)
    return spread(left, space() + operation_mark(last) + ago, width)
