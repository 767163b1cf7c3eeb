"""Both transports, on real sockets, between a puller here and a holder in a process that can be frozen and killed."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import xxhash

from stoker_core.protocol import Ticket
from stoker_core.serving import peers
from stoker_core.serving.transfer import MAX_NAMES, ChunkRequest, TransferError
from stoker_engine.transfer.transport import Transport
from stoker_engine.transfer.wire import Wire
from support.fleet import eventually
from support.holder_process import BLOCK_BYTES, HELD, STAGING_BYTES, TOKEN, content

pytestmark = pytest.mark.parametrize("name", ["tcp", pytest.param("mooncake", marks=pytest.mark.full)])


@asynccontextmanager
async def holder(name):
    command = [sys.executable, "-m", "support.holder_process", name]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    try:
        yield process, Ticket("127.0.0.1", int(await process.stdout.readline()), "lease", 1)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def source(name, token=TOKEN):
    return Transport(name, "127.0.0.1", token).source(STAGING_BYTES)


async def pull(from_source, ticket, first=0, count=4, lease="lease"):
    async with from_source.open(ticket) as reader:
        data, checksum = await reader.read(ChunkRequest(lease, b"", first, count))
        assert xxhash.xxh3_64_intdigest(data) == checksum
        return bytes(data)


async def test_many_pulls_at_once_each_get_their_own_bytes(name):
    async with holder(name) as (_, ticket):
        puller = source(name)
        results = await asyncio.gather(*(pull(puller, ticket, first, 1 + first % 4) for first in range(12)))
        assert results == [content(first, 1 + first % 4) for first in range(12)]


async def test_a_pull_by_name_may_bring_fewer_blocks_or_none(name):
    async with holder(name) as (_, ticket), source(name).open(ticket) as reader:
        for held in (0, 2, 0, 4):
            names = (HELD,) * held + (bytes(16),) * (MAX_NAMES - held)
            data, checksum = await reader.read(ChunkRequest("", b"", 0, len(names), names))
            assert (data, checksum) == (content(0, held), xxhash.xxh3_64_intdigest(content(0, held)))


async def test_the_bytes_travel_by_the_transport_that_was_chosen(name, monkeypatch):
    sizes, receive_into = [], Wire.receive_into
    monkeypatch.setattr(Wire, "receive_into", lambda wire, into: (sizes.append(len(into)), receive_into(wire, into))[1])
    async with holder(name) as (_, ticket):
        assert await pull(source(name), ticket) == content(0, 4)
    assert (max(sizes) == 4 * BLOCK_BYTES) == (name == "tcp")


async def test_workers_with_different_transports_still_hand_off(name):
    async with holder(name) as (_, ticket), holder("tcp") as (_, plain_ticket):
        assert await pull(source("tcp"), ticket) == await pull(source(name), plain_ticket) == content(0, 4)


async def test_refusals_name_their_cause_and_harm_nobody(name):
    async with holder(name) as (_, ticket):
        with pytest.raises(TransferError):
            await pull(source(name, "not the fleet's token"), ticket)
        with pytest.raises(TransferError, match="no such lease"):
            await pull(source(name), ticket, lease="unknown")
        for garbage in (b"GET / HTTP/1.1\r\n\r\n", b"\x03\0\0\0\xc1\xc1\xc1", b"\x09\0"):
            _, writer = await asyncio.open_connection(ticket.host, ticket.port)
            writer.write(garbage)
            writer.close()
            await writer.wait_closed()
        assert await pull(source(name), ticket) == content(0, 4)


async def test_a_dead_holder_is_an_error_not_a_hang(name):
    async with holder(name) as (process, ticket):
        puller = source(name)
        await pull(puller, ticket)
        process.kill()
        await process.wait()
        with pytest.raises(TransferError, match="unreachable"):
            await pull(puller, ticket)


async def test_what_a_frozen_holder_sends_late_never_lands_in_the_next_transfer(name, monkeypatch):
    async with holder(name) as (frozen, frozen_ticket), holder(name) as (_, ticket):
        puller = source(name)
        await pull(puller, frozen_ticket)
        receive = Wire.receive

        async def freeze_once_staged(wire, decoder):
            answer = await receive(wire, decoder)
            os.kill(frozen.pid, signal.SIGSTOP)
            eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
            return answer

        with monkeypatch.context() as patch:
            patch.setattr(Wire, "receive", freeze_once_staged)
            patch.setattr(peers, "PEER_DEADLINE_S", 1.0)
            with pytest.raises(TransferError):
                await pull(puller, frozen_ticket, first=9)
        async with puller.open(ticket) as reader:
            data, _ = await reader.read(ChunkRequest("lease", b"", 20, 4))
            os.kill(frozen.pid, signal.SIGCONT)
            assert await pull(source(name), frozen_ticket, 3) == content(3, 4), "it is awake, and has sent all it had"
            assert data == content(20, 4)
        assert await pull(puller, frozen_ticket, 5) == content(5, 4)
