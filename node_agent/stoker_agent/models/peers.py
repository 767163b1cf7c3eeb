"""The other hosts' stores, and how fast weights may move between them and this one."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from stoker_fleet.config import FleetConfig, NodeEntry, host_of
from stoker_fleet.fleet_file.files import read_token
from stoker_fleet.session import fleet_session

DEFAULT_BYTES_PER_S = 500 * 10**6  # 40% of a 10 Gb/s link
SILENCE_S = 30.0  # after which either side gives a file up
_LARGEST_PIECE_BYTES = 2**20
_PIECES_PER_S = 16  # at least


@dataclass(frozen=True)
class Peer:
    id: str
    url: str
    zone: str = ""


@dataclass(frozen=True)
class Peers:
    others: tuple[Peer, ...]
    open_session: Callable[[], aiohttp.ClientSession]
    zone: str = ""  # this node's
    bytes_per_s: int = DEFAULT_BYTES_PER_S  # each way; 0 is no limit


def peers_of(fleet: FleetConfig, node: NodeEntry) -> Peers:
    """Nodes of one host share a store, so they are not each other's peers."""
    others = tuple(Peer(other.id, other.url, other.zone) for other in fleet.nodes if host_of(other) != host_of(node))
    rate = DEFAULT_BYTES_PER_S if fleet.weights_per_s is None else int(fleet.weights_per_s)
    return Peers(others, lambda: fleet_session(read_token(fleet), fleet.tls), node.zone, rate)


class Throttle:
    """One rate for all who share it. Idle time is not saved up, so there is no burst."""

    def __init__(self, bytes_per_s: int, now_s: Callable[[], float] = time.monotonic) -> None:
        self._bytes_per_s, self._now_s = bytes_per_s, now_s
        self._free_s = 0.0
        smooth_bytes = max(1, bytes_per_s // _PIECES_PER_S) if bytes_per_s else _LARGEST_PIECE_BYTES
        self.piece_bytes = min(_LARGEST_PIECE_BYTES, smooth_bytes)

    async def admit(self, size_bytes: int) -> None:
        if self._bytes_per_s:
            now_s = self._now_s()
            start_s = max(now_s, self._free_s)
            self._free_s = start_s + size_bytes / self._bytes_per_s
            await asyncio.sleep(start_s - now_s)
