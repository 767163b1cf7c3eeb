"""The rules over other engines' servers, in virtual time."""

import itertools

import pytest
from msgspec.structs import replace

from stoker_fleet.action import Verb
from stoker_fleet.diagnosis.diagnosis import Diagnosis
from stoker_fleet.state import State
from stoker_fleet.view import Targets
from support import fleet_views as views
from support import server_views as servers


class Shift:
    """Two servers. A test replaces the first, or sets the latency, and lets time pass."""

    def __init__(self, first=None, fleet=servers.watched):
        self.first, self.ttft_s, self.at = first or servers.server(), 0.2, views.NOW
        self._fleet, self._traffic, self._incidents = fleet, [], {}
        ids = (f"i-{number}" for number in itertools.count(1))
        self._diagnosis = Diagnosis("node-0", lambda: next(ids))

    def run(self, seconds):
        for _ in range(seconds):
            self.at += 1
            self._traffic = [*self._traffic[-30:], views.sample(self.at, ttft_s=[self.ttft_s] if self.ttft_s else [])]
            workers = self.first, servers.server("gpu-2-8000")
            view = self._fleet(*workers, at=self.at, traffic=self._traffic, targets=Targets(ttft_ms=1000))
            self._incidents |= {each.id: each for each in self._diagnosis.look(view, self._open())}
        return self._open()

    def _open(self):
        return [each for each in self._incidents.values() if each.closed_at is None]


def stalled(worker):
    return replace(worker, state=State.STALLED, error="no progress", report=replace(worker.report, stalled_s=40.0))


FAULTS = {
    "server_down": ({"first": servers.down(servers.server())}, "gpu-1-8000 is down: connection refused"),
    "stalled_worker": ({"first": stalled(servers.server())}, "gpu-1-8000 STALLED"),
    "kv_pressure": ({"first": servers.server(kv_share=0.97)}, "gpu-1-8000 is 97% full"),
    "long_queue": ({"first": servers.llama(queued=9)}, "9 requests are queued on mac-8080"),
    "missed_target": ({"ttft_s": 3.0}, "against a target of 1.0 s"),
}


@pytest.mark.parametrize("fleet", [servers.watched, servers.routed])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_one_incident_with_no_fix_that_an_adopted_server_would_refuse(kind, fleet):
    shift = Shift(fleet=fleet)
    assert shift.run(60) == []
    changes, words = FAULTS[kind]
    vars(shift).update(changes)
    (incident,) = shift.run(40)
    assert incident.kind == kind
    assert words in incident.summary
    assert (incident.remedy.has_fix, incident.remedy.command) == (False, None)
    assert "gateway reports" not in incident.impact
    shift.first, shift.ttft_s = servers.server(), 0.2
    assert shift.run(60) == []


@pytest.mark.parametrize("fault", [servers.down, stalled])
def test_a_launched_server_is_restarted(fault):
    (incident,) = Shift(fault(servers.launched()), servers.routed).run(10)
    assert (incident.remedy.action.verb, incident.remedy.command) == (Verb.RESTART, "stoker restart own-41002")


def test_a_restart_loop_offers_no_restart_under_watch():
    shift = Shift()
    for crashes in (1, 2, 3):
        shift.first = replace(servers.server(), state=State.DOWN, crashes=crashes, error="exit 1")
        shift.run(1)
    (incident,) = shift.run(20)
    assert (incident.kind, incident.remedy.has_fix) == ("crash_loop", False)


def test_figures_that_are_not_reported_open_nothing():
    shift = Shift(servers.server(known=frozenset(), kv_share=0.99, queued=500))
    shift.ttft_s = None
    assert shift.run(200) == []


def test_what_passes_soon_opens_nothing():
    shift = Shift()
    for brief, seconds in ((servers.down(servers.server()), 3), (servers.server(queued=40, kv_share=0.99), 15)):
        shift.first = brief
        assert shift.run(seconds) == []
        shift.first = servers.server(running=200, queued=20, kv_share=0.8)
        assert shift.run(40) == []


def test_a_full_cache_explains_its_queue_and_the_missed_target():
    shift = Shift(servers.server(kv_share=0.9, queued=40))
    shift.ttft_s = 5.0
    (incident,) = shift.run(60)
    assert (incident.kind, incident.workers) == ("kv_pressure", ["gpu-1-8000"])
    assert sum(line.startswith("Also: ") for line in incident.evidence) == 2
    assert "other servers" in incident.remedy.text
