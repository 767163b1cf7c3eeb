"""The lead's usage store, against sums worked out from the raw uses."""

import dataclasses
import sqlite3
from contextlib import closing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_agent.accounts import reports
from stoker_agent.accounts.gpu_count import gpus_by_model
from stoker_agent.accounts.pricing import Prices
from stoker_agent.accounts.reports import report_usage
from stoker_agent.accounts.spans import DAY_S, HOUR_S
from stoker_agent.accounts.usage_store import UsageStore
from stoker_agent.database.sqlite_schema import USAGE_FILE
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry
from stoker_fleet.usage import Credit, Use
from stoker_fleet.usage_report import Grouping, UsageQuery
from support import fleet_views as views
from support.backends import BACKENDS, new_store

NOW = 1_800_000_000 + 1234.5
KIMI = {"input": 0.60, "cached_input": 0.10, "output": 3.00}
_UNCLOSED = []


def store_in(folder, price=KIMI, gpu_hour_price=None):
    models = [{"source": "s", "name": "kimi", "price": price}, {"source": "s", "name": "free"}]
    fleet = {"version": 1, "models": models, "nodes": [{"id": "n", "url": "u"}], "gpu_hour_price": gpu_hour_price}
    _UNCLOSED.append(UsageStore(folder, Prices(msgspec.convert(fleet, FleetConfig))))
    return _UNCLOSED[-1]


def use(at=NOW, key="k1", model="kimi", **counts):
    return Use(at, key, f"of-{key}", model, **counts)


def report(store, now=NOW, **query):
    return report_usage(store, UsageQuery(**query), {"k1": "first"}, now)


@pytest.fixture(params=BACKENDS)
def place(request, tmp_path):
    yield new_store(request.param, tmp_path)
    while _UNCLOSED:
        _UNCLOSED.pop().close()


def test_a_credit_counts_once_however_often_it_is_sent_and_across_restarts(place):
    first, second = (Credit("a", serial, [use(requests=serial)]) for serial in (1, 2))
    for credit in (first, first, second, first, second, Credit("b", 1, [use(requests=10)])):
        store_in(place).credit(credit, NOW)
    assert report(store_in(place)).total.requests == 13


def test_a_credit_that_fails_part_way_leaves_nothing_and_can_be_sent_again(place):
    store, credit = store_in(place), Credit("a", 1, [use(requests=1), use(key="k2", requests=1)])
    refusal, relief = (
        (
            "ALTER TABLE uses ADD CONSTRAINT \"no room\" CHECK (key != 'k2')",
            'ALTER TABLE uses DROP CONSTRAINT "no room"',
        )
        if place.is_remote
        else (
            "CREATE TRIGGER full BEFORE INSERT ON uses WHEN new.key = 'k2' BEGIN SELECT raise(FAIL, 'no room'); END",
            "DROP TRIGGER full",
        )
    )
    with store.transaction() as database:
        database.execute(refusal)
    with pytest.raises(StokerError, match="no room"):
        store.credit(credit, NOW)
    assert report(store).rows == []
    with store.transaction() as database:
        database.execute(relief)
    store.credit(credit, NOW)
    assert report(store).total.requests == 2


def test_cached_tokens_get_their_discount_and_a_model_without_a_price_is_not_free(place):
    store = store_in(place)
    counts = {"input_tokens": 10_000_000, "cached_tokens": 8_000_000, "output_tokens": 500_000}
    store.credit(Credit("a", 1, [use(requests=4, affinity_requests=3, **counts), use(model="free", **counts)]), NOW)
    kimi, free = report(store).rows
    assert (kimi.cost, kimi.saved) == (1.20 + 0.80 + 1.50, 4.0)
    assert (kimi.hit_rate, kimi.affinity_rate, kimi.key_name, kimi.tenant) == (0.8, 0.75, "first", "of-k1")
    assert (free.cost, free.saved, free.unpriced_tokens) == (None, None, 10_500_000)
    (both,) = report(store, by=frozenset({Grouping.TENANT})).rows
    assert (both.cost, both.unpriced_tokens, both.key, both.model) == (3.5, 10_500_000, None, None)


def test_a_new_price_leaves_earlier_bills_alone_but_covers_what_had_none(place):
    million = [use(output_tokens=1_000_000)]
    for serial, price in enumerate((None, KIMI, {"input": 1, "output": 10}), 1):
        store_in(place, price).credit(Credit("a", serial, million), NOW)
    assert report(store_in(place, {"input": 1, "output": 100})).total.cost == 100 + 3 + 10


@pytest.fixture(scope="module", params=BACKENDS)
def a_year(request, tmp_path_factory):
    ages_s = [int(1.02**step) for step in range(900)]  # from a second to well over the 400 days that are kept
    uses = [use(NOW - age_s, f"k{age_s % 3}", requests=1, output_tokens=age_s % 97) for age_s in ages_s]
    store = store_in(new_store(request.param, tmp_path_factory.mktemp("year")))
    store.credit(Credit("a", 1, uses), NOW)
    store.forget_old(NOW)
    yield store, uses
    store.close()


_AGES = st.floats(-2, 17.8).map(lambda power: 2.718**power)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.tuples(_AGES, _AGES), st.frozensets(st.sampled_from(Grouping)), st.sampled_from([None, "k0"]))
def test_any_range_and_grouping_adds_up_to_the_uses_in_the_range_that_it_states(a_year, ages_s, by, key):
    (store, uses), since, until = a_year, NOW - max(ages_s), NOW - min(ages_s)
    found = report(store, since=since, until=until, by=by, key=key)
    inside = [each for each in uses if found.since <= each.at < found.until and key in (None, each.key)]
    assert (found.total.requests, found.total.output_tokens) == (len(inside), sum(u.output_tokens for u in inside))
    period_s = HOUR_S if Grouping.HOUR in by else DAY_S
    for row in found.rows:
        own = [u for u in inside if row.start in (None, u.at // period_s * period_s) and row.tenant in (None, u.tenant)]
        assert row.requests == len(own)
    if max(ages_s) < 35 * DAY_S:
        slack_s = 60 if max(ages_s) < 2 * DAY_S else HOUR_S
        assert 0 <= since - found.since < slack_s
        assert 0 <= found.until - until < slack_s


def test_old_rows_are_deleted(a_year):
    with a_year[0].transaction() as database:
        oldest = dict(database.execute("SELECT span_s, min(start) FROM uses GROUP BY span_s"))
    for span_s, days in ((60, 2), (HOUR_S, 35), (DAY_S, 400)):
        assert days * 0.97 < (NOW - oldest[span_s]) / DAY_S < days + 1


def test_gpu_time_covers_a_lead_s_absence_only_while_the_fleet_ran(place):
    store = store_in(place, gpu_hour_price=2.5)
    store.count_gpus({"kimi": 8}, NOW - 10 * HOUR_S, NOW - 9 * HOUR_S)
    store.count_gpus({"kimi": 8}, NOW - 10 * HOUR_S, NOW - 7 * HOUR_S)  # the lead was away, and the fleet was not
    store.count_gpus({"kimi": 8, "free": 1}, NOW - HOUR_S, NOW)  # all was stopped for six hours
    store.credit(Credit("a", 1, [use(input_tokens=30_000_000, output_tokens=10_000_000)]), NOW)
    found = report(store, tenant="nobody")
    assert (found.rows, found.fleet.gpu_hours, found.fleet.cost) == ([], pytest.approx(33), pytest.approx(82.5))
    kimi = found.models[1]
    assert (kimi.per_million_tokens, kimi.per_million_output_tokens) == (pytest.approx(2), pytest.approx(8))
    assert found.models[0].per_million_tokens is None
    assert report(store, since=NOW - 1800).fleet.gpu_hours == pytest.approx(4.5, abs=9 / 60)


def test_a_use_dated_ahead_counts_now(place):
    store = store_in(place)
    store.credit(Credit("a", 1, [use(NOW + DAY_S, requests=1)]), NOW)
    assert report(store, since=NOW - 60).total.requests == 1


def test_a_report_of_too_many_rows_is_refused(a_year, monkeypatch):
    monkeypatch.setattr(reports, "MAX_REPORT_ROWS", 2)
    with pytest.raises(StokerError, match="over 2 rows"):
        report(a_year[0])


def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(tmp_path):
    with closing(sqlite3.connect(tmp_path / USAGE_FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StokerError, match="format 2, from a newer Stoker"):
        report(store_in(tmp_path))
    (tmp_path / USAGE_FILE).write_bytes(b"not a database" * 100)
    with pytest.raises(StokerError, match=r"cannot use .*usage\.db"):
        store_in(tmp_path).credit(Credit("a", 1, []), NOW)
    assert (tmp_path / USAGE_FILE).read_bytes() == b"not a database" * 100


def test_gpus_are_counted_once_however_workers_share_or_span_them():
    def worker(worker_id, model, device):
        return replace(views.worker(worker_id), model=model, device=device)

    workers = [
        worker("a", "kimi", "cuda:0,1"),  # and as many on the node that it spans
        worker("b", "kimi", "cuda:2"),
        worker("c", "free", "cuda:2"),
        worker("d", "free", "cpu"),
        worker("e", "free", None),
    ]
    view = dataclasses.replace(views.led_fleet(), nodes=(views.node("node-0", workers),))
    fleet = FleetConfig(
        version=1, models=(), nodes=(NodeEntry("node-0", "", workers=(WorkerEntry("a", spans=("n",)),)),)
    )
    assert gpus_by_model(fleet, view) == {"kimi": 4.5, "free": 1.5}
