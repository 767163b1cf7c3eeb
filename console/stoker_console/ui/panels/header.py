"""Which fleet this is, and how far to trust the screen."""

from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, duration
from stoker_console.ui.drawing.lines import (
    Line,
    clip,
    joined,
    restyled,
    space,
    spread,
    text,
    widest_that_fits,
    width_of,
)
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, GOOD, MUTED, SELECTED, SIMULATED, STRONG, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.marks import utc_clock
from stoker_fleet.state import State
from stoker_fleet.view import FleetView


@dataclass(frozen=True)
class Session:
    """What the header says of the console itself."""

    note: str | None = None
    readonly: bool = False
    printed: bool = False
    frozen_for_s: float | None = None
    screens: tuple[str, ...] = ()
    screen: str = ""


def header(fleet: FleetFigures, session: Session, width: int, height: int) -> list[Line]:
    brand = text(" STOKER ", BRAND + BADGE) + space()
    if fleet.simulated:
        brand += text(" SIMULATED ", SIMULATED) + space()
    mode = [_freshness(fleet.view, session), text(" READ-ONLY ", WARNING + BADGE) if session.readonly else []]
    status = joined(mode, width, "  ") + space()
    name, note = clip(text(fleet.view.name, STRONG), width // 4), text(session.note or "", BRAND)
    room = width - width_of(brand + status + _listed([name, note])) - 4
    models = clip(text(", ".join(fleet.models)), max(room, 12))
    first = spread(brand + _listed([name, models, note]), status, width)
    if height == 1:
        return [first]

    gateway, clock = clip(_gateway(fleet.view), width // 2), text(f"{utc_clock(fleet.view.at)} UTC", MUTED)
    transport = clip(text("KV over ", MUTED) + text(", ".join(fleet.wires) or UNKNOWN), max(24, width // 4))
    if not session.screens:
        return [first, spread(space() + _listed([gateway, transport]), clock + space(), width)]
    tabs = _tabs(session, width)
    contexts = [_listed([gateway, transport, clock]), _listed([gateway, clock]), gateway, clock, []]
    return [first, spread(tabs, widest_that_fits(contexts, width - width_of(tabs) - 2) + space(), width)]


def _tabs(session: Session, width: int) -> Line:
    """Short of room, only the open screen is named."""
    named: Line = []
    numbered: Line = []
    for number, name in enumerate(session.screens, 1):
        key = text(f" {number} ", BRAND)
        tab = restyled(key + text(f"{name} "), SELECTED) if name == session.screen else key + text(f"{name} ", MUTED)
        named += tab
        numbered += tab if name == session.screen else key
    return widest_that_fits([named, numbered], width - 2)


def _listed(parts: list[Line]) -> Line:
    return joined(parts, sum(width_of(part) + 3 for part in parts))


def _gateway(view: FleetView) -> Line:
    gateways = sorted(view.gateways, key=lambda gateway: gateway.state is not State.READY)
    if not gateways:
        return text("gateway ", MUTED) + text(UNKNOWN)
    first = gateways[0]
    line = text(first.url)
    if first.state is not State.READY:
        line += text(f" {first.state}", WARNING if first.state is State.LOADING else BAD)
    return line + (text(f" +{len(gateways) - 1}", MUTED) if len(gateways) > 1 else [])


def _freshness(view: FleetView, session: Session) -> Line:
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
    if not stale:
        return live
    age = f" {duration(max(ages_s))}" if ages_s else ""
    return text(f"{len(stale)}/{len(view.nodes)} nodes stale{age}  ", WARNING) + live
