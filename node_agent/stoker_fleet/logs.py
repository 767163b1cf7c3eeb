"""The logs of a node's processes."""

from typing import Annotated

from msgspec import Meta, Struct

LOGS_PATH = "/v1/read/logs"
MOST_LINES = 5000
LONGEST_QUERY_CHARS = 200


class LogLine(Struct, frozen=True):
    """One record. A traceback or a stack dump is one, with line breaks in its text."""

    at: float  # Unix time; for output that carries none, that of the next record, or of the file's last write
    node: str
    source: str  # a worker's id, "gateway" or "agent"
    level: str  # DEBUG, INFO, WARNING, ERROR or CRITICAL; "" for output that names none
    text: str
    logger: str = ""

    @property
    def words(self) -> str:
        """What a search looks in."""
        return f"{self.node} {self.source} {self.level} {self.text}"


class LogQuery(Struct, frozen=True, forbid_unknown_fields=True):
    target: Annotated[str, Meta(max_length=LONGEST_QUERY_CHARS)] | None = None  # a worker, a node or a source
    contains: Annotated[str, Meta(max_length=LONGEST_QUERY_CHARS)] = ""  # as it is written, in any letter case
    count: Annotated[int, Meta(ge=1, le=MOST_LINES)] = 200  # the last so many
    after: dict[str, str] = {}  # an earlier page's `cursor`, to get only what is new


class LogPage(Struct, frozen=True):
    lines: list[LogLine]  # oldest first
    cursor: dict[str, str]  # by node: each that has a log of the target
    gaps: list[str] = []  # why each node that is missing from it is
    skipped: list[str] = []  # what a node that answered left out, and why
