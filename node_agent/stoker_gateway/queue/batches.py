"""Clients' batches, as calls to the lead."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink, UnreachableError
from stoker_fleet.queue import BatchState
from stoker_fleet.queue_wire import (
    LOOK_UP_PATH,
    MAX_BATCH_ITEMS,
    MAX_REFERENCE_CHARS,
    SUBMIT_PATH,
    BatchAnswer,
    BatchLookUp,
    NewBatch,
    NewItem,
    Origin,
    Response,
)
from stoker_gateway.backend import RequestError, Usage
from stoker_gateway.openai_api.answers import usage_json
from stoker_gateway.refusals import overloaded
from stoker_gateway.workers_ai.batches import Target
from stoker_gateway.workers_ai.errors import error_entry

log = logging.getLogger(__name__)

MAX_UNREAD_BYTES = 512 * 2**20  # of results on their way to clients, of which one tenant may hold half
_RESPONSE_BYTES = 192  # about so many go around one item's content and reference
_TIMEOUT_S = 60.0
_RETRY_PAUSES_S = (0.25, 0.5, 1.0, 2.0, 4.0)  # they outlast a restart of the lead
_CALLS_AT_ONCE = 4  # each may carry a whole batch, in the memory of both ends
_RETRY_AFTER_S = 5
_RETRY_FULL_AFTER_S = 60
_LONGEST_LABEL_CHARS = 256
_CANCELLED = RequestError(499, "The batch was cancelled before this request ended.", code="request_cancelled")

Answer = TypeVar("Answer")


class _Submission(Struct):
    requests: Annotated[list[Raw], Meta(min_length=1, max_length=MAX_BATCH_ITEMS)]


class _Referenced(Struct):
    external_reference: Annotated[str, Meta(max_length=MAX_REFERENCE_CHARS)] | None = None


class LeadBatches:
    def __init__(self, lead: AgentLink) -> None:
        self._lead = lead
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._unread_bytes: Counter[str] = Counter()  # by tenant

    async def submit(self, target: Target, body: bytes) -> dict[str, object]:
        account, session = _label(target.account), target.session and _label(target.session)
        origin = Origin(target.caller.tenant, target.caller.key, account, target.model, target.asked_as, session)
        batch = NewBatch(str(uuid.uuid4()), origin, await asyncio.to_thread(_items_of, body))
        doubt = f" If the batch was stored, its request_id is {batch.id}."
        if refusal := await self._ask(SUBMIT_PATH, batch, cast(type[str], str | None), doubt):
            message = f"The queue is full: {refusal}."
            raise RequestError(429, message, code="queue_full", retry_after_s=_RETRY_FULL_AFTER_S)
        return {"status": BatchState.QUEUED.value, "request_id": batch.id, "model": target.asked_as}

    @asynccontextmanager
    async def poll(self, target: Target, request_id: str) -> AsyncIterator[bytes]:
        tenant = target.caller.tenant
        answer = await self._look_up(target, request_id, cancel=False)
        if not answer.responses:
            yield msgspec.json.encode(_progress(request_id, answer))
            return
        held = Counter({tenant: sum(map(_bytes_of, answer.responses))})
        self._unread_bytes += held  # before anything is awaited, so that the next turn sees it
        try:
            results = await asyncio.to_thread(_results, request_id, answer)
            del answer
            yield results
        finally:
            self._unread_bytes -= held

    async def cancel(self, target: Target, request_id: str) -> dict[str, object]:
        return _progress(request_id, await self._look_up(target, request_id, cancel=True))

    async def _look_up(self, target: Target, request_id: str, *, cancel: bool) -> BatchAnswer:
        wanted = BatchLookUp(_label(request_id)[:128], target.caller.tenant, cancel)
        if answer := await self._ask(LOOK_UP_PATH, wanted, cast(type[BatchAnswer], BatchAnswer | None)):
            return answer
        message = "No batch of yours has this request_id. A batch is kept only for a time after it ends."
        raise RequestError(404, message, code="batch_not_found", param="request_id")

    async def _ask(self, path: str, body: object, answer_type: type[Answer], doubt: str = "") -> Answer | None:
        """Each call is safe to repeat. The cause goes to the log, since it names the fleet's hosts and files."""
        cause = f"the node that keeps it does not answer.{doubt}"
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                for pause_s in _RETRY_PAUSES_S:
                    with suppress(UnreachableError):
                        return await self._ask_once(path, body, answer_type)
                    await asyncio.sleep(pause_s)
                return await self._ask_once(path, body, answer_type)
        except (UnreachableError, TimeoutError) as error:
            log.warning("the queue: %s", str(error) or "the lead does not answer")
        except StokerError as error:
            log.warning("the queue: %s", error)
            cause = f"its store cannot be used.{doubt}"  # a commit may count though its answer is lost
        message = f"The queue is unavailable: {cause}"
        raise RequestError(503, message, code="queue_unavailable", retry_after_s=_RETRY_AFTER_S)

    async def _ask_once(self, path: str, body: object, answer_type: type[Answer]) -> Answer:
        async with self._turns:
            if isinstance(body, BatchLookUp) and not body.cancel:
                self._require_room_for_results(body.tenant)
            return await self._lead.ask(path, body, answer_type, _TIMEOUT_S)

    def _require_room_for_results(self, tenant: str) -> None:
        """Before the lead is asked, since it may drop a batch early once it has given out its results."""
        if self._unread_bytes[tenant] >= MAX_UNREAD_BYTES // 2 or self._unread_bytes.total() >= MAX_UNREAD_BYTES:
            raise overloaded("the results of earlier polls are still being read")


def _items_of(body: bytes) -> list[NewItem]:
    """Whatever else is wrong with an item fails it alone, when it runs."""
    try:
        requests = msgspec.json.decode(body, type=_Submission).requests
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        message = f"A batch is `requests`, a list of 1 to {MAX_BATCH_ITEMS:,} inputs: {cause}."
        raise RequestError(400, message, code="invalid_batch", param="requests") from None
    return [NewItem(item, _reference_of(item, position)) for position, item in enumerate(map(bytes, requests))]


def _reference_of(item: bytes, position: int) -> str | None:
    """A bad one refuses the batch, since its client could not tell whose error it was."""
    try:
        return msgspec.json.decode(item, type=_Referenced).external_reference if item.startswith(b"{") else None
    except (ValueError, RecursionError):
        name = f"requests[{position}].external_reference"
        message = f"`{name}` must be text of at most {MAX_REFERENCE_CHARS:,} characters."
        raise RequestError(400, message, code="invalid_batch", param=name) from None


def _label(text: str) -> str:
    return text[:_LONGEST_LABEL_CHARS].encode(errors="replace").decode()


def _progress(request_id: str, answer: BatchAnswer) -> dict[str, object]:
    counts = {"requests": answer.items, "requests_done": answer.done}
    return {"status": answer.state.value, "request_id": request_id, "model": answer.asked_as, **counts}


def _bytes_of(response: Response) -> int:
    return len(response.content or b"") + len(response.reference or "") + _RESPONSE_BYTES


def _results(request_id: str, answer: BatchAnswer) -> bytes:
    """As in Workers AI, a finished batch has no `status`."""
    tokens = answer.tokens
    usage = usage_json(Usage(tokens.input, tokens.cached, tokens.output))
    responses = [_response(position, response) for position, response in enumerate(answer.responses)]
    state = _progress(request_id, answer) if answer.state is BatchState.CANCELLED else {}
    return msgspec.json.encode({**state, "responses": responses, "usage": usage})


def _response(position: int, response: Response) -> dict[str, Any]:
    content = Raw(response.content) if response.content else error_entry(_CANCELLED)
    outcome = {"result": content} if response.succeeded else {"result": None, "error": content}
    return {"id": position, **outcome, "success": response.succeeded, "external_reference": response.reference}
