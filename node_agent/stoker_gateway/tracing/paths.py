"""The last minute's hand-offs, by who sent and who received."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.protocol import Pull
from stoker_fleet.histogram import Histogram
from stoker_fleet.tracing import ANY, WINDOW_S, TraceReport, TransferPath

MAX_PULLS = 8192  # beyond that, the window is shorter
SLOWEST_PATHS, SAMPLED_PATHS = 16, 32
SLOWEST_WORKERS = 12  # so that all of one node's fit
_FAILURE_WEIGHT_S = 5.0  # a pull that fails at once is as bad as one that times out

_Pair = tuple[str, str]


class _Entry(NamedTuple):
    at_s: float
    pair: _Pair
    pull: Pull
    bucket: int


@dataclass(slots=True)
class _Total:
    count: int = 0
    failed: int = 0
    moved_bytes: int = 0
    weight_s: float = 0.0
    buckets: dict[int, int] = field(default_factory=dict)

    def change(self, entry: _Entry, sign: int) -> None:
        pull = entry.pull
        self.count += sign
        self.failed += sign * (pull.error is not None)
        self.moved_bytes += sign * pull.moved_bytes
        self.weight_s += sign * (max(pull.seconds, _FAILURE_WEIGHT_S) if pull.error else pull.seconds)
        self.buckets[entry.bucket] = self.buckets.get(entry.bucket, 0) + sign
        if not self.buckets[entry.bucket]:
            del self.buckets[entry.bucket]


class PathLog:
    """Totals are kept as pulls enter and leave the window, so that a report adds nothing up."""

    def __init__(self, now_s: Callable[[], float]) -> None:
        self._now_s = now_s
        self._entries: deque[_Entry] = deque()
        self._pairs: dict[_Pair, _Total] = {}
        self._senders: dict[_Pair, _Total] = {}
        self._receivers: dict[_Pair, _Total] = {}
        self._all: dict[_Pair, _Total] = {}

    def add(self, sender: str, receiver: str, pull: Pull) -> None:
        seconds = Histogram()
        seconds.add(pull.seconds)
        self._entries.append(entry := _Entry(self._now_s(), (sender, receiver), pull, next(iter(seconds.counts))))
        self._change(entry, 1)
        self._expire()

    def every_path(self) -> list[TransferPath]:
        self._expire()
        return [_path(pair, total) for pair, total in self._pairs.items()]

    def report(self) -> TraceReport:
        self._expire()
        slowest = _slowest(self._pairs, SLOWEST_PATHS)
        shown = {(path.sender, path.receiver) for path in slowest}
        rest = [pair for pair in self._pairs if pair not in shown]
        count = min(len(rest), SAMPLED_PATHS)
        sample = [rest[index * len(rest) // count] for index in range(count)]
        return TraceReport(
            paths=slowest + [_path(pair, self._pairs[pair]) for pair in sample],
            path_count=len(self._pairs),
            senders=_slowest(self._senders, SLOWEST_WORKERS),
            receivers=_slowest(self._receivers, SLOWEST_WORKERS),
            all_pulls=next(iter(_slowest(self._all, 1)), None),
        )

    def _expire(self) -> None:
        entries, oldest_s = self._entries, self._now_s() - WINDOW_S
        while entries and (len(entries) > MAX_PULLS or entries[0].at_s < oldest_s):
            self._change(entries.popleft(), -1)

    def _change(self, entry: _Entry, sign: int) -> None:
        sender, receiver = entry.pair
        for totals, key in (
            (self._pairs, entry.pair),
            (self._senders, (sender, ANY)),
            (self._receivers, (ANY, receiver)),
            (self._all, (ANY, ANY)),
        ):
            total = totals.get(key) or totals.setdefault(key, _Total())
            total.change(entry, sign)
            if not total.count:
                del totals[key]


def _slowest(totals: dict[_Pair, _Total], count: int) -> list[TransferPath]:
    worst = heapq.nlargest(count, totals.items(), key=lambda item: item[1].weight_s / item[1].count)
    return [_path(pair, total) for pair, total in worst]


def _path(pair: _Pair, total: _Total) -> TransferPath:
    return TransferPath(*pair, total.count, total.failed, total.moved_bytes, Histogram(dict(total.buckets)))
