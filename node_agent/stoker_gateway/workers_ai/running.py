"""Runs one item of a batch."""

from dataclasses import dataclass, replace

import msgspec

from stoker_gateway.backend import Backend, RequestError, Usage
from stoker_gateway.openai_api.exchange import addressed, generate_whole
from stoker_gateway.refusals import unsupported
from stoker_gateway.workers_ai.answers import answer_for
from stoker_gateway.workers_ai.batches import Target
from stoker_gateway.workers_ai.parsing import parse_input


@dataclass(frozen=True)
class Finished:
    result: bytes  # JSON, as `/ai/run` would have it in its envelope
    usage: Usage


async def run_queued(backend: Backend, target: Target, item: bytes, request_id: str) -> Finished:
    """As background work. Raises `RequestError`."""
    call = parse_input(item, target.asked_as, request_id, target.session)
    if call.stream:
        raise unsupported("stream", "queued work is answered whole")
    generation = addressed(call.generation, target.caller, {target.asked_as: target.model})
    try:
        choices, usage = await generate_whole(backend, replace(generation, background=True, waits=True), call.choices)
    except RequestError as error:
        raise call.in_client_terms(error) from None
    return Finished(msgspec.json.encode(answer_for(call).result(choices, usage)), usage)
