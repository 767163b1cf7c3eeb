"""How much detail is kept, and for how long."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from stoker_fleet.history.archive import LONGEST_ROW_S, MAX_TRAFFIC_ROWS, Stretch
from stoker_fleet.history.reel import Reel
from stoker_fleet.history.traffic_rows import row_of, total_of
from stoker_fleet.timeline import EntryKind


class Stage(NamedTuple):
    age_s: int
    frames: int  # of so many, one stays
    traffic_s: int


STAGES = (Stage(3600, 5, 10), Stage(12 * 3600, 30, LONGEST_ROW_S))
DETAIL_S = {EntryKind.ALERT: (300, 600), EntryKind.RESOLVED: (60, 60), EntryKind.ACTION: (30, 60)}  # before, after
_BATCH_S = 300
_MOST_BATCHES = 4  # at a time, so that catching up does not hold up a frame

Window = tuple[float, float]


def frame_interval_s(workers: int) -> float:
    """Each divides a minute, so that all agents record at the same times."""
    return 2.0 if workers <= 200 else 5.0 if workers <= 500 else 10.0


def thin(reel: Reel, now: float, interval_s: float) -> None:
    for stage in STAGES:
        for _ in range(_MOST_BATCHES):
            ((done,),) = reel.rows("SELECT coalesce(max(until), 0) FROM thinned WHERE age_s = ?", stage.age_s)
            done = done if done <= now else 0  # the clock was set back
            ((oldest,),) = reel.rows("SELECT min(at) FROM frames WHERE at >= ?", done)
            if oldest is None or (since := int(oldest // _BATCH_S * _BATCH_S)) + _BATCH_S > now - stage.age_s:
                break
            until = since + _BATCH_S
            windows = _detailed(reel, since, until)
            for minute in range(since, until, LONGEST_ROW_S):
                with reel.database.conn:
                    _merge_traffic(reel, minute, stage.traffic_s, windows)
            with reel.database.conn:
                _drop_frames(reel, since, until, stage.frames * interval_s, windows)
                reel.rows("INSERT OR REPLACE INTO thinned VALUES (?, ?)", stage.age_s, until)


def _detailed(reel: Reel, since: float, until: float) -> list[Window]:
    query = "SELECT DISTINCT CAST(at AS INTEGER) FROM entries WHERE at BETWEEN ? AND ? AND kind = ?"
    return [
        (at - before_s, at + 1 + after_s)
        for kind, (before_s, after_s) in DETAIL_S.items()
        for (at,) in reel.rows(query, since - after_s, until + before_s, kind.value)
    ]


def _touches(windows: list[Window], since: float, until: float) -> bool:
    return any(start <= until and since <= end for start, end in windows)


def _drop_frames(reel: Reel, since: float, until: float, spacing_s: float, windows: list[Window]) -> None:
    """A run keeps its first and last frames, so that gaps stay as they were."""
    ends = "(SELECT min(at) FROM frames WHERE run = f.run), (SELECT max(at) FROM frames WHERE run = f.run)"
    last_slot = None
    for at, *edges in reel.rows(f"SELECT at, {ends} FROM frames f WHERE at >= ? AND at < ? ORDER BY at", since, until):
        if at // spacing_s == last_slot and at not in edges and not _touches(windows, at, at):
            reel.rows("DELETE FROM frames WHERE at = ?", at)
        last_slot = at // spacing_s


def _merge_traffic(reel: Reel, minute: int, span_s: int, windows: list[Window]) -> None:
    for first in range(minute, minute + LONGEST_ROW_S, span_s):
        rows = [] if _touches(windows, first, first + span_s) else reel.traffic(Stretch(first, first + span_s))
        if len(rows) == MAX_TRAFFIC_ROWS or all(row.span_s >= span_s for row in rows):
            continue
        by_node = defaultdict(list)
        for row in rows:
            by_node[row.node].append(row)
        merged = [row_of(node, replace(total_of(own), second=first), span_s) for node, own in by_node.items()]
        reel.rows("DELETE FROM traffic WHERE second >= ? AND second < ?", first, first + span_s)
        reel.add_traffic(merged)
