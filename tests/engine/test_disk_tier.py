"""The disk tier, on real files and with real processes."""

import asyncio
import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from stoker_core.tiers.tier import Link
from stoker_engine.disk import files, keeper, volume
from stoker_engine.disk import tier as tier_module
from stoker_engine.disk.format import ENTRY_BYTES, HEADER_BYTES, decode_entry, decode_header, encode_entry
from stoker_engine.disk.limits import Limits
from support import disk_cache
from support.disk_cache import BLOCK_BYTES, KIB, MIB, budget, bytes_on_disk, chain, content, running, until


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(keeper, "FLUSH_AFTER_S", 0.002)
    monkeypatch.setattr(keeper, "STOP_WAIT_S", 60)
    monkeypatch.setattr(keeper, "TRIM_WAIT_S", 60)
    monkeypatch.setattr(volume, "RETRY_S", 0.02)
    monkeypatch.setattr(volume, "LOCK_RETRY_S", 0.02)


@pytest.fixture
def peaks(tmp_path, monkeypatch):
    """The bytes on disk after every write, so that no moment over the cap goes unseen."""
    seen, append = [], files.append

    def measured(*arguments):
        entries = append(*arguments)
        seen.append(bytes_on_disk(tmp_path))
        return entries

    monkeypatch.setattr(files, "append", measured)
    return seen


@contextmanager
def worker(directory, worker_id, share_bytes, cap_bytes, prompts):
    command = [sys.executable, disk_cache.__file__, *map(str, (directory, worker_id, share_bytes, cap_bytes, prompts))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def stored(directory, kind="blocks"):
    return sorted(directory.rglob(f"*.v1.{kind}"))


def indexed_blocks(directory):
    return sum(max(path.stat().st_size - HEADER_BYTES, 0) // ENTRY_BYTES for path in stored(directory, "index"))


def assert_no_tail_without_its_head(tier, prompts):
    for names in prompts:
        held = [name in tier for name in names]
        assert held == sorted(held, reverse=True)


async def fill(disk, label, prompts, blocks=16):
    chains = [chain((label, number), blocks) for number in range(prompts)]
    for names in chains:
        await disk.put(names)
    await disk.flushed()
    return chains


@pytest.mark.parametrize("block_bytes", [128, 5000, 8 * KIB, 720 * KIB])
async def test_blocks_come_back_from_the_buffer_the_disk_and_after_a_restart(tmp_path, block_bytes, monkeypatch):
    monkeypatch.setattr(keeper, "FLUSH_AFTER_S", 3600)
    names = chain("a", 9)
    async with running(tmp_path, budget(1 << 30), block_bytes=block_bytes) as disk:
        await disk.put(names)
        assert await disk.get(names) == 9
        assert not stored(tmp_path)
    async with running(tmp_path, budget(1 << 30), block_bytes=block_bytes) as disk:
        assert disk.announced == set(disk.tier.names()) == set(names)
        await disk.put(longer := chain("a", 2, after=names))
        assert await disk.get([*longer, b"?" * 16, names[0]]) == 11
        report = disk.tier.report()
        assert (report.used_bytes, report.read_bytes) == (11 * block_bytes, 11 * block_bytes)
        assert (report.written_bytes, report.active_bytes, report.failed_reads) == (2 * block_bytes, 0, 0)
        assert report.warning is None


async def test_the_format_is_pinned(tmp_path):
    head, tail = bytes(range(16)), bytes(range(16, 32))
    async with running(tmp_path, budget(MIB), "node/w 0", block_bytes=20) as disk:
        await disk.put([head, tail])
    (blocks,), (index,) = stored(tmp_path), stored(tmp_path, "index")
    assert blocks.parent.name == "node%2Fw%200.stoker-kv"
    assert blocks.stem == index.stem and len(blocks.name) == len("0123456789abcdef.v1.blocks")
    assert blocks.read_bytes() == head + head[:4] + tail + tail[:4]
    header = b"STOKERIX" + bytes.fromhex("01000000 1400000000000000 0e4354cb")
    first = head + head + bytes.fromhex("3cfa88416502ee15 e60d510e")
    second = tail + head + bytes.fromhex("20d057fe86c651e5 1d858f43")
    assert index.read_bytes() == header + first + second
    assert (blocks.parent / "claim").read_bytes()[:12] == b"STOKERCL\x01\0\0\0"


def test_no_flipped_bit_or_cut_passes_for_an_entry_or_a_header():
    rng = random.Random(0)
    link = Link(rng.randbytes(16), rng.randbytes(16))
    entry = encode_entry(link, memoryview(rng.randbytes(64)))
    assert decode_entry(entry, 0)[:2] == link
    for bit in range(8 * len(entry)):
        assert decode_entry((int.from_bytes(entry) ^ 1 << bit).to_bytes(len(entry)), 0) is None
    for size in range(len(entry)):
        assert decode_entry(entry[:size], 0) is None
        assert decode_header(rng.randbytes(size)) is None
    assert decode_entry(bytes(ENTRY_BYTES), 0) is None


async def test_only_the_owner_can_read(tmp_path):
    before = os.umask(0)
    try:
        async with running(tmp_path / "kv", budget(MIB)) as disk:
            await fill(disk, "a", 2)
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


async def test_five_times_the_cap_with_a_restart_midway(tmp_path, peaks):
    for life in range(2):
        async with running(tmp_path, budget(MIB)) as disk:
            prompts = await fill(disk, life, 40)
            assert await disk.get(prompts[-1]) == 16
            report = disk.tier.report()
            assert MIB // 2 < report.used_bytes < report.capacity_bytes == MIB
            assert report.evicted_blocks and report.warning is None
    assert MIB // 2 < max(peaks) <= MIB


async def test_prompts_that_never_repeat_are_written_about_once(tmp_path, monkeypatch):
    written, append = [], files.append
    monkeypatch.setattr(files, "append", lambda *arguments: written.append(len(arguments[-1])) or append(*arguments))
    async with running(tmp_path, budget(MIB)) as disk:
        await fill(disk, "a", 200, blocks=4)
    assert 800 <= sum(written) < 1000


async def test_a_head_outlives_its_tails_also_across_restarts(tmp_path):
    system = chain("system", 8)
    prompts = []
    for life in range(3):
        async with running(tmp_path, budget(512 * KIB)) as disk:
            assert_no_tail_without_its_head(disk.tier, prompts)
            assert await disk.get(system) == (8 if life else 0)
            for number in range(12):
                prompts.append(chain((life, number), 13, after=system))
                await disk.put(prompts[-1])
                assert_no_tail_without_its_head(disk.tier, prompts)
            assert await disk.get(prompts[-1]) == 21


async def test_a_prompt_larger_than_the_tier_keeps_its_head(tmp_path):
    names = chain("long", 400)
    for _ in range(2):
        async with running(tmp_path, budget(512 * KIB)) as disk:
            await disk.put(names)
            await disk.flushed()
            assert await disk.get(names) == len(disk.tier.names()) > 64


async def test_a_prompt_in_use_outlives_newer_ones(tmp_path):
    hot = chain("hot", 6)
    async with running(tmp_path, budget(512 * KIB)) as disk:
        await disk.put(hot)
        for number in range(24):
            await fill(disk, number, 1)
            disk.tier.touch(hot)
        assert await disk.get(hot) == 6


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def swap_two_blocks(path):
    data = path.read_bytes()
    path.write_bytes(data[BLOCK_BYTES : 2 * BLOCK_BYTES] + data[:BLOCK_BYTES] + data[2 * BLOCK_BYTES :])


DAMAGE = {
    "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zero": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flip": flip_a_bit,
    "delete": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", [*DAMAGE.values(), swap_two_blocks], ids=[*DAMAGE, "swap"])
async def test_damage_is_a_counted_miss_and_heals(tmp_path, damage):
    now_s = 0.0
    names = chain("a", 60)
    async with running(tmp_path, budget(MIB), clock=lambda: now_s) as disk:
        await disk.put(names)
        await disk.flushed()
        paths = stored(tmp_path)
        assert len(paths) > 2
        for path in paths:
            damage(path)
        async with disk.tier.read(names[:21]) as pieces:
            assert sum(map(len, pieces)) < 21 * BLOCK_BYTES
        assert "damaged or gone" in disk.warning
        await until(lambda: not disk.tier._keeper._suspects)
        lost = 60 - len(disk.tier.names())
        assert disk.tier.report().failed_reads == lost >= len(paths)  # the segments that nobody read are checked too
        assert disk.announced == set(disk.tier.names())
        await disk.put(names)
        await disk.flushed()
        assert await disk.get(names) == 60
        now_s += tier_module.WARN_FOR_S
        assert not disk.warning
    async with running(tmp_path, budget(MIB)) as disk:
        assert await disk.get(names) == 60


@pytest.mark.parametrize("kind", ["blocks", "index"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_damage_between_two_lives(tmp_path, damage, kind):
    async with running(tmp_path, budget(MIB)) as disk:
        hurt, *_, spared = await fill(disk, "a", 3, blocks=21)
    damage(stored(tmp_path, kind)[0])
    async with running(tmp_path, budget(MIB)) as disk:
        assert await disk.get(hurt) < 21
        assert disk.tier.report().failed_reads and "damaged or gone" in disk.warning
        assert await disk.get(spared) == 21
        await until(lambda: not disk.tier._keeper._suspects)
        await disk.put(hurt)
        await disk.flushed()
        assert await disk.get(hurt) == 21


async def test_a_killed_idle_worker_has_lost_nothing_and_its_successor_waits_for_it(tmp_path):
    with worker(tmp_path, "w0", 64 * MIB, 64 * MIB, prompts=3) as process:
        assert process.stdout.readline() == "written\n"
        await until(lambda: indexed_blocks(tmp_path) == 48)
        async with running(tmp_path, budget(64 * MIB), ready=False) as disk:
            await until(lambda: "another process" in disk.warning)
            assert not disk.tier.usable
            process.kill()
            await until(lambda: disk.tier.usable)
            assert [await disk.get(chain(("w0", number), 16)) for number in range(3)] == [16, 16, 16]
            assert not disk.warning


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))])
async def test_a_kill_in_the_middle_of_writing(tmp_path, seed):
    seen = set()
    with worker(tmp_path, "w0", MIB, MIB, prompts=100_000):
        await until(lambda: seen.update(stored(tmp_path)) or len(seen) > 15)  # it has begun to evict
        await asyncio.sleep(random.Random(seed).random() / 20)
    assert bytes_on_disk(tmp_path) <= MIB
    async with running(tmp_path, budget(MIB)) as disk:
        held = len(disk.tier.names())
        heads = (number for number in range(100_000) if chain(("w0", number), 1)[0] in disk.tier)
        assert sum([await disk.get(chain(("w0", number), 16)) for number in heads]) == held > 64
        (names,) = await fill(disk, "after", 1)
        assert await disk.get(names) == 16


@pytest.mark.full
@pytest.mark.parametrize("share_bytes", [MIB, 8 * MIB], ids=["even shares", "each told the whole"])
def test_eight_workers_keep_to_one_cap(tmp_path, share_bytes):
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(tmp_path, f"w{n}", share_bytes, 8 * MIB, 100_000)) for n in range(8)]
        seen, sizes = set(), []
        while len(seen) < (600 if share_bytes == MIB else 120):  # segments that add up to 5 times the cap
            for process in workers:  # all stand still, so that the sum is of one moment
                process.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            sizes.append(bytes_on_disk(tmp_path))
            seen.update(stored(tmp_path))
            for process in workers:
                process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                workers[0].wait(0.05)
    assert 4 * MIB < max(sizes) <= 8 * MIB
    assert share_bytes > MIB or len({path.parent for path in seen}) == 8


async def test_room_is_taken_from_abandoned_folders_only_when_it_is_lacking(tmp_path, peaks):
    async with running(tmp_path, budget(MIB, 2 * MIB), "live") as live:
        kept = await fill(live, "live", 20)
        async with running(tmp_path, budget(MIB, 2 * MIB), "gone") as gone:
            await fill(gone, "gone", 6)
        left = stored(tmp_path / "gone.stoker-kv")
        async with running(tmp_path, budget(2 * MIB), "new") as new:  # its share is more than the cap leaves
            await fill(new, "few", 2)
            assert stored(tmp_path / "gone.stoker-kv") == left
            prompts = await fill(new, "many", 30)
            assert not (tmp_path / "gone.stoker-kv").exists()
            assert await new.get(prompts[-1]) == await live.get(kept[-1]) == 16
    assert max(peaks) <= 2 * MIB


async def test_a_newcomer_waits_until_the_others_have_shrunk(tmp_path, peaks):
    async with running(tmp_path, budget(MIB), "old") as old:
        await fill(old, "old", 20)
        async with running(tmp_path, budget(MIB // 2, MIB), "new", ready=False) as new:
            writing = asyncio.create_task(fill(new, "early", 1))
            await until(lambda: "node's cap" in new.warning)
            old.tier.set_budget(budget(MIB // 2, MIB))
            await writing
            await until(lambda: bytes_on_disk(tmp_path / "old.stoker-kv") <= MIB // 2)
            while not await new.get((await fill(new, "late", 1))[0]):
                pass
            assert not new.warning
    assert max(peaks) <= MIB


async def test_a_lower_cap_holds_whatever_the_shares_say(tmp_path):
    async with running(tmp_path, budget(MIB, 2 * MIB), "a") as a, running(tmp_path, budget(MIB, 2 * MIB), "b") as b:
        newest = [(await fill(disk, "x", 20))[-1] for disk in (a, b)]
        for disk in (a, b):
            disk.tier.set_budget(budget(MIB, MIB))
        await until(lambda: bytes_on_disk(tmp_path) <= MIB)
        assert [await a.get(newest[0]), await b.get(newest[1])] == [16, 16]


async def test_other_weights_blocks_count_go_first_and_are_warm_after_a_rollback(tmp_path, peaks):
    async with running(tmp_path, budget(MIB), block_bytes=6000) as disk:
        (old,) = await fill(disk, "old", 1, blocks=64)
    async with running(tmp_path, budget(MIB)) as disk:
        assert not disk.tier.names()
        await fill(disk, "new", 2)
    async with running(tmp_path, budget(MIB), block_bytes=6000) as disk:
        assert await disk.get(old) == 64
    async with running(tmp_path, budget(MIB)) as disk:
        await fill(disk, "more", 6)
        assert len(disk.tier.names()) == 8 * 16
    async with running(tmp_path, budget(MIB), block_bytes=6000) as disk:
        assert 0 < await disk.get(old) < 64
    assert max(peaks) <= MIB


async def test_files_that_are_not_its_own_are_never_deleted_and_newer_ones_count(tmp_path, peaks):
    folders = [tmp_path / "w0.stoker-kv", tmp_path / "gone.stoker-kv", tmp_path / "photos"]
    others = {folder / "notes.txt": b"mine" for folder in folders} | {folders[2] / f"{1:016x}.v1.blocks": b"mine"}
    others |= {folder / f"{1:016x}.v2.blocks": b"n" * 256 * KIB for folder in folders[:2]}
    for path, data in others.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    async with running(tmp_path, budget(MIB)) as disk:
        assert await disk.get((await fill(disk, "a", 20))[-1]) == 16
        assert "newer Stoker" in disk.warning
        assert stat.S_IMODE(folders[0].stat().st_mode) == 0o700
        await disk.tier.trim(0)
        await fill(disk, "b", 1)
        disk.tier.set_budget(budget(0))
        await until(lambda: not stored(folders[0]))
    assert {path: path.read_bytes() for path in others} == others
    assert max(peaks) <= MIB + 5 * 4 * KIB  # the notes and their folder are not the cache's


async def test_shrinking_turning_off_and_on_again(tmp_path):
    async with running(tmp_path, budget(2 * MIB, 4 * MIB), "gone") as disk:
        await fill(disk, "gone", 4)
    async with running(tmp_path, budget(2 * MIB, 4 * MIB)) as disk:
        oldest, *_, newest = await fill(disk, "a", 20)
        disk.tier.touch(oldest)
        disk.tier.set_budget(budget(512 * KIB, 4 * MIB))
        await until(lambda: bytes_on_disk(tmp_path / "w0.stoker-kv") <= 512 * KIB)
        assert await disk.get(oldest) == await disk.get(newest) == 16
        disk.tier.set_budget(budget(0))
        assert not disk.tier.usable
        await until(lambda: not list(tmp_path.iterdir()))
        assert not disk.announced and not disk.warning and disk.tier.report().capacity_bytes == 0
        disk.tier.set_budget(budget(MIB))
        assert await disk.get((await fill(disk, "b", 1))[0]) == 16


async def test_a_tier_that_is_off_makes_no_folder_and_deletes_an_old_one(tmp_path):
    async with running(tmp_path / "used", budget(MIB)) as disk:
        await fill(disk, "a", 1)
    async with running([tmp_path / "unused", tmp_path / "used"], budget(0), ready=False) as disk:
        await disk.tier.trim(0)
        assert list(tmp_path.rglob("*")) == [tmp_path / "used"]


async def test_trim_drops_the_coldest_and_a_flush_is_for_good(tmp_path):
    async with running(tmp_path, budget(2 * MIB), block_bytes=1000) as disk:
        await fill(disk, "other weights", 1)
    async with running(tmp_path, budget(2 * MIB)) as disk:
        prompts = await fill(disk, "a", 16)
        await disk.tier.trim(32 * BLOCK_BYTES)
        assert set(disk.tier.names()) == {*prompts[-2], *prompts[-1]}
        assert bytes_on_disk(tmp_path) < 512 * KIB
        assert await disk.get(prompts[-2]) == 16
        await disk.put(chain("still in the buffer", 2))
        await disk.tier.trim(0)
        assert not disk.tier.names() and not stored(tmp_path) and disk.tier.usable
    async with running(tmp_path, budget(2 * MIB)) as disk:
        assert not disk.tier.names()


async def test_a_flush_reaches_a_folder_that_is_opened_later(tmp_path):
    async with running(tmp_path, budget(MIB)) as old:
        await fill(old, "a", 1)
        new = running(tmp_path, budget(MIB), ready=False)
        disk = await new.__aenter__()
        await disk.tier.trim(0)
    await until(lambda: disk.tier.usable)
    assert not disk.tier.names() and not stored(tmp_path)
    await new.__aexit__(None, None, None)


@pytest.mark.parametrize(
    ("dirs", "cap_bytes", "words"),
    [(["kv"], BLOCK_BYTES, "bytes it needs"), ([], MIB, "no directory"), (["file/kv"], MIB, "Not a directory")],
)
async def test_settings_that_cannot_work_give_a_warning(tmp_path, dirs, cap_bytes, words):
    (tmp_path / "file").touch()
    async with running([tmp_path / name for name in dirs], budget(cap_bytes), ready=False) as disk:
        await until(lambda: words in disk.warning)
        await disk.write([Link(b"n" * 16, None)])
        assert not disk.tier.usable and await disk.get([b"n" * 16]) == 0


def test_a_segment_fits_any_budget_that_is_on():
    rng = random.Random(0)
    for _ in range(2000):
        cap_bytes, volumes, block_bytes = int(2 ** rng.uniform(10, 42)), rng.randint(1, 4), int(2 ** rng.uniform(4, 25))
        limits = Limits.of(budget(cap_bytes), volumes, block_bytes)
        assert limits.segment_bytes <= limits.share_bytes <= cap_bytes // volumes
        assert limits.slots or cap_bytes // volumes < 1.01 * block_bytes + 32 * KIB


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, None], ids=["full", "read-only", "short write"])
async def test_a_disk_that_takes_no_writes_still_serves_and_is_tried_again(tmp_path, monkeypatch, code):
    pwritev = os.pwritev

    def refuse(descriptor, pieces, offset):
        if code:
            raise OSError(code, os.strerror(code))
        return pwritev(descriptor, pieces[:-1], offset) if pieces[1:] else 0

    async with running(tmp_path, budget(MIB)) as disk:
        (kept,) = await fill(disk, "kept", 1)
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", refuse)
            await fill(disk, "lost", 3)
            assert os.strerror(code or errno.ENOSPC) in disk.warning
            assert disk.announced == set(disk.tier.names()) == set(kept)
            assert disk.tier.usable and await disk.get(kept) == 16
        assert await disk.get((await fill(disk, "later", 1))[0]) == 16
        assert not disk.warning


async def test_volumes_share_the_load_and_one_can_vanish(tmp_path):
    dirs = [tmp_path / "a", tmp_path / "b"]
    async with running(dirs, budget(2 * MIB)) as disk:
        prompts = await fill(disk, "x", 120, blocks=1)
        assert len(stored(dirs[0])) == len(stored(dirs[1])) == 3
        on_b = sum(path.stat().st_size for path in stored(dirs[1])) // BLOCK_BYTES
        shutil.rmtree(dirs[0])
        dirs[0].touch()  # so that it cannot be made again
        assert sum([await disk.get(names) for names in prompts]) == on_b
        await until(lambda: f"not writing to {dirs[0]}" in disk.warning)
        later = await fill(disk, "y", 20)
        assert await disk.get(later[-1]) == 16 and bytes_on_disk(dirs[1]) <= MIB
    async with running(dirs, budget(2 * MIB)) as disk:
        assert await disk.get(later[-1]) == 16
        dirs[0].unlink()
        await until(lambda: not disk.warning)
        await fill(disk, "z", 4)
        assert stored(dirs[0])


async def test_a_deleted_folder_is_made_again(tmp_path):
    async with running(tmp_path / "kv", budget(MIB)) as disk:
        (lost,) = await fill(disk, "lost", 1)
        shutil.rmtree(tmp_path / "kv")
        await fill(disk, "meanwhile", 1)
        await until(lambda: "vanished" in disk.warning and disk.tier.usable)
        assert await disk.get(lost) == 0
        assert await disk.get((await fill(disk, "later", 1))[0]) == 16


async def test_a_hung_read_is_a_miss_piles_nothing_up_and_lands_nowhere(tmp_path, monkeypatch):
    thaw, preadv, stuck = threading.Event(), os.preadv, []

    def hang(descriptor, buffers, offset):
        stuck.append(buffers[0])
        thaw.wait(60)
        return preadv(descriptor, buffers, offset)

    async with running(tmp_path, budget(MIB)) as disk:
        first, second = await fill(disk, "a", 2, blocks=4)
        reads = disk.tier._volumes[0].reads
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", hang)
            patch.setattr(reads, "_deadline_s", 0.05)
            assert await asyncio.gather(*(disk.get(first) for _ in range(30))) == [0] * 30
            await until(lambda: stuck)
        assert disk.tier.report().failed_reads == 30 and "has not answered" in disk.warning
        assert not disk.tier.usable and len(stuck) <= volume.READ_THREADS
        await disk.put(buffered := chain("b", 4))
        async with disk.tier.read(buffered) as pieces:
            thaw.set()
            await until(lambda: disk.tier.usable)
            assert bytes(pieces[0]) == b"".join(content(name, BLOCK_BYTES) for name in buffered)
        assert await disk.get(first) == await disk.get(second) == 4


async def test_a_hung_write_gives_up_the_buffer_and_recovers(tmp_path, monkeypatch):
    thaw, append, calls = threading.Event(), files.append, []
    async with running(tmp_path, budget(MIB)) as disk:
        (kept,) = await fill(disk, "kept", 1, blocks=4)
        with monkeypatch.context() as patch:
            patch.setattr(files, "append", lambda *arguments: calls.append(1) or (thaw.wait(60) and append(*arguments)))
            patch.setattr(disk.tier._volumes[0].writes, "_deadline_s", 0.05)
            (lost,) = await fill(disk, "lost", 1, blocks=4)
            await until(lambda: calls)
        assert "has not answered" in disk.warning
        assert await disk.get(lost) == 0 and await disk.get(kept) == 4
        thaw.set()
        assert await disk.get((await fill(disk, "later", 1))[0]) == 16
        assert len(calls) == 1 and not disk.warning


async def test_a_cancelled_read_holds_nothing(tmp_path):
    async with running(tmp_path, budget(MIB)) as disk:
        (names,) = await fill(disk, "a", 1)
        for turns in range(3 * tier_module.READS_AT_ONCE):
            reading = asyncio.create_task(disk.get(names))
            for _ in range(turns % 5):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        assert disk.tier.report().active_bytes == disk.tier.report().failed_reads == 0
        assert await disk.get(names) == 16


async def test_writes_keep_to_the_rate(tmp_path):
    now_s = 0.0
    async with running(tmp_path, budget(8 * MIB, bytes_per_s=64 * BLOCK_BYTES), clock=lambda: now_s) as disk:
        writing = asyncio.create_task(disk.put(chain("a", 400)))
        for step_s, blocks in [(0, 64), (0.25, 80), (0.5, 112), (3600, 176)]:  # idleness saves up one second
            now_s += step_s
            await until(lambda: len(disk.announced) >= blocks)  # noqa: B023
            await disk.flushed()
            assert len(disk.announced) == blocks and not writing.done()
        disk.tier.set_budget(budget(8 * MIB))
        await writing
        assert len(disk.announced) == 400


async def test_loading_reads_no_block_and_lets_the_event_loop_run(tmp_path, monkeypatch):
    async with running(tmp_path, budget(64 * MIB), block_bytes=16) as disk:
        await fill(disk, "a", 5, blocks=1000)
    monkeypatch.setattr(os, "preadv", None)
    async with running(tmp_path, budget(64 * MIB), block_bytes=16, ready=False) as disk:
        counts = set()
        while not disk.tier.usable:
            counts.add(len(disk.announced))
            await asyncio.sleep(0)
        assert len(disk.announced) == 5000 and len(counts) >= 10


@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(7, 13))])
async def test_against_a_model(tmp_path, peaks, seed):
    """The model is the set of names that were written since the last flush, and the chains that they form."""
    rng = random.Random(seed)
    dirs = [tmp_path / str(number) for number in range(rng.randint(1, 3))]
    block_bytes = rng.choice([1000, BLOCK_BYTES, 5 * BLOCK_BYTES])
    prompts, written = [[]], set()

    def new_cap():
        return len(dirs) * (rng.randint(2, 40) * block_bytes + 32 * KIB)

    cap_bytes = new_cap()
    for _ in range(3):
        async with running(dirs, budget(cap_bytes), block_bytes=block_bytes) as disk:
            for _ in range(30):
                names, action = rng.choice(prompts[-12:]), rng.random()
                if action < 0.55:
                    prompts.append(chain(len(prompts), rng.randint(1, 12), names[: rng.randint(0, len(names))]))
                    written.update(prompts[-1])
                    await disk.put(prompts[-1])
                elif action < 0.85:  # while the keeper is at work
                    got = await disk.get(names)
                    assert got >= sum(name in disk.tier for name in names)
                elif action < 0.9:
                    await disk.flushed()
                elif action < 0.95:
                    keep = rng.choice([0, 5, 20])
                    await disk.tier.trim(keep * block_bytes)
                    assert len(disk.tier.names()) <= keep
                    written = written if keep else set()
                else:
                    assert max(peaks, default=0) <= cap_bytes
                    disk.tier.set_budget(budget(cap_bytes := new_cap()))
                    await disk.tier.trim(1 << 40)  # it follows the shrinking
                    assert bytes_on_disk(tmp_path) <= cap_bytes
                    peaks.clear()
                assert disk.announced == set(disk.tier.names()) <= written
                assert_no_tail_without_its_head(disk.tier, prompts)
            await disk.flushed()
            assert disk.tier.report().failed_reads == 0 and not disk.warning
        assert max(peaks, default=0) <= cap_bytes


async def test_a_retiring_process_leaves_its_folder_whole_to_its_successor_and_can_take_it_back(tmp_path):
    names = chain("prompt", 8)
    async with running(tmp_path, budget(MIB)) as old:
        await old.put(names)
        async with running(tmp_path, budget(MIB), ready=False) as new:
            await until(lambda: not new.tier.opening)
            assert not new.tier.usable
            old.tier.set_retiring(True)
            await until(lambda: new.tier.usable and not old.announced)
            assert (await new.get(names), old.tier.enabled) == (8, False)
        old.tier.set_retiring(False)
        await until(lambda: old.tier.usable)
        assert await old.get(names) == 8


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0)])
async def test_damage_that_a_write_finds_is_counted_and_spoils_nothing_written_later(tmp_path, damage):
    before, after = chain("before", 3), chain("after", 3)
    async with running(tmp_path, budget(16 * MIB)) as driver:
        await driver.put(before)
        await until(lambda: not driver.tier._index.buffered)
        for path in tmp_path.glob("*/*.v1.*"):
            damage(path)
        await driver.put(after)
        await until(lambda: not driver.tier._index.buffered)
        assert driver.tier.report().failed_reads and "damaged or gone" in driver.warning
    async with running(tmp_path, budget(16 * MIB)) as driver:
        assert (await driver.get(before), await driver.get(after)) == (0, 3)
