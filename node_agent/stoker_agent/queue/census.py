"""Counts what the queue holds, for its status and its list of batches."""

from collections import defaultdict, deque
from collections.abc import Sequence

from stoker_agent.queue.records import LEASED, Records
from stoker_fleet.queue import (
    QUEUE_TREND_SAMPLES,
    QUEUE_TREND_STEP_S,
    Backlog,
    BatchesQuery,
    BatchState,
    BatchSummary,
    Lane,
    QueueStatus,
)

_RATE_WINDOW_S = 10.0
_RATE_SPACING_S = 0.5
_MOST_LANES = 32  # in a status, which goes to every reader each second
_RUNNING = f"(SELECT batch, count(*) AS running FROM {LEASED} WHERE lease IS NOT NULL GROUP BY batch) AS held"
_OPEN_LANES = f"""
    SELECT lane, count(*), sum(items - succeeded - failed), coalesce(sum(running), 0), min(id),
           min(CASE WHEN items - succeeded - failed > coalesce(running, 0) THEN created_at END)
    FROM batches LEFT JOIN {_RUNNING} ON batch = id WHERE ended_at IS NULL GROUP BY lane ORDER BY lane
"""
_BATCHES = f"""
    SELECT name, model, tenant, state, created_at, ended_at, items, batches.succeeded, batches.failed,
           coalesce(running, 0)
    FROM batches CROSS JOIN lanes ON lanes.id = lane LEFT JOIN {_RUNNING} ON batch = batches.id
"""


class Census:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._done: deque[tuple[float, dict[int, int]]] = deque()  # by lane
        self._trend: deque[Backlog] = deque(maxlen=QUEUE_TREND_SAMPLES)
        self._trend_due_s = 0.0

    def status(self, now: float, monotonic_s: float) -> QueueStatus:
        records = self._records
        known = {lane: rest for lane, *rest in records.rows("SELECT id, model, tenant, succeeded, failed FROM lanes")}
        rates = self._rates({lane: succeeded + failed for lane, (*_, succeeded, failed) in known.items()}, monotonic_s)
        lanes, by_model = [], defaultdict(list)
        for lane, batches, left, running, oldest, waiting_since in records.rows(_OPEN_LANES):
            waited_s = None if waiting_since is None else round(max(0.0, now - waiting_since), 1)
            backlog = Backlog(batches, left - int(running), int(running), waited_s, round(rates[lane], 2))
            model, tenant = known[lane][:2]
            lanes.append(Lane(model, tenant, backlog, records.value("SELECT name FROM batches WHERE id = ?", oldest)))
            by_model[model].append(backlog)
        total = _sum([lane.backlog for lane in lanes], sum(rates.values()))
        if monotonic_s >= self._trend_due_s:
            self._trend.append(total)
            self._trend_due_s = max(self._trend_due_s + QUEUE_TREND_STEP_S, monotonic_s + QUEUE_TREND_STEP_S / 2)
        return QueueStatus(
            settings=records.settings(),
            total=total,
            models={model: _sum(own, sum(each.done_per_s for each in own)) for model, own in by_model.items()},
            lanes=sorted(lanes, key=lambda lane: -(lane.backlog.oldest_wait_s or 0.0))[:_MOST_LANES],
            succeeded=sum(row[2] for row in known.values()),
            failed=sum(row[3] for row in known.values()),
            waiting_trend=[sample.waiting for sample in self._trend],
            rate_trend=[sample.done_per_s for sample in self._trend],
        )

    def batches(self, query: BatchesQuery) -> list[BatchSummary]:
        if query.id:
            rows = self._records.rows(f"{_BATCHES} WHERE name = ?", query.id)
        else:
            rows = self._records.rows(f"{_BATCHES} WHERE ended_at IS NULL ORDER BY batches.id LIMIT ?", query.count)
            ended = f"{_BATCHES} WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?"
            rows += self._records.rows(ended, query.count - len(rows))
        return [
            BatchSummary(name, model, tenant, BatchState(state), *rest) for name, model, tenant, state, *rest in rows
        ]

    def _rates(self, done: dict[int, int], monotonic_s: float) -> dict[int, float]:
        if not self._done or monotonic_s - self._done[-1][0] >= _RATE_SPACING_S:
            self._done.append((monotonic_s, done))
        while monotonic_s - self._done[0][0] > _RATE_WINDOW_S:
            self._done.popleft()
        then_s, before = self._done[0]
        return {lane: (count - before.get(lane, 0)) / max(1.0, monotonic_s - then_s) for lane, count in done.items()}


def _sum(parts: Sequence[Backlog], done_per_s: float) -> Backlog:
    return Backlog(
        batches=sum(part.batches for part in parts),
        waiting=sum(part.waiting for part in parts),
        running=sum(part.running for part in parts),
        oldest_wait_s=max((part.oldest_wait_s for part in parts if part.oldest_wait_s is not None), default=None),
        done_per_s=round(done_per_s, 2),
    )
