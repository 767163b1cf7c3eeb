"""Joins the queue to a gateway."""

from collections.abc import Iterator

import aiohttp
import prometheus_client
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from stoker_fleet.control import GatewaySpec
from stoker_fleet.leadership import latest_lead
from stoker_fleet.queue import Backlog, QueueReport, QueueStatus
from stoker_fleet.queue_wire import LEASE_S, PULL_PATH, Ending, Grant, LeasedItem, Origin, Outcome, Pull
from stoker_gateway.backend import Backend
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.lead_link import lead_link
from stoker_gateway.queue.batches import LeadBatches
from stoker_gateway.queue.items import run_item
from stoker_gateway.queue.pressure import pressures
from stoker_gateway.queue.puller import Puller
from stoker_gateway.routing.headroom import Pressure
from stoker_gateway.splitting import Splits


class QueueService(Collector):
    def __init__(
        self,
        spec: GatewaySpec,
        session: aiohttp.ClientSession,
        directory: Directory,
        dispatcher: Dispatcher,
        backend: Backend,
        splits: Splits,
        registry: prometheus_client.CollectorRegistry,
    ) -> None:
        """`backend` must neither measure nor bill: queued work stays out of the latencies, and the lead bills it."""
        self._models, self._directory, self._dispatcher, self._backend = spec.models, directory, dispatcher, backend
        self._splits = splits
        self._lead = lead_link(spec, session)
        self.batches = LeadBatches(self._lead)
        self._puller = Puller(spec.node, self._pull, self._room, self._run_item)
        description = "Attempts at queued items in this gateway, by how they ended"
        self._attempts = prometheus_client.Counter(
            "stoker_queue_attempts", description, ("model", "ending"), registry=registry
        )
        for model in spec.models:
            for ending in Ending:
                self._attempts.labels(model, ending.value)
        registry.register(self)

    async def run(self) -> None:
        await self._puller.run()

    def report(self) -> QueueReport:
        status, room = self._status, self._dispatcher.router.background_room
        rooms = {model: self._splits.room(model, room) for model in (status.models if status else ())}
        return QueueReport(self._puller.held, rooms, self._puller.error)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """The fleet's figures are the lead's, so every gateway gives the same, and none while the lead is away."""
        yield GaugeMetricFamily("stoker_queue_held_items", "Queued items in this gateway's hands", self._puller.held)
        if (status := self._status) is None:
            return
        yield GaugeMetricFamily("stoker_queue_paused", "1 while it is paused", status.settings.paused_by is not None)
        yield GaugeMetricFamily("stoker_queue_stored_bytes", "Of all batches and results", status.used_bytes)
        for name, description, field in (
            ("waiting_items", "The fleet's queued items that wait", "waiting"),
            ("running_items", "The fleet's queued items that run", "running"),
            ("oldest_wait_seconds", "How long the oldest queued item has waited", "oldest_wait_s"),
        ):
            family = GaugeMetricFamily(f"stoker_queue_{name}", description, labels=("model",))
            for model in self._models:
                family.add_metric((model,), getattr(status.models.get(model, Backlog()), field) or 0)
            yield family

    @property
    def _status(self) -> QueueStatus | None:
        statuses = self._directory.statuses
        lead_id = latest_lead((status.leadership for status in statuses), self._lead.node_id)
        return next((status.queue for status in statuses if status.id == lead_id), None)

    def _room(self) -> dict[str, int]:
        """Nothing is taken while requests wait here. An idle queue costs the lead no call."""
        dispatcher, status = self._dispatcher, self._status or QueueStatus()
        if status.models or self._puller.held:
            reported = pressures(self._directory.statuses)
            for worker in dispatcher.router.workers:
                worker.pressure = reported.get(worker.id, Pressure())
            dispatcher.reconsider()
        if status.settings.paused_by is not None:
            return {}
        models = (model for model, backlog in status.models.items() if backlog.waiting)
        return {model: self._splits.room(model, self._room_unless_awaited) for model in models}

    def _room_unless_awaited(self, model: str) -> int:
        dispatcher = self._dispatcher
        return 0 if dispatcher.admission.has_line(model) else dispatcher.router.background_room(model)

    async def _pull(self, pull: Pull) -> Grant:
        return await self._lead.ask(PULL_PATH, pull, Grant, LEASE_S / 2)

    async def _run_item(self, origin: Origin, item: LeasedItem) -> Outcome:
        outcome = await run_item(self._backend, origin, item)
        self._attempts.labels(origin.model, outcome.ending.value).inc()
        return outcome
