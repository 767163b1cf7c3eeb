"""What a gateway's agent may ask of its requests. These routes need the fleet's token."""

from contextlib import aclosing, suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from stoker_core.launch import json_response
from stoker_core.protocol import Sampling
from stoker_fleet.tracing import (
    GATEWAY_CANCEL_PATH,
    GATEWAY_REQUESTS_PATH,
    GATEWAY_TRANSFERS_PATH,
    GATEWAY_TRIAL_PATH,
    RequestCancel,
    RequestsQuery,
)
from stoker_fleet.trial import OPERATOR_TENANT, Trial, TrialDelta
from stoker_gateway.backend import Backend, Chat, GenerationRequest, RequestError
from stoker_gateway.openai_api.errors import as_request_error
from stoker_gateway.openai_api.headers import new_request_id
from stoker_gateway.tracing.book import RequestBook

TRACING_PATHS = (GATEWAY_REQUESTS_PATH, GATEWAY_CANCEL_PATH, GATEWAY_TRANSFERS_PATH, GATEWAY_TRIAL_PATH)

Body = TypeVar("Body")


def tracing_routes(book: RequestBook, backend: Backend) -> list[web.RouteDef]:
    async def find(request: web.Request) -> web.Response:
        return json_response(book.find(await _body_of(request, RequestsQuery)))

    async def cancel(request: web.Request) -> web.Response:
        record = book.cancel((await _body_of(request, RequestCancel)).key)
        return json_response([record] if record else [])

    async def transfers(_: web.Request) -> web.Response:
        return json_response(book.paths.every_path())

    async def trial(request: web.Request) -> web.StreamResponse:
        generation = _generation(await _body_of(request, Trial))
        response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
        with suppress(ConnectionError):
            await response.prepare(request)
            await _answer(backend, generation, response)
        return response

    return [
        web.post(GATEWAY_REQUESTS_PATH, find),
        web.post(GATEWAY_CANCEL_PATH, cancel),
        web.post(GATEWAY_TRANSFERS_PATH, transfers),
        web.post(GATEWAY_TRIAL_PATH, trial),
    ]


async def _body_of(request: web.Request, body_type: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=body_type)
    except ValueError as error:
        raise RequestError(400, str(error)) from error


def _generation(trial: Trial) -> GenerationRequest:
    """Greedy, so that two tries can be compared."""
    prompt = trial.prompt if trial.raw else Chat([{"role": "user", "content": trial.prompt}], plain_text=trial.prompt)
    sampling = Sampling(temperature=0.0)
    return GenerationRequest(
        new_request_id(), trial.model, prompt, sampling, trial.max_tokens, version=trial.version, tenant=OPERATOR_TENANT
    )


async def _answer(backend: Backend, generation: GenerationRequest, response: web.StreamResponse) -> None:
    async def send(delta: TrialDelta) -> None:
        await response.write(msgspec.json.encode(delta) + b"\n")

    await send(TrialDelta(generation.id, ""))  # so that the operator can watch it wait
    try:
        async with aclosing(backend.generate(generation)) as deltas:
            async for delta in deltas:
                if (text := delta.reasoning + delta.text) or delta.finish_reason:
                    await send(TrialDelta(generation.id, text, delta.finish_reason))
    except ConnectionError:
        raise
    except Exception as error:
        message = as_request_error(error, generation.id).message.encode(errors="replace").decode()
        await send(TrialDelta(generation.id, "", error=message))
