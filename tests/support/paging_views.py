"""Incidents and log records for the console's tests, and sources that serve them."""

import dataclasses
from contextlib import asynccontextmanager

from msgspec.structs import replace

from stoker_fleet.action import Action, Verb
from stoker_fleet.event import Event
from stoker_fleet.incident import Incident, IncidentKind, Note, Remedy, Severity
from stoker_fleet.logs import LogLine, LogPage
from support import fleet_views as views
from support.fleet_views import NOW
from support.keyboard import console

TRACEBACK = """the step failed
Traceback (most recent call last):
  File "/opt/stoker/engine/stoker_core/serving/service.py", line 212, in _step
    output = await self._executor.execute(plan)
  File "/opt/stoker/engine/stoker_engine/runner.py", line 88, in execute
    hidden = self._model(batch)
  File "/opt/stoker/engine/stoker_engine/models/llama.py", line 61, in forward
    hidden = layer(hidden, batch)
RuntimeError: CUDA error: an illegal memory access was encountered"""


def stalled(**changes):
    incident = Incident(
        "k7f2",
        IncidentKind.STALLED_WORKER,
        Severity.CRITICAL,
        "decode-0",
        "decode-0 STALLED: 41 running, no step for 12 s",
        NOW - 42,
        "A step hangs while the process still answers: a stuck kernel, or a rank that waits for another.",
        Remedy(
            "Restart decode-0. Its stacks are saved first.",
            "stoker restart decode-0",
            Action(Verb.RESTART, "node-1", "decode-0"),
        ),
        evidence=[
            "41 requests are running, and no layer has finished for 12 s",
            "its GPU reads 100% busy",
            "the gateway no longer routes to it",
        ],
        impact="41 streams are moving to other workers; 7 of 8 decode workers are left",
        workers=["decode-0"],
        changed_before=[
            Event(7, NOW - 400, "decode-0", "started process 4243"),
            Event(8, NOW - 95, "decode-0", "role changed from prefill to decode", "ana@ops-1"),
        ],
        reported_by="node-0",
    )
    return replace(incident, **changes)


def incidents():
    """Most pressing first."""
    gpu = Incident(
        "m3q9",
        IncidentKind.GPU_FAULT,
        Severity.CRITICAL,
        "node-0",
        "Xid 79 on node-0: GPU 3 has fallen off the bus",
        NOW - 610,
        "The GPU no longer answers on PCIe.",
        Remedy("Drain node-0, then restart the host.", "stoker drain node-0", Action(Verb.DRAIN, "node-0")),
        evidence=["Xid 79 from GPU-5c1e"],
        acknowledged_by="ana@ops-1",
        notes=[Note(NOW - 300, "ana@ops-1", "Ticket DC-4411 is with the data centre")],
    )
    pressure = Incident(
        "c8d1",
        IncidentKind.KV_PRESSURE,
        Severity.WARNING,
        None,
        "The decode pool's KV is 96% full, and it is preempting",
        NOW - 1500,
        "Answers have grown longer.",
        Remedy("Add decode workers, or lower max_tokens."),
        silenced_until=NOW + 1800,
    )
    return [stalled(notes=[Note(NOW - 10, "bo@ops-2", "Second time tonight")]), gpu, pressure]


def closed(id="a1b5", age_s=7200):
    summary = "prefill-0 crashed 4 times in 60 s"
    loop = stalled(id=id, kind=IncidentKind.CRASH_LOOP, subject="prefill-0", summary=summary, changed_before=[])
    return replace(loop, opened_at=NOW - age_s, closed_at=NOW - age_s + 180, workers=["prefill-0"])


def with_incidents(view, found):
    first, *rest = view.nodes
    first = dataclasses.replace(first, status=replace(first.status, incidents=list(found)))
    return dataclasses.replace(view, nodes=(first, *rest))


def records():
    said = [
        (600, "agent", "INFO", "node-0: agent started as process 4000"),
        (599, "agent", "INFO", "decode-0: started process 4243"),
        (598, "gateway", "INFO", "listening on http://127.0.0.1:8000"),
        (590, "prefill-0", "INFO", "ready: 1,024 blocks of 16 tokens, KV over mooncake"),
        (589, "decode-0", "INFO", "ready: 1,024 blocks of 16 tokens, KV over mooncake"),
        (300, "prefill-0", "", "a library printed this"),
        (95, "agent", "INFO", "decode-0: role changed from prefill to decode by ana@ops-1"),
        (
            60,
            "gateway",
            "WARNING",
            "decode-0 has not finished a step for 5 s, so its 41 streams are moved to other workers",
        ),
        (45, "decode-0", "ERROR", TRACEBACK),
        (44, "agent", "INFO", "decode-0: down, restarting in 0.25 s: CUDA error"),
    ]
    return [LogLine(NOW - age_s, "node-0", *rest, "stoker") for age_s, *rest in said]


class FakeIncidents:
    def __init__(self, older=()):
        self.older, self.triaged, self.test_pages, self.refusal = list(older), [], 0, None

    async def find(self, query):
        self._answer()
        return self.older

    async def triage(self, triage):
        self._answer()
        self.triaged.append(triage)

    async def send_test_page(self):
        self._answer()
        self.test_pages += 1
        return ["webhook 1 (plain, 127.0.0.1) took it"]

    def _answer(self):
        if self.refusal:
            raise self.refusal


class FakeLogs:
    def __init__(self, lines=(), gaps=()):
        self.lines, self.queries, self.gaps, self.refusal = list(lines), [], list(gaps), None

    async def read(self, query):
        self.queries.append(query)
        if self.refusal:
            raise self.refusal
        lines = self.lines[int(query.after.get("all", 0)) :]
        lines = [each for each in lines if query.target in (None, each.node, each.source)]
        lines = [each for each in lines if query.contains.casefold() in each.words.casefold()]
        return LogPage(lines[-query.count :], {"all": str(len(self.lines))}, self.gaps)


@asynccontextmanager
async def on_screen(tab, found=(), *, older=(), lines=(), gaps=(), size=(80, 24), view=None, **options):
    async with console(with_incidents(view or views.busy_fleet(), found), size, **options) as operator:
        operator.source.incidents, operator.source.logs = FakeIncidents(older), FakeLogs(lines, gaps)
        if tab:
            operator.app.go(tab)
            await operator.sees(f"╭ {tab}")
        yield operator


async def told(operator, typed, phrase):
    """Types, and waits for a notification, which is then cleared so that it hides nothing."""
    await operator.burst(typed, sees="")
    await operator.until(lambda _: any(phrase in each.message for each in operator.app._notifications))
    operator.app.clear_notifications()
