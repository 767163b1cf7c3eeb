"""The lead's dealings with the nodes: what they last said, and orders that outlast a hiccup."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from stoker_agent.lead.election import Term
from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.operation import LEAD
from stoker_fleet.orders import Instruction, Order, Publish
from stoker_fleet.release import Release
from stoker_fleet.state import NodeStatus, State, WorkerStatus
from stoker_fleet.stored import Version
from stoker_fleet.view import FleetView

NODE_PATIENCE_S = 60.0
WATCH_S = 0.1
_RETRY_S = 0.5

Found = TypeVar("Found")


class OutOfReachError(StokerError):
    """A step cannot be taken, through no fault of the change: its node is lost, or its worker was broken already."""


class Crew:
    def __init__(self, client: FleetClient, term: Term | None = None) -> None:
        self.client = client
        self.config = client.config
        self.lead_id = term.node_id if term else client.config.lead
        self.epoch = 0
        self._term = term
        self._started_s = time.monotonic()

    def view(self) -> FleetView:
        return self.client.view()

    def statuses(self) -> list[NodeStatus]:
        """As last heard."""
        return [status for node in self.config.nodes if (status := self.client.link(node.id).status)]

    def workers(self, model: str) -> list[WorkerStatus]:
        """Those of a silent node cannot be counted on, whatever it last said."""
        return [
            replace(worker, state=State.DOWN) if node.stale else worker
            for node in self.view().nodes
            for worker in node.workers
            if worker.model == model and not worker.retiring
        ]

    def silent_nodes(self) -> set[str]:
        return {node.id for node in self.view().nodes if node.stale}

    def release(self, model: str) -> Release | None:
        origin = self.config.source_of(model)
        return max(
            (each for each in self._releases(model) if each.origin == origin),
            key=lambda each: each.serial,
            default=None,
        )

    def version(self, model: str) -> Version | None:
        """The one that answers to its name; None until a worker has loaded one."""
        workers, release = self.workers(model), self.release(model)
        counts = Counter(worker.version for worker in workers if worker.version)
        if release:  # a rollout that could be neither finished nor undone may have left only its candidate
            only_candidate = release.candidate and release.candidate.id in counts and release.current.id not in counts
            return release.candidate if only_candidate else release.current
        for version_id, _ in counts.most_common(1):
            sizes = [w.report.weight_bytes for w in workers if w.report and w.report.version == version_id]
            return Version(version_id, self.config.source_of(model), max(sizes, default=0))
        return None

    async def publish(
        self,
        model: str,
        current: Version,
        previous: Version | None,
        candidate: Version | None = None,
        canary_share: float | None = None,
    ) -> Release:
        """The lead's own node must record it. The others are tried once, and caught up later."""
        serial = 1 + max((release.serial for release in self._releases(model)), default=0)
        release = Release(model, self.config.source_of(model), serial, current, previous, candidate, canary_share)
        await self.order(self.lead_id, Publish(release), LEAD)
        others = [node.id for node in self.view().nodes if not node.stale and node.id != self.lead_id]
        await asyncio.gather(*(self.mention(node_id, Publish(release)) for node_id in others))
        return release

    async def remember_version(self, model: str) -> None:
        """Before a model loses workers. With no release, only they know its version and keep it in the stores."""
        if self.release(model) is None and (version := self.version(model)):
            await self.publish(model, version, None)

    async def order(self, node_id: str, instruction: Instruction, actor: str) -> None:
        """Returns once the node's status shows it. Raises `OutOfReachError`, or `StokerError` if the node refuses."""
        while True:
            self._check_patience(node_id)
            with suppress(UnreachableError):
                at = await self._send(node_id, instruction, actor)
                break
            await asyncio.sleep(_RETRY_S)
        await self.until(node_id, lambda status: status.at >= at or None)

    async def mention(self, node_id: str, instruction: Instruction | None) -> None:
        """One try, whatever comes of it."""
        with suppress(StokerError):
            await self._send(node_id, instruction, LEAD)

    async def until(self, node_id: str, probe: Callable[[NodeStatus], Found | None]) -> Found:
        link = self.client.link(node_id)
        while link.status is None or (found := probe(link.status)) is None:
            self._check_patience(node_id)
            await asyncio.sleep(WATCH_S)
        return found

    async def _send(self, node_id: str, instruction: Instruction | None, actor: str) -> float:
        if self._term and not self._term.live:
            await asyncio.Event().wait()  # to be cancelled: an error would fail a step that the next lead can take
        return await self.client.link(node_id).ask("/v1/orders", Order(self.epoch, actor, instruction), float)

    def _releases(self, model: str) -> list[Release]:
        return [release for status in self.statuses() for release in status.releases if release.model == model]

    def _check_patience(self, node_id: str) -> None:
        age_s = self.client.link(node_id).age_s
        if (time.monotonic() - self._started_s if age_s is None else age_s) > NODE_PATIENCE_S:
            raise OutOfReachError(f"{node_id} has not answered for over {NODE_PATIENCE_S:g} s")


def worker_of(status: NodeStatus, worker_id: str) -> WorkerStatus | None:
    return next((worker for worker in status.workers if worker.id == worker_id), None)
