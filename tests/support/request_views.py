"""Made-up requests and transfers, and a source that serves them."""

import asyncio
import random

from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_core.protocol import Pull, Role
from stoker_fleet.routes import Bid, Misses, Reason, RouteRecord
from stoker_fleet.tracing import Outcome, Phase, RequestRecord, Selection, Span, selected
from stoker_fleet.trial import TrialDelta
from stoker_gateway.tracing.paths import PathLog
from support import fleet_views as views

MIB = 2**20


def request(number, sender="prefill-0", receiver="decode-0", pull_s=0.004, outcome=Outcome.COMPLETED, **changes):
    draw = random.Random(number)
    key, prompt, output = f"{draw.getrandbits(128):032x}", draw.randrange(200, 9000), draw.randrange(20, 300)
    cached, failed = int(prompt * draw.random()), pull_s >= 5
    steps = [
        Span(Phase.QUEUE, None, 0, draw.choice((0.002, 0.003, 0.02, 0.6))),
        Span(Phase.PREFILL, sender, 0, 0.05 + (prompt - cached) / 9000),
        Span(Phase.TRANSFER, receiver, 0, pull_s, "failed: no chunk came in 5 s" if failed else None, sender, MIB * 8),
        *[Span(Phase.PREFILL, receiver, 0, 0.9, "recomputes what did not arrive")] * failed,
        Span(Phase.DECODE, receiver, 0, output * 0.015),
    ]
    spans, at_s = [], 0.0
    for step in steps:
        spans.append(replace(step, start_s=at_s, end_s=(at_s := at_s + step.end_s)))
    if outcome is Outcome.RUNNING:
        spans[-1] = replace(spans[-1], end_s=None)
    arrived_at, ttft_s = views.NOW - 12 - number, spans[1].end_s
    bids = Bid(sender, prompt - cached + 310, 310, cached), Bid("prefill-2", prompt + 820, 820)
    route = RouteRecord(key, arrived_at, views.MODEL, prompt, cached, Misses(), Reason.CACHE, *bids, receiver)
    record = RequestRecord(key, "node-0", views.MODEL, arrived_at, outcome, prompt, cached, output, ttft_s, at_s, spans)
    longest_wait_s = max(ttft_s, spans[-1].start_s - ttft_s + 0.015)
    facts = {"route": route, "key": key, "tenant": f"key-{number % 3 + 1}", "longest_wait_s": longest_wait_s}
    return replace(record, **facts | changes)


def requests():
    """The slowest came from prefill-1."""
    return [
        request(1, "prefill-1", "decode-2", 5.0),
        request(2, "prefill-1", "decode-0", 2.1, Outcome.RUNNING),
        request(3, "prefill-1", "decode-3", 1.7),
        request(4, outcome=Outcome.FAILED, error="503 The model is unavailable: 16 workers in a row failed."),
        request(5, outcome=Outcome.CANCELLED, error="the client went away"),
        *(request(n, f"prefill-{n % 2 * 2}", f"decode-{n % 4}", outcome=Outcome.RUNNING) for n in range(6, 10)),
        *(request(n, f"prefill-{n % 2 * 2}", f"decode-{n % 4}") for n in range(10, 40)),
    ]


def path_log(senders, receivers, slow=(), pulls=400):
    log, draw = PathLog(lambda: 0.0), random.Random(1)
    for _ in range(pulls):
        pair = draw.choice(senders), draw.choice(receivers)
        seconds = draw.uniform(0.003, 0.009) * (300 if set(pair) & set(slow) else 1)
        log.add(*pair, Pull(seconds, 8 * MIB, "timed out" if seconds > 2.66 else None))
    return log


def small_log(slow=("prefill-1",)):
    return path_log([f"prefill-{n}" for n in range(3)], [f"decode-{n}" for n in range(4)], slow)


def large_log(slow=("w-616", "w-620")):
    """Of `fleet_views.large_fleet`, where those two are node-77's prefill workers."""
    names = [[f"w-{n}" for n in range(1000) if bool(n % 4) == decodes] for decodes in (False, True)]
    return path_log(*names, slow, pulls=8000)


def fleet(log=None, slowest=()):
    """Each worker has its own node: prefill-N is on node-N."""
    traces = replace((log or small_log()).report(), slowest=list(slowest))
    gateway = views.gateway()
    gateway = replace(gateway, report=replace(gateway.report, traces=traces))
    workers = [views.worker(f"prefill-{n}", Role.PREFILL) for n in range(3)]
    workers += [views.worker(f"decode-{n}") for n in range(4)]
    return views.fleet(*(views.node(f"node-{n}", [w], gateway=None if n else gateway) for n, w in enumerate(workers)))


class FakeRequests:
    """Raises `refusal` if that is set, and answers once `open` is."""

    def __init__(self, records=(), paths=()):
        self.records, self.paths = list(records), list(paths)
        self.pieces = ["The capital", " of France", " is Paris.\n\nIt lies", " on the Seine."]
        self.cancelled, self.trials, self.calls, self.open_streams = [], [], 0, 0
        self.refusal = None
        self.open = asyncio.Event()
        self.open.set()

    async def find(self, query):
        await self._answer()
        if query.request_id:
            return [record for record in self.records if query.request_id in (record.id, record.key)]
        live = query.which is Selection.LIVE
        wanted = [r for r in self.records if query.which is Selection.SLOWEST or (r.outcome is Outcome.RUNNING) == live]
        return selected(wanted, query)

    async def transfers(self):
        await self._answer()
        return self.paths

    async def cancel(self, record):
        await self._answer()
        self.cancelled.append(record.key)

    async def try_prompt(self, trial):
        self.trials.append(trial)
        self.open_streams += 1
        request_id = self.records[-1].id if self.records else "unrecorded"
        try:
            for piece in self.pieces:
                yield TrialDelta(request_id, piece)
                await self._answer()
            yield TrialDelta(request_id, "", "stop")
        finally:
            self.open_streams -= 1

    async def _answer(self):
        self.calls += 1
        await self.open.wait()
        if self.refusal:
            raise StokerError(self.refusal)
