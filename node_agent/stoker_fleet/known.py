"""A worker's figures, each None unless its engine reports it. In a `WorkerReport`, such a figure reads 0."""

from collections.abc import Iterable
from typing import TypeVar

from stoker_core.external import Figure
from stoker_core.report import WorkerReport
from stoker_fleet.state import WorkerStatus

Amount = TypeVar("Amount", int, float)


def knows(report: WorkerReport | None, figure: Figure) -> bool:
    return report is not None and (report.external is None or figure in report.external.known)


def native(report: WorkerReport | None) -> WorkerReport | None:
    """For what only our own engine measures: blocks, tiers, steps and transfers."""
    return None if report is None or report.external else report


def running(report: WorkerReport | None) -> int | None:
    return report.running if report and knows(report, Figure.RUNNING) else None


def queued(report: WorkerReport | None) -> int | None:
    return report.queued if report and knows(report, Figure.QUEUED) else None


def prefilled_tokens(report: WorkerReport | None) -> int | None:
    return report.prefilled_tokens if report and knows(report, Figure.PROMPT_TOKENS) else None


def generated_tokens(report: WorkerReport | None) -> int | None:
    return report.generated_tokens if report and knows(report, Figure.GENERATED_TOKENS) else None


def preemptions(report: WorkerReport | None) -> int | None:
    return report.preemptions if report and knows(report, Figure.PREEMPTIONS) else None


def cached_tokens(report: WorkerReport | None) -> int | None:
    """Of prompts, from every tier and from peers."""
    if report is None or not knows(report, Figure.CACHED_TOKENS):
        return None
    tiers = report.kv.tiers
    return sum(each.hit_tokens for each in (tiers.device, tiers.host, tiers.disk, tiers.cluster, report.kv.peers))


def kv_share(report: WorkerReport | None) -> float | None:
    """Of its KV pool, held by requests."""
    if report is None or not knows(report, Figure.KV_USE):
        return None
    if report.external:
        return report.external.kv_share
    return report.kv.held_blocks / report.kv.total_blocks if report.kv.total_blocks else None


def restarts(worker: WorkerStatus) -> int:
    """An adapter sees its server start again, even if somebody else restarted it."""
    server = worker.report.external if worker.report else None
    if server is None:
        return worker.restarts
    return max(0, server.starts - 1) + (worker.restarts if server.launched else 0)


def memory_bytes(worker: WorkerStatus) -> int | None:
    """An agent measures the adapter, which says nothing of its server."""
    return None if worker.external else worker.memory_bytes


def total(amounts: Iterable[Amount | None]) -> Amount | None:
    """Of those that are known, if any is."""
    counted = [amount for amount in amounts if amount is not None]
    return sum(counted) if counted else None


def engine_words(worker: WorkerStatus) -> str | None:
    """Such as "vllm 0.11.0". The version is the server's own text."""
    server = worker.report.external if worker.report else None
    return " ".join(filter(None, (server.engine, server.engine_version))) if server and server.engine else None


def server_url(worker: WorkerStatus) -> str | None:
    return worker.report.external.url if worker.report and worker.report.external else None
