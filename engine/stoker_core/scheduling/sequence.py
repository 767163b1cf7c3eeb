"""A request as the scheduler tracks it."""

from stoker_core.protocol import TRIAL_TOKENS, Finish, Output, Pull, Submit, Ticket
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.plan import Joined, Sampled, Work


class Sequence:
    """
    |---- KV written, or in a plan ----|---- pending ----|
    0                               computed           length

    `length` counts `token_ids`, and then the tokens that plans in flight will sample, if they may be planned on.
    """

    # Every step visits every sequence, so each is one small piece of memory, with what a step needs at its front.
    __slots__ = (  # noqa: RUF023
        "computed", "length", "fetching", "id", "has_joined", "plans_in_flight", "slot", "token_ids", "_most_tokens",
        "hand_off", "_alone", "ended", "request", "table",
        "arrival", "arrived_s", "queued_s", "pull", "ticket", "cached_tokens", "expected_tokens",
    )  # fmt: skip

    def __init__(self, request: Submit, cache: KvCache, arrival: int) -> None:
        self.request = request
        self.id = request.request_id
        self.arrival = arrival
        self.arrived_s = cache.now_s
        self.queued_s: float | None = None  # until it was first admitted
        self.pull: Pull | None = None
        self.hand_off = request.hand_off
        self.token_ids = list(request.token_ids)
        self.length = len(self.token_ids)
        self._most_tokens = request.prompt_length + request.max_tokens
        self._alone = request.alone
        self.table = BlockTable(cache, request.tenant, request.images)
        self.ticket: Ticket | None = request.ticket  # until it has been tried
        self.computed = 0
        self.cached_tokens: int | None = None  # as found when first admitted
        self.expected_tokens = 0  # in caches off the device, when it arrived
        self.slot = -1
        self.has_joined = False  # the runner knows its slot
        self.plans_in_flight = 0
        self.fetching = False
        self.ended = False

    @property
    def pending(self) -> int:
        return self.length - self.computed

    @property
    def is_new(self) -> bool:
        """A prompt that no worker has begun, so whatever it finds cached is a hit."""
        return self.cached_tokens is None and len(self.token_ids) == self.request.prompt_length and not self.ticket

    @property
    def on_trial(self) -> bool:
        return self._alone and len(self.token_ids) < len(self.request.token_ids) + TRIAL_TOKENS

    def joined(self) -> Joined:
        request, known = self.request, list(self.token_ids)
        return Joined(self.slot, request.sampling, known, request.prompt_length, request.stop_token_ids, self.id)

    def await_token(self) -> None:
        """Count on the one that the newest plan samples, unless nothing is to be computed from it here."""
        if self.length + 1 < self._most_tokens and not self.hand_off and not (self._alone and self.on_trial):
            self.length += 1

    def is_plain_stream(self, work: Work) -> bool:
        """Whether the row, just planned, only follows the request's own last token, and more are to be made here."""
        is_last = work.start + 1 == len(self.token_ids) > len(self.request.token_ids)
        return is_last and self.plans_in_flight == 1 and not (self.hand_off or self.on_trial)

    def reserve_draft(self, work: Work, wanted_tokens: int) -> int:
        """Take blocks for a draft after the row, if they are free. Returns how long it may be."""
        start, table = work.start, self.table
        count = min(wanted_tokens, self._most_tokens - self.length - 1, table.chunk_end(start) - self.length)
        if count <= 0 or not table.grow(self.length + count, start):
            return 0
        if more := table.take_unsent():
            work.new_blocks = [a + b for a, b in zip(work.new_blocks, more, strict=True)] if work.new_blocks else more
        return count

    def accept(self, sampled: Sampled, stays: bool) -> Output:
        """Append the sampled tokens, up to the one that ends the request."""
        request, token_ids, output = self.request, self.token_ids, Output(self.id, [])
        if len(token_ids) == len(request.token_ids):
            output.cached_tokens, output.queued_s, output.pull = self.cached_tokens or 0, self.queued_s, self.pull
        for token_id in sampled.token_ids:
            token_ids.append(token_id)
            output.token_ids.append(token_id)
            if token_id in request.stop_token_ids:
                output.finish = Finish.STOP
            elif len(token_ids) >= self._most_tokens:
                output.finish = Finish.LENGTH
            elif self.hand_off and not (self.plans_in_flight or stays):
                output.finish = Finish.HANDED_OFF
            else:
                continue
            break
        if len(token_ids) > self.length:
            self.length = len(token_ids)
        if len(output.token_ids) > 1:  # all but the last were a draft's, so their KV is written
            self.computed = len(token_ids) - 1
        if sampled.logprobs:
            output.logprobs = sampled.logprobs[: len(output.token_ids)]
        return output
