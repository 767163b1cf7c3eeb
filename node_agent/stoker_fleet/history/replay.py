"""The past, as a `FleetSource`. It shows one moment, and changes nothing."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NoReturn

from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.action import Action
from stoker_fleet.api_keys import KeyChange, KeyList, KeyTerms
from stoker_fleet.cache_change import CacheChange
from stoker_fleet.forecast import Forecast
from stoker_fleet.history.archive import Archive, Moment
from stoker_fleet.history.scene import gap_view, view_of
from stoker_fleet.incident import Incident, IncidentsQuery, Triage, was_open_in
from stoker_fleet.logs import LogPage, LogQuery
from stoker_fleet.operation import AutopilotMode, Change, Operation
from stoker_fleet.preview import Preview
from stoker_fleet.queue import QueueChange
from stoker_fleet.routes import RouteRecord, RoutesQuery
from stoker_fleet.state import WorkerStatus
from stoker_fleet.tracing import RequestRecord, RequestsQuery, TransferPath
from stoker_fleet.trial import Trial, TrialDelta
from stoker_fleet.usage_report import UsageQuery, UsageReport
from stoker_fleet.view import FleetView


@dataclass(frozen=True)
class Scene:
    view: FleetView
    first_at: float  # of the whole recording
    last_at: float
    gap: tuple[float | None, float | None] | None = None  # the frames at its ends, if the moment is in one


async def scene_of(moment: Moment, asked_at: float, like: FleetView) -> Scene:
    """Of a recording that is not empty. A gap has the nodes of `like`."""
    assert moment.first_at is not None and moment.last_at is not None
    if moment.at is None:
        return Scene(gap_view(like, asked_at), moment.first_at, moment.last_at, moment.gap)
    return Scene(await asyncio.to_thread(view_of, moment), moment.first_at, moment.last_at)


class Replay:
    def __init__(self, past: Archive, scene: Scene, bundle: str | None = None) -> None:
        self.past = past
        self.scene = scene
        self.bundle = bundle  # its file's name
        self.requests = _Requests()
        self.logs = _Logs()
        self.queue = _Queue()
        self.accounts = _Accounts()
        self.incidents = _Incidents(self)

    def view(self) -> FleetView:
        return self.scene.view

    async def routes(self, query: RoutesQuery) -> list[RouteRecord]:
        """Those of the slowest requests."""
        reports = [gateway.report for gateway in self.view().gateways if gateway.report]
        routes = [record.route for report in reports for record in report.traces.slowest if record.route]
        wanted = [route for route in routes if query.request_id in ("", route.request_id)]
        return sorted(wanted, key=lambda route: route.at)[-query.count :]

    async def history(self, count: int, before_id: int | None = None) -> list[Operation]:
        lead = self.view().lead
        return [each for each in (lead.operations if lead else []) if before_id is None or each.id < before_id][-count:]

    async def forecast(self, model: str) -> Forecast:
        raise StokerError("forecasts are not recorded")

    async def set_role(self, worker: WorkerStatus, role: Role) -> None:
        _refuse()

    async def act(self, action: Action) -> None:
        _refuse()

    async def change_cache(self, change: CacheChange) -> None:
        _refuse()

    async def set_draft_length(self, model: str, tokens: DraftLength) -> None:
        _refuse()

    async def set_split(self, model: str, to: str, percent: float) -> None:
        _refuse()

    async def preview(self, change: Change) -> Preview:
        _refuse()

    async def submit(self, change: Change, confirm: str | None = None) -> Operation:
        _refuse()

    async def cancel(self, operation_id: int) -> None:
        _refuse()

    async def promote(self, node_id: str) -> None:
        _refuse()

    async def set_autopilot(self, mode: AutopilotMode) -> None:
        _refuse()


class _Requests:
    async def find(self, query: RequestsQuery) -> list[RequestRecord]:
        raise StokerError("only the slowest requests are recorded")

    async def transfers(self) -> list[TransferPath]:
        raise StokerError("only a sample of the paths is recorded")

    async def cancel(self, request: RequestRecord) -> None:
        _refuse()

    def try_prompt(self, trial: Trial) -> AsyncGenerator[TrialDelta, None]:
        _refuse()


class _Logs:
    async def read(self, query: LogQuery) -> LogPage:
        raise StokerError("logs are not recorded: they stay on their nodes, where `stoker logs` reads them")


class _Queue:
    async def change(self, change: QueueChange) -> None:
        _refuse()


class _Accounts:
    async def usage(self, query: UsageQuery) -> UsageReport:
        raise StokerError("usage and keys are not recorded")

    async def keys(self) -> KeyList:
        raise StokerError("usage and keys are not recorded")

    async def create_key(self, terms: KeyTerms) -> tuple[str, KeyChange]:
        _refuse()

    async def revoke_key(self, key_id: str) -> KeyChange:
        _refuse()


class _Incidents:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay

    async def find(self, query: IncidentsQuery) -> list[Incident]:
        """As they stood then."""
        found = [incident for incident in self._replay.view().incidents if was_open_in(incident, query)]
        return sorted(found, key=lambda incident: -incident.opened_at)[: query.count]

    async def triage(self, triage: Triage) -> None:
        _refuse()

    async def send_test_page(self) -> list[str]:
        _refuse()


def _refuse() -> NoReturn:
    raise StokerError("this is a replay, so nothing can be changed")
