"""What a request would cost on each worker, in tokens of prompt computing."""

import hashlib
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Peer
from stoker_fleet.routes import Bid
from stoker_gateway.routing.index import Reach, common_blocks
from stoker_gateway.routing.load import BackgroundCounts, Demand, WorkerLoad
from stoker_gateway.routing.popularity import Popularity

# What a token costs beside computing it. A pull is priced well above its time, since it also takes the holder's
# bandwidth, and leaves a second copy that crowds out other prefixes.
HOST_COST = 0.02
DISK_COST = 0.1
PEER_COST = 0.5
FAR_PEER_COST = 0.875  # in another zone
HAND_OFF_COST = 0.125
LEAVE_ZONE_COST = 0.5  # to a decode worker, for each token that is cached only in other zones than its own
CONTEXT_COST = 0.125  # a token of a stream's context is read again at each step
SESSION_CREDIT = 0.125  # of the prompt's length: as much as one more stream like it


class Quote(NamedTuple):
    worker: WorkerLoad
    cost: float  # all that follows, less the credit, and raised while the worker ramps up
    load: float
    work: float  # to get the prompt's KV onto its device
    credit: float
    reach: Reach
    holder: WorkerLoad | None  # the other worker that has the most of the prompt
    holder_tokens: int
    holder_soon_tokens: int  # with what the holder is still computing

    @property
    def held_tokens(self) -> int:
        return max(self.reach.disk, self.holder_tokens)

    @property
    def peer(self) -> Peer | None:
        """Given even where the worker has as much itself, since it may evict that before the request's turn."""
        if self.holder and self.holder.offer.kv_address and self.holder_soon_tokens >= self.reach.device:
            return Peer(self.holder.id, *self.holder.offer.kv_address, self.holder_soon_tokens)
        return None

    def as_bid(self) -> Bid:
        device, host, disk = self.reach
        pulled = 0 if self.worker.offer.external else self.held_tokens - disk
        peer = self.holder.id if self.holder and pulled else None
        return Bid(self.worker.id, round(self.cost), round(self.load), device, host - device, disk - host, pulled, peer)


class Survey:
    """One look at where a request's prompt is cached."""

    def __init__(self, demand: Demand, workers: Sequence[WorkerLoad], popularity: Popularity, now_s: float) -> None:
        """`workers` are all that run its version and answer, whether or not they can take it."""
        self._demand = demand
        self._now_s = now_s
        self._reach: dict[WorkerLoad, Reach] = {}
        self._soon: dict[WorkerLoad, int] = {}  # the tokens that it will hold once its prompts in flight are computed
        self._holders: dict[KvFormat, list[WorkerLoad]] = {}  # the best two
        self._zone_holders: dict[tuple[KvFormat, str], list[WorkerLoad]] = {}  # likewise
        self._shared_tokens: dict[KvFormat, int] = {}
        self.zoned = len({worker.zone for worker in workers}) > 1
        alike: dict[KvFormat, list[WorkerLoad]] = {}
        for worker in workers:
            alike.setdefault(worker.offer.kv_format, []).append(worker)
        for kv_format, group in alike.items():
            keys = demand.prompt.under(kv_format)
            for worker in group:
                reach = self._reach[worker] = worker.index.reach(keys, kv_format.block_size)
                blocks = max((common_blocks(keys, each.under(kv_format)) for each in worker.prompts), default=0)
                self._soon[worker] = max(reach.disk, blocks * kv_format.block_size)
            self._holders[kv_format] = heapq.nlargest(2, filter(self._soon.get, group), self._merit_as_holder)
            self._shared_tokens[kv_format] = popularity.shared_tokens(keys)
            if self.zoned:
                for worker in sorted(filter(self._soon.get, group), key=self._merit_as_holder, reverse=True):
                    if len(best := self._zone_holders.setdefault((kv_format, worker.zone), [])) < 2:
                        best.append(worker)

    def to_prefill(self, workers: Sequence[WorkerLoad]) -> list[Quote]:
        return self._quotes(workers, lambda worker: worker.prefill_tokens, self._work_to_prefill)

    def to_do_both(self, workers: Sequence[WorkerLoad]) -> list[Quote]:
        return self._quotes(workers, _whole_load, self._work_to_prefill)

    def to_take_over(self, workers: Sequence[WorkerLoad]) -> list[Quote]:
        return self._quotes(workers, _whole_load, self._work_to_take_over)

    def _quotes(
        self,
        workers: Sequence[WorkerLoad],
        load_of: Callable[[WorkerLoad | BackgroundCounts], float],
        work_of: Callable[[WorkerLoad, WorkerLoad | None, int], float],
    ) -> list[Quote]:
        known, home, quotes = self._demand.known_tokens, self._home(workers), []
        for worker in workers:
            kv_format, reach = worker.offer.kv_format, self._reach[worker]
            holder = next((other for other in self._holders[kv_format] if other is not worker), None)
            if holder and holder.zone != worker.zone:
                holder = self._nearer_if_as_good(worker, holder)
            holder_tokens, holder_soon = (self._reach[holder].disk, self._soon[holder]) if holder else (0, 0)
            load, work = load_of(worker), work_of(worker, holder, self._shared_tokens[kv_format])
            if worker.offer.external:
                load += worker.turnover.wait_tokens(worker.requests, worker.offer.max_running)
            load += load_of(worker.background) if self._demand.background else 0
            credit = known * SESSION_CREDIT if worker is home else 0.0
            # The prompt's own weight stays whole, so that a worker which ramps up is dearer even when all are idle.
            cost = (load + work + known * CONTEXT_COST) / worker.share(self._now_s) - credit
            quotes.append(Quote(worker, cost, load, work, credit, reach, holder, holder_tokens, holder_soon))
        return quotes

    def _merit_as_holder(self, worker: WorkerLoad) -> tuple[int, ...]:
        reach = self._reach[worker]
        return reach.disk, self._soon[worker], reach.host, reach.device, -worker.requests

    def _nearer_if_as_good(self, worker: WorkerLoad, far: WorkerLoad) -> WorkerLoad:
        near = self._zone_holders.get((worker.offer.kv_format, worker.zone), ())
        return min(
            (*(other for other in near if other is not worker), far),
            key=lambda holder: self._work_to_prefill(worker, holder, 0),
        )

    def _work_to_prefill(self, worker: WorkerLoad, holder: WorkerLoad | None, shared_tokens: int) -> float:
        """What it is computing for another request is free here, since that is counted in its load."""
        (device, host, disk), soon = self._reach[worker], self._soon[worker]
        if worker.offer.external:  # it pulls from no peer
            return self._demand.known_tokens - max(soon, shared_tokens)
        held = max(soon, self._reach[holder].disk) if holder else soon
        peer_cost = FAR_PEER_COST if holder and holder.zone != worker.zone else PEER_COST
        stages = ((device, 0.0), (host, HOST_COST), (disk, DISK_COST), (soon, 0.0), (held, peer_cost))
        return _price(stages, shared_tokens) + self._demand.known_tokens - held

    def _work_to_take_over(self, worker: WorkerLoad, holder: WorkerLoad | None, shared_tokens: int) -> float:
        reach = self._reach[worker]
        stages = ((reach.device, 0.0), (reach.host, HOST_COST), (self._demand.known_tokens, HAND_OFF_COST))
        work = _price(stages, shared_tokens)
        if holder and holder.zone != worker.zone:  # its choice settles the zone in which the prompt is computed
            near = self._zone_holders.get((worker.offer.kv_format, worker.zone), ())
            at_hand = max([shared_tokens, *(self._soon[each] for each in near)])
            work += max(0, self._soon[holder] - at_hand) * LEAVE_ZONE_COST
        return work

    def _home(self, workers: Sequence[WorkerLoad]) -> WorkerLoad | None:
        """By rendezvous hashing, so that every gateway prefers the same worker."""
        if (session := self._demand.session) is None:
            return None
        return min(workers, key=lambda worker: hashlib.blake2b(session + worker.id.encode()).digest(), default=None)


def _price(stages: Sequence[tuple[int, float]], shared_tokens: int) -> float:
    """Each stage is where a run of tokens ends, and what each costs.

    A shared prefix moves for nothing: many requests will use the copy, and charging one would keep all on one worker.
    """
    total, start = 0.0, shared_tokens
    for end, cost in stages:
        if end > start:
            total, start = total + (end - start) * cost, end
    return total


def _whole_load(worker: WorkerLoad | BackgroundCounts) -> float:
    return worker.prefill_tokens + worker.decode_tokens * CONTEXT_COST
