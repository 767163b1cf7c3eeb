"""The rule for hand-offs that are slow or fail at one place in the prefill-by-decode grid."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache

from stoker_core.words import named
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding, Key
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.diagnosis.words import duration, size
from stoker_fleet.histogram import Histogram
from stoker_fleet.incident import IncidentKind, Severity
from stoker_fleet.state import State
from stoker_fleet.tracing import ANY, WINDOW_S, TransferPath

_SLOW_S = 0.3  # nothing quicker is worth a page, however much quicker the rest are
_TIMES_WORSE = 4.0
_LEAST_BAD, _LEAST_OTHERS = 3, 3  # hand-offs
_LEAST_BAD_SHARE = 0.1
_MOST_SUSPECTS = 4
_SLOW_TRANSFER_S = 2.0


@cache
def _bucket_s(bucket: int) -> float:
    return Histogram({bucket: 1}).percentile_s(100) or 0.0


@dataclass
class _Tally:
    count: int = 0
    failed: int = 0
    moved_bytes: int = 0
    buckets: Counter[int] = field(default_factory=Counter)

    def add(self, path: TransferPath) -> None:
        self.count += path.count
        self.failed += path.failed
        self.moved_bytes += path.moved_bytes
        self.buckets.update(path.seconds.counts)

    def plus(self, other: "_Tally") -> "_Tally":
        moved_bytes = self.moved_bytes + other.moved_bytes
        return _Tally(self.count + other.count, self.failed + other.failed, moved_bytes, self.buckets + other.buckets)

    def without(self, part: "_Tally") -> "_Tally":
        moved_bytes = self.moved_bytes - part.moved_bytes
        return _Tally(self.count - part.count, self.failed - part.failed, moved_bytes, self.buckets - part.buckets)

    def slower_than(self, limit_s: float) -> int:
        return sum(count for bucket, count in self.buckets.items() if _bucket_s(bucket) > limit_s)

    def percentile_s(self, percent: float) -> float:
        return Histogram(self.buckets).percentile_s(percent) or 0.0

    @property
    def bytes_per_s(self) -> float:
        spent_s = sum(count * _bucket_s(bucket) for bucket, count in self.buckets.items())
        return self.moved_bytes / spent_s if spent_s else 0.0


@dataclass(frozen=True)
class _Suspect:
    id: str
    own: _Tally
    others: _Tally
    slow: int
    failed: int


def slow_transfers(scene: Scene) -> Iterator[Finding]:
    reports = [gateway.traces for gateway in scene.gateways]
    if all(report.path_count <= len(report.paths) for report in reports):
        yield from _findings(scene, [path for report in reports for path in report.paths], _Tally())
        return
    # A large fleet reports only the totals of its slowest senders and receivers, and of everyone.
    everyone = _tally(report.all_pulls for report in reports if report.all_pulls)
    found: dict[Key, Finding] = {}
    for totals in ([t for r in reports for t in r.receivers], [t for r in reports for t in r.senders]):
        found |= {each.key: each for each in _findings(scene, totals, everyone.without(_tally(totals)))}
    yield from found.values()


def _tally(paths: Iterable[TransferPath]) -> _Tally:
    tally = _Tally()
    for path in paths:
        tally.add(path)
    return tally


def _ends(path: TransferPath) -> set[str]:
    return {path.sender, path.receiver} - {ANY}


def _findings(scene: Scene, paths: list[TransferPath], unlisted: _Tally) -> Iterator[Finding]:
    def is_steady(worker_id: str) -> bool:
        """Hand-offs fail when a worker dies, and those of a cordoned one no longer matter."""
        worker = scene.workers.get(worker_id)
        return worker is not None and worker.state is State.READY and not scene.disturbed_within(worker_id, WINDOW_S)

    def node_of(worker_id: str) -> str:
        return scene.workers[worker_id].node

    paths = [path for path in paths if all(map(is_steady, _ends(path)))]
    for _ in range(_MOST_SUSPECTS):
        everyone = _tally(paths)
        if everyone.failed + everyone.slower_than(_SLOW_S) < _LEAST_BAD:
            return
        everyone = everyone.plus(unlisted)
        # A worker is blamed only where its node cannot be, as when every path ends on that node.
        if (suspect := _worst(paths, everyone, node_of) or _worst(paths, everyone, str)) is None:
            return
        blamed = {end for path in paths for end in _ends(path) if suspect.id in (end, node_of(end))}
        yield _finding(scene, suspect, sorted(blamed))
        paths = [path for path in paths if not _ends(path) & blamed]


def _worst(paths: list[TransferPath], everyone: _Tally, place_of: Callable[[str], str]) -> _Suspect | None:
    """The place that accounts for the most bad hand-offs, of those whose own are far worse than everyone else's."""
    places: dict[str, _Tally] = {}
    for path in paths:
        for place in set(map(place_of, _ends(path))):
            places.setdefault(place, _Tally()).add(path)
    suspects = [suspect for place in sorted(places) if (suspect := _judge(place, places[place], everyone))]
    return max(suspects, key=lambda each: (each.slow + each.failed, -each.own.count), default=None)


def _judge(place: str, own: _Tally, everyone: _Tally) -> _Suspect | None:
    others = everyone.without(own)

    def stands_out(bad: int, others_bad: int) -> int:
        least_share = max(_LEAST_BAD_SHARE, _TIMES_WORSE * others_bad / others.count)
        return bad if bad >= _LEAST_BAD and bad / own.count >= least_share else 0

    if others.count < _LEAST_OTHERS:
        return None
    limit_s = max(_SLOW_S, _TIMES_WORSE * others.percentile_s(50))
    slow = stands_out(own.slower_than(limit_s), others.slower_than(limit_s))
    if own.bytes_per_s * _TIMES_WORSE > others.bytes_per_s:  # it only has the longer prompts
        slow = 0
    failed = stands_out(own.failed, others.failed)
    return _Suspect(place, own, others, slow, failed) if slow or failed else None


def _finding(scene: Scene, suspect: _Suspect, workers: list[str]) -> Finding:
    own, others, node_id = suspect.own, suspect.others, scene.node_of[suspect.id]
    what = f"take {duration(own.percentile_s(99))}, against {duration(others.percentile_s(50))} elsewhere"
    evidence = [
        f"{suspect.slow} of its {own.count} hand-offs in {WINDOW_S} s were slow; {own.failed} failed and recomputed",
        f"They move {size(own.bytes_per_s)}/s, and the others {size(others.bytes_per_s)}/s",
        f"The bad paths all begin or end at {named(workers)}, on {node_id}",
    ]
    if suspect.slow:
        evidence.append("Clients feel it as a pause before the second token, and only in the slowest requests")
    text = f"Cordon {suspect.id}, so that traffic avoids it"
    return Finding(
        kind=IncidentKind.SLOW_TRANSFER,
        scope=suspect.id,
        subject=suspect.id,
        severity=Severity.WARNING,
        summary=f"KV transfers of {suspect.id} {what if suspect.slow else f'fail: {own.failed} of {own.count}'}",
        cause=f"The network link of {node_id} is degraded, or has fallen back to a slower wire",
        remedy=remedies.on_node(text, Verb.CORDON, node_id)
        if suspect.id == node_id
        else remedies.on_worker(text, Verb.CORDON, scene.workers[suspect.id]),
        evidence=evidence,
        workers=workers,
        opens_after_s=_SLOW_TRANSFER_S,
    )
