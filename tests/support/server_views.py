"""Views of other engines' servers: watched, or in a fleet."""

import dataclasses

from msgspec.structs import replace

from stoker_core.cache_report import KvReport, TierReport, Tiers
from stoker_core.external import Ability, ExternalReport, Figure
from stoker_core.protocol import Engine, Role
from stoker_core.report import WorkerReport
from stoker_fleet.operation import AutopilotMode, LeadStatus
from stoker_fleet.state import State, WorkerRates, WorkerStatus
from support import fleet_views as views
from support.fleet_views import NOW

_LLAMA_FIGURES = frozenset({Figure.RUNNING, Figure.QUEUED, Figure.PROMPT_TOKENS, Figure.GENERATED_TOKENS})


def server(id="gpu-1-8000", *, running=12, queued=0, kv_share=0.41, preemptions=0, **changes):
    """An adopted vLLM, which reports every figure. `changes` are to its `ExternalReport`."""
    url = "http://{}:{}".format(*id.rsplit("-", 1))
    external = ExternalReport(url, False, Engine("vllm"), "0.11.0", "chat", known=frozenset(Figure), kv_share=kv_share)
    kv = KvReport(prompt_tokens=900_000, tiers=Tiers(device=TierReport(hit_tokens=630_000)))
    report = WorkerReport(Role.MIXED, running=running, queued=queued, preemptions=preemptions, kv=kv)
    report = replace(report, prefilled_tokens=270_000, generated_tokens=88_000, external=replace(external, **changes))
    status = WorkerStatus(id, "node-0", "chat", Role.MIXED, State.READY, "http://127.0.0.1:41001", 4242, 1)
    return replace(
        status, memory_bytes=40 * views.MIB, report=report, rates=WorkerRates(0, 90, 31, 0, 0), external=True
    )


def llama(id="mac-8080", **changes):
    facts = {"engine": Engine("llama.cpp"), "engine_version": "b9222", "known": _LLAMA_FIGURES, "kv_share": None}
    return server(id, **({"running": 2} | facts | changes))


def silent(id="old-8080"):
    """One that serves, and has no metrics page."""
    return llama(id, known=frozenset(), running=0)


def launched(id="own-41002", **changes):
    return server(id, launched=True, pid=5151, abilities=frozenset(Ability), **changes)


def down(worker, why="connection refused"):
    report = replace(worker.report, external=replace(worker.report.external, outage=why))
    return replace(worker, state=State.DOWN, error=why, report=report)


def _led(node, at, targets, **changes):
    status = replace(node.status, lead=LeadStatus(AutopilotMode.OFF, [], []), **changes)
    view = views.fleet(dataclasses.replace(node, status=status), at=at, name="servers", targets=targets)
    return dataclasses.replace(view, lead_id=node.id)


def watched(*workers, at=NOW, traffic=(), targets=None):
    return _led(views.node("node-0", workers, at=at, traffic=traffic), at, targets, watching_since=NOW - 600)


def routed(*workers, at=NOW, traffic=(), targets=None):
    return _led(views.node("node-0", workers, at=at, traffic=traffic, gateway=views.gateway()), at, targets)
