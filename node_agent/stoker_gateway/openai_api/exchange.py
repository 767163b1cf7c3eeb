"""One generation, from the backend to the client."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace

from aiohttp import web

from stoker_core.launch import json_response
from stoker_gateway.backend import Backend, Caller, Delta, GenerationRequest, RequestError, Usage, joined
from stoker_gateway.openai_api.answers import Answer
from stoker_gateway.openai_api.choices import generate_choices
from stoker_gateway.openai_api.errors import as_request_error
from stoker_gateway.openai_api.events import ClientGoneError, EventStream
from stoker_gateway.openai_api.headers import REQUEST_ID_HEADER, answer_headers, public_request_id
from stoker_gateway.openai_api.parsing import Call

_log = logging.getLogger(__name__)


def addressed(generation: GenerationRequest, caller: Caller, aliases: Mapping[str, str]) -> GenerationRequest:
    model = aliases.get(generation.model, generation.model)
    return replace(generation, model=model, tenant=caller.tenant, key=caller.key)


async def generate_whole(backend: Backend, generation: GenerationRequest, count: int) -> tuple[list[Delta], Usage]:
    """Each choice's entire output, and the usage of all."""
    choices: list[list[Delta]] = [[] for _ in range(count)]
    async with aclosing(generate_choices(backend, generation, count)) as deltas:
        async for delta in deltas:
            choices[delta.choice].append(delta)
    _require_finished(sum(bool(choice and choice[-1].finish_reason) for choice in choices), count)
    return list(map(joined, choices)), delta.usage


class Exchange:
    """Every way out of it closes the backend's generator."""

    def __init__(self, backend: Backend, request: web.Request, call: Call, generation: GenerationRequest) -> None:
        """`generation` is the call's, once it is `addressed`."""
        self._backend = backend
        self._request = request
        self._call = call
        self._public_id = public_request_id(request, generation.id)
        self._generation = replace(generation, public_id=self._public_id)

    async def run(self, answer: Answer) -> web.StreamResponse:
        try:
            return await (self._stream(answer) if self._call.stream else self._respond(answer))
        except asyncio.CancelledError:
            self._log_abandoned("the client disconnected, or the gateway is stopping")
            raise

    async def _respond(self, answer: Answer) -> web.Response:
        try:
            choices, usage = await generate_whole(self._backend, self._generation, self._call.choices)
        except Exception as error:
            return self._error_response(answer, error)
        response = json_response(answer.whole(choices, usage))
        response.headers.update(answer_headers(self._public_id, choices[0].placement))
        return response

    async def _stream(self, answer: Answer) -> web.StreamResponse:
        events = EventStream(self._request)
        try:
            try:
                await self._relay(answer, events)
            except ClientGoneError:
                raise
            except Exception as error:
                if not events.response.prepared:
                    return self._error_response(answer, error)
                await events.send(answer.error_chunk(self._client_error(error)))
            await events.finish()
        except ClientGoneError as gone:
            self._log_abandoned(str(gone))
            events.abort()  # only now: it cancels this handler, which must not interrupt the backend's clean-up
        return events.response

    async def _relay(self, answer: Answer, events: EventStream) -> None:
        async with aclosing(generate_choices(self._backend, self._generation, self._call.choices)) as deltas:
            # The headers wait for the first delta, so that a refusal is a real HTTP status.
            delta = await anext(deltas)
            await events.start(answer_headers(self._public_id, delta.placement))
            await events.send(answer.chunk(delta))
            finished = int(delta.finish_reason is not None)
            async for delta in deltas:
                if delta.text or delta.logprobs or delta.finish_reason or delta.reasoning or delta.calls:
                    finished += delta.finish_reason is not None
                    await events.send(answer.chunk(delta))
        _require_finished(finished, self._call.choices)
        for chunk in answer.last_chunks(delta.usage):
            await events.send(chunk)

    def _log_abandoned(self, reason: str) -> None:
        _log.info("request %s (x-request-id %s) abandoned: %s", self._generation.id, self._public_id, reason)

    def _client_error(self, error: Exception) -> RequestError:
        return self._call.in_client_terms(as_request_error(error, self._public_id))

    def _error_response(self, answer: Answer, error: Exception) -> web.Response:
        response = answer.error_response(self._client_error(error))
        response.headers[REQUEST_ID_HEADER] = self._public_id
        return response


def _require_finished(finished: int, count: int) -> None:
    if finished != count:
        raise RuntimeError("the backend ended an answer without a finish reason")
