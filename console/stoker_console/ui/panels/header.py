"""Which fleet this is, and how far to trust the screen."""

import math
from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, duration
from stoker_console.ui.drawing.lines import Line, clip, joined, space, spread, text, widest_that_fits, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, GOOD, MUTED, SIMULATED, STRONG, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.marks import utc_clock
from stoker_console.ui.panels.replay import replay_banner
from stoker_console.ui.time_travel import ReplayState
from stoker_core.words import counted
from stoker_fleet.incident import Severity
from stoker_fleet.state import State
from stoker_fleet.view import FleetView

NUMBERED_SCREENS = 10

_SHORT_TABS = {"Operations": "Ops", "Requests": "Reqs", "Transfers": "Xfer", "Speculation": "Spec"}
_SHORTEST_MODELS_COLUMNS = 12
_CLOCK_FROM_COLUMNS = 110


@dataclass(frozen=True)
class Session:
    """What the header says of the console itself."""

    note: str | None = None
    readonly: bool = False  # also during a replay
    printed: bool = False
    frozen_for_s: float | None = None
    screens: tuple[str, ...] = ()
    screen: str = ""
    context: str | None = None  # the operator's name for the fleet
    replay: ReplayState | None = None


def header(fleet: FleetFigures, session: Session, width: int, height: int) -> list[Line]:
    """The first row alone has the context, the mode and the data's age."""
    view = fleet.view
    name = clip(text(session.context or view.name, STRONG), width // 4)
    simulated = text(" SIMULATED ", SIMULATED) + space() if fleet.simulated else []
    transport = clip(text("KV over ", MUTED) + text(", ".join(fleet.wires) or UNKNOWN), max(24, width // 4))
    transport = [] if fleet.all_external else transport
    gateway, clock = clip(_gateway(view), width // 2), text(f"{utc_clock(view.at)} UTC", MUTED)
    if session.screens:
        second = _tabs(session, width - (width_of(clock) + 3 if width >= _CLOCK_FROM_COLUMNS else 0))
        extras = [_listed([gateway, transport, clock]), _listed([gateway, clock]), clock, []]
        extra = widest_that_fits(extras, width - width_of(second) - 3)
        has_gateway = extra in extras[:2]
        second = spread(second, extra + space(), width) if extra else clip(second, width)
    else:
        second, has_gateway = spread(space() + _listed([gateway, transport]), clock + space(), width), True

    if session.replay:
        first = replay_banner(session.replay, simulated + name, _incidents(view, brief=True), width)
    else:
        brand = text(" STOKER ", BRAND + BADGE) + space()
        status = _status(view, session, width - width_of(brand + simulated + name) - 2)
        left = widest_that_fits([brand + simulated + name, simulated + name], width - width_of(status) - 1)
        shown_gateway = [] if has_gateway and height > 1 else clip(_gateway(view, brief=True), width // 2)
        about = _about(fleet, session, shown_gateway, width - width_of(left + status) - 2)
        first = spread(_listed([left, *about]), status, width)
    return [first, second][:height]


def _about(fleet: FleetFigures, session: Session, gateway: Line, room: int) -> list[Line]:
    """The models, the note and the gateway. The models give way first."""
    parts = []
    for part in filter(width_of, (text(session.note or "", BRAND), gateway)):
        if width_of(part) + 3 <= room:
            parts.append(part)
            room -= width_of(part) + 3
    models = text(", ".join(fleet.models))
    fits = room - 3 >= min(width_of(models), _SHORTEST_MODELS_COLUMNS)
    return [clip(models, room - 3), *parts] if fits else parts


def _status(view: FleetView, session: Session, room: int) -> Line:
    readonly = text(" READ-ONLY ", WARNING + BADGE) if session.readonly else []
    choices = [
        joined([_incidents(view, brief), _freshness(view, session, brief), readonly], 1000, " " if brief else "  ")
        for brief in (False, True)
    ]
    return widest_that_fits(choices, room - 1) + space()


def _incidents(view: FleetView, brief: bool) -> Line:
    if not (incidents := view.open_incidents):
        return []
    style = BAD if any(each.severity is Severity.CRITICAL for each in incidents) else WARNING
    return text(f" ▲ {len(incidents) if brief else counted(len(incidents), 'incident')} ", style + BADGE)


def _tabs(session: Session, width: int) -> Line:
    """The open screen is in reverse, which shows without colour.

    Where not all names fit, the screens without a number fold into one hint. While one of those is open, they are
    named instead, and the first screens keep only their numbers.
    """
    numbered, more = session.screens[:NUMBERED_SCREENS], session.screens[NUMBERED_SCREENS:]

    def row(gap: str, names: dict[str, str], padded: bool) -> Line:
        line: Line = []
        after_open = False
        for number, screen in enumerate(session.screens, 1):
            key = f"{number % NUMBERED_SCREENS}{gap}" if screen in numbered else ""
            label, lead = names.get(screen, screen), "" if after_open and not padded else " "
            if screen == session.screen:
                line += text(f" {key}{screen if padded else label} ", BRAND + BADGE)
            elif key or label:
                line += text(lead + key, BRAND) + text(label + (" " if padded else ""), MUTED)
            else:
                continue
            after_open = screen == session.screen
        if more and not names.get(more[0], more[0]):
            line += text(">" if after_open else " >", BRAND) + text(f"{len(more)} more", MUTED)
        return line

    choices = [(" ", {}, True), ("", {}, True), ("", {}, False), ("", _SHORT_TABS, False)]
    if session.screen in more:
        choices += [("", _SHORT_TABS | dict.fromkeys(numbered[:n], ""), False) for n in range(1, len(numbered) + 1)]
    else:
        choices.append(("", _SHORT_TABS | dict.fromkeys(more, ""), False))
    unnamed = dict.fromkeys(session.screens, "") | {session.screen: f" {session.screen}"}
    return next((line for choice in choices if width_of(line := row(*choice)) <= width), row("", unnamed, False))


def _listed(parts: list[Line]) -> Line:
    return joined(parts, sum(width_of(part) + 3 for part in parts))


def _gateway(view: FleetView, brief: bool = False) -> Line:
    gateways = sorted(view.gateways, key=lambda gateway: gateway.state is not State.READY)
    if view.watch_only:
        return text("watching only", BRAND)
    if not gateways:
        return [] if brief else text("gateway ", MUTED) + text(UNKNOWN)
    first = gateways[0]
    line = text(first.url.removeprefix("http://"), MUTED) if brief else text(first.url)
    if first.state is not State.READY:
        line += text(f" {first.state}", WARNING if first.state is State.LOADING else BAD)
    return line + (text(f" +{len(gateways) - 1}", MUTED) if len(gateways) > 1 else [])


def _freshness(view: FleetView, session: Session, brief: bool) -> Line:
    if session.frozen_for_s is not None:
        return text(f" FROZEN {duration(int(session.frozen_for_s))} ", WARNING + BADGE)
    stale = [node for node in view.nodes if node.stale]
    ages_s = [node.age_s for node in stale if node.age_s is not None]
    if len(stale) == len(view.nodes):
        if ages_s:
            return text(f" STALE {duration(min(ages_s))} ", BAD + BADGE)
        if any(node.error is not None for node in stale):
            return text(" UNREACHABLE ", BAD + BADGE)
        return text("○ CONNECTING", WARNING)
    live = text("SNAPSHOT", MUTED + STRONG) if session.printed else text("● LIVE", GOOD + STRONG)
    if stale:
        age = f" {duration(max(ages_s))}" if ages_s else ""
        return text(f"{len(stale)}/{len(view.nodes)} {'' if brief else 'nodes '}stale{age}  ", WARNING) + live
    if session.printed:
        return live
    age_s = max(1, math.ceil(max(node.age_s or 0 for node in view.nodes)))  # whole seconds, so that it holds still
    return live + text(f" {age_s} s{'' if brief else ' old'}", MUTED)
