"""The traffic tiles: latency, throughput, requests and cache hits."""

from collections.abc import Callable, Sequence

from rich.style import Style

from stoker_console.formatting import count, duration, percent
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.chart import Bar
from stoker_console.ui.drawing.lines import Line, beside, figure, fit, joined, space, split_width, text
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.traffic import Period, Traffic
from stoker_console.ui.panels.tile import Stat, Tile, draw_tile
from stoker_fleet.histogram import Histogram

_FIVE_TILES_FROM_COLUMNS = 118
_TWO_ROWS_FROM_ROWS = 16
_NEAR_TARGET_SHARE = 0.8


def traffic_tiles(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    traffic, targets = fleet.traffic, fleet.view.targets
    ttft = _latency(
        ("Time to first token", "TTFT"), lambda period: period.total.ttft, traffic, targets.ttft_ms, palette.AMBER
    )
    inter_token = _latency(
        ("Inter-token latency", "Inter-token", "ITL"),
        lambda period: period.total.inter_token,
        traffic,
        targets.inter_token_ms,
        palette.BLUE,
    )
    throughput, requests, cache = _throughput(traffic.window), _requests(traffic), _cache(traffic.window)

    def row(tiles: Sequence[Tile], weights: Sequence[int], rows: int) -> list[Line]:
        widths = split_width(width, weights)
        return beside(*(draw_tile(tile, traffic, each, rows) for tile, each in zip(tiles, widths, strict=True)))

    if height >= _TWO_ROWS_FROM_ROWS:
        upper = row((ttft, inter_token), (1, 1), height - height // 2)
        return upper + row((throughput, requests, cache), (1, 1, 1), height // 2)
    if width >= _FIVE_TILES_FROM_COLUMNS:
        return row((ttft, inter_token, throughput, requests, cache), (25, 25, 23, 26, 21), height)
    return [*row((ttft, inter_token, throughput, cache), (21, 21, 20, 18), height - 1), _requests_line(traffic, width)]


def against_target(latency_s: float | None, target_s: float | None) -> Style:
    if latency_s is None or target_s is None:
        return palette.TEXT
    if latency_s > target_s:
        return palette.BAD
    return palette.WARNING if latency_s > _NEAR_TARGET_SHARE * target_s else palette.GOOD


def _latency(
    titles: Sequence[str],
    histogram: Callable[[Period], Histogram],
    traffic: Traffic,
    target_ms: float | None,
    gradient: palette.Gradient,
) -> Tile:
    target_s = None if target_ms is None else target_ms / 1000

    def bar(period: Period) -> Bar:
        p90_s = histogram(period).percentile_s(90)
        return Bar(p90_s, alarming=against_target(p90_s, target_s) is palette.BAD)

    latencies_s = {rank: histogram(traffic.window).percentile_s(rank) for rank in (50, 90, 99)}
    stats = [Stat(f"p{rank}", duration(each), against_target(each, target_s)) for rank, each in latencies_s.items()]
    footnote: Line = []
    if target_s is not None and bar(traffic.window).alarming:
        footnote = text(f"▲ p90 > {duration(target_s)}", palette.BAD)
    elif target_s is not None:
        footnote = text(f"target {duration(target_s)}", palette.MUTED)
    return Tile(titles, stats, gradient, "p90", bar, duration, target=target_s, footnote=footnote)


def _throughput(window: Period) -> Tile:
    stats = [
        Stat("output", count(window.per_s(window.total.output_tokens))),
        Stat("prompt", count(window.per_s(window.total.prompt_tokens))),
    ]
    return Tile(
        ("Throughput, tokens/s", "Tokens/s"),
        stats,
        palette.TEAL,
        "output",
        lambda period: Bar(period.per_s(period.total.output_tokens)),
        count,
        smoothing_s=5,
    )


def _requests(traffic: Traffic) -> Tile:
    window = traffic.window
    stats = [
        Stat("done/s", count(window.per_s(window.total.completed))),
        Stat("active", count(traffic.active)),
        Stat("waiting", count(traffic.waiting), palette.WARNING if traffic.waiting else palette.TEXT),
    ]

    def bar(period: Period) -> Bar:
        return Bar(period.per_s(period.total.completed), alarming=period.total.rejected + period.total.failed > 0)

    footnote = joined(_errors(window), 40, "  ")
    return Tile(("Requests",), stats, palette.VIOLET, "done/s", bar, count, smoothing_s=10, footnote=footnote)


def _cache(window: Period) -> Tile:
    stats = [
        Stat("hit rate", percent(window.cache_hit_share)),
        Stat("tok/s", count(window.per_s(window.total.cached_tokens))),
    ]
    return Tile(
        ("Prefix cache", "Cache"),
        stats,
        palette.GREEN,
        "hit rate",
        lambda period: Bar(period.cache_hit_share),
        percent,
        smoothing_s=5,
        ceiling=1.0,
    )


def _errors(window: Period) -> list[Line]:
    return [
        figure(
            count(amount if window.seconds else None), label, palette.BAD + palette.STRONG if amount else palette.TEXT
        )
        for amount, label in ((window.total.rejected, "rejected"), (window.total.failed, "failed"))
    ]


def _requests_line(traffic: Traffic, width: int) -> Line:
    """The Requests tile's figures, where there is no room for a fifth tile."""
    stale = traffic.stale_for_s is not None
    tile = _requests(traffic)
    parts = [figure(stat.value, stat.label, palette.MUTED if stale else stat.style) for stat in tile.stats]
    title = space(2) + text("Requests  ", palette.accent(tile.gradient) + palette.STRONG)
    return fit(title + joined([*parts, *_errors(traffic.window)], width - 12), width)
