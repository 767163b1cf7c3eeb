"""SGLang's server: plain, or one side of a hand-off, with its role switch and its weight update."""

import asyncio

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from support.stand_ins.fields import SGLANG_FIELDS, check_fields, require
from support.stand_ins.model import CONTEXT_TOKENS, PrefixCache
from support.stand_ins.server import KV_TOKENS, StandIn

_ROOM_FIELDS = {"bootstrap_host", "bootstrap_port", "bootstrap_room"}
_SWITCH_FIELDS = {
    "new_role": str,
    "decode_cuda_graph_bs": list[int] | None,
    "decode_cuda_graph_memory_gb": float | None,
}
_UPDATE_FIELDS = {"model_path": str, "load_format": str | None, "weight_version": str | None}
_UPDATE_FIELDS |= {"abort_all_requests": bool, "flush_cache": bool}
_GAUGES = ("num_running_reqs", "num_queue_reqs", "token_usage", "num_used_tokens", "max_total_num_tokens")
_GAUGES += ("cache_hit_rate", "gen_throughput", "spec_accept_length", "spec_accept_rate", "num_retracted_reqs")
_GAUGES += ("num_prefill_bootstrap_queue_reqs", "num_prefill_inflight_queue_reqs")
_GAUGES += ("num_decode_prealloc_queue_reqs", "num_decode_transfer_queue_reqs")
_BUCKETS_S = (0.002, 0.004, 0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40)


class Sglang(StandIn):
    """An update to weights whose path has "missing" in it fails."""

    engine, fields, reasoning_field = "sglang", SGLANG_FIELDS, "reasoning_content"

    def __init__(self, *, switches_role=True, **options):
        super().__init__(**options)
        self.switches_role = switches_role
        self._has_decode_graphs = self.role != "prefill"
        self._at_start = self._identity()

    def _identity(self):
        mode = "null" if self.role == "both" else self.role
        return {"model_path": self.weights, "served_model_name": self.served_name, "disaggregation_mode": mode}

    def routes(self):
        async def model_info(_):
            return web.json_response(self._identity() | {"is_generation": True, "weight_version": "default"})

        async def server_info(_):
            graphs = {"decode_cuda_graph_bs": [1, 2, 4], "decode_cuda_graph_memory_gb": 0.25}
            if not self._has_decode_graphs:
                graphs = {"decode_cuda_graph_bs": [], "decode_cuda_graph_memory_gb": 0.0}
            info = {
                "version": "1.0.1",
                "host": self.host,
                "context_length": None,
                "max_running_requests": None,
                "max_total_num_tokens": KV_TOKENS,
                "max_req_input_len": CONTEXT_TOKENS - 6,
                "dp_size": 1,
                "tp_size": 1,
                "enable_metrics": not self.faults.no_metrics,
                "enable_cache_report": self.reports_cached,
                "enable_pd_role_switch": self.switches_role and self.role != "both",
                "disaggregation_bootstrap_port": self.bootstrap_port,
                "internal_states": [{"effective_max_running_requests_per_dp": 48} | graphs],
            }
            return web.json_response(self._at_start | info)

        pages = {"/model_info": model_info, "/server_info": server_info, "/ready": self.health}
        pages |= {"/get_model_info": model_info, "/get_server_info": server_info, "/health_generate": self.health}
        actions = [web.post("/pd_role_switch", self._switch), web.post("/update_weights_from_disk", self._update)]
        return [web.get(path, page) for path, page in pages.items()] + actions

    def bootstrap_routes(self):
        return []

    def needs_key(self, path):
        return not path.startswith(("/health", "/ready", "/metrics"))

    def nulls(self, *names):
        return dict.fromkeys(names)

    def error_body(self, status, message):
        kind = "BadRequestError" if status == 400 else "InternalServerError"
        return {"object": "error", "message": message, "type": kind, "param": None, "code": status}

    async def _switch(self, request):
        body = await request.json()
        check_fields(body, _SWITCH_FIELDS, "new_role")
        old, new, refusal = self.role, body["new_role"], None
        require(new in ("prefill", "decode"), f"new_role is {new}")
        if not self.switches_role or old == "both":
            refusal = "--enable-pd-role-switch is not set on this instance"
        elif new != old and self.open_legs:
            refusal = "instance is not idle; drain all requests before switching"
        elif new == "decode" and not self._has_decode_graphs and body.get("decode_cuda_graph_memory_gb") is None:
            refusal = "decode_cuda_graph_memory_gb is required before capturing decode graphs"
        elif new != old:
            self.role, self.cache, self._has_decode_graphs = new, PrefixCache(), True
        answer = {"success": not refusal, "message": refusal or "ok", "old_role": old, "new_role": new}
        return web.json_response(answer | {"safe_to_restore": bool(refusal)}, status=400 if refusal else 200)

    async def _update(self, request):
        body = await request.json()
        check_fields(body, _UPDATE_FIELDS, "model_path")
        while self.open_legs:
            await asyncio.sleep(0.02)
        success = "missing" not in body["model_path"]
        if success:
            self.weights = self.served_name = body["model_path"]
            self.cache = PrefixCache()
        message = "Succeeded to update model weights." if success else "Failed to get weights iterator."
        answer = {"success": success, "message": message, "num_paused_requests": 0}
        return web.json_response(answer, status=200 if success else 400)

    def check(self, leg):
        body = leg.body
        require(body.get("top_k", -1) == -1 or body["top_k"] >= 1, "top_k must be -1 (disable) or at least 1")
        if self.role == "both":
            require(not _ROOM_FIELDS & body.keys(), "bootstrap fields went to a plain server")
            return
        require(body.keys() >= _ROOM_FIELDS, "Disaggregated request received without bootstrap room id")
        if self.role == "prefill":
            require(body["bootstrap_host"] in (self.host, "localhost"), "bootstrap_host is not the prefill server's")
            require(body["bootstrap_port"] == self.bootstrap_port, "bootstrap_port is not the prefill server's")

    async def hand_off(self, leg, _):
        body, computed = leg.body, leg.prompt_tokens - leg.cached_tokens
        if self.role == "prefill":
            await self.meet(self.offer(body["bootstrap_room"], leg))
        if self.role == "decode":
            prefill, _ = await self.pull(body["bootstrap_host"], body["bootstrap_port"], body["bootstrap_room"])
            require(prefill.path == leg.path, "the legs took different routes")
            for name in (prefill.body.keys() | body.keys()) - {"model"}:
                require(prefill.body.get(name) == body.get(name), f"the legs differ in {name}")
            leg.cached_tokens = prefill.cached_tokens
        else:
            self._series("realtime_tokens_total", mode="prefill_compute").inc(computed)
            self._series("realtime_tokens_total", mode="prefill_cache").inc(leg.cached_tokens)

    def reset_counters(self):
        kind = "unified" if self.role == "both" else self.role
        front = {"model_name": self.served_name, "engine_type": kind}
        scheduler = front | {"tp_rank": "0", "pp_rank": "0", "moe_ep_rank": "0"}
        registry, families = CollectorRegistry(), {}

        def add(kind, name, labels, *more_labels, **options):
            families[name] = kind(f"sglang:{name}", name, [*labels, *more_labels], registry=registry, **options), labels

        for name in _GAUGES:
            add(Gauge, name, scheduler)
        add(Counter, "realtime_tokens_total", scheduler, "mode")
        for name in ("prompt_tokens_total", "generation_tokens_total", "num_requests_total"):
            add(Counter, name, front, "is_streaming")
        add(Counter, "cached_tokens_total", front, "cache_source")
        add(Histogram, "time_to_first_token_seconds", front, "is_streaming", buckets=_BUCKETS_S)
        add(Histogram, "inter_token_latency_seconds", front, buckets=_BUCKETS_S)
        self.registry, self._families = registry, families

    def _series(self, name, **more_labels):
        """As in the engine, a series is not on the page until it is first used."""
        family, labels = self._families[name]
        return family.labels(**labels, **more_labels)

    def set_gauges(self, running, used_tokens):
        values = {"num_running_reqs": running, "num_used_tokens": used_tokens, "max_total_num_tokens": KV_TOKENS}
        values["token_usage"] = used_tokens / KV_TOKENS
        for name in _GAUGES:
            self._series(name).set(values.get(name, 0))

    def count_token(self, leg, waited_s):
        if leg.sent_tokens:
            self._series("realtime_tokens_total", mode="decode").inc()
            self._series("inter_token_latency_seconds").observe(waited_s)
        else:
            self._series("time_to_first_token_seconds", is_streaming=_is_streaming(leg)).observe(waited_s)

    def count_ending(self, leg):
        counts = {"prompt_tokens_total": leg.prompt_tokens, "generation_tokens_total": leg.sent_tokens}
        for name, count in (counts | {"num_requests_total": 1}).items():
            self._series(name, is_streaming=_is_streaming(leg)).inc(count)
        if leg.cached_tokens:
            self._series("cached_tokens_total", cache_source="device").inc(leg.cached_tokens)


def _is_streaming(leg):
    return "true" if leg.body.get("stream") else "false"
