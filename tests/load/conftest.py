"""A loopback OpenAI server that does as its test says."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}], "usage": None}
TOKEN = {"choices": [{"delta": {"content": "é "}, "finish_reason": None}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}
USAGE = {
    "choices": [],
    "usage": {"prompt_tokens": 100, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 25}},
}
HOSTILE = "\x1b[2Jno\nroom"
STREAMS = {
    "whole": [ROLE, TOKEN, b": ping\n\n", b"event: ping\ndata: 1\n\n", TOKEN, TOKEN, FINISH, USAGE, "[DONE]"],
    "no usage": [ROLE, TOKEN, TOKEN, FINISH, "[DONE]"],
    "no done": [TOKEN, FINISH, USAGE],
    "no finish": [TOKEN, "[DONE]"],
    "no output": [ROLE, "[DONE]"],
    "ends early": [TOKEN, b'data: {"choi'],
    "dropped": [TOKEN],
    "hangs": [TOKEN],
    "error": [TOKEN, {"error": {"message": HOSTILE}}, "[DONE]"],
    "named error": [TOKEN, b"event: error\ndata: out of memory\n\n"],
    "aborted": [TOKEN, {"choices": [{"delta": {}, "finish_reason": "abort"}]}, "[DONE]"],
    "not json": [b"data: \xff{\n\n"],
    "wrong shape": [{"choices": 3}],
}


class ScriptedServer:
    def __init__(self):
        self.script = lambda body: "whole"  # a key of STREAMS, a status, or a response
        self.models = web.json_response({"data": [{"id": "first"}, {"id": "second"}]})
        self.headers = dict  # makes those of a stream
        self.bodies = []
        self.requests = []
        self.hanging = asyncio.Event()

    def play(self, *steps):
        """The last one repeats."""
        self.script = lambda body: steps[min(len(self.bodies), len(steps)) - 1]

    async def handle(self, request):
        self.requests.append(request)
        if request.path == "/v1/models":
            return web.Response(status=self.models.status, headers=self.models.headers, body=self.models.body)
        self.bodies.append(await request.json())
        step = self.script(self.bodies[-1])
        if isinstance(step, int):
            return web.json_response({"error": {"message": HOSTILE}}, status=step)
        return await self._stream(request, step) if isinstance(step, str) else step

    async def _stream(self, request, name):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", **self.headers()})
        await response.prepare(request)
        texts = [json.dumps(part, ensure_ascii=False) if isinstance(part, dict) else part for part in STREAMS[name]]
        await response.write(
            b"".join(f"data: {text}\n\n".encode() if isinstance(text, str) else text for text in texts)
        )
        if name == "dropped":
            request.transport.close()
        if name == "hangs":
            self.hanging.set()
            await asyncio.Event().wait()
        return response


@pytest.fixture
async def server():
    scripted = ScriptedServer()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", scripted.handle)
    async with TestServer(app, host="127.0.0.1") as running:
        scripted.url = f"http://127.0.0.1:{running.port}"
        yield scripted
