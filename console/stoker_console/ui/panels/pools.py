"""The pools side by side, with the KV that flows from prefill to decode."""

from collections.abc import Mapping

from stoker_console.formatting import byte_rate, count, percent
from stoker_console.ui.drawing.bars import meter, stacked_meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import (
    Line,
    beside,
    figure,
    fit_centre,
    fit_right,
    joined,
    space,
    split_width,
    text,
    widest_that_fits,
    width_of,
)
from stoker_console.ui.drawing.palette import BRAND, FAINT, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import KvShares, Pool
from stoker_console.ui.panels.marks import ROLE_STYLES, counted
from stoker_core.protocol import Role


def pools(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    roles = [role for role in Role if role is not Role.MIXED or fleet.pools[role].size]
    flow_width = max(11, width // (3 * len(roles) + 1))
    widths = split_width(width - flow_width, [1] * len(roles))
    boxes = [_pool(fleet.pools[role], fleet.pools, each, height) for role, each in zip(roles, widths, strict=True)]
    return beside(boxes[0], _flow(fleet.kv_flow_bytes_per_s, flow_width, height), *boxes[1:])


def _pool(pool: Pool, every_pool: Mapping[Role, Pool], width: int, height: int) -> list[Line]:
    inner, style = width - FRAME_COLUMNS, ROLE_STYLES[pool.role]
    name = text(pool.role.capitalize(), style + STRONG)
    sizes = _sizes(pool)
    top = (name, widest_that_fits(sizes, inner - width_of(name) - 2))
    if not pool.ready and pool.running is None:
        return box([widest_that_fits(_stand_in(pool, every_pool), inner)], width, height, top)

    rate = figure(count(pool.tokens_per_s), "tok/s", STRONG)
    queued_style = WARNING if pool.queued else TEXT
    loads = [
        joined([figure(count(pool.running), running), figure(count(pool.queued), queued, queued_style)], 40, gap)
        for running, queued, gap in (("running", "queued", " · "), ("run", "queued", " "))
    ]
    load = widest_that_fits(loads, inner)
    if height - FRAME_ROWS == 1:
        busy = figure(percent(pool.busy_share), "busy", STRONG)
        bar_width = inner - 21
        bar = meter(pool.busy_share, bar_width, style) + space() if bar_width >= 4 else []
        left = bar + busy
        return box([left + fit_right(rate, inner - width_of(left))], width, height, top, (load, []))

    kv, bar_width = pool.kv or KvShares(0.0, 0.0), inner - 10
    body = [
        text("busy ", MUTED) + meter(pool.busy_share, bar_width, style) + _share(pool.busy_share),
        text("KV   ", MUTED)
        + stacked_meter(kv.held, kv.reusable, bar_width, style)
        + _share(kv.held if pool.kv else None),
    ]
    if width_of(load + rate) + 2 <= inner:
        return box(body, width, height, top, (load, rate))
    return box([body[0], rate], width, height, top, (load, []))


def _share(share: float | None) -> Line:
    return fit_right(text(percent(share), STRONG), 5)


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
    elif pool.role is Role.MIXED or not others:
        wordings = ["no worker ready"]
    else:
        other = others[-1]
        wordings = [f"the {other} pool does both jobs", f"{other} does both jobs", f"{other} does both"]
    return [text(wording, MUTED) for wording in wordings]


def _flow(bytes_per_s: float | None, width: int, height: int) -> list[Line]:
    rate = byte_rate(bytes_per_s)
    shaft, style = ("━", BRAND) if bytes_per_s else ("╌", FAINT)
    rows = [text("KV", MUTED), text(shaft * (width - 3) + "►", style), text(rate, STRONG if bytes_per_s else MUTED)]
    return [fit_centre(row, width) for row in rows + [[]] * (height - len(rows))]
