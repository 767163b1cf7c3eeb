"""The top row, which says who is hurt: latency against its targets, errors, throughput, and the cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.style import Style

from stoker_console.formatting import UNKNOWN, count, duration, percent
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.chart import Bar
from stoker_console.ui.drawing.lines import Line, beside, split_width, text
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.traffic import Period, Traffic
from stoker_console.ui.panels.tiers import tiers_tile
from stoker_console.ui.panels.tile import Stat, Tile, draw_tile
from stoker_core.external import Figure
from stoker_fleet.histogram import Histogram

_FIVE_TILES_FROM_COLUMNS = 118
_TWO_ROWS_FROM_ROWS = 20
_NEAR_TARGET_SHARE = 0.8


def traffic_tiles(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    traffic, targets = fleet.traffic, fleet.view.targets
    ttft = _latency(("Time to first token", "TTFT"), lambda each: each.ttft, traffic, targets.ttft_ms, palette.AMBER)
    titles = ("Inter-token latency", "Inter-token", "ITL")
    inter_token = _latency(titles, lambda each: each.inter_token, traffic, targets.inter_token_ms, palette.BLUE)
    ttft, inter_token = _as_known(ttft, traffic, Figure.TTFT), _as_known(inter_token, traffic, Figure.INTER_TOKEN)
    requests = _as_known(_requests(traffic), traffic, Figure.ENDINGS)
    throughput = _as_known(_throughput(traffic), traffic, Figure.GENERATED_TOKENS)

    def row(tiles: Sequence[Tile], weights: Sequence[int], rows: int) -> list[Line]:
        """A weight beyond the tiles is the cache's."""
        widths = split_width(width, weights)
        drawn = [draw_tile(tile, traffic, each, rows) for tile, each in zip(tiles, widths, strict=False)]
        return beside(*drawn, *(tiers_tile(fleet, each, rows) for each in widths[len(tiles) :]))

    if height >= _TWO_ROWS_FROM_ROWS:
        upper = row((ttft, inter_token), (1, 1), height - height // 2)
        return upper + row((requests, throughput), (1, 1, 1), height // 2)
    if width >= _FIVE_TILES_FROM_COLUMNS:
        return row((ttft, inter_token, requests, throughput), (25, 25, 25, 21, 25), height)
    return row((ttft, inter_token, throughput if traffic.watched else _errors(traffic)), (21, 21, 16, 22), height)


def complaints(fleet: FleetFigures) -> list[str]:
    """What clients would say of the last minute, worst first."""
    window, targets, found = fleet.traffic.window, fleet.view.targets, []
    if fleet.traffic.stale_for_s is not None:
        return []
    if window.errors:
        found.append(f"{percent(window.error_share)} of requests fail or are rejected")
    for name, histogram, target_ms in (
        ("TTFT", window.ttft, targets.ttft_ms),
        ("inter-token latency", window.inter_token, targets.inter_token_ms),
    ):
        if target_ms and against_target(histogram.percentile_s(90), target_ms / 1000) is BAD:
            found.append(f"{name} is over its target")
    return found + [f"{phase} is slow" for phase in fleet.slow_phases]


def against_target(latency_s: float | None, target_s: float | None) -> Style:
    if latency_s is None or target_s is None:
        return TEXT
    if latency_s > target_s:
        return BAD
    return WARNING if latency_s > _NEAR_TARGET_SHARE * target_s else GOOD


def _as_known(tile: Tile, traffic: Traffic, figure: Figure) -> Tile:
    if not traffic.knows(figure):
        headline = replace(tile.headline, value=UNKNOWN)
        return replace(tile, headline=headline, verdicts=[[]], footnotes=[[]], unreported=True)
    coverage = traffic.coverage(figure)
    if coverage is None or tile.alarming:
        return tile
    return replace(tile, footnotes=[text(coverage, WARNING), text("partial", WARNING)])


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
        return Bar(p90_s, alarming=against_target(p90_s, target_s) is BAD)

    latencies = histogram(traffic.window)
    style = against_target(latencies.percentile_s(90), target_s)
    # The target is for p90, so a tail above it is worth a look and no more.
    tail_style = WARNING if against_target(latencies.percentile_s(99), target_s) is BAD else TEXT
    styles = {50: TEXT, 90: style, 99: BAD if style is BAD else tail_style}
    stats = [Stat(f"p{rank}", duration(latencies.percentile_s(rank)), each) for rank, each in styles.items()]
    verdicts: list[Line] = [[]]
    footnotes = [text(f"target {duration(target_s)}" if target_s else "no target", MUTED)]
    if style is BAD and target_s:
        verdicts = [text(words, BAD + STRONG) for words in ("▲ over target", "▲ over")]
        late = percent(latencies.share_above(target_s))
        footnotes = [text(f"{late} {words} {duration(target_s)}", BAD) for words in ("take over", "over", ">")]
    elif style is not TEXT:
        wordings = ("● on target", "● ok") if style is GOOD else ("◐ near target", "◐ near")
        verdicts = [text(words, style) for words in wordings]
    headline = Stat("p90", stats[1].value, TEXT if style is GOOD else style)
    return Tile(titles, headline, stats, gradient, "p90", bar, duration, 1, target_s, verdicts, footnotes, style is BAD)


def _requests(traffic: Traffic) -> Tile:
    window = traffic.window
    amounts = {"rejected": window.total.rejected, "failed": window.total.failed}
    counted = window.seconds and not traffic.watched  # a server misses much of what goes wrong for its clients
    stats = [
        Stat(label, count(each if counted or each else None), BAD if each else TEXT) for label, each in amounts.items()
    ]
    share, rate = percent(window.error_share), count(window.per_s(window.ended))
    if window.errors:
        verdicts = [text(f"▲ {share}{words}", BAD + STRONG) for words in (" errors", "")]
    else:
        verdicts = [text(words, GOOD) for words in ("● no errors", "● ok")] if window.ended and counted else [[]]
    return Tile(
        ("Requests",),
        Stat("a second", rate),
        [*stats, Stat("cancelled", count(window.total.cancelled if counted else None))],
        palette.VIOLET,
        "requests/s",
        lambda period: Bar(period.per_s(period.ended), alarming=period.errors > 0),
        count,
        smoothing_s=5,
        verdicts=verdicts,
        footnotes=[text(f"{rate} req/s", MUTED)],
        alarming=window.errors > 0,
    )


def _errors(traffic: Traffic) -> Tile:
    """The requests' tile where it is narrow. Its chart lies flat while all is well."""
    window, tile = traffic.window, _requests(traffic)
    return replace(
        tile,
        titles=("Errors",),
        plotted="errors/s",
        bar=lambda period: Bar(period.per_s(period.errors), alarming=period.errors > 0),
        verdicts=[tile.verdicts[-1], *([text(percent(window.error_share), BAD + STRONG)] if window.errors else [])],
    )


def _throughput(traffic: Traffic) -> Tile:
    window = traffic.window
    output = count(window.per_s(window.total.output_tokens) if traffic.knows(Figure.GENERATED_TOKENS) else None)
    stats = [
        Stat("output", output),
        Stat(
            "prompt", count(window.per_s(window.total.prompt_tokens) if traffic.knows(Figure.PROMPT_TOKENS) else None)
        ),
        Stat("streams", count(traffic.active)),
    ]
    return Tile(
        ("Throughput, tokens/s", "Tokens/s"),
        Stat("output", output),
        stats,
        palette.TEAL,
        "output",
        lambda period: Bar(period.per_s(sum(sample.output_tokens for sample in period.samples))),
        count,
        smoothing_s=5,
        footnotes=[text(f"last {window.seconds} s", MUTED) if window.seconds else []],
    )
