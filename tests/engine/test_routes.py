"""Runs of many chunks from pool to pool, by each route. Here, device staging is CPU tensors over Mooncake's TCP."""

import asyncio
import functools
import itertools
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import torch
import xxhash
from msgspec.structs import replace

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.network import listen
from stoker_core.protocol import Ticket
from stoker_core.scheduling.leases import Leases
from stoker_core.serving import peers
from stoker_core.serving.transfer import BlockMover, TransferError
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.kv_store import KvStore
from stoker_engine.transfer import holder as holder_module
from stoker_engine.transfer import streaming
from stoker_engine.transfer.device_staging import PULLS_EACH_WAY, DeviceSlot, DeviceStaging, gpu_of
from stoker_engine.transfer.holder import Leased
from stoker_engine.transfer.medium import Medium
from stoker_engine.transfer.mooncake import MooncakeEngine
from stoker_engine.transfer.transport import Transport
from stoker_engine.transfer.wire import Staged, Streamed, Wire
from support.fleet import eventually
from support.stores import until

FORMAT = KvFormat("any", "bfloat16", 16, (CacheGroup("wide", 3, 2, 40), CacheGroup("narrow", 1, 1, 7)))
BLOCK_BYTES, BLOCKS = FORMAT.block_bytes, 23
FULL = pytest.mark.full
ON_GPU = [FULL, pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
ROUTES = ["socket", "stream", pytest.param("mooncake", marks=FULL), pytest.param("device", marks=FULL)]


class Pin:
    """Counts itself, as the pools would."""

    def __init__(self, end, blocks):
        self.end, self.blocks = end, blocks

    def part(self, first, count):
        self.end.pins += 1
        return Pin(self.end, [ids[first : first + count] for ids in self.blocks])

    def release(self):
        self.end.pins -= 1

    def __enter__(self):
        return self.blocks

    def __exit__(self, *_):
        self.release()


class End:
    def __init__(self, route, seed, chunk_blocks, device="cpu"):
        chance, device = random.Random(seed), torch.device(device)
        self.route, self.staging_bytes, self.pins = route, chunk_blocks * BLOCK_BYTES, 0
        self.store = KvStore(FORMAT, BLOCKS, device)
        self.table = Pin(self, [chance.sample(range(BLOCKS), BLOCKS) for _ in FORMAT.layout])
        executor = ThreadedExecutor(SimpleNamespace(store=self.store), ThreadPoolExecutor(1))
        self.mover = BlockMover(executor, Leases(), FORMAT, chunk_blocks, lambda: None)
        name = "mooncake" if route in ("mooncake", "device") else "tcp"
        self.transport = Transport(name, "127.0.0.1", "token", "tcp", gpu_of(device))
        if route == "device":
            self.staging = DeviceStaging(self.store, executor.copy, self.staging_bytes + BLOCK_BYTES)
            self.transport.stage_on_device(lambda: self.staging)
        self.source = self.transport.source(self.staging_bytes, self.store if route == "stream" else None)

    @property
    def content(self):
        data = bytearray(BLOCKS * BLOCK_BYTES)
        self.store.read_blocks(self.table.blocks, [memoryview(data)])
        return data

    async def pull(self, ticket, first=0):
        def commit(count):
            fetch.next_block += count
            fetch.run_blocks = fetch.missing_blocks = fetch.missing_blocks - count

        fetch = self.fetch = SimpleNamespace(
            ticket=ticket,
            fingerprint=b"",
            next_block=first,
            missing_blocks=BLOCKS - first,
            run_blocks=BLOCKS - first,
            block_bytes=BLOCK_BYTES,
            moved_bytes=0,
            pin_next=lambda count: self.table.part(fetch.next_block, count),
            commit=commit,
        )
        await self.mover.bring_in(fetch, self.source)


_end = functools.cache(End)  # a Mooncake engine takes a second to close


def pair(holder_route, puller_route, chunk_blocks=(3, 5), device="cpu"):
    ends = _end(holder_route, 0, chunk_blocks[0], device), _end(puller_route, 1, chunk_blocks[1], device)
    for seed, end in enumerate(ends):
        data = bytearray(random.Random(seed).randbytes(BLOCKS * BLOCK_BYTES))
        end.store.write_blocks(end.table.blocks, [memoryview(data)])
        eventually(lambda end=end: not any(lane._mooncake and lane._mooncake.busy for lane in end.source._idle_lanes))
        end.mover.sent_bytes = end.mover.received_bytes = 0
    return ends


@pytest.fixture
def heard(monkeypatch):
    """Each chunk's route and blocks, as announced. `heard.then(count, frame)` may give another frame."""
    heard, receive = SimpleNamespace(chunks=[], then=lambda count, frame: None), Wire.receive

    async def spy(wire, decoder):
        frame = await receive(wire, decoder)
        if isinstance(frame, Staged | Streamed):
            route = "stream" if isinstance(frame, Streamed) else "socket"
            if route == "socket" and frame.remote:
                route = "device" if frame.remote.on_device else "mooncake"
            heard.chunks.append((route, frame.size_bytes // BLOCK_BYTES))
            return heard.then(len(heard.chunks), frame) or frame
        return frame

    monkeypatch.setattr(Wire, "receive", spy)
    monkeypatch.setattr(streaming, "MIN_BLOCK_BYTES", 0)
    monkeypatch.setattr(streaming, "TURN_BYTES", 3 * BLOCK_BYTES)
    return heard


@asynccontextmanager
async def holding(end):
    """On the way out, it must have let go of everything."""
    end.mover.leases.grant("lease", SimpleNamespace(blocks=end.table.blocks, part=end.table.part, release=bool), b"", 0)
    leased = None if end.route == "socket" else Leased(end.mover.lend, end.store)
    holder = end.transport.holder(end.mover.stage, end.staging_bytes, leased)
    with listen("127.0.0.1") as listener:
        serving = asyncio.create_task(holder.serve(listener))
        try:
            yield Ticket("127.0.0.1", listener.getsockname()[1], "lease", 1)
            await until(lambda: holder._staging_turns._value == holder_module.MAX_PULLS or serving.done())
            assert (end.pins, serving.done()) == (0, False)
            assert end.route != "device" or len(end.staging.for_holder) == PULLS_EACH_WAY
        finally:
            serving.cancel()
            await asyncio.wait([serving])


@pytest.mark.parametrize(
    ("holder", "puller", "route"),
    [
        ("socket", "socket", "socket"),
        ("stream", "stream", "stream"),
        ("stream", "socket", "socket"),
        ("socket", "stream", "socket"),
        pytest.param("mooncake", "mooncake", "mooncake", marks=FULL),
        pytest.param("device", "device", "device", marks=FULL),
        pytest.param("device", "mooncake", "mooncake", marks=FULL),
        pytest.param("mooncake", "device", "mooncake", marks=FULL),
        pytest.param("device", "socket", "socket", marks=FULL),
        pytest.param("socket", "device", "socket", marks=FULL),
    ],
)
async def test_two_ends_take_the_best_route_and_the_largest_chunk_that_both_have(holder, puller, route, heard):
    holder, puller = pair(holder, puller)
    before = puller.content
    async with holding(holder) as ticket:
        await puller.pull(ticket, first=1)
    assert puller.content == before[:BLOCK_BYTES] + holder.content[BLOCK_BYTES:]
    assert heard.chunks == ([(route, 4)] * 5 + [(route, 2)] if route == "device" else [(route, 3)] * 7 + [(route, 1)])
    assert holder.mover.sent_bytes == puller.mover.received_bytes == 22 * BLOCK_BYTES


async def test_a_puller_with_less_staging_gets_smaller_chunks(heard):
    holder, puller = pair("socket", "socket", chunk_blocks=(5, 2))
    async with holding(holder) as ticket:
        await puller.pull(ticket)
    assert (puller.content, heard.chunks[0]) == (holder.content, ("socket", 2))


@pytest.mark.parametrize("route", [pytest.param(route, marks=ON_GPU) for route in ("socket", "mooncake", "device")])
async def test_each_route_works_between_pools_on_a_gpu(route, heard):
    holder, puller = pair(route, route, device="cuda:0")
    async with holding(holder) as ticket:
        await puller.pull(ticket)
    assert (puller.content, heard.chunks[0][0]) == (holder.content, route)


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "stream"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"checksum": 1}, "checksum"),
        ({"size_bytes": 9 * BLOCK_BYTES}, "cannot take"),
        ({"size_bytes": BLOCK_BYTES // 2}, "not the blocks"),
    ],
)
async def test_a_bad_chunk_is_not_written_and_those_before_it_stay(route, damage, cause, heard):
    holder, puller = pair(route, route)
    before = puller.content
    heard.then = lambda count, frame: replace(frame, **damage) if count == 3 else None
    async with holding(holder) as ticket:
        with pytest.raises(TransferError, match=cause):
            await puller.pull(ticket)
        good = 2 * heard.chunks[0][1] * BLOCK_BYTES
        assert (puller.content, puller.pins) == (holder.content[:good] + before[good:], 0)
        await puller.pull(ticket)
    assert puller.content == holder.content


@pytest.mark.parametrize(("fault", "cause"), [("flip", "checksum"), ("close", "unreachable"), ("stall", "not answer")])
async def test_a_stream_that_breaks_within_a_block_writes_none_of_that_block(fault, cause, heard, monkeypatch):
    holder, puller = pair("stream", "stream")
    before, send_pieces, turns = puller.content, streaming.send_pieces, itertools.count(1)

    def break_in_third_turn(connection, pieces):
        if next(turns) != 3:
            return send_pieces(connection, pieces)
        send_pieces(connection, pieces[:2])  # one block of two groups
        if fault == "flip":
            connection.sendall(bytes([pieces[2][0] ^ 1]) + pieces[2][1:] + xxhash.xxh3_64_digest(pieces[2]))
        else:
            connection.sendall(pieces[2][:100])
        if fault == "close":
            connection.shutdown(socket.SHUT_WR)
        return connection.recv(1)  # until the puller has gone

    def hurry(count, _):
        if fault == "stall" and count == 3:
            patch.setattr(peers, "PEER_DEADLINE_S", 0.2)

    heard.then = hurry
    monkeypatch.setattr(streaming, "send_pieces", break_in_third_turn)
    async with holding(holder) as ticket:
        with monkeypatch.context() as patch, pytest.raises(TransferError, match=cause):
            await puller.pull(ticket)
        assert (puller.fetch.next_block, puller.pins) == (6, 0)
        assert puller.content[: 6 * BLOCK_BYTES] == holder.content[: 6 * BLOCK_BYTES]
        assert puller.content[7 * BLOCK_BYTES :] == before[7 * BLOCK_BYTES :]
        await puller.pull(ticket)
    assert puller.content == holder.content


@pytest.mark.parametrize("route", ROUTES)
async def test_a_pull_cancelled_at_any_chunk_leaves_nothing_held(route, heard):
    holder, puller = pair(route, route)
    async with holding(holder) as ticket:
        for moment in range(1, 7):
            heard.chunks.clear()
            pulling = asyncio.create_task(puller.pull(ticket))
            heard.then = lambda count, _, moment=moment, task=pulling: count == moment and task.cancel() and None
            await asyncio.wait([pulling])
            assert (pulling.cancelled(), puller.pins) == (True, 0)
        heard.then = lambda count, frame: None
        await puller.pull(ticket)
    assert puller.content == holder.content
    await until(lambda: route != "device" or len(puller.staging.for_lanes) == PULLS_EACH_WAY)


@pytest.mark.parametrize("route", ROUTES)
async def test_a_lease_that_ends_in_mid_run_ends_the_pull(route, heard, monkeypatch):
    holder, puller = pair(route, route)
    monkeypatch.setattr(
        holder.mover, "on_unpin", lambda: holder.mover.sent_bytes and holder.mover.leases.release("lease")
    )
    async with holding(holder) as ticket:
        with pytest.raises(TransferError):
            await puller.pull(ticket)
    done = puller.fetch.next_block * BLOCK_BYTES
    assert done <= 8 * BLOCK_BYTES
    assert puller.content[:done] == holder.content[:done]


@FULL
async def test_a_write_that_lands_on_the_device_after_the_check_does_not_reach_the_pool(heard, monkeypatch):
    holder, puller = pair("device", "device")
    slots, holding_, scatter = [], DeviceSlot.holding, puller.store.scatter
    monkeypatch.setattr(DeviceSlot, "holding", lambda slot, *rest: (slots.append(slot), holding_(slot, *rest))[1])
    monkeypatch.setattr(puller.store, "scatter", lambda *arguments: (slots[-1].words.zero_(), scatter(*arguments)))
    async with holding(holder) as ticket:
        await puller.pull(ticket, first=BLOCKS - 4)
    assert (len(slots), slots[0].words.any()) == (1, False)
    assert puller.content[-4 * BLOCK_BYTES :] == holder.content[-4 * BLOCK_BYTES :]


@FULL
async def test_device_slots_are_kept_until_the_last_chunk_is_written(heard, monkeypatch):
    holder, puller = pair("device", "device")
    idle, run = [], DeviceSlot.run

    async def run_and_count(slot, work):
        result = await run(slot, work)
        if slot.store is puller.store:
            idle.append(len(puller.staging.for_lanes))
        return result

    monkeypatch.setattr(DeviceSlot, "run", run_and_count)
    async with holding(holder) as ticket:
        await puller.pull(ticket)
    assert idle == [PULLS_EACH_WAY - 1] * len(heard.chunks)


@FULL
async def test_an_abandoned_read_keeps_its_device_slots_and_the_next_pull_goes_round_it(heard, monkeypatch):
    holder, puller = pair("device", "device")
    async with holding(holder) as ticket:
        frozen, thawed = threading.Event(), threading.Event()
        monkeypatch.setattr(MooncakeEngine, "read", lambda *_: frozen.set() or thawed.wait(60))
        pulling = asyncio.create_task(puller.pull(ticket))
        await until(frozen.is_set)
        pulling.cancel()
        await asyncio.wait([pulling])
        await puller.pull(ticket)
        assert (heard.chunks[-1][0], len(puller.staging.for_lanes)) == ("socket", PULLS_EACH_WAY - 1)
        thawed.set()
        await until(lambda: len(puller.staging.for_lanes) == PULLS_EACH_WAY)
    assert puller.content == holder.content


@FULL
async def test_without_a_free_device_slot_or_a_like_engine_a_pull_takes_a_slower_route(heard, monkeypatch):
    holder, puller = pair("device", "device")
    async with holding(holder) as ticket:
        for pool in (holder.staging.for_holder, puller.staging.for_lanes):
            taken = [pool.take() for _ in range(PULLS_EACH_WAY)]
            await puller.pull(ticket)
            for slots in taken:
                pool.give_back(slots)
        monkeypatch.setattr(holder.transport._mooncake, "medium", Medium("rdma"))
        await puller.pull(ticket)
    assert [route for route, _ in heard.chunks] == ["mooncake"] * 16 + ["socket"] * 8
    assert puller.content == holder.content


@FULL
async def test_device_memory_that_mooncake_refuses_is_a_warning_and_kv_goes_through_the_host(heard):
    holder, puller = pair("device", "mooncake")
    staging = puller.refused = DeviceStaging(puller.store, puller.mover.executor.copy, BLOCK_BYTES)
    staging.register_with(puller.transport._mooncake.register)  # so that the second time is refused
    register, threads = staging.register_with, []
    staging.register_with = lambda how: threads.append(threading.current_thread()) or register(how)
    puller.transport.stage_on_device(lambda: staging)
    assert not threads[0].is_alive()  # CUDA keeps the refusal for the next kernel that its thread launches
    assert "KV passes through host memory" in puller.transport.warning
    assert (puller.transport.wire, holder.transport.wire) == ("tcp", "tcp, GPU-direct")
    async with holding(holder) as ticket:
        await puller.pull(ticket)
    assert (puller.content, heard.chunks[0]) == (holder.content, ("mooncake", 3))
