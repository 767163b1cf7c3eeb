"""How long a step takes. One model serves the rebalance preview, the autopilot and the simulated fleet."""

from itertools import combinations_with_replacement

from msgspec import Struct
from msgspec.structs import astuple

from stoker_core.scheduling.plan import Plan

TERMS = 5  # of a `CostModel`
TERM_PAIRS = tuple(combinations_with_replacement(range(TERMS), 2))
_SHORTEST_STEP_S = 1e-6
_USUAL_STEPS = 512  # enough to span the slow spells of a busy host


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

    def __add__(self, other: "StepShape") -> "StepShape":
        return StepShape(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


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


class StepTotals(Struct, frozen=True, array_like=True):
    """All that a least-squares fit needs to know of any number of steps.

    A step's terms are 1 and then its shape. It weighs 1 / its seconds, so that long steps do not drown the short ones
    and a stall counts for next to nothing.
    """

    prompt_steps: int = 0
    stream_steps: int = 0
    most_streams: int = 0
    sums: tuple[float, ...] = (0.0,) * TERMS  # of each term
    products: tuple[float, ...] = (0.0,) * len(TERM_PAIRS)  # of each pair of terms, over the seconds
    plain_steps: int = 0  # with no prompt
    deviations: float = 0.0  # of each from the usual for as many streams, as a share of that and at most 1
    fetched_tokens: int = 0
    fetch_s: float = 0.0


class StepRecorder:
    def __init__(self) -> None:
        self._prompt_steps = self._stream_steps = self._most_streams = self._plain_steps = self._fetched_tokens = 0
        self._deviations = self._fetch_s = 0.0
        self._sums = [0.0] * TERMS
        self._products = [0.0] * len(TERM_PAIRS)
        self._usual: dict[int, tuple[int, float]] = {}  # by streams: plain steps, and their recent mean seconds

    def add_step(self, shape: StepShape, seconds: float) -> None:
        seconds = max(seconds, _SHORTEST_STEP_S)
        terms = (1, shape.prompt_tokens, shape.prompt_pairs, shape.streams, shape.stream_context_tokens)
        for index, term in enumerate(terms):
            self._sums[index] += term
        for index, (row, column) in enumerate(TERM_PAIRS):
            self._products[index] += terms[row] * terms[column] / seconds
        self._prompt_steps += shape.prompt_tokens > 0
        self._stream_steps += shape.streams > 0
        self._most_streams = max(self._most_streams, shape.streams)
        if not shape.prompt_tokens:
            steps, usual_s = self._usual.get(shape.streams, (0, seconds))
            change = min(1.0, seconds / usual_s - 1)
            self._usual[shape.streams] = (steps + 1, usual_s * (1 + change / min(steps + 1, _USUAL_STEPS)))
            self._plain_steps += 1
            self._deviations += abs(change)

    def add_fetch(self, tokens: int, seconds: float) -> None:
        self._fetched_tokens += tokens
        self._fetch_s += seconds

    def totals(self) -> StepTotals:
        return StepTotals(
            self._prompt_steps,
            self._stream_steps,
            self._most_streams,
            tuple(self._sums),
            tuple(float(f"{product:.9g}") for product in self._products),  # the rest would only lengthen each report
            self._plain_steps,
            round(self._deviations, 3),
            self._fetched_tokens,
            round(self._fetch_s, 4),
        )
