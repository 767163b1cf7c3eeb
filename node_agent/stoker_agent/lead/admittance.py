"""Keeps a fleet that was given a `store` from leading out of an empty one, while its data is still in SQLite."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import StoreError
from stoker_agent.database.loading import check_vacant
from stoker_fleet.client.fleet_client import FleetClient

_ASK_S = 2.0  # for the other agents, some of which may not be up yet
_ASK_AGAIN_S = 30.0


class Admittance:
    def __init__(self, client: FleetClient, node_id: str, directory: Path, sqlite_lead: str) -> None:
        """The files are looked at once, since nothing writes to them while this agent holds the node's lock."""
        self._client, self._fleet, self._id, self._directory = client, client.config, node_id, directory
        self._sqlite_lead = sqlite_lead if self._is_member(sqlite_lead) else ""
        self._asks_again_s = 0.0
        try:
            check_vacant(FileStore(directory, simulated=self._fleet.simulation is not None))
            self._has_data = False
        except StoreError:  # a damaged file may hold some too
            self._has_data = True

    async def check(self, epoch: int, was_filled: bool) -> None:
        """Raises `StoreError` if this node may not stand. `was_filled` is by a migration or a restore."""
        if self._has_data and not was_filled:
            raise StoreError(
                f"the store lacks the keys, usage, operations or queue in {self._id}'s SQLite files. End its agent "
                f"with SIGTERM, and run `stoker store migrate --node {self._id}` there. To do without them, move "
                f"the lead's files out of {self._directory} instead"
            )
        if epoch == 0 and (first := await self._first_lead()) != self._id:
            raise StoreError(
                f"the store is new, and waits for {first} to lead first, or to bring its SQLite data with "
                f"`stoker store migrate --node {first}`. If it is gone for good, take it out of the fleet file"
            )

    async def _first_lead(self) -> str:
        """The only node that can tell whether there is data to bring. A node that is new has to ask who that is."""
        if not self._sqlite_lead and time.monotonic() >= self._asks_again_s:
            self._asks_again_s = time.monotonic() + _ASK_AGAIN_S
            with suppress(TimeoutError):
                await asyncio.wait_for(self._client.refresh(), _ASK_S)
            named = (node.status.sqlite_lead for node in self._client.view().nodes if node.status)
            self._sqlite_lead = next(filter(self._is_member, named), "")
        return self._sqlite_lead or self._fleet.lead

    def _is_member(self, node_id: str) -> bool:
        return any(node.id == node_id for node in self._fleet.nodes)
