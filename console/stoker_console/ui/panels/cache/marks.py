"""How tiers, causes and flows look, the same in every part of the cache screen."""

import math
from collections.abc import Callable

from msgspec.structs import astuple
from rich.style import Style

from stoker_console.formatting import byte_rate, percent
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import EMPTY, HOLLOW, SOLID, parts_bar
from stoker_console.ui.drawing.chart import Bar, chart, round_ceiling
from stoker_console.ui.drawing.lines import Line, fit_centre, space, text
from stoker_console.ui.drawing.palette import FAINT, MUTED, STRONG
from stoker_console.ui.figures.cache import PEERS, CacheFigures, Source, fill_share, hit_share, tier_of
from stoker_core.cache_report import TierName
from stoker_fleet.cache_history import CacheSample, TierSample
from stoker_fleet.routes import Misses

LEASED, OWNERLESS, DOWN, UP, IN = "▣", "×", "▼", "▲", "◄"
FILL_LEGEND = ((SOLID, "active"), (LEASED, "leased"), (HOLLOW, "reusable"), (EMPTY, "free"))

GRADIENTS: dict[Source, palette.Gradient] = {
    TierName.DEVICE: palette.AMBER,
    TierName.HOST: palette.GREEN,
    TierName.DISK: palette.BLUE,
    TierName.CLUSTER: palette.VIOLET,
    PEERS: palette.TEAL,
}
CAUSES = {  # in the order of `Misses`
    "new": MUTED,
    "evicted": palette.BAD,
    "routed away": palette.WARNING,
    "unread": palette.accent(palette.VIOLET),
}

_PULSE = (3, 2, 1, 0, 1)  # shades of a gradient
_LONGEST_FLOW_LABEL_COLUMNS = 13


def source_style(source: Source) -> Style:
    return palette.accent(GRADIENTS[source])


def by_cause(misses: Misses) -> dict[str, int]:
    return dict(zip(CAUSES, astuple(misses), strict=True))


def fill_parts(tier: TierSample) -> tuple[int, int, int]:
    """Active, leased and reusable bytes."""
    return tier.active_bytes, tier.leased_bytes, max(0, tier.used_bytes - tier.active_bytes - tier.leased_bytes)


def fill_styles(name: TierName) -> tuple[Style, Style, Style]:
    return GRADIENTS[name][3], palette.BRAND, GRADIENTS[name][1]


def fill_bar(cache: CacheFigures, name: TierName, tier: TierSample, width: int) -> Line:
    parts = list(zip(fill_parts(tier), (SOLID, LEASED, HOLLOW), fill_styles(name), strict=True))
    if name is TierName.DEVICE and cache.ownership and (leaked := min(cache.ownership.ownerless_bytes, parts[1][0])):
        parts[1:2] = [(parts[1][0] - leaked, *parts[1][1:]), (leaked, OWNERLESS, palette.BAD)]
    return parts_bar([(amount / tier.capacity_bytes, glyph, style) for amount, glyph, style in parts], width)


def fill_figure(tier: TierSample) -> Line:
    return text(percent(fill_share(tier)), STRONG)


def hits_bar(cache: CacheFigures, width: int) -> Line:
    parts = [(hit_share(cache.recent, source) or 0.0, SOLID, source_style(source)) for source in cache.sources]
    return parts_bar(parts, width, least_cells=0)


def flow(cache: CacheFigures, arrow: str, source: Source, bytes_per_s: int, words: str, width: int) -> Line:
    """A stream around its rate: wider for a larger flow, with a pulse that moves on each second."""
    label = space() + text(byte_rate(bytes_per_s), STRONG if bytes_per_s else MUTED)
    label += text(f" {words} " if words else " ", MUTED)
    if not bytes_per_s or cache.now is None:
        return fit_centre(text(arrow, FAINT) + label + text(arrow, FAINT), width)
    rates = [max(tier.written_bytes_per_s, tier.read_bytes_per_s) for tier in cache.now.tiers.values()]
    room = (width - _LONGEST_FLOW_LABEL_COLUMNS - len(words)) // 2
    arrows = max(1, round(room * math.sqrt(bytes_per_s / max(bytes_per_s, *rates))))
    phase = int(cache.fleet.view.at)
    shades = [GRADIENTS[source][_PULSE[(phase - step) % len(_PULSE)]] for step in range(arrows)]
    stream = [segment for shade in shades for segment in text(arrow, shade)]
    return fit_centre(stream[::-1] + label + stream, width)


def of_tier(name: TierName, value: Callable[[TierSample], float | None]) -> Callable[[CacheSample], float | None]:
    return lambda sample: value(tier) if (tier := tier_of(sample, name)) else None


def history_chart(
    cache: CacheFigures,
    value: Callable[[CacheSample], float | None],
    gradient: palette.Gradient,
    width: int,
    height: int = 1,
    ceiling: float | None = None,
) -> list[Line]:
    """With no `ceiling`, the scale follows the data."""
    bars = [Bar(value(sample) if sample else None) for sample in cache.series(width)]
    ceiling = ceiling or round_ceiling(max((bar.value or 0.0 for bar in bars), default=0.0))
    return chart(bars, height, ceiling, gradient, None)
