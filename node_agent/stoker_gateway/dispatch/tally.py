"""What the lead needs to know of requests: their shapes, for planning, and each version's showing in a canary."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_fleet.traffic import MAX_SHAPES, RequestShape, VersionTraffic
from stoker_gateway.backend import Delta
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.dispatch.versions import Versions
from stoker_gateway.side_meter import SideMeter, metered


class Progress:
    """One request, on one version."""

    def __init__(self, shape: RequestShape, meter: SideMeter) -> None:
        self._shape = shape
        self._meter = meter

    def note(self, delta: Delta) -> None:
        shape = self._shape
        shape.cached_tokens, shape.output_tokens = delta.usage.cached_tokens, delta.usage.completion_tokens
        shape.finished = delta.finish_reason is not None
        self._meter.note(delta)


class Tally:
    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self._shapes: dict[str, deque[RequestShape]] = defaultdict(lambda: deque(maxlen=MAX_SHAPES))
        self._sides: dict[tuple[str, str, int], VersionTraffic] = {}

    def arrival(self, job: Job) -> RequestShape:
        shape = RequestShape(time.time(), len(job.prompt), job.max_tokens)
        if not job.background:  # the planner must not size the pools for work that takes only what is left
            self._shapes[job.model].append(shape)
        return shape

    @contextmanager
    def attempt(self, job: Job, shape: RequestShape, *, in_canary: bool) -> Iterator[Progress]:
        """A probe of one version is not `in_canary`, or a canary that no client has tried would pass."""
        with metered(self._side(job) if in_canary and not job.background else None) as meter:
            yield Progress(shape, meter)

    def shapes(self, model: str, since: float) -> list[RequestShape]:
        return [shape for shape in self._shapes.get(model, ()) if shape.at > since]

    def canary_sides(self) -> list[VersionTraffic]:
        serials = {(release.model, release.serial) for release in self._versions.releases.values()}
        self._sides = {key: side for key, side in self._sides.items() if (side.model, side.serial) in serials}
        return list(self._sides.values())

    def _side(self, job: Job) -> VersionTraffic | None:
        release = self._versions.releases.get(job.model)
        if release is None or not release.canary_share:
            return None
        key = (job.model, job.version, release.serial)
        return self._sides.setdefault(key, VersionTraffic(*key))
