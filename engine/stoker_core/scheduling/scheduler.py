"""Decides what each step computes. It counts tokens, not phases: a prompt chunk and a decode are the same thing."""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice

from stoker_core.protocol import Output, Submit
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Cadence
from stoker_core.scheduling.fetch import Fetch, Restore, Stores
from stoker_core.scheduling.plan import AWAITED, Joined, Plan, StepResult, Work
from stoker_core.scheduling.prompt_share import is_due, share_out
from stoker_core.scheduling.sequence import Sequence

_QUEUE_LOOKAHEAD = 32  # how far a short prompt may be behind long ones and still pass them


@dataclass
class Counters:
    steps: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0  # of new prompts
    hit_tokens: int = 0  # of those, on the device
    preemptions: int = 0


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival


class Scheduler:
    """Streams first, then prompts as `prompt_share` divides them. When blocks run out, the newest request gives way.

    Several plans may be in flight. `update` must see them in order, and a sequence's blocks and slot are freed only
    when no plan uses them.
    """

    def __init__(
        self,
        cache: KvCache,
        max_running: int,
        on_finish: Callable[[Sequence, Output], None],
        stores: Stores | None = None,
        cadence: Cadence = ONE_AT_A_TIME,
    ) -> None:
        """`on_finish` sees a sequence's last output while its blocks are still held."""
        self._cadence = cadence
        self._block_size = cache.format.block_size
        self._in_flight: deque[Plan] = deque()
        self._cache = cache
        self._on_finish = on_finish
        self._stores = stores
        self._waiting: OrderedDict[str, Sequence] = OrderedDict()
        self._running: dict[str, Sequence] = {}  # oldest first
        self._suspects: dict[str, Sequence] = {}  # of those, the ones that were sent to run alone at first
        self._in_slot: dict[int, Sequence] = {}
        self._free_slots = list(reversed(range(max_running)))
        self._new_fetches: list[Fetch | Restore] = []
        self._resting: Sequence | None = None  # left out of this plan, so that it can be preempted before the next
        self._arrivals = count()
        self.counters = Counters()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def __contains__(self, request_id: object) -> bool:
        return request_id in self._running or request_id in self._waiting

    def tables(self) -> list[BlockTable]:
        """Of the sequences that run, or that a plan in flight still uses."""
        return [each.table for each in self._in_slot.values() if not each.ended or each.plans_in_flight]

    def add(self, request: Submit) -> None:
        sequence = self._waiting[request.request_id] = Sequence(request, self._cache, next(self._arrivals))
        if self._stores and not request.ticket:
            blocks = self._stores.expected_blocks(sequence.table.reusable_names(sequence.token_ids), request.peer)
            sequence.expected_tokens = blocks * self._cache.format.block_size

    def hand_off(self, request_id: str) -> None:
        if sequence := self._running.get(request_id) or self._waiting.get(request_id):
            sequence.hand_off = True

    def abort(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        if sequence := self._running.get(request_id):
            self._end(sequence)

    def take_fetches(self) -> list[Fetch | Restore]:
        """The fetches that `schedule` has opened. Their sequences wait until the caller ends them."""
        fetches, self._new_fetches = self._new_fetches, []
        return fetches

    def schedule(self, token_budget: int) -> Plan | None:
        plan, self._resting = Plan([], []), None
        if not (self._in_flight and self._has_trial()):  # a trial has the whole pipeline to itself
            self._fill(plan, token_budget)
        if not plan.work:
            return None
        self._in_flight.append(plan)
        return plan

    def update(self, plan: Plan, result: StepResult) -> list[Output]:
        self._in_flight.popleft()
        outputs, prefilled_tokens, generated_tokens = [], 0, 0
        for work in plan.work:
            sequence, start = self._in_slot[work.slot], work.start
            sequence.plans_in_flight -= 1
            end = start + len(work.token_ids)
            if start < sequence.request.prompt_length:
                prefilled_tokens += min(end, sequence.request.prompt_length) - start
            if end % self._block_size == 0 or end - start > 1 or work.new_blocks:
                # An awaited token is never learnt if its request was aborted meanwhile.
                sequence.table.publish(sequence.token_ids, min(end, len(sequence.token_ids)))
            if sequence.ended:
                self._vacate_if_unused(sequence)
            elif sampled := result.get(work.slot):
                outputs.append(output := sequence.accept(sampled))
                generated_tokens += len(output.token_ids)
                if output.finish:
                    self._on_finish(sequence, output)
                    self._end(sequence)
        self.counters.steps += 1
        self.counters.prefilled_tokens += prefilled_tokens
        self.counters.generated_tokens += generated_tokens
        return outputs

    def _fill(self, plan: Plan, token_budget: int) -> None:
        if self._plan_trial(plan, token_budget):
            return
        # Streams go before prompts, so that a long prompt slows them by one chunk at most.
        others, starved = self._plan_streams(plan, token_budget)
        token_budget -= len(plan.work)
        prompts = []
        for sequence in others:
            if sequence.pending > 1 and self._is_ready(sequence):
                if self._make_room(sequence):  # for its next chunk
                    prompts.append(sequence)
                else:
                    starved = True
        if not starved:
            self._admit_due(prompts, token_budget)
        for sequence, share in share_out([each for each in prompts if not each.on_trial], token_budget).items():
            self._plan_tokens(plan, sequence, share)
        if not plan.work and not self._in_flight:
            self._plan_trial(plan, token_budget)

    def _plan_streams(self, plan: Plan, token_budget: int) -> tuple[list[Sequence], bool]:
        """Gives the sequences that are no streams, and whether a stream lacked blocks.

        This runs for every token that a worker makes, so the usual case takes no call that it can do without.
        """
        running, work, plans_ahead = self._running, plan.work, self._cadence.plans_ahead
        most_streams = min(token_budget, self._cadence.streams_per_plan(running.values()))
        others, starved, resting = [], False, None
        for sequence in list(running.values()):
            start = sequence.computed
            if sequence.length - start != 1:
                others.append(sequence)
            elif len(work) == most_streams or sequence.fetching or sequence.id not in running or sequence is resting:
                continue
            elif sequence.has_joined and start % self._block_size:  # the runner knows the block of the token before
                sequence.computed += 1
                sequence.plans_in_flight += 1
                work.append(Work(sequence.slot, start, sequence.token_ids[start:] or [AWAITED], None, True))
                if plans_ahead:
                    sequence.await_token()
            elif self._make_room(sequence):
                self._plan_tokens(plan, sequence, 1)
            else:
                starved, resting = True, self._resting
        return others, starved

    def _is_ready(self, sequence: Sequence) -> bool:
        return not sequence.fetching and sequence.id in self._running and sequence is not self._resting

    def _has_trial(self) -> bool:
        if self._in_flight[-1].trial_of:
            return True
        return any(each.on_trial and not each.fetching for each in self._suspects.values())

    def _plan_trial(self, plan: Plan, token_budget: int) -> bool:
        for sequence in list(self._suspects.values()):
            if sequence.on_trial and self._is_ready(sequence) and sequence.pending and self._make_room(sequence):
                self._plan_tokens(plan, sequence, token_budget)
                plan.trial_of = sequence.id
                return True
        return False

    def _admit_due(self, prompts: list[Sequence], token_budget: int) -> None:
        """Adds to `prompts`. It stops at one that lacks blocks, or smaller ones would take them for ever."""
        if not self._waiting or not self._free_slots:
            return
        # Only the oldest prompt is sure of its share, so only it is worth waiting for.
        ahead = [*(each for each in self._running.values() if each.fetching), *sorted(prompts, key=_arrival)[:1]]
        on_their_way = {each.table.name_at(each.computed) for each in ahead}
        for sequence in list(islice(self._waiting.values(), _QUEUE_LOOKAHEAD + len(self._free_slots))):
            if not self._free_slots:
                return
            if not sequence.ticket:
                cached = sequence.table.likely_cached_tokens(sequence.token_ids)
                if (needed := sequence.table.name_at(cached)) and needed in on_their_way:
                    continue  # a whole burst has its prefix fetched or computed once
                uncached_tokens = len(sequence.token_ids) - max(cached, sequence.expected_tokens)
                if not is_due(sequence, uncached_tokens, prompts, token_budget):
                    continue
            if not self._admit(sequence):
                return
            if sequence.fetching:
                on_their_way.add(sequence.table.name_at(sequence.computed))
            else:
                prompts.append(sequence)

    def _admit(self, sequence: Sequence) -> bool:
        # A spare block for each running sequence keeps a newcomer from being preempted as soon as it has started.
        cached = sequence.table.claim(sequence.token_ids, spare_blocks=len(self._running))
        if cached is None:
            return False
        self._running[sequence.id] = self._waiting.pop(sequence.id)
        if sequence.request.alone:
            self._suspects[sequence.id] = sequence
        sequence.slot = self._free_slots.pop()
        self._in_slot[sequence.slot] = sequence
        sequence.computed = cached
        sequence.has_joined = False
        if is_new := sequence.is_new:
            self.counters.prompt_tokens += len(sequence.token_ids)
            self.counters.hit_tokens += cached
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached if is_new else 0
            sequence.queued_s = self._cache.now_s - sequence.arrived_s
        self._open_fetch(sequence, is_new=is_new)
        return True

    def _open_fetch(self, sequence: Sequence, *, is_new: bool) -> None:
        kv_format, (ticket, sequence.ticket) = self._cache.format, (sequence.ticket, None)
        if ticket and ticket.token_count > sequence.computed:
            self._new_fetches.append(Fetch(sequence, ticket, kv_format))
        elif self._stores:
            names, index = sequence.table.reusable_names(sequence.token_ids), sequence.computed // kv_format.block_size
            if self._stores.may_have(names, index, sequence.request.peer):
                self._new_fetches.append(Restore(sequence, kv_format, is_hit=is_new))

    def _plan_tokens(self, plan: Plan, sequence: Sequence, token_budget: int) -> None:
        request, table = sequence.request, sequence.table
        if not sequence.has_joined:
            known = list(sequence.token_ids)
            plan.joined.append(Joined(sequence.slot, request.sampling, known, request.prompt_length, request.images))
            sequence.has_joined = True
        start = sequence.computed
        length = min(sequence.pending, token_budget, table.chunk_end(start) - start)
        sequence.computed += length
        sequence.plans_in_flight += 1
        token_ids = sequence.token_ids[start : start + length] or [AWAITED]
        plan.work.append(Work(sequence.slot, start, token_ids, table.take_unsent(), samples=not sequence.pending))
        if not sequence.pending and self._cadence.plans_ahead:
            sequence.await_token()

    def _make_room(self, sequence: Sequence) -> bool:
        """With no younger sequence to preempt, or no need to, it sits this step out and keeps what it has."""
        while not sequence.table.grow(sequence.length, sequence.computed):
            victim = self._victim_for(sequence)
            if victim is None or self._cache.frees_blocks_soon:
                return False
            if victim.plans_in_flight:
                self._resting = victim
                return False
            self._stop_running(victim)
            self._waiting[victim.id] = victim
            self._waiting.move_to_end(victim.id, last=False)
            self.counters.preemptions += 1
        return True

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """The youngest after it. Only a stream may stop one that is under way."""
        for other in reversed(self._running.values()):
            if other is sequence:
                break
            if not other.fetching and (sequence.pending == 1 or not other.plans_in_flight):
                return other
        return None

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._stop_running(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        del self._running[sequence.id]
        self._suspects.pop(sequence.id, None)
        self._vacate_if_unused(sequence)

    def _vacate_if_unused(self, sequence: Sequence) -> None:
        if not sequence.plans_in_flight:
            sequence.table.release()
            del self._in_slot[sequence.slot]
            self._free_slots.append(sequence.slot)
