"""The fleet's members, as rows in PostgreSQL. Each agent writes its own, and the database's clock dates it."""

from collections.abc import Sequence
from typing import NamedTuple

from stoker_agent.database.interface import Connection
from stoker_fleet.config import NodeEntry

REPORT_S = 30.0
SILENT_AFTER_S = 3 * REPORT_S
_IS_SILENT = f"seen_at < clock_timestamp() - interval '{SILENT_AFTER_S} seconds'"
_REPORT = """
    INSERT INTO members VALUES (?, ?, ?, ?, clock_timestamp(), clock_timestamp()) ON CONFLICT (id)
    DO UPDATE SET url = excluded.url, zone = excluded.zone, digest = excluded.digest, seen_at = excluded.seen_at
"""


class Member(NamedTuple):
    id: str
    url: str
    zone: str
    digest: str  # of the fleet file that it runs; "" for a simulated node
    joined_at: float  # Unix time, as is the next
    seen_at: float
    is_silent: bool


def report_member(database: Connection, node: NodeEntry, digest: str) -> None:
    database.execute(_REPORT, [node.id, node.url, node.zone, digest])


def remove_member(database: Connection, node_id: str) -> None:
    database.execute("DELETE FROM members WHERE id = ?", [node_id])


def forget_removed(database: Connection, staying: Sequence[str]) -> None:
    """For nodes that were removed while they were down. One that still runs stays, so that an operator sees it."""
    database.execute(f"DELETE FROM members WHERE {_IS_SILENT} AND id <> ALL (?)", [list(staying)])


def read_members(database: Connection) -> list[Member]:
    times = "extract(epoch FROM joined_at)::float8, extract(epoch FROM seen_at)::float8"
    rows = database.execute(f"SELECT id, url, zone, digest, {times}, {_IS_SILENT} FROM members ORDER BY id")
    return [Member(*row) for row in rows]
