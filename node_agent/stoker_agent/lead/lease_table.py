"""The lease, as one row in PostgreSQL. Only the database's clock says whether it has run out."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stoker_agent.database.choice import postgres_of
from stoker_agent.database.interface import Connection
from stoker_agent.lead.admittance import Admittance
from stoker_agent.lead.election import LEASE_S, Lease
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig
from stoker_fleet.operation import LEAD

_PATIENCE_S = 2.0
_NEXT_END = f"clock_timestamp() + interval '{LEASE_S} seconds'"

Result = TypeVar("Result")


class PostgresLease:
    def __init__(self, fleet: FleetConfig, admittance: Admittance, stay_connected: bool) -> None:
        """Without `stay_connected` it hangs up after each read, since a server has only so many connections."""
        self._database = postgres_of(fleet).connect(patience_s=_PATIENCE_S)
        self._admittance, self._stay_connected = admittance, stay_connected
        self._thread = ThreadPoolExecutor(1, "lease")

    async def read(self) -> Lease:
        left_s = "extract(epoch FROM expires_at - clock_timestamp())::float8"
        query = f"SELECT epoch, holder, {left_s}, successor, (SELECT migrated IS NOT NULL FROM format) FROM lease"
        rows = await self.visit(lambda database: database.execute(query))
        if len(rows) != 1:
            raise StokerError(f"the store's table `lease` has {len(rows)} rows, and must have one")
        epoch, holder, left, successor, was_filled = rows[0]
        await self._admittance.check(epoch, was_filled)
        return Lease(epoch, holder or "", left, successor or "")

    async def take(self, node_id: str, seen_epoch: int, epoch: int) -> bool:
        """A change of epoch waits for the last lead's open transactions, and fails its later ones."""
        change = f"UPDATE lease SET epoch = ?, holder = ?, successor = NULL, expires_at = {_NEXT_END}"
        statement = f"{change} WHERE epoch = ? AND expires_at <= clock_timestamp() RETURNING epoch"
        return bool(await self._run(statement, epoch, node_id, seen_epoch, audit=(f"leads, in epoch {epoch}", node_id)))

    async def renew(self, epoch: int) -> bool:
        return bool(await self._run(f"UPDATE lease SET expires_at = {_NEXT_END} WHERE epoch = ? RETURNING 1", epoch))

    async def release(self, epoch: int, successor: str, actor: str) -> None:
        statement = "UPDATE lease SET expires_at = clock_timestamp(), successor = ? WHERE epoch = ? RETURNING 1"
        audit = (f"handed over to {successor}", actor) if successor else None
        await self._run(statement, successor or None, epoch, audit=audit)

    async def visit(self, work: Callable[[Connection], Result]) -> Result:
        """One short transaction on the election's connection, since a renewal waits for it."""

        def transact() -> Result:
            try:
                with self._database.transaction():
                    return work(self._database)
            finally:
                if not self._stay_connected:
                    self._database.close()

        return await asyncio.wrap_future(self._thread.submit(transact))

    def close(self) -> None:
        self._thread.submit(self._database.close)
        self._thread.shutdown(wait=False)

    async def _run(self, statement: str, *values: object, audit: tuple[str, str] | None = None) -> list[Any]:
        def transact() -> list[Any]:
            with self._database.transaction():
                rows = self._database.execute(statement, values)
                if rows and audit:
                    self._database.audit(LEAD, *audit)
                return rows

        return await asyncio.wrap_future(self._thread.submit(transact))
