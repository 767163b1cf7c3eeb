"""Which fleet this is, and how far to trust the screen."""

from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, duration
from stoker_console.ui.drawing.lines import Line, clip, fit, joined, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, GOOD, MUTED, STRONG, WARNING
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


def header(fleet: FleetFigures, session: Session, width: int, height: int) -> list[Line]:
    brand = text(" STOKER ", BRAND + BADGE) + space()
    mode = [_freshness(fleet.view, session), text(" READ-ONLY ", WARNING + BADGE) if session.readonly else []]
    status = joined(mode, width, "  ") + space()
    clock = text(f"{utc_clock(fleet.view.at)} UTC", MUTED)
    name = clip(text(fleet.view.name, STRONG), width // 4)
    models = text(", ".join(fleet.models))
    transport = text("KV over ", MUTED) + text(", ".join(fleet.transports) or UNKNOWN)
    context = [clip(_gateway(fleet.view), width // 2), clip(transport, 24), text(session.note or "", BRAND)]
    if height == 1:
        left = brand + _listed([name, clip(models, width // 4), *context])
        if width_of(left + clock + status) + 4 <= width:
            status = clock + space(2) + status
        return [spread(left, status, width)]
    second = space() + _listed(context)
    fits_clock = width_of(second + clock) + 3 <= width
    return [
        spread(brand + _listed([name, models]), status, width),
        spread(second, clock + space(), width) if fits_clock else fit(second, width),
    ]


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
