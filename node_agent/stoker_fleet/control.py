"""The bodies that pass between a client, an agent and its gateway, apart from state."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from stoker_core.protocol import Role
from stoker_fleet.cache_history import CacheSample, extended
from stoker_fleet.config import GatewayEntry
from stoker_fleet.operation import Actor, Operation
from stoker_fleet.state import GatewayReport, NodeStatus, WorkerStatus
from stoker_fleet.traffic import HISTORY_S, TrafficSample

MAX_EVENTS = 50
MAX_OPERATIONS = 20
READ_PREFIX = "/v1/read/"  # of an agent's routes that change nothing
GATEWAY_REPORT_PATH = "/stoker/v1/report"
GATEWAY_SHAPES_PATH = "/stoker/v1/shapes"
GATEWAY_ROUTES_PATH = "/stoker/v1/routes"


class RoleChange(Struct, frozen=True, forbid_unknown_fields=True):
    role: Role
    incarnation: int | None = None  # refuse if the worker has restarted since
    actor: Actor = ""


class HistoryQuery(Struct, frozen=True, forbid_unknown_fields=True):
    count: Annotated[int, Meta(ge=1, le=1000)]
    before_id: Annotated[int, Meta(ge=0, le=2**62)] | None = None


class StreamQuery(Struct, frozen=True):
    refresh_s: Annotated[float, Meta(ge=1, le=60)] = 1.0  # between messages, while no state changes


class ShapesQuery(Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    since: float  # Unix time


class GatewaySpec(Struct, frozen=True):
    """A gateway's one command-line argument, as JSON."""

    settings: GatewayEntry
    models: list[str]
    node: str  # its own
    nodes: dict[str, str]  # each agent's URL, by node id
    lead: str = ""
    aliases: dict[str, str] = {}  # a model's name, by each of its other names
    directory: str = "."  # its node's, for what must outlast the process
    simulated: bool = False  # its workers
    elects: bool | UnsetType = UNSET  # any agent may lead, and `lead` is only the first to ask
    inter_token_ms: float | None = None  # the fleet's target
    external: list[str] | UnsetType = UNSET  # those of `models` that other engines serve


class GatewayPoll(Struct, frozen=True):
    started_at: float
    at: float
    report: GatewayReport
    traffic: list[TrafficSample]  # from the second that was asked for


def changes(before: NodeStatus, after: NodeStatus) -> NodeStatus:
    """`after`, without the list items that whoever holds `before` already has."""
    workers = {worker.id: worker for worker in before.workers}
    samples = {sample.second: sample for sample in before.traffic}
    last_event = before.events[-1].id if before.events else 0
    lead = after.lead
    if lead and before.lead:
        lead = replace(lead, operations=[each for each in lead.operations if each not in before.lead.operations])
    return replace(
        after,
        lead=lead,
        removed_workers=sorted(workers.keys() - {worker.id for worker in after.workers}),
        workers=[_less_history(workers.get(each.id), each) for each in after.workers if workers.get(each.id) != each],
        traffic=[sample for sample in after.traffic if samples.get(sample.second) != sample],
        events=[event for event in after.events if event.id > last_event],
    )


def with_changes(before: NodeStatus, delta: NodeStatus) -> NodeStatus:
    workers = {worker.id: worker for worker in before.workers}
    workers |= {worker.id: _with_history(workers.get(worker.id), worker) for worker in delta.workers}
    lead = delta.lead
    if lead and before.lead:
        lead = replace(lead, operations=recent_operations([*before.lead.operations, *lead.operations]))
    return replace(
        delta,
        lead=lead,
        removed_workers=[],
        workers=[worker for worker in workers.values() if worker.id not in delta.removed_workers],
        traffic=recent_traffic([*before.traffic, *delta.traffic], delta.at),
        events=[*before.events, *delta.events][-MAX_EVENTS:],
    )


def recent_operations(operations: list[Operation]) -> list[Operation]:
    """Those under way, and the last few. Of two records with one id, the later counts."""
    newest_first = sorted({each.id: each for each in operations}.values(), key=lambda each: -each.id)
    return [each for rank, each in enumerate(newest_first) if rank < MAX_OPERATIONS or each.ended_at is None][::-1]


def recent_traffic(samples: list[TrafficSample], now: float) -> list[TrafficSample]:
    """Of two samples for one second, the later is the more complete."""
    return list({sample.second: sample for sample in samples if sample.second > now - HISTORY_S}.values())


def _less_history(before: WorkerStatus | None, after: WorkerStatus) -> WorkerStatus:
    if after.rates is None or not (known := _known_history(before, after)):
        return after
    newer = [sample for sample in after.rates.cache_history if sample.second > known[-1].second]
    return replace(after, rates=replace(after.rates, cache_history=newer))


def _with_history(before: WorkerStatus | None, delta: WorkerStatus) -> WorkerStatus:
    if delta.rates is None or not (known := _known_history(before, delta)):
        return delta
    return replace(delta, rates=replace(delta.rates, cache_history=extended(known, delta.rates.cache_history)))


def _known_history(before: WorkerStatus | None, after: WorkerStatus) -> list[CacheSample]:
    """A process that takes a worker over has a history of its own."""
    same_process = before and (before.incarnation, before.pid) == (after.incarnation, after.pid)
    return before.rates.cache_history if before and before.rates and same_process else []
