"""The fleet as one client sees it, and the interface through which the console sees and changes it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from msgspec import Struct

from stoker_core.protocol import Role
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.action import Action
from stoker_fleet.cache_change import CacheChange
from stoker_fleet.event import Event
from stoker_fleet.forecast import Forecast
from stoker_fleet.incident import Incident, most_pressing_first
from stoker_fleet.leadership import Leadership
from stoker_fleet.operation import AutopilotMode, Change, LeadStatus, Operation
from stoker_fleet.preview import Preview
from stoker_fleet.queue import QueueStatus
from stoker_fleet.routes import RouteRecord, RoutesQuery
from stoker_fleet.sources import AccountSource, IncidentSource, LogSource, PastSource, QueueSource, RequestSource
from stoker_fleet.state import GatewayStatus, NodeStatus, State, WorkerStatus
from stoker_fleet.traffic import TrafficSample

REFRESH_S = 1.0
SLOWEST_REFRESH_S = 2.0
_SLOWEST_FROM_NODES = 33
_STALE_AFTER_REFRESHES = 3
STALE_AFTER_S = _STALE_AFTER_REFRESHES * REFRESH_S


def refresh_s_for(nodes: int) -> float:
    """How often each agent sends its figures to a reader of the whole fleet. A change of state never waits."""
    return SLOWEST_REFRESH_S if nodes >= _SLOWEST_FROM_NODES else REFRESH_S


class Targets(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The fleet's p90 latency goals, if it has any."""

    ttft_ms: float | None = None
    inter_token_ms: float | None = None


@dataclass(frozen=True)
class NodeView:
    id: str
    url: str
    status: NodeStatus | None  # the last one heard
    age_s: float | None  # of `status`
    error: str | None  # why its agent cannot be reached; None while connected, and before the first attempt ends
    workers: tuple[WorkerStatus, ...]  # from `status`; before one arrives, the fleet file's
    refresh_s: float = REFRESH_S  # how often a status is due

    @property
    def stale(self) -> bool:
        return self.error is not None or self.age_s is None or self.age_s > _STALE_AFTER_REFRESHES * self.refresh_s


@dataclass(frozen=True)
class FleetView:
    """The lists that it derives are worked out once and shared, so no reader may change one."""

    name: str
    at: float  # Unix time
    targets: Targets
    nodes: tuple[NodeView, ...]
    lead_id: str | None = None  # the last to hold the lease; with no `store`, the node that the fleet file names

    @cached_property
    def workers(self) -> list[WorkerStatus]:
        return [worker for node in self.nodes for worker in node.workers]

    @cached_property
    def gateways(self) -> list[GatewayStatus]:
        return [status.gateway for status in self._statuses if status.gateway]

    @cached_property
    def watch_only(self) -> bool:
        """Its servers are only read. It has no gateway, and `traffic` is what they count themselves."""
        return any(status.watching_since is not None for status in self._statuses)

    @property
    def traffic(self) -> list[TrafficSample]:
        """Every gateway's samples of the last `HISTORY_S`, in no order."""
        return [sample for status in self._statuses for sample in status.traffic]

    @cached_property
    def events(self) -> list[Event]:
        """Oldest first."""
        return sorted((event for status in self._statuses for event in status.events), key=lambda event: event.at)

    @cached_property
    def lead(self) -> LeadStatus | None:
        """As last heard."""
        leads = [status for status in self._statuses if status.lead]
        return max(leads, key=lambda status: status.epoch).lead if leads else None

    @cached_property
    def leaderships(self) -> list[Leadership]:
        """Of the agents that answer. Empty in a fleet with no `store`."""
        statuses = (node.status for node in self.nodes if not node.stale)
        return [status.leadership for status in statuses if status and status.leadership]

    @property
    def acting_lead(self) -> Leadership | None:
        """In a fleet with a `store`."""
        return next((each for each in self.leaderships if each.acting and each.lead == self.lead_id), None)

    @cached_property
    def queue(self) -> QueueStatus | None:
        """As last heard."""
        keepers = [status for status in self._statuses if status.queue]
        return max(keepers, key=lambda status: (status.id == self.lead_id, status.at)).queue if keepers else None

    @cached_property
    def incidents(self) -> list[Incident]:
        """The open ones and the last few, most pressing first. Of two reports of one, the later counts."""
        statuses = sorted(self._statuses, key=lambda status: status.at)
        by_id = {incident.id: incident for status in statuses for incident in status.incidents}
        return sorted(by_id.values(), key=most_pressing_first)

    @cached_property
    def open_incidents(self) -> list[Incident]:
        return [incident for incident in self.incidents if incident.closed_at is None]

    @cached_property
    def _statuses(self) -> list[NodeStatus]:
        return [node.status for node in self.nodes if node.status]

    def pool(self, model: str, role: Role) -> list[WorkerStatus]:
        """The serving workers of one role."""
        return [w for w in self.workers if w.model == model and w.role is role and w.state is State.READY]


class FleetSource(Protocol):
    @property
    def requests(self) -> RequestSource: ...

    @property
    def logs(self) -> LogSource: ...

    @property
    def incidents(self) -> IncidentSource: ...

    @property
    def past(self) -> PastSource: ...

    @property
    def queue(self) -> QueueSource: ...

    @property
    def accounts(self) -> AccountSource: ...

    def view(self) -> FleetView:
        """The latest state. Never waits for the network."""

    async def set_role(self, worker: WorkerStatus, role: Role) -> None:
        """Raises `StokerError` if refused, or if the worker has restarted since `worker` was read."""

    async def act(self, action: Action) -> None:
        """Returns once the node has recorded it, and will see it through. Raises `StokerError` if refused."""

    async def change_cache(self, change: CacheChange) -> None:
        """Returns once the nodes have recorded a resize, or the workers have trimmed.

        Raises `StokerError` if any node refuses, and then changes none; or, once the rest have it, to name those
        that cannot be reached.
        """

    async def set_draft_length(self, model: str, tokens: DraftLength) -> None:
        """Returns once the nodes have recorded it. Raises `StokerError` to name those that have not."""

    async def set_split(self, model: str, to: str, percent: float) -> None:
        """With no `to` it is off. Returns once the nodes have recorded it; raises `StokerError` to name the rest."""

    async def routes(self, query: RoutesQuery) -> list[RouteRecord]:
        """Of every gateway that answers, oldest first. Raises `StokerError` if none does."""

    # The rest go to the lead. Each raises `StokerError` if it refuses, or cannot be reached.

    async def forecast(self, model: str) -> Forecast: ...

    async def preview(self, change: Change) -> Preview: ...

    async def submit(self, change: Change, confirm: str | None = None) -> Operation:
        """Returns once the lead has recorded it. `view().lead` then shows its progress."""

    async def cancel(self, operation_id: int) -> None: ...

    async def promote(self, node_id: str) -> None:
        """Returns once the lead has stepped down for it."""

    async def set_autopilot(self, mode: AutopilotMode) -> None: ...

    async def history(self, count: int, before_id: int | None = None) -> list[Operation]: ...
