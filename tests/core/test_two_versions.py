"""The gateway and its workers during a rollout, in virtual time."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from stoker_core.protocol import Availability, Duty, Role
from stoker_fleet.release import Release
from stoker_fleet.stored import Version
from stoker_gateway.dispatch.admission import HOLD_S
from support.simulator import simulate
from support.toy_model import KV_FORMAT

OLD, NEW = Version("toy", "source"), Version("new", "source")
NEW_FORMAT = replace(KV_FORMAT, weights=NEW.id)
ROLLOUT = Release("toy", "source", 1, OLD, candidate=NEW)


async def retire(*workers):
    for worker in workers:
        worker.service.set_duty(Duty(worker.report.role, Availability.RETIRING))
    await asyncio.sleep(0.02)


def test_a_request_and_its_kv_stay_on_one_version():
    async def scenario(world):
        world.dispatcher.versions.follow([ROLLOUT])
        old = await world.add(Role.PREFILL)
        new = await world.add(Role.DECODE, kv_format=NEW_FORMAT)
        for worker, version in ((old, OLD), (new, NEW)):
            placement = (await world.ask([1] * 30, version=version.id)).last.placement
            assert (placement.prefill, placement.decode, worker.report.prefilled_tokens) == (worker.id, worker.id, 30)

    simulate(scenario)


def test_the_last_workers_of_a_version_are_let_go_only_when_its_streams_end():
    async def scenario(world):
        world.dispatcher.versions.follow([ROLLOUT])
        prefill, decode = await world.add(Role.PREFILL), await world.add(Role.DECODE)
        await world.add(Role.MIXED, kv_format=NEW_FORMAT)
        call = world.send(world.prompt(8), max_tokens=200)
        await asyncio.sleep(0.1)
        await retire(decode)
        await retire(prefill)
        assert (prefill.report.gateways, decode.report.gateways) == (1, 1)
        decode.kill()
        await call.task
        await asyncio.sleep(5)
        assert (call.outcome, call.last.placement.decode, prefill.report.gateways) == ("length", prefill.id, 0)

    simulate(scenario)


def test_a_retiring_worker_hands_its_streams_on_and_is_let_go_at_once():
    async def scenario(world):
        first = await world.add(Role.MIXED)
        call = world.send(world.prompt(20), max_tokens=200)
        second = await world.add(Role.MIXED)
        await asyncio.sleep(0.1)
        await retire(first)
        await asyncio.sleep(0.2)
        assert (first.report.gateways, call.endings, second.report.running) == (0, [], 1)
        assert second.report.prefilled_tokens == 0

    simulate(scenario)


@pytest.mark.parametrize(("swap_s", "outcome"), [(120, "superseded"), (HOLD_S + 16, 503)])
def test_new_requests_are_held_while_the_only_worker_swaps(swap_s, outcome):
    async def scenario(world):
        world.dispatcher.versions.follow([ROLLOUT])
        await retire(await world.add(Role.MIXED))
        call = world.send(world.prompt(8))
        await asyncio.sleep(swap_s)
        await world.add(Role.MIXED, kv_format=NEW_FORMAT)
        assert call.outcome == outcome

    simulate(scenario)


def test_a_request_that_waits_behind_a_swap_gets_its_usual_wait_once_the_swap_is_called_off():
    async def scenario(world):
        world.dispatcher.versions.follow([ROLLOUT])
        worker = await world.add(Role.MIXED, max_running=1)
        await retire(worker)
        calls = [world.send(world.prompt(8), max_tokens=100) for _ in range(6)]
        await asyncio.sleep(28.5)
        worker.service.set_duty(Duty(Role.MIXED))
        await world.finish()
        assert {call.outcome for call in calls} == {"length"}

    simulate(scenario)


def test_a_stream_whose_version_is_withdrawn_and_has_no_worker_fails_without_waiting():
    async def scenario(world):
        world.dispatcher.versions.follow([ROLLOUT])
        await world.add(Role.MIXED)
        new = await world.add(Role.MIXED, kv_format=NEW_FORMAT)
        call = world.send(world.prompt(8), max_tokens=200, version=NEW.id)
        await asyncio.sleep(0.1)
        new.kill()
        await asyncio.sleep(5)
        assert not call.endings
        world.dispatcher.versions.follow([replace(ROLLOUT, candidate=None)])
        world.dispatcher.reconsider()
        await asyncio.sleep(0.01)
        assert call.outcome == 503

    simulate(scenario)


def test_a_version_that_no_release_names_may_not_join():
    async def scenario(world):
        offer = (await world.add(Role.MIXED)).load.offer
        world.dispatcher.versions.follow([replace(ROLLOUT, serial=2, current=NEW, candidate=None), ROLLOUT])
        assert "runs version toy, and the fleet new" in world.dispatcher.conflict(offer)
        assert world.dispatcher.versions.choose("toy", b"") is None
        assert world.dispatcher.conflict(replace(offer, version=NEW.id)) is None

    simulate(scenario)


@pytest.mark.parametrize(("canary_share", "share"), [(None, 0.25), (0.1, 0.1), (0.0, 0.0)])
def test_the_candidate_gets_its_share_and_a_session_goes_over_once(canary_share, share):
    async def scenario(world):
        versions, keys = world.dispatcher.versions, [b"session %d" % number for number in range(4000)]
        versions.follow([replace(ROLLOUT, canary_share=canary_share)])
        for kv_format in (KV_FORMAT, KV_FORMAT, KV_FORMAT, NEW_FORMAT):
            await world.add(Role.MIXED, kv_format=kv_format)
        chosen = {key: versions.choose("toy", key) for key in keys}
        assert Counter(chosen.values())[NEW.id] / len(keys) == pytest.approx(share, abs=0.02)
        versions.follow([replace(ROLLOUT, canary_share=0.6)])
        assert all(versions.choose("toy", key) == NEW.id for key in keys if chosen[key] == NEW.id)

    simulate(scenario)
