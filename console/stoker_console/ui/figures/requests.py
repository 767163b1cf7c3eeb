"""What made a request slow, and where to look."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from stoker_console.formatting import duration
from stoker_fleet.state import State
from stoker_fleet.tracing import Phase, RequestRecord, Span, TraceReport, TransferPath
from stoker_fleet.view import FleetView

_CLEARLY_SLOWER = 1.25
_FAILURE_WEIGHT_S = 5.0


class Suspect(NamedTuple):
    node: str | None  # None if the worker has left the fleet
    worker: str | None  # None for the gateway
    why: str


def trace_reports(view: FleetView) -> list[TraceReport]:
    return [gateway.report.traces for gateway in view.gateways if gateway.report]


def missing_gateways(view: FleetView) -> int:
    nodes = [(node, node.status.gateway) for node in view.nodes if node.status]
    return sum(node.stale or gateway.state is not State.READY for node, gateway in nodes if gateway)


def node_of(view: FleetView, worker_id: str) -> str | None:
    return next((node.id for node in view.nodes for worker in node.workers if worker.id == worker_id), None)


def slowest_span(record: RequestRecord) -> int:
    """Its index. A long answer is not a slow one, so decoding counts only if a pause in it was the longest wait."""
    lengths = [0.0 if span.phase is Phase.DECODE else record.end_of(span) - span.start_s for span in record.spans]
    if record.longest_wait_s > _CLEARLY_SLOWER * sum(lengths):
        decodes = [index for index, span in enumerate(record.spans) if span.phase is Phase.DECODE]
        if decodes:
            # A stream leaves a worker that stalls, so a pause is likelier before a retry than at the end.
            retried = [index for index in decodes if any(s.worker is None for s in record.spans[index + 1 : index + 2])]
            return (retried or decodes)[-1]
    return max(range(len(lengths)), key=lengths.__getitem__, default=0)


def slowest_phase(record: RequestRecord) -> Phase:
    return record.spans[slowest_span(record)].phase if record.spans else Phase.QUEUE


def workers_of(record: RequestRecord) -> list[str]:
    """In the order in which it met them."""
    return list(dict.fromkeys(span.worker for span in record.spans if span.worker))


def suspects(view: FleetView, record: RequestRecord, span: Span) -> list[Suspect]:
    """Where a span's time went. A transfer has two ends, and the one whose other transfers are slower comes first."""
    if span.worker is None:
        return [Suspect(record.node, None, "its gateway was tokenizing it, or waiting for a worker with room")]
    if span.sender is None:
        doing = {Phase.QUEUE: "kept it waiting", Phase.PREFILL: "computed the prompt"}.get(span.phase, "generated it")
        return [Suspect(node_of(view, span.worker), span.worker, f"{span.worker} {doing}")]
    reports = trace_reports(view)
    sent = _total(path for report in reports for path in report.senders if path.sender == span.sender)
    received = _total(path for report in reports for path in report.receivers if path.receiver == span.worker)
    ends = [
        Suspect(node_of(view, span.sender), span.sender, f"{span.sender} sent the KV{_showing(sent)}"),
        Suspect(node_of(view, span.worker), span.worker, f"{span.worker} received the KV{_showing(received)}"),
    ]
    return ends[::-1] if receiver_is_slower(sent, received) else ends


def receiver_is_slower(sent: TransferPath, received: TransferPath) -> bool:
    return typical_s(received) > _CLEARLY_SLOWER * typical_s(sent)


def typical_s(path: TransferPath) -> float:
    """Near the mean, in which a quick failure counts as a timeout. A median would hide a bad third of the pulls."""
    if not path.count:
        return 0.0
    mean_s = fmean(path.seconds.percentile_s(percent) or 0.0 for percent in (10, 30, 50, 70, 90))
    return max(mean_s, _FAILURE_WEIGHT_S * path.failed / path.count)


def _total(paths: Iterable[TransferPath]) -> TransferPath:
    return TransferPath.merged("", "", list(paths))


def _showing(total: TransferPath) -> str:
    if not total.count:
        return ""
    failed = f", {total.failed} failed" if total.failed else ""
    return f" (its last {total.count}: median {duration(total.seconds.percentile_s(50))}{failed})"
