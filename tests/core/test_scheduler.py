import hashlib
import random
import struct
from collections import defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_core.protocol import Submit
from stoker_core.scheduling.block_pool import BlockPool
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Overlapped, Pipelined
from stoker_core.scheduling.hashing import chain_name, root_name
from stoker_core.scheduling.scheduler import Scheduler
from support.toy_model import BLOCK_SIZE, KV_FORMAT, VOCAB_SIZE, ToyModel, expected_output


class Rig:
    def __init__(self, blocks, max_running=8, cadence=ONE_AT_A_TIME):
        self.cache = KvCache(KV_FORMAT, blocks)
        self.scheduler = Scheduler(self.cache, max_running, on_finish=lambda *_: None, cadence=cadence)
        self.model = ToyModel(blocks)
        self.outputs = defaultdict(list)
        self.cached = {}

    def add(self, name, prompt, max_tokens, **fields):
        self.scheduler.add(Submit(name, prompt, len(prompt), max_tokens, **fields))

    def complete(self, plan):
        for output in self.scheduler.update(plan, self.model.run(plan)):
            self.outputs[output.request_id] += output.token_ids
            self.cached.setdefault(output.request_id, output.cached_tokens)

    def drain(self, budget=16):
        sizes = []
        while plan := self.scheduler.schedule(budget):
            sizes.append([len(work.token_ids) for work in plan.work])
            self.complete(plan)
        return sizes


def test_a_long_prompt_is_cut_into_chunks_that_follow_the_streams():
    rig = Rig(64)
    rig.add("stream", [1, 2], 5)
    rig.add("long", list(range(25)), 1)
    assert rig.drain(budget=10) == [[2, 8], [1, 9], [1, 8], [1], [1]]


def test_the_newest_request_is_preempted_and_loses_nothing():
    rig = Rig(8)
    rig.add("old", [1] * 8, 24)
    rig.add("new", [2] * 8, 24)
    while len(rig.outputs["old"]) < 24:
        plan = rig.scheduler.schedule(16)
        assert plan.work[0].slot == 0, "the older request is in every step"
        rig.complete(plan)
    rig.drain()
    assert rig.scheduler.counters.preemptions == 1
    assert rig.outputs == {"old": expected_output([1] * 8, 24), "new": expected_output([2] * 8, 24)}


@pytest.mark.parametrize("cadence", [Overlapped(), Pipelined(2)], ids=["overlapped", "pipelined"])
def test_the_newest_request_gives_way_though_it_has_a_plan_in_flight(cadence):
    rig, flying, joins = Rig(40, cadence=cadence), deque(), []
    requests = {"a": ([1] * 8, 40), "b": ([2] * 8, 40), "long": ([3] * 130, 2)}
    for name, request in requests.items():
        rig.add(name, *request)
    while (plan := rig.scheduler.schedule(4)) or flying:
        if plan:
            flying.append(plan)
            joins += [each.token_ids[0] for each in plan.joined]
        if not plan or len(flying) == cadence.depth:
            rig.complete(flying.popleft())
    assert sorted(joins) == [1, 2, 3, 3]
    assert rig.outputs == {name: expected_output(*request) for name, request in requests.items()}


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig(64)
    rig.add("first", [1] * 6, 11)
    rig.drain()
    rig.add("second", [1] * 6 + rig.outputs["first"] + [3], 1)
    rig.drain()
    assert rig.cached == {"first": 0, "second": 16}


def test_tenants_share_no_cache():
    rig = Rig(64)
    for name, tenant in [("a1", "a"), ("b", "b"), ("a2", "a")]:
        rig.add(name, [1] * 9, 1, tenant=tenant)
        rig.drain()
    assert rig.cached == {"a1": 0, "b": 0, "a2": 8}


def test_a_prefix_loses_its_tail_before_its_head():
    rig = Rig(6)
    for name, prompt in [("first", list(range(17))), ("other", [9] * 13), ("again", list(range(17)))]:
        rig.add(name, prompt, 1)
        rig.drain()
    assert rig.cached["again"] == 2 * BLOCK_SIZE


def test_a_table_that_does_not_fit_takes_nothing():
    cache = KvCache(KV_FORMAT, 4)
    assert BlockTable(cache, "").claim([1] * 13, spare_blocks=1) is None
    assert cache.held_blocks == 0


def test_block_names_cover_weights_dtype_layout_tenant_and_history():
    roots = [
        root_name(KV_FORMAT, ""),
        root_name(replace(KV_FORMAT, layout=KV_FORMAT.layout[:1]), ""),
        root_name(KV_FORMAT, "tenant"),
        root_name(replace(KV_FORMAT, weights="other"), ""),
        root_name(replace(KV_FORMAT, dtype="float16"), ""),
    ]
    roots.append(chain_name(roots[0], [1, 2, 3, 4]))
    assert len({chain_name(root, [1, 2, 3, 4]) for root in roots}) == len(roots)


def test_block_names_are_those_that_stored_caches_hold():
    identity = b'["toy","float32",4,[["first",1,1,1],["second",1,1,1]],""]'
    root = hashlib.sha256(identity).digest()[:16]
    name = hashlib.sha256(root + struct.pack("<4I", 1, 2, 3, 70_000)).digest()[:16]
    assert BlockTable(KvCache(KV_FORMAT, 4), "").reusable_names([1, 2, 3, 70_000, 5]) == [name]


@pytest.mark.parametrize(("depth", "overlaps"), [(1, False), (2, False), (4, False), (2, True)])
def test_random_loads_with_plans_in_flight_finish_with_the_right_text(depth, overlaps):
    preemptions = 0
    for seed in range(60):
        chance = random.Random(seed)
        rig = Rig(chance.randint(16, 30), chance.randint(1, 8), Overlapped() if overlaps else ONE_AT_A_TIME)
        budget, stops = chance.randint(1, 40), frozenset(chance.sample(range(VOCAB_SIZE), 2))
        prefixes = [[chance.randrange(VOCAB_SIZE) for _ in range(chance.randint(1, 24))] for _ in range(3)]
        requests = {
            f"request-{index}": (chance.choice(prefixes) + [index] * chance.randint(0, 10), chance.randint(1, 30))
            for index in range(25)
        }
        unsent, aborted, in_flight = deque(requests), set(), deque()
        for _ in range(100_000):
            if unsent and chance.random() < 0.3:
                rig.add(name := unsent.popleft(), *requests[name], stop_token_ids=stops)
            if chance.random() < 0.02 and (name := chance.choice(list(requests))) in rig.scheduler:
                rig.scheduler.abort(name)
                aborted.add(name)
            if plan := rig.scheduler.schedule(budget):
                assert 0 < sum(len(work.token_ids) for work in plan.work) <= budget
                in_flight.append(plan)
            if in_flight and (len(in_flight) == depth or not plan):
                rig.complete(in_flight.popleft())
            elif not (in_flight or unsent):
                break

        assert (rig.cache.held_blocks, rig.scheduler.running, rig.scheduler.queued) == (0, 0, 0), seed
        for name, (prompt, max_tokens) in requests.items():
            length = len(rig.outputs[name]) if name in aborted else max_tokens
            assert rig.outputs[name] == expected_output(prompt, length, stops), (seed, name)
        preemptions += rig.scheduler.counters.preemptions
    assert preemptions > 0


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(["allocate", "share", "release"]), st.integers(0, 9)), max_size=60))
def test_a_pool_never_hands_out_a_held_block_or_a_stale_name(operations):
    pool, holds, content = BlockPool(5), [], {}
    for operation, number in operations:
        name = bytes([number])
        if operation == "allocate" and pool.available:
            (block,) = pool.allocate(1)
            assert block not in holds
            content[block] = name
            pool.publish(block, name)
            holds.append(block)
        elif operation == "share" and (found := pool.find_prefix([name])):
            assert content[found[0]] == name
            pool.retain(found)
            holds += found
        elif operation == "release" and holds:
            pool.release([holds.pop(number % len(holds))])
        assert pool.held == len(set(holds))


def test_a_burst_with_one_long_prefix_computes_it_once():
    rig = Rig(256)
    for index in range(6):
        rig.add(f"request-{index}", [*range(40), index], 1)
    rig.drain(budget=10)
    assert rig.scheduler.counters.prefilled_tokens == 40 + 6
