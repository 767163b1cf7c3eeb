"""Inter-token latency, from the batch at which a pool's streams end as fast as they arrive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from stoker_fleet.planning.drafts import Drafts
from stoker_fleet.planning.hardware import Hardware
from stoker_fleet.planning.workload import Workload

_TAIL = 0.1
_NORMAL = NormalDist()
_P90_DEVIATIONS = _NORMAL.inv_cdf(1 - _TAIL)
_HALVINGS = 24
_SAMPLED_PROMPTS = 64
_MOST_PROMPT_SHARE = 0.98  # a step always leaves its streams their token
_OWN_ROWS = 1.5  # of a stream's share, not for drafts: its token, and what rounding down loses on average


class Decoders:
    """Like workers that hold streams, and take `prompts_per_s` each."""

    def __init__(
        self, hardware: Hardware, workers: int, step_tokens: int, prompts_per_s: float, load: Workload
    ) -> None:
        cost, capacity = hardware.cost, hardware.capacity
        self.hardware, self.workers, self.step_tokens, self.prompts_per_s = (
            hardware,
            workers,
            step_tokens,
            prompts_per_s,
        )
        self.stream_s = cost.stream_s + cost.stream_context_token_s * load.context_tokens
        self.prompt_s = cost.prompt_token_s * load.uncached_tokens + cost.prompt_pair_s * load.prompt_pairs
        self.prompt_share = min(_MOST_PROMPT_SHARE, prompts_per_s * self.prompt_s)
        held_tokens = max(load.context_tokens, load.prompt_tokens + load.output_tokens / 2)
        self.most_streams = max(1.0, min(capacity.max_running, capacity.kv_tokens / held_tokens))
        self._rows = min(step_tokens, capacity.max_running)  # of a step, for its streams and their drafts
        # More streams than these would crowd out drafts that are worth more.
        lengths = range(1, len(hardware.drafts.drafted) + 1)
        batches = [self.most_streams, *(self._batch(self._rows / (length + _OWN_ROWS)) for length in lengths)]
        self.best_streams = max(batches, key=lambda streams: streams / self.token_s(streams))

    def drafts(self, streams: float) -> Drafts:
        """They take the rows that the streams leave, so a full batch has none."""
        if not (measured := self.hardware.drafts).drafted:
            return measured
        return measured.within(self._rows / self._batch(streams) - _OWN_ROWS)

    def step_s(self, streams: float) -> float:
        """`stream_s` holds the drafts that were measured. Each token of them that is left out saves a prompt's."""
        cost, stream_s = self.hardware.cost, self.stream_s
        if measured := self.hardware.drafts.drafted:
            kept = sum(self.drafts(streams).drafted)
            saved_s = cost.prompt_token_s * (sum(measured) - kept)
            stream_s = max(stream_s - saved_s, stream_s * (1 + kept) / (1 + sum(measured)))
        return cost.fixed_s + stream_s * self._batch(streams)

    def token_s(self, streams: float) -> float:
        return self.step_s(streams) / self.drafts(streams).tokens_per_step

    def gap_s(self, streams: float) -> float:
        """The mean between tokens, with prompts' chunks."""
        return self.token_s(streams) / (1 - self.prompt_share)

    def _batch(self, streams: float) -> float:
        return min(max(1.0, streams), self.most_streams)


@dataclass(frozen=True)
class Flow:
    load: float  # of what the pool can do with its best batches, which are full ones unless it drafts
    streams: float  # on each worker, on average
    deviation: float  # of that
    company: float  # the batch that a stream is in, on average
    spare_slots: float  # in the whole pool, at its 90th percentile; below 0, requests wait for one


def settle(pool: Sequence[Decoders], load: Workload) -> Flow:
    """The router evens out the streams, so slower workers have as many as faster ones."""
    workers, demand = sum(each.workers for each in pool), load.stream_tokens_per_s
    slots = sum(each.workers * each.most_streams for each in pool)
    room = sum(each.workers * each.best_streams / each.token_s(each.best_streams) for each in pool)
    pool_load = demand / room + sum(each.workers * each.prompt_share for each in pool) / workers

    def company(streams: float) -> float:
        return streams + (workers + 1) / (2 * workers)  # a stream also counts itself, but is sent where there is room

    def tokens_per_s(streams: float) -> float:
        return sum(e.workers * min(streams, e.most_streams) / e.gap_s(company(streams)) for e in pool)

    low, high = 0.0, max(each.best_streams for each in pool)
    if tokens_per_s(high) < demand:
        high = max(each.most_streams for each in pool)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if tokens_per_s(middle) < demand else (low, middle)
    # More streams make slower steps and so yet more streams, which widens their Poisson spread.
    fixed_share = sum(e.workers * e.hardware.cost.fixed_s / e.step_s(company(high)) for e in pool) / workers
    feedback = min(0.9, (1 - fixed_share) * high / company(high))
    deviation = math.sqrt(high / workers / (1 - feedback))
    return Flow(pool_load, high, deviation, company(high), slots - workers * (high + _P90_DEVIATIONS * deviation))


def inter_token_p90_s(pool: Sequence[Decoders], flow: Flow, load: Workload, handed_off_share: float) -> float:
    """Gaps are of three kinds: plain steps, steps with a prompt's chunk, and the one in which the KV is fetched.

    Tokens that a step gives together share its gap, as they do in the gateway's figures.
    """
    tokens_per_s = [each.workers / each.gap_s(flow.company) for each in pool]
    first_share = handed_off_share / max(1.0, load.output_tokens - 1)
    workers = sum(each.workers for each in pool)
    gaps: list[tuple[float, float, float]] = []  # the share of all gaps, their mean, and their deviation
    for each, rate in zip(pool, tokens_per_s, strict=True):
        share, step_s = rate / sum(tokens_per_s), each.step_s(flow.company)
        headroom = max(0.0, each.most_streams - flow.company) / _P90_DEVIATIONS
        spread_s = math.hypot(each.stream_s * min(flow.deviation, headroom), each.hardware.jitter * step_s)
        fetch_s = each.hardware.fetch_token_s * load.prompt_tokens
        gaps.append((share * first_share, 1.5 * step_s + fetch_s, spread_s))
        share *= 1 - first_share
        chunks = _chunks(each, flow, load, workers)
        steps = [(share * part, step_s + chunk_s) for part, chunk_s in chunks]
        steps.append((share * (1 - sum(part for part, _ in chunks)), step_s))
        for tokens, run_share in each.drafts(flow.company).runs():
            gaps += [(part * run_share, mean_s / tokens, spread_s / tokens) for part, mean_s in steps]
    return _p90_s([gap for gap in gaps if gap[0] > 0])


def _chunks(decoders: Decoders, flow: Flow, load: Workload, workers: int) -> list[tuple[float, float]]:
    """The share of a stream's steps that each kind of chunk is in, and how much it adds to them."""
    if not decoders.prompts_per_s:
        return []
    cost, budget = decoders.hardware.cost, max(1, decoders.step_tokens - round(flow.streams))
    sample = load.prompts[:: math.ceil(len(load.prompts) / _SAMPLED_PROMPTS)]
    met = _met_share(flow.streams + decoders.prompt_share, workers)
    gap_s = decoders.step_s(flow.company) / (1 - met * decoders.prompt_share)
    # A stream is born as its prompt ends, when another may be queued behind it. The chance is Sakasegawa's estimate.
    queued = decoders.prompt_share ** (math.sqrt(2 * (workers + 1)) - 1)
    steps = load.output_tokens / decoders.drafts(flow.company).tokens_per_step
    each_share = (met * decoders.prompts_per_s * gap_s + queued / steps) / len(sample)
    chunks = []
    for _, tokens, pairs in sample:
        token_s = cost.prompt_token_s + cost.prompt_pair_s * pairs / tokens
        full, rest = divmod(tokens, budget)
        # Prompts that arrive during one step share the next, which makes fewer and longer steps.
        merged = min(budget, rest * (1 + decoders.prompts_per_s * decoders.step_s(flow.company) / 2))
        chunks += [(each_share * full, budget * token_s), (each_share * rest / max(1, merged), merged * token_s)]
    excess = max(1.0, sum(part for part, _ in chunks))
    return [(part / excess, min(chunk_s * excess, max(s for _, s in chunks))) for part, chunk_s in chunks if part]


def _met_share(requests: float, workers: int) -> float:
    """A prompt goes to the emptiest worker, so it holds up fewer streams than the average worker has."""
    total = requests * workers
    if workers == 1 or not total:
        return 1.0
    reach = int(5 * math.sqrt(total)) + 5
    counts = range(max(0, int(total) - reach), int(total) + reach)
    emptiest = sum(n // workers * math.exp(n * math.log(total) - total - math.lgamma(n + 1)) for n in counts)
    return min(1.0, emptiest / requests)


def _p90_s(gaps: list[tuple[float, float, float]]) -> float:
    low, high = 0.0, max(mean_s + 2 * spread_s for _, mean_s, spread_s in gaps)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        longer = sum(share * math.erfc((middle - mean_s) / (2**0.5 * s + 1e-9)) / 2 for share, mean_s, s in gaps)
        low, high = (middle, high) if longer > _TAIL else (low, middle)
    return high
