"""A fleet with queued work."""

import dataclasses
import math

from msgspec.structs import replace

from stoker_fleet.queue import Backlog, Lane, QueueReport, QueueStatus

BATCH = "7c1f0b52-93aa-4d6e-8f57-0d2b6a41c9e3"


def backlog(oldest_wait_s=412.0, **changes):
    lanes = [
        Lane("chat", "research", Backlog(3, 8204, 12, oldest_wait_s, 21.4), BATCH),
        Lane("chat", "evals", Backlog(1, 1310, 12, 96.0, 16.2), "e0a9d7c4-51b8-4f23-a6c0-77f3e1b2d845"),
        Lane("chat", "nightly", Backlog(1, 0, 2, None, 0.4), "35d8c6fe-0a47-4b19-92ce-c48b5f7a1e60"),
    ]
    total = Backlog(5, 9514, 26, oldest_wait_s, 38.0)
    status = QueueStatus(total=total, models={"chat": total}, lanes=lanes, succeeded=48_211, failed=7)
    waiting = [0] * 8 + [12_400 - 170 * step for step in range(20)] + [14_800 - 170 * step for step in range(32)]
    rates = [0.0] * 8 + [round(34 + 9 * math.sin(step / 4), 1) for step in range(52)]
    sizes = {"used_bytes": 212 * 2**20, "max_bytes": 4 * 2**30}
    return replace(status, **{**sizes, "waiting_trend": waiting, "rate_trend": rates, **changes})


def with_queue(view, queue):
    status = view.nodes[0].status
    report = replace(status.gateway.report, queue=QueueReport(26, {"chat": 26}))
    status = replace(status, queue=queue, gateway=replace(status.gateway, report=report))
    return dataclasses.replace(view, nodes=(dataclasses.replace(view.nodes[0], status=status), *view.nodes[1:]))


class FakeQueue:
    def __init__(self):
        self.changes = []

    async def change(self, change):
        self.changes.append(change)
