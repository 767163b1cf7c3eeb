"""Runs one item, and says what its ending means for it."""

import logging

import msgspec

from stoker_fleet.queue_wire import MAX_RESULT_BYTES, Ending, LeasedItem, Origin, Outcome, Tokens
from stoker_gateway.backend import Backend, Caller, RequestError
from stoker_gateway.workers_ai.batches import Target
from stoker_gateway.workers_ai.errors import error_entry
from stoker_gateway.workers_ai.running import run_queued

log = logging.getLogger(__name__)

_NO_CAPACITY = (429, 503)
_LONGEST_ERROR_CHARS = 2000


async def run_item(backend: Backend, origin: Origin, item: LeasedItem) -> Outcome:
    target = Target(Caller(origin.tenant, origin.key), origin.account, origin.model, origin.asked_as, origin.session)
    # The lease is in it, since a worker may still be letting go of an earlier attempt.
    request_id = f"{item.batch}-{item.position}-{item.lease % 2**24:06x}"
    try:
        finished = await run_queued(backend, target, item.body, request_id)
    except RequestError as error:
        return _failure(item, error)
    except Exception:
        log.exception("item %d of batch %s met a bug", item.position, item.batch)
        return _failure(item, RequestError(500, "The gateway met an internal error; see its log."))
    result, usage = finished.result, finished.usage
    if len(result) > MAX_RESULT_BYTES:
        message = f"The result is over {MAX_RESULT_BYTES >> 20} MiB. Ask for fewer tokens or log-probabilities."
        return _failure(item, RequestError(413, message, code="result_too_large"))
    tokens = Tokens(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    return Outcome(item.lease, Ending.SUCCEEDED, result, tokens)


def _failure(item: LeasedItem, error: RequestError) -> Outcome:
    if error.status in _NO_CAPACITY:
        return Outcome(item.lease, Ending.RETURNED)
    # A worker that dies while an item runs alone on it may have died of something else.
    unsure = error.status >= 500 or error.code == "request_crashes_workers"
    error.message = error.message[:_LONGEST_ERROR_CHARS].encode(errors="replace").decode()
    return Outcome(item.lease, Ending.FAULTED if unsure else Ending.FAILED, msgspec.json.encode(error_entry(error)))
