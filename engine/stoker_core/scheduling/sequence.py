"""A request as the scheduler tracks it."""

from stoker_core.protocol import TRIAL_TOKENS, Finish, Output, Pull, Submit, Ticket
from stoker_core.scheduling.block_table import BlockTable
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.plan import Sampled


class Sequence:
    """
    token_ids  |---- KV written, or in a plan ----|---- pending ----|
               0                               computed        len(token_ids)
    """

    def __init__(self, request: Submit, cache: KvCache, arrival: int) -> None:
        self.request = request
        self.arrival = arrival
        self.arrived_s = cache.now_s
        self.queued_s: float | None = None  # until it was first admitted
        self.pull: Pull | None = None
        self.hand_off = request.hand_off
        self.token_ids = list(request.token_ids)
        self.table = BlockTable(cache, request.tenant)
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
    def id(self) -> str:
        return self.request.request_id

    @property
    def pending(self) -> int:
        return len(self.token_ids) - self.computed

    @property
    def is_new(self) -> bool:
        """A prompt that no worker has begun, so whatever it finds cached is a hit."""
        return self.cached_tokens is None and len(self.token_ids) == self.request.prompt_length and not self.ticket

    @property
    def on_trial(self) -> bool:
        return self.request.alone and len(self.token_ids) < len(self.request.token_ids) + TRIAL_TOKENS

    def accept(self, sampled: Sampled) -> Output:
        """Append the sampled tokens, up to the one that ends the request."""
        output = Output(self.id, [])
        if len(self.token_ids) == len(self.request.token_ids):
            output.cached_tokens, output.queued_s, output.pull = self.cached_tokens or 0, self.queued_s, self.pull
        for token_id in sampled.token_ids:
            self.token_ids.append(token_id)
            output.token_ids.append(token_id)
            output.finish = self._finish_after(token_id)
            if output.finish:
                break
        if sampled.logprobs:
            output.logprobs = sampled.logprobs[: len(output.token_ids)]
        return output

    def _finish_after(self, token_id: int) -> Finish | None:
        request = self.request
        if token_id in request.stop_token_ids:
            return Finish.STOP
        if len(self.token_ids) - request.prompt_length >= request.max_tokens:
            return Finish.LENGTH
        return Finish.HANDED_OFF if self.hand_off else None
