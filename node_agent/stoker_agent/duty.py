"""How a feature joins an agent."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import aiohttp
from aiohttp import web

from stoker_agent.node import Node
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.leadership import latest_lead


@dataclass(frozen=True)
class Post:
    """Where a duty is done."""

    fleet: FleetConfig
    node: Node
    directory: Path
    client: FleetClient  # its view is kept current only on the lead
    session: aiohttp.ClientSession  # sends the fleet's token, so it is for the fleet's own processes alone
    epoch: int | None = None  # of the lease, for a duty that lasts only as long as that term

    @property
    def leads(self) -> bool:
        """With a `store` it can change at any time, unless the duty was made for one term."""
        if self.fleet.store is None:
            return self.node.id == self.fleet.lead
        return self.epoch is not None or bool((leadership := self.node.leadership()) and leadership.acting)

    @property
    def lead_id(self) -> str:
        """As far as this agent knows."""
        named = latest_lead([self.node.leadership()], self.fleet.lead)
        return named if any(node.id == named for node in self.fleet.nodes) else self.fleet.lead


class Duty(Protocol):
    def routes(self) -> list[web.RouteDef]:
        """For the control API. Those under `READ_PREFIX` must change nothing: a read-only token may call them."""

    async def run(self) -> None:
        """Until cancelled. It must outlive its own failures, since an exception ends the agent."""


DutyFactory = Callable[[Post], Duty]
