"""Timelines, cancels and transfer paths, over the real dispatcher and workers in virtual time."""

import asyncio
import random
from itertools import pairwise

import msgspec
import pytest

from stoker_core.protocol import Availability, Duty, Pull, Role, Sampling
from stoker_fleet.tracing import ANY, WINDOW_S, Outcome, Phase, RequestsQuery, Selection
from stoker_gateway.backend import GenerationRequest
from stoker_gateway.tracing.book import MAX_RECENT, SLOWEST_KEPT_S, SLOWEST_REPORTED, RequestBook
from stoker_gateway.tracing.paths import MAX_PULLS, PathLog
from stoker_gateway.tracing.trace import MAX_SPANS, Trace
from support.simulator import simulate
from support.traced_world import Gateway


def work_of(record):
    """Its spans but for the queues, once they are seen to cover all of its time."""
    assert record.spans[0].start_s == 0
    assert all(before.end_s == after.start_s >= before.start_s for before, after in pairwise(record.spans))
    assert record.end_of(record.spans[-1]) == record.elapsed_s
    return [(span.phase, span.worker) for span in record.spans if span.phase is not Phase.QUEUE]


def notes_of(record):
    return " | ".join(span.note for span in record.spans if span.note)


async def split_fleet(world, decoders=1, **settings):
    workers = [await world.add(Role.PREFILL), *[await world.add(Role.DECODE, **settings) for _ in range(decoders)]]
    return Gateway(world), *workers


def test_a_hand_off_has_all_four_phases_and_a_path():
    async def scenario(world):
        gateway, prefill, decode = await split_fleet(world)
        assert await gateway.send("a", tenant="key-2") == "length"
        record, report = gateway.record("a"), gateway.book.report()
        assert work_of(record) == [("prefill", prefill.id), ("transfer", decode.id), ("decode", decode.id)]
        assert (record.outcome, record.prompt_tokens, record.output_tokens) == (Outcome.COMPLETED, 40, 8)
        assert record.route.chosen.worker == prefill.id
        assert dict(gateway.phases) == {phase: pytest.approx(record.seconds_in(phase), abs=1e-4) for phase in Phase}
        assert len(gateway.phases) == len(Phase)
        (path,) = report.paths
        assert (path.sender, path.receiver, path.count, path.failed) == (prefill.id, decode.id, 1, 0)
        assert path.moved_bytes == decode.report.kv.received_bytes > 0
        assert report.computed_by_tenant == {"key-2": 48}

    simulate(scenario)


def test_one_worker_transfers_nothing():
    async def scenario(world):
        worker, gateway = await world.add(Role.MIXED), Gateway(world)
        await gateway.send("a")
        assert work_of(gateway.record("a")) == [("prefill", worker.id), ("decode", worker.id)]
        assert gateway.book.report().paths == []

    simulate(scenario)


def test_a_stuck_transfer_is_the_slowest_while_it_lasts_and_is_then_recomputed():
    async def scenario(world):
        gateway, prefill, decode = await split_fleet(world)
        await gateway.send("quick", max_tokens=100)
        prefill.serves_kv.clear()
        call = gateway.send("stuck")
        await asyncio.sleep(3)
        slowest = gateway.book.report().slowest[0]
        assert (slowest.id, slowest.outcome, slowest.spans[-1].phase) == ("stuck", "running", "transfer")
        assert await call == "length"
        record = gateway.record("stuck")
        assert [phase for phase, _ in work_of(record)] == ["prefill", "transfer", "prefill", "decode"]
        assert work_of(record)[2] == ("prefill", decode.id)
        assert "failed" in notes_of(record)
        assert record.longest_wait_s > record.seconds_in(Phase.TRANSFER) > 4
        assert [(path.count, path.failed) for path in gateway.book.report().paths] == [(2, 1)]

    simulate(scenario)


def test_a_wait_inside_a_worker_is_queue_and_not_prefill():
    async def scenario(world):
        worker, gateway = await world.add(Role.MIXED, max_running=1), Gateway(world)
        worker.load.offer = msgspec.structs.replace(worker.load.offer, max_running=2)  # as with a second gateway
        await asyncio.gather(gateway.send("first", max_tokens=100), gateway.send("second"))
        record = gateway.record("second")
        assert (record.spans[1].phase, record.spans[1].worker) == ("queue", worker.id)
        assert record.seconds_in(Phase.QUEUE) > 5 * record.seconds_in(Phase.PREFILL)

    simulate(scenario)


@pytest.mark.parametrize(("upset", "note"), [("drain", "moved because {} is draining"), ("kill", "{} was lost")])
def test_a_stream_that_changes_worker_says_why(upset, note):
    async def scenario(world):
        gateway, _, *decoders = await split_fleet(world, 2)
        call = gateway.send("a", max_tokens=100)
        first_id = (await gateway.until("a", lambda record: record.output_tokens > 5)).spans[-1].worker
        first, other = sorted(decoders, key=lambda worker: worker.id != first_id)
        first.kill() if upset == "kill" else first.service.set_duty(Duty(Role.DECODE, Availability.DRAINING))
        assert await call == "length"
        assert work_of(gateway.record("a"))[-1] == ("decode", other.id)
        assert note.format(first.id) in notes_of(gateway.record("a"))
        assert len(gateway.phases) == len(Phase)

    simulate(scenario)


@pytest.mark.parametrize("phase", list(Phase))
def test_a_cancel_in_any_phase_is_an_error_for_the_client_and_leaks_nothing(phase):
    async def scenario(world):
        gateway, _, _ = await split_fleet(world, max_running=1)
        ahead = gateway.send("ahead", max_tokens=50)
        call = gateway.send("a", max_tokens=200)
        await gateway.until("a", lambda record: record.spans[-1].phase is phase)
        assert gateway.book.cancel("a").outcome is Outcome.RUNNING
        assert gateway.book.cancel("a") is None
        assert (await call, await ahead) == (499, "length")
        record = gateway.record("a")
        assert (record.outcome, record.error) == (Outcome.CANCELLED, "an operator cancelled it")
        assert record.output_tokens < 200

    simulate(scenario)


def test_a_cancel_stops_the_work_of_a_client_that_is_not_reading():
    async def scenario(world):
        (gateway, _, decode), reading = await split_fleet(world), asyncio.Event()
        call = gateway.send("a", max_tokens=200, reading=reading)
        await gateway.until("a", lambda record: record.output_tokens == 2)
        gateway.book.cancel("a")
        await asyncio.sleep(5)
        assert world.held() == {}
        assert decode.report.generated_tokens < 20
        reading.set()
        assert await call == 499

    simulate(scenario)


def test_a_client_that_leaves_as_it_is_cancelled_still_ends_its_task():
    async def scenario(world):
        gateway, _, _ = await split_fleet(world)
        call = gateway.send("a", max_tokens=200)
        await gateway.until("a", lambda record: record.output_tokens)
        gateway.book.cancel("a")
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled()

    simulate(scenario)


def test_a_slow_reader_is_not_a_slow_request():
    async def scenario(world):
        (gateway, _, _), reading = await split_fleet(world), asyncio.Event()
        call = gateway.send("a", reading=reading)
        await asyncio.sleep(10)
        reading.set()
        await call
        assert gateway.record("a").longest_wait_s < 1 < gateway.record("a").elapsed_s

    simulate(scenario)


class Clock:
    now_s = 1000.0

    def __call__(self):
        return self.now_s


def test_what_a_gateway_keeps_is_bounded_and_ages():
    clock = Clock()
    book = RequestBook("node-0", clock, lambda *_: None)
    for number in range(2 * MAX_RECENT):
        live = book.open(GenerationRequest(f"r{number}", "m", "", Sampling(), 1), "m")
        clock.now_s += 9 if number == 3 else 0.001
        book.close(live, Outcome.REJECTED, None)
    assert len(book.find(RequestsQuery(Selection.RECENT, 1000))) == MAX_RECENT
    assert book.find(RequestsQuery(request_id="r500")) == []
    assert [record.id for record in book.find(RequestsQuery(request_id="r3"))] == ["r3"]
    assert (len(book.report().slowest), book.report().slowest[0].id) == (SLOWEST_REPORTED, "r3")
    clock.now_s += WINDOW_S + 10
    assert book.report().slowest == []
    assert book.find(RequestsQuery(Selection.SLOWEST))[0].id == "r3"
    clock.now_s += SLOWEST_KEPT_S
    assert book.find(RequestsQuery(Selection.SLOWEST)) == []


def test_a_stream_that_moves_for_ever_keeps_a_bounded_timeline():
    trace = Trace()
    for number in range(500):
        trace.submit(f"w{number}", resumed=True)
    assert len(trace.spans) == MAX_SPANS
    assert (trace.spans[1].worker, trace.spans[-1].worker) == ("w0", "w499")


@pytest.mark.parametrize("side", ["senders", "receivers"])
def test_one_bad_node_shows_in_a_small_report_of_a_thousand_workers(side):
    clock, chance = Clock(), random.Random(5)
    log, bad = PathLog(clock), {f"{side[0]}{number}" for number in range(80, 88)}
    for _ in range(MAX_PULLS + 500):
        pair = f"s{chance.randrange(250)}", f"r{chance.randrange(750)}"
        log.add(*pair, Pull(chance.uniform(0.01, 0.05) * (40 if bad & set(pair) else 1), 2**20))
    report = log.report()
    assert {name for path in getattr(report, side)[:8] for name in (path.sender, path.receiver)} == bad | {ANY}
    assert bad & {report.paths[0].sender, report.paths[0].receiver}
    assert report.all_pulls.count == sum(path.count for path in log.every_path()) == MAX_PULLS
    assert report.all_pulls.seconds.percentile_s(50) < 0.05
    assert len(msgspec.json.encode(report)) < 12_000
    clock.now_s += WINDOW_S + 1
    assert (log.report().all_pulls, log.every_path()) == (None, [])
