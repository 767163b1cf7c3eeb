"""What each split of a model's workers would do with its recent traffic."""

from msgspec import Struct

from stoker_core.protocol import Role


class SplitForecast(Struct, frozen=True):
    prefill: int
    decode: int
    mixed: int
    ttft_p90_s: float
    inter_token_p90_s: float
    overloaded: bool  # its queue grows without end, so the latencies are only a floor
    meets_targets: bool | None  # None when the fleet has none


class Forecast(Struct, frozen=True):
    requests_per_s: float = 0.0
    input_output_ratio: float | None = None  # of prompt tokens, cached or not, to output tokens
    pool_load: dict[Role, float] = {}  # as measured: the share of time that each pool's workers are busy
    splits: list[SplitForecast] = []  # empty with too little data
    best: SplitForecast | None = None
    caveat: str | None = None  # what data is lacking
    current: SplitForecast | None = None  # the one of `splits` that the fleet has now
