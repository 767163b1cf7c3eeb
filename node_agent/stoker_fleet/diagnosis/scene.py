"""One view, with the figures that several rules need worked out once, and only if asked for."""

from collections.abc import Container, Iterable
from functools import cached_property

from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.diagnosis.finding import Key
from stoker_fleet.diagnosis.memory import Memory, Work
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.incident import IncidentKind
from stoker_fleet.operation import Advice, LeadStatus, ModelStatus
from stoker_fleet.previews.direct import describe_pools
from stoker_fleet.split_view import takers_of
from stoker_fleet.state import GatewayReport, NodeStatus, State, WorkerStatus
from stoker_fleet.traffic import TrafficSample
from stoker_fleet.view import FleetView

RECENT_S = 10.0
UNHARMED, CAPACITY_LEFT = "No ", ". Capacity left: "  # how an impact with no known harm begins, and its second part
_LEAST_TIMED = 3  # latencies, for a percentile to mean anything


class Scene:
    def __init__(self, view: FleetView, memory: Memory, open_keys: Container[Key] = ()) -> None:
        self.view, self.memory, self.now = view, memory, view.at
        self._open_keys = open_keys
        self.leaving = {node_id for node_id, past in memory.nodes.items() if past.farewell_at is not None}
        self.nodes: dict[str, NodeStatus] = {  # those whose word holds now
            node.id: node.status
            for node in view.nodes
            if node.status and not node.stale and node.id not in self.leaving
        }
        self.workers = {worker.id: worker for node in view.nodes if node.id in self.nodes for worker in node.workers}

    def is_open(self, kind: IncidentKind, scope: str) -> bool:
        """For rules that let go at a lower level than they take hold."""
        return Key(kind, scope) in self._open_keys

    def disturbed_within(self, worker_id: str, span_s: float) -> bool:
        past = self.memory.workers.get(worker_id)
        return past is not None and past.disturbed_at is not None and self.now - past.disturbed_at < span_s

    def recent_work(self, model: str) -> Work:
        return self.memory.work(model, self.now - RECENT_S, self.now)

    @cached_property
    def pools(self) -> dict[str, dict[Role, list[WorkerStatus]]]:
        """The ready workers, by model."""
        pools: dict[str, dict[Role, list[WorkerStatus]]] = {}
        for worker in self.workers.values():
            if worker.state is State.READY:
                pools.setdefault(worker.model, {}).setdefault(worker.role, []).append(worker)
        return pools

    @cached_property
    def servers(self) -> list[WorkerStatus]:
        """The external workers."""
        return [worker for worker in self.workers.values() if worker.external and not worker.retiring]

    @cached_property
    def native_pools(self) -> dict[str, dict[Role, list[WorkerStatus]]]:
        """Those of `pools` that our own engine serves."""
        external = {worker.model for worker in self.servers}
        return {model: pools for model, pools in self.pools.items() if model not in external}

    @cached_property
    def node_of(self) -> dict[str, str]:
        """By the id of any worker or node, heard or not."""
        return {node.id: node.id for node in self.view.nodes} | {w.id: w.node for w in self.view.workers}

    @cached_property
    def gateways(self) -> list[GatewayReport]:
        return [node.gateway.report for node in self.nodes.values() if node.gateway and node.gateway.report]

    @cached_property
    def routed(self) -> set[str]:
        """The workers that some gateway is connected to."""
        return {worker_id for gateway in self.gateways for worker_id in gateway.workers}

    @cached_property
    def lead(self) -> LeadStatus | None:
        return self.view.lead

    @cached_property
    def recent(self) -> TrafficSample:
        return TrafficSample.merged(self.samples(0, RECENT_S))

    def samples(self, youngest_s: float, oldest_s: float) -> list[TrafficSample]:
        """By each node's own clock, which need not agree with this one."""
        return [
            sample
            for node in self.nodes.values()
            for sample in node.traffic
            if node.at - oldest_s < sample.second <= node.at - youngest_s
        ]

    def model_status(self, model: str) -> ModelStatus | None:
        return next((each for each in self.lead.models if each.name == model), None) if self.lead else None

    def advice(self, model: str) -> Advice | None:
        status = self.model_status(model)
        return status.advice if status else None

    @cached_property
    def has_several_models(self) -> bool:
        return len(self.lead.models if self.lead else self.pools) > 1

    @cached_property
    def missed_targets(self) -> list[str]:
        targets, recent = self.view.targets, self.recent
        return [
            f"p90 {name} is {duration(p90_s)} against a target of {duration(target_ms / 1000)}"
            for name, latencies, target_ms in (
                ("TTFT", recent.ttft, targets.ttft_ms),
                ("inter-token latency", recent.inter_token, targets.inter_token_ms),
            )
            if target_ms and latencies.total >= _LEAST_TIMED
            if (p90_s := latencies.percentile_s(90)) and p90_s > target_ms / 1000
        ]

    @cached_property
    def harm(self) -> list[str]:
        """What clients feel."""
        outcomes = ((self.recent.failed, "failed"), (self.recent.rejected, "turned away"))
        errors = [f"{counted(count, 'request')} {outcome} in {RECENT_S:g} s" for count, outcome in outcomes if count]
        return [*errors, *self.missed_targets]

    def impact(self, worker_ids: Iterable[str]) -> str:
        affected = set(worker_ids)
        models = list(dict.fromkeys(w.model for w in self.view.workers if w.id in affected))
        if self.view.watch_only:
            hurt = "; ".join(self.harm) or f"{UNHARMED}request passes through Stoker, so clients' errors are unknown"
        elif not self.gateways:
            hurt = f"{UNHARMED}gateway reports, so what clients see is unknown"
        else:
            hurt = "; ".join(self.harm) or f"{UNHARMED}request failed or was turned away in {RECENT_S:g} s"
        left = [
            describe_pools(self._sizes(model)) + (f" of {model}" if self.has_several_models else "") for model in models
        ]
        return hurt + (CAPACITY_LEFT + "; ".join(left) if left else "")

    def is_unserved(self, model: str) -> bool:
        return not any(any(self._sizes(taker).values()) for taker in takers_of(self.view, model))

    def _sizes(self, model: str) -> dict[Role, int]:
        """A worker serves on without its agent, for as long as a gateway is connected to it."""
        unheard = [w for node in self.view.nodes if node.id not in self.nodes for w in node.workers]
        serving = [w.role for w in unheard if w.model == model and w.state is State.READY and w.id in self.routed]
        return {role: len(self.pools.get(model, {}).get(role, ())) + serving.count(role) for role in Role}
