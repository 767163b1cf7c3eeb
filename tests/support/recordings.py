"""A fleet's night, written by the real recorder in virtual time, and read back as from a stopped local fleet."""

import dataclasses
import random

import tomli_w
from msgspec.structs import replace

from stoker_agent.recorder.takes import Takes
from stoker_agent.recorder.tape import Tape
from stoker_core.protocol import Role
from stoker_fleet.cache_history import CacheSample, TierName, TierSample
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.client.agents import Agents
from stoker_fleet.event import Event
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.history.past import HISTORY_FILE, Past
from stoker_fleet.history.secrecy import Scrubber
from stoker_fleet.incident import Incident, IncidentKind, Note, Remedy, Severity
from stoker_fleet.state import State
from stoker_fleet.tracing import Phase
from stoker_fleet.view import Targets
from support import fleet_views as views

TOKEN, API_KEY = "the-token-of-this-test", 'a-key-"for"-this-test'
THREE = 1_767_236_400  # 2026-01-01 03:00 UTC
TARGETS = Targets(ttft_ms=1000, inter_token_ms=50)


def sample(second):
    draw = random.Random(second)
    ttft_s = [draw.uniform(0.1, 1.4) for _ in range(3)]
    counts = {"completed": 3, "failed": int(second % 7 == 0), "rejected": int(second % 11 == 0), "output_tokens": 97}
    made = views.sample(second, ttft_s=ttft_s, inter_token_s=[0.02, 0.03], prompt_tokens=900, **counts)
    made.phases[Phase.QUEUE] = made.inter_token
    made.misses.new = 900
    return made


def stall(opened_at, closed_at=None, **changes):
    incident = Incident(
        "i-7",
        IncidentKind.STALLED_WORKER,
        Severity.CRITICAL,
        "decode-0",
        "decode-0 STALLED: 2 running, no step for 12 s",
        opened_at,
        "a step hangs",
        Remedy("restart decode-0"),
        closed_at,
        notes=[Note(opened_at + 5, "ana@ops", "looking")],
    )
    return replace(incident, **changes)


class Studio:
    """node-0 leads and has the gateway. A worker's `steps` is the time of its frame, so a test can tell which."""

    def __init__(self, folder, interval_s=2, **settings):
        (folder / "token").write_text(TOKEN)
        (folder / "keys").write_text(API_KEY)
        nodes = [{"id": f"node-{n}", "url": f"http://127.0.0.1:{n + 1}"} for n in range(2)]
        nodes[0] |= {"gateway": {"url": "http://127.0.0.1:3", "api_keys_file": "keys"}}
        nodes[1] |= {"workers": [{"id": "decode-0"}]}
        fleet = {"version": 1, "state_dir": ".", "models": [{"source": "a/model"}], "nodes": nodes, **settings}
        self.file = folder / "fleet.toml"
        self.file.write_text(tomli_w.dumps(fleet))
        self.config, self.interval_s = load_fleet(self.file), interval_s
        self.tapes, self.takes = {}, {}
        for node in self.config.nodes:
            (folder / "nodes" / node.id).mkdir(parents=True, exist_ok=True)
            self.tapes[node.id] = Tape(folder / "nodes" / node.id / HISTORY_FILE, self.config.history)
            self.takes[node.id] = Takes(interval_s)
        self.events = {node.id: [] for node in self.config.nodes}
        self.incidents, self.warning, self.now = [], None, THREE

    def journal(self, at, node_id, subject, text, actor=None):
        self.events[node_id].append(Event(len(self.events[node_id]) + 1, at, subject, text, actor))

    def view(self, at, traffic_since=None):
        incidents = [
            each if (each.closed_at or at + 1) <= at else replace(each, closed_at=None)
            for each in self.incidents
            if each.opened_at <= at
        ]
        nodes = []
        for node_id, role in (("node-0", Role.PREFILL), ("node-1", Role.DECODE)):
            worker = views.worker(f"{role}-0", role, warnings=[self.warning] if self.warning else [])
            worker.report.steps = int(at)
            cache = CacheSample(0, {TierName.DEVICE: TierSample(2**30, int(at) % 1000 * 2**20)}, 900)
            worker = replace(worker, rates=replace(worker.rates, cache=cache))
            if any(each.subject == worker.id and each.closed_at is None for each in incidents):
                worker = replace(worker, state=State.STALLED, error="no step for 12 s")
            events = [event for event in self.events[node_id] if event.at <= at][-50:]
            nodes.append(views.node(node_id, [worker], at=at, events=events))
        traffic = [sample(second) for second in range(int(traffic_since or at), int(at))]
        status = replace(nodes[0].status, gateway=views.gateway(THREE - 86_400), traffic=traffic, incidents=incidents)
        nodes[0] = dataclasses.replace(nodes[0], status=status)
        return dataclasses.replace(views.fleet(*nodes, at=at, targets=TARGETS), lead_id="node-0")

    def record(self, since, until, by=("node-0", "node-1"), scrubber=None):
        """One unbroken run, with frames at both ends."""
        for at in range(since, until + 1, self.interval_s):
            view = self.view(at, max(since, at - self.interval_s - 2))
            for node_id in by:
                seen = view if node_id == "node-0" else dataclasses.replace(view, nodes=view.nodes[1:])
                self.tapes[node_id].write(self.takes[node_id].take(seen, scrubber or Scrubber([])))
                self.takes[node_id].written(seen)
        self.now = until

    def close(self):
        for tape in self.tapes.values():
            tape.close()

    def source(self):
        """A live fleet at the end of the recording, whose agents are not asked."""
        links = {node.id: AgentLink(node.id, node.url, None) for node in self.config.nodes}
        for link in links.values():
            link.error = "connection refused"
        source = views.FakeSource(self.view(self.now))
        source.past = Past(Agents(self.config, links, source.view))
        return source


def night(folder):
    """03:00 to 03:20. A stall from 03:07 to 03:09; the lead is away from 03:12 to 03:13, all from 03:15 to 03:17."""
    studio = Studio(folder)
    studio.journal(THREE, "node-0", "node-0", "agent started as process 4000")
    studio.journal(THREE + 1, "node-1", "decode-0", "ready as decode")
    studio.journal(THREE + 200, "node-0", "chat", "operation 1 begun by autopilot: Rebalance to 1P + 1D", "autopilot")
    studio.journal(THREE + 419, "node-1", "decode-0", "stalled: no step for 12 s")
    studio.journal(THREE + 500, "node-1", "decode-0", "restart asked for by ana@ops", "ana@ops")
    studio.journal(THREE + 750, "node-1", "node-1", "cordon asked for by bo@ops", "bo@ops")
    studio.journal(
        THREE + 1020, "node-0", "node-0", "fleet file: targets.ttft_ms changed from 800 to 1000", "fleet file"
    )
    studio.incidents = [stall(THREE + 420, THREE + 540)]
    studio.record(THREE, THREE + 720)
    studio.record(THREE + 722, THREE + 778, by=["node-1"])
    studio.record(THREE + 780, THREE + 900)
    studio.record(THREE + 1020, THREE + 1200)
    studio.close()
    return studio
