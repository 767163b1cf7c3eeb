"""vLLM. Each data-parallel engine has its own series, so they add up."""

from stoker_agent.external.engines.base import DRAFT_NAMES, Driver, Growth, Levels, Profile
from stoker_agent.external.metrics import Page
from stoker_agent.external.server import Server, ServerError, dig, exact_name, positive
from stoker_core.protocol import Engine

_KV_USE = ("kv_cache_usage_perc", "gpu_cache_usage_perc")
_HITS = ("prefix_cache_hits_total", "gpu_prefix_cache_hits_total")
_INTER_TOKEN = ("inter_token_latency_seconds", "time_per_output_token_seconds")
_MAX_RANKS = 1024


class Vllm(Driver):
    engine = Engine.VLLM
    prefix = "vllm"
    metrics_advice = "start it without --disable-log-stats"
    patience_s = 30.0
    metric_names = frozenset(
        (
            *("num_requests_running", "num_requests_waiting", "cache_config_info", *_KV_USE),
            *("prompt_tokens_total", "prompt_tokens_cached_total", "external_prefix_cache_hits_total", *_HITS),
            *("generation_tokens_total", "num_preemptions_total", "iteration_tokens_total_count", *DRAFT_NAMES),
            *("request_success_total", "admission_rejections_total"),
            *(f"{name}_bucket" for name in ("time_to_first_token_seconds", *_INTER_TOKEN)),
        )
    )

    async def describe(self, server: Server, card: object, name: str) -> Profile:
        return Profile(
            self.engine,
            name,
            version=server.text(dig(await server.read_json("/version"), "version")),
            source=exact_name(dig(card, "root")),
            context_tokens=positive(dig(card, "max_model_len")),
        )

    def levels(self, page: Page) -> Levels:
        pools = {
            labels.get("engine"): (positive(labels.get("num_gpu_blocks")) or 0) * size
            for labels, _ in page.rows("cache_config_info")
            if (size := positive(labels.get("block_size")))
        }
        return Levels(
            running=page.total("num_requests_running"),
            queued=page.total("num_requests_waiting"),
            kv_share=page.mean(*_KV_USE),
            kv_tokens=positive(sum(pools.values())),
        )

    def growth(self, page: Page) -> Growth:
        cached = page.total("prompt_tokens_cached_total")
        if cached is None and (cached := page.total(*_HITS)) is not None:
            cached += page.total("external_prefix_cache_hits_total") or 0
        ended = page.total("request_success_total")  # whatever its name says, it counts every ending
        cancelled = page.total("request_success_total", finished_reason="abort") or 0
        failed = page.total("request_success_total", finished_reason="error") or 0
        drafts, drafted_tokens, accepted_tokens = map(page.total, DRAFT_NAMES)
        return Growth(
            prompt_tokens=page.total("prompt_tokens_total"),
            cached_tokens=cached,
            generated_tokens=page.total("generation_tokens_total"),
            preemptions=page.total("num_preemptions_total"),
            completed=None if ended is None else ended - cancelled - failed,
            cancelled=cancelled,
            failed=failed,
            rejected=page.total("admission_rejections_total"),
            drafts=drafts,
            drafted_tokens=drafted_tokens,
            accepted_tokens=accepted_tokens,
            ttft=page.buckets("time_to_first_token_seconds"),
            inter_token=page.buckets(*_INTER_TOKEN),
            work=page.total("iteration_tokens_total_count"),
        )


async def mooncake_engine_ids(bootstrap: Server) -> tuple[str, ...]:
    """By data-parallel rank. A prefill server draws new ones at each start."""
    try:
        ranks = await bootstrap.read_json("/query")
    except ServerError as error:
        raise ServerError(f"its Mooncake bootstrap server fails, so check `bootstrap_port`: {error}") from None
    count = len(ranks) if isinstance(ranks, dict) and len(ranks) <= _MAX_RANKS else 0
    ids = tuple(exact_name(dig(ranks, str(rank), "engine_id")) or "" for rank in range(count))
    if not ids or not all(ids):
        raise ServerError(f"{bootstrap.url}/query does not name an engine for each rank")
    return ids
