"""The cache screen: how its rows and columns are shared out, and its parts put together."""

from dataclasses import dataclass

from stoker_console.ui.drawing.lines import Line, beside, column_of, fit, space, spread, text
from stoker_console.ui.drawing.palette import MUTED
from stoker_console.ui.figures.cache import CacheFigures
from stoker_console.ui.panels.cache.lists import (
    LIST_FRAME_ROWS,
    Requests,
    WorkerRows,
    prefixes_box,
    requests_box,
    workers_box,
)
from stoker_console.ui.panels.cache.servers import servers_box
from stoker_console.ui.panels.cache.summary import SHORT_SUMMARY_ROWS, TALL_SUMMARY_ROWS, misses_box, summary_box
from stoker_console.ui.panels.cache.tiers import (
    SHORTEST_TIER_ROWS,
    TALLEST_TIER_ROWS,
    absent_rows,
    brief_rows,
    brief_tiers,
    tier_boxes,
)
from stoker_console.ui.panels.notices import warning_line
from stoker_fleet.routes import MAX_HOT_PREFIXES

_SIDE_FROM_COLUMNS = 118
_BOTH_LISTS_FROM_ROWS = 24
_SHORTEST_LIST_ROWS = LIST_FRAME_ROWS + 1
_USUAL_LIST_ROWS = LIST_FRAME_ROWS + 4
_ROWS_PER_WARNING = 14


@dataclass(frozen=True)
class CacheScene:
    fleet: CacheFigures
    shown: CacheFigures  # the fleet's again, or the selected worker's
    selected: int  # of `rows`
    requests: Requests
    prefers_prefixes: bool  # where only one of the two lists fits
    rows: WorkerRows


def cache_body(scene: CacheScene, width: int, height: int) -> list[Line]:
    lines = _warnings(scene.shown, width, max(1, height // _ROWS_PER_WARNING))
    height -= len(lines)
    if scene.shown.all_external:
        return lines + _servers(scene, width, height)
    return lines + (_wide if width >= _SIDE_FROM_COLUMNS else _narrow)(scene, width, height)


def _warnings(cache: CacheFigures, width: int, rows: int) -> list[Line]:
    warnings = cache.warnings if cache.worker else cache.fleet.unexplained_warnings
    lines = [fit(space() + warning_line(warning), width) for warning in warnings[:rows]]
    if hidden := len(warnings) - len(lines):
        lines[-1] = spread(space() + warning_line(warnings[rows - 1]), text(f"+{hidden} more: e ", MUTED), width)
    return lines


def _servers(scene: CacheScene, width: int, height: int) -> list[Line]:
    rows = max(_SHORTEST_LIST_ROWS, min(LIST_FRAME_ROWS + len(scene.rows.workers), height - _USUAL_LIST_ROWS))
    if not scene.fleet.routing or height - rows < _SHORTEST_LIST_ROWS:
        return servers_box(scene.fleet, scene.rows, scene.selected, width, height)
    return servers_box(scene.fleet, scene.rows, scene.selected, width, rows) + _one_list(scene, width, height - rows)


def _narrow(scene: CacheScene, width: int, height: int) -> list[Line]:
    """Rows are shared out by the fleet's figures, so that the list stays put as the selection moves."""
    spare = height - SHORT_SUMMARY_ROWS - brief_rows(scene.fleet, width)
    wanted = max(min(LIST_FRAME_ROWS + len(scene.fleet.workers) + 1, height // 4), _USUAL_LIST_ROWS)
    rows = max(wanted if spare - wanted >= TALL_SUMMARY_ROWS - SHORT_SUMMARY_ROWS else spare, _SHORTEST_LIST_ROWS)
    rows = max(rows, min(_SHORTEST_LIST_ROWS + 1, spare + len(scene.fleet.tiers)))  # at the cost of the tiers' flows
    left = width * 19 // 40
    lists = beside(
        workers_box(scene.fleet, scene.rows, scene.selected, left, rows), _one_list(scene, width - left, rows)
    )
    return _stack(scene.shown, width, height - rows, with_misses=True) + lists


def _wide(scene: CacheScene, width: int, height: int) -> list[Line]:
    cache, side = scene.shown, max(44, width * 3 // 8)
    misses_rows = min(max(_summary_rows(scene.fleet, width - side, height), TALL_SUMMARY_ROWS), height // 4)
    lines = misses_box(cache, side, misses_rows) if misses_rows >= TALL_SUMMARY_ROWS else []
    stack = _stack(cache, width - side, height, with_misses=not lines)
    free = height - len(lines)
    both = free >= _BOTH_LISTS_FROM_ROWS
    workers_rows = min(LIST_FRAME_ROWS + len(scene.fleet.workers) + 1, free * 2 // 5 if both else free // 2)
    lines += workers_box(scene.fleet, scene.rows, scene.selected, side, max(workers_rows, _SHORTEST_LIST_ROWS))
    if both:
        lines += prefixes_box(cache, side, min(LIST_FRAME_ROWS + MAX_HOT_PREFIXES, (height - len(lines)) * 4 // 9))
        lines += requests_box(cache, scene.requests, side, height - len(lines))
    else:
        lines += _one_list(scene, side, height - len(lines))
    return beside(column_of(stack, width - side, height), column_of(lines, side, height))


def _one_list(scene: CacheScene, width: int, height: int) -> list[Line]:
    if scene.prefers_prefixes:
        return prefixes_box(scene.shown, width, height, "v requests")
    return requests_box(scene.shown, scene.requests, width, height, "v prefixes")


def _stack(cache: CacheFigures, width: int, height: int, *, with_misses: bool) -> list[Line]:
    rows = _summary_rows(cache, width, height)
    tiers = (tier_boxes if _has_boxes(cache, height) else brief_tiers)(cache, width, height - rows)
    return summary_box(cache, width, rows, with_misses=with_misses) + tiers


def _has_boxes(cache: CacheFigures, height: int) -> bool:
    needed = TALL_SUMMARY_ROWS + SHORTEST_TIER_ROWS * len(cache.tiers) + absent_rows(cache)
    return bool(cache.tiers) and height >= needed


def _summary_rows(cache: CacheFigures, width: int, height: int) -> int:
    if not _has_boxes(cache, height):
        return max(SHORT_SUMMARY_ROWS, height - brief_rows(cache, width))
    height -= absent_rows(cache)
    spare = height - max(TALL_SUMMARY_ROWS, height // 5)
    tier_rows = max(SHORTEST_TIER_ROWS, min(spare // len(cache.tiers), TALLEST_TIER_ROWS))
    return height - tier_rows * len(cache.tiers)
