"""How evenly a run's work fell on workers, going by the headers in which a Stoker gateway names them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from stoker_console.load.reply import Reply


@dataclass
class WorkerShare:
    id: str
    requests: int = 0
    tokens: int = 0  # computed: for prefill the prompts less what was cached, for decode the answers


@dataclass(frozen=True)
class Spread:
    workers: list[WorkerShare]
    requests_over_mean: float  # of the worker that had the most
    tokens_over_mean: float | None


@dataclass(frozen=True)
class Load:
    prefill: Spread | None
    decode: Spread | None


def load_of(replies: Iterable[Reply], prefilling: Collection[str] = (), decoding: Collection[str] = ()) -> Load:
    """Of completed requests. No header names a worker that got nothing, so the pools are given where they are known."""
    completed = [reply for reply in replies if reply.failure is None]
    prefills = ((r.prefill_worker, max(0, (r.prompt_tokens or 0) - (r.cached_tokens or 0))) for r in completed)
    # An answer of one token ends at the worker that prefilled it, whatever its role.
    decodes = ((reply.decode_worker, reply.output_tokens) for reply in completed if reply.output_tokens > 1)
    return Load(_spread(prefills, prefilling), _spread(decodes, decoding))


def _spread(jobs: Iterable[tuple[str | None, int]], pool: Collection[str]) -> Spread | None:
    shares = {worker: WorkerShare(worker) for worker in pool}
    for worker, tokens in jobs:
        if worker:
            share = shares.setdefault(worker, WorkerShare(worker))
            share.requests += 1
            share.tokens += tokens
    workers = sorted(shares.values(), key=lambda share: (len(share.id), share.id))
    by_requests = _over_mean([share.requests for share in workers])
    return Spread(workers, by_requests, _over_mean([share.tokens for share in workers])) if by_requests else None


def _over_mean(counts: list[int]) -> float | None:
    return round(max(counts) * len(counts) / sum(counts), 6) if any(counts) else None
