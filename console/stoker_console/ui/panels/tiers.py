"""The cache in one tile: what each tier serves, and how full it is."""

from stoker_console.formatting import UNKNOWN, percent, size
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import Bar, chart
from stoker_console.ui.drawing.lines import (
    Line,
    figure,
    fit,
    fit_centre,
    fit_right,
    space,
    text,
    widest_that_fits,
    width_of,
)
from stoker_console.ui.drawing.palette import BAD, MUTED, STRONG, TEXT
from stoker_console.ui.figures.cache import PEERS, CacheFigures, fill_share, hit_share, tier_of
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import kv_shares
from stoker_console.ui.panels.cache.marks import source_style
from stoker_console.ui.panels.tile import bars_of
from stoker_core.cache_report import TierName
from stoker_core.external import Figure
from stoker_fleet.cache_history import CacheSample

_SIZES_FROM_COLUMNS = 32
_SMOOTHING_S = 5
_ONLY_SOME = ("only some servers count hits", "on Cache, by server", "see Cache")


def tiers_tile(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    if fleet.all_external:
        return _servers_tile(fleet, width, height)
    cache = CacheFigures(fleet)
    hits = (None if cache.is_large else cache.recent) or cache.now  # a large fleet has hits enough in its last seconds
    body = [_tier(cache, name, hits, inner) for name in TierName]
    if rows > len(body) and (from_peers := hit_share(hits, PEERS)):
        body.append(fit(text(PEERS, source_style(PEERS)), 7) + fit_right(text(percent(from_peers), STRONG), 4))
    if rows > len(body):
        body.insert(0, space(7) + fit_right(text("HITS", MUTED), 4) + fit(text(" FILL", MUTED), inner - 11))
        bottom: tuple[Line, Line] = ([], [])
    else:
        bottom = (text("hits", MUTED), text("fill", MUTED))
    if rows - len(body) >= 2:
        bars = bars_of(fleet.traffic, lambda period: Bar(period.cache_hit_share), inner, _SMOOTHING_S)
        stale = fleet.traffic.stale_for_s is not None
        body += chart(bars, rows - len(body), 1.0, palette.GREY if stale else palette.GREEN, None)
        bottom = ([], text("hit rate", MUTED))
    share = hit_share(hits) if cache.now or fleet.traffic.stale_for_s else fleet.traffic.window.cache_hit_share
    return box(body, width, height, _top(share, inner), bottom)


def _top(hits: float | None, width: int) -> tuple[Line, Line]:
    total = figure(percent(hits), "hits", MUTED if hits is None else STRONG)
    titles = [text(title, palette.accent(palette.GREEN) + STRONG) for title in ("Prefix cache", "Cache")]
    return widest_that_fits(titles, width - width_of(total) - 2), total


def _servers_tile(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    """Other engines show no tiers. Their hit rate would be too low unless every one of them counts its hits."""
    inner, rows, traffic = width - FRAME_COLUMNS, height - FRAME_ROWS - 1, fleet.traffic
    kv = kv_shares([report for worker in fleet.workers if (report := worker.report)])
    held, style = kv.held if kv else None, source_style(TierName.DEVICE)
    gauge = text("KV ", MUTED) + meter(held, max(0, inner - 8), style) + fit_right(text(percent(held), STRONG), 5)
    if traffic.watched:
        counted = traffic.knows(Figure.CACHED_TOKENS) and not traffic.coverage(Figure.CACHED_TOKENS)
    else:  # a gateway learns of hits only from answers, which may never mention them
        counted = any(sample.cached_tokens for sample in fleet.view.traffic)
    bars = bars_of(traffic, lambda period: Bar(period.cache_hit_share if counted else None), inner, _SMOOTHING_S)
    plot = chart(bars, rows, 1.0, palette.GREEN if traffic.stale_for_s is None else palette.GREY, None)
    top = _top(traffic.window.cache_hit_share if counted else None, inner)
    if not counted and rows > 1:
        why = _ONLY_SOME if traffic.coverage(Figure.CACHED_TOKENS) else ("not reported",)
        plot[(rows - 1) // 2] = fit_centre(widest_that_fits([text(each, MUTED) for each in why], inner), inner)
    return box([gauge, *plot], width, height, top, ([], text("hit rate", MUTED)))


def _tier(cache: CacheFigures, name: TierName, hits: CacheSample | None, width: int) -> Line:
    if (tier := tier_of(cache.now, name)) is None:
        return fit(text(name, MUTED), 7) + fit_right(text("off" if cache.is_off(name) else UNKNOWN, MUTED), 4)
    share = hit_share(hits, name)
    served = fit_right(text(percent(share), MUTED if share is None else STRONG), 4)
    # A cache at its size is doing its job. One whose volume has no room is not.
    bypassed = name is TierName.DISK and any(report.tiers.disk.full for report in cache.reports)
    fill = text("FULL", BAD + STRONG) if bypassed else text(percent(fill_share(tier)), TEXT)
    fill = space() + fit_right(fill, max(3, width_of(fill)))
    if width >= _SIZES_FROM_COLUMNS:
        fill += fit_right(text(size(tier.capacity_bytes), MUTED), 8)
    left = fit(text(name, source_style(name)), 7 if width > 18 or TierName.CLUSTER in cache.tiers else 6)
    left += served + space()
    bar_width = max(0, width - width_of(left + fill))
    return left + meter(fill_share(tier), bar_width, BAD if bypassed else source_style(name)) + fill
