"""Usage and its cost, as the lead reports them. Money is in whatever currency the fleet file's prices are."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

MAX_REPORT_ROWS = 50_000
MILLION = 1_000_000
_MONEY_DIGITS = 12  # far below the price of a token, and above the noise of adding floats

Moment = Annotated[float, Meta(ge=0, le=2**40)]  # Unix time


class Grouping(StrEnum):
    DAY = "day"
    HOUR = "hour"
    TENANT = "tenant"
    KEY = "key"
    MODEL = "model"


class UsageQuery(Struct, frozen=True, forbid_unknown_fields=True):
    since: Moment = 0.0
    until: Moment | None = None
    by: frozenset[Grouping] = frozenset({Grouping.KEY, Grouping.MODEL})
    tenant: str | None = None  # only this one
    key: str | None = None
    model: str | None = None


class UsageRow(Struct):
    """A label is None unless the report is grouped by it. The counts are those of `Use`."""

    start: int | None = None  # of its hour or day, in Unix time
    tenant: str | None = None
    key: str | None = None
    key_name: str | None = None
    model: str | None = None
    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    affinity_requests: int = 0
    queued_requests: int = 0
    limited_requests: int = 0
    cost: float | None = None  # None if none of its tokens has a price
    saved: float | None = None  # what its cached tokens would have cost more as plain input
    unpriced_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def hit_rate(self) -> float | None:
        return self.cached_tokens / self.input_tokens if self.input_tokens else None

    @property
    def affinity_rate(self) -> float | None:
        return self.affinity_requests / self.requests if self.requests else None

    def add(self, part: "UsageRow") -> None:
        for name in (*COUNTS, "unpriced_tokens"):
            setattr(self, name, getattr(self, name) + getattr(part, name))
        self.cost, self.saved = sum_of_money([self.cost, part.cost]), sum_of_money([self.saved, part.saved])


_FIELDS = UsageRow.__struct_fields__
COUNTS = _FIELDS[_FIELDS.index("requests") : _FIELDS.index("cost")]


class RunningCost(Struct, frozen=True):
    """What the GPUs cost, beside the tokens of every tenant."""

    model: str | None = None  # None for the whole fleet
    gpu_hours: float = 0.0
    cost: float | None = None  # None without `gpu_hour_price`
    tokens: int = 0  # input and output
    output_tokens: int = 0

    @property
    def per_million_tokens(self) -> float | None:
        return MILLION * self.cost / self.tokens if self.cost is not None and self.tokens else None

    @property
    def per_million_output_tokens(self) -> float | None:
        return MILLION * self.cost / self.output_tokens if self.cost is not None and self.output_tokens else None


class UsageReport(Struct, frozen=True):
    since: int  # as asked, widened to whole minutes; to whole hours or days, where only those are kept
    until: int
    rows: list[UsageRow]  # by time, and then the dearest first
    total: UsageRow
    fleet: RunningCost
    models: list[RunningCost]


def sum_of_money(amounts: Iterable[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return round(sum(known), _MONEY_DIGITS) if known else None
