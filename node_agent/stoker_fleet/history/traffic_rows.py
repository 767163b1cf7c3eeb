"""Traffic at any resolution. Summing seconds and spreading them out again both keep every count exact."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from stoker_fleet.histogram import Histogram
from stoker_fleet.history.archive import LONGEST_ROW_S, TrafficRow
from stoker_fleet.history.frames import decode, raw
from stoker_fleet.traffic import TrafficSample


def row_of(node_id: str, sample: TrafficSample, span_s: int = 1) -> TrafficRow:
    requests = sample.completed + sample.rejected + sample.failed + sample.cancelled
    return TrafficRow(sample.second, node_id, span_s, requests, raw(sample))


def total_of(rows: Iterable[TrafficRow]) -> TrafficSample:
    samples = [decode(row.sample, TrafficSample) for row in rows]
    return samples[0] if len(samples) == 1 else TrafficSample.merged(samples)


def fullest(copies: Iterable[Sequence[TrafficRow]]) -> list[TrafficRow]:
    """Several agents record one gateway. Each of its minutes comes from the first of those that saw the most."""

    def weight(rows: list[TrafficRow]) -> tuple[int, bool]:
        return sum(row.requests for row in rows), bool(rows)

    best: dict[tuple[str, int], list[TrafficRow]] = {}
    for copy in copies:
        minutes = defaultdict(list)
        for row in copy:
            minutes[row.node, row.second // LONGEST_ROW_S].append(row)
        best |= {key: rows for key, rows in minutes.items() if weight(rows) > weight(best.get(key, []))}
    return sorted((row for rows in best.values() for row in rows), key=lambda row: (row.second, row.node))


def by_second(rows: Iterable[TrafficRow], since: float, until: float) -> dict[str, list[TrafficSample]]:
    """By node, for charts. Gateways that share a longer row are summed first, and so appear as one."""
    samples: dict[str, list[TrafficSample]] = defaultdict(list)
    longer = defaultdict(list)
    for row in rows:
        if row.span_s > 1:
            longer[row.second, row.span_s].append(row)
        elif since <= row.second < until:
            samples[row.node].append(replace(decode(row.sample, TrafficSample), second=row.second))
    for (first, span_s), group in longer.items():
        if first + span_s > since:
            shares = enumerate(_shares(total_of(group), span_s), first)
            samples[group[0].node] += [replace(share, second=at) for at, share in shares if since <= at < until]
    return {node_id: sorted(each, key=lambda sample: sample.second) for node_id, each in samples.items()}


def _shares(value: Any, count: int) -> list[Any]:
    """As equal as whole numbers can be."""
    if isinstance(value, Histogram):
        return _histogram_shares(value, count)
    if isinstance(value, Struct):
        return [type(value)(*fields) for fields in zip(*(_shares(each, count) for each in astuple(value)), strict=True)]
    if isinstance(value, dict):
        parts = {key: _shares(each, count) for key, each in value.items()}
        return [{key: shares[index] for key, shares in parts.items()} for index in range(count)]
    if isinstance(value, int):
        return [value * (index + 1) // count - value * index // count for index in range(count)]
    return [value / count if isinstance(value, float) else value] * count


def _histogram_shares(histogram: Histogram, count: int) -> list[Histogram]:
    even = {bucket: total // count for bucket, total in histogram.counts.items() if total >= count}
    shares = [even.copy() for _ in range(count)]
    left_over = [bucket for bucket, total in histogram.counts.items() for _ in range(total % count)]
    stride = max(1, count // max(len(left_over), 1))
    for turn, bucket in enumerate(left_over):
        share = shares[turn * stride % count]
        share[bucket] = share.get(bucket, 0) + 1
    return [Histogram(share) for share in shares]
