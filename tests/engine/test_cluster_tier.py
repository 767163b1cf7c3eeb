"""The cluster tier against a real master and real storage processes."""

import asyncio
import itertools
import os
import signal
import stat
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from stoker_engine.cluster.client import key_of
from stoker_engine.cluster.usage import METRICS_PORT_VARIABLE
from support.cluster_store import BLOCK_BYTES, MIB, chain, cluster_store, gives_all, read, round_trip, until, write

pytestmark = pytest.mark.full

LEASE_S = 2.1


async def as_a_stranger(store, code):
    """Another user of the same store, which is `store` in `code`."""
    start = f"from stoker_core.mooncake import join_store; store = join_store({store.address!r}, '127.0.0.1', 'tcp')"
    command = [sys.executable, "-c", f"{start}\n{code}\nimport os; os._exit(0)"]
    await asyncio.to_thread(subprocess.run, command, check=True, timeout=60)


def clients():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * ("stoker_engine.cluster.client" in child.cmdline())
    return found


def disk_bytes(folder):
    total = 0
    for file in folder.rglob("*.*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_blocks * 512
    return total


async def test_blocks_outlive_their_writer_and_a_flush_spares_other_users_keys(tmp_path):
    async with cluster_store(tmp_path) as store:
        writer = store.new_tier()
        await until(lambda: writer.report().warning)
        assert store.address in writer.report().warning
        assert writer.report().capacity_bytes, "or it would look switched off"
        await store.start()
        names = chain("prefix", 200)
        assert await round_trip(writer, names)
        assert all(name in writer for name in names)
        assert writer.report().warning is None
        (client,) = clients()
        client.kill()

        reader = await store.tier()
        assert names[0] not in reader
        assert await read(reader, chain("other", 3)) == 0
        assert await read(reader, names + chain("tail", 3)) == 200
        # More reads than there are slots. They are short, or on a busy host the last would miss its deadline.
        assert await asyncio.gather(*(read(reader, names[:20] + chain("tail", 3)) for _ in range(9))) == [20] * 9
        assert names[-1] in reader
        await until(lambda: reader.report().capacity_bytes == 32 * MIB)
        report = reader.report()
        assert report.used_bytes >= 200 * BLOCK_BYTES
        assert (report.read_bytes, report.active_bytes, report.failed_reads) == ((200 + 9 * 20) * BLOCK_BYTES, 0, 0)

        for turns in range(40):  # cancelled at every stage, a read still gives its slot back
            reading = asyncio.create_task(read(reader, names))
            await asyncio.sleep(turns / 2000)
            reading.cancel()
        await until(lambda: gives_all(reader, names))

        await as_a_stranger(store, "assert store.put('theirs', b'value') == 0")
        await reader.trim(0)
        assert names[0] not in reader
        assert await read(reader, names[5:]) == 0
        await as_a_stranger(store, "assert store.get('theirs') == b'value'")
        await until(lambda: round_trip(writer, names))
    assert clients() == []


async def test_a_damaged_misplaced_or_misshapen_value_is_a_counted_miss_and_is_replaced(tmp_path):
    async with cluster_store(tmp_path) as store:
        await store.start()
        tier, names = await store.tier(), chain("prefix", 10)
        await write(tier, names)
        await as_a_stranger(
            store,
            f"""
big = type(store)()
big.setup('127.0.0.1', 'P2PHANDSHAKE', 0, 2**20, 'tcp', '', {store.address!r})
keys = {list(map(key_of, names))}
flipped = bytearray(big.get(keys[1]))
flipped[100] ^= 1
for key, value in zip(keys[1::2], [flipped, big.get(keys[0]), b'short', bytes(2 * len(flipped))]):
    assert big.remove(key, True) == big.put(key, value) == 0
""",
        )
        assert [await read(tier, names[first : first + 2]) for first in range(0, 10, 2)] == [1, 1, 1, 1, 2]
        assert tier.report().failed_reads == 4
        assert "damaged" in tier.report().warning
        assert names[1] not in tier
        assert await round_trip(tier, names)


async def test_the_ssd_keeps_what_memory_cannot_within_its_cap_across_a_kill_but_not_a_flush(tmp_path):
    async with cluster_store(tmp_path, memory=20 * MIB, ssd=32 * MIB) as store:
        await store.start()
        tier, names, owner = await store.tier(), chain("prefix", 40), store.owners[0]
        await write(tier, names)
        await write(tier, chain("filler", 260))
        await until(lambda: tier.report().capacity_bytes == 48 * MIB and tier.report().evicted_blocks)
        assert tier.report().dropped_blocks == 0
        assert await gives_all(tier, names)
        assert sum(await store.metric("file_cache_hit_bytes_total"))
        modes = {stat.S_IMODE(path.stat().st_mode) for path in (store.ssd_folder, *store.ssd_folder.rglob("*"))}
        assert not any(mode & 0o077 for mode in modes)

        await owner.kill()  # memory is gone, and it is started again well within the master's TTL
        await owner.start()
        await until(lambda: gives_all(tier, names))
        await until(lambda: tier.report().capacity_bytes == 48 * MIB)

        await tier.trim(0)
        await until(lambda: disk_bytes(store.ssd_folder) < MIB)
        await until(lambda: owner.status().state == "ready")
        await until(lambda: round_trip(tier, chain("new", 4)))
        assert await read(tier, names) == 0
        await until(lambda: tier.report().capacity_bytes == 48 * MIB)

        await write(tier, names)
        await until(lambda: disk_bytes(store.ssd_folder) > 40 * BLOCK_BYTES)
        sizes = []
        for index in range(6):
            await write(tier, chain(index, 110))
            sizes.append(disk_bytes(store.ssd_folder))
        assert 16 * MIB < max(sizes) <= 32 * MIB
        assert owner.managed.supervisor.crashes == 0


async def test_a_dead_or_frozen_process_is_a_counted_miss_and_the_tier_comes_back(tmp_path, caplog):
    """Fault row 13. The cases mostly wait, so they run side by side."""
    caplog.set_level("INFO")
    async with asyncio.TaskGroup() as cases:
        for victim, fault in itertools.product(("master", "owner"), ("kill", "freeze")):
            cases.create_task(survive(tmp_path / f"{fault}-{victim}", victim, fault))
    assert sum(record.name.startswith("stoker_engine") for record in caplog.records) < 100


async def survive(tmp_path, victim, fault):
    async with cluster_store(tmp_path) as store:
        await store.start()
        tier, names = await store.tier(), chain("prefix", 100)
        await until(lambda: round_trip(tier, names))
        part = store.master if victim == "master" else store.owners[0]

        async def read_while_usable():
            while tier.usable:
                await read(tier, names)

        readers = asyncio.gather(*(read_while_usable() for _ in range(3)))
        await asyncio.sleep(0.1)
        await part.kill() if fault == "kill" else part.freeze()
        await until(readers.done)
        await readers
        assert tier.report().failed_reads, (victim, fault)
        assert "the cluster cache is not in use" in tier.report().warning
        await until(lambda: names[0] not in tier)
        assert await read(tier, names) == 0

        await part.start() if fault == "kill" else part.thaw()
        await until(lambda: round_trip(tier, names))


async def test_a_client_that_is_stuck_is_replaced(tmp_path):
    async with cluster_store(tmp_path) as store:
        await store.start()
        tier, names = await store.tier(), chain("prefix", 4)
        await write(tier, names)
        (client,) = clients()
        os.kill(client.pid, signal.SIGSTOP)
        assert await read(tier, names) == 0
        assert tier.report().failed_reads == 1
        await until(lambda: gives_all(tier, names))
        assert not client.is_running()


async def test_a_full_store_drops_tails_first_and_one_that_joins_takes_only_a_share(tmp_path):
    """Fault rows 12 and 21."""
    async with cluster_store(tmp_path, memory=16 * MIB, nodes=2) as store:
        await store.start()
        tier, names = await store.tier(), chain("prefix", 150)
        await write(tier, names)
        await until(lambda: not tier._refreshes._waiting and not tier._sending.locked())
        await asyncio.sleep(LEASE_S)
        await write(tier, chain("filler", 100))
        await until(lambda: tier.report().evicted_blocks)
        held = [await read(tier, [name]) for name in names]
        assert held[0] and not held[-1]
        reachable = held.index(0)
        assert sum(held) - reachable < 5, "only one step of the refresh is out of order"

        await store.owners[1].start()
        before = await store.metric("segment_allocated_bytes")
        for index in range(10):
            assert await round_trip(tier, chain(index, 4))
        joined = (await store.metric("segment_allocated_bytes"))[before.index(min(before))] - min(before)
        assert 0 < joined < 38 * BLOCK_BYTES
        assert await gives_all(tier, names[:reachable])
        assert (tier.report().failed_reads, tier.report().dropped_blocks) == (0, 0)


async def test_with_no_memory_lent_writes_are_dropped_and_the_size_comes_from_a_given_port(tmp_path, monkeypatch):
    async with cluster_store(tmp_path) as store:
        await store.master.start()
        monkeypatch.setattr("stoker_engine.cluster.tier.FULL_PAUSES_S", (0.01, 0.01))
        monkeypatch.setenv(METRICS_PORT_VARIABLE, store.master.managed.supervisor.record.url.rpartition(":")[2])
        tier, names = await store.tier(), chain("prefix", 3)
        await write(tier, names)
        assert names[0] not in tier
        assert tier.report().dropped_blocks == 3
        assert "nobody lends it memory" in tier.report().warning
        store.owners[0].managed._master = None  # as beside somebody else's master
        await store.owners[0].start()
        await until(lambda: tier.report().capacity_bytes == 32 * MIB)
