"""One model's workers and traffic, and the splits that are open to them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.forecast import Forecast, SplitForecast
from stoker_fleet.planning.hardware import survey
from stoker_fleet.planning.outlook import Crew, Outlook, crew_of, predict
from stoker_fleet.planning.roles import assign, dividable, least_sizes
from stoker_fleet.planning.spreading import pairable_groups
from stoker_fleet.planning.workload import HISTORY_S, MIN_REQUESTS, Workload, workload_of
from stoker_fleet.state import WorkerStatus
from stoker_fleet.traffic import RequestShape
from stoker_fleet.view import Targets

MAX_SPLITS = 64  # a larger fleet's are evenly spaced
NOT_FORECAST = "Another engine serves it, and reports no step times to forecast from."
_FEW_REQUESTS = 30
_FAR_BEYOND = 4
_LATELY_S = 3.0
_FEW_LATE = 3

Split = tuple[int, int]  # prefill and decode workers; the rest are mixed


class Situation:
    def __init__(self, workers: Sequence[WorkerStatus], model: str, shapes: Sequence[RequestShape], now: float) -> None:
        self.model = model
        self.everyone = [worker for worker in workers if worker.model == model and not worker.retiring]
        self.workers = dividable(workers, model)
        found = survey(self.everyone)
        self.hardware, self.caveats = found.hardware, found.caveats
        self.load = workload_of(shapes, now)
        self.requests = len(shapes)
        self._shapes, self._now = shapes, now

    @property
    def lack(self) -> str | None:
        """Why nothing can be predicted."""
        if any(worker.external for worker in self.everyone):
            return NOT_FORECAST
        if not self.workers:
            return "No worker is ready."
        if self.load is None:
            return f"Too little traffic: {self.requests} of the {MIN_REQUESTS} requests needed in {HISTORY_S:g} s."
        if not self.hardware:
            return self.caveats[0]
        unknown = next((worker.id for worker in self.workers if worker.id not in self.hardware), None)
        return unknown and f"{unknown} has not reported its steps yet."

    @property
    def crew(self) -> Crew:
        return crew_of({worker.id: worker.role for worker in self.workers}, self.hardware)

    def is_behind(self, ttft_s: float) -> bool:
        """Whether most requests that were lately due a first token have none: a backlog, which no forecast shows."""
        due = [shape for shape in self._shapes if 0 < self._now - shape.at - ttft_s < _LATELY_S]
        late = sum(not shape.output_tokens for shape in due)
        return late >= _FEW_LATE and 2 * late > len(due)

    def disaggregated(self, least_prefill: int, least_decode: int, *, by_autopilot: bool) -> list[Split]:
        """Those with no more mixed workers than pins demand."""
        least = least_sizes(self.workers, by_autopilot=by_autopilot)
        count = len(self.workers) - least[Role.MIXED]
        first = max(1, least_prefill, least[Role.PREFILL])
        last = count - max(1, least_decode, least[Role.DECODE])
        pairs = pairable_groups(self.workers) if by_autopilot else 0
        if max(first, pairs) <= min(last, count - pairs):  # so that every zone can have both pools
            first, last = max(first, pairs), min(last, count - pairs)
        steps = max(1, min(MAX_SPLITS - 1, last - first))
        sizes = {first + math.ceil((last - first) * step / steps) for step in range(steps + 1)}
        return [(prefill, count - prefill) for prefill in sorted(sizes)] if first <= last else []

    def outlooks(self, splits: Iterable[Split], load: Workload, *, by_autopilot: bool) -> Iterator[Outlook]:
        """Leaves out those that pins forbid, or that need more workers."""
        for split in splits:
            with suppress(StokerError):
                roles = assign(self.workers, self.hardware, *split, by_autopilot=by_autopilot)
                yield predict(crew_of(roles, self.hardware), load)


def split_of(outlook: Outlook) -> Split:
    return outlook.sizes[Role.PREFILL], outlook.sizes[Role.DECODE]


def forecast(situation: Situation, targets: Targets, asked: Split | None = None) -> Forecast:
    load, pool_load = situation.load, _pool_load(situation.workers)
    if load is None:
        return Forecast(pool_load=pool_load, caveat=situation.lack)
    if situation.lack:
        return Forecast(load.requests_per_s, load.input_output_ratio, pool_load, caveat=situation.lack)
    now = predict(situation.crew, load)
    splits = {(0, 0), *situation.disaggregated(1, 1, by_autopilot=False)} - {split_of(now)} | {asked or split_of(now)}
    outlooks = {split_of(each): each for each in situation.outlooks(splits, load, by_autopilot=False)}
    if asked != split_of(now):  # asking for the split that it has may still give unlike hardware other roles
        outlooks[split_of(now)] = now
    rows = {split: _row(outlooks[split], targets) for split in sorted(outlooks)}
    best = min(outlooks.values(), key=lambda each: (not each.meets(targets), each.score(targets)))
    caveat = " ".join(_caveats(situation, load, best)) or None
    return Forecast(
        load.requests_per_s,
        load.input_output_ratio,
        pool_load,
        list(rows.values()),
        rows[split_of(best)],
        caveat,
        _row(now, targets),
    )


def _row(outlook: Outlook, targets: Targets) -> SplitForecast:
    return SplitForecast(
        *split_of(outlook),
        mixed=outlook.sizes[Role.MIXED],
        ttft_p90_s=outlook.ttft_p90_s,
        inter_token_p90_s=outlook.inter_token_p90_s,
        overloaded=outlook.overloaded,
        meets_targets=outlook.meets(targets) if outlook.ratios(targets) else None,
    )


def _caveats(situation: Situation, load: Workload, best: Outlook) -> Iterator[str]:
    yield from situation.caveats
    if load.ended:
        yield f"This is for the traffic that ended {load.silent_s:.0f} s ago."
    if load.requests < _FEW_REQUESTS:
        yield f"It rests on only {counted(load.requests, 'request')}."
    most_streams = max(hardware.most_streams for hardware in situation.hardware.values())
    if best.streams > _FAR_BEYOND * most_streams:
        yield f"It expects batches of {best.streams:.0f} streams, and none above {most_streams} has been measured."


def _pool_load(workers: Sequence[WorkerStatus]) -> dict[Role, float]:
    shares = defaultdict(list)
    for worker in workers:
        if worker.rates and not worker.external:
            shares[worker.role].append(worker.rates.foreground_share)
    return {role: fmean(shares[role]) for role in Role if role in shares}
