"""Keeps a connection to every serving worker."""

import asyncio
import logging
from typing import Protocol

import aiohttp
import msgspec

from stoker_core.channel import HEARTBEAT_S, Channel
from stoker_core.errors import StokerError
from stoker_core.protocol import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, FromWorker, Offer
from stoker_fleet.client.agent_link import LINK_ERRORS, AgentLink, describe_failure
from stoker_fleet.control import GatewaySpec
from stoker_fleet.state import SERVING_STATES, NodeStatus, WorkerStatus
from stoker_fleet.view import refresh_s_for
from stoker_gateway.backend import RequestError
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.routing.load import Place

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 30.0
_RECONNECT_S = 1.0
_SETTLING_S, _SETTLING_POLL_S = 5.0, 0.05  # after the gateway's start
_PAUSE_PER_AGENT_S = 0.001  # a look at all agents for each message of any would be quadratic
_DECODER: msgspec.msgpack.Decoder[FromWorker] = msgspec.msgpack.Decoder(FromWorker)


class Learner(Protocol):
    """Keeps what a backend needs to know of each version."""

    async def learn(self, url: str, offer: Offer) -> None:
        """Just before that worker joins. A `StokerError` keeps it out."""

    def forget(self) -> None:
        """Workers and versions may have left the fleet."""


class Directory:
    """Agents say where workers are. While an agent is away, what it last said stands."""

    def __init__(
        self, spec: GatewaySpec, session: aiohttp.ClientSession, dispatcher: Dispatcher, learner: Learner
    ) -> None:
        self._node_id = spec.node
        refresh_s = refresh_s_for(len(spec.nodes))
        self._agents = [AgentLink(node_id, url, session, refresh_s) for node_id, url in spec.nodes.items()]
        self._followers: dict[AgentLink, asyncio.Task[None]] = {}
        self._heard = asyncio.Event()
        self._session = session
        self._dispatcher = dispatcher
        self._learner = learner
        self._wanted: dict[str, str] = {}  # worker id by URL
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._refusals: dict[str, str] = {}
        self._learning = asyncio.Lock()
        self._only_for: dict[str, set[str]] = {}  # the owners of each model that has no shared worker
        self._settled_at_s = 0.0

    @property
    def statuses(self) -> list[NodeStatus]:
        """Of the agents that answer."""
        return [agent.status for agent in self._agents if agent.status and not agent.error]

    @property
    def warnings(self) -> list[str]:
        router, versions = self._dispatcher.router, self._dispatcher.versions
        offers = {(w.offer.model, w.offer.version): w.offer for w in router.workers}
        conflicts = {key: versions.conflict(offer) for key, offer in offers.items()}
        unreleased = [(w.id, conflicts[w.offer.model, w.offer.version]) for w in router.workers if w.open]
        idle = [f"{worker_id} takes no traffic: {conflict}" for worker_id, conflict in unreleased if conflict]
        full = [f"{w.id} caches more blocks than this gateway indexes" for w in router.workers if w.index.full]
        return [*self._refusals.values(), *idle, *full, *router.refused_pairs()]

    async def settle(self, name: str) -> None:
        """Waits for a new gateway to meet the model's workers. It may be back before a load balancer missed it."""
        clock = asyncio.get_running_loop().time
        while clock() < self._settled_at_s and not self._has_met(name) and self._expects_worker_of(name):
            await asyncio.sleep(_SETTLING_POLL_S)

    def _has_met(self, name: str) -> bool:
        return any(worker.offer.model == name for worker in self._dispatcher.router.workers)

    def _expects_worker_of(self, name: str) -> bool:
        if not all(agent.status or agent.error for agent in self._agents):
            return True
        workers = (worker for status in self.statuses for worker in status.workers)
        return any(w.model == name and w.state in SERVING_STATES and w.url not in self._refusals for w in workers)

    def is_closed_to(self, name: str, tenant: str) -> bool:
        """Whether every worker of the model, in whatever state, is reserved for another."""
        return name in self._only_for and tenant not in self._only_for[name]

    def require_open_to(self, name: str, tenant: str) -> None:
        if self.is_closed_to(name, tenant):
            message = "Every worker of this model is reserved for another tenant."
            raise RequestError(403, message, code="model_reserved", param="model")

    def set_nodes(self, nodes: dict[str, str]) -> None:
        """Each agent's URL, by node id. Connections to workers are left as they are."""
        known = {(agent.node_id, agent.url): agent for agent in self._agents}
        if known.keys() != set(nodes.items()):
            refresh_s = refresh_s_for(len(nodes))
            self._agents = [known.get(node) or AgentLink(*node, self._session, refresh_s) for node in nodes.items()]
            self._heard.set()

    async def run(self) -> None:
        self._settled_at_s = asyncio.get_running_loop().time() + _SETTLING_S
        self._heard.set()
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._heard.wait()
                self._heard.clear()
                for agent in self._followers.keys() - self._agents:
                    self._followers.pop(agent).cancel()
                for agent in self._agents - self._followers.keys():
                    self._followers[agent] = tasks.create_task(agent.follow(self._heard.set))
                self._read_statuses()
                for url in self._wanted.keys() - self._connections.keys():
                    self._connections[url] = tasks.create_task(self._keep_connected(url))
                await asyncio.sleep(len(self._agents) * _PAUSE_PER_AGENT_S)

    def _read_statuses(self) -> None:
        statuses = [agent.status for agent in self._agents if agent.status]
        # A node that is away, or was not restarted, may hold a release from before the fleet file was edited.
        sources = next((status.sources for status in statuses if status.id == self._node_id), {})
        releases = (release for status in statuses for release in status.releases)
        self._dispatcher.versions.follow(r for r in releases if sources.get(r.model, r.origin) == r.origin)
        workers = [worker for status in statuses for worker in status.workers]
        self._note_places(workers, all_heard=len(statuses) == len(self._agents))
        self._dispatcher.reconsider()
        self._learner.forget()
        self._wanted = {w.url: w.id for w in workers if w.url and w.state in SERVING_STATES}
        self._wanted |= {w.replacement.url: w.id for w in workers if w.replacement and w.replacement.url}

    def _note_places(self, workers: list[WorkerStatus], *, all_heard: bool) -> None:
        self._dispatcher.place({w.id: Place(w.zone, w.reserved_for) for w in workers})
        owners: dict[str, set[str]] = {}
        for worker in workers if self._dispatcher.owners and all_heard else ():
            owners.setdefault(worker.model, set()).add(worker.reserved_for)
        self._only_for = {model: tenants for model, tenants in owners.items() if "" not in tenants}

    async def _keep_connected(self, url: str) -> None:
        """An open connection is its own proof of life; the agent's word only decides whether to try again."""
        while worker_id := self._wanted.get(url):
            try:
                await self._use_worker(url)
            except StokerError as error:
                refusal = f"{worker_id} takes no traffic: {error}"
                if self._refusals.get(url) != refusal:
                    log.warning("%s", refusal)
                self._refusals[url] = refusal
            except LINK_ERRORS as error:
                log.info("cannot reach %s: %s", worker_id, describe_failure(error))
            await asyncio.sleep(_RECONNECT_S)
        self._refusals.pop(url, None)
        del self._connections[url]

    async def _use_worker(self, url: str) -> None:
        async with (
            asyncio.timeout(_CONNECT_TIMEOUT_S) as deadline,
            self._session.ws_connect(
                f"{url}/v1/requests", heartbeat=HEARTBEAT_S, max_msg_size=MAX_MESSAGE_BYTES
            ) as socket,
        ):
            offer = _read_offer(await socket.receive())
            async with self._learning:
                if conflict := self._dispatcher.conflict(offer):
                    raise StokerError(conflict)
                await self._learner.learn(url, offer)
            deadline.reschedule(None)
            self._refusals.pop(url, None)
            await self._serve_through(offer, Channel(socket))

    async def _serve_through(self, offer: Offer, channel: Channel) -> None:
        worker, link = self._dispatcher.join(offer, channel.send, channel.close)
        if worker not in self._dispatcher.router.workers:  # it is retiring
            return
        log.info("%s joined as %s, with version %s", offer.worker_id, offer.role, offer.version)

        def on_message(message: FromWorker) -> None:
            if isinstance(message, Offer):
                self._dispatcher.update(worker, message)
            else:
                link.receive(message)

        try:
            await channel.run(_DECODER, on_message)
        finally:
            log.warning("%s left, with version %s", offer.worker_id, offer.version)
            self._dispatcher.leave(worker)


def _read_offer(frame: aiohttp.WSMessage) -> Offer:
    if frame.type is not aiohttp.WSMsgType.BINARY:
        raise ConnectionResetError("it closed the connection")
    offer = msgspec.msgpack.decode(frame.data, type=Offer)
    if offer.protocol_version != PROTOCOL_VERSION:
        raise StokerError(f"protocol_version differs ({offer.protocol_version}, and {PROTOCOL_VERSION} here)")
    return offer
