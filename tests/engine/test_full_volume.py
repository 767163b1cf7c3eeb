"""The disk tier on a volume that runs out of room."""

import asyncio
import errno
import os
import random
from types import SimpleNamespace

import pytest

from stoker_core.tiers.tier import Link
from stoker_engine.disk import keeper, volume
from stoker_engine.disk.limits import REJOIN_S
from support.disk_cache import BLOCK_BYTES, KIB, MIB, budget, chain, running, until
from support.faulty_cache import small_volume

VOLUME_BYTES = 1600 * KIB


@pytest.fixture
def world(tmp_path, monkeypatch):
    """`now_s` is the tier's clock, and `size_bytes` the volume's size."""
    monkeypatch.setattr(keeper, "FLUSH_AFTER_S", 0.002)
    monkeypatch.setattr(keeper, "TRIM_WAIT_S", 60)
    monkeypatch.setattr(volume, "RETRY_S", 0.02)
    world = SimpleNamespace(now_s=0.0, size_bytes=VOLUME_BYTES)
    small_volume.limit(tmp_path, lambda: world.size_bytes, monkeypatch.setattr)
    world.tier = lambda name="w0": running(tmp_path, budget(2 * MIB, 4 * MIB), name, clock=lambda: world.now_s)
    return world


async def fill_up(disk, label="flood"):
    prompts = []
    while not disk.tier.report().full:
        prompts.append(names := chain((label, len(prompts)), 4))
        await disk.write([Link(name, parent) for parent, name in zip([None, *names], names, strict=False)])
        await disk.flushed()
    return prompts


async def test_a_full_tier_says_so_is_bypassed_and_is_still_read(world, tmp_path):
    async with world.tier() as disk:
        await until(lambda: disk.tier.report().volume_free_bytes)
        first, *_ = await fill_up(disk)
        checks = set()
        await until(lambda: checks.add(disk.tier._volumes[0].measure_at_s) or len(checks) > 4)
        report = disk.tier.report()
        assert report.full and disk.tier.bypassed and "No space left" in report.warning
        assert report.write_errors == 1  # no write is tried while it would surely fail
        assert report.volume_free_bytes == VOLUME_BYTES - small_volume.used_bytes(tmp_path) < 5 * BLOCK_BYTES
        assert await disk.get(first) == 4


@pytest.mark.parametrize(("seed", "keep_share"), [(0, 0.5), (1, 0.2), (2, 0.6)])
async def test_a_trim_frees_room_keeps_the_hot_prefix_and_it_never_fills_again(world, tmp_path, seed, keep_share):
    async with world.tier() as disk:
        await disk.put(hot := chain("hot", 6))
        prompts = await fill_up(disk)
        random.Random(seed).shuffle(prompts)  # so that every segment keeps some blocks, and none can just be deleted
        for names in (*prompts, hot):
            disk.tier.touch(names)
        before = disk.tier.report()
        keep_bytes = int(before.used_bytes * keep_share) // BLOCK_BYTES * BLOCK_BYTES
        await disk.tier.trim(keep_bytes)
        await disk.flushed()
        after = disk.tier.report()
        assert (after.full, after.rejoining, after.warning) == (False, True, None)
        assert after.used_bytes == keep_bytes
        assert small_volume.used_bytes(tmp_path) < VOLUME_BYTES * 0.85
        assert await disk.get(hot) == 6

        world.now_s += REJOIN_S
        for number in range(40):  # more than the volume
            await disk.put(last := chain(("later", number), 16))
            disk.tier.touch(hot)
        await disk.flushed()
        report = disk.tier.report()
        assert (report.full, report.rejoining, report.write_errors) == (False, False, before.write_errors)
        assert await disk.get(hot) == 6 and await disk.get(last) == 16


async def test_two_workers_share_what_a_trim_has_freed(world):
    async with world.tier("w0") as one, world.tier("w1") as other:
        disks = (one, other)
        await asyncio.gather(fill_up(one), fill_up(other))
        await asyncio.gather(*(disk.tier.trim(disk.tier.report().used_bytes // 2) for disk in disks))
        await until(lambda: not any(disk.tier.report().full for disk in disks))
        errors = [disk.tier.report().write_errors for disk in disks]
        world.now_s += REJOIN_S
        for number in range(20):
            await asyncio.gather(*(disk.put(chain(("later", number), 16)) for disk in disks))
        assert [disk.tier.report().write_errors for disk in disks] == errors


async def test_it_rejoins_by_itself_when_room_is_made_and_writes_ever_faster(world):
    async with world.tier() as disk:
        await fill_up(disk)
        await until(lambda: disk.tier._volumes[0].expects_room)
        world.size_bytes *= 4
        await until(lambda: not disk.tier.report().full)
        rooms = []
        for _ in range(7):
            rooms.append((await disk.tier.room(), disk.tier.report().rejoining))
            world.now_s += 10
        assert rooms == [*((2**power, True) for power in range(1, 7)), (128, False)]


async def test_under_a_quota_it_is_full_until_a_write_succeeds(world, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    async with world.tier() as disk:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", refuse)
            await fill_up(disk)
            await until(lambda: not disk.tier.bypassed)
            assert disk.tier.report().full
        await disk.put(chain("later", 1))
        await disk.flushed()
        assert not disk.tier.report().full


async def test_a_flipped_block_is_a_checksum_failure(world, tmp_path):
    async with world.tier() as disk:
        await disk.put(names := chain("one", 1))
        await disk.flushed()
        (stored,) = tmp_path.rglob("*.blocks")
        stored.write_bytes(bytes(BLOCK_BYTES))
        assert await disk.get(names) == 0
        report = disk.tier.report()
        assert (report.checksum_failures, report.failed_reads, report.write_errors) == (1, 1, 0)
