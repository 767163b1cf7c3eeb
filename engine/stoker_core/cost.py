"""How long a step takes. One model serves the rebalance preview, the autopilot and the simulated fleet."""

from msgspec import Struct

from stoker_core.scheduling.plan import Plan


class StepShape(Struct, frozen=True, array_like=True):
    """What a step's time depends on."""

    prompt_tokens: int = 0
    prompt_pairs: int = 0  # of a prompt token and a token that it attends to
    streams: int = 0
    stream_context_tokens: int = 0

    @classmethod
    def of(cls, plan: Plan) -> "StepShape":
        chunks = [(work.start, len(work.token_ids)) for work in plan.work if len(work.token_ids) > 1]
        streams = [work.start + 1 for work in plan.work if len(work.token_ids) == 1]
        pairs = sum(length * (start + (length + 1) // 2) for start, length in chunks)
        return cls(sum(length for _, length in chunks), pairs, len(streams), sum(streams))


class CostModel(Struct, frozen=True):
    """Seconds for a step, and for each unit of its shape."""

    fixed_s: float
    prompt_token_s: float
    prompt_pair_s: float
    stream_s: float
    stream_context_token_s: float

    def step_s(self, shape: StepShape) -> float:
        return (
            self.fixed_s
            + self.prompt_token_s * shape.prompt_tokens
            + self.prompt_pair_s * shape.prompt_pairs
            + self.stream_s * shape.streams
            + self.stream_context_token_s * shape.stream_context_tokens
        )
