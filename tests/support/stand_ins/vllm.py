"""vLLM's server: plain, or one side of a hand-off by the NIXL or the Mooncake connector."""

from urllib.parse import urlsplit

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from support.stand_ins.fields import VLLM_FIELDS, check_fields, require
from support.stand_ins.model import BLOCK_TOKENS
from support.stand_ins.server import KV_TOKENS, EngineError, StandIn

_TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_NIXL_TO_PREFILL = _TO_PREFILL | dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
_MOONCAKE_TO_DECODE = {
    "do_remote_decode": bool,
    "do_remote_prefill": bool,
    "remote_bootstrap_addr": str,
    "remote_engine_id": str,
    "transfer_id": str,
}
_MAY_DIFFER = {"stream", "stream_options", "max_tokens", "max_completion_tokens", "min_tokens", "kv_transfer_params"}
_MAY_DIFFER |= {"stop", "stop_token_ids", "ignore_eos", "model"}
_COUNTERS = ("prompt_tokens", "prompt_tokens_cached", "generation_tokens", "num_preemptions", "prefix_cache_queries")
_COUNTERS += ("prefix_cache_hits", "external_prefix_cache_queries", "external_prefix_cache_hits")
_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_BUCKETS_S = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)


class Vllm(StandIn):
    engine, fields, reasoning_field = "vllm", VLLM_FIELDS, "reasoning"

    def __init__(self, *, connector=None, **options):
        super().__init__(**options)
        self.connector = connector
        self.passes_cached = True  # older releases lack `remote_prefill_cached_tokens`

    def routes(self):
        async def version(_):
            return web.json_response({"version": "0.36.0"})

        async def load(_):
            return web.json_response({"server_load": len(self.open_legs)})

        return [web.get("/version", version), web.get("/load", load)]

    def bootstrap_routes(self):
        async def query(_):
            address = f"tcp://{self.host}:{self.bootstrap_port}"
            return web.json_response({"0": {"engine_id": self.engine_id, "worker_addr": {"0": {"0": address}}}})

        return [web.get("/query", query)] if (self.connector, self.role) == ("mooncake", "prefill") else []

    def needs_key(self, path):
        return path.startswith(("/v1", "/v2"))

    def nulls(self, *_):
        return {}

    def error_body(self, status, message):
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(status, "InternalServerError")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def check(self, leg):
        body, params = leg.body, leg.body.get("kv_transfer_params")
        if body.get("model", self.served_name) != self.served_name:
            self.departures.append(f"{leg.path}: the model is {body['model']}")
            raise EngineError(404, f"The model `{body['model']}` does not exist.")
        if params is None:  # either side can serve a request whole
            return
        require(self.connector and self.role != "both", "kv_transfer_params went to a plain server")
        require(leg.headers.get("x-request-id"), "X-Request-Id is missing")
        if self.role == "decode":
            require(params.get("do_remote_prefill") is True, "do_remote_prefill is not true")
            require(params.get("do_remote_decode") is False, "do_remote_decode is not false")
            if self.connector == "mooncake":
                check_fields(params, _MOONCAKE_TO_DECODE, *_MOONCAKE_TO_DECODE)
            return
        require(not body.get("stream"), "the prefill leg is streamed")
        require(body.get("max_tokens") == body.get("max_completion_tokens", 1) == 1, "the prefill leg is not one token")
        if self.connector == "nixl":
            require(params == _NIXL_TO_PREFILL, f"the prefill leg has {params}")
        else:
            require(params == _TO_PREFILL | {"transfer_id": str(params.get("transfer_id"))}, f"the leg has {params}")
            require(leg.headers.get("x-data-parallel-rank") == "0", "X-data-parallel-rank is not a rank of /query")

    async def hand_off(self, leg, finish):
        params, local_hits = leg.body.get("kv_transfer_params"), leg.cached_tokens
        if params and self.role == "prefill":
            self._hold(leg, params, finish)
        elif params:
            await self._receive(leg, params)
            self._series["external_prefix_cache_queries"].inc(leg.prompt_tokens - local_hits)
            self._series["external_prefix_cache_hits"].inc(leg.prompt_tokens - local_hits)
        self._series["prefix_cache_queries"].inc(leg.prompt_tokens)
        self._series["prefix_cache_hits"].inc(local_hits)
        self._series["prompt_tokens"].inc(leg.prompt_tokens)
        self._series["prompt_tokens_cached"].inc(
            leg.prompt_tokens - 1 if params and self.role == "decode" else local_hits
        )

    def _hold(self, leg, params, finish):
        if self.connector == "mooncake":
            leg.extra = {"kv_transfer_params": None}
            if finish == "length":
                self.offer(params["transfer_id"], leg)
            return
        answer = {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(range(1, 2 + leg.prompt_tokens // BLOCK_TOKENS))],
            "remote_engine_id": self.engine_id,
            "remote_request_id": leg.id,
            "remote_host": self.host,
            "remote_port": self.bootstrap_port,
            "tp_size": 1,
            "dcp_size": 1,
            "pp_size": 1,
            "remote_num_tokens": leg.prompt_tokens,
            "remote_blocks_expiry_time": leg.began_s + 30,
            "transfer_mode": "pull",
        }
        if self.passes_cached:
            answer["remote_prefill_cached_tokens"] = leg.cached_tokens
        leg.extra = {"kv_transfer_params": answer}
        self.offer(leg.id, leg)

    async def _receive(self, leg, params):
        if self.connector == "nixl":
            require(params.get("remote_request_id"), "the decode leg lacks what the prefill leg answered")
            prefill, _ = await self.pull(
                params.get("remote_host"), params.get("remote_port"), params["remote_request_id"]
            )
            require(params == prefill.extra["kv_transfer_params"], "kv_transfer_params were changed on the way")
        else:
            address = urlsplit(params["remote_bootstrap_addr"])
            require(
                address.scheme == "http" and address.port and not address.path, f"the address is {address.geturl()}"
            )
            prefill, engine_ids = await self.pull(address.hostname, address.port, params["transfer_id"])
            require(params["remote_engine_id"] in engine_ids, "remote_engine_id was never the prefill server's")
            if params["remote_engine_id"] != engine_ids[-1]:  # no caller can know of a restart at once
                raise EngineError(500, "remote engine_id not found from bootstrap server")
        require(prefill.path == leg.path, "the legs took different routes")
        require(prefill.headers["x-request-id"] == leg.headers["x-request-id"], "the legs' X-Request-Id differ")
        for name in (prefill.body.keys() | leg.body.keys()) - _MAY_DIFFER:
            require(prefill.body.get(name) == leg.body.get(name), f"the legs differ in {name}")
        # Unless it is told better, it takes the transfer for a cache hit.
        leg.cached_tokens = params.get("remote_prefill_cached_tokens", leg.prompt_tokens - 1)

    def reset_counters(self):
        registry, labels = CollectorRegistry(), {"engine": "0", "model_name": self.served_name}

        def family(kind, name, *more_labels, **options):
            return kind(f"vllm:{name}", name, [*labels, *more_labels], registry=registry, **options)

        series = {name: family(Counter, name).labels(**labels) for name in _COUNTERS}
        series |= {name: family(Gauge, name).labels(**labels) for name in _GAUGES}
        for name in ("time_to_first_token_seconds", "inter_token_latency_seconds"):
            series[name] = family(Histogram, name, buckets=_BUCKETS_S).labels(**labels)
        endings = family(Counter, "request_success", "finished_reason")
        series |= {why: endings.labels(**labels, finished_reason=why) for why in ("stop", "length", "abort", "error")}
        cache = {"block_size": BLOCK_TOKENS, "num_gpu_blocks": KV_TOKENS // BLOCK_TOKENS, "engine": "0"}
        Gauge("vllm:cache_config_info", "CacheConfig", list(cache), registry=registry).labels(**cache).set(1)
        self.registry, self._series = registry, series

    def set_gauges(self, running, used_tokens):
        self._series["num_requests_running"].set(running)
        self._series["kv_cache_usage_perc"].set(used_tokens / KV_TOKENS)

    def count_token(self, leg, waited_s):
        self._series["generation_tokens"].inc()
        self._series["inter_token_latency_seconds" if leg.sent_tokens else "time_to_first_token_seconds"].observe(
            waited_s
        )

    def count_ending(self, leg):
        self._series["length" if leg.ending == "length" else "stop"].inc()
