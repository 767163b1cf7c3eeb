"""Drains, stalls, crashes and long prompts under the simulator, which also checks text and leaks."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from stoker_core.protocol import Availability, Duty, Role
from stoker_gateway.routing.load import RAMP_S
from support.simulator import now_s, simulate
from support.toy_model import KV_FORMAT

BIG = {"kv_blocks": 1024, "max_running": 32}


def worst_gap_s(call):
    return max(later - earlier for earlier, later in itertools.pairwise(call.token_times_s))


def set_availability(worker, availability):
    worker.service.set_duty(Duty(worker.report.role, availability))


def is_empty(worker):
    return worker.report.running + worker.report.queued + worker.report.kv.held_blocks == 0


def test_a_drain_moves_streams_with_their_kv():
    async def scenario(world):
        prefill, first, second = [await world.add(role, **BIG) for role in (Role.PREFILL, Role.DECODE, Role.DECODE)]
        calls = [world.send(world.prompt(30), max_tokens=400) for _ in range(8)]
        await asyncio.sleep(1)
        assert first.report.running == second.report.running == 4
        set_availability(first, Availability.DRAINING)
        await asyncio.sleep(0.5)
        assert is_empty(first) and second.report.running == 8
        await world.finish()
        assert all(call.outcome == "length" and worst_gap_s(call) < 0.3 for call in calls)
        assert sum(worker.report.generated_tokens for worker in world.workers) == 8 * 400, "no token is made twice"
        assert (prefill.report.prefilled_tokens, second.report.prefilled_tokens) == (8 * 30, 0)

    simulate(scenario)


def test_queued_work_leaves_a_draining_worker_too():
    async def scenario(world):
        busy = await world.add(Role.MIXED, **BIG)
        for _ in range(10):
            world.send(world.prompt(20), max_tokens=300)
        await asyncio.sleep(0.03)
        assert busy.report.queued
        await world.add(Role.MIXED, **BIG)
        set_availability(busy, Availability.DRAINING)
        await asyncio.sleep(1.5)
        assert is_empty(busy) and not any(call.endings for call in world.calls)

    simulate(scenario)


def test_a_drain_to_a_worker_with_another_kv_format_recomputes():
    async def scenario(world):
        source = await world.add(Role.MIXED)
        call = world.send(world.prompt(30), max_tokens=100)
        await asyncio.sleep(0.2)
        target = await world.add(Role.MIXED, kv_format=replace(KV_FORMAT, dtype="float16"))
        set_availability(source, Availability.DRAINING)
        await call.task
        assert (target.report.prefilled_tokens, target.report.kv.failed_transfers) == (30, 0)

    simulate(scenario)


@pytest.mark.parametrize("availability", [Availability.CORDONED, Availability.DRAINING])
def test_with_nowhere_to_go_a_minute_long_stream_finishes_in_place(availability):
    async def scenario(world):
        worker = await world.add(Role.MIXED, **BIG)
        worker.executor.token_s = 0.2
        stream = world.send(world.prompt(4), max_tokens=300)
        await asyncio.sleep(2)
        set_availability(worker, availability)
        await asyncio.sleep(0.1)
        assert (await world.ask(world.prompt(4))).outcome == 503
        await stream.task
        assert (stream.outcome, worker.report.generated_tokens) == ("length", 300)
        assert stream.ended_s > 60

    simulate(scenario)


def test_a_cordoned_worker_keeps_its_streams_and_gets_no_new_ones():
    async def scenario(world):
        cordoned = await world.add(Role.MIXED, **BIG)
        stream = world.send(world.prompt(8), max_tokens=300)
        await asyncio.sleep(0.1)
        other = await world.add(Role.MIXED, **BIG)
        set_availability(cordoned, Availability.CORDONED)
        await asyncio.sleep(0.1)
        assert {(await world.ask(world.prompt(8))).last.placement.decode for _ in range(10)} == {other.id}
        await stream.task
        assert cordoned.report.generated_tokens == 300

    simulate(scenario)


def test_a_stream_whose_worker_dies_may_finish_on_a_cordoned_one():
    async def scenario(world):
        victim, spare = await world.add(Role.MIXED), await world.add(Role.MIXED)
        set_availability(spare, Availability.CORDONED)
        await asyncio.sleep(0.1)
        stream = world.send(world.prompt(8), max_tokens=50)
        await asyncio.sleep(0.2)
        victim.kill()
        await stream.task
        assert stream.outcome == "length"

    simulate(scenario)


def test_fifty_role_changes_under_long_streams_repeat_no_work():
    async def scenario(world):
        workers = [await world.add(role, **BIG) for role in (Role.PREFILL, Role.DECODE, Role.DECODE)]
        calls = [world.send(world.prompt(20), max_tokens=480) for _ in range(6)]
        await asyncio.sleep(0.5)
        for _ in range(50):
            world.chance.choice(workers).service.set_duty(Duty(world.chance.choice(list(Role))))
            await asyncio.sleep(0.1)
        await world.finish()
        assert all(call.outcome == "length" for call in calls)
        assert sum(worker.report.prefilled_tokens for worker in workers) == 6 * 20
        assert sum(worker.report.kv.received_bytes for worker in workers) > 100 * KV_FORMAT.block_bytes, "they moved"

    simulate(scenario)


def test_a_stuck_step_is_a_stall_within_ten_seconds_and_its_streams_move():
    async def scenario(world):
        stuck = await world.add(Role.MIXED, **BIG)
        stream = world.send(world.prompt(8), max_tokens=100)
        await asyncio.sleep(0.2)
        healthy = await world.add(Role.MIXED, **BIG)
        stuck.executor.unstuck.clear()
        await asyncio.sleep(10)
        assert stuck.report.stalled_s and not stuck.load.open
        assert stream.outcome == "length"
        assert {(await world.ask(world.prompt(8))).last.placement.decode for _ in range(10)} == {healthy.id}
        stuck.executor.unstuck.set()
        await asyncio.sleep(0.1)
        assert stuck.load.open and is_empty(stuck)

    simulate(scenario)


def test_an_idle_worker_and_a_long_step_that_advances_are_not_stalls():
    async def scenario(world):
        worker = await world.add(Role.PREFILL)
        await asyncio.sleep(60)
        worker.executor.token_s = 2
        call = world.send(world.prompt(24), max_tokens=1)
        while not call.endings:
            assert worker.report.stalled_s is None
            await asyncio.sleep(0.5)
        assert call.ended_s - call.started_s > 48

    simulate(scenario)


@pytest.mark.parametrize("roles", [[Role.MIXED], [Role.MIXED] * 2, [Role.PREFILL, Role.DECODE, Role.DECODE]], ids=len)
@pytest.mark.parametrize("fatal_position", [5, 30, 50], ids=["in the prompt", "at the hand-off", "while decoding"])
def test_a_request_that_crashes_workers_fails_alone(roles, fatal_position):
    async def scenario(world):
        crashes, poisoned = [], {}
        poison = [49] * 30

        async def restart(worker):
            await asyncio.sleep(3)
            await world.add(worker.report.role, name=worker.id, **BIG)

        def crash_on_poison(worker, plan):
            for joined in plan.joined:
                poisoned[worker, joined.slot] = joined.token_ids[:30] == poison
            for work in plan.work:
                if poisoned[worker, work.slot] and work.start <= fatal_position < work.start + len(work.token_ids):
                    crashes.append(len(plan.work))
                    worker.kill()
                    world.spawn(restart(worker))
                    return

        world.before_step = crash_on_poison
        for role in roles:
            await world.add(role, **BIG)
        innocents = [world.send(world.prompt(10), max_tokens=300) for _ in range(6)]
        await asyncio.sleep(0.3)
        guilty = await world.ask(poison, max_tokens=100)
        await world.finish()
        assert guilty.outcome == 422
        assert (len(crashes), crashes[-1]) == (3, 1)
        assert all(call.outcome == "length" for call in innocents)

    for seed in range(5):
        simulate(scenario, seed)


def test_a_long_stream_survives_any_number_of_unrelated_crashes():
    async def scenario(world):
        worker = await world.add(Role.MIXED, **BIG)
        stream = world.send(world.prompt(4), max_tokens=300)
        for crash in range(1, 20):
            while len(stream.token_ids) < 12 * crash:
                await asyncio.sleep(0.01)
            worker.kill()
            worker = await world.add(Role.MIXED, name=worker.id, **BIG)
        await stream.task
        assert stream.outcome == "length"

    simulate(scenario)


def test_a_returning_workers_share_ramps_up():
    async def scenario(world):
        *_, returning = [await world.add(Role.MIXED, **BIG) for _ in range(3)]
        returning.kill()
        await world.add(Role.MIXED, name=returning.id, **BIG)

        async def share_of_two_seconds():
            calls = []
            for _ in range(60):
                calls.append(world.send(world.prompt(8), max_tokens=30))
                await asyncio.sleep(2 / 60)
            await world.finish()
            return sum(call.last.placement.decode == returning.id for call in calls) / 60

        early = await share_of_two_seconds()
        await asyncio.sleep(RAMP_S)
        assert early < 0.12 and await share_of_two_seconds() > 0.28

    simulate(scenario)


@pytest.mark.parametrize("roles", [[Role.MIXED], [Role.PREFILL, Role.DECODE]], ids=["mixed", "disaggregated"])
def test_the_longest_prompts_neither_block_chat_nor_starve(roles):
    async def scenario(world):
        for role in roles:
            await world.add(role, **BIG)
        chat, huge = [], []
        for index in range(80):
            chat.append(world.send(world.prompt(6), max_tokens=8))
            if index == 10:
                huge = [world.send(world.prompt(510), max_tokens=2) for _ in range(2)]
            await asyncio.sleep(0.1)
        assert [call.outcome for call in huge] == ["length"] * 2, "while chat is still arriving"
        assert huge[0].ended_s - huge[0].started_s > 0.7
        await world.finish()
        assert max(call.token_times_s[0] - call.started_s for call in chat) < 0.1
        assert max(map(worst_gap_s, chat)) < 0.06
        assert now_s() < 9

    simulate(scenario)


def test_restarting_every_worker_in_turn_makes_no_stream_a_suspect():
    async def scenario(world):
        workers = [await world.add(Role.MIXED, **BIG) for _ in range(4)]
        calls = [world.send(world.prompt(200), max_tokens=200) for _ in range(6)]
        await asyncio.sleep(2)
        for worker in workers:
            set_availability(worker, Availability.DRAINING)
        for worker in workers:
            await asyncio.sleep(0.2)
            worker.kill()
        await world.add(Role.MIXED, **BIG)
        await world.finish()
        assert {call.outcome for call in calls} == {"length"}

    simulate(scenario)


def test_short_prompts_cannot_keep_a_long_one_at_the_gateway():
    async def scenario(world):
        await world.add(Role.MIXED, **BIG)
        for index in range(500):
            world.send(world.prompt(24), max_tokens=1)
            if index == 100:
                long = world.send(world.prompt(100), max_tokens=1)
            await asyncio.sleep(0.04)
        assert long.outcome == "length"

    simulate(scenario)


@pytest.mark.parametrize("availability", [Availability.CORDONED, Availability.DRAINING])
def test_a_request_still_in_prefill_does_not_land_on_a_worker_that_was_closed_since(availability):
    async def scenario(world):
        await world.add(Role.PREFILL, **BIG)
        chosen = await world.add(Role.DECODE, **BIG)
        call = world.send(world.prompt(300))
        await asyncio.sleep(0.05)
        other = await world.add(Role.DECODE, **BIG)
        set_availability(chosen, availability)
        await call.task
        assert (chosen.report.steps, other.report.generated_tokens, other.report.prefilled_tokens) == (0, 7, 0)

    simulate(scenario)
