"""How phases and outcomes look. Phases differ in shape, so they read without colour."""

from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.lines import Line, joined, text
from stoker_fleet.tracing import Outcome, Phase, RequestRecord

PHASE_STYLES = {
    Phase.QUEUE: palette.accent(palette.VIOLET),
    Phase.PREFILL: palette.accent(palette.AMBER),
    Phase.TRANSFER: palette.accent(palette.TEAL),
    Phase.DECODE: palette.accent(palette.BLUE),
}
PHASE_GLYPHS = {Phase.QUEUE: "□", Phase.PREFILL: "■", Phase.TRANSFER: "►", Phase.DECODE: "━"}

_OUTCOME_MARKS = {
    Outcome.RUNNING: ("◐", palette.accent(palette.TEAL)),
    Outcome.COMPLETED: ("✓", palette.GOOD),
    Outcome.REJECTED: ("▲", palette.WARNING),
    Outcome.FAILED: ("×", palette.BAD),
    Outcome.CANCELLED: ("○", palette.MUTED),
    Outcome.INVALID: ("○", palette.MUTED),
}


def outcome_mark(outcome: Outcome) -> Line:
    glyph, style = _OUTCOME_MARKS[outcome]
    return text(f"{glyph} {outcome}", style)


def phase_mark(phase: Phase) -> Line:
    return text(phase, PHASE_STYLES[phase])


def phase_legend(width: int) -> Line:
    parts = [text(PHASE_GLYPHS[phase], PHASE_STYLES[phase]) + text(f" {phase}", palette.MUTED) for phase in Phase]
    return joined(parts, width, "  ")


def phase_bar(record: RequestRecord, width: int) -> Line:
    """Its whole life, in order. Spans too short for a cell are left out, so that the bar is true to scale."""
    line: Line = []
    drawn = 0
    for span in record.spans:
        end = round(width * record.end_of(span) / record.elapsed_s) if record.elapsed_s > 0 else width
        if (cells := min(end, width) - drawn) > 0:
            line += text(PHASE_GLYPHS[span.phase] * cells, PHASE_STYLES[span.phase])
            drawn += cells
    return line
