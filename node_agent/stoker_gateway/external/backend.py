"""Routes requests to other engines' servers, and tries elsewhere until the client has something."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from stoker_core.protocol import Refusal
from stoker_gateway.backend import Chat, Delta, GenerationRequest, Memo, Placement, RequestError
from stoker_gateway.dispatch.backend import Attempt, WorkerBackend
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Flight, Job
from stoker_gateway.dispatch.link import LegError
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.external.answer import Answer
from stoker_gateway.external.bodies import Body, body_for, path_for, require_sendable
from stoker_gateway.external.chunks import ServerError
from stoker_gateway.external.hand_offs import begin, server_of
from stoker_gateway.external.legs import Legs
from stoker_gateway.external.outline import outline
from stoker_gateway.images.sources import Fetcher, is_inline
from stoker_gateway.refusals import overloaded, unsupported
from stoker_gateway.routing.load import RESERVED_OUTPUT_TOKENS
from stoker_gateway.routing.route import Route

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
_NOTICE_S = 1.5  # for an adapter to see that its server is out, and say so
_CLIENTS_FAULT = (400, 413, 422)
_NO_ROOM = (429, 503)
_NO_TOKENIZER = "another engine serves it, so the gateway does not have its tokenizer"


class ExternalBackend(WorkerBackend):
    def __init__(
        self,
        names: Sequence[str],
        directory: Directory,
        dispatcher: Dispatcher,
        tally: Tally,
        image_hosts: Sequence[str] = (),
    ) -> None:
        super().__init__(names, directory, dispatcher, tally)
        self._image_hosts = image_hosts
        self._threads = ThreadPoolExecutor(4, "outline")  # the bound on open bodies bounds their queue

    async def tokenize(self, model: str, prompt: Chat | str, cache_tenant: str) -> tuple[list[int], int]:
        raise unsupported("model", _NO_TOKENIZER)

    async def spell(self, model: str, token_ids: Sequence[int]) -> list[bytes]:
        raise unsupported("model", _NO_TOKENIZER)

    async def _prepare(self, request: GenerationRequest, memo: Memo) -> Attempt:
        """With no worker open its job has no version, and is superseded by the first that opens."""
        fetched = await memo.once("images", partial(self._fetch_images, request))
        name, tenant = request.model, request.cache_tenant
        version = request.version or self._dispatcher.versions.choose(name, request.affinity, tenant) or ""
        workers = (worker for worker in self._dispatcher.router.workers if worker.takes(tenant))
        offers = [worker.offer for worker in workers if (worker.offer.model, worker.offer.version) == (name, version)]
        room_tokens = min((min(offer.kv_tokens, offer.context_tokens) for offer in offers), default=2)
        output_tokens = min(request.max_tokens or RESERVED_OUTPUT_TOKENS, RESERVED_OUTPUT_TOKENS, room_tokens // 2)
        shape = (room_tokens - output_tokens, offers[0].kv_format if offers else None)
        work = partial(outline, request.prompt, tenant, *shape)
        keys = await memo.once(shape, lambda: asyncio.wrap_future(self._threads.submit(work)))
        job = Job.of(request, version, keys, output_tokens)
        return Attempt(job, self._run(request, job, fetched))

    async def _fetch_images(self, request: GenerationRequest) -> dict[str, bytes]:
        images = request.prompt.images if isinstance(request.prompt, Chat) else ()
        fetched = await Fetcher(self._image_hosts).fetch([image for image in images if not is_inline(image)])
        require_sendable(request, fetched)
        return fetched

    async def _run(
        self, request: GenerationRequest, job: Job, fetched: dict[str, bytes]
    ) -> AsyncGenerator[Delta, None]:
        dispatcher, demand, answering = self._dispatcher, replace(Flight(job).demand(), one_worker=False), False
        for attempt in range(1, MAX_ATTEMPTS + 1):
            route = await dispatcher.admission.admit(demand)
            try:
                with (
                    dispatcher.carrying(route),
                    Legs(dispatcher.forward, f"{request.id}-{attempt}", path_for(request)) as legs,
                ):
                    body = body_for(request, server_of(route.decode), fetched)
                    async with aclosing(self._follow(request, route, legs, body)) as deltas:
                        async for delta in deltas:
                            answering = True
                            yield delta
                return
            except (ServerError, LegError) as error:
                if isinstance(error, ServerError) and error.status in _CLIENTS_FAULT and not answering:
                    raise _refusal(error) from error
                worker = route.prefill if error.worker_id == route.prefill.id else route.decode
                what = f"{worker.id} {error}" if isinstance(error, ServerError) else error.summary
                log.warning("%s: %s", request.id, what)
                elsewhere = replace(demand, avoid=demand.avoid | {worker})
                has_other = dispatcher.router.can_serve(elsewhere)
                if answering or attempt == MAX_ATTEMPTS or not (has_other or _may_come_back(error)):
                    raise _failure(error, what) from error
                request.trace.retry(what)
            demand = replace(demand, avoid=elsewhere.avoid if has_other else frozenset(), admitted=True)
            if not has_other:
                await asyncio.sleep(_NOTICE_S)

    async def _follow(
        self, request: GenerationRequest, route: Route, legs: Legs, body: Body
    ) -> AsyncGenerator[Delta, None]:
        request.trace.submit(route.prefill.id, resumed=False)
        began_s = first_token_s = time.monotonic()
        is_timed = not route.split and route.decode.requests <= route.decode.offer.max_running
        reply, cached_tokens = await begin(legs, route, body)
        placement = Placement(route.prefill.id, route.decode.id)
        answer, counted = Answer(placement, request.sampling.logprobs or 0, cached_tokens), None
        while chunk := await legs.next(reply):
            if delta := answer.take(chunk):
                route.advance(delta.usage.completion_tokens - (counted or 0))
                if counted is None:
                    first_token_s = time.monotonic()
                    legs.rely_only_on(reply)
                    self._note_first_token(request, route)
                counted, request.trace.prompt_tokens = delta.usage.completion_tokens, delta.usage.prompt_tokens
                yield delta
        last = answer.end()
        if is_timed and counted and last.usage.prompt_tokens:
            computed_tokens = route.demand.known_tokens * (1 - last.usage.cached_tokens / last.usage.prompt_tokens)
            route.decode.turnover.note(computed_tokens, first_token_s - began_s, time.monotonic() - began_s)
        request.trace.prompt_tokens = last.usage.prompt_tokens
        if not request.background:
            request.trace.route = self._dispatcher.ledger.record_estimate(
                request.public_id or request.id, route, last.usage.prompt_tokens, last.usage.cached_tokens, time.time()
            )
        yield replace(last, placement=replace(placement, record=request.trace.route))

    def _note_first_token(self, request: GenerationRequest, route: Route) -> None:
        request.trace.first_token_from(route.decode.id)
        route.handed_off()
        for worker in {route.prefill, route.decode}:
            offer = worker.offer
            worker.index.assume(route.demand.prompt.under(offer.kv_format), offer.kv_format.blocks_for(offer.kv_tokens))
        self._dispatcher.reconsider()


def _may_come_back(error: ServerError | LegError) -> bool:
    return isinstance(error, LegError) and (error.refused is None or error.refused.reason is Refusal.LOST)


def _refusal(error: ServerError) -> RequestError:
    detail = error.detail or "it gave no reason"
    too_long = "context" in detail.lower() and any(word in detail.lower() for word in ("length", "size", "longer"))
    message = f"The model's server refused the request: {detail}"
    return RequestError(400, message, code="context_length_exceeded" if too_long else "refused_by_server")


def _failure(error: ServerError | LegError, what: str) -> RequestError:
    """It is logged, so it has none of the server's own words."""
    if isinstance(error, LegError):
        is_full = error.refused is not None and error.refused.reason is Refusal.BUSY
    else:
        is_full = error.status in _NO_ROOM
    return (
        overloaded(what) if is_full else RequestError(502, f"The model's server failed: {what}.", code="server_failed")
    )
