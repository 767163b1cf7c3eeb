"""Queued work in the real dispatcher, router and workers: it takes only what is left."""

import asyncio

import pytest
from msgspec.structs import replace

from stoker_core.protocol import Availability, Duty, Role
from stoker_core.report import BackgroundLoad
from stoker_gateway.queue.pressure import pressures
from stoker_gateway.routing.headroom import Pressure, background_slots
from support import fleet_views as views
from support.simulator import simulate


@pytest.mark.parametrize(
    ("own", "pressure", "slots"),
    [
        (0, Pressure(), 192),
        (100, Pressure(running=20), 92),
        (0, Pressure(running=250), 0),
        (0, Pressure(queued=1), 0),
        (0, Pressure(kv_share=0.85), 0),
        (32, Pressure(utilisation=1.0), 20),
        (0, Pressure(foreign_utilisation=0.9), 0),
        (0, Pressure(gateways=4), 48),
    ],
)
def test_slots(own, pressure, slots):
    assert background_slots(256, own, pressure) == slots


def test_queued_work_is_no_pressure_and_another_user_of_the_gpu_is():
    def pressure(busy, background_share, **report):
        worker, host = views.worker("w", busy=busy), views.host(gpus=1)
        rates = replace(worker.rates, background_share=background_share)
        worker = replace(worker, rates=rates, report=replace(worker.report, **report))
        host = replace(host, gpus=[replace(host.gpus[0], workers=["w"], utilisation_percent=100)])
        return pressures([views.node(workers=[worker], on=host).status])["w"]

    queued = pressure(1.0, 1.0, running=9, queued=4, background=BackgroundLoad(9, 4, 96))
    assert (queued.running, queued.queued, queued.kv_share, queued.utilisation) == (0, 0, 0, 0)
    assert pressure(1.0, 0.0, running=9).utilisation == 1
    assert background_slots(256, 0, pressure(0.0, 0.0, running=0)) == 0


@pytest.mark.parametrize("roles", [[Role.MIXED], [Role.PREFILL, Role.DECODE]])
def test_a_backlog_takes_neither_the_room_nor_the_waiting_places_of_requests(roles):
    async def scenario(world):
        for role in roles:
            await world.add(role, kv_blocks=256)
        backlog = [world.send(world.prompt(10), 30, background=True) for _ in range(20)]
        await asyncio.sleep(0.02)
        dispatcher = world.dispatcher
        assert {load.background.requests for load in world.loads} == {6} and dispatcher.admission.has_line("toy")
        assert dispatcher.active == dispatcher.admission.waiting == 0
        calls = [world.send(world.prompt(10), 20, waits=False) for _ in range(9)]
        calls += [world.send(world.prompt(10), 20) for _ in range(3)]
        await world.finish()
        assert [call.outcome for call in calls] == [*["length"] * 8, 429, "length", "length", 429]
        assert calls[8].ended_s == calls[8].started_s
        assert {call.outcome for call in backlog} == {"length"}
        assert sum(dispatcher.ledger.report(0).reasons.values()) == 10

    simulate(scenario, max_waiting=2)


def test_without_headroom_an_item_is_handed_back_and_with_it_it_starts():
    async def scenario(world):
        await world.add(Role.MIXED)
        world.loads[0].pressure = Pressure(queued=3)
        assert world.dispatcher.router.background_room("toy") == 0
        assert (await world.ask(world.prompt(10), background=True)).outcome == 429
        waits = world.send(world.prompt(10), background=True)
        assert (await world.ask(world.prompt(10))).outcome == "length" and not waits.token_ids
        world.loads[0].pressure = Pressure()
        world.dispatcher.reconsider()
        await world.finish()
        assert waits.outcome == "length"

    simulate(scenario)


@pytest.mark.parametrize("seed", range(10))
def test_mixed_traffic_through_a_crash_leaks_nothing(seed):
    async def scenario(world):
        workers = [await world.add(role) for role in (Role.PREFILL, Role.DECODE, Role.MIXED)]
        chance = world.chance
        for number in range(40):
            world.send(world.prompt(chance.randint(2, 90)), chance.randint(1, 40), background=number % 3 > 0)
            await asyncio.sleep(chance.uniform(0, 0.02))
            if number == 25:
                chance.choice(workers).kill()
        await world.finish()
        assert {call.outcome for call in world.calls} == {"length"}

    simulate(scenario, seed)


def test_queued_work_leaves_a_draining_worker_even_for_a_full_one():
    async def scenario(world):
        leaving, staying = [await world.add(Role.MIXED, kv_blocks=512) for _ in range(2)]
        backlog = [world.send(world.prompt(10), 100, background=True) for _ in range(12)]
        await asyncio.sleep(0.1)
        leaving.service.set_duty(Duty(Role.MIXED, Availability.DRAINING))
        await world.finish()
        assert {(call.outcome, call.last.placement.decode) for call in backlog} == {("length", staying.id)}

    simulate(scenario)
