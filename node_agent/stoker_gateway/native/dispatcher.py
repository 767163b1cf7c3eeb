"""Carries a request through its workers: prefill, hand-off, decode, and elsewhere if one fails."""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.protocol import Finish, Logprobs, Offer, Output, Refusal, Sampling, Submit, Ticket, ToWorker
from stoker_gateway.backend import Placement, RequestError
from stoker_gateway.native.admission import Admission, overloaded, unavailable
from stoker_gateway.native.link import Leg, LegError, WorkerLink
from stoker_gateway.routing import RESERVED_OUTPUT_TOKENS, Demand, Route, Router, WorkerLoad

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class Job:
    id: str
    model: str
    weights: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    stop_token_ids: frozenset[int] = frozenset()
    affinity: bytes = b""
    sticky: bool = False
    open_ended: bool = False  # the client set no limit, so the answer may end where its worker's pool does


class Tokens(NamedTuple):
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish: Finish | None  # never HANDED_OFF
    cached_tokens: int
    placement: Placement


@dataclass
class _Flight:
    """A job and the tokens it has been sent, which is all that another worker needs to go on."""

    job: Job
    output: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    legs: int = 0

    def submit(self, route: Route, *, hand_off: bool = False, ticket: Ticket | None = None) -> Submit:
        job = self.job
        self.legs += 1
        return Submit(
            request_id=f"{job.id}/{self.legs}",
            token_ids=job.prompt + self.output,
            prompt_length=len(job.prompt),
            max_tokens=min(job.max_tokens, route.decode.offer.kv_tokens - len(job.prompt)),
            sampling=job.sampling,
            stop_token_ids=job.stop_token_ids,
            hand_off=hand_off,
            ticket=ticket,
        )

    def accept(self, output: Output, placement: Placement) -> Tokens:
        if not self.output:  # only the worker that computed the prompt knows what it was spared
            self.cached_tokens = output.cached_tokens
        self.output += output.token_ids
        finish = None if output.finish is Finish.HANDED_OFF else output.finish
        return Tokens(output.token_ids, output.logprobs, finish, self.cached_tokens, placement)

    def demand(self, avoid: frozenset[WorkerLoad]) -> Demand:
        job, sent = self.job, len(self.output)
        known_tokens, output_tokens = len(job.prompt) + sent, job.max_tokens - sent
        if job.open_ended:
            output_tokens = min(output_tokens, max(1, RESERVED_OUTPUT_TOKENS - sent))
        return Demand(job.model, job.weights, known_tokens, output_tokens, job.affinity, job.sticky, avoid)


class Dispatcher:
    def __init__(self, max_wait_s: float, max_waiting: int) -> None:
        self.router = Router()
        self.admission = Admission(self.router, max_wait_s, max_waiting)
        self._links: dict[WorkerLoad, WorkerLink] = {}
        self.active = 0

    def join(self, offer: Offer, send: Callable[[ToWorker], None]) -> tuple[WorkerLoad, WorkerLink]:
        worker = WorkerLoad(offer)
        link = self._links[worker] = WorkerLink(offer.worker_id, send)
        self.router.workers.append(worker)
        self.admission.offer_room()
        return worker, link

    def update(self, worker: WorkerLoad, offer: Offer) -> None:
        worker.offer = offer
        self.admission.offer_room()

    def leave(self, worker: WorkerLoad) -> None:
        self.router.workers.remove(worker)
        self._links.pop(worker).lose()
        self.admission.offer_room()

    async def run(self, job: Job) -> AsyncGenerator[Tokens, None]:
        """Closing the generator releases every worker, lease and load count."""
        flight = _Flight(job)
        avoid: frozenset[WorkerLoad] = frozenset()
        for attempt in range(1, MAX_ATTEMPTS + 1):
            route = await self.admission.admit(flight.demand(avoid), resumed=attempt > 1)
            self.active += 1
            try:
                async with aclosing(self._follow(flight, route)) as stream:
                    async for tokens in stream:
                        yield tokens
                return
            except LegError as error:
                log.warning("%s: attempt %d ended after %d tokens: %s", job.id, attempt, len(flight.output), error)
                avoid |= {worker for worker in (route.prefill, route.decode) if worker.id == error.worker_id}
                if attempt == MAX_ATTEMPTS or (error.refused and not self.router.can_serve(flight.demand(avoid))):
                    raise _as_request_error(error) from error
            finally:
                self.active -= 1
                route.release()
                self.admission.offer_room()

    async def _follow(self, flight: _Flight, route: Route) -> AsyncGenerator[Tokens, None]:
        placement = Placement(route.prefill.id, route.decode.id)
        with ExitStack() as legs:
            leg = first_leg = legs.enter_context(self._open(route.prefill, flight.submit(route, hand_off=route.split)))
            output = await leg.next()
            tokens = flight.accept(
                output, Placement(route.prefill.id, route.prefill.id) if _ends(output) else placement
            )
            route.advance(len(output.token_ids))
            self.admission.offer_room()
            leased = output.ticket is not None
            if leased:  # before the token is passed on, so that the pull does not wait for the client
                leg = legs.enter_context(self._open(route.decode, flight.submit(route, ticket=output.ticket)))
            yield tokens
            while not tokens.finish:
                output = await leg.next()
                route.advance(len(output.token_ids))
                if leased:  # the decode worker has the KV, by pulling or by computing it
                    leased = False
                    first_leg.close()
                    route.handed_off()
                    self.admission.offer_room()
                tokens = flight.accept(output, placement)
                yield tokens

    def _open(self, worker: WorkerLoad, request: Submit) -> Leg:
        """If the worker has left since it was chosen, the leg fails when it is read, like any other."""
        link = self._links.get(worker) or WorkerLink(worker.id, lambda _: None)
        leg = link.open(request)
        if worker not in self._links:
            link.lose()
        return leg


def _ends(output: Output) -> bool:
    return output.finish in (Finish.STOP, Finish.LENGTH)


def _as_request_error(error: LegError) -> RequestError:
    if error.refused is None:
        return unavailable(f"{MAX_ATTEMPTS} workers in a row failed while serving this request")
    if error.refused.reason is Refusal.BUSY:
        return overloaded(str(error))
    if error.refused.reason is Refusal.TOO_LONG:
        return RequestError(400, f"{error}.", code="context_length_exceeded", param="prompt")
    return RequestError(500, f"{error}.")
