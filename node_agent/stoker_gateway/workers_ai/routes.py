"""The Workers AI routes. Add them after `openai_errors`, and before any middleware that refuses requests."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from stoker_core.launch import json_response
from stoker_gateway.backend import Backend, RequestError
from stoker_gateway.openai_api.bodies import read_body
from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.openai_api.errors import render_errors
from stoker_gateway.openai_api.exchange import Exchange, addressed
from stoker_gateway.openai_api.headers import REQUEST_ID_HEADER, new_request_id, public_request_id, session_key
from stoker_gateway.openai_api.routes import CallerOf, add_openai_routes
from stoker_gateway.refusals import invalid, unknown_model
from stoker_gateway.workers_ai.answers import answer_for
from stoker_gateway.workers_ai.batches import MAX_BATCH_BYTES, Batches, Target
from stoker_gateway.workers_ai.errors import envelope, failure_response
from stoker_gateway.workers_ai.parsing import parse_input

MAX_ACCOUNT_CHARS = 128
_PREFIXES = ("/client/v4/accounts/{account}/ai", "/ai")
_ENVELOPED_PATH = re.compile(r"(/client/v4/accounts/[^/]+)?/ai/(?!v1/)")
_PIECE_BYTES = 64 * 2**10
_ABSENT = msgspec.Raw(b"null")


class _Outline(Struct):
    """Enough of a body to tell what it asks for."""

    requests: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    request_id: Annotated[str, Meta(max_length=256)] | None = None
    cancel: bool | None = None


_OUTLINE_DECODER = msgspec.json.Decoder(_Outline)


def add_workers_ai_routes(
    app: web.Application,
    backend: Backend,
    caller_of: CallerOf,
    batches: Batches,
    aliases: Mapping[str, str] | None = None,
) -> None:
    routes = _Routes(backend, caller_of, batches, aliases or {})
    app.middlewares.insert(1, _enveloped_errors)
    for prefix in _PREFIXES:
        app.router.add_post(f"{prefix}/run/{{model:.+}}", routes.run)
        add_openai_routes(app, backend, caller_of, aliases, prefix)


@web.middleware
async def _enveloped_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    if _ENVELOPED_PATH.match(request.path):
        return await render_errors(request, handler, failure_response)
    return await handler(request)


class _Routes:
    def __init__(self, backend: Backend, caller_of: CallerOf, batches: Batches, aliases: Mapping[str, str]) -> None:
        self._backend = backend
        self._caller_of = caller_of
        self._batches = batches
        self._aliases = aliases

    async def run(self, request: web.Request) -> web.StreamResponse:
        target, queued = self._target(request), _is_queued(request)
        body = await read_body(request)
        if queued and len(body) > MAX_BATCH_BYTES:
            message = f"The batch has {len(body):,} bytes, and the limit is {MAX_BATCH_BYTES:,} (10 MB). Split it."
            raise RequestError(413, message, code="request_too_large")
        outline = decode_body(body, _OUTLINE_DECODER)
        if outline.request_id is not None and outline.requests == outline.prompt == outline.messages == _ABSENT:
            if outline.cancel:
                return json_response(envelope(await self._batches.cancel(target, outline.request_id)))
            async with self._batches.poll(target, outline.request_id) as result:
                return await _send_in_pieces(request, result)
        if target.model not in self._backend.models():  # only now: a batch's results outlast its model
            raise unknown_model(target.asked_as, [*self._backend.models(), *self._aliases])
        if queued:
            return json_response(envelope(await self._batches.submit(target, body)))
        if outline.requests != _ABSENT:
            raise invalid("requests", "a batch needs `?queueRequest=true`")
        call = parse_input(body, target.asked_as, new_request_id(), target.session)
        generation = addressed(call.generation, target.caller, self._aliases)
        return await Exchange(self._backend, request, call, generation).run(answer_for(call))

    def _target(self, request: web.Request) -> Target:
        account, name = request.match_info.get("account", ""), request.match_info["model"]
        if len(account) > MAX_ACCOUNT_CHARS or not account.isprintable():
            raise invalid("account", f"it must be at most {MAX_ACCOUNT_CHARS} printable characters")
        return Target(self._caller_of(request), account, self._aliases.get(name, name), name, session_key(request))


async def _send_in_pieces(request: web.Request, result: bytes) -> web.StreamResponse:
    """In its envelope, and with no second copy in the socket's buffer."""
    head, tail = msgspec.json.encode(envelope(None)).split(b"null")
    response = web.StreamResponse(headers={REQUEST_ID_HEADER: public_request_id(request, new_request_id())})
    response.content_type, response.content_length = "application/json", len(head) + len(result) + len(tail)
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(head)
        for start in range(0, len(result), _PIECE_BYTES):
            await response.write(result[start : start + _PIECE_BYTES])
        await response.write_eof(tail)
    return response


def _is_queued(request: web.Request) -> bool:
    value = request.query.get("queueRequest", "false").lower()
    if value not in ("true", "false", "1", "0"):
        raise invalid("queueRequest", "it must be true or false")
    return value in ("true", "1")
