"""The bounded wait for room."""

import asyncio
import math
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker_gateway.dispatch.versions import Versions
from stoker_gateway.refusals import overloaded, unavailable
from stoker_gateway.routing.flood import Flood
from stoker_gateway.routing.load import Demand
from stoker_gateway.routing.route import Route
from stoker_gateway.routing.router import Router

RESUME_WAIT_S = 60.0  # long enough for a fleet's only worker to be restarted
HOLD_S = 600.0  # while a rollout swaps the weights of every open worker
BACKGROUND_WAIT_S = 30.0  # then the item goes back to the lead, for a gateway that has room
_MAX_PASSED = 8  # bounds the routing work of one look at the queue
_WAIT_SLICE_S = 1.0


class SupersededError(Exception):
    """The request's version has gone before it gave a token, so it can start afresh on another."""


class _Line(NamedTuple):
    background: bool  # first, so that these lines sort last
    model: str
    version: str
    owner: str  # a tenant that has workers of its own, and so a line of its own; "" for all the rest


@dataclass(eq=False)
class _Waiter:
    demand: Demand
    line: _Line
    granted: asyncio.Event
    since_s: float
    route: Route | None = None
    turned_away: bool = False


class Admission:
    """Memory goes first come, first served for each version, so that small requests cannot starve a large one.

    Queued work has lines of its own, which the puller bounds, and which move only while no other request waits.
    So has each tenant with reserved workers, which overflows to shared ones only while nobody else waits for them.

    In a flood, only the first new request of a line waits. Were it refused too, no large request would ever find room.
    """

    def __init__(self, router: Router, versions: Versions, max_wait_s: float, max_waiting: int) -> None:
        self._router = router
        self._versions = versions
        self._max_wait_s = max_wait_s
        self._max_waiting = max_waiting
        self._queues: dict[_Line, deque[_Waiter]] = defaultdict(deque)
        self._held = 0
        self._now_s = asyncio.get_running_loop().time
        self._floods: dict[tuple[str, str], Flood] = defaultdict(lambda: Flood(max_wait_s))  # by model and owner

    @property
    def waiting(self) -> int:
        return sum(len(queue) for line, queue in self._queues.items() if not line.background) + self._held

    def has_line(self, model: str) -> bool:
        """Whether anything waits for room, queued work included, but for those with workers of their own."""
        return any(queue and line.model == model and not line.owner for line, queue in self._queues.items())

    async def hold(self, model: str) -> None:
        """For a request that cannot even be tokenized yet: the gateway started while the only worker was swapping."""
        self._require_a_place("")
        self._held += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(HOLD_S):
                    while self._versions.changing_over(model):
                        await asyncio.sleep(_WAIT_SLICE_S)
        finally:
            self._held -= 1

    async def admit(self, demand: Demand) -> Route:
        """A resumed request has lost its worker. It goes first, and needs only a live worker, not room.

        One that was admitted before goes ahead of the new ones.
        """
        owner, resumed = demand.tenant if self._router.has_own(demand) else "", demand.resumed
        line = _Line(demand.background, demand.model, demand.version, owner)
        is_new, flood = demand.is_new, self._floods[demand.model, owner]
        if is_new:
            flood.arrive(self._now_s())
        goes_first = resumed or not (self._queues.get(line) or self._gives_way(line))
        if goes_first and (route := self._route(self._as_allowed(demand, line), line)):
            return route
        if is_new:
            self._drain_flood(demand, line)  # before the line can be found full
            self._require_a_place(owner)
        waiter, queue = _Waiter(demand, line, asyncio.Event(), self._now_s()), self._queues[line]
        place = 0 if resumed else sum(not each.demand.is_new for each in queue) if demand.admitted else len(queue)
        queue.insert(place, waiter)
        wait_s = RESUME_WAIT_S if resumed else BACKGROUND_WAIT_S if demand.background else self._max_wait_s
        self.offer_room()
        if is_new:
            self._drain_flood(demand, line)
        try:
            if resumed or demand.waits:
                await self._wait(waiter, wait_s)
        except asyncio.CancelledError:
            self._withdraw(waiter)
            raise
        if waiter.route:
            return waiter.route
        if waiter.turned_away:
            raise overloaded("requests arrive faster than they end")
        if waiter.granted.is_set():
            raise (
                unavailable(f"version {demand.version} was withdrawn mid-answer")
                if demand.answering
                else SupersededError
            )
        self._withdraw(waiter)
        if not (resumed or demand.waits):
            raise overloaded("no worker has room now")
        if self._router.can_serve(demand):
            if is_new:
                flood.turn_away(self._now_s())
            raise overloaded(f"no worker had room within {wait_s:g} s")
        raise unavailable(f"no worker could take the request within {wait_s:g} s")

    def offer_room(self) -> None:
        """Call it whenever load falls or the workers change."""
        for line, queue in sorted(self._queues.items()):
            if not queue:
                del self._queues[line]
            elif self._versions.superseded(line.model, line.version, line.owner):
                gone = self._versions.gone(line.model, line.version)
                for waiter in [waiter for waiter in queue if gone or not waiter.demand.answering]:
                    queue.remove(waiter)
                    waiter.granted.set()
            if self._gives_way(line):
                continue
            shortest_held, passed = math.inf, 0
            for waiter in list(queue):
                demand = self._as_allowed(waiter.demand, line)
                if demand.known_tokens >= shortest_held and not demand.resumed:
                    continue
                if route := self._route(demand, line):
                    queue.remove(waiter)
                    waiter.route = route
                    waiter.granted.set()
                    continue
                # One that waits for a worker to return or to catch up is not delayed by those that pass it.
                servable, passed = self._router.can_serve(demand), passed + 1
                if passed > _MAX_PASSED or (servable and not self._router.has_memory_for(demand)):
                    break
                if servable:
                    shortest_held = demand.known_tokens

    def _route(self, demand: Demand, line: _Line) -> Route | None:
        if demand.resumed or demand.background:
            return self._router.route(demand)
        flood, now_s = self._floods[line.model, line.owner], self._now_s()
        route = self._router.route(replace(demand, in_flood=True) if flood.is_on(now_s) else demand)
        if route and demand.is_new:
            flood.admit(now_s)
        return route

    def _drain_flood(self, newcomer: Demand, line: _Line) -> None:
        queue, flood, now_s = self._queues.get(line), self._floods[line.model, line.owner], self._now_s()
        if not queue:
            return
        if not self._router.can_serve(newcomer):
            flood.note_outage(now_s)
            return
        oldest = next((waiter for waiter in queue if waiter.demand.is_new), queue[0])
        flood.look(now_s, len(queue), now_s - oldest.since_s)
        while flood.is_on(now_s) and len(queue) > 1 and queue[-2].demand.is_new:
            waiter = queue.pop()
            waiter.turned_away = True
            waiter.granted.set()
            flood.turn_away(now_s)

    def _require_a_place(self, owner: str) -> None:
        queues = (queue for line, queue in self._queues.items() if line.owner == owner and not line.background)
        if (waiting := sum(map(len, queues)) + (0 if owner else self._held)) >= self._max_waiting:
            raise overloaded(f"{waiting} requests are already waiting")

    def _as_allowed(self, demand: Demand, line: _Line) -> Demand:
        if not line.owner or demand.resumed:
            return demand
        shared = line._replace(owner="")
        others_wait = self._queues.get(shared) or self._gives_way(shared)
        return replace(demand, own_only=True) if others_wait and self._router.has_own(demand) else demand

    def _gives_way(self, line: _Line) -> bool:
        return line.background and bool(self._queues.get(line._replace(background=False)))

    async def _wait(self, waiter: _Waiter, wait_s: float) -> None:
        """The time for which a rollout holds it comes on top."""
        demand, hold_s = waiter.demand, 0.0 if waiter.demand.answering else HOLD_S
        while not waiter.granted.is_set():
            if hold_s > 0 and self._versions.changing_over(demand.model, demand.tenant):
                slice_s = _WAIT_SLICE_S
                hold_s -= slice_s
            elif wait_s > 0:
                slice_s = min(wait_s, _WAIT_SLICE_S)
                wait_s -= slice_s
            else:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(slice_s):
                    await waiter.granted.wait()

    def _withdraw(self, waiter: _Waiter) -> None:
        if waiter.route:
            waiter.route.release()
        elif not waiter.granted.is_set():
            self._queues[waiter.line].remove(waiter)
        self.offer_room()
