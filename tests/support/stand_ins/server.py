"""What the stand-ins share: a thread and two ports, the faults, and the course of one request."""

import asyncio
import json
import re
import threading
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from support.stand_ins.fields import DepartureError, check_fields, require
from support.stand_ins.model import CONTEXT_TOKENS, PrefixCache, called_tool, generate, prompt_tokens

KV_TOKENS = 65536


@dataclass
class Faults:
    """Counts are of tokens sent. A prefill server meets those of 0 before it hands anything over."""

    token_s: float = 0
    hang_after: int | None = None  # until it is set to None
    cut_after: int | None = None  # the connection drops
    end_after: int | None = None  # the HTTP body ends properly, but the answer does not
    error_after: int | None = None  # an error event
    abort_after: int | None = None  # `finish_reason` is "abort"
    refuse: int | None = None  # an HTTP status
    split_bytes: int | None = None  # the size of each write
    no_metrics: bool = False
    unhealthy: bool = False


class EngineError(Exception):
    """One that is not the caller's fault."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@dataclass
class Leg:
    """One request, as one server saw it."""

    path: str
    headers: dict  # by lower-case name
    body: dict
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began_s: float = field(default_factory=time.monotonic)
    prompt_tokens: int = 0
    cached_tokens: int = 0  # as this server reports them
    sent_tokens: int = 0
    ending: str | None = None  # a finish reason, "closed" by the caller, or "failed"
    extra: dict = field(default_factory=dict)  # for the top level of the answer

    @property
    def chat(self):
        return self.path == "/v1/chat/completions"


class StandIn:
    """A subclass gives an engine's pages, metrics, error shapes and hand-off."""

    engine: str
    fields: dict
    reasoning_field: str

    def __init__(
        self,
        model="weights-1",
        served_name=None,
        role="both",
        port=0,
        bootstrap_port=0,
        api_key=None,
        meet_s=30,
        host="127.0.0.1",
    ):
        self.weights, self.served_name, self.role = model, served_name or model, role
        self.host, self.port, self.bootstrap_port, self.api_key = host, port, bootstrap_port, api_key
        self.meet_s = meet_s  # how long a leg waits for the other
        self.reports_cached = True  # each engine needs a flag for it
        self.reasoning_tokens = 0  # how many of a chat answer's first tokens are reasoning
        self.faults = Faults()
        self.departures, self.legs, self._engine_ids = [], [], []
        self._loop = None

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    @property
    def open_legs(self):
        return [leg for leg in self.legs if leg.ending is None]

    def start(self):
        """After `stop`, it comes back on the same ports as a new process would: with no cache and no counts."""
        self.engine_id, self.cache = str(uuid.uuid4()), PrefixCache()
        self._engine_ids.append(self.engine_id)
        self._offers = defaultdict(lambda: self._loop.create_future())
        self.reset_counters()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def stop(self):
        """As if it were killed: every connection drops."""
        if self._loop:
            asyncio.run_coroutine_threadsafe(self._drop_all(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._loop = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    async def _listen(self):
        front = web.Application(middlewares=[self._guard], client_max_size=2**26)
        front.add_routes([web.post(path, self._complete) for path in ("/v1/completions", "/v1/chat/completions")])
        front.add_routes([web.get("/health", self.health), web.get("/metrics", self._metrics), *self.routes()])
        front.add_routes([web.get("/v1/models", self._models), web.route("*", "/stand_in", self._control)])
        side = web.Application(client_max_size=2**26)
        side.add_routes([web.post("/pull", self._give), *self.bootstrap_routes()])
        self._runners = [web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1) for app in (front, side)]
        for runner, port in zip(self._runners, (self.port, self.bootstrap_port), strict=True):
            await runner.setup()
            await web.TCPSite(runner, self.host, port).start()
        self.port, self.bootstrap_port = (runner.addresses[0][1] for runner in self._runners)

    async def _drop_all(self):
        for runner in self._runners:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request, handler):
        guarded = self.api_key and request.path != "/stand_in" and self.needs_key(request.path)
        if guarded and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            if request.method == "POST" and request.path != "/stand_in" and not request.match_info.http_exception:
                require(request.content_type == "application/json", f"the content type is {request.content_type}")
                require(self.api_key or "Authorization" not in request.headers, "it was sent another's credentials")
            return await handler(request)
        except (DepartureError, json.JSONDecodeError) as error:
            self.departures.append(f"{request.path}: {error}")
            return web.json_response(self.error_body(400, str(error)), status=400)
        except EngineError as error:
            return web.json_response(self.error_body(error.status, str(error)), status=error.status)
        except web.HTTPNotFound:
            return web.json_response({"detail": "Not Found"}, status=404)

    async def _control(self, request):
        if request.method == "POST":
            self.faults = Faults(**await request.json())
        legs = [asdict(leg) for leg in self.legs]
        return web.json_response(
            {"departures": self.departures, "legs": legs, "role": self.role, "model": self.weights}
        )

    async def health(self, _):
        return web.Response(status=503 if self.faults.unhealthy else 200)

    async def _metrics(self, _):
        if self.faults.no_metrics:
            raise web.HTTPNotFound
        self.set_gauges(len(self.open_legs), sum(leg.prompt_tokens + leg.sent_tokens for leg in self.open_legs))
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self.registry), headers=headers)

    async def _models(self, _):
        card = {"id": self.served_name, "object": "model", "created": int(time.time()), "owned_by": self.engine}
        card |= {"root": self.weights, "parent": None, "max_model_len": CONTEXT_TOKENS}
        return web.json_response({"object": "list", "data": [card]})

    # The hand-off's own channel, which only stand-ins speak.

    def offer(self, key, leg):
        """Hold a prompt's KV for a decode server. The future is done when one has it."""
        require(not self._offers[key].done(), f"{key} was used before")
        taken = self._loop.create_future()
        self._offers[key].set_result((leg, taken))
        return taken

    async def _give(self, request):
        leg, taken = await asyncio.shield(self._offers[(await request.json())["key"]])
        if taken.cancelled():
            await self._loop.create_future()  # the prefill leg was closed, and nothing tells the decode server
        again = taken.done()
        if not again:
            taken.set_result(None)
        return web.json_response({"leg": asdict(leg), "engine_ids": self._engine_ids, "again": again})

    async def pull(self, host, port, key):
        """The prefill leg that `key` names, and the engine ids that its server has had."""
        require(re.fullmatch(r"localhost|127(\.\d+){3}", str(host)), f"it was told to dial {host}")
        try:
            async with aiohttp.ClientSession() as session:
                answer = await self.meet(session.post(f"http://{host}:{port}/pull", json={"key": key}))
                given = await answer.json()
        except aiohttp.ClientError:
            raise EngineError(500, "KV transfer failed") from None
        require(not given["again"], f"{key} was used before")
        return Leg(**given["leg"]), given["engine_ids"]

    async def meet(self, other_leg):
        try:
            async with asyncio.timeout(self.meet_s):
                return await other_leg
        except TimeoutError:
            raise DepartureError("the other leg never came: they were sent in turn, or this was left open") from None

    # One request.

    async def _complete(self, request):
        leg = Leg(request.path, {name.lower(): value for name, value in request.headers.items()}, await request.json())
        body = leg.body
        check_fields(body, self.fields[leg.chat], "messages" if leg.chat else "prompt")
        require(body.get("stream") or not body.get("stream_options"), "stream_options without stream")
        require(body.get("tools") or body.get("tool_choice", "none") == "none", "tool_choice without tools")
        require(body.get("logprobs") or not body.get("top_logprobs"), "top_logprobs without logprobs")
        self.check(leg)
        self.legs.append(leg)
        try:
            return await self._answer(request, leg)
        except (asyncio.CancelledError, ConnectionError):
            leg.ending = leg.ending or "closed"
            raise asyncio.CancelledError from None
        finally:
            leg.ending = leg.ending or "failed"

    async def _answer(self, request, leg):
        body, tokens = leg.body, prompt_tokens(leg.body)
        room = CONTEXT_TOKENS - len(tokens)
        limit = body.get("max_completion_tokens") or body.get("max_tokens", None if leg.chat else 16) or max(room, 1)
        require(body.get("min_tokens", 0) <= limit, "min_tokens is over max_tokens")
        if self.faults.refuse:
            raise EngineError(self.faults.refuse, "the stand-in refuses")
        if limit > room:
            raise EngineError(400, f"This model's maximum context length is {CONTEXT_TOKENS} tokens.")
        leg.prompt_tokens, leg.cached_tokens = len(tokens), self.cache.take(tokens, body.get("cache_salt"))
        pieces, finish = generate(self.weights, body, 1 if (self.engine, self.role) == ("sglang", "prefill") else limit)
        steps = self._steps(request, leg, pieces, finish)
        if body.get("stream"):
            return await self._stream(request, leg, steps)
        pieces = [piece async for piece in steps]
        if leg.ending == "failed":
            return web.Response(text='{"id": "', content_type="application/json")
        return web.json_response(self._whole(leg, pieces))

    async def _steps(self, request, leg, pieces, finish):
        last_s = leg.began_s
        for piece in pieces:
            while self.faults.hang_after == leg.sent_tokens:
                await asyncio.sleep(0.02)
            faults = self.faults
            await asyncio.sleep(faults.token_s)
            if faults.error_after == leg.sent_tokens:
                raise EngineError(500, "the stand-in's engine failed")
            if faults.cut_after == leg.sent_tokens:
                leg.ending = "failed"
                request.transport.close()
                raise ConnectionResetError
            if leg.sent_tokens in (faults.end_after, faults.abort_after):
                leg.ending = "abort" if faults.abort_after == leg.sent_tokens else "failed"
                return
            if not leg.sent_tokens:
                await self.hand_off(leg, finish)
            self.count_token(leg, time.monotonic() - last_s)
            last_s = time.monotonic()
            leg.sent_tokens += 1
            yield piece
        leg.ending = finish
        self.count_ending(leg)

    def _usage(self, leg, with_cached=True):
        usage = {"prompt_tokens": leg.prompt_tokens, "completion_tokens": leg.sent_tokens}
        usage["total_tokens"] = leg.prompt_tokens + leg.sent_tokens
        if with_cached and self.reports_cached:
            return usage | {"prompt_tokens_details": {"cached_tokens": leg.cached_tokens}}
        return usage | self.nulls("prompt_tokens_details")

    def _envelope(self, leg, chat_object, choices):
        kind = chat_object if leg.chat else "text_completion"
        return {
            "id": leg.id,
            "object": kind,
            "created": int(time.time()),
            "model": self.served_name,
            "choices": choices,
        }

    def _choice(self, leg, pieces, finish, **content):
        asked, logprobs = leg.body.get("logprobs"), None
        if leg.chat and asked and pieces:
            entries = [{"token": piece, "logprob": -0.5, "bytes": list(piece.encode())} for piece in pieces]
            top = leg.body.get("top_logprobs")
            logprobs = {"content": [entry | {"top_logprobs": [entry] if top else []} for entry in entries]}
        elif not leg.chat and asked is not None and pieces:
            logprobs = {"tokens": pieces, "token_logprobs": [-0.5] * len(pieces), "text_offset": [-1] * len(pieces)}
            logprobs["top_logprobs"] = [{piece: -0.5} for piece in pieces]
        content = content if leg.chat else {"text": "".join(pieces)}
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish}

    def _whole(self, leg, pieces):
        message = {"role": "assistant", "content": "".join(pieces[self.reasoning_tokens :])}
        message[self.reasoning_field] = "".join(pieces[: self.reasoning_tokens]) or None
        if name := called_tool(leg.body):
            function = {"name": name, "arguments": "".join(pieces)}
            message |= {
                "content": None,
                "tool_calls": [{"id": f"call_{leg.id}", "type": "function", "function": function}],
            }
        choice = self._choice(leg, pieces, leg.ending, message=message)
        return self._envelope(leg, "chat.completion", [choice]) | {"usage": self._usage(leg)} | leg.extra

    def _delta(self, leg, piece):
        if name := called_tool(leg.body):
            call = {"index": 0, **self.nulls("id"), "function": self.nulls("name") | {"arguments": piece}}
            if leg.sent_tokens == 1:
                call |= {"id": f"call_{leg.id}", "type": "function", "function": {"name": name, "arguments": piece}}
            return {"tool_calls": [call]}
        return {self.reasoning_field if leg.sent_tokens <= self.reasoning_tokens else "content": piece}

    async def _events(self, leg, steps):
        options = leg.body.get("stream_options") or {}
        continuous = options.get("include_usage") and options.get("continuous_usage_stats")

        def chunk(pieces, delta, finish=None):
            delta = self.nulls("role", "content", self.reasoning_field, "tool_calls") | delta
            event = self._envelope(leg, "chat.completion.chunk", [self._choice(leg, pieces, finish, delta=delta)])
            counted = continuous and (pieces or self.engine == "vllm")
            return event | ({"usage": self._usage(leg, with_cached=False)} if counted else self.nulls("usage"))

        async for piece in steps:
            if leg.chat and leg.sent_tokens == 1:
                opening = chunk([], {"role": "assistant", "content": ""})
                if opening.get("usage"):
                    opening["usage"] = self._usage(leg) | {"completion_tokens": 0, "total_tokens": leg.prompt_tokens}
                yield opening
            yield chunk([piece], self._delta(leg, piece))
        if leg.ending != "failed":
            yield chunk([], {}, leg.ending)
            if options.get("include_usage"):
                yield self._envelope(leg, "chat.completion.chunk", []) | {"usage": self._usage(leg)}

    async def _stream(self, request, leg, steps):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

        async def send(event):
            await response.prepare(request)
            data = f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n".encode()
            size = self.faults.split_bytes or len(data)
            for start in range(0, len(data), size):
                await response.write(data[start : start + size])
                await asyncio.sleep(0.0005 if size < len(data) else 0)

        if self.engine == "vllm":  # SGLang sends no headers until it has a token
            await response.prepare(request)
        try:
            async for event in self._events(leg, steps):
                await send(event)
        except (EngineError, DepartureError) as error:
            if not response.prepared:
                raise
            if isinstance(error, DepartureError):
                self.departures.append(f"{leg.path}: {error}")
            body = self.error_body(getattr(error, "status", 400), str(error))
            await send({"error": body.get("error", body)})
        with suppress(ConnectionError):
            await (response.prepare(request) if leg.ending == "failed" else send("[DONE]"))
        return response
