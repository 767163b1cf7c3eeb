import random

import msgspec
from msgspec.structs import replace

from stoker_core.cache_report import KvReport, TierName, TierReport, Tiers
from stoker_core.protocol import Role
from stoker_fleet.cache_history import MAX_SAMPLES, CacheRecorder
from stoker_fleet.control import changes, with_changes
from stoker_fleet.state import HostStatus, NodeStatus, State, WorkerRates, WorkerStatus


def report(written_bytes):
    return KvReport(tiers=Tiers(host=TierReport(500, 1000, written_bytes=written_bytes)))


def status(recorder, incarnation=1, serving=True):
    rates = WorkerRates(0, 0, 0, 0, 0, cache_history=recorder.samples) if serving else None
    worker = WorkerStatus("w", "node", "model", Role.MIXED, State.READY, incarnation=incarnation, rates=rates)
    return NodeStatus("node", 1, 0, HostStatus("host", 2, 1.0, 1, 2), None, [worker], [], [])


def test_uneven_polls_give_an_even_rate_and_an_idle_worker_adds_nothing():
    recorder, chance, at = CacheRecorder(), random.Random(0), 1000.0
    while (at := at + chance.choice([0.25, 1, 1.5])) < 1500:
        recorder.hear(at, report(int(min(at, 1100) * 400)))
    written = [sample.tiers[TierName.HOST].written_bytes_per_s for sample in recorder.samples]
    assert written in ([400, 0], [400, written[1], 0]) and list(recorder.samples[0].tiers) == [TierName.HOST]
    before = status(recorder)
    recorder.hear(at + 10, report(1100 * 400))
    assert changes(before, status(recorder)).workers == []


def test_a_restart_is_a_gap_and_not_a_fall_to_zero():
    recorder = CacheRecorder()
    for at in (10, 12, 30, 32):
        if at == 30:
            recorder.lose_track()
        recorder.hear(at, report(at % 30 * 100))
    assert [(sample.second, bool(sample.tiers)) for sample in recorder.samples] == [(10, True), (12, False), (30, True)]


def test_the_stream_carries_each_sample_once_and_adds_up_to_the_history():
    recorder, chance, incarnation, longest = CacheRecorder(), random.Random(1), 1, 0
    sent = held = status(recorder)
    for second in range(1000, 1600):
        if second == 1400:
            recorder, incarnation = CacheRecorder(), 2
        recorder.hear(second - 30 * (second > 1500), report(second**2))  # the clock is set back once
        if chance.random() < 0.7:
            now = replace(status(recorder, incarnation, serving=not 1200 < second < 1210), at=second)
            delta = msgspec.json.decode(msgspec.json.encode(changes(sent, now)), type=NodeStatus)
            if delta.workers and delta.workers[0].rates and sent.workers[0].rates:
                assert len(delta.workers[0].rates.cache_history) <= (second - sent.at) / 2 + 1
            sent, held = now, with_changes(held, delta)
            assert held == now
            longest = max(longest, len(recorder.samples))
    assert longest == MAX_SAMPLES
