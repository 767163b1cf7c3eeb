"""What the autopilot may see and do."""

from typing import Protocol

from stoker_fleet.operation import AutopilotMode, Operation, Rebalance, Scale
from stoker_fleet.traffic import RequestShape
from stoker_fleet.view import FleetView


class Helm(Protocol):
    @property
    def mode(self) -> AutopilotMode: ...

    def view(self) -> FleetView: ...

    async def shapes(self, model: str, since: float) -> list[RequestShape]:
        """From every gateway that answers, the requests that arrived after that Unix time, oldest first."""

    def operations(self) -> list[Operation]:
        """Those under way and the last few, oldest first."""

    def worker_ceiling(self, model: str) -> int | None:
        """How many workers an operator last scaled it down to, unless one has scaled it up since."""

    async def begin(self, change: Rebalance | Scale, reason: str) -> None:
        """Record it in the autopilot's name, and start it. Raises `StokerError` if it is refused."""
