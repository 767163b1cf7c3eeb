"""Counts one request toward its side of a canary or a split."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_fleet.histogram import gaps_s
from stoker_fleet.traffic import VersionTraffic
from stoker_gateway.backend import Delta, RequestError

# Errors under 500 that another side would not have given. The rest are the client's mistakes, or a lack of room.
_OWN_FAULTS = ("request_crashes_workers", "unsupported_parameter", "images_not_supported")


class SideMeter:
    def __init__(self, side: VersionTraffic | None) -> None:
        self._side = side
        self._timed_tokens = 0
        self._last_s = time.monotonic()

    def note(self, delta: Delta) -> None:
        """Another engine's count may lag its text. Late tokens share the wait since the count last rose."""
        if (side := self._side) is None:
            return
        now_s, tokens = time.monotonic(), delta.usage.completion_tokens
        if not self._timed_tokens:
            side.ttft.add(now_s - self._last_s)
            self._timed_tokens, self._last_s = max(tokens, 1), now_s
        elif tokens > self._timed_tokens:
            for gap_s in gaps_s(now_s - self._last_s, tokens - self._timed_tokens):
                side.inter_token.add(gap_s)
            self._timed_tokens, self._last_s = tokens, now_s
        if delta.finish_reason:
            side.completed += 1
            side.cut_short += delta.finish_reason == "length"
            side.malformed_calls += delta.malformed_call
            side.output_tokens += tokens


@contextmanager
def metered(side: VersionTraffic | None) -> Iterator[SideMeter]:
    """With None it counts nothing."""
    try:
        yield SideMeter(side)
    except RequestError as error:
        if side and (error.status >= 500 or error.code in _OWN_FAULTS):
            side.failed += 1
        raise
