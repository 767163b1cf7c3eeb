"""Sums the store's rows as a query asks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from stoker_agent.accounts.pricing import Prices, TokenPrices
from stoker_agent.accounts.spans import DAY_S, HOUR_S, KEPT_S, Stretch, cover, widened
from stoker_agent.accounts.usage_store import UsageStore
from stoker_agent.database.interface import Connection
from stoker_core.errors import StokerError
from stoker_fleet.usage_report import (
    COUNTS,
    MAX_REPORT_ROWS,
    Grouping,
    RunningCost,
    UsageQuery,
    UsageReport,
    UsageRow,
    sum_of_money,
)


def report_usage(store: UsageStore, query: UsageQuery, key_names: Mapping[str, str], now: float) -> UsageReport:
    longest_span_s = HOUR_S if Grouping.HOUR in query.by else DAY_S
    since, until = widened(query.since, 2**40 if query.until is None else query.until, now, longest_span_s)
    stretches = cover(since, until, [span_s for span_s in KEPT_S if span_s <= longest_span_s])
    with store.transaction() as database:
        rows: dict[object, UsageRow] = {}
        total = UsageRow()
        for part in _priced_parts(database, store.prices, stretches, query, longest_span_s):
            labels = (part.start, part.tenant, part.key, part.model)
            if labels not in rows:
                rows[labels] = UsageRow(*labels[:3], key_names.get(part.key or ""), part.model)
            if len(rows) > MAX_REPORT_ROWS:
                raise StokerError(f"that makes over {MAX_REPORT_ROWS:,} rows: ask for less time, or fewer groups")
            rows[labels].add(part)
            total.add(part)
        models = _running_costs(database, store.prices, stretches)
    ordered = sorted(rows.values(), key=lambda row: (row.start or 0, -(row.cost or 0), -row.tokens))
    return UsageReport(since, until, ordered, total, _together(None, models), models)


def _priced_parts(
    database: Connection, prices: Prices, stretches: list[Stretch], query: UsageQuery, period_s: int
) -> Iterator[UsageRow]:
    by = query.by
    labels = [
        f"start / {period_s} * {period_s}" if by & {Grouping.HOUR, Grouping.DAY} else "NULL",
        "tenant" if by & {Grouping.TENANT, Grouping.KEY} else "NULL",
        "key" if Grouping.KEY in by else "NULL",
        *("model", "input_price", "cached_price", "output_price"),
    ]
    only = {name: value for name in ("tenant", "key", "model") if (value := getattr(query, name)) is not None}
    for start, tenant, key, model, *rest in _sums(database, "uses", labels, COUNTS, stretches, only):
        part = UsageRow(start, tenant, key, None, model if Grouping.MODEL in by else None, *rest[3:])
        prices.charge(part, model, TokenPrices(*rest[:3]))
        yield part


def _running_costs(database: Connection, prices: Prices, stretches: list[Stretch]) -> list[RunningCost]:
    parts: dict[str, list[RunningCost]] = defaultdict(list)
    for model, price, gpu_s in _sums(database, "gpu_time", ["model", "hour_price"], ["gpu_s"], stretches, {}):
        parts[model].append(RunningCost(model, gpu_s / HOUR_S, prices.of_gpu_hours(gpu_s / HOUR_S, price)))
    for model, read, written in _sums(database, "uses", ["model"], ["input_tokens", "output_tokens"], stretches, {}):
        parts[model].append(RunningCost(model, tokens=read + written, output_tokens=written))
    return [_together(model, parts[model]) for model in sorted(parts)]


def _sums(
    database: Connection,
    table: str,
    labels: list[str],
    counts: Iterable[str],
    stretches: list[Stretch],
    only: Mapping[str, str],
) -> Iterator[Any]:
    groups, sums = ", ".join(labels), ", ".join(f"sum({name})" for name in counts)
    where = " AND ".join(["span_s = ?", "start >= ?", "start < ?", *(f"{name} = ?" for name in only)])
    places = ", ".join(str(place) for place, label in enumerate(labels, 1) if label != "NULL")
    statement = f"SELECT {groups}, {sums} FROM {table} WHERE {where} GROUP BY {places} ORDER BY {places}"
    for stretch in stretches:
        yield from database.execute(statement, (*stretch, *only.values()))


def _together(model: str | None, parts: list[RunningCost]) -> RunningCost:
    return RunningCost(
        model,
        sum(part.gpu_hours for part in parts),
        sum_of_money(part.cost for part in parts),
        sum(part.tokens for part in parts),
        sum(part.output_tokens for part in parts),
    )
