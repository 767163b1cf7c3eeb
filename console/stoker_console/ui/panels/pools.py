"""A request's way through the fleet, left to right: how long each phase takes, and the load on whatever does it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stoker_console.formatting import UNKNOWN, byte_rate, count, duration, percent
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import meter, stacked_meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import Bar, chart, round_ceiling
from stoker_console.ui.drawing.lines import (
    Line,
    beside,
    figure,
    fit,
    fit_right,
    joined,
    space,
    split_width,
    spread,
    text,
    widest_that_fits,
    width_of,
)
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, FAINT, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import KvShares, Pool
from stoker_console.ui.panels.marks import ROLE_STYLES
from stoker_console.ui.panels.tile import bars_of
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.tracing import Phase

_GRADIENTS = {
    Phase.QUEUE: palette.VIOLET,
    Phase.PREFILL: palette.AMBER,
    Phase.TRANSFER: palette.TEAL,
    Phase.DECODE: palette.BLUE,
}
_WEIGHTS = (15, 23, 16, 23)
_TIME_COLUMNS = 11
_SMOOTHING_S = 5
_HEADROOM = 1.2


@dataclass(frozen=True)
class _Load:
    rows: list[Line]  # two
    size: list[Line] = field(default_factory=lambda: [[]])  # for the top edge, longest first
    footnotes: list[Line] = field(default_factory=list)  # most important first
    pressing: int = 0  # the row to keep where only one fits


def pipeline(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    arrow = [text("►", BRAND) if row == (height - 1) // 2 else space() for row in range(height)]
    blocks: list[list[Line]] = []
    for phase, each in zip(Phase, split_width(width - len(Phase) + 1, _WEIGHTS), strict=True):
        blocks += [arrow, _stage(fleet, phase, each, height)]
    return beside(*blocks[1:])


def pool_line(pool: Pool, width: int) -> Line:
    """For mixed workers, which do both jobs and so run under the whole pipeline; or for any, where there is none."""
    title = space(2) + text(f"{pool.role.capitalize()} ", ROLE_STYLES[pool.role] + STRONG) + _sizes(pool)[0] + space(2)
    gauges = [gauge + space(2) for gauge in _gauges(pool, max(14, width // 4 - 2))]
    left = title + gauges[0] + gauges[1]
    return fit(left + joined(_activity(pool), width - width_of(left) - 1), width)


def _stage(fleet: FleetFigures, phase: Phase, width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    load, slow = _load(fleet, phase, inner), phase in fleet.slow_phases
    times = _times(fleet, phase, inner)
    if rows > 3:
        body = [joined(times, inner, "   "), *_chart(fleet, phase, inner, rows - 3)]
    elif inner >= _TIME_COLUMNS + 5:
        body = [fit(times[0], _TIME_COLUMNS) + _chart(fleet, phase, inner - _TIME_COLUMNS, 1)[0]]
    else:
        body = [times[0]]
    body += load.rows if rows > 2 else [load.rows[load.pressing]]
    name = text(phase.capitalize(), (BAD if slow else palette.accent(_GRADIENTS[phase])) + STRONG)
    top = (name, widest_that_fits(load.size, inner - width_of(name) - 2))
    footnotes = [text(" ▲ SLOW ", BAD + BADGE) if slow else [], *load.footnotes]
    return box(body, width, height, top, (joined(footnotes, inner), []), BAD if slow else FAINT)


def _times(fleet: FleetFigures, phase: Phase, width: int) -> list[Line]:
    """Where only the first fits, it is the percentile that shows the trouble."""
    shown = fleet.slow_phases.get(phase)
    histogram, stale = fleet.traffic.window.phase(phase), fleet.traffic.stale_for_s is not None
    times = {}
    for rank in (50, 90, 99):
        seconds = histogram.percentile_s(rank)
        style = MUTED if stale or seconds is None else (BAD if rank == shown else TEXT) + STRONG
        times[rank] = text(f"p{rank} ", MUTED) + text(duration(seconds), style)
    ranks = [shown or 90, 90 if shown == 99 else 99]
    return [times[rank] for rank in ([50, 90, 99] if width >= 4 * _TIME_COLUMNS - 6 else ranks)]


def _chart(fleet: FleetFigures, phase: Phase, columns: int, rows: int) -> list[Line]:
    traffic = fleet.traffic
    bars = bars_of(traffic, lambda period: Bar(period.phase(phase).percentile_s(90)), columns, _SMOOTHING_S)
    ceiling = round_ceiling(_HEADROOM * max((bar.value or 0.0 for bar in bars), default=0.0))
    gradient = palette.RED if phase in fleet.slow_phases else _GRADIENTS[phase]
    return chart(bars, rows, ceiling, gradient if traffic.stale_for_s is None else palette.GREY, None)


def _load(fleet: FleetFigures, phase: Phase, width: int) -> _Load:
    if phase is Phase.QUEUE:
        return _queues(fleet, width)
    if phase is Phase.TRANSFER:
        return _flow(fleet, width)
    pool = fleet.pools[Role.PREFILL if phase is Phase.PREFILL else Role.DECODE]
    if not pool.ready and pool.running is None:
        return _Load([widest_that_fits(_stand_in(pool, fleet.pools), width), []], _sizes(pool))
    return _Load(
        _gauges(pool, width), _sizes(pool), _activity(pool, roomy=width >= 24), int(bool(pool.kv and pool.kv.crowded))
    )


def _queues(fleet: FleetFigures, width: int) -> _Load:
    queues = [pool.queued for pool in fleet.pools.values() if pool.queued is not None]
    rows = []
    for amount, labels in (
        (fleet.traffic.waiting, ("waiting at gateways", "waiting")),
        (sum(queues) if queues else None, ("queued on workers", "queued")),
    ):
        style = MUTED if amount is None else (WARNING if amount else TEXT) + STRONG
        rows.append(figure(count(amount), labels[width < 24], style))
    return _Load(rows, pressing=int(sum(queues) > (fleet.traffic.waiting or 0)))


def _flow(fleet: FleetFigures, width: int) -> _Load:
    bytes_per_s = fleet.kv_flow_bytes_per_s
    rate = text(byte_rate(bytes_per_s), STRONG if bytes_per_s else MUTED)
    shaft, style = ("━", palette.accent(palette.TEAL)) if bytes_per_s else ("╌", FAINT)
    over = text("KV over ", MUTED) + text(", ".join(fleet.wires) or UNKNOWN)
    if width < 24:
        return _Load([rate, widest_that_fits([over, over[1:], text(over[1].text.partition(" ")[0])], width)])
    return _Load([spread(text(shaft * (width - 12) + "►", style), rate, width), over])


def _gauges(pool: Pool, width: int) -> list[Line]:
    style, kv, bar_width = ROLE_STYLES[pool.role], pool.kv or KvShares(0.0, 0.0), max(0, width - 10)
    kv_style = palette.pressure(kv.held) if kv.crowded else style
    held = text(percent(kv.held if pool.kv else None), (kv_style if kv.crowded else TEXT) + STRONG)
    busy = text(percent(pool.busy_share), STRONG)
    return [
        text("busy ", MUTED) + meter(pool.busy_share, bar_width, style) + fit_right(busy, 5),
        text("KV   ", MUTED) + stacked_meter(kv.held, kv.reusable, bar_width, kv_style) + fit_right(held, 5),
    ]


def _activity(pool: Pool, *, roomy: bool = True) -> list[Line]:
    running = figure(count(pool.running), "running" if roomy else "run")
    queued = figure(count(pool.queued), "queued", WARNING) if pool.queued else []
    return [queued, running, figure(count(pool.tokens_per_s), "tok/s")]


def _sizes(pool: Pool) -> list[Line]:
    if pool.size and pool.stale == pool.size:
        return [text(f"{pool.size} stale", WARNING)]
    if pool.ready < pool.size:
        return [text(f"{pool.ready}/{pool.size}{suffix}", WARNING) for suffix in (" ready", "")]
    if not pool.size:
        return [text("empty", MUTED)]
    return [text(counted(pool.size, "worker"), MUTED), text(f"×{pool.size}", MUTED)]


def _stand_in(pool: Pool, every_pool: Mapping[Role, Pool]) -> list[Line]:
    """Who does the job of a pool that has no serving worker, longest wording first."""
    others = [other.role for other in every_pool.values() if other.ready]
    if pool.stale:  # a worker whose agent is silent may well be serving
        wordings = ["no recent report"]
    elif not others:
        wordings = ["no worker ready"]
    else:
        other = others[-1]
        wordings = [f"the {other} pool does both jobs", f"{other} does both jobs", f"{other} does both"]
    return [text(wording, MUTED) for wording in wordings]
