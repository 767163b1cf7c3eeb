"""Reads and changes a fleet through its agents. The console and the command line both use it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
from msgspec.structs import replace

from stoker_core.auth import readonly_token
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.action import Action
from stoker_fleet.cache_change import TRIM_TIMEOUT_S, CacheChange, CacheOrder, DeviceResize
from stoker_fleet.client.account_client import AccountClient
from stoker_fleet.client.agent_link import CALL_TIMEOUT_S, AgentLink, UnreachableError
from stoker_fleet.client.agents import Agents, each, listed, operator_name
from stoker_fleet.client.bastion import bastion_middlewares
from stoker_fleet.client.elected_link import FAILOVER_S, ElectedLink
from stoker_fleet.client.incident_client import IncidentClient
from stoker_fleet.client.log_client import LogClient
from stoker_fleet.client.queue_client import QueueClient
from stoker_fleet.client.request_client import RequestClient
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry
from stoker_fleet.control import HistoryQuery, RoleChange
from stoker_fleet.fleet_file.files import read_token
from stoker_fleet.forecast import Forecast
from stoker_fleet.history.past import Past
from stoker_fleet.leadership import PROMOTE_PATH, Promotion
from stoker_fleet.operation import AutopilotMode, AutopilotSwitch, Cancellation, Change, Operation, Submission
from stoker_fleet.preview import Preview
from stoker_fleet.previews.cache import nodes_touched, preview_cache_change, sizes_after
from stoker_fleet.routes import RouteRecord, RoutesQuery
from stoker_fleet.session import fleet_session as fleet_session
from stoker_fleet.speculation import DRAFTS_PATH, DraftChange
from stoker_fleet.split import SPLITS_PATH
from stoker_fleet.split_view import split_change
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView, refresh_s_for

_STOP_TIMEOUT_S = 30.0
_PLANNING_TIMEOUT_S = 60.0  # the lead may have to ask a model hub


class FleetClient:
    def __init__(self, config: FleetConfig, session: aiohttp.ClientSession) -> None:
        self.config = config
        refresh_s = refresh_s_for(len(config.nodes))
        self._links = {node.id: AgentLink(node.id, node.url, session, refresh_s) for node in config.nodes}
        urls = {node.id: node.url for node in config.nodes}
        elected = ElectedLink(lambda: urls, config.lead, session) if config.store else None
        agents = self._agents = Agents(config, self._links, self.view, elected)
        self.requests = RequestClient(agents)
        self.logs = LogClient(agents)
        self.incidents = IncidentClient(agents)
        self.past = Past(agents)
        self.queue = QueueClient(agents)
        self.accounts = AccountClient(agents)

    async def refresh(self) -> FleetView:
        await asyncio.gather(*(link.refresh() for link in self._links.values()))
        if self.config.store:  # waiting for a lost lead must not make its successor look silent too
            aged = [self._links[node.id] for node in self.view().nodes if node.stale and not node.error]
            await asyncio.gather(*(link.refresh() for link in aged))
        return self.view()

    @asynccontextmanager
    async def following(self, on_change: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """Keep `view` current inside the block."""
        tasks = [asyncio.create_task(link.follow(on_change)) for link in self._links.values()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def follow(self) -> None:
        """Keep `view` current until cancelled."""
        async with self.following():
            await asyncio.Event().wait()

    def forget(self) -> None:
        """What it heard long ago would pass for nodes that have been silent since."""
        for link in self._links.values():
            link.status = link.error = None

    def view(self) -> FleetView:
        gateways = [link.status.gateway for link in self._links.values() if link.status and not link.error]
        routed = {worker for gateway in gateways if gateway and gateway.report for worker in gateway.report.workers}
        nodes = tuple(self._node_view(node, routed) for node in self.config.nodes)
        return FleetView(self.config.name, time.time(), self.config.targets, nodes, self._agents.lead_id)

    async def set_role(self, worker: WorkerStatus, role: Role) -> None:
        change = RoleChange(role, worker.incarnation or None, operator_name())
        await self._links[worker.node].post(f"/v1/workers/{worker.id}/role", change)

    async def act(self, action: Action) -> None:
        await self._links[action.node].post("/v1/actions", replace(action, actor=operator_name()))

    async def check_cache(self, change: CacheChange) -> Preview:
        """Raises `StokerError` for what a node would refuse too: only it knows its volumes."""
        preview = preview_cache_change(await self.refresh(), change)
        order = CacheOrder(change, sizes=sizes_after(self.view(), change), check_only=True)
        _, failures = await each(self._order_cache(node.id, order) for node in self._answering(change))
        if refusals := [failure for failure in failures if not isinstance(failure, UnreachableError)]:
            raise refusals[0]
        return preview

    async def change_cache(self, change: CacheChange) -> None:
        await self.check_cache(change)
        view = self.view()
        order = CacheOrder(change, secrets.token_hex(8), operator_name(), sizes_after(view, change))
        nodes = self._answering(change)
        failures: list[StokerError] = [
            UnreachableError(f"cannot reach {node.id} at {node.url}: {node.error}")
            for node in nodes_touched(view, change)
            if node.error
        ]
        # Nodes take turns to restart workers, in this order, so each must find that those before it have theirs.
        for batch in [[node] for node in nodes] if change.restarts else [nodes]:
            failures += (await each(self._order_cache(node.id, order) for node in batch))[1]
        if failures:
            raise StokerError(f"the {change.verb} has not reached every worker: {listed(failures)}")

    async def set_draft_length(self, model: str, tokens: DraftLength) -> None:
        change = DraftChange(model, tokens, operator_name())
        _, failures = await each(link.post(DRAFTS_PATH, change) for link in self._links.values())
        if failures:
            raise StokerError(f"the draft length has not reached every node: {listed(failures)}")

    async def set_split(self, model: str, to: str, percent: float) -> None:
        change = split_change(await self.refresh(), model, to, percent, operator_name())
        _, failures = await each(link.post(SPLITS_PATH, change) for link in self._links.values())
        if len(failures) == len(self._links):
            raise StokerError(f"no node has confirmed the split: {listed(failures)}")
        if failures:
            raise StokerError(f"gateways follow the new split, but it has not reached every node: {listed(failures)}")

    async def device_resizes(self, node_id: str) -> dict[str, DeviceResize]:
        """By worker."""
        return await self._links[node_id].ask("/v1/cache/resizes", None, dict[str, DeviceResize])

    async def routes(self, query: RoutesQuery) -> list[RouteRecord]:
        return (await self.routes_and_gaps(query))[0]

    async def routes_and_gaps(self, query: RoutesQuery) -> tuple[list[RouteRecord], list[StokerError]]:
        """Also why each gateway that is missing from them is."""
        links = self._agents.with_gateways
        answers, failures = await each(link.ask("/v1/routes", query, list[RouteRecord]) for link in links)
        if not answers:
            raise StokerError(f"no gateway answers: {listed(failures)}" if links else "the fleet has no gateway")
        records = sorted((record for answer in answers for record in answer), key=lambda record: record.at)
        return records[-query.count :], failures

    async def forecast(self, model: str) -> Forecast:
        return await self._lead.ask("/v1/lead/forecast", model, Forecast, _PLANNING_TIMEOUT_S)

    async def preview(self, change: Change) -> Preview:
        return await self._lead.ask("/v1/lead/preview", change, Preview, _PLANNING_TIMEOUT_S)

    async def submit(self, change: Change, confirm: str | None = None) -> Operation:
        submission = Submission(change, operator_name(), confirm)
        return await self._lead.ask("/v1/lead/operations", submission, Operation, _PLANNING_TIMEOUT_S)

    async def cancel(self, operation_id: int) -> None:
        await self._lead.post(f"/v1/lead/operations/{operation_id}/cancel", Cancellation(operator_name()))

    async def set_autopilot(self, mode: AutopilotMode) -> None:
        await self._lead.post("/v1/lead/autopilot", AutopilotSwitch(mode, operator_name()))

    async def history(self, count: int, before_id: int | None = None) -> list[Operation]:
        """The last `count` operations, oldest first."""
        return await self._lead.ask("/v1/lead/history", HistoryQuery(count, before_id), list[Operation])

    async def promote(self, node_id: str) -> None:
        """Returns once the lead has stepped down for it. Only in a fleet with a `store`."""
        await self._lead.post(PROMOTE_PATH, Promotion(node_id, operator_name()), FAILOVER_S)

    def link(self, node_id: str) -> AgentLink:
        return self._links[node_id]

    @property
    def _lead(self) -> AgentLink:
        return self._agents.lead

    async def stop_node(self, node_id: str, wait: bool = True) -> None:
        """Stop a node's gateway and workers, and then its agent."""
        await self._links[node_id].post("/v1/stop" if wait else "/v1/stop?wait=false", timeout_s=_STOP_TIMEOUT_S)

    def _answering(self, change: CacheChange) -> list[NodeView]:
        return [node for node in nodes_touched(self.view(), change) if not node.error]

    async def _order_cache(self, node_id: str, order: CacheOrder) -> None:
        await self._links[node_id].post("/v1/cache", order, TRIM_TIMEOUT_S + CALL_TIMEOUT_S)

    def _node_view(self, node: NodeEntry, routed: set[str]) -> NodeView:
        def as_configured(worker: WorkerEntry) -> WorkerStatus:
            state = State.READY if worker.id in routed else State.DOWN
            error = "its node agent cannot be reached, so its figures are unknown"
            return WorkerStatus(worker.id, node.id, worker.model, worker.role, state, error=error)

        link = self._links[node.id]
        workers = tuple(link.status.workers if link.status else map(as_configured, node.workers))
        return NodeView(node.id, node.url, link.status, link.age_s, link.error, workers, link.refresh_s)


@asynccontextmanager
async def connect(config: FleetConfig, readonly: bool = False) -> AsyncIterator[FleetClient]:
    """With `readonly`, or a token file that holds a read-only token, the agents themselves refuse every change."""
    token = read_token(config)
    middlewares = await bastion_middlewares(config)
    async with fleet_session(
        readonly_token(token) if readonly else token, config.tls, middlewares=middlewares
    ) as session:
        yield FleetClient(config, session)


async def read_fleet(config: FleetConfig, readonly: bool = False) -> FleetView:
    async with connect(config, readonly) as client:
        return await client.refresh()
