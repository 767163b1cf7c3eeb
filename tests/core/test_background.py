"""Background requests give way to all others, and lose nothing by it."""

import random
from collections import defaultdict, deque

import pytest

from stoker_core.protocol import Refusal, Refused, Role, Submit
from stoker_core.report import BackgroundLoad
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Overlapped, Pipelined
from stoker_core.scheduling.lanes import QUIET_AFTER_S
from stoker_core.scheduling.scheduler import Scheduler
from support.in_process_worker import Client
from support.simulator import simulate
from support.toy_model import CHUNKED_FORMAT, KV_FORMAT, VOCAB_SIZE, ToyModel, expected_output

BUDGET = 64


class Rig:
    def __init__(self, blocks, slots=8, cadence=ONE_AT_A_TIME, kv_format=KV_FORMAT):
        self.cache, self.model, self.depth = KvCache(kv_format, blocks), ToyModel(blocks, kv_format), cadence.depth
        self.scheduler = Scheduler(self.cache, slots, lambda *_: None, cadence=cadence)
        self.requests, self.outputs, self.in_slot, self.flying = {}, defaultdict(list), {}, deque()

    def add(self, name, prompt, max_tokens, background=False):
        self.requests[name] = Submit(name, prompt, len(prompt), max_tokens, background=background)
        self.scheduler.add(self.requests[name])

    def step(self, budget=BUDGET):
        """The tokens that were planned, by request."""
        if plan := self.scheduler.schedule(budget):
            self.flying.append(plan)
            self.in_slot |= {each.slot: each.request_id for each in plan.joined}
        if self.flying and (not plan or len(self.flying) == self.depth):
            ended = self.flying.popleft()
            for output in self.scheduler.update(ended, self.model.run(ended)):
                self.outputs[output.request_id] += output.token_ids
        return {self.in_slot[work.slot]: len(work.token_ids) for work in plan.work} if plan else {}

    def finish(self, budget=BUDGET, aborted=()):
        for _ in range(20_000):
            if not (self.step(budget) or self.flying or self.scheduler.running or self.scheduler.queued):
                break
        assert (self.cache.held_blocks, self.scheduler.running, self.scheduler.queued) == (0, 0, 0)
        for name, request in self.requests.items():
            length = len(self.outputs[name]) if name in aborted else request.max_tokens
            assert self.outputs[name] == expected_output(request.token_ids, length, (), self.cache.format), name


def test_background_work_takes_short_steps_and_none_beside_a_prompt():
    rig = Rig(128)
    rig.add("stream", [1, 2], 30, background=True)
    rig.add("long", [3] * 200, 1, background=True)
    assert [rig.step(), rig.step()] == [{"stream": 2, "long": 6}, {"stream": 1, "long": 7}]
    rig.add("user", [4] * 70, 3)
    assert [rig.step() for _ in range(3)] == [{"user": 64}, {"user": 6}, {"user": 1, "stream": 1}]
    rig.finish()


def test_beside_streams_it_takes_a_token_for_every_four():
    rig = Rig(256, 16)
    rig.add("long", [3] * 200, 1, background=True)
    for index in range(12):
        rig.add(f"user-{index}", [10 + index], 5)
    rig.step()
    assert rig.step()["long"] == 3
    rig.finish()


def test_it_takes_whole_steps_only_after_a_quiet_minute():
    rig, sizes = Rig(256), []
    rig.add("long", [3] * 500, 1, background=True)
    for now_s in (1000, 1000 + QUIET_AFTER_S - 1, 1000 + QUIET_AFTER_S):
        rig.cache.set_time(now_s)
        sizes.append(rig.step())
    rig.add("user", [4], 1)
    assert [*sizes, rig.step(), rig.step()] == [{"long": 8}, {"long": 8}, {"long": 64}, {"user": 1}, {"long": 8}]


@pytest.mark.parametrize(("blocks", "slots"), [(64, 2), (12, 8)], ids=["slot", "blocks"])
def test_an_arrival_takes_what_the_newest_background_request_holds_at_once(blocks, slots):
    rig = Rig(blocks, slots)
    rig.add("old", [1] * 12, 9, background=True)
    rig.add("new", [2] * 12, 9, background=True)
    while not rig.outputs["new"]:
        rig.step()
    rig.add("user", [4] * 24, 2)
    assert rig.step() == {"user": 24}
    assert (list(rig.scheduler.background.running), list(rig.scheduler.background.waiting)) == (["old"], ["new"])
    rig.finish()


def test_a_growing_stream_takes_blocks_from_older_background_work():
    rig = Rig(12)
    rig.add("old", [1] * 8, 38, background=True)
    rig.step()
    rig.add("user", [4] * 4, 40)
    assert all("user" in rig.step() for _ in range(40))
    assert (rig.scheduler.background.counters.preemptions, rig.scheduler.foreground.counters.preemptions) == (1, 0)
    rig.finish()


@pytest.mark.parametrize("kv_format", [KV_FORMAT, CHUNKED_FORMAT], ids=["plain", "chunked"])
@pytest.mark.parametrize("cadence", [ONE_AT_A_TIME, Overlapped(), Pipelined(3)], ids=["plain", "overlap", "pipeline"])
def test_under_random_loads_every_text_is_right_and_only_background_work_gives_way_to_background_work(
    cadence, kv_format, monkeypatch
):
    preempt, preemptions = Scheduler._preempt, 0

    def checked(scheduler, victim):
        assert victim.request.background or not scheduler.background.running
        preempt(scheduler, victim)

    monkeypatch.setattr(Scheduler, "_preempt", checked)
    for seed in range(25):
        chance = random.Random(seed)
        rig, budget = Rig(chance.randint(16, 30), chance.randint(1, 8), cadence, kv_format), chance.randint(1, 60)
        prefixes, aborted = [chance.choices(range(VOCAB_SIZE), k=chance.randint(1, 24)) for _ in range(3)], set()
        for index in range(20):
            prompt = chance.choice(prefixes) + [index] * chance.randint(0, 10)
            rig.add(str(index), prompt, chance.randint(1, 30), background=chance.random() < 0.6)
            if chance.random() < 0.1:
                aborted.add(name := chance.choice(list(rig.requests)))
                rig.scheduler.abort(name)
            for _ in range(chance.randint(0, 15)):
                planned = rig.step(budget)
                behind = [count for name, count in planned.items() if rig.requests[name].background]
                assert sum(planned.values()) <= budget and sum(behind) <= max(1, budget // 8)
                ahead = [count for name, count in planned.items() if not rig.requests[name].background]
                assert not behind or set(ahead) <= {1}
        rig.finish(budget, aborted)
        preemptions += rig.scheduler.background.counters.preemptions
    assert preemptions > 25


def test_a_backlog_adds_no_step_to_any_foreground_request():
    for seed in range(20):
        runs = []
        for backlog in (0, 30):
            rig, chance, planned = Rig(40, 4), random.Random(seed), []
            for index in range(backlog):
                rig.add(f"behind-{index}", [index] * 20, 30, background=True)
            for index in range(150):
                if chance.random() < 0.08:  # no two share a prefix, which background work might have evicted
                    rig.add(f"user-{index}", [100 + index] * chance.randint(1, 24), chance.randint(1, 12))
                planned.append({name: count for name, count in rig.step(16).items() if name.startswith("user")})
            runs.append(planned)
        assert runs[0] == runs[1], seed
        assert rig.scheduler.background.counters.generated_tokens


def test_a_worker_counts_and_limits_the_lanes_apart():
    async def scenario(world):
        worker = await world.add(Role.MIXED, max_queued=2)
        client = Client(worker.service)
        for index in range(3):
            client.send(Submit(f"behind-{index}", [index] * 6, 6, 5, background=True))
        assert worker.report.background == BackgroundLoad(queued=2)
        refused = (await client.answer("behind-2")).ending
        assert isinstance(refused, Refused) and refused.reason is Refusal.BUSY
        (user,) = await client.ask(Submit("user", [9] * 4, 4, 3))
        assert user.token_ids == expected_output([9] * 4, 3)
        during = worker.report
        assert during.background.held_blocks == during.kv.held_blocks > 0
        assert during.background.running == during.running == 1
        for index in range(2):
            assert (await client.answer(f"behind-{index}")).token_ids == expected_output([index] * 6, 5)
        report, own = worker.report, worker.report.background
        assert (own.prompt_tokens, own.generated_tokens, report.generated_tokens) == (12, 10, 13)
        assert report.busy_s / 2 < own.busy_s < report.busy_s

    simulate(scenario)
