"""Zones and reserved workers, under the simulator, which also checks that no reserved worker sees a stranger."""

import asyncio
from types import SimpleNamespace

import pytest

from stoker_core.cache_report import TierName, Trim
from stoker_core.protocol import Availability, Duty, Role, Sampling
from stoker_fleet.config import GatewayEntry
from stoker_fleet.control import GatewaySpec
from stoker_fleet.release import Release
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.stored import Version
from stoker_gateway.backend import GenerationRequest, RequestError
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.versions import Versions
from stoker_gateway.native.backend import NativeBackend
from stoker_gateway.native.models import ServedModel, ServedModels
from stoker_gateway.routing.index import PromptKeys
from stoker_gateway.routing.load import WorkerLoad
from support.simulator import simulate


def send(world, tenant, length=12, prompt=None, **options):
    prompt = prompt or world.prompt(length)
    return world.send(prompt, keys=PromptKeys(prompt, tenant), **options)


def workers_of(call):
    return {call.last.placement.prefill, call.last.placement.decode}


def zones_of(world, call):
    return {world.places[worker].zone for worker in workers_of(call)}


async def two_zones(world, roles=(Role.PREFILL, Role.DECODE, Role.DECODE), **settings):
    return [await world.add(role, zone=zone, kv_blocks=512, **settings) for zone in "ab" for role in roles]


@pytest.mark.parametrize("seed", range(3))
def test_prefill_and_decode_pair_within_a_zone(seed):
    async def scenario(world):
        await two_zones(world)
        calls = [send(world, "", world.chance.randint(5, 40)) for _ in range(12)]
        await world.finish()
        assert all(len(workers_of(call)) == 2 and len(zones_of(world, call)) == 1 for call in calls)
        assert {zone for call in calls for zone in zones_of(world, call)} == {"a", "b"}

    simulate(scenario, seed)


def test_kv_crosses_zones_only_for_a_request_that_would_otherwise_wait():
    async def scenario(world):
        await world.add(Role.PREFILL, zone="a")
        await world.add(Role.DECODE, zone="a", max_running=2)
        await world.add(Role.DECODE, zone="b")
        calls = [send(world, "") for _ in range(3)]
        await asyncio.sleep(0)
        assert world.dispatcher.admission.waiting == 0
        await world.finish()
        assert [zones_of(world, call) for call in calls] == [{"a"}, {"a"}, {"a", "b"}]

    simulate(scenario)


def test_a_conversation_stays_in_the_zone_whose_prefill_worker_has_its_cache():
    async def scenario(world):
        workers = await two_zones(world)
        first = [await world.ask(world.prompt(60)) for _ in range(8)]
        for worker in workers:
            if worker.load.offer.role is Role.DECODE:
                await worker.service.tiers.trim(Trim({TierName.DEVICE: 0}))
        await asyncio.sleep(0.1)
        for call in world.chance.sample(first, len(first)):
            again = await world.ask(call.job.prompt + call.token_ids + world.prompt(9))
            assert zones_of(world, again) == zones_of(world, call)
            assert again.last.cached_tokens >= 56

    simulate(scenario)


@pytest.mark.parametrize("zone", ["a", "b"])
def test_a_prefix_is_fetched_from_a_peer_in_the_same_zone(zone):
    async def scenario(world):
        prompt, holders = world.prompt(60), {}
        for each in "ab":
            holders[each] = await world.add(Role.MIXED, zone=each)
            await world.ask(prompt + ([] if each == zone else world.prompt(5)))
            holders[each].service.set_duty(Duty(Role.MIXED, Availability.CORDONED))
            await asyncio.sleep(0.1)
        taker = await world.add(Role.MIXED, zone=zone)
        call = await world.ask(world.calls["ba".index(zone)].job.prompt + world.prompt(3))
        assert taker.submitted[0].peer.worker_id == holders[zone].id
        assert call.last.cached_tokens >= 56

    simulate(scenario)


def test_a_drained_workers_streams_stay_in_its_zone():
    async def scenario(world):
        drained = await world.add(Role.MIXED, zone="a", kv_blocks=512)
        calls = [send(world, "", max_tokens=80) for _ in range(4)]
        await world.add(Role.MIXED, zone="b", kv_blocks=512)
        near = await world.add(Role.MIXED, zone="a", kv_blocks=512)
        drained.service.set_duty(Duty(Role.MIXED, Availability.DRAINING))
        await world.finish()
        assert {call.last.placement.decode for call in calls} == {near.id}

    simulate(scenario)


def test_a_tenant_fills_its_own_workers_and_then_overflows():
    async def scenario(world):
        shared = await world.add(Role.MIXED)
        own = await world.add(Role.MIXED, reserved_for="acme", max_running=2)
        calls = [send(world, "acme") for _ in range(3)]
        await world.finish()
        assert [workers_of(call) for call in calls] == [{own.id}, {own.id}, {shared.id}]

    simulate(scenario)


def test_a_reserved_decode_worker_does_not_wait_for_a_full_prefill_pool():
    async def scenario(world):
        prefill = await world.add(Role.PREFILL, max_running=1)
        own = await world.add(Role.DECODE, reserved_for="acme")
        calls = [send(world, "acme") for _ in range(2)]
        await world.finish()
        assert [workers_of(call) for call in calls] == [{prefill.id, own.id}, {own.id}]

    simulate(scenario)


def test_neither_backlog_blocks_the_other_nor_takes_its_places_in_the_queue():
    async def scenario(world):
        shared = await world.add(Role.MIXED, max_running=1)
        await world.add(Role.MIXED, reserved_for="acme", max_running=1)
        others = [send(world, "other", max_tokens=60) for _ in range(5)]
        owners = [send(world, "acme", max_tokens=10) for _ in range(5)]
        await world.finish()
        assert [call.outcome for call in others] == [call.outcome for call in owners] == ["length"] * 4 + [429]
        assert owners[3].ended_s < others[1].ended_s

        others = [send(world, "other", max_tokens=10) for _ in range(1)]
        owners = [send(world, "acme", max_tokens=100) for _ in range(4)]
        others += [send(world, "other", max_tokens=10) for _ in range(3)]
        await world.finish()
        assert [request.tenant for request in shared.submitted[4:9]] == ["other"] * 4 + ["acme"]

    simulate(scenario, max_waiting=3, max_wait_s=600)


def test_a_stranger_waits_for_a_shared_worker_and_is_then_told_that_there_is_none():
    async def scenario(world):
        await world.add(Role.MIXED, reserved_for="acme")
        stranger, owner = send(world, "other"), send(world, "acme")
        await world.finish()
        assert (stranger.outcome, owner.outcome) == (503, "length")

    simulate(scenario)


@pytest.mark.parametrize("seed", range(12))
def test_through_kills_drains_and_queued_work_no_stranger_runs_on_a_reserved_worker(seed):
    async def scenario(world):
        chance = world.chance
        await world.add(Role.MIXED, zone="a")
        workers = [
            await world.add(chance.choice(list(Role)), zone=chance.choice("ab"), reserved_for=owner, max_running=3)
            for owner in ("", "", "acme", "acme", "bolt")
        ]
        for number in range(30):
            tenant, length = chance.choice(["", "acme", "bolt", "other"]), chance.randint(3, 40)
            send(world, tenant, length, max_tokens=chance.randint(1, 20), background=chance.random() < 0.2)
            await asyncio.sleep(chance.uniform(0, 0.02))
            if number % 10 == 9:
                victim = workers.pop(chance.randrange(len(workers)))
                victim.kill() if chance.random() < 0.5 else victim.service.set_duty(
                    Duty(Role.MIXED, Availability.DRAINING)
                )
        await world.finish()
        assert {call.outcome for call in world.calls} == {"length"}
        assert any(worker.submitted for worker in world.workers[3:])

    simulate(scenario, seed, max_wait_s=600)


def test_a_version_that_only_a_reserved_worker_runs_is_not_chosen_for_others():
    def worker(version, owner):
        offer = SimpleNamespace(model="m", version=version, availability=Availability.OPEN, stalled=False)
        return WorkerLoad(offer, reserved_for=owner)

    versions = Versions([worker("old", ""), worker("new", "acme")])
    versions.follow([Release("m", "", 1, Version("old", ""), candidate=Version("new", ""))])
    keys = [bytes([number]) for number in range(40)]
    assert {versions.choose("m", key, "other") for key in keys} == {"old"}
    assert {versions.choose("m", key, "acme") for key in keys} == {"old", "new"}
    assert versions.superseded("m", "new", "other")


def test_a_model_with_only_reserved_workers_is_refused_at_once_and_a_reserved_pool_sets_no_strangers_limit():
    async def scenario(world):
        spec = GatewaySpec(GatewayEntry("http://127.0.0.1:1"), ["toy"], "n", {"n": "http://127.0.0.1:1"})
        served = ServedModels(None, world.dispatcher)
        directory = Directory(spec, None, world.dispatcher, served)
        served._models["toy"] = {"toy": ServedModel("toy", None, 9, 4096, {"own": 2000, "shared": 500})}
        own = WorkerStatus("own", "n", "toy", Role.MIXED, State.READY, reserved_for="acme")
        request = GenerationRequest("id", "toy", [1], Sampling(), 1, tenant="other")

        directory._note_places([own], all_heard=True)
        with pytest.raises(RequestError) as refusal:
            await anext(NativeBackend(["toy"], directory, world.dispatcher, None, served).generate(request))
        assert (refusal.value.status, refusal.value.code) == (403, "model_reserved")
        assert not directory.is_closed_to("toy", "acme")

        directory._note_places([own], all_heard=False)
        assert not directory.is_closed_to("toy", "other")
        directory._note_places([own, WorkerStatus("shared", "n", "toy", Role.MIXED, State.DOWN)], all_heard=True)
        assert not directory.is_closed_to("toy", "other")
        assert [served.choose("toy", b"", who).limit_tokens for who in ("acme", "other")] == [2000, 500]

    simulate(scenario)
