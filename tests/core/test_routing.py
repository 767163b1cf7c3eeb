"""Routing by the cache, under the simulator."""

import asyncio
import statistics
from collections import Counter

import pytest

from stoker_core.cache_report import TierName, Trim
from stoker_core.protocol import Availability, CacheChanges, Duty, Offer, Role
from stoker_core.tiers import feed
from stoker_fleet.routes import Misses, Reason, RoutesQuery
from stoker_gateway.routing.index import PromptKeys
from stoker_gateway.routing.load import RAMP_S, Demand, WorkerLoad
from stoker_gateway.routing.policies import RoundRobin
from stoker_gateway.routing.router import Router
from support.simulator import now_s, simulate
from support.toy_model import BLOCK_SIZE, KV_FORMAT


async def four(world, role=Role.MIXED, **settings):
    return [await world.add(role, **{"kv_blocks": 512, **settings}) for _ in range(4)]


def last_record(world):
    return world.dispatcher.ledger.find(RoutesQuery(1))[0]


def shares(calls):
    return Counter(call.last.placement.prefill for call in calls)


def indexed_tokens(worker, prompt):
    return worker.load.index.reach(PromptKeys(prompt).under(KV_FORMAT), BLOCK_SIZE)


def test_a_conversation_follows_its_cache_with_no_header():
    async def scenario(world):
        await four(world)
        first = [await world.ask(world.prompt(40)) for _ in range(8)]
        assert set(shares(first).values()) == {2}
        for call in world.chance.sample(first, len(first)):
            again = await world.ask(call.job.prompt + call.token_ids + world.prompt(9))
            record = last_record(world)
            assert again.last.placement == call.last.placement
            assert (record.reason, record.cached_tokens, record.chosen.device_tokens) == (Reason.CACHE, 44, 44)
            assert (record.runner_up.peer, record.runner_up.peer_tokens) == (record.chosen.worker, 44)

    simulate(scenario)


@pytest.mark.parametrize("shared_tokens", [120, 240])
def test_on_a_busy_fleet_a_prompt_follows_one_that_is_still_being_computed(shared_tokens):
    async def scenario(world):
        await four(world)
        calls = [world.send(world.prompt(240), max_tokens=1) for _ in range(4)]
        await asyncio.sleep(0.03)
        again = [world.send(call.job.prompt[:shared_tokens] + world.prompt(5), max_tokens=1) for call in calls[::-1]]
        await world.finish()
        assert [call.last.placement for call in again] == [call.last.placement for call in calls[::-1]]
        assert [call.last.cached_tokens for call in again] == [shared_tokens] * 4

    simulate(scenario)


@pytest.mark.parametrize("slower", [0, 1])
def test_a_faster_tier_wins(slower):
    async def scenario(world):
        workers = [await world.add(Role.MIXED, host_blocks=64) for _ in range(2)]
        prompt = world.prompt(41)
        await asyncio.gather(*(world.ask(prompt) for _ in workers))
        await workers[slower].service.trim(Trim({TierName.DEVICE: 0}))
        await asyncio.sleep(0.1)
        assert indexed_tokens(workers[slower], prompt) == (0, 40, 40)
        assert (await world.ask(prompt)).last.placement.prefill == workers[1 - slower].id

    simulate(scenario)


@pytest.mark.parametrize("roles", [[Role.MIXED] * 4, [Role.PREFILL] * 4 + [Role.DECODE]])
@pytest.mark.parametrize("own_tokens", [2, 20])
def test_paced_conversations_with_one_prefix_spread_out(roles, own_tokens):
    async def scenario(world):
        for role in roles:
            await world.add(role, kv_blocks=512)
        shared = world.prompt(200)
        calls = [await world.ask(shared + world.prompt(own_tokens)) for _ in range(40)]
        assert len(shares(calls)) == 4 and max(shares(calls).values()) <= 13
        assert all(call.last.cached_tokens >= 200 for call in calls[1:])

    simulate(scenario)


@pytest.mark.parametrize("session", [None, "one-for-all"])
def test_in_a_burst_on_one_prefix_nobody_queues_while_a_peer_idles(session):
    async def scenario(world):
        workers = await four(world)
        shared = world.prompt(200)
        await world.ask(shared + world.prompt(9), session=session)
        calls = [world.send(shared + world.prompt(30), max_tokens=30, session=session) for _ in range(24)]
        await asyncio.sleep(0.02)
        while not any(call.task.done() for call in calls):
            assert all(worker.report.running for worker in workers)
            await asyncio.sleep(0.05)
        await world.finish()
        assert min(shares(calls).values()) >= 4
        assert all(call.last.cached_tokens == 200 for call in calls)

    simulate(scenario)


def test_every_gateway_prefers_the_same_worker_for_a_session_until_it_is_loaded():
    def gateway(order):
        router = Router(lambda: 0.0)
        offers = (Offer(2, f"w{n}", "toy", "toy", Role.MIXED, KV_FORMAT, 50, 512, 9999, 64, 64) for n in order)
        router.workers += map(WorkerLoad, offers)
        return router

    one, other, homes = gateway(range(4)), gateway([2, 0, 3, 1]), set()
    for number in range(20):
        demand = Demand("toy", "toy", 100, 10, session=b"%d" % number)
        routes = [router.route(demand) for router in (one, other)]
        assert routes[0].prefill.id == routes[1].prefill.id
        assert routes[0].choice.reason is Reason.SESSION
        homes.add(routes[0].prefill.id)
        routes.append(one.route(demand))
        assert routes[2].prefill is not routes[0].prefill
        for route in routes:
            route.release()
    assert len(homes) == 4


def test_a_worker_that_returns_empty_ramps_up_and_its_peers_stay_quick():
    async def scenario(world):
        workers = await four(world, host_blocks=2048)
        histories = [world.prompt(60) for _ in range(24)]

        async def traffic(seconds):
            calls, end_s = [], now_s() + seconds
            while now_s() < end_s:
                calls.append(world.send(world.chance.choice(histories) + world.prompt(30), max_tokens=16))
                await asyncio.sleep(0.04)
            return calls

        def slowest_s(calls):
            others = [call for call in calls if call.last.placement.prefill != workers[0].id]
            return statistics.quantiles([call.token_times_s[0] - call.started_s for call in others], n=20)[-1]

        workers[0].kill()
        await traffic(3)
        without = await traffic(3)
        await world.add(Role.MIXED, kv_blocks=512, host_blocks=2048, name=workers[0].id)
        early, _, late = await traffic(RAMP_S / 4), await traffic(RAMP_S * 3 / 4), await traffic(3)
        await world.finish()
        assert shares(early)[workers[0].id] / len(early) < 0.12 < 0.15 < shares(late)[workers[0].id] / len(late)
        assert max(slowest_s(early), slowest_s(late)) <= 1.25 * slowest_s(without)

    simulate(scenario)


def test_the_index_starts_again_after_a_gap():
    async def scenario(world):
        worker = await world.add(Role.MIXED)
        await world.ask(gone := world.prompt(21))
        worker.loses = lambda message: isinstance(message, CacheChanges)
        await worker.service.trim(Trim({TierName.DEVICE: 0}))
        await world.ask(unheard := world.prompt(21))
        assert [indexed_tokens(worker, prompt).device for prompt in (gone, unheard)] == [20, 0]
        worker.loses = lambda message: False
        await world.ask(world.prompt(21))
        await asyncio.sleep(0.1)
        assert [indexed_tokens(worker, prompt).device for prompt in (gone, unheard)] == [0, 20]
        assert world.dispatcher.ledger.report(0).resyncs == 1

    simulate(scenario)


def test_a_gateway_that_connects_late_learns_the_cache_page_by_page(monkeypatch):
    monkeypatch.setattr(feed, "PAGE_BLOCKS", 4)

    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=32, host_blocks=128)
        prompts = [(await world.ask(world.prompt(81), max_tokens=1)).job.prompt for _ in range(3)]
        worker.freeze()
        await asyncio.sleep(20)
        worker.thaw()
        await asyncio.sleep(2)
        assert [indexed_tokens(worker, prompt)[:2] for prompt in prompts] == [(0, 80), (44, 80), (80, 80)]

    simulate(scenario)


def test_misses_are_told_apart_by_cause():
    async def scenario(world):
        holder = await world.add(Role.MIXED)
        await world.ask(prompt := world.prompt(41), max_tokens=1)
        assert last_record(world).misses == Misses(new=41)
        await holder.service.trim(Trim({TierName.DEVICE: 4 * KV_FORMAT.block_bytes}))
        await asyncio.sleep(0.1)
        await world.ask(prompt + world.prompt(4), max_tokens=1)
        assert last_record(world).misses == Misses(new=5, evicted=24)
        holder.service.set_duty(Duty(Role.MIXED, Availability.CORDONED))
        holder.serves_kv.clear()
        await world.add(Role.MIXED)
        await world.ask(prompt, max_tokens=1)
        assert last_record(world).misses == Misses(new=1, routed_away=40)

    simulate(scenario)


def test_the_hottest_prefix_is_the_one_that_saves_most():
    async def scenario(world):
        workers = await four(world)
        shared, rare = world.prompt(40), world.prompt(60)
        for prefix in [shared] * 9 + [rare] * 2:
            await world.ask(prefix + world.prompt(8))
        first, second = world.dispatcher.ledger.report(last_record(world).at).hot_prefixes
        assert [(first.tokens, first.hits), (second.tokens, second.hits)] == [(40, 8), (60, 1)]
        assert first.holders == {worker.id: TierName.DEVICE for worker in workers}

    simulate(scenario)


def test_round_robin_takes_turns_and_pulls_instead():
    async def scenario(world):
        workers = await four(world)
        prompt = world.prompt(41)
        calls = [await world.ask(prompt) for _ in range(8)]
        assert [call.last.placement.prefill for call in calls] == [worker.id for worker in workers] * 2
        assert [worker.report.kv.peers.hit_tokens for worker in workers] == [0, 40, 40, 40]
        assert last_record(world).reason is Reason.TURN

    simulate(scenario, policy=RoundRobin())
