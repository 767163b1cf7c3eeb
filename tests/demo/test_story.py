"""The demo's story over the real dispatcher, workers, tiers, autopilot and rules, with a toy model in virtual time."""

import asyncio
import itertools
import random
import re
import zlib
from collections import defaultdict

import pytest
from msgspec.structs import replace

from stoker_agent.lead.pilot import Pilot
from stoker_console.demo import fleet as demo
from stoker_console.demo.captions import Narrator
from stoker_console.demo.crowd import Crowd
from stoker_console.demo.story import Story
from stoker_console.load.reply import Failure, Reply
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_core.protocol import Duty
from stoker_core.tiers.hierarchy import LoopMemory
from stoker_core.tiers.host import HostTier
from stoker_fleet.config import FleetConfig, ModelEntry
from stoker_fleet.diagnosis.diagnosis import Diagnosis
from stoker_fleet.operation import AutopilotMode, LeadStatus, ModelStatus, Rebalance
from stoker_fleet.state import GatewayReport, GatewayStatus, HostStatus, NodeStatus, Pin, State, WorkerStatus
from stoker_fleet.traffic import RequestShape, TrafficSample
from stoker_fleet.view import FleetView, NodeView
from support.simulator import now_s, simulate
from support.toy_model import BLOCK_SIZE, KV_FORMAT, VOCAB_SIZE

SMOL_BLOCK_BYTES = BLOCK_SIZE * 30 * 2 * 3 * 64 * 4  # SmolLM2-135M's layers, keys and values, heads, width, float32
TEMPLATE = list(range(32))
CORE_TOKEN_S = 0.004  # of that model, on one core


class Fleet:
    """What the agents and the gateway's HTTP side would add to a `World`."""

    mode = AutopilotMode.ADVISE

    def __init__(self, world):
        self.world, self.submitted, self.incidents = world, [], {}
        self.traffic = defaultdict(lambda: TrafficSample(int(now_s())))
        self.pilot = Pilot(
            FleetConfig(version=1, targets=demo.TARGETS, models=(ModelEntry("toy", "toy"),), nodes=()), self
        )
        self._unanswered, self._pins = [], {}

    async def start(self, token_s=CORE_TOKEN_S, disk_bytes=demo.CACHE.disk):
        for role in demo.ROLES:
            disk_blocks = disk_bytes // SMOL_BLOCK_BYTES
            worker = await self.world.add(
                role,
                kv_blocks=demo.CACHE.device // SMOL_BLOCK_BYTES,
                host_blocks=demo.CACHE.host // SMOL_BLOCK_BYTES,
                tiers=[
                    HostTier(LoopMemory(), KV_FORMAT.block_bytes, disk_blocks * KV_FORMAT.block_bytes, TierName.DISK)
                ],
                max_running=demo.BATCH_STREAMS,
            )
            worker.executor.token_s = token_s
        self._report()
        self.leading = self.world.spawn(self._lead())

    def view(self):
        return self._view

    async def submit(self, change):
        self.submitted.append(change)
        roles = self.pilot.choose_roles(change, by_autopilot=False)
        for worker in self.world.workers:
            if worker.id in roles:
                worker.service.set_duty(Duty(roles[worker.id]))
        self._pins = dict.fromkeys(roles, Pin.MOVED)

    async def ask(self, request):
        words = " ".join(message.content for message in request.messages).split()
        call = self.world.send(
            TEMPLATE + [zlib.crc32(word.encode()) % VOCAB_SIZE for word in words], request.max_tokens
        )
        self._unanswered.append(call)
        await asyncio.shield(call.task)
        if call.outcome != "length":
            return Reply(Failure("http", str(call.outcome)))
        self.traffic[int(now_s())].completed += 1
        times_s = call.token_times_s
        return Reply(
            first_token_s=times_s[0] - call.started_s,
            gaps_s=[later - earlier for earlier, later in itertools.pairwise(times_s)],
            prompt_tokens=len(call.job.prompt),
            cached_tokens=call.last.cached_tokens,
            prefill_worker=call.last.placement.prefill,
        )

    async def shapes(self, model, since):
        return [
            RequestShape(
                call.started_s,
                len(call.job.prompt),
                call.job.max_tokens,
                call.last.cached_tokens if call.last else 0,
                len(call.token_ids),
                bool(call.endings),
            )
            for call in self.world.calls
            if call.started_s > since
        ]

    def operations(self):
        return []

    def worker_ceiling(self, model):
        return None

    async def _lead(self):
        diagnosis = Diagnosis("node", lambda: f"incident-{len(self.incidents)}")
        while True:
            await asyncio.sleep(1)
            self._report()
            await self.pilot.look()
            self.incidents |= {each.id: each for each in diagnosis.look(self._view, self._view.open_incidents)}

    def _report(self):
        for call in [each for each in self._unanswered if each.token_times_s]:
            self._unanswered.remove(call)
            self.traffic[int(now_s())].ttft.add(call.token_times_s[0] - call.started_s)
        reports = {worker.id: replace(worker.report, device_name="core") for worker in self.world.workers}
        workers = [
            WorkerStatus(key, "node", "toy", each.role, State.READY, report=each, pin=self._pins.get(key))
            for key, each in reports.items()
        ]
        gateway = GatewayStatus("", State.READY, report=GatewayReport(waiting=self.world.dispatcher.admission.waiting))
        lead = LeadStatus(self.mode, [ModelStatus("toy", None, advice=self.pilot.advice("toy")[0])], [])
        host, traffic, incidents = (
            HostStatus("host", 1, None, 0, 0),
            [*self.traffic.values()],
            [*self.incidents.values()],
        )
        status = NodeStatus("node", 1, now_s(), host, gateway, workers, traffic, [], lead=lead, incidents=incidents)
        self._view = FleetView(
            "demo", now_s(), demo.TARGETS, (NodeView("node", "", status, 0.0, None, tuple(workers)),)
        )


def told(monkeypatch, kind=Fleet, audience=Narrator, **settings):
    async def at_once(function):
        return function()

    async def scenario(world):
        world.fleet = fleet = kind(world)
        await fleet.start(**settings)
        crowd = Crowd(fleet.ask, random.Random(0))
        running, world.story = world.spawn(crowd.run()), Story(fleet, crowd, audience())
        await world.story.tell()
        running.cancel()
        fleet.leading.cancel()

    monkeypatch.setattr(asyncio, "to_thread", at_once)  # virtual time would not wait for a thread
    return simulate(scenario, max_wait_s=demo.MAX_WAIT_S)


def headlines(printed):
    return list(dict.fromkeys(re.findall(r"^ *\d+ s  (\S+  .*?)\. ", printed, re.MULTILINE)))


class SlowReader(Narrator):
    def time_to_act_s(self, asked_for_s):
        return 40 - asked_for_s  # longer than an incident outlasts its cause


@pytest.mark.parametrize(
    ("token_s", "audience"), [(CORE_TOKEN_S / 3, Narrator), (CORE_TOKEN_S * 3, SlowReader)], ids=["fast", "slow"]
)
def test_every_chapter_happens(monkeypatch, capsys, token_s, audience):
    world = told(monkeypatch, audience=audience, token_s=token_s)
    printed, fleet = capsys.readouterr().out, world.fleet
    assert world.story.missed == []
    assert headlines(printed) == [
        "1/5  Clients send long documents, and get short summaries",
        "2/5  Traffic shifts to short prompts and long answers",
        "3/5  An incident names the fix: Rebalance 2P1D to 1P2D",
        "3/5  The demo applies the fix",
        "4/5  The fleet is now 1 prefill + 2 decode",
        "4/5  Latency has recovered",
        "5/5  The KV cache spills to disk",
        "5/5  That document is sent again, and its KV comes back",
        "end  The story is over",
    ]
    assert fleet.submitted == [Rebalance("toy", 1, 2)]
    assert [(each.kind, each.closed_at is not None) for each in fleet.incidents.values()] == [("traffic_shift", True)]
    stories = [call.token_times_s[0] - call.started_s for call in world.calls if call.job.max_tokens > 64]
    assert max(stories) > demo.TARGETS.ttft_ms / 1000 > max(stories[-10:])
    worst_s = float(re.search(r"went from ([\d.]+) s", printed)[1])
    assert demo.TARGETS.ttft_ms / 1000 <= worst_s <= 1.1 * max(stories)  # the writers' wait, and no document's
    from_disk = sum(worker.report.kv.tiers.disk.hit_tokens for worker in world.workers)
    assert from_disk > 100
    assert f"{from_disk} tokens came from disk" in printed


def test_chapters_that_do_not_happen_are_named(monkeypatch, capsys):
    class Refusing(Fleet):
        async def submit(self, change):
            raise StokerError("the lead is away")

    world = told(monkeypatch, Refusing, disk_bytes=0)
    assert world.story.missed == [
        "Chapter 3 did not happen: the fix was refused: the lead is away.",
        "Chapter 5 did not happen: the document was not read back from disk.",
    ]
    printed = capsys.readouterr().out
    assert "recovered" not in printed
    assert "comes back" not in printed
    assert headlines(printed)[-1] == "end  The story is over, but not all of it happened"
