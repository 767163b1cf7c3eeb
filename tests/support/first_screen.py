"""Made-up fleets with all that the first screen shows: phases, cache tiers, incidents and changes."""

import dataclasses
import math
import random
from functools import cache

from msgspec.structs import replace

from stoker_core.cache_report import TierName
from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.event import Event
from stoker_fleet.histogram import Histogram
from stoker_fleet.incident import Incident, IncidentKind, Remedy, Severity
from stoker_fleet.operation import AutopilotMode, LeadStatus, ModelStatus
from stoker_fleet.release import Release
from stoker_fleet.state import State
from stoker_fleet.tracing import Phase
from stoker_fleet.traffic import TrafficSample
from stoker_fleet.view import Targets
from support import fleet_views as views
from support.cache_views import caching_worker
from support.fleet_views import NOW

TARGETS = Targets(ttft_ms=1000, inter_token_ms=50)
_USUAL_S = {Phase.QUEUE: 0.03, Phase.PREFILL: 0.3, Phase.TRANSFER: 0.02, Phase.DECODE: 5.0}


def histogram(*latencies_s):
    made = Histogram()
    for latency_s in latencies_s:
        made.add(latency_s)
    return made


@cache
def second_of_traffic(second, slow=None, factor=1.0, failed=0):
    chance, swell = random.Random(second), 1 + 0.2 * math.sin(second / 9) + 0.1 * math.sin(second / 2.7)
    requests = int(12 * swell)
    times_s = {
        phase: [usual_s * swell * chance.uniform(0.5, 1.4) * (factor if phase is slow else 1) for _ in range(requests)]
        for phase, usual_s in _USUAL_S.items()
    }
    pace_s = 0.022 * (factor if slow is Phase.DECODE else 1) * swell
    return TrafficSample(
        second,
        completed=requests,
        failed=failed,
        prompt_tokens=2000 * requests,
        cached_tokens=int(2000 * requests * chance.uniform(0.75, 0.92)),
        output_tokens=int(240 * requests * chance.uniform(0.9, 1.1)),
        ttft=histogram(*map(sum, zip(times_s[Phase.QUEUE], times_s[Phase.PREFILL], strict=True))),
        inter_token=histogram(*(pace_s * chance.uniform(0.7, 1.3) for _ in range(10))),
        phases={phase: histogram(*each) for phase, each in times_s.items()},
    )


def traffic(slow=None, factor=1.0, for_s=25):
    return [
        second_of_traffic(second, slow, factor) if second >= NOW - for_s else second_of_traffic(second)
        for second in range(NOW - 130, NOW)
    ]


@cache
def _kind(role, phase):
    return caching_worker("", role, tuple(TierName)[:3], phase)


def workers(size):
    made = []
    for n in range(size):
        kind = _kind(Role.DECODE if n % 4 else Role.PREFILL, n % 2)
        kv = replace(kind.report.kv, held_blocks=80 + n * 97 % 560, reusable_blocks=300)
        report, rates = replace(kind.report, kv=kv), replace(kind.rates, busy_share=0.15 + n * 37 % 80 / 100)
        made.append(replace(kind, id=f"{kind.role}-{n}", model="chat", report=report, rates=rates))
    return made


def fleet_of(members, samples=None, *, targets=TARGETS, operations=(), **of_the_lead):
    """Eight workers to a node. The first has the gateway and leads."""
    nodes = [
        views.node(f"node-{at // 8}", members[at : at + 8], on=views.host(f"gpu-{at // 8}", gpus=8))
        for at in range(0, len(members), 8)
    ]
    events = [
        Event(1, NOW - 5400, "gateway", "listening on port 8000"),
        Event(2, NOW - 1500, "decode-2", "restart asked for by bo@ops", "bo@ops"),
        Event(3, NOW - 1490, "decode-2", "ready as decode"),
    ]
    lead = LeadStatus(AutopilotMode.ADVISE, [ModelStatus("chat", views.OLD)], list(operations))
    serving = {"gateway": views.gateway(active=61), "traffic": traffic() if samples is None else samples}
    status = replace(nodes[0].status, **{"lead": lead, "events": events} | serving | of_the_lead)
    nodes[0] = dataclasses.replace(nodes[0], status=status)
    return dataclasses.replace(views.fleet(*nodes, name="production", targets=targets), lead_id="node-0")


def well_fleet(size=12):
    return fleet_of(workers(size))


def idle_fleet():
    return fleet_of([views.worker("prefill-0", Role.PREFILL, busy=0), views.worker(busy=0)], [], events=[])


def incidents():
    restart = Remedy("restart decode-3", "stoker restart decode-3", Action(Verb.RESTART, "node-0", "decode-3"))
    stalled = "decode-3 STALLED: 41 running, no step for 12 s"
    return [
        Incident(
            "i-7",
            IncidentKind.STALLED_WORKER,
            Severity.CRITICAL,
            "decode-3",
            stalled,
            NOW - 14,
            "its engine is stuck in a step",
            restart,
        ),
        Incident(
            "i-6",
            IncidentKind.KV_PRESSURE,
            Severity.WARNING,
            None,
            "Requests queue for room in the KV cache",
            NOW - 95,
            "answers grew longer",
            Remedy("add decode workers"),
        ),
        Incident(
            "i-5",
            IncidentKind.FULL_DISK,
            Severity.WARNING,
            "node-1",
            "The disk tier of node-1 is full",
            NOW - 1300,
            "/mnt/nvme0 has 0 B free",
            Remedy("trim it"),
            acknowledged_by="ana@ops",
        ),
        Incident(
            "i-4",
            IncidentKind.HIT_RATE_COLLAPSE,
            Severity.WARNING,
            None,
            "Hit rate fell",
            NOW - 4000,
            "new prompts",
            Remedy("wait"),
            silenced_until=NOW + 60,
        ),
    ]


def hurt_fleet(size=12):
    """A stalled worker, a long queue and failed requests, during a canary."""
    members = workers(size)
    members[3] = replace(members[3], state=State.STALLED, error="41 running, and no progress for 12 s", rates=None)
    samples = traffic(Phase.QUEUE, 60.0)
    samples[-9:-5] = [second_of_traffic(each.second, Phase.QUEUE, 60.0, 3) for each in samples[-9:-5]]
    release = Release("chat", views.OLD.source, 2, views.OLD, None, views.NEW, 0.1)
    return fleet_of(members, samples, operations=views.operations(), incidents=incidents(), releases=[release])
