"""SGLang. Its `/health` generates a token, so it is never called."""

from stoker_agent.external.engines.base import Driver, Growth, Levels, Profile, Switch
from stoker_agent.external.metrics import Labels, Page
from stoker_agent.external.server import Server, ServerError, dig, exact_name, positive
from stoker_core.errors import StokerError
from stoker_core.external import Figure
from stoker_core.protocol import Engine, Role

SWITCH_TIMEOUT_S = 300.0
UPDATE_TIMEOUT_S = 570.0  # so that it fails with its reason before the agent calls the load stuck
GRAPH_HEADROOM_GB = 2.0  # a guess; if graphs need more, SGLang decodes without them
_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE, "null": Role.MIXED}
_SHARD_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")  # such ranks all report the same requests
_QUEUES = (
    "num_queue_reqs",
    *(f"num_{stage}_queue_reqs" for stage in ("grammar", "prefill_bootstrap", "prefill_inflight")),
    *(f"num_{stage}_queue_reqs" for stage in ("decode_prealloc", "decode_transfer")),
)
_INTER_TOKEN = ("inter_token_latency_seconds", "time_per_output_token_seconds")


class Sglang(Driver):
    engine = Engine.SGLANG
    prefix = "sglang"
    metrics_advice = "start it with --enable-metrics"
    patience_s = 60.0  # its gauges may show finished work for 30 s
    updates_weights = True
    published_late = frozenset(Figure) - {Figure.KV_USE, Figure.HOST_TIER, Figure.SPECULATION}
    metric_names = frozenset(
        (
            *("num_running_reqs", *_QUEUES, "token_usage", "max_total_num_tokens", "spec_accept_length"),
            *("hicache_host_used_tokens", "hicache_host_total_tokens", "kv_cache_memory_usage_gb"),
            *("prompt_tokens_total", "cached_tokens_total", "generation_tokens_total", "realtime_tokens_total"),
            *("num_requests_total", "num_aborted_requests_total", "num_retracted_requests_total"),
            *(f"{name}_bucket" for name in ("time_to_first_token_seconds", *_INTER_TOKEN)),
        )
    )

    async def check(self, server: Server) -> None:
        answer = await server.ask("/ready")
        if answer.status == 404:  # an older one
            await server.read_json("/v1/models")
        elif answer.status != 200:
            raise ServerError(f"{server.complaint('/ready', answer)}, so it is starting, paused, unhealthy or stopping")

    async def describe(self, server: Server, card: object, name: str) -> Profile:
        started = await server.read_json("/server_info", "/get_server_info")
        current = await server.read_json("/model_info", "/get_model_info")
        state = dig(started, "internal_states", 0)
        ranks = positive(dig(started, "dp_size")) or 1
        slots = positive(dig(state, "effective_max_running_requests_per_dp"))
        return Profile(
            self.engine,
            name,
            version=server.text(dig(started, "version")),
            source=exact_name(dig(current, "model_path")),
            role=_role_in(current) or _role_in(state) or _role_in(started),  # the last misses a switch
            context_tokens=positive(dig(card, "max_model_len")) or positive(dig(started, "context_length")),
            kv_tokens=positive(ranks * (positive(dig(started, "max_total_num_tokens")) or 0)),
            max_running=positive(ranks * slots if slots else dig(started, "max_running_requests")),
            listens_on=server.text(dig(started, "host")),
            bootstrap_port=positive(dig(started, "disaggregation_bootstrap_port"), 65_535),
            switches_role=dig(started, "enable_pd_role_switch") is True,
        )

    async def has_changed(self, server: Server, profile: Profile) -> bool:
        current = await server.read_json("/model_info", "/get_model_info")
        return exact_name(dig(current, "model_path")) != profile.source or _role_in(current) not in (None, profile.role)

    def levels(self, page: Page) -> Levels:
        queues = [count for name in _QUEUES if (count := _total(page, name)) is not None]
        shares = _by_replica(page, "token_usage")
        kv_tokens = positive(_total(page, "max_total_num_tokens"))
        host_tokens = _total(page, "hicache_host_total_tokens")
        token_bytes = (page.total("kv_cache_memory_usage_gb") or 0) * 2**30 / kv_tokens if kv_tokens else 0
        used_bytes, all_bytes = (
            int(min(2.0**60, (tokens or 0) * token_bytes))
            for tokens in (_total(page, "hicache_host_used_tokens"), host_tokens)
        )
        return Levels(
            running=_total(page, "num_running_reqs"),
            queued=sum(queues) if queues else None,
            kv_share=sum(shares) / len(shares) if shares else None,
            kv_tokens=kv_tokens,
            host_bytes=(used_bytes, all_bytes) if all_bytes else None,
            tokens_per_step=max(_by_replica(page, "spec_accept_length"), default=0) or None,
        )

    def growth(self, page: Page) -> Growth:
        """A request is counted under its own priority alone, so here those rows do add up."""
        return Growth(
            prompt_tokens=page.total("prompt_tokens_total"),
            cached_tokens=page.total("cached_tokens_total"),
            generated_tokens=page.total("generation_tokens_total"),
            preemptions=_total(page, "num_retracted_requests_total"),
            completed=page.total("num_requests_total"),
            cancelled=page.total("num_aborted_requests_total"),
            ttft=page.buckets("time_to_first_token_seconds"),
            inter_token=page.buckets(*_INTER_TOKEN),
            work=page.total("realtime_tokens_total"),
        )

    async def switch_role(self, server: Server, role: Role) -> Switch:
        order: dict[str, object] = {"new_role": role.value}
        answer = await server.ask("/pd_role_switch", order, SWITCH_TIMEOUT_S)
        if "decode_cuda_graph_memory_gb is required" in (server.message(answer) or ""):  # it has never decoded
            order["decode_cuda_graph_memory_gb"] = GRAPH_HEADROOM_GB
            answer = await server.ask("/pd_role_switch", order, SWITCH_TIMEOUT_S)
        if dig(answer.json, "success") is True:
            return Switch()
        refusal = server.message(answer) or server.complaint("/pd_role_switch", answer)
        safe = dig(answer.json, "safe_to_restore") is True or answer.status in (404, 405, 422)
        return Switch(refusal, "not idle" in refusal, safe)

    async def update_weights(self, server: Server, source: str) -> None:
        path = "/update_weights_from_disk"
        try:
            answer = await server.ask(path, {"model_path": source}, UPDATE_TIMEOUT_S)
        except ServerError as error:
            raise StokerError(f"the update to {source} did not finish: {error}") from None
        if dig(answer.json, "success") is not True:
            raise StokerError(f"{server.url} refused {source}: {server.message(answer) or f'HTTP {answer.status}'}")


def _role_in(info: object) -> Role | None:
    return _ROLES.get(exact_name(dig(info, "disaggregation_mode")) or "")


def _by_replica(page: Page, name: str) -> list[float]:
    """Of a scheduler's figure. Its row with an empty priority is the total of the others."""
    rows = page.rows(name)
    replicas: dict[Labels, float] = {}
    for labels, value in [row for row in rows if not row[0].get("priority")] or rows:
        replica = frozenset(label for label in labels.items() if label[0] not in _SHARD_LABELS)
        replicas[replica] = max(value, replicas.get(replica, 0.0))
    return list(replicas.values())


def _total(page: Page, name: str) -> float | None:
    values = _by_replica(page, name)
    return sum(values) if values else None
