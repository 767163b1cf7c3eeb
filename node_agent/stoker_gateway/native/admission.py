"""The bounded wait for room."""

import asyncio
import math
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass

from stoker_gateway.backend import RequestError
from stoker_gateway.routing import Demand, Route, Router

RESUME_WAIT_S = 60.0  # long enough for a fleet's only worker to be restarted
RETRY_AFTER_S = 1
_MAX_PASSED = 8  # bounds the routing work of one look at the queue
_RETRY_AFTER_OUTAGE_S = 5


def overloaded(detail: str) -> RequestError:
    return RequestError(429, f"The fleet is at capacity: {detail}.", code="overloaded", retry_after_s=RETRY_AFTER_S)


def unavailable(detail: str) -> RequestError:
    message = f"The model is unavailable: {detail}."
    return RequestError(503, message, code="model_unavailable", retry_after_s=_RETRY_AFTER_OUTAGE_S)


@dataclass(eq=False)
class _Waiter:
    demand: Demand
    granted: asyncio.Event
    route: Route | None = None


class Admission:
    """Memory goes first come, first served for each model, so that small requests cannot starve a large one."""

    def __init__(self, router: Router, max_wait_s: float, max_waiting: int) -> None:
        self._router = router
        self._max_wait_s = max_wait_s
        self._max_waiting = max_waiting
        self._queues: dict[str, deque[_Waiter]] = defaultdict(deque)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    async def admit(self, demand: Demand) -> Route:
        """A resumed request has lost its worker. It goes first, and needs only a live worker, not room."""
        queue, resumed = self._queues[demand.model], demand.resumed
        if (resumed or not queue) and (route := self._router.route(demand)):
            return route
        if not resumed and self.waiting >= self._max_waiting:
            raise overloaded(f"{self.waiting} requests are already waiting")
        waiter = _Waiter(demand, asyncio.Event())
        queue.insert(0 if resumed else len(queue), waiter)
        wait_s = RESUME_WAIT_S if resumed else self._max_wait_s
        self.offer_room()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await waiter.granted.wait()
        except asyncio.CancelledError:
            self._withdraw(waiter)
            raise
        if waiter.route:
            return waiter.route
        self._withdraw(waiter)
        if self._router.can_serve(demand):
            raise overloaded(f"no worker had room within {wait_s:g} s")
        raise unavailable(f"no worker could take the request within {wait_s:g} s")

    def offer_room(self) -> None:
        """Call it whenever load falls or the workers change."""
        for queue in self._queues.values():
            shortest_held, passed = math.inf, 0
            for waiter in list(queue):
                demand = waiter.demand
                if demand.known_tokens >= shortest_held and not demand.resumed:
                    continue
                if route := self._router.route(demand):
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

    def _withdraw(self, waiter: _Waiter) -> None:
        if waiter.route:
            waiter.route.release()
        else:
            self._queues[waiter.demand.model].remove(waiter)
        self.offer_room()
