"""What the story reads off the fleet."""

from stoker_console.formatting import duration
from stoker_core.cache_report import TierName, TierReport
from stoker_core.protocol import Role
from stoker_fleet.diagnosis.scene import RECENT_S
from stoker_fleet.histogram import Histogram
from stoker_fleet.incident import Incident, IncidentKind
from stoker_fleet.state import State
from stoker_fleet.view import FleetView


def shift_incident(view: FleetView) -> Incident | None:
    """An open one, whose remedy can be applied."""
    shifts = (each for each in view.open_incidents if each.kind is IncidentKind.TRAFFIC_SHIFT)
    return next((each for each in shifts if each.remedy.change), None)


def pool_size(view: FleetView, role: Role) -> int:
    return sum(worker.role is role and worker.state is State.READY for worker in view.workers)


def pools(view: FleetView) -> str:
    return " + ".join(f"{count} {role}" for role in Role if (count := pool_size(view, role)))


def waiting(view: FleetView) -> int:
    return sum(gateway.report.waiting for gateway in view.gateways if gateway.report)


def token_bytes(view: FleetView) -> int:
    return max((worker.report.kv.token_bytes for worker in view.workers if worker.report), default=0)


def tier(view: FleetView, name: TierName, worker_id: str | None = None) -> TierReport:
    """Of one worker, or of all."""
    reports = [worker.report for worker in view.workers if worker.report and worker_id in (None, worker.id)]
    tiers = [report.kv.tiers[name] for report in reports]
    return TierReport(
        capacity_bytes=sum(each.capacity_bytes for each in tiers),
        hit_tokens=sum(each.hit_tokens for each in tiers),
        written_bytes=sum(each.written_bytes for each in tiers),
    )


def recent_ttft(view: FleetView, since: float = 0.0) -> Histogram:
    """Over the span by which the rules judge it, or the part of that after a Unix time."""
    return Histogram.merged(sample.ttft for sample in view.traffic if sample.second > max(since, view.at - RECENT_S))


def meets_target(view: FleetView) -> bool:
    p90_s = recent_ttft(view).percentile_s(90)
    return p90_s is not None and p90_s <= target_s(view)


def latency(view: FleetView) -> str:
    if (p90_s := recent_ttft(view).percentile_s(90)) is None:
        return f"No answer has begun in the last {RECENT_S:g} s."
    side = "within" if meets_target(view) else "over"
    return f"p90 time to first token is {duration(p90_s)}, {side} its {duration(target_s(view))} target."


def target_s(view: FleetView) -> float:
    return (view.targets.ttft_ms or 0) / 1000
