"""One moment of a fleet as it is stored: compressed JSON, in which every field has its name."""

import re
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_fleet.cache_history import CacheSample
from stoker_fleet.state import NodeStatus, WorkerStatus
from stoker_fleet.view import FleetView, NodeView, Targets

MAX_FRAME_BYTES = 64 * 2**20  # unpacked: some 25,000 workers
UNRECORDED = "nothing was recorded"
_COMPRESSION_LEVEL = 4
_MOST_SALVAGED_FIELDS = 100
_ERROR_PATH = re.compile(r"`\$((?:\.\w+|\[\d+\])+)[^`]*`$")

Stored = TypeVar("Stored")


class DamagedError(StokerError):
    """What was recorded cannot be read."""


class RecordedNode(Struct, frozen=True):
    id: str
    url: str
    status: NodeStatus | None = None
    age_s: float | None = None
    error: str | None = None
    workers: list[WorkerStatus] = []  # when there is no status


class Frame(Struct, frozen=True):
    """Traffic, the journal and the caches' figures are stored beside it, since each frame would repeat them."""

    name: str
    lead_id: str | None = None
    targets: Targets = Targets()
    nodes: list[Raw] = []  # each a `RecordedNode`, so that one that cannot be read does not cost the rest


Caches = dict[str, CacheSample]  # by worker


def pack_view(view: FleetView) -> tuple[bytes, bytes]:
    """Its frame, and its caches."""
    frame = Frame(view.name, view.lead_id, view.targets, [raw(_recorded(node)) for node in view.nodes])
    workers = [worker for node in view.nodes if not node.stale for worker in node.workers]
    return pack(frame), pack({each.id: each.rates.cache for each in workers if each.rates and each.rates.cache})


def raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), _COMPRESSION_LEVEL)


def inflate(packed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(packed, MAX_FRAME_BYTES)
    except (zlib.error, TypeError) as error:
        raise DamagedError(f"a recorded frame is damaged ({error})") from error
    if not inflater.eof:
        why = f"it unpacks to over {MAX_FRAME_BYTES >> 20} MiB" if len(text) == MAX_FRAME_BYTES else "it is cut short"
        raise DamagedError(f"a recorded frame is damaged ({why})")
    return text


def unpack(packed: bytes, kind: type[Stored]) -> Stored:
    return decode(inflate(packed), kind)


def decode(text: bytes | Raw, kind: type[Stored]) -> Stored:
    """A field that another release wrote in another way is left out, or else the item that needs it is."""
    try:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.ValidationError:
            return _salvage(msgspec.json.decode(text), kind)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedError(f"a recorded frame cannot be read ({error})") from error


def nodes_of(frame: Frame) -> list[RecordedNode]:
    return [decode(node, RecordedNode) for node in frame.nodes]


def merged_caches(packed: Iterable[bytes]) -> Caches:
    return {worker: sample for each in packed for worker, sample in unpack(each, Caches).items()}


def _salvage(data: Any, kind: type[Stored]) -> Stored:
    for _ in range(_MOST_SALVAGED_FIELDS):
        try:
            return msgspec.convert(data, kind, str_keys=True)
        except msgspec.ValidationError as error:
            if (path := _ERROR_PATH.search(str(error))) is None:
                raise
            *parents, last = (name or int(index) for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path[1]))
        holder = data
        for step in parents:
            holder = holder[step]
        del holder[last]
    return msgspec.convert(data, kind, str_keys=True)


def _recorded(node: NodeView) -> RecordedNode:
    if node.status is None:
        return RecordedNode(node.id, node.url, None, None, node.error, list(node.workers))
    status = replace(node.status, traffic=[], events=[], workers=[_lean(worker) for worker in node.status.workers])
    return RecordedNode(node.id, node.url, status, node.age_s and round(node.age_s, 2), node.error)


def _lean(worker: WorkerStatus) -> WorkerStatus:
    """Only the planner reads `step_totals`, and its digits do not compress."""
    report = worker.report and replace(worker.report, step_totals=None)
    return replace(worker, report=report, rates=worker.rates and replace(worker.rates, cache=None, cache_history=[]))
