"""Tells the fleet's webhooks of incidents."""

from collections.abc import Callable

from stoker_fleet.config import FleetConfig
from stoker_fleet.incident import Incident


class Pager:
    def __init__(self, fleet: FleetConfig, journal: Callable[[str, str], None]) -> None:
        self._fleet, self._journal = fleet, journal

    def page(self, incident: Incident, on_delivered: Callable[[], None] = lambda: None) -> None:
        """Of its opening, or of its end if it has `closed_at`. Never waits and never fails."""

    async def send_test_page(self) -> list[str]:
        """Says how each webhook took it. Raises `StokerError` if there is none, or any did not."""
        raise NotImplementedError

    async def run(self) -> None:
        """Delivers pages, until cancelled."""
