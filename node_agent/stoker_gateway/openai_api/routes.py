"""The OpenAI routes. The application needs `errors.openai_errors` among its middleware."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

import msgspec
from aiohttp import web

from stoker_gateway.backend import Backend, Caller, Delta, RequestError, TokenLogprob
from stoker_gateway.openai_api.answers import Answer, ChatAnswer, CompletionAnswer, Json
from stoker_gateway.openai_api.errors import as_request_error, error_body, error_response
from stoker_gateway.openai_api.events import ClientGoneError, EventStream
from stoker_gateway.openai_api.headers import (
    REQUEST_ID_HEADER,
    answer_headers,
    new_request_id,
    public_request_id,
    session_key,
)
from stoker_gateway.openai_api.parsing import Call, parse_chat, parse_completion

MAX_BODY_BYTES = 32 * 2**20

_log = logging.getLogger(__name__)


def add_openai_routes(
    app: web.Application, backend: Backend, caller_of: Callable[[web.Request], Caller] = lambda _: Caller()
) -> None:
    routes = _Routes(backend, caller_of)
    app.router.add_post("/v1/chat/completions", routes.chat)
    app.router.add_post("/v1/completions", routes.complete)
    app.router.add_get("/v1/models", routes.list_models)
    app.router.add_get("/v1/models/{name:.+}", routes.show_model)


class _Routes:
    def __init__(self, backend: Backend, caller_of: Callable[[web.Request], Caller]) -> None:
        self._backend = backend
        self._caller_of = caller_of
        self._started_unix_s = int(time.time())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, parse_chat, ChatAnswer)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, parse_completion, CompletionAnswer)

    async def list_models(self, request: web.Request) -> web.Response:
        return _json_response({"object": "list", "data": [self._model(name) for name in self._backend.models()]})

    async def show_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._backend.models():
            raise RequestError(404, f"The model `{name}` does not exist.", code="model_not_found", param="model")
        return _json_response(self._model(name))

    def _model(self, name: str) -> Json:
        return {"id": name, "object": "model", "created": self._started_unix_s, "owned_by": "stoker"}

    async def _generate(
        self, request: web.Request, parse: Callable[[bytes, str, str | None], Call], answer_type: type[Answer]
    ) -> web.StreamResponse:
        try:
            body = await request.read()
        except (web.RequestPayloadError, ConnectionError):
            raise RequestError(400, "The request body is cut short or does not match its encoding.") from None
        call = parse(body, new_request_id(), session_key(request))
        caller = self._caller_of(request)
        call = replace(call, generation=replace(call.generation, tenant=caller.tenant, key=caller.key))
        exchange = _Exchange(self._backend, call, answer_type(call), public_request_id(request, call.generation.id))
        try:
            return await (exchange.stream(request) if call.stream else exchange.respond())
        except asyncio.CancelledError:
            exchange.log_abandoned("the client disconnected, or the gateway is stopping")
            raise


class _Exchange:
    """One generation, from the backend to the client. Every way out of it closes the backend's generator."""

    def __init__(self, backend: Backend, call: Call, answer: Answer, public_id: str) -> None:
        self._backend = backend
        self._call = call
        self._generation = replace(call.generation, public_id=public_id)
        self._answer = answer
        self._public_id = public_id

    async def respond(self) -> web.Response:
        texts: list[str] = []
        logprobs: list[TokenLogprob] = []
        try:
            async with aclosing(self._backend.generate(self._generation)) as deltas:
                first = last = await anext(deltas)
                texts.append(first.text)
                logprobs += first.logprobs
                async for last in deltas:
                    texts.append(last.text)
                    logprobs += last.logprobs
            _require_finished(last)
        except Exception as error:
            return self._error_response(error)
        response = _json_response(self._answer.whole(replace(last, text="".join(texts), logprobs=tuple(logprobs))))
        response.headers.update(answer_headers(self._public_id, first.placement))
        return response

    async def stream(self, request: web.Request) -> web.StreamResponse:
        events = EventStream(request)
        try:
            try:
                await self._relay(events)
            except ClientGoneError:
                raise
            except Exception as error:
                if not events.response.prepared:
                    return self._error_response(error)
                await events.send(error_body(self._client_error(error)))
            await events.finish()
        except ClientGoneError as gone:
            self.log_abandoned(str(gone))
            events.abort()  # only now: it cancels this handler, which must not interrupt the backend's clean-up
        return events.response

    def log_abandoned(self, reason: str) -> None:
        _log.info("request %s (x-request-id %s) abandoned: %s", self._call.generation.id, self._public_id, reason)

    async def _relay(self, events: EventStream) -> None:
        async with aclosing(self._backend.generate(self._generation)) as deltas:
            # The headers wait for the first delta, so that a refusal is a real HTTP status.
            delta = await anext(deltas)
            await events.start(answer_headers(self._public_id, delta.placement))
            await events.send(self._answer.chunk(delta))
            async for delta in deltas:
                if delta.text or delta.logprobs or delta.finish_reason:
                    await events.send(self._answer.chunk(delta))
        _require_finished(delta)
        if self._call.final_usage:
            await events.send(self._answer.usage_chunk(delta.usage))

    def _client_error(self, error: Exception) -> RequestError:
        return self._call.in_client_terms(as_request_error(error, self._public_id))

    def _error_response(self, error: Exception) -> web.Response:
        response = error_response(self._client_error(error))
        response.headers[REQUEST_ID_HEADER] = self._public_id
        return response


def _require_finished(last: Delta) -> None:
    if last.finish_reason is None:
        raise RuntimeError("the backend ended an answer without a finish reason")


def _json_response(payload: Json) -> web.Response:
    return web.Response(body=msgspec.json.encode(payload), content_type="application/json")
