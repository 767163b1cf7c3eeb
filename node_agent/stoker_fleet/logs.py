"""The logs of a node's processes."""

from typing import Annotated

from msgspec import Meta, Struct


class LogLine(Struct, frozen=True):
    at: float  # Unix time
    node: str
    source: str  # a worker's id, "gateway" or "agent"
    level: str
    text: str


class LogQuery(Struct, frozen=True, forbid_unknown_fields=True):
    target: Annotated[str, Meta(max_length=200)] | None = None  # a worker, a node or a source; None: all
    contains: Annotated[str, Meta(max_length=200)] = ""
    count: Annotated[int, Meta(ge=1, le=5000)] = 200
    after: dict[str, str] = {}  # an earlier page's `cursor`, to get only what is new


class LogPage(Struct, frozen=True):
    lines: list[LogLine]  # oldest first
    cursor: dict[str, str]
    gaps: list[str] = []  # why each node that is missing from it is
