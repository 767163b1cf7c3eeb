"""The audit of the block pool, the reclaiming of what it finds, and the times that a worker gives its gateway."""

import asyncio

import pytest

from stoker_core.cache_report import Reclaimed
from stoker_core.protocol import Outputs, Role
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.hashing import fingerprint
from stoker_core.scheduling.leases import LEASE_S
from stoker_core.serving.transfer import ChunkRequest, TransferError
from support.simulator import CHUNK_BYTES, simulate
from support.toy_model import KV_FORMAT


@pytest.mark.parametrize("seed", range(4))
def test_no_load_or_fault_passes_for_a_leak_and_reclaiming_meanwhile_harms_nothing(seed):
    async def scenario(world):
        roles = (Role.PREFILL, Role.PREFILL, Role.DECODE, Role.DECODE)
        workers = [await world.add(role, kv_blocks=40, host_blocks=60) for role in roles]
        chance, shared, seen = world.chance, world.prompt(24), set()
        world.flip_chance = 0.05

        async def audit():
            while True:
                worker = chance.choice(workers)
                report = worker.report
                assert not report.kv.leaked_blocks and not any(lease.expired for lease in report.kv.oldest_leases)
                assert worker.service.reclaim() == Reclaimed(0, 0)
                states = {"lease": report.kv.leases, "copy": worker.service._cache.copying, "run": report.running}
                seen.update(state for state, holds in states.items() if holds)
                await asyncio.sleep(0.001)

        auditing = world.spawn(audit())
        for _ in range(40):
            call = world.send(shared[: chance.randrange(24)] + world.prompt(chance.randrange(1, 50)), 20)
            if chance.random() < 0.5:
                asyncio.get_running_loop().call_later(chance.uniform(0, 0.1), call.task.cancel)
            await asyncio.sleep(chance.uniform(0, 0.02))
        await world.finish()
        auditing.cancel()
        assert seen == {"lease", "copy", "run"}

    simulate(scenario, seed)


def test_a_lease_that_falls_due_during_a_stuck_step_is_no_leak():
    async def scenario(world):
        worker = await world.add(Role.MIXED)
        service = worker.service
        service._leases.grant("lost", held_table(service._cache, 8).pin(0, 2), b"", asyncio.get_running_loop().time())
        next(iter(service._cache.holds)).release()
        world.before_step = lambda worker, plan: worker.awake.clear()
        world.send(world.prompt(10))
        await asyncio.sleep(LEASE_S + 1)
        kv = worker.report.kv
        assert (kv.leaked_blocks, kv.leases, kv.expired_leases) == (0, 0, 1)
        world.before_step = lambda worker, plan: None

    simulate(scenario)


def held_table(cache: KvCache, token_count):
    table = BlockTable(cache, "")
    table.claim([7] * token_count, spare_blocks=0)
    return table


async def leak_a_lease(world, monkeypatch):
    prefill = await world.add(Role.PREFILL, kv_blocks=16)
    await world.add(Role.DECODE)
    monkeypatch.setattr(prefill.service._leases, "release", lambda lease_id: None)
    monkeypatch.setattr(prefill.service._leases, "expire", lambda now_s: [])
    await world.ask(prompt := world.prompt(10 * KV_FORMAT.block_size))
    await asyncio.sleep(1)
    (lease,) = prefill.report.kv.oldest_leases
    assert (lease.blocks, lease.expired, lease.owner_gone, prefill.report.kv.leaked_blocks) == (10, False, True, 0)
    await asyncio.sleep(LEASE_S)
    return prefill, ChunkRequest(lease.id, fingerprint(KV_FORMAT, "", prompt), 0, 2)


def test_a_leaked_lease_is_found_and_a_request_that_waited_for_its_blocks_goes_on(monkeypatch):
    async def scenario(world):
        prefill, late_pull = await leak_a_lease(world, monkeypatch)
        kv = prefill.report.kv
        device = kv.tiers.device
        assert kv.leaked_blocks == 10 and kv.oldest_leases[0].expired and kv.oldest_leases[0].age_s > LEASE_S
        assert (device.active_bytes, device.leaked_bytes) == (0, 10 * KV_FORMAT.block_bytes)
        await prefill.service.stage(late_pull, memoryview(bytearray(CHUNK_BYTES)))
        starved = world.send(world.prompt(10 * KV_FORMAT.block_size))
        await asyncio.sleep(1)
        assert prefill.report.queued == 1

        monkeypatch.undo()
        monkeypatch.setattr(prefill.service._leases, "expire", lambda now_s: [])
        assert prefill.service.reclaim() == Reclaimed(blocks=10, leases=1)
        with pytest.raises(TransferError, match="expired or was released"):
            await prefill.service.stage(late_pull, memoryview(bytearray(CHUNK_BYTES)))
        await starved.task
        assert starved.outcome == "length"

    simulate(scenario)


def test_a_copy_under_way_keeps_its_blocks_until_it_ends(monkeypatch):
    async def scenario(world):
        prefill, pull = await leak_a_lease(world, monkeypatch)
        with prefill.service.mover.lend(pull):
            assert prefill.service.reclaim() == Reclaimed(blocks=8, leases=1)
            assert (prefill.report.kv.held_blocks, prefill.report.kv.leaked_blocks) == (2, 0)

    simulate(scenario)


def test_holds_that_were_forgotten_are_found_and_cannot_free_another_requests_blocks_later():
    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=12)
        cache = worker.service._cache
        table = held_table(cache, 4 * KV_FORMAT.block_size)
        pin = table.pin(0, 2)
        for pool in cache.pools:
            pool.allocate(3)  # with no holder at all
        assert worker.report.kv.leaked_blocks == 7 and not worker.report.kv.oldest_leases
        assert worker.service.reclaim() == Reclaimed(blocks=7, leases=0)

        world.before_step = lambda worker, plan: (pin.release(), table.release())
        assert (await world.ask(world.prompt(8 * KV_FORMAT.block_size))).outcome == "length"

    simulate(scenario)


def overhear(worker):
    heard = []
    worker.loses = lambda message: heard.append(message) if isinstance(message, Outputs) else False
    return heard


@pytest.mark.parametrize("fails", [False, True])
def test_a_pull_is_reported_as_it_ends_and_again_with_the_first_output(fails):
    async def scenario(world):
        await world.add(Role.PREFILL)
        heard = overhear(await world.add(Role.DECODE))
        world.flip_chance = float(fails)
        await world.ask(world.prompt(10 * KV_FORMAT.block_size))
        notice, first, *later = heard
        (pull,) = notice.pulls.values()
        assert not notice.outputs and first.outputs[0].pull == pull and pull.seconds > 0
        assert pull.moved_bytes == (0 if fails else 10 * KV_FORMAT.block_bytes)
        assert pull.error == ("the checksum does not match" if fails else None)
        assert all(each.pull is None and each.queued_s is None for message in later for each in message.outputs)

    simulate(scenario)


def test_the_wait_for_blocks_is_reported_as_queueing():
    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=12)
        heard, table = overhear(worker), held_table(worker.service._cache, 10 * KV_FORMAT.block_size)
        call = world.send(world.prompt(5 * KV_FORMAT.block_size))
        await asyncio.sleep(3)
        table.release()
        worker.service._wake.set()
        await call.task
        assert heard[0].outputs[0].queued_s == pytest.approx(3, abs=0.01)

    simulate(scenario)
