"""An agent and its workers as a gateway sees them, on one listener. The workers compute nothing, and come and go."""

import asyncio
import os
from contextlib import suppress

import msgspec
from aiohttp import web

from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.launch import json_response
from stoker_core.protocol import (
    KEY_BYTES,
    PROTOCOL_VERSION,
    CacheChanges,
    Finish,
    Offer,
    Output,
    Outputs,
    Pull,
    Role,
    Submit,
    TextFiles,
    Ticket,
    ToWorker,
    Welcome,
)
from stoker_fleet.release import Release
from stoker_fleet.state import HostStatus, NodeStatus, State, WorkerStatus
from stoker_fleet.stored import Version

MODEL = "model"
_WORDS = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
_DECODER = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
_FILES = TextFiles({"tokenizer.json": msgspec.json.encode({"model": _WORDS, "decoder": _DECODER}).decode()})


class PassingWorkers:
    def __init__(self, url):
        self.url, self.submitted, self.kv_tokens = url, [], 8192
        self._offers, self._releases, self._sockets, self._streams = {}, [], {}, {}
        self._welcomes = asyncio.Queue()
        self.app = web.Application()
        self.app.router.add_get("/v1/stream", self._stream)
        self.app.router.add_get("/{worker}/v1/requests", self._requests)
        self.app.router.add_get("/{worker}/v1/text-files", self._text_files)

    async def replace(self, version, **roles):
        """Every worker leaves. It returns once the gateway has welcomed the new ones, given by id."""
        kv_format = KvFormat(version, "float32", 16, (CacheGroup("full", 1, 1, 8),))
        sizes = {"vocab_size": 2, "context_tokens": 1024, "max_running": 8, "step_tokens": 256}
        self._offers = {
            name: Offer(
                PROTOCOL_VERSION, name, MODEL, version, Role(role), kv_format, kv_tokens=self.kv_tokens, **sizes
            )
            for name, role in roles.items()
        }
        self._releases = [Release(MODEL, "", 1, Version(version, ""))]
        for socket in list(self._sockets.values()):
            await socket.close()
        for stream in self._streams:
            await self._tell(stream)
        for _ in roles:
            await self._welcomes.get()

    async def _tell(self, stream):
        workers = [
            WorkerStatus(name, "node", MODEL, offer.role, State.READY, f"{self.url}/{name}")
            for name, offer in self._offers.items()
        ]
        gone, self._streams[stream] = list(self._streams.get(stream, set()) - self._offers.keys()), set(self._offers)
        status = NodeStatus("node", 1, 0, HostStatus("host", 1, None, 0, 1), None, workers, [], [])
        status = msgspec.structs.replace(status, removed_workers=gone, releases=self._releases)
        await stream.send_str(msgspec.json.encode(status).decode())

    async def _stream(self, request):
        stream = web.WebSocketResponse()
        await stream.prepare(request)
        await self._tell(stream)
        await stream.receive()
        return stream

    async def _text_files(self, _):
        return json_response(_FILES)

    async def _requests(self, request):
        if (offer := self._offers.get(request.match_info["worker"])) is None:
            raise web.HTTPServiceUnavailable
        socket = self._sockets[offer.worker_id] = web.WebSocketResponse()
        await socket.prepare(request)
        with suppress(ConnectionError):
            await socket.send_bytes(msgspec.msgpack.encode(offer))
            async for frame in socket:
                for answer in self._answers(offer, msgspec.msgpack.decode(frame.data, type=ToWorker)):
                    await socket.send_bytes(msgspec.msgpack.encode(answer))
        self._sockets.pop(offer.worker_id, None)
        return socket

    def _answers(self, offer, message):
        if isinstance(message, Welcome):
            yield CacheChanges(0, os.urandom(8 * KEY_BYTES), b"\1" * 8)
            self._welcomes.put_nowait(None)
        elif isinstance(message, Submit):
            self.submitted.append(message)
            name, known = message.request_id, len(message.token_ids)
            left = message.max_tokens - (known - message.prompt_length)
            if message.hand_off and left > 1:
                yield Outputs([Output(name, [1], finish=Finish.HANDED_OFF, ticket=Ticket("host", 1, name, known))])
                return
            if message.ticket:
                yield Outputs([], {name: Pull(0.001, 64)})
            for count in range(1, left + 1):
                yield Outputs([Output(name, [1], finish=Finish.LENGTH if count == left else None)])
