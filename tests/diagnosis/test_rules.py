"""Each rule over views in virtual time: what opens an incident, what must not, and what is one incident."""

import dataclasses
import itertools
import random
from pathlib import Path

import pytest
from msgspec.structs import replace

from stoker_core.protocol import Role
from stoker_core.report import BackgroundLoad
from stoker_fleet.diagnosis.diagnosis import MAX_OPEN, Diagnosis
from stoker_fleet.event import Event
from stoker_fleet.gpu import Recovery, Xid
from stoker_fleet.histogram import Histogram
from stoker_fleet.incident import IncidentKind
from stoker_fleet.incident_text import runbook_entry
from stoker_fleet.operation import (
    Advice,
    AutopilotMode,
    CanarySide,
    LeadStatus,
    ModelStatus,
    Operation,
    OperationState,
    Rebalance,
    Reload,
    Rollback,
)
from stoker_fleet.queue import QueueSettings
from stoker_fleet.routes import Misses
from stoker_fleet.state import GatewayReport, State
from stoker_fleet.tracing import TraceReport, TransferPath
from stoker_fleet.view import Targets
from support import fleet_views as views
from support.queue_views import backlog


class Night:
    """Two workers a node, w-0 to w-3 prefilling. A test edits the attributes, and lets time pass."""

    def __init__(self, node_count=4):
        self.at, self.node_count = views.NOW, node_count
        roles = [Role.PREFILL] * 4 + [Role.DECODE] * (2 * node_count - 4)
        self.workers = {f"w-{n}": views.worker(f"w-{n}", role, model="chat") for n, role in enumerate(roles)}
        self.hosts = {f"node-{n}": views.host(f"host-{n}", gpus=2) for n in range(node_count)}
        self.lead = LeadStatus(AutopilotMode.ADVISE, [ModelStatus("chat", views.OLD)], [])
        self.unreachable, self.unrouted, self.events, self.paths, self.traffic = set(), set(), [], [], []
        self.gateway_state, self.waiting, self.queue = State.READY, 0, None
        self.prompt_tokens, self.output_tokens, self.inter_token_s = 2000, 100, 0.02  # each second
        self.misses = Misses(new=600)
        ids = (f"i-{number}" for number in itertools.count(1))
        self.diagnosis, self.incidents = Diagnosis("node-0", lambda: next(ids)), {}
        self.run(30)

    @property
    def open(self):
        return [each for each in self.incidents.values() if each.closed_at is None]

    def change(self, worker_id, **changes):
        self.workers[worker_id] = replace(self.workers[worker_id], **changes)

    def kv(self, worker_id):
        return self.workers[worker_id].report.kv

    def run(self, seconds):
        for _ in range(seconds):
            self._serve_a_second()
            self.incidents |= {each.id: each for each in self.diagnosis.look(self._view(), self.open)}
        return [(each.kind, each.subject) for each in self.open]

    def _serve_a_second(self):
        self.at += 1
        report = self.workers["w-0"].report
        kv = replace(report.kv, prompt_tokens=report.kv.prompt_tokens + self.prompt_tokens)
        self.change("w-0", report=replace(report, kv=kv, generated_tokens=report.generated_tokens + self.output_tokens))
        missed = self.misses.new + self.misses.evicted
        counts = {"completed": 2, "prompt_tokens": 2000, "cached_tokens": 2000 - missed, "misses": self.misses}
        sample = views.sample(self.at, ttft_s=[0.2, 0.3], inter_token_s=[self.inter_token_s] * 4, **counts)
        self.traffic = [*self.traffic[-60:], sample]

    def _view(self):
        workers, nodes = list(self.workers.values()), []
        for number, (node_id, host) in enumerate(self.hosts.items()):
            error = "connection refused" if node_id in self.unreachable else None
            nodes.append(views.node(node_id, workers[2 * number : 2 * number + 2], at=self.at, on=host, error=error))
        traces = TraceReport(paths=self.paths, path_count=len(self.paths))
        report = GatewayReport(2, self.waiting, sorted(self.workers.keys() - self.unrouted), traces=traces)
        gateway = views.gateway(state=self.gateway_state, report=report if self.gateway_state is State.READY else None)
        status = replace(nodes[0].status, gateway=gateway, traffic=self.traffic, events=self.events, lead=self.lead)
        nodes[0] = dataclasses.replace(nodes[0], status=replace(status, queue=self.queue))
        view = views.fleet(*nodes, at=self.at, targets=Targets(ttft_ms=1000, inter_token_ms=50))
        return dataclasses.replace(view, lead_id="node-0")


def stall(night, worker_id="w-5"):
    night.change(worker_id, state=State.STALLED, error="2 running, no step for 12 s")
    return lambda: night.change(worker_id, state=State.READY, error=None)


def crash_loop(night, worker_id="w-5"):
    for crashes in (1, 2, 3):
        night.change(worker_id, state=State.DOWN, crashes=crashes, incarnation=1 + crashes, error="exit 1")
        night.run(1)
    return lambda: night.change(worker_id, state=State.READY, error=None)


def lose_node(night):
    night.unreachable, night.unrouted = {"node-2"}, {"w-4", "w-5"}
    return lambda: (night.unreachable.clear(), night.unrouted.clear())


def kill_gateway(night):
    night.gateway_state = State.DOWN
    return lambda: setattr(night, "gateway_state", State.READY)


def fill_kv(night):
    night.waiting = 9
    for number in range(4, 8):
        night.kv(f"w-{number}").held_blocks = 990
    return lambda: setattr(night, "waiting", 0)


def leak(night):
    night.kv("w-5").leaked_blocks = 90
    return lambda: setattr(night.kv("w-5"), "leaked_blocks", 0)


def fill_disk(night):
    disk = night.kv("w-2").tiers.disk
    disk.full, disk.used_bytes = True, 2**30
    return lambda: setattr(disk, "full", False)


def evict(night):
    night.misses = Misses(new=600, evicted=1100)
    return lambda: setattr(night, "misses", Misses(new=600))


def path(sender, receiver, seconds, moved_bytes=10**7):
    times = Histogram()
    for _ in range(5):
        times.add(seconds)
    return TransferPath(f"w-{sender}", f"w-{receiver}", 5, 0, 5 * moved_bytes, times)


def slow_link(night):
    night.paths = [path(one, other, 4.0 if one in (2, 3) else 0.02) for one in range(4) for other in range(4, 8)]
    return night.paths.clear


def turn_output_heavy(night, hurts=True):
    night.prompt_tokens, night.output_tokens, night.inter_token_s = 200, 400, 0.09 if hurts else 0.03
    advice = Advice(Rebalance("chat", 2, 6), "decode is overloaded")
    night.lead = replace(night.lead, models=[ModelStatus("chat", views.OLD, advice=advice)])
    return lambda: setattr(night, "inter_token_s", 0.03)


def bad_canary(night):
    before = night.lead
    sides = [CanarySide(each.id, 50, 0, 0.3, 0.02, 80, cut) for each, cut in ((views.OLD, 0.0), (views.NEW, 0.9))]
    reload = Operation(1, Reload("chat", "v3", 0.1), ["chat"], "ana@ops", "Reload chat", night.at, canary=sides)
    reload.canary_fault = "90% of its answers ran into their length limit, against 0%"
    night.lead = replace(before, models=[ModelStatus("chat", views.OLD, None, views.NEW)], operations=[reload])
    return lambda: setattr(night, "lead", before)


def lose_gpu(night):
    host = night.hosts["node-2"]
    xid = Xid(79, night.at, "fallen off the bus", Recovery.RESTART_HOST)
    lost = replace(host.gpus[1], xids=[xid], recovery=xid.recovery, workers=["w-5"], fault="Xid 79")
    night.hosts["node-2"] = replace(host, gpus=[host.gpus[0], lost])
    return lambda: night.hosts.update({"node-2": host})


def pause_queue(night):
    night.queue = backlog(settings=QueueSettings("ana@ops"))
    return lambda: setattr(night, "queue", backlog(oldest_wait_s=299))


FAULTS = {
    pause_queue: ("queue_backlog", None, "stoker queue resume", "Queued work has waited 7 min"),
    stall: ("stalled_worker", "w-5", "stoker restart w-5", "w-5 STALLED: 2 running, no step for 12 s"),
    crash_loop: ("crash_loop", "w-5", "stoker restart w-5", "3 crashes"),
    lose_node: ("lost_node", "node-2", "stoker agent --node node-2", "node-2 is lost, with 2 workers"),
    kill_gateway: ("gateway_down", "node-0", "stoker logs gateway", "is down"),
    fill_kv: ("kv_pressure", None, "stoker rebalance", "Decode KV is 97% full"),
    leak: ("leaked_leases", "w-5", "stoker reclaim w-5", "leaked 90 KV blocks, 9% of the pool"),
    fill_disk: ("full_disk", "node-1", "stoker cache trim node-1 --tier disk --keep 50%", "full and bypassed"),
    evict: ("hit_rate_collapse", None, "stoker cache", "to 15%"),
    slow_link: ("slow_transfer", "node-1", "stoker cordon node-1", "KV transfers of node-1 take"),
    turn_output_heavy: ("traffic_shift", None, "stoker rebalance --prefill 2 --decode 6", "from 20:1 to 1:2"),
    bad_canary: ("bad_canary", None, "stoker rollback", "length limit"),
    lose_gpu: ("gpu_fault", "node-2", "stoker drain node-2", "Xid 79 on GPU 1 of node-2: restart the host"),
}


def test_every_kind_that_the_lead_finds_has_a_fault_here():
    of_servers = {"server_down", "long_queue", "missed_target"}  # in test_servers.py
    assert {kind for kind, *_ in FAULTS.values()} == set(IncidentKind) - {IncidentKind.LEAD_DOWN} - of_servers


def test_every_kind_links_to_its_heading_in_the_runbook():
    for kind in IncidentKind:
        file, _, heading = runbook_entry(kind).partition("#")
        assert f"\n## {heading}\n" in (Path(__file__).parents[2] / file).read_text()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_one_incident_with_its_remedy_until_it_is_mended(fault):
    kind, subject, command, words = FAULTS[fault]
    night = Night()
    night.events = [Event(1, night.at, "w-1", "pin asked for by ana@ops", "ana@ops"), Event(2, night.at, "w-1", "ok")]
    mend = fault(night)
    assert night.run(40) == [(kind, subject)]
    (incident,) = night.open
    assert incident.remedy.command == command and words in incident.summary
    assert incident.evidence and incident.cause and incident.impact
    assert night.events[0] in incident.changed_before and night.events[1] not in incident.changed_before
    mend()
    assert night.run(75) == [] and len(night.incidents) == 1


def test_what_hurts_nobody_opens_nothing():
    night = Night()
    turn_output_heavy(night, hurts=False)
    night.misses = Misses(new=1900)  # new prompts are no fault of the cache
    night.paths = [path(one, 4, 4.0, 10**9) if one else path(one, 4, 0.04) for one in range(4)]  # as fast a byte
    night.change("w-6", state=State.CORDONED, cordoned=True)
    night.change("w-7", state=State.LOADING, incarnation=2, crashes=1)
    night.run(60)
    relieve = fill_kv(night)
    night.run(15)  # a burst
    relieve()
    night.unreachable = {"node-1"}  # while its agent restarts
    night.run(5)
    night.unreachable = set()
    night.run(60)
    assert night.incidents == {}


@pytest.mark.parametrize(
    ("cause", "symptoms"),
    [(lose_gpu, [crash_loop, fill_kv, evict]), (leak, [fill_kv, evict]), (fill_disk, [evict]), (lose_node, [fill_kv])],
)
def test_symptoms_are_evidence_of_their_cause(cause, symptoms):
    night = Night()
    for fault in (cause, *symptoms):
        fault(night)
    assert night.run(25) == [FAULTS[cause][:2]] and len(night.incidents) == 1
    assert any(line.startswith("Also: ") for line in night.open[0].evidence)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "headroom"),
        ({"full": True}, "nobody has fetched"),
        ({"full_tenants": ["research"]}, "tenant research"),
        ({"settings": QueueSettings(None, 26)}, "throttled"),
    ],
)
def test_late_queued_work_names_its_cause_and_joins_only_an_outage(changes, cause):
    night = Night()
    night.queue = backlog(**changes)
    stall(night)
    assert sorted(night.run(20), key=str) == [("queue_backlog", None), ("stalled_worker", "w-5")]
    late = next(each for each in night.open if each.kind == "queue_backlog")
    assert cause in late.cause
    kill_gateway(night)
    night.run(30)
    assert night.incidents[night.incidents[late.id].joined].kind == "gateway_down"


def test_queued_work_is_neither_kv_pressure_nor_a_shift_in_traffic():
    night = Night()
    turn_output_heavy(night)
    night.prompt_tokens, night.output_tokens = 2000, 100
    fill_kv(night)
    for second in range(1, 60):
        for number in range(4, 8):
            report = night.workers[f"w-{number}"].report
            share = BackgroundLoad(held_blocks=800, generated_tokens=5000 * second, preemptions=second)
            more = {"generated_tokens": report.generated_tokens + 5000, "preemptions": report.preemptions + 1}
            night.change(f"w-{number}", report=replace(report, background=share, **more))
        night.run(1)
    assert night.incidents == {}


def test_an_incident_joins_a_cause_that_is_found_later():
    night = Night()
    stall(night)
    night.run(3)
    lose_gpu(night)
    assert night.run(3) == [("gpu_fault", "node-2")]
    assert night.incidents["i-1"].joined == "i-2"


def test_a_later_fault_does_not_erase_the_first_or_its_harm():
    night = Night()
    mend, night.inter_token_s = lose_gpu(night), 0.09
    night.run(10)
    mend()
    host, night.inter_token_s = night.hosts["node-2"], 0.02
    night.hosts["node-2"] = replace(host, gpus=[replace(host.gpus[0], slowed=True)])
    night.run(30)
    (incident,) = night.open
    assert incident.summary.startswith("Throttling") and incident.impact.startswith("No request failed")
    first, harm = [line for line in incident.evidence if line.startswith("Earlier: ")]
    assert "Xid 79" in first and "against a target of 50 ms" in harm


def test_many_of_a_kind_are_one_incident_that_offers_each_fix_in_turn():
    night = Night(100)
    mends = {f"w-{number}": stall(night, f"w-{number}") for number in range(2 * MAX_OPEN)}
    assert night.run(2) == [("stalled_worker", None)] and night.open[0].summary == "128 workers are STALLED"
    first = night.open[0].remedy.action.worker
    mends.pop(first)()
    night.run(1)
    assert night.open[0].remedy.action.worker in mends and len(night.incidents) == 1


def test_nothing_is_called_over_while_its_node_is_unheard():
    night = Night()
    leak(night)
    night.run(5)
    night.unreachable = {"node-2"}  # its workers serve on
    assert night.run(60) == [("leaked_leases", "w-5"), ("lost_node", "node-2")]
    assert night.open[1].severity == "warning"


def test_what_comes_and_goes_soon_stays_one_incident():
    night = Night()
    for _ in range(20):
        mend = stall(night)
        night.run(2)
        mend()
        night.run(15)
    assert len(night.incidents) == 3  # it closes after 5 s, then 10 s, and then waits 20 s


def test_a_crash_loop_after_a_reload_is_mended_by_going_back():
    night = Night()
    reload = Operation(1, Reload("chat", "v3"), ["chat"], "ana@ops", "Reload chat", night.at - 20)
    reload.end(OperationState.DONE, night.at)
    night.lead = replace(night.lead, models=[ModelStatus("chat", views.NEW, views.OLD)], operations=[reload])
    night.change("w-5", version=views.NEW.id)
    crash_loop(night)
    night.run(3)
    assert night.open[0].remedy.change == Rollback("chat", away_from=views.NEW.id)


def test_a_node_that_said_farewell_is_not_lost():
    night = Night()
    night.diagnosis.memory.note_farewell("node-2", night.at)
    lose_node(night)
    assert night.run(200) == []


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_faults_no_trouble_is_open_twice_and_all_close_once_mended(seed):
    draw, night = random.Random(seed), Night()
    mends = []
    for fault in draw.sample(list(FAULTS), 6):
        mends.append(fault(night))
        night.run(draw.randrange(1, 25))
        keys = [(each.kind, each.scope) for each in night.open]
        assert len(set(keys)) == len(keys)
    assert night.run(25)
    for mend in mends:
        mend()
    assert night.run(100) == []
    assert all(each.joined in (None, *night.incidents) for each in night.incidents.values())
