"""A request's workers, and its load on them as it advances."""

from stoker_gateway.routing.flood import Pace
from stoker_gateway.routing.load import Demand, WorkerLoad, is_short
from stoker_gateway.routing.policies import Choice


class _Share:
    """One request's part of one worker's load."""

    def __init__(self, worker: WorkerLoad, demand: Demand) -> None:
        self._worker = worker
        self._counts = worker.background if demand.background else worker
        self._held = (0, 0, 0, 0)
        self._pace = Pace() if demand.background else worker.pace  # queued streams give way, so they fill nothing
        self._streaming = False

    def stream(self, token_count: int, context_tokens: int, kv_tokens: int) -> None:
        self._pace.tokens += token_count
        if not self._streaming:
            self._streaming = True
            self._pace.streams += 1
        self.hold(0, context_tokens, kv_tokens)

    def hold(self, prefill_tokens: int, decode_tokens: int, kv_tokens: int) -> None:
        if self._streaming and not decode_tokens:
            self._streaming = False
            self._pace.streams -= 1
        counts, (old_prefill, old_backlog, old_decode, old_kv) = self._counts, self._held
        backlog_tokens = 0 if is_short(self._worker, prefill_tokens) else prefill_tokens
        counts.backlog_tokens += backlog_tokens - old_backlog
        counts.prefill_tokens += prefill_tokens - old_prefill
        counts.decode_tokens += decode_tokens - old_decode
        counts.kv_tokens += kv_tokens - old_kv
        counts.requests += bool(kv_tokens) - bool(old_kv)
        self._held = (prefill_tokens, backlog_tokens, decode_tokens, kv_tokens)


class Route:
    def __init__(self, demand: Demand, choice: Choice, decode: WorkerLoad) -> None:
        self.choice = choice  # of the worker that computes the prompt
        self.prefill = prefill = choice.quote.worker
        self.decode = decode
        self.demand = demand
        self._generated = 0
        self._on_prefill, self._on_decode = _Share(prefill, demand), _Share(decode, demand)
        self._computing = None if demand.background else prefill  # no request should count on a queued prompt
        if self._computing:
            prefill.prompts.append(demand.prompt)
        known, work = demand.known_tokens, round(choice.quote.work)
        if self.split:
            self._on_prefill.hold(work, 0, known)
        self._on_decode.hold(0 if self.split else work, known, demand.reserved_tokens)

    @property
    def split(self) -> bool:
        return self.prefill is not self.decode

    def advance(self, token_count: int) -> None:
        self._end_prompt()
        if self.split and not self._generated:
            self._on_prefill.hold(0, 0, self.demand.known_tokens)  # only the lease is left
        self._generated += token_count
        context = self.demand.known_tokens + self._generated
        self._on_decode.stream(token_count, context, max(context, self.demand.reserved_tokens))

    def move_to(self, worker: WorkerLoad) -> None:
        """The decode worker hands the stream on, as a prefill worker would. Any earlier hand-off has ended."""
        self.prefill, self._on_prefill = self.decode, self._on_decode
        self.decode, self._on_decode = worker, _Share(worker, self.demand)
        self.advance(0)

    def redirect(self, worker: WorkerLoad) -> None:
        """Hand off to another worker than the one that was chosen."""
        self._on_decode.hold(0, 0, 0)
        self.decode, self._on_decode = worker, _Share(worker, self.demand)
        self.advance(0)

    def handed_off(self) -> None:
        self._on_prefill.hold(0, 0, 0)

    def release(self) -> None:
        self._end_prompt()
        self._on_prefill.hold(0, 0, 0)
        self._on_decode.hold(0, 0, 0)

    def _end_prompt(self) -> None:
        if self._computing:
            self._computing.prompts.remove(self.demand.prompt)
            self._computing = None
