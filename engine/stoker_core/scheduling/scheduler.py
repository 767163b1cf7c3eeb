"""Decides what each step computes. It counts tokens, not phases: a prompt chunk and a decode are the same thing."""

from collections import deque
from collections.abc import Callable
from itertools import count, islice

from stoker_core.images import images_within
from stoker_core.protocol import Output, Submit
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Cadence
from stoker_core.scheduling.fetch import Fetch, Restore, Stores
from stoker_core.scheduling.lanes import SHORT_STEPS, Counters, Lane, Leftovers
from stoker_core.scheduling.lookahead import Lookahead, offer_leftovers
from stoker_core.scheduling.plan import AWAITED, Plan, StepResult, Work
from stoker_core.scheduling.prompt_share import is_due, share_out
from stoker_core.scheduling.sequence import Sequence

_QUEUE_LOOKAHEAD = 32  # how far a short prompt may be behind long ones and still pass them


def _arrival(sequence: Sequence) -> int:
    return sequence.arrival


class Scheduler:
    """Streams first, then prompts as `prompt_share` divides them. When blocks run out, the newest request gives way.

    That holds within each lane. The background one is planned last, and gives up slots and blocks before the other.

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
        leftovers: Leftovers = SHORT_STEPS,
        lookahead: Lookahead | None = None,
    ) -> None:
        """`on_finish` sees a sequence's last output while its blocks are still held."""
        assert not (lookahead and cadence.plans_ahead), "a draft follows a token that is known"
        self._cadence = cadence
        self._lookahead, self._max_running = lookahead, max_running
        self._leftovers = leftovers
        self._block_size = cache.format.block_size
        self._in_flight: deque[Plan] = deque()
        self._cache = cache
        self._on_finish = on_finish
        self._stores = stores
        self.foreground, self.background = Lane(), Lane()  # for others to read only
        self._quiet_since_s: float | None = None  # the last foreground work, or the first call of `schedule`
        self._suspects: dict[str, Sequence] = {}  # of those running, the ones that were sent to run alone at first
        self._in_slot: dict[int, Sequence] = {}
        self._free_slots = list(reversed(range(max_running)))
        self._new_fetches: list[Fetch | Restore] = []
        self._resting: Sequence | None = None  # left out of this plan, so that it can be preempted before the next
        self._arrivals = count()

    @property
    def counters(self) -> Counters:
        return self.foreground.counters + self.background.counters

    @property
    def running(self) -> int:
        return len(self.foreground.running) + len(self.background.running)

    @property
    def queued(self) -> int:
        return len(self.foreground.waiting) + len(self.background.waiting)

    def __contains__(self, request_id: object) -> bool:
        return isinstance(request_id, str) and self._find(request_id) is not None

    def lane_of(self, request: Submit) -> Lane:
        return self.background if request.background else self.foreground

    def tables(self) -> list[BlockTable]:
        """Of the sequences that run, or that a plan in flight still uses."""
        return [each.table for each in self._in_slot.values() if not each.ended or each.plans_in_flight]

    def add(self, request: Submit) -> None:
        sequence = Sequence(request, self._cache, next(self._arrivals))
        self.lane_of(request).waiting[sequence.id] = sequence
        if self._stores and not request.ticket:
            blocks = self._stores.expected_blocks(sequence.table.reusable_names(sequence.token_ids), request.peer)
            sequence.expected_tokens = blocks * self._cache.format.block_size

    def hand_off(self, request_id: str) -> None:
        if sequence := self._find(request_id):
            sequence.hand_off = True

    def abort(self, request_id: str) -> None:
        for lane in (self.foreground, self.background):
            lane.waiting.pop(request_id, None)
            if sequence := lane.running.get(request_id):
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
        outputs, cut = list[Output](), len(plan.work) - plan.background_rows
        self._book(plan.work[:cut], result, outputs, self.foreground.counters)
        if plan.background_rows:
            self._book(plan.work[cut:], result, outputs, self.background.counters)
        (self.foreground if cut else self.background).counters.steps += 1
        return outputs

    def _book(self, rows: list[Work], result: StepResult, outputs: list[Output], counters: Counters) -> None:
        prefilled_tokens, generated_tokens = 0, 0
        for work in rows:
            sequence, start = self._in_slot[work.slot], work.start
            sequence.plans_in_flight -= 1
            end = start + len(work.token_ids) - work.drafted
            if start < sequence.request.prompt_length:
                prefilled_tokens += min(end, sequence.request.prompt_length) - start
            if end % self._block_size == 0 or end - start > 1 or work.new_blocks:
                # An awaited token is never learnt if its request was aborted meanwhile.
                sequence.table.publish(sequence.token_ids, min(end, len(sequence.token_ids)))
            if sequence.ended:
                self._vacate_if_unused(sequence)
            elif sampled := result.get(work.slot):
                outputs.append(output := sequence.accept(sampled, work.stays))
                generated_tokens += len(output.token_ids)
                if self._lookahead:  # only now is it known how much of a draft's KV stays
                    sequence.table.publish(sequence.token_ids, sequence.computed)
                if output.finish:
                    self._on_finish(sequence, output)
                    self._end(sequence)
        counters.prefilled_tokens += prefilled_tokens
        counters.generated_tokens += generated_tokens

    def _find(self, request_id: str) -> Sequence | None:
        return self.foreground.find(request_id) or self.background.find(request_id)

    def _fill(self, plan: Plan, token_budget: int) -> None:
        foreground, background, now_s = self.foreground, self.background, self._cache.now_s
        if self._quiet_since_s is None or foreground.running or foreground.waiting:
            self._quiet_since_s = now_s
        if self._plan_trial(plan, token_budget):
            return
        if self._fill_lane(plan, foreground, token_budget) and (background.running or background.waiting):
            rows, quiet_s = len(plan.work), now_s - self._quiet_since_s
            self._fill_lane(plan, background, leftover_tokens := self._leftovers.tokens(token_budget, rows, quiet_s))
            plan.background_rows = len(plan.work) - rows
            if plan.work and not rows:
                token_budget = leftover_tokens
        if not plan.work and not self._in_flight:
            self._plan_trial(plan, token_budget)
        elif self._lookahead:
            offer_leftovers(self._lookahead, plan, self._in_slot, token_budget, self._max_running)

    def _fill_lane(self, plan: Plan, lane: Lane, token_budget: int) -> bool:
        """Returns whether the lane wants nothing more: it has no prompt to compute, and nothing that waits for room."""
        # Streams go before prompts, so that a long prompt slows them by one chunk at most.
        earlier_rows = len(plan.work)
        others, starved = self._plan_streams(plan, lane, token_budget)
        token_budget -= len(plan.work) - earlier_rows
        prompts = []
        for sequence in others:
            if sequence.pending > 1 and self._is_ready(sequence):
                if self._make_room(sequence):  # for its next chunk
                    prompts.append(sequence)
                else:
                    starved = True
        if not starved:
            self._admit_due(lane, prompts, token_budget)
        for sequence, share in share_out([each for each in prompts if not each.on_trial], token_budget).items():
            self._plan_tokens(plan, sequence, share)
        return not (prompts or starved or lane.waiting)

    def _plan_streams(self, plan: Plan, lane: Lane, token_budget: int) -> tuple[list[Sequence], bool]:
        """Gives the sequences that are no streams, and whether a stream lacked blocks.

        This runs for every token that a worker makes, so the usual case takes no call that it can do without.
        """
        running, work, plans_ahead = lane.running, plan.work, self._cadence.plans_ahead
        most_rows = len(work) + min(token_budget, self._cadence.streams_per_plan(running.values()))
        others, starved, resting = [], False, None
        for sequence in list(running.values()):
            start = sequence.computed
            if sequence.length - start != 1:
                others.append(sequence)
            elif len(work) == most_rows or sequence.fetching or sequence.id not in running or sequence is resting:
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
        running = self.lane_of(sequence.request).running
        return not sequence.fetching and sequence.id in running and sequence is not self._resting

    def _has_trial(self) -> bool:
        if self._in_flight[-1].trial_of:
            return True
        return any(each.on_trial and not each.fetching for each in self._suspects.values())

    def _plan_trial(self, plan: Plan, token_budget: int) -> bool:
        for sequence in list(self._suspects.values()):
            if sequence.on_trial and self._is_ready(sequence) and sequence.pending and self._make_room(sequence):
                self._plan_tokens(plan, sequence, token_budget)
                plan.trial_of, plan.background_rows = sequence.id, int(sequence.request.background)
                return True
        return False

    def _admit_due(self, lane: Lane, prompts: list[Sequence], token_budget: int) -> None:
        """Adds to `prompts`. It stops at one that lacks blocks, or smaller ones would take them for ever."""
        if not lane.waiting or not (slots := len(self._free_slots) + len(self._running_below(lane))):
            return
        # Only the oldest prompt is sure of its share, so only it is worth waiting for.
        ahead = [*(each for each in lane.running.values() if each.fetching), *sorted(prompts, key=_arrival)[:1]]
        on_their_way = {each.table.name_at(each.computed) for each in ahead}
        for sequence in list(islice(lane.waiting.values(), _QUEUE_LOOKAHEAD + slots)):
            if not self._free_slots and not self._running_below(lane):
                return
            if not sequence.ticket:
                cached = sequence.table.likely_cached_tokens(sequence.token_ids)
                if (needed := sequence.table.name_at(cached)) and needed in on_their_way:
                    continue  # a whole burst has its prefix fetched or computed once
                uncached_tokens = len(sequence.token_ids) - max(cached, sequence.expected_tokens)
                if not is_due(sequence, uncached_tokens, prompts, token_budget):
                    continue
            if not self._admit(lane, sequence):
                return
            if sequence.fetching:
                on_their_way.add(sequence.table.name_at(sequence.computed))
            else:
                prompts.append(sequence)

    def _running_below(self, lane: Lane) -> dict[str, Sequence]:
        return self.background.running if lane is self.foreground else {}

    def _claim(self, lane: Lane, sequence: Sequence) -> int | None:
        """Makes sure of a slot and takes blocks, from the lane below if it must. Returns the tokens found cached."""
        below = self._running_below(lane)
        # A spare block for each running sequence keeps a newcomer from being preempted as soon as it has started.
        spare_blocks = self.running - len(below)
        while not self._free_slots or (cached := sequence.table.claim(sequence.token_ids, spare_blocks)) is None:
            # With no victim yet, the lane below gets no new plans while this one waits, so there will be one.
            idle = (each for each in reversed(below.values()) if not each.fetching and not each.plans_in_flight)
            if (self._free_slots and self._cache.frees_blocks_soon) or (victim := next(idle, None)) is None:
                return None
            self._preempt(victim)
        return cached

    def _admit(self, lane: Lane, sequence: Sequence) -> bool:
        if (cached := self._claim(lane, sequence)) is None:
            return False
        lane.running[sequence.id] = lane.waiting.pop(sequence.id)
        if sequence.request.alone:
            self._suspects[sequence.id] = sequence
        sequence.slot = self._free_slots.pop()
        self._in_slot[sequence.slot] = sequence
        sequence.computed = cached
        sequence.has_joined = False
        if is_new := sequence.is_new:
            lane.counters.prompt_tokens += len(sequence.token_ids)
            lane.counters.hit_tokens += cached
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
        table = sequence.table
        if not sequence.has_joined:
            plan.joined.append(sequence.joined())
            sequence.has_joined = True
        start = sequence.computed
        length = min(sequence.pending, token_budget, table.chunk_end(start) - start)
        sequence.computed += length
        sequence.plans_in_flight += 1
        token_ids = sequence.token_ids[start : start + length] or [AWAITED]
        images = images_within(sequence.request.images, start, start + length) if sequence.request.images else ()
        plan.work.append(Work(sequence.slot, start, token_ids, table.take_unsent(), not sequence.pending, images))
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
            self._preempt(victim)
        return True

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """Any of the lane below, or else the youngest after it. Only a stream may stop a peer that is under way."""
        lane = self.lane_of(sequence.request)
        if below := self._running_below(lane):
            return next((other for other in reversed(below.values()) if not other.fetching), None)
        for other in reversed(lane.running.values()):
            if other is sequence:
                break
            if not other.fetching and (sequence.pending == 1 or not other.plans_in_flight):
                return other
        return None

    def _preempt(self, victim: Sequence) -> None:
        lane = self.lane_of(victim.request)
        self._stop_running(victim)
        lane.waiting[victim.id] = victim
        lane.waiting.move_to_end(victim.id, last=False)
        lane.counters.preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._stop_running(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        del self.lane_of(sequence.request).running[sequence.id]
        self._suspects.pop(sequence.id, None)
        self._vacate_if_unused(sequence)

    def _vacate_if_unused(self, sequence: Sequence) -> None:
        if not sequence.plans_in_flight:
            sequence.table.release()
            del self._in_slot[sequence.slot]
            self._free_slots.append(sequence.slot)
