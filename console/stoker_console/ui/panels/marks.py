"""How roles, states and times look, the same in every panel."""

import time

from rich.style import Style

from stoker_console.formatting import UNKNOWN, duration, percent, size
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.lines import Line, fit_right, joined, space, text
from stoker_console.ui.figures.lead import Split
from stoker_console.ui.figures.workers import Worker
from stoker_core.cache_report import TierReport
from stoker_core.protocol import Role
from stoker_core.report import Progress
from stoker_fleet.state import SERVING_STATES, Pin, State
from stoker_fleet.view import NodeView

ROLE_STYLES = {
    Role.PREFILL: palette.accent(palette.AMBER),
    Role.DECODE: palette.accent(palette.BLUE),
    Role.MIXED: palette.accent(palette.VIOLET),
}

PIN_MARKS = {Pin.PINNED: "◆", Pin.MOVED: "◇"}
CHANGING = palette.accent(palette.TEAL)  # whatever an operation is working on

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
    if worker.status.halted and worker.status.state is State.DOWN:
        return text("× halted", palette.BAD)
    if worker.status.retiring and worker.status.state in SERVING_STATES:
        return text("◑ retiring", CHANGING)
    glyph, style = _STATE_MARKS[worker.status.state]
    return text(f"{glyph} {worker.status.state}", style)


def role_mark(worker: Worker) -> Line:
    role, pin = worker.status.role, worker.status.pin
    return text(role, ROLE_STYLES[role]) + (text(f" {PIN_MARKS[pin]}") if pin else [])


def split_mark(split: Split) -> Line:
    parts = [
        text(f"{size}{role[0].upper()}", ROLE_STYLES[role])
        for size, role in zip(split, (Role.PREFILL, Role.DECODE, Role.MIXED), strict=True)
        if size
    ]
    return joined(parts, 40, " + ") or text("none", palette.MUTED)


def progress_mark(progress: Progress, bar_width: int) -> Line:
    phase = text(progress.phase[:20], CHANGING)
    if not progress.total_bytes:
        return phase + (text(f" {size(progress.done_bytes)}") if progress.done_bytes else [])
    share = progress.done_bytes / progress.total_bytes
    bar = space() + meter(share, bar_width, CHANGING) if bar_width >= 4 else []
    return phase + bar + fit_right(text(percent(share)), 5)


def tier_fill(tier: TierReport) -> str:
    if not tier.capacity_bytes:
        return UNKNOWN if tier.warning else "off"
    return percent(tier.used_bytes / tier.capacity_bytes)


def stale_mark(age_s: float) -> Line:
    return text(f"{duration(age_s)} old", palette.WARNING)


def silence_mark(node: NodeView) -> Line:
    """Nothing while it is live, or if it was never heard."""
    return stale_mark(node.age_s) if node.stale and node.age_s is not None else []


def figure_mark(figure: str, style: Style = palette.TEXT) -> Line:
    return text(figure, palette.MUTED if figure == UNKNOWN else style)


def key_hint(key: str, meaning: str) -> Line:
    return text(key, palette.BRAND + palette.STRONG) + text(f" {meaning}", palette.MUTED)


def utc_clock(at: float) -> str:
    return time.strftime("%H:%M:%S", time.gmtime(at))


def utc_moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(at))
