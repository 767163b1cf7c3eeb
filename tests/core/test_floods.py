"""More arrivals than a fleet can serve, under the simulator, with the gateway's default wait of 15 s."""

import asyncio
import statistics
from functools import partial

import pytest

from stoker_core.protocol import Role
from stoker_gateway.routing.load import Demand
from support.simulator import now_s, simulate


async def capacity_per_s(world, **request):
    """With 40 clients that each wait for their answer."""
    first, ends_s = len(world.calls), now_s() + 20

    async def client():
        while now_s() < ends_s:
            await world.ask(world.prompt(30), **request)

    await asyncio.gather(*(client() for _ in range(40)))
    assert {call.outcome for call in world.calls[first:]} == {"length"}
    return sum(call.ended_s < ends_s for call in world.calls[first:]) / 20


async def arrivals(world, per_s, for_s, prompt_tokens=lambda: 30, **request):
    first, ends_s = len(world.calls), now_s() + for_s
    while now_s() < ends_s:
        world.send(world.prompt(prompt_tokens()), **request)
        await asyncio.sleep(world.chance.expovariate(per_s))
    return world.calls[first:]


def served(calls):
    return [call for call in calls if call.outcome == "length"]


@pytest.mark.parametrize("times", [2, 5])
def test_a_flood_is_refused_at_once_and_what_is_let_in_does_not_wait(times):
    async def scenario(world):
        await world.add(Role.PREFILL)
        await world.add(Role.DECODE)
        capacity = await capacity_per_s(world, max_tokens=40)
        await arrivals(world, times * capacity, 18, max_tokens=40)
        flood = await arrivals(world, times * capacity, 10, max_tokens=40)
        await world.finish()
        assert len(served(flood)) > 0.8 * 10 * capacity
        assert {call.ended_s - call.started_s for call in flood if call.outcome != "length"} == {0}
        assert max(call.token_times_s[0] - call.started_s for call in served(flood)) < 1

        await asyncio.sleep(6)
        burst = [world.send(world.prompt(30), max_tokens=40) for _ in range(round(10 * capacity))]
        await world.finish()
        assert served(burst) == burst

    simulate(scenario)


def test_a_flood_refuses_nothing_that_belongs_to_an_admitted_request():
    async def scenario(world):
        await world.add(Role.MIXED)
        await arrivals(world, 60, 6, max_tokens=20)
        flood, admitted = [], []
        for _ in range(2):
            admitted += [world.send(world.prompt(30), max_tokens=20, admitted=True) for _ in range(8)]
            flood += await arrivals(world, 60, 2, max_tokens=20)
        await world.finish()
        assert served(admitted) == admitted and 0 < len(served(flood)) < len(flood) / 2
        assert {call.ended_s - call.started_s for call in flood if call.outcome != "length"} == {0}

    simulate(scenario, max_wait_s=4)


def test_a_line_that_waits_for_its_only_worker_is_no_flood():
    async def scenario(world):
        worker = await world.add(Role.MIXED)
        await arrivals(world, 5, 3)
        await world.finish()
        worker.kill()
        waiting = await arrivals(world, 10, 9)
        await world.add(Role.MIXED)
        waiting += await arrivals(world, 10, 5)
        await world.finish()
        assert served(waiting) == waiting

    simulate(scenario)


def test_large_requests_get_their_share_of_a_flood():
    async def scenario(world):
        await world.add(Role.MIXED)
        sizes = partial(world.chance.choice, [8] * 9 + [200])
        await arrivals(world, 60, 18, sizes, max_tokens=20)
        flood = await arrivals(world, 60, 20, sizes, max_tokens=20)
        await world.finish()
        assert len(served(flood)) < len(flood) / 2
        assert sum(len(call.job.prompt) == 200 for call in served(flood)) >= 5

    simulate(scenario)


def test_in_a_flood_batches_keep_to_the_inter_token_target():
    async def gap_s(world):
        await arrivals(world, 30, 25, lambda: 4, max_tokens=100)
        flood = await arrivals(world, 30, 5, lambda: 4, max_tokens=100)
        await world.finish()
        return statistics.median((call.token_times_s[-1] - call.token_times_s[0]) / 99 for call in served(flood))

    async def scenario(world):
        await world.add(Role.MIXED, kv_blocks=512)
        full_s = await gap_s(world)
        world.dispatcher.router.inter_token_target_s = lambda: 0.9 * full_s
        assert await gap_s(world) < 0.9 * full_s
        world.dispatcher.router.inter_token_target_s = lambda: 1e-6
        assert await gap_s(world)  # a target that nothing meets does not stop the fleet

    simulate(scenario)


def test_a_flood_ends_once_the_fleet_keeps_up():
    async def scenario(world):
        await world.add(Role.MIXED)
        await arrivals(world, 60, 18, max_tokens=2)
        flood = await arrivals(world, 60, 5, max_tokens=2)
        await world.finish()
        per_s = 0.6 * len(served(flood)) / 5
        await arrivals(world, per_s, 15, max_tokens=2)
        calm = await arrivals(world, per_s, 15, max_tokens=2)
        await world.finish()
        assert len(served(flood)) < len(flood) / 2 and len(served(calm)) == len(calm)

    simulate(scenario)


def test_in_a_flood_queued_streams_take_no_room_from_a_request():
    async def scenario(world):
        await world.add(Role.MIXED, kv_blocks=512)
        router = world.dispatcher.router
        router.inter_token_target_s = lambda: 1e-6
        queued = [world.send(world.prompt(4), max_tokens=100, background=True) for _ in range(4)]
        while not all(call.token_times_s for call in queued):
            await asyncio.sleep(0.01)
        route = router.route(Demand("toy", "toy", 4, 4, in_flood=True))
        assert route
        route.release()
        await world.finish()

    simulate(scenario)
