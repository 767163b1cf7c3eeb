"""Turns what was recorded of a moment back into the view that a console had then."""

import dataclasses
from collections import defaultdict

from msgspec.structs import replace

from stoker_fleet.cache_history import CacheSample
from stoker_fleet.event import Event
from stoker_fleet.history.archive import Moment
from stoker_fleet.history.frames import UNRECORDED, Caches, Frame, RecordedNode, nodes_of, unpack
from stoker_fleet.history.traffic_rows import by_second
from stoker_fleet.state import WorkerStatus
from stoker_fleet.traffic import HISTORY_S
from stoker_fleet.view import FleetView, NodeView

_LONGEST_FRAME_S = 10  # for how long the chart shows the first frame of a recording


def view_of(moment: Moment) -> FleetView:
    """Raises `DamagedError`."""
    assert moment.at is not None
    frame = unpack(moment.frame, Frame)
    traffic = by_second(moment.traffic, moment.at - HISTORY_S, moment.at)
    histories, latest = _cache_samples(moment)
    events = defaultdict(list)
    for number, entry in enumerate(moment.journal, 1):
        events[entry.node].append(Event(number, entry.at, entry.subject, entry.text, entry.actor))

    def whole(worker: WorkerStatus) -> WorkerStatus:
        history = histories.get(worker.id, [])
        rates = worker.rates and replace(worker.rates, cache=latest.get(worker.id), cache_history=history)
        return replace(worker, rates=rates)

    def node_view(node: RecordedNode) -> NodeView:
        if node.status is None:
            return NodeView(node.id, node.url, None, None, node.error, tuple(node.workers))
        workers = [whole(worker) for worker in node.status.workers]
        status = replace(node.status, workers=workers, traffic=traffic.get(node.id, []), events=events[node.id])
        return NodeView(node.id, node.url, status, node.age_s, node.error, tuple(workers))

    return FleetView(frame.name, moment.at, frame.targets, tuple(map(node_view, nodes_of(frame))), frame.lead_id)


def gap_view(like: FleetView, at: float) -> FleetView:
    """Only the names of the nodes, so that no figure of another time is taken for one of this."""
    nodes = tuple(NodeView(node.id, node.url, None, None, UNRECORDED, ()) for node in like.nodes)
    return dataclasses.replace(like, at=at, nodes=nodes)


def _cache_samples(moment: Moment) -> tuple[dict[str, list[CacheSample]], Caches]:
    """A frame's figures are for the time before it, and a sample holds from its `second` on."""
    frames: dict[float, Caches] = defaultdict(dict)
    for at, packed in moment.caches:
        frames[at] |= unpack(packed, Caches)
    histories: dict[str, list[CacheSample]] = defaultdict(list)
    times = sorted(frames)
    first_s = min(times[1] - times[0], _LONGEST_FRAME_S) if len(times) > 1 else _LONGEST_FRAME_S
    for since, at in zip([min(times, default=0) - first_s, *times], times, strict=False):
        for worker_id in histories.keys() - frames[at].keys():
            histories[worker_id].append(CacheSample(int(since)))
        for worker_id, sample in frames[at].items():
            histories[worker_id].append(replace(sample, second=int(since)))
    return histories, frames[times[-1]] if times else {}
