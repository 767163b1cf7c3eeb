"""A client's links to all of a fleet's agents."""

import asyncio
import getpass
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.config import FleetConfig
from stoker_fleet.leadership import latest_lead
from stoker_fleet.view import FleetView

_MOST_NAMED_FAILURES = 8

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Agents:
    config: FleetConfig
    links: dict[str, AgentLink]  # by node id
    view: Callable[[], FleetView]
    elected: AgentLink | None = None  # in a fleet with a `store`

    @property
    def lead(self) -> AgentLink:
        """For calls. Its status is that of `links[lead_id]`."""
        return self.elected or self.links[self.config.lead]

    @property
    def lead_id(self) -> str:
        """As last heard."""
        named = latest_lead((link.status.leadership for link in self.links.values() if link.status), self.config.lead)
        return named if named in self.links else self.config.lead

    @property
    def with_gateways(self) -> list[AgentLink]:
        return [self.links[node.id] for node in self.config.nodes if node.gateway]


async def each(calls: Iterable[Awaitable[Answer]]) -> tuple[list[Answer], list[StokerError]]:
    """All at once: the answers, and the failures."""
    answers, failures = [], []
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(outcome, StokerError):
            failures.append(outcome)
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            answers.append(outcome)
    return answers, failures


def listed(failures: list[StokerError]) -> str:
    more = len(failures) - _MOST_NAMED_FAILURES
    return "; ".join(map(str, failures[:_MOST_NAMED_FAILURES])) + (f"; and {more} more" if more > 0 else "")


def operator_name() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}".encode(errors="replace").decode()[:200]
