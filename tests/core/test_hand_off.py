"""Prefill-to-decode hand-off under the simulator. `simulate` ends each scenario by checking that every request
ended once, that nothing is still held, and that every token is the plain model's."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from stoker_core.kv_format import CacheGroup
from stoker_core.protocol import Availability, Duty, Offer, Outputs, Release, Role, Sampling, Submit
from stoker_core.scheduling.hashing import fingerprint
from stoker_core.scheduling.leases import LEASE_S
from stoker_core.serving.peers import PEER_DEADLINE_S
from stoker_core.serving.transfer import ChunkRequest, TransferError
from support.simulator import CHUNK_BYTES, now_s, simulate
from support.toy_model import BLOCK_SIZE, KV_FORMAT, VOCAB_SIZE


async def pair(world, **settings):
    return await world.add(Role.PREFILL, **settings), await world.add(Role.DECODE, **settings)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.0005)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 12, 13, 50])
def test_the_decode_worker_computes_no_prompt_token(length):
    async def scenario(world):
        prefill, decode = await pair(world)
        call = await world.ask(world.prompt(length))
        assert (call.last.placement.prefill, call.last.placement.decode) == (prefill.id, decode.id)
        assert (prefill.report.prefilled_tokens, prefill.report.generated_tokens) == (length, 1)
        assert (decode.report.prefilled_tokens, decode.report.generated_tokens) == (0, 7)
        assert decode.report.kv.received_bytes == KV_FORMAT.blocks_for(length) * KV_FORMAT.block_bytes

    simulate(scenario)


def test_only_missing_blocks_are_pulled():
    async def scenario(world):
        _, decode = await pair(world)
        shared = world.prompt(10 * BLOCK_SIZE)
        await world.ask([*shared, 1])
        before = decode.report.kv.received_bytes
        await world.ask([*shared, 2, 2, 2, 2, 2])
        assert decode.report.kv.received_bytes - before == 2 * KV_FORMAT.block_bytes

    simulate(scenario)


def test_cached_tokens_is_the_prefill_sides_hit_and_never_the_transfer():
    async def scenario(world):
        prefill, _ = await pair(world)
        prompt = world.prompt(10 * BLOCK_SIZE)
        assert (await world.ask(prompt)).last.cached_tokens == 0
        assert (await world.ask(prompt)).last.cached_tokens == 9 * BLOCK_SIZE
        assert (await world.ask([*prompt, 1, 2])).last.cached_tokens == 10 * BLOCK_SIZE
        prefill.kill()
        await world.add(Role.PREFILL)
        assert (await world.ask(prompt)).last.cached_tokens == 9 * BLOCK_SIZE, "pulled from the decode side"

    simulate(scenario)


@pytest.mark.parametrize("holder", ["alive", "killed", "muted"])
def test_abort_at_every_step_of_a_hand_off_leaks_nothing(holder):
    async def scenario(world):
        prefill, decode = await pair(world, kv_blocks=16)
        seen = set()
        for round_number in range(1000):
            call = world.send(world.prompt(30), max_tokens=6)
            await asyncio.sleep(0.00018 * round_number)
            seen.add((len(call.token_ids), decode.report.running))
            if holder == "killed":
                prefill.kill()
            elif holder == "muted":
                prefill.freeze()
            await asyncio.sleep(world.chance.choice([0, 0.003]))
            call.task.cancel()
            await asyncio.sleep(1)
            assert decode.report.kv.held_blocks == 0, "without a word from the holder"
            prefill.thaw()
            if holder == "killed":
                prefill = await world.add(Role.PREFILL, kv_blocks=16)
            await asyncio.sleep(1)
            assert prefill.report.kv.held_blocks == 0
        assert seen >= {(0, 0), (1, 0), (1, 1), (2, 1), (6, 0)}, "prefill, between, transfer, decode, done"

    simulate(scenario)


def test_a_write_that_outlasts_an_abort_never_reaches_the_next_requests_blocks():
    async def scenario(world):
        _, decode = await pair(world, kv_blocks=16)
        decode.executor.write_s = 0.3
        aborted = world.send(world.prompt(40))
        await until(lambda: decode.report.running)
        await asyncio.sleep(0.05)
        aborted.task.cancel()
        decode.executor.write_s = 0.002
        await asyncio.sleep(0.02)
        assert decode.report.kv.held_blocks == CHUNK_BYTES // KV_FORMAT.block_bytes, "the write still pins its blocks"
        assert (await world.ask(world.prompt(20), max_tokens=44)).outcome == "length", "it needs every block"

    simulate(scenario)


@pytest.mark.parametrize(
    ("settings", "damage"),
    [
        ({"max_queued": 0}, {}),
        ({}, {"max_tokens": 300}),
        ({}, {"max_tokens": 600}),
        ({}, {"prompt_length": 0}),
        ({}, {"sampling": Sampling(temperature=-1)}),
    ],
    ids=["busy", "past the pool", "past the context", "bad lengths", "bad sampling"],
)
def test_a_refusal_by_the_decode_worker_frees_the_lease_at_once(settings, damage):
    async def scenario(world):
        prefill = await world.add(Role.PREFILL)
        decode = await world.add(Role.DECODE, **settings)
        decode.rewrite = lambda message: replace(message, **damage) if isinstance(message, Submit) else message
        call = world.send(world.prompt(30), max_tokens=200)
        await until(lambda: prefill.report.kv.leases)
        await asyncio.sleep(0.1)
        assert prefill.report.kv.leases == 0
        await call.task
        assert call.outcome == "length"
        assert call.last.placement.decode == prefill.id
        assert decode.report.steps == 0

    simulate(scenario)


def test_a_refusal_by_the_only_worker_is_a_prompt_429():
    async def scenario(world):
        await world.add(Role.MIXED, max_queued=0)
        call = await world.ask(world.prompt(8))
        assert call.outcome == 429
        assert call.ended_s - call.started_s < 1

    simulate(scenario)


@pytest.mark.parametrize("order", sorted(set(itertools.permutations(["abort", "abort", "expire", "pull", "leave"]))))
def test_abort_expiry_and_completion_in_any_order_release_once(order):
    async def scenario(world):
        worker = await world.add(Role.PREFILL, kv_blocks=8)
        service, heard, prompt = worker.service, [], world.prompt(10)
        client = heard.append
        service.connect(client)
        service.receive(client, Submit("lease", prompt, len(prompt), 5, hand_off=True))
        await until(lambda: isinstance(heard[-1], Outputs))

        async def pull():
            request = ChunkRequest("lease", fingerprint(KV_FORMAT, "", prompt), 0, 3)
            try:
                return bool(await service.mover.stage(request, memoryview(bytearray(CHUNK_BYTES))))
            except TransferError:
                return False

        for event in order:
            if event == "abort":
                service.receive(client, Release("lease"))
            elif event == "expire":
                await asyncio.sleep(LEASE_S + 0.1)
            elif event == "leave":
                service.disconnect(client)
            else:
                pulling = world.spawn(pull())
                await asyncio.sleep(0.001)  # so that the next event finds the copy under way
        assert await pulling == (order[0] == "pull")
        assert (await world.ask(world.prompt(24))).outcome == "length", "the whole pool is back"

    simulate(scenario)


def test_a_lease_serves_only_its_own_tokens_and_blocks():
    async def scenario(world):
        service, prompt = (await world.add(Role.PREFILL)).service, world.prompt(10)
        service.receive(print, Submit("lease", prompt, len(prompt), 5, hand_off=True))
        await asyncio.sleep(1)
        right = ChunkRequest("lease", fingerprint(KV_FORMAT, "", prompt), 0, 3)
        staging = memoryview(bytearray(CHUNK_BYTES))
        assert len((await service.mover.stage(right, staging)).data) == CHUNK_BYTES
        for wrong in (
            replace(right, fingerprint=fingerprint(KV_FORMAT, "another tenant", prompt)),
            replace(right, fingerprint=fingerprint(replace(KV_FORMAT, weights="newer"), "", prompt)),
            replace(right, first_block=1),
            replace(right, first_block=-1, block_count=1),
        ):
            with pytest.raises(TransferError):
                await service.mover.stage(wrong, staging)
        await asyncio.sleep(LEASE_S)
        assert service.report().kv.expired_leases == 1
        await world.ask(prompt)

    simulate(scenario)


def test_five_times_capacity_keeps_tokens_flowing_and_turns_the_rest_away():
    async def scenario(world):
        await pair(world, kv_blocks=24)
        calm = await world.ask(world.prompt(30), max_tokens=12)
        started_s = now_s()
        for _ in range(20):
            world.send(world.prompt(30), max_tokens=12)
        await world.finish()
        capacity_per_s = sum(call.outcome == "length" for call in world.calls[1:]) / (now_s() - started_s)

        started_s, flood = now_s(), []
        while now_s() < started_s + 20:
            flood.append(world.send(world.prompt(30), max_tokens=12))
            await asyncio.sleep(world.chance.expovariate(5 * capacity_per_s))
        await world.finish()

        served = [call for call in flood if call.outcome == "length"]
        assert {call.outcome for call in flood} == {"length", 429}
        assert len(served) > 0.9 * 20 * capacity_per_s
        assert all(call.ended_s - call.started_s <= 1.001 for call in flood if call.outcome == 429)
        token_times_s = sorted(time_s for call in served for time_s in call.token_times_s)
        assert max(later - earlier for earlier, later in itertools.pairwise(token_times_s)) < 0.2
        after = await world.ask(world.prompt(30), max_tokens=12)
        assert after.ended_s - after.started_s < 1.3 * (calm.ended_s - calm.started_s)

    simulate(scenario, max_wait_s=1.0, max_waiting=16)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("dtype", "float16"),
        ("block_size", 8),
        ("layout", (CacheGroup("first", 1, 2, 1), CacheGroup("second", 1, 1, 1))),
    ],
)
def test_a_pair_with_unlike_kv_is_refused_by_name_and_requests_still_finish(field, value):
    async def scenario(world):
        prefill = await world.add(Role.PREFILL, kv_format=replace(KV_FORMAT, **{field: value}))
        decode = await world.add(Role.DECODE)
        (warning,) = world.dispatcher.router.refused_pairs()
        assert f"{prefill.id} and {decode.id}: {field} differs" in warning
        assert (await world.ask(world.prompt(20))).outcome == "length"
        assert prefill.report.steps == 0

    simulate(scenario)


def test_a_flipped_bit_is_caught_before_the_decode_workers_first_token():
    async def scenario(world):
        _, decode = await pair(world)
        world.flip_chance = 1.0
        assert (await world.ask(world.prompt(30))).outcome == "length"
        report = decode.report
        assert (report.kv.failed_transfers, report.kv.received_bytes, report.prefilled_tokens) == (1, 0, 30)

    simulate(scenario)


def test_a_holder_that_goes_silent_costs_one_deadline_and_delays_no_other():
    async def scenario(world):
        decode = await world.add(Role.DECODE, kv_blocks=512, max_running=32)
        silent = await world.add(Role.PREFILL, kv_blocks=512, max_running=32)
        silent.serves_kv.clear()
        stuck = [world.send(world.prompt(12)) for _ in range(20)]
        await asyncio.sleep(1)
        world.dispatcher.update(silent.load, replace(silent.load.offer, model="another"))  # no more prompts for it
        await world.add(Role.PREFILL)
        healthy = await world.ask(world.prompt(30))
        assert healthy.last.placement.decode == decode.id
        assert healthy.ended_s - healthy.started_s < 0.5
        await world.finish()
        assert all(call.outcome == "length" and call.ended_s < PEER_DEADLINE_S + 2 for call in stuck)

    simulate(scenario)


@pytest.mark.parametrize("phase", ["waiting", "queued", "prefill", "transfer", "decode"])
def test_work_stops_within_a_second_of_a_disconnect(phase):
    async def scenario(world):
        prefill, decode = await pair(world, kv_blocks=128, max_running=1 if phase == "waiting" else 8)
        if phase == "transfer":
            prefill.serves_kv.clear()
        ahead = world.send(world.prompt(100), max_tokens=2) if phase in ("waiting", "queued") else None
        call = world.send(world.prompt(100), max_tokens=200)
        reached = {
            "waiting": lambda: world.dispatcher.admission.waiting,
            "queued": lambda: prefill.report.queued == 1 and prefill.report.running,
            "prefill": lambda: prefill.report.steps == 1,
            "transfer": lambda: decode.report.running,
            "decode": lambda: len(call.token_ids) > 3,
        }
        await until(reached[phase])
        call.task.cancel()
        await asyncio.sleep(1)
        assert world.held() == {}
        assert prefill.report.prefilled_tokens <= 100
        assert decode.report.generated_tokens < 10
        assert ahead is None or ahead.outcome == "length"

    simulate(scenario)


@pytest.mark.parametrize("victim", [Role.PREFILL, Role.DECODE])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_stream_survives_the_loss_of_either_worker_at_any_moment(victim, fault):
    for step in range(40):

        async def scenario(world, step=step):
            workers = dict(zip((Role.PREFILL, Role.DECODE), await pair(world), strict=True))
            call = world.send(world.prompt(30))
            await asyncio.sleep(0.005 * step)
            getattr(workers[victim], fault)()
            await call.task
            assert call.outcome == "length"

        simulate(scenario, seed=step)


def test_a_request_waits_for_a_fleets_only_worker_to_come_back():
    async def scenario(world):
        worker = await world.add(Role.MIXED)
        begun = world.send(world.prompt(10), max_tokens=50)
        await until(lambda: len(begun.token_ids) > 5)
        worker.kill()
        late = await world.ask(world.prompt(10))
        assert late.outcome == 503
        await world.add(Role.MIXED)
        await begun.task
        assert begun.outcome == "length"

    simulate(scenario)


def test_tokens_in_flight_even_out():
    async def scenario(world):
        workers = [await world.add(role, kv_blocks=512, max_running=32) for role in [Role.PREFILL, Role.DECODE] * 2]
        for length in [200, 10, 10, 10, 10, 10, 150, 10, 10, 10, 10, 40, 40, 40, 40]:
            world.send(world.prompt(length))
        await world.finish()
        prefilled = [worker.report.prefilled_tokens for worker in workers[0::2]]
        pulled = [worker.report.kv.received_bytes // KV_FORMAT.block_bytes * BLOCK_SIZE for worker in workers[1::2]]
        assert abs(prefilled[0] - prefilled[1]) <= 40
        assert abs(pulled[0] - pulled[1]) <= 60

    simulate(scenario)


def test_a_session_returns_to_its_cache():
    async def scenario(world):
        for role in [Role.PREFILL, Role.DECODE] * 3:
            await world.add(role, kv_blocks=256)
        histories = {f"session-{index}": world.prompt(21) for index in range(12)}
        first = {name: await world.ask(prompt, session=name) for name, prompt in histories.items()}
        assert len({call.last.placement.prefill for call in first.values()}) == 3
        for name, prompt in histories.items():
            again = await world.ask(prompt + world.prompt(9), session=name)
            assert (again.last.placement, again.last.cached_tokens) == (first[name].last.placement, 20)

    simulate(scenario)


async def storm(world, requests):
    """Pools so small that blocks recycle constantly, while clients hang up and the fleet is tormented."""
    chance = world.chance
    world.flip_chance = 0.03

    async def add():
        await world.add(chance.choice(list(Role)), kv_blocks=chance.randint(24, 48), max_running=chance.randint(1, 8))

    for _ in range(4):
        await add()
    prefixes = [world.prompt(chance.randint(1, 40)) for _ in range(4)]
    for _ in range(requests):
        prompt = chance.choice(prefixes) + world.prompt(chance.randint(0, 20))
        world.send(prompt, chance.randint(1, 36), stop_token_ids=chance.sample(range(VOCAB_SIZE), 1))
        await asyncio.sleep(chance.expovariate(15))
        worker, dice = chance.choice([worker for worker in world.workers if worker.alive]), chance.random()
        if dice < 0.15:
            chance.choice(world.calls[-5:]).task.cancel()
        elif dice < 0.25:
            worker.service.set_duty(Duty(chance.choice(list(Role)), chance.choice(list(Availability))))
            asyncio.get_running_loop().call_later(3, worker.service.set_duty, Duty(chance.choice(list(Role))))
        elif dice < 0.27:
            worker.kill()
            await add()
        elif dice < 0.29:
            worker.freeze()
            asyncio.get_running_loop().call_later(chance.choice([0.1, 2, 20]), worker.thaw)


@pytest.mark.parametrize("seed", [*range(21), 44, 80, 81, 134])
def test_a_storm_of_faults_gives_no_wrong_text_and_no_leak(seed):
    world = simulate(lambda world: storm(world, 200), seed, max_wait_s=600)
    outcomes = [call.outcome for call in world.calls]
    assert set(outcomes) <= {"stop", "length", "cancelled"}
    assert outcomes.count("cancelled") < 50


def test_a_seed_replays_exactly():
    first, second = (simulate(lambda world: storm(world, 60), seed=3) for _ in range(2))
    assert [call.token_times_s for call in first.calls] == [call.token_times_s for call in second.calls]


def test_the_lease_and_its_reservation_end_with_the_hand_off_not_the_stream():
    async def scenario(world):
        prefill, _ = await pair(world)
        call = world.send(world.prompt(30), max_tokens=100)
        await until(lambda: len(call.token_ids) == 4)
        assert (prefill.report.kv.held_blocks, prefill.load.kv_tokens) == (0, 0)

    simulate(scenario)


def test_pulled_blocks_are_not_findable_before_they_are_written():
    async def scenario(world):
        _, decode = await pair(world)
        decode.executor.write_s = 0.5
        prompt = world.prompt(3 * BLOCK_SIZE)
        world.send(prompt)
        await until(lambda: decode.report.running)
        await asyncio.sleep(0.05)
        assert (await world.ask(prompt)).outcome == "length"

    simulate(scenario)


def test_a_stream_that_needs_a_block_does_not_preempt_a_pull():
    async def scenario(world):
        _, decode = await pair(world, kv_blocks=16)
        old = world.send(world.prompt(4), max_tokens=56)
        await until(lambda: len(old.token_ids) == 2)
        decode.executor.write_s = 0.5
        world.dispatcher.update(decode.load, replace(decode.load.offer, kv_tokens=1000))  # as a second gateway would
        young = world.send(world.prompt(36), max_tokens=4)
        await until(lambda: decode.report.kv.held_blocks == 16)
        await asyncio.sleep(0.2)
        assert (decode.report.preemptions, len(young.token_ids)) == (0, 1)

    simulate(scenario)


def test_blocks_being_read_outlast_their_lease_and_then_go_to_whoever_waits():
    async def scenario(world):
        worker, prompt = await world.add(Role.MIXED, kv_blocks=4), world.prompt(12)
        worker.service.receive(print, Submit("lease", prompt, len(prompt), 5, hand_off=True))
        await asyncio.sleep(1)
        request = ChunkRequest("lease", fingerprint(KV_FORMAT, "", prompt), 0, 3)
        expected = await worker.service.mover.stage(request, memoryview(bytearray(CHUNK_BYTES)))
        worker.executor.read_s = 1
        reading = world.spawn(worker.service.mover.stage(request, memoryview(bytearray(CHUNK_BYTES))))
        await asyncio.sleep(0.01)
        worker.service.receive(print, Release("lease"))
        call = world.send(world.prompt(12), max_tokens=4)
        assert await reading == expected
        await until(lambda: call.endings)

    simulate(scenario)


def test_a_client_that_leaves_just_as_it_is_given_room_returns_it():
    async def scenario(world):
        call = world.send(world.prompt(8))
        await until(lambda: world.dispatcher.admission.waiting)
        offer = Offer(1, "late", "toy", "toy", Role.MIXED, KV_FORMAT, VOCAB_SIZE, 512, 256, 8, 12)
        load, _ = world.dispatcher.join(offer, print)
        assert load.requests == 1
        call.task.cancel()
        world.loads.append(load)

    simulate(scenario)


def test_other_weights_under_the_same_name_may_not_join():
    async def scenario(world):
        offer = (await world.add(Role.MIXED)).load.offer
        newer = replace(offer, version="newer")
        assert "weights differs" in world.dispatcher.conflict(newer)
        assert world.dispatcher.conflict(replace(newer, model="another")) is None

    simulate(scenario)


def test_an_answer_with_no_limit_goes_to_the_decode_pool_and_ends_where_that_pool_does():
    async def scenario(world):
        await world.add(Role.PREFILL, kv_blocks=128)
        decode = await world.add(Role.DECODE, kv_blocks=100)
        call = await world.ask(world.prompt(20), max_tokens=492, open_ended=True)
        assert (call.last.placement.decode, len(call.token_ids), call.outcome) == (decode.id, 380, "length")

    simulate(scenario)
