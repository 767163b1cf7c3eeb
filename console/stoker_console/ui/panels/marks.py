"""How roles, states and times look, the same in every panel."""

import time

from stoker_console.formatting import duration
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.figures.workers import Worker
from stoker_core.protocol import Role
from stoker_fleet.state import State

ROLE_STYLES = {
    Role.PREFILL: palette.accent(palette.AMBER),
    Role.DECODE: palette.accent(palette.BLUE),
    Role.MIXED: palette.accent(palette.VIOLET),
}

_STATE_MARKS = {
    State.LOADING: ("◐", palette.WARNING),
    State.READY: ("●", palette.GOOD),
    State.CORDONED: ("○", palette.WARNING),
    State.DRAINING: ("◑", palette.WARNING),
    State.STALLED: ("▲", palette.BAD),
    State.DOWN: ("×", palette.BAD),
}


def state_mark(worker: Worker) -> Line:
    if worker.node.stale:
        return text("? stale" if worker.node.status else "? unknown", palette.WARNING)
    glyph, style = _STATE_MARKS[worker.status.state]
    return text(f"{glyph} {worker.status.state}", style)


def stale_mark(age_s: float) -> Line:
    return text(f"{duration(age_s)} old", palette.WARNING)


def utc_clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(at))


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
