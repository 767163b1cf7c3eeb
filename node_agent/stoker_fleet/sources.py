"""The parts of a `FleetSource` beyond its state. Every call raises `StokerError` if it is refused or gets no answer."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Protocol

from stoker_fleet.incident import Incident, IncidentsQuery, Triage
from stoker_fleet.logs import LogPage, LogQuery
from stoker_fleet.queue import QueueChange
from stoker_fleet.timeline import TimelineEntry
from stoker_fleet.tracing import RequestRecord, RequestsQuery, TransferPath
from stoker_fleet.trial import Trial, TrialDelta

if TYPE_CHECKING:  # they import the control API, which imports this
    from stoker_fleet.api_keys import KeyChange, KeyList, KeyTerms
    from stoker_fleet.usage_report import UsageQuery, UsageReport


class RequestSource(Protocol):
    async def find(self, query: RequestsQuery) -> list[RequestRecord]:
        """Of every gateway that answers."""

    async def cancel(self, request: RequestRecord) -> None: ...

    async def transfers(self) -> list[TransferPath]:
        """Every path of the last minute, of which a gateway's report holds only a sample."""

    def try_prompt(self, trial: Trial) -> AsyncGenerator[TrialDelta, None]:
        """Closing it stops the work."""


class LogSource(Protocol):
    async def read(self, query: LogQuery) -> LogPage: ...


class IncidentSource(Protocol):
    async def find(self, query: IncidentsQuery) -> list[Incident]: ...

    async def triage(self, triage: Triage) -> None: ...

    async def send_test_page(self) -> list[str]:
        """Says how each webhook took it."""


class PastSource(Protocol):
    async def timeline(self, since: float, until: float) -> list[TimelineEntry]:
        """Oldest first."""


class QueueSource(Protocol):
    async def change(self, change: QueueChange) -> None:
        """Returns once it is on the lead's disk."""


class AccountSource(Protocol):
    async def usage(self, query: UsageQuery) -> UsageReport: ...

    async def keys(self) -> KeyList: ...

    async def create_key(self, terms: KeyTerms) -> tuple[str, KeyChange]:
        """With its secret, which nothing keeps."""

    async def revoke_key(self, key_id: str) -> KeyChange: ...
