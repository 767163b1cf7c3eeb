"""Past a limit, a client gets a quick refusal or is dropped, and the others are served."""

import asyncio
import gzip
import socket
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from stoker_core import connections
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_gateway.openai_api import bodies
from stoker_gateway.openai_api.errors import openai_errors

HEAD = b"POST /%b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"


class Served:
    def __init__(self, port):
        self.port, self.holding, self.release, self.dropped = port, asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.writers = []

    async def handle(self, request):
        body = await bodies.read_body(request)
        if request.path == "/hold":
            self.holding.set()
            await self.release.wait()
        elif request.path == "/flood":
            response = web.StreamResponse()
            await response.prepare(request)
            try:
                while True:
                    await response.write(bytes(2**20))
            finally:
                self.dropped.set()
        return web.Response(text=str(len(body)))

    async def send(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        self.writers.append(writer)
        writer.write(data)
        return reader

    async def post(self, data, **headers):
        async with aiohttp.request("POST", f"http://127.0.0.1:{self.port}/", data=data, headers=headers) as response:
            return response.status, await response.text()


@asynccontextmanager
async def served():
    with listen("127.0.0.1") as listener:
        connections.drop_stalled_readers(listener)
        app, own = web.Application(middlewares=[openai_errors], client_max_size=1000), Served(listener.getsockname()[1])
        bodies.bound_bodies(app)
        app.router.add_post("/{name:.*}", own.handle)
        async with serving(app, listener, grace_s=0.01):
            yield own
            for writer in own.writers:
                writer.close()


async def until_closed(reader):
    try:
        return await reader.read()
    except ConnectionResetError:
        return b""


async def test_a_connection_too_many_gets_a_503_and_a_later_one_is_served(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    async with served() as own:
        await own.send(HEAD % (b"hold", 0))
        await own.holding.wait()
        status, text = await own.post(b"{}")
        assert status == 503 and "too many connections" in text
        own.writers[0].close()
        while (await own.post(b"{}"))[0] == 503:
            await asyncio.sleep(0.01)


async def test_headers_that_never_end_are_dropped_and_a_slow_answer_is_not(monkeypatch):
    monkeypatch.setattr(connections, "FIRST_REQUEST_S", 2)
    async with served() as own:
        waiting = await own.send(HEAD % (b"hold", 0))
        await own.holding.wait()
        silent, unfinished = await own.send(b""), await own.send(b"POST / HTTP/1.1\r\nHost: x\r\nX-Never: end")
        assert await until_closed(silent) == await until_closed(unfinished) == b""
        own.release.set()
        assert b" 200 " in await waiting.readline()


async def test_a_body_that_never_ends_gets_a_408(monkeypatch):
    monkeypatch.setattr(bodies, "BODY_DEADLINE_S", 0.05)
    async with served() as own:
        assert b" 408 " in await (await own.send(HEAD % (b"", 10) + b"{")).readline()


async def test_bodies_count_together_until_their_requests_end(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 1500)
    async with served() as own:
        waiting = await own.send(HEAD % (b"hold", 900) + bytes(900))
        await own.holding.wait()
        assert [(await own.post(bytes(size)))[0] for size in (700, 600, 600)] == [429, 200, 200]
        own.release.set()
        await waiting.readline()
        assert [(await own.post(bytes(size)))[0] for size in (1000, 1001, 1000)] == [200, 413, 200]


async def test_a_body_counts_as_it_is_after_decompression():
    async with served() as own:
        encoding = {"Content-Encoding": "gzip"}
        assert await own.post(gzip.compress(bytes(1000)), **encoding) == (200, "1000")
        assert (await own.post(gzip.compress(bytes(100_000)), **encoding))[0] == 413


@pytest.mark.full  # it needs Linux 5.11
async def test_a_client_that_reads_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_S", 0.2)
    async with served() as own:
        with socket.create_connection(("127.0.0.1", own.port)) as client:
            client.sendall(HEAD % (b"flood", 0))
            await asyncio.wait_for(own.dropped.wait(), 60)
