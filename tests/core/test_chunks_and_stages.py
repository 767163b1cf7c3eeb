"""Chunked caches and pipelines under the simulator, which ends by checking every token and that nothing is held."""

import asyncio

import pytest

from stoker_core.cache_report import TierName, Trim
from stoker_core.protocol import Availability, Duty, Role, Submit
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import Overlapped, Pipelined
from stoker_core.scheduling.scheduler import Scheduler
from support.simulator import simulate
from support.toy_model import BLOCK_SIZE, CHUNK_TOKENS, CHUNKED_FORMAT, KV_FORMAT, ToyModel, expected_output

GROUP_BYTES = KV_FORMAT.block_bytes // 2


def test_a_long_sequence_holds_one_chunk_and_a_later_turn_reuses_it():
    cache, model = KvCache(CHUNKED_FORMAT, 70), ToyModel(70, CHUNKED_FORMAT)
    scheduler, prompt, most_held = Scheduler(cache, 4, lambda *_: None), [index % 50 for index in range(200)], 0
    assert [pool.size for pool in cache.pools] == [70, 8]
    for name, cached_tokens in [("first", 0), ("second", 228)]:
        scheduler.add(Submit(name, prompt, len(prompt), 30))
        outputs = []
        while plan := scheduler.schedule(40):
            most_held = max(most_held, cache.pools[1].held)
            outputs += scheduler.update(plan, model.run(plan))
        tokens = [token for output in outputs for token in output.token_ids]
        assert (tokens, outputs[0].cached_tokens) == (expected_output(prompt, 30, (), CHUNKED_FORMAT), cached_tokens)
        prompt = [*prompt, *tokens, 1]
    assert most_held == CHUNK_TOKENS // BLOCK_SIZE


@pytest.mark.parametrize("length", [3, 15, 16, 17, 32, 47, 48, 70])
def test_a_hand_off_moves_only_the_last_chunk_of_the_chunked_layers(length):
    async def scenario(world):
        _, decode = await world.add(Role.PREFILL), await world.add(Role.DECODE)
        await world.ask(world.prompt(length), max_tokens=20)
        blocks = KV_FORMAT.blocks_for(length) + KV_FORMAT.blocks_for(length % CHUNK_TOKENS)
        assert (decode.report.prefilled_tokens, decode.report.kv.received_bytes) == (0, blocks * GROUP_BYTES)

    simulate(scenario, kv_format=CHUNKED_FORMAT)


def test_a_prefix_of_many_chunks_comes_back_from_the_host_tier():
    async def scenario(world):
        worker, prompt = await world.add(Role.MIXED, host_blocks=200), world.prompt(103)
        await world.ask(prompt)
        await asyncio.sleep(1)
        await worker.service.trim(Trim({TierName.DEVICE: 0}))
        await world.ask(prompt)
        assert (worker.report.kv.tiers.host.hit_tokens, worker.report.prefilled_tokens) == (100, 106)

    simulate(scenario, kv_format=CHUNKED_FORMAT)


def test_a_pipeline_has_a_plan_in_each_stage_and_deals_its_streams_evenly():
    async def scenario(world):
        seen = []
        world.before_step = lambda worker, _: seen.append([len(plan.work) for plan in worker.executor.in_flight])
        await world.add(Role.MIXED, kv_blocks=256, cadence=Pipelined(3))
        await asyncio.wait([world.send(world.prompt(3), max_tokens=60).task for _ in range(6)])
        assert seen.count([2, 2, 2]) > 0.8 * len(seen)

    simulate(scenario)


def test_an_overlapped_worker_has_every_stream_in_both_plans_and_times_each_step_once():
    async def scenario(world):
        seen = []
        world.before_step = lambda worker, _: seen.append([len(plan.work) for plan in worker.executor.in_flight])
        worker, began_s = (
            await world.add(Role.MIXED, kv_blocks=256, cadence=Overlapped()),
            asyncio.get_running_loop().time(),
        )
        await asyncio.wait([world.send(world.prompt(3), max_tokens=60).task for _ in range(6)])
        assert seen.count([6, 6]) > 0.8 * len(seen)
        assert sum(plans[0] for plans in seen) == 6 * 60, "no step is planned past a request's length"
        totals = worker.report.step_totals
        assert totals.sums[0] / totals.products[0] < (asyncio.get_running_loop().time() - began_s) / len(seen)

    simulate(scenario)


@pytest.mark.parametrize("cadence", [Pipelined(2), Overlapped()], ids=["pipelined", "overlapped"])
def test_a_trial_has_the_whole_pipeline_to_itself(cadence):
    scheduler, model, flying = Scheduler(KvCache(KV_FORMAT, 64), 8, lambda *_: None, cadence=cadence), ToyModel(64), []
    for name in "ab":
        scheduler.add(Submit(name, [1, 2], 2, 60))
    trials = 0
    for turn in range(40):
        if turn == 5:
            scheduler.add(Submit("suspect", [3] * 9, 9, 5, alone=True))
        while len(flying) < 2 and (plan := scheduler.schedule(16)):
            flying.append(plan)
        if any(plan.trial_of for plan in flying):
            assert len(flying) == 1
            trials += 1
        scheduler.update(flying[0], model.run(flying.pop(0)))
    assert trials == 2


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kv_format", [KV_FORMAT, CHUNKED_FORMAT], ids=["plain", "chunked"])
def test_a_storm_of_long_conversations_faults_and_drains_loses_nothing(seed, kv_format):
    async def scenario(world):
        chance = world.chance
        for role in (Role.PREFILL, Role.DECODE, Role.DECODE, Role.MIXED):
            settings = {"kv_blocks": chance.choice([48, 160]), "host_blocks": chance.choice([0, 300])}
            await world.add(
                role, cadence=chance.choice([*map(Pipelined, (1, 2, 3)), Overlapped(), Overlapped()]), **settings
            )
        world.flip_chance, shared = 0.03, world.prompt(90)
        for _ in range(50):
            call = world.send(
                shared[: chance.randrange(90)] + world.prompt(chance.randint(1, 30)), chance.randint(1, 50)
            )
            await asyncio.sleep(chance.expovariate(6))
            if chance.random() < 0.1:
                call.task.cancel()
            if chance.random() < 0.2:
                duty = Duty(chance.choice(list(Role)), chance.choice([Availability.OPEN, Availability.DRAINING]))
                chance.choice(world.workers[:3]).service.set_duty(duty)
        await world.finish()
        assert {call.outcome for call in world.calls} <= {"length", "cancelled"}
        assert not any(worker.report.kv.leaked_blocks for worker in world.workers)

    simulate(scenario, seed, max_wait_s=600, kv_format=kv_format)
