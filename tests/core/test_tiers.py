"""The cache's tiers and pulls from peers under the simulator, which ends each scenario by checking every token."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker_core.cache_report import TierBudget, TierName, Trim
from stoker_core.protocol import Availability, Duty, Role
from stoker_core.scheduling.pace import RETRY_AFTER_S
from stoker_core.scheduling.prefix_lru import PrefixLru
from stoker_core.serving.peers import PEER_DEADLINE_S
from stoker_core.tiers.hierarchy import LoopMemory
from stoker_core.tiers.host import HostTier
from stoker_core.tiers.pump import LAG_WINDOW_S
from stoker_fleet.routes import Misses
from support.simulator import simulate
from support.toy_model import BLOCK_SIZE, KV_FORMAT

BLOCK_BYTES = KV_FORMAT.block_bytes


class Disk(HostTier):
    """A second tier whose delays and losses a test sets. The real one needs threads, and has its own tests."""

    def __init__(self, blocks):
        super().__init__(LoopMemory(), BLOCK_BYTES, blocks * BLOCK_BYTES, TierName.DISK)
        self.read_s = self.room_s = 0.001
        self.damaged = set()
        self.away = False

    @property
    def enabled(self):
        return self._capacity > 0

    @property
    def usable(self):
        return self.enabled and not self.away

    def set_budget(self, budget):
        super().set_budget(TierBudget())

    async def room(self):
        await asyncio.sleep(self.room_s)
        return await super().room()

    @asynccontextmanager
    async def read(self, names):
        await asyncio.sleep(self.read_s)
        for name in self.damaged.intersection(names) & self._slot_of.keys() - self._busy.keys():
            self.damaged.remove(name)
            self._order.remove(name)
            self._free.append(self._slot_of.pop(name))
            self._on_change(name)
        async with super().read(names) as pieces:
            yield pieces


def blocks(world, count):
    """So many reusable blocks, and the one token that is always computed."""
    return world.prompt(count * BLOCK_SIZE + 1)


async def cached_blocks(world, prompt):
    call = await world.ask(prompt, max_tokens=1)
    await asyncio.sleep(0.1)
    return call.last.cached_tokens // BLOCK_SIZE


async def empty(worker, *tiers):
    await worker.service.trim(Trim(dict.fromkeys(tiers, 0)))
    await asyncio.sleep(0.1)


def hit_blocks(worker):
    kv = worker.report.kv
    hits = {name.value: kv.tiers[name].hit_tokens for name in TierName} | {"peers": kv.peers.hit_tokens}
    return {source: tokens // BLOCK_SIZE for source, tokens in hits.items() if tokens}


def cordon(worker):
    worker.service.set_duty(Duty(worker.report.role, Availability.CORDONED))


def test_a_prefix_comes_back_from_each_tier_and_is_counted_once():
    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=16, host_blocks=32, tiers=[Disk(128)])
        prompt = blocks(world, 10)
        assert [await cached_blocks(world, prompt) for _ in range(2)] == [0, 10]
        for others in (2, 5):
            for _ in range(others):
                await cached_blocks(world, blocks(world, 10))
            assert await cached_blocks(world, prompt) == 10
        assert hit_blocks(worker) == {"device": 10, "host": 10, "disk": 10}
        assert worker.report.kv.prompt_tokens - worker.report.prefilled_tokens == 30 * BLOCK_SIZE

    simulate(scenario)


def test_one_prompt_is_put_together_from_every_tier():
    async def scenario(world):
        worker = await world.add(Role.MIXED, host_blocks=32, tiers=[Disk(32)])
        await cached_blocks(world, prompt := blocks(world, 12))
        await worker.service.trim(Trim({TierName.DEVICE: 2 * BLOCK_BYTES, TierName.HOST: 7 * BLOCK_BYTES}))
        assert await cached_blocks(world, prompt) == 12
        assert hit_blocks(worker) == {"device": 2, "host": 5, "disk": 5}

    simulate(scenario)


def test_a_block_is_copied_down_before_the_next_request_may_evict_it():
    async def scenario(world):
        await world.add(Role.MIXED, kv_blocks=12, host_blocks=64)
        prompts = [blocks(world, 10) for _ in range(4)]
        for prompt in prompts:
            world.send(prompt, max_tokens=1)
        await world.finish()
        assert [await cached_blocks(world, prompt) for prompt in prompts] == [10] * 4

    simulate(scenario)


def test_a_head_that_stayed_hot_on_the_device_is_written_again_under_its_new_tail():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[Disk(64)])
        await cached_blocks(world, head := blocks(world, 2))
        await empty(worker, TierName.DISK)
        await cached_blocks(world, prompt := head + blocks(world, 8)[1:])
        await empty(worker, TierName.DEVICE)
        assert await cached_blocks(world, prompt) == 10

    simulate(scenario)


def test_a_prompt_longer_than_a_tier_keeps_its_head_there():
    async def scenario(world):
        worker = await world.add(Role.MIXED, host_blocks=6)
        await cached_blocks(world, prompt := blocks(world, 20))
        await empty(worker, TierName.DEVICE)
        assert await cached_blocks(world, prompt) == 6

    simulate(scenario)


def test_the_device_evicts_a_tail_first_even_where_two_requests_computed_its_head():
    async def scenario(world):
        worker = await world.add(Role.MIXED)
        prompt = world.prompt(BLOCK_SIZE)  # its only block is computed each time, for the last token's logits
        await world.ask(prompt, max_tokens=1)
        call = await world.ask(prompt, max_tokens=5 * BLOCK_SIZE)
        await worker.service.trim(Trim({TierName.DEVICE: 3 * BLOCK_BYTES}))
        assert await cached_blocks(world, prompt + call.token_ids) == 3

    simulate(scenario)


def test_a_damaged_block_is_a_miss_once():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[disk := Disk(64)])
        await cached_blocks(world, prompt := blocks(world, 10))
        disk.damaged.add(disk.names()[4])
        for expected in (4, 10):
            await empty(worker, TierName.DEVICE)
            assert await cached_blocks(world, prompt) == expected
        assert world.dispatcher.ledger.report(0).misses[worker.id] == Misses(new=43, unread=6 * BLOCK_SIZE)

    simulate(scenario)


def test_a_slow_tier_holds_up_neither_steps_nor_other_requests():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[disk := Disk(64)])
        await cached_blocks(world, prompt := blocks(world, 3))
        await empty(worker, TierName.DEVICE)
        disk.read_s = disk.room_s = 2.0
        waiting, other = world.send(prompt), world.send(blocks(world, 5), max_tokens=20)
        await world.finish()
        assert other.ended_s < waiting.token_times_s[0]
        assert waiting.last.cached_tokens == 3 * BLOCK_SIZE

    simulate(scenario)


def test_it_computes_when_that_is_faster_and_later_tries_the_tier_again():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[disk := Disk(64)])
        await cached_blocks(world, prompt := blocks(world, 30))
        disk.read_s, found = 0.5, []
        for pause_s in (0, 0, RETRY_AFTER_S):
            await asyncio.sleep(pause_s)
            await empty(worker, TierName.DEVICE)
            found.append(await cached_blocks(world, prompt))
            disk.read_s = 0.001
        assert found == [9, 0, 30]  # three reads of three blocks show it to be slow
        assert worker.report.kv.tiers.disk.declined_tokens == (21 + 30) * BLOCK_SIZE

    simulate(scenario)


def test_a_burst_with_one_prefix_fetches_it_once():
    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=256, host_blocks=64)
        await cached_blocks(world, prefix := blocks(world, 12))
        await empty(worker, TierName.DEVICE)
        calls = [world.send(prefix + world.prompt(2)) for _ in range(6)]
        await world.finish()
        assert [call.last.cached_tokens for call in calls] == [12 * BLOCK_SIZE] * 6
        assert worker.report.kv.tiers.host.read_bytes == 12 * BLOCK_BYTES

    simulate(scenario)


def test_a_tier_that_is_written_full_and_never_read_raises_a_warning():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[Disk(16)])
        await cached_blocks(world, blocks(world, 10))
        assert not worker.report.warnings
        await cached_blocks(world, prompt := blocks(world, 10))
        assert "disk tier has been written full and never read" in worker.report.warnings[0]
        await empty(worker, TierName.DEVICE)
        await cached_blocks(world, prompt)
        assert not worker.report.warnings

    simulate(scenario)


def test_blocks_wait_for_a_tier_that_is_away():
    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[disk := Disk(64)])
        disk.away = True
        await cached_blocks(world, prompt := blocks(world, 10))
        disk.away = False
        await asyncio.sleep(1)
        await empty(worker, TierName.DEVICE)
        assert await cached_blocks(world, prompt) == 10

    simulate(scenario)


def test_a_tier_that_cannot_keep_up_warns_until_it_does():
    async def scenario(world):
        worker = await world.add(Role.MIXED, kv_blocks=16, tiers=[disk := Disk(512)])
        disk.room_s = 0.3
        for _ in range(8):
            await cached_blocks(world, blocks(world, 10))
        await asyncio.sleep(10)
        assert "kv_disk_write_per_s" in worker.report.warnings[0]
        assert worker.report.kv.tiers.disk.dropped_blocks == 80 - len(disk.names())
        await asyncio.sleep(LAG_WINDOW_S)
        assert not worker.report.warnings

    simulate(scenario)


def test_a_host_tier_no_larger_than_the_device_is_pointed_out():
    async def scenario(world):
        small, large = [await world.add(Role.MIXED, kv_blocks=16, host_blocks=count) for count in (16, 17)]
        assert "adds no hits" in small.report.warnings[0]
        assert not large.report.warnings

    simulate(scenario)


def test_shrinking_the_host_tier_keeps_the_most_recent_prefixes():
    async def scenario(world):
        worker = await world.add(Role.MIXED, host_blocks=64)
        prompts = [blocks(world, 10) for _ in range(6)]
        for prompt in prompts:
            await cached_blocks(world, prompt)
        worker.service.tiers.set_budget(TierBudget(host_bytes=25 * BLOCK_BYTES))
        await empty(worker, TierName.DEVICE)
        host = worker.report.kv.tiers.host
        assert host.used_bytes == host.capacity_bytes == 25 * BLOCK_BYTES
        assert [await cached_blocks(world, prompt) for prompt in prompts[:2:-1]] == [10, 10, 5]

    simulate(scenario)


def test_a_host_tier_that_gets_no_memory_says_so_and_serving_goes_on():
    class NoMemory(LoopMemory):
        async def allocate(self, size_bytes):
            raise MemoryError("Cannot allocate memory")

    async def scenario(world):
        worker = await world.add(Role.MIXED, tiers=[HostTier(NoMemory(), BLOCK_BYTES, 2**20, TierName.DISK)])
        assert await cached_blocks(world, blocks(world, 10)) == 0
        assert "Cannot allocate memory" in worker.report.warnings[0]

    simulate(scenario)


def test_the_prefill_side_pulls_what_the_decode_side_generated_last_turn():
    async def scenario(world):
        prefill, _ = await world.add(Role.PREFILL), await world.add(Role.DECODE)
        first = await world.ask(prompt := world.prompt(5 * BLOCK_SIZE), max_tokens=6 * BLOCK_SIZE + 1)
        assert await cached_blocks(world, prompt + first.token_ids + world.prompt(9)) == 11
        assert hit_blocks(prefill) == {"device": 5, "peers": 6}

    simulate(scenario)


def test_a_peer_serves_from_its_lower_tiers():
    async def scenario(world):
        holder = await world.add(Role.MIXED, host_blocks=32, tiers=[Disk(32)])
        await cached_blocks(world, prompt := blocks(world, 12))
        await holder.service.trim(Trim({TierName.DEVICE: 2 * BLOCK_BYTES, TierName.HOST: 7 * BLOCK_BYTES}))
        cordon(holder)
        puller = await world.add(Role.MIXED)
        assert await cached_blocks(world, prompt) == 12
        assert hit_blocks(puller) == {"peers": 12}
        assert holder.report.kv.sent_bytes == puller.report.kv.received_bytes == 12 * BLOCK_BYTES

    simulate(scenario)


def test_a_hand_off_moves_only_what_the_decode_side_has_in_no_memory():
    async def scenario(world):
        _, decode = await world.add(Role.PREFILL), await world.add(Role.DECODE, host_blocks=64)
        await world.ask(prompt := blocks(world, 10))
        await empty(decode, TierName.DEVICE)
        before = decode.report.kv.received_bytes
        await world.ask(prompt)
        assert decode.report.kv.received_bytes - before == BLOCK_BYTES
        assert hit_blocks(decode) == {}, "the prompt's hit is the prefill side's"

    simulate(scenario)


def test_blocks_of_other_weights_never_match():
    async def scenario(world):
        old = await world.add(Role.MIXED, tiers=[disk := Disk(64)])
        await cached_blocks(world, prompt := blocks(world, 10))
        old.kill()
        await world.add(Role.MIXED, kv_format=replace(KV_FORMAT, weights="new"), tiers=[disk])
        assert len(disk.names()) == 10
        assert (await world.ask(prompt, version="new")).last.cached_tokens == 0

    simulate(scenario)


@pytest.mark.parametrize("after_s", [0.0, 0.01, 0.02, 0.03])
@pytest.mark.parametrize("fault", ["kill", "freeze", "flip"])
def test_a_peer_that_fails_mid_read_costs_one_bounded_wait(fault, after_s):
    async def scenario(world):
        holder = await world.add(Role.MIXED)
        prompts = [blocks(world, 24) for _ in range(2)]
        for prompt in prompts:
            await cached_blocks(world, prompt)
        cordon(holder)
        reader = await world.add(Role.MIXED)
        first = world.send(prompts[0])
        await asyncio.sleep(after_s + 0.001)
        {"kill": holder.kill, "freeze": holder.serves_kv.clear, "flip": lambda: setattr(world, "flip_chance", 1)}[
            fault
        ]()
        await first.task
        assert first.last.cached_tokens < 24 * BLOCK_SIZE
        assert first.ended_s - first.started_s < PEER_DEADLINE_S + 1
        second = await world.ask(prompts[1])
        assert (second.last.cached_tokens, second.ended_s - second.started_s < 1) == (0, True)
        assert reader.report.kv.peers.failed_reads == 1
        assert f"could not pull a cached prefix from {holder.id}" in reader.report.warnings[0]

    simulate(scenario)


async def churn(world):
    """Conversations over tiers so small that all recycle, with aborts, trims, resizes, damage and lost workers."""
    chance, disks = world.chance, []
    world.flip_chance = 0.01

    async def add():
        disks.append(Disk(chance.randint(0, 120)))
        sizes = {"kv_blocks": chance.randint(36, 60), "host_blocks": chance.choice([0, 20, 90])}
        await world.add(chance.choice(list(Role)), tiers=[disks[-1]], **sizes)

    for _ in range(3):
        await add()
    histories = [world.prompt(chance.randint(1, 30)) for _ in range(12)]
    for _ in range(120):
        turn = chance.randrange(len(histories))
        prompt = histories[turn][: chance.choice([20, 100, 100, 100])] + world.prompt(chance.randint(1, 12))
        call = world.send(prompt, chance.randint(1, 12))
        await asyncio.sleep(chance.expovariate(12))
        histories[turn] = prompt + call.token_ids
        worker, dice = chance.choice([worker for worker in world.workers if worker.alive]), chance.random()
        if dice < 0.15:
            chance.choice(world.calls[-3:]).task.cancel()
        elif dice < 0.2:
            world.spawn(worker.service.trim(Trim({chance.choice(list(TierName)): chance.randint(0, 9) * BLOCK_BYTES})))
        elif dice < 0.28:
            worker.service.tiers.set_budget(TierBudget(chance.randint(0, 90) * BLOCK_BYTES))
        elif dice < 0.35 and (names := (disk := chance.choice(disks)).names()):
            disk.damaged.add(chance.choice(names))
            disk.read_s, disk.room_s = chance.choice([0.001, 0.03]), chance.choice([0.001, 0.3])
        elif dice < 0.36:
            worker.kill()
            await add()
    await world.finish()
    await asyncio.sleep(60)
    for worker in filter(lambda worker: worker.alive, world.workers):
        tiers, kv = worker.service.tiers, worker.report.kv
        assert len(worker.load.index) == len(set(tiers._all_names())), "the index has drifted"
        assert all(kv.tiers[name].used_bytes <= kv.tiers[name].capacity_bytes for name in TierName)
        await empty(worker, *TierName)
        assert not tiers._all_names() and not len(worker.load.index), "a block is still guarded"


@pytest.mark.parametrize("seed", range(8))
def test_churn_through_every_tier_gives_no_wrong_text_and_no_leak(seed):
    world = simulate(churn, seed, max_wait_s=600)
    assert {call.outcome for call in world.calls} <= {"length", "cancelled"}
    assert {source for worker in world.workers for source in hit_blocks(worker)} - {"device"}
    assert all(call.last.cached_tokens < len(call.job.prompt) for call in world.calls if call.last)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 2**32))
def test_the_order_of_eviction_is_least_recent_leaf_first(seed):
    chance, order, used_s = random.Random(seed), PrefixLru(), {}
    for now in range(40):
        if chance.random() < 0.6:
            path = bytes(chance.choices(b"ab", k=chance.randint(1, 5)))
            chain = [path[: n + 1] for n in range(len(path))]
            for name in chain:
                if name not in order:
                    order.add(name, name[:-1] or None, now)
            order.touch(chain, now)
            used_s |= dict.fromkeys(chain, now)
        elif used_s:
            leaves = [name for name in used_s if not any(other[:-1] == name for other in used_s)]
            evicted = order.evict(now)
            assert evicted in leaves
            assert used_s[evicted] == min(used_s[leaf] for leaf in leaves)
            del used_s[evicted]
        assert set(order) == set(used_s)
