"""llama.cpp's `llama-server`. Its `/metrics` waits for the batch in progress; its `/health` does not."""

from stoker_agent.external.engines.base import DRAFT_NAMES, Driver, Growth, Levels, Profile
from stoker_agent.external.metrics import Page
from stoker_agent.external.server import Server, Unfit, dig, exact_name, positive
from stoker_core.protocol import Engine


class LlamaCpp(Driver):
    engine = Engine.LLAMA_CPP
    prefix = "llamacpp"
    metrics_advice = "start it with --metrics"
    patience_s = 180.0  # one batch of a prompt, on a CPU
    batch_flags = ("-b", "--batch-size")
    metric_names = frozenset(
        (
            *("requests_processing", "requests_deferred", "kv_cache_usage_ratio"),
            *("prompt_tokens_total", "tokens_predicted_total", "n_decode_total", *DRAFT_NAMES),
        )
    )

    async def describe(self, server: Server, card: object, name: str) -> Profile:
        props = await server.read_json("/props")  # unlike the list of models, it needs the key
        if dig(props, "role") == "router":
            raise Unfit(f"{server.url} is llama.cpp's router of several models; give the URL of one model's server")
        slots = positive(dig(props, "total_slots"))
        context_tokens = positive(dig(props, "default_generation_settings", "n_ctx"))
        return Profile(
            self.engine,
            name,
            version=server.text(dig(props, "build_info")),
            source=exact_name(dig(props, "model_path")),
            context_tokens=context_tokens,
            kv_tokens=positive(slots * context_tokens) if slots and context_tokens else None,
            max_running=slots,
        )

    def levels(self, page: Page) -> Levels:
        return Levels(
            running=page.total("requests_processing"),
            queued=page.total("requests_deferred"),
            kv_share=page.mean("kv_cache_usage_ratio"),
        )

    def growth(self, page: Page) -> Growth:
        drafts, drafted_tokens, accepted_tokens = map(page.total, DRAFT_NAMES)
        return Growth(
            prompt_tokens=page.total("prompt_tokens_total"),  # only those that it computed
            generated_tokens=page.total("tokens_predicted_total"),
            drafts=drafts,
            drafted_tokens=drafted_tokens,
            accepted_tokens=accepted_tokens,
            work=page.total("n_decode_total"),
        )
