"""Usage is summed by the minute, the hour and the day at once, so that a long range reads few rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
KEPT_S = {MINUTE_S: 2 * DAY_S, HOUR_S: 35 * DAY_S, DAY_S: 400 * DAY_S}  # for each span, finest first


class Stretch(NamedTuple):
    span_s: int
    since: int
    until: int


def floor_to(span_s: int, at: float) -> int:
    return int(at // span_s) * span_s


def ceiling_to(span_s: int, at: float) -> int:
    return math.ceil(at / span_s) * span_s


def oldest_kept(span_s: int, now: float) -> int:
    return floor_to(DAY_S, now - KEPT_S[span_s])


def widened(since: float, until: float, now: float, longest_span_s: int) -> tuple[int, int]:
    """To the edges of the finest sums that are still kept of each end, and cut to what is kept at all."""

    def span_at(at: float) -> int:
        return next(span_s for span_s in KEPT_S if at >= oldest_kept(span_s, now))

    oldest = oldest_kept(longest_span_s, now)
    since, until = (max(oldest, min(at, floor_to(MINUTE_S, now) + MINUTE_S)) for at in (since, max(since, until)))
    return floor_to(span_at(since), since), ceiling_to(span_at(until), until)


def cover(since: int, until: int, spans_s: Sequence[int]) -> list[Stretch]:
    """The longest spans that fit, with shorter ones at the ends. `spans_s` are finest first."""
    if since >= until:
        return []
    *finer, span_s = spans_s
    first, last = ceiling_to(span_s, since), floor_to(span_s, until)
    if first >= last:
        return cover(since, until, finer)
    return [*cover(since, first, finer), Stretch(span_s, first, last), *cover(last, until, finer)]
