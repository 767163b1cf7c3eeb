"""Carries a request through its workers: prefill, hand-off, decode, and elsewhere if one drains or fails."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, contextmanager

from stoker_core.protocol import (
    Availability,
    Finish,
    Forward,
    Offer,
    Output,
    Refusal,
    Submit,
    Ticket,
    ToWorker,
    Welcome,
)
from stoker_fleet.routes import RouteRecord
from stoker_gateway.backend import Placement, RequestError
from stoker_gateway.dispatch.admission import Admission
from stoker_gateway.dispatch.flight import Flight, Job, Tokens
from stoker_gateway.dispatch.link import Leg, LegError, Piece, WorkerLink
from stoker_gateway.dispatch.versions import Versions
from stoker_gateway.refusals import overloaded, unavailable
from stoker_gateway.routing.index import WorkerIndex
from stoker_gateway.routing.ledger import RouteLedger
from stoker_gateway.routing.load import Place, WorkerLoad, wants_to_leave
from stoker_gateway.routing.policies import Policy
from stoker_gateway.routing.route import Route
from stoker_gateway.routing.router import Router

log = logging.getLogger(__name__)

MAX_LOSSES = 16  # in quick succession


class Dispatcher:
    def __init__(self, max_wait_s: float, max_waiting: int, policy: Policy | None = None) -> None:
        self._now_s = asyncio.get_running_loop().time
        self.router = Router(self._now_s, policy)
        self.ledger = RouteLedger(self.router)
        self.versions = Versions(self.router.workers)
        self.admission = Admission(self.router, self.versions, max_wait_s, max_waiting)
        self._links: dict[WorkerLoad, WorkerLink] = {}
        self._hang_ups: dict[WorkerLoad, Callable[[], None]] = {}
        self.known_ids: set[str] = set()  # of workers that have joined, for as long as they are in the fleet
        self.owners: dict[str, str] = {}  # of reserved workers, by id
        self._places: dict[str, Place] = {}  # by worker
        self._begun: Counter[tuple[str, str]] = Counter()  # flights that have had a worker, by model and version
        self._trial = asyncio.Lock()  # one at a time, or a crash would again have several suspects
        self._background_trial = asyncio.Lock()  # so that at most one queued item is ahead of another suspect
        self.active = 0  # queued work aside

    def conflict(self, offer: Offer) -> str | None:
        """Why a worker may not join at all."""
        return None if self._begun[offer.model, offer.version] else self.versions.conflict(offer)

    def place(self, places: Mapping[str, Place]) -> None:
        """Before those workers join. One that is left out keeps its place while connected, and is then forgotten."""
        self._places = dict(places)
        self.owners = {worker_id: place.reserved_for for worker_id, place in places.items() if place.reserved_for}
        self.known_ids &= places.keys() | {worker.id for worker in self.router.workers}
        self.ledger.keep_only(self.known_ids)
        for worker in self.router.workers:
            worker.zone, worker.reserved_for = places.get(worker.id) or (worker.zone, worker.reserved_for)

    def join(
        self, offer: Offer, send: Callable[[ToWorker], None], hang_up: Callable[[], None] = lambda: None
    ) -> tuple[WorkerLoad, WorkerLink]:
        returned_s = self._now_s() if offer.worker_id in self.known_ids else None
        worker = WorkerLoad(offer, returned_s=returned_s, index=WorkerIndex(self.router.ghosts))
        worker.zone, worker.reserved_for = self._places.get(offer.worker_id, Place())
        self.known_ids.add(offer.worker_id)
        link = self._links[worker] = WorkerLink(offer.worker_id, send, worker.index)
        self._hang_ups[worker] = hang_up
        self.router.workers.append(worker)
        self.reconsider()
        if worker in self._links:
            send(Welcome())
        return worker, link

    def update(self, worker: WorkerLoad, offer: Offer) -> None:
        if offer.external and worker.offer.external and offer.external.starts != worker.offer.external.starts:
            worker.index.clear()
        was_open, worker.offer = worker.open, offer
        if worker.open and not was_open:
            worker.returned_s = self._now_s()
        if offer.stalled and worker in self._links:
            self._links[worker].abandon()
        self.reconsider()

    def leave(self, worker: WorkerLoad) -> None:
        if worker in self._links:
            self._drop(worker)
            self.reconsider()

    def reconsider(self) -> None:
        """Call it whenever load falls, or the workers or the releases change."""
        self.admission.offer_room()
        for worker in list(filter(self._can_let_go, self.router.workers)):
            self._drop(worker)

    def _can_let_go(self, worker: WorkerLoad) -> bool:
        """The last workers of a version stay while any of its streams runs: one might lose its own worker."""
        if worker.offer.availability is not Availability.RETIRING or worker.requests or worker.background.requests:
            return False
        key = (worker.offer.model, worker.offer.version)
        others = (other for other in self.router.workers if (other.offer.model, other.offer.version) == key)
        return not self._begun[key] or any(other.open and other.takes(worker.reserved_for) for other in others)

    def _drop(self, worker: WorkerLoad) -> None:
        self.router.workers.remove(worker)
        worker.index.clear()
        self._links.pop(worker).abandon()
        self._hang_ups.pop(worker)()

    async def run(self, job: Job) -> AsyncGenerator[Tokens, None]:
        """Closing the generator releases every worker, lease and load count. It may raise `SupersededError`."""
        flight = Flight(job)
        with ExitStack() as stack:
            while True:
                route = await self.admission.admit(flight.demand())
                if not flight.legs:
                    stack.enter_context(self._counted(job))
                with self.carrying(route):
                    try:
                        async with AsyncExitStack() as trial, aclosing(self._follow(flight, route)) as stream:
                            if tried := flight.on_trial:
                                if job.background:
                                    await trial.enter_async_context(self._background_trial)
                                await trial.enter_async_context(self._trial)
                            async for tokens in stream:
                                if tried and not flight.on_trial:
                                    await trial.aclose()
                                yield tokens
                        return
                    except LegError as error:
                        log.warning("%s: after %d tokens, %s", job.id, len(flight.output), error)
                        job.trace.retry(error.summary)
                        self._judge(flight, route, error)

    @contextmanager
    def carrying(self, route: Route) -> Iterator[None]:
        """Releases the route at its end."""
        self.active += not route.demand.background
        try:
            yield
        finally:
            self.active -= not route.demand.background
            route.release()
            self.reconsider()

    @contextmanager
    def _counted(self, job: Job) -> Iterator[None]:
        begun = Counter([(job.model, job.version)])
        self._begun += begun
        try:
            yield
        finally:
            self._begun -= begun
            self.reconsider()

    def _judge(self, flight: Flight, route: Route, error: LegError) -> None:
        """Raises unless the request should be tried again."""
        worker = route.prefill if route.prefill.id == error.worker_id else route.decode
        if error.refused:
            flight.avoid |= {worker}
            if error.refused.reason is Refusal.GRAMMAR or not self.router.can_serve(flight.demand()):
                raise _refusal(error.refused.reason, str(error)) from error
            return
        planned = worker.offer.availability.sheds_streams  # as it is before a restart
        if error.alone and flight.on_trial and not planned:
            # Not a 5xx, which clients would retry, and so take down more workers.
            message = f"This request stopped {worker.id} while running alone on it, so it is not tried again."
            raise RequestError(422, message, code="request_crashes_workers") from error
        flight.lose_worker(planned=planned)
        if flight.losses >= MAX_LOSSES:
            raise unavailable(f"{MAX_LOSSES} workers in a row failed while serving this request") from error

    async def _follow(self, flight: Flight, route: Route) -> AsyncGenerator[Tokens, None]:
        with ExitStack() as legs:
            request = flight.submit(route, hand_off=route.split, peer=route.choice.quote.peer)
            leg = legs.enter_context(self._open(route.prefill, request))
            trace = flight.job.trace
            trace.submit(route.prefill.id, resumed=bool(flight.output))
            leaving, lessor, first = route.split, None, True
            while True:
                output = await leg.next()
                route.advance(len(output.token_ids))
                if lessor:  # the next worker has the KV, by pulling or by computing it
                    lessor.close()
                    route.handed_off()
                if lessor or first:
                    trace.hear_worker(output.queued_s, hands_off=output.ticket is not None)
                    self.reconsider()
                lessor, first = None, False
                if output.ticket:
                    self._reconsider_decode(flight, route)
                ends_early = leaving and output.finish in (Finish.STOP, Finish.LENGTH)
                record = None if flight.output or flight.job.background else self._record(flight, route, output)
                placement = Placement(route.prefill.id, (route.prefill if ends_early else route.decode).id, record)
                tokens = flight.accept(output, placement)
                if output.ticket:  # before the token is passed on, so that the pull does not wait for the client
                    leaving, lessor, leg = False, leg, legs.enter_context(self._hand_off(flight, route, output.ticket))
                elif not (leaving or tokens.finish or flight.on_trial):
                    leaving = self._start_move(flight, route, leg)
                yield tokens
                if tokens.finish:
                    return

    def _hand_off(self, flight: Flight, route: Route, ticket: Ticket) -> Leg[Output]:
        same_kv, trace = route.prefill.offer.kv_format == route.decode.offer.kv_format, flight.job.trace
        leg = self._open(route.decode, flight.submit(route, ticket=ticket if same_kv else None))
        trace.hand_off(route.prefill.id, route.decode.id, pulls=same_kv)
        leg.on_pull = trace.end_pull
        return leg

    def _record(self, flight: Flight, route: Route, output: Output) -> RouteRecord:
        job = flight.job
        record = self.ledger.record(job.public_id or job.id, flight.demand(), route, output.cached_tokens, time.time())
        job.trace.route = record
        return record

    def _reconsider_decode(self, flight: Flight, route: Route) -> None:
        """It was chosen before the prompt was computed, and may have been cordoned or lost since."""
        if not (route.decode.open and route.decode in self._links):
            refuge = self.router.refuge(flight.demand(), route.decode)
            if refuge and refuge is not route.prefill:
                route.redirect(refuge)

    def _start_move(self, flight: Flight, route: Route, leg: Leg[Output]) -> bool:
        worker = route.decode
        leaves = worker.offer.availability.sheds_streams if flight.job.background else wants_to_leave(worker)
        refuge = self.router.refuge(flight.demand(), worker) if leaves else None
        if refuge:
            flight.job.trace.move(_why_leaving(route.decode))
            route.move_to(refuge)
            leg.move()
        return refuge is not None

    def _open(self, worker: WorkerLoad, request: Submit) -> Leg[Output]:
        inbox: asyncio.Queue[Output | LegError] = asyncio.Queue()
        return self.forward(worker, request, inbox)

    def forward(
        self, worker: WorkerLoad, request: Submit | Forward, inbox: asyncio.Queue[Piece | LegError]
    ) -> Leg[Piece]:
        """If the worker has gone since it was chosen, the leg fails when it is read, like any other."""
        if worker in self._links and not worker.offer.stalled:
            return self._links[worker].open(request, inbox)
        nowhere = WorkerLink(worker.id, lambda _: None, worker.index)
        leg = nowhere.open(request, inbox)
        nowhere.abandon()
        return leg


def _why_leaving(worker: WorkerLoad) -> str:
    availability = worker.offer.availability
    return f"{worker.id} is {availability}" if availability.sheds_streams else f"{worker.id} joined the prefill pool"


def _refusal(reason: Refusal, message: str) -> RequestError:
    if reason is Refusal.BUSY:
        return overloaded(message)
    if reason is Refusal.TOO_LONG:
        return RequestError(400, f"{message}.", code="context_length_exceeded", param="prompt")
    if reason is Refusal.GRAMMAR:
        return RequestError(400, f"{message}.", code="invalid_schema")
    return RequestError(500, f"{message}.")
