"""Tells gateways which blocks this worker holds."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from stoker_core.protocol import KEY_BYTES, CacheChanges, Client

PAGE_BLOCKS = 2048
_GATHER_S = 0.02


@dataclass
class _Follower:
    serial: int
    unsent: list[bytes]  # of its snapshot


class Feed:
    """It sends where a block is now, not what happened to it, so changes and pages of a snapshot mix in any order."""

    def __init__(self, all_names: Callable[[], list[bytes]], places: Callable[[bytes], int]) -> None:
        self._all_names = all_names
        self._places = places
        self._followers: dict[Client, _Follower] = {}
        self._changed: dict[bytes, None] = {}
        self._has_news = asyncio.Event()

    def follow(self, client: Client) -> None:
        """From the start, also for one that follows already."""
        follower = self._followers[client] = _Follower(0, self._all_names()[::-1])
        self._send(client, follower, b"", b"")
        self._has_news.set()

    def unfollow(self, client: Client) -> None:
        self._followers.pop(client, None)

    def note(self, name: bytes) -> None:
        if self._followers:
            self._changed[name] = None
            self._has_news.set()

    def flush(self) -> None:
        """One page at most, since it is on the path of a step's tokens."""
        if not self._changed:
            return
        if len(self._changed) <= PAGE_BLOCKS:
            names, self._changed = list(self._changed), {}
        else:
            names = [self._changed.popitem()[0] for _ in range(PAGE_BLOCKS)]
        page = self._page(names)
        for client, follower in list(self._followers.items()):
            self._send(client, follower, *page)

    async def run(self) -> None:
        while await self._has_news.wait():
            await asyncio.sleep(_GATHER_S)
            self.flush()
            for client, follower in list(self._followers.items()):
                if names := list(islice(reversed(follower.unsent), PAGE_BLOCKS)):
                    del follower.unsent[-PAGE_BLOCKS:]
                    self._send(client, follower, *self._page(names))
            if not self._changed and not any(follower.unsent for follower in self._followers.values()):
                self._has_news.clear()

    def _page(self, names: Sequence[bytes]) -> tuple[bytes, bytes]:
        return b"".join([name[:KEY_BYTES] for name in names]), bytes(map(self._places, names))

    def _send(self, client: Client, follower: _Follower, keys: bytes, places: bytes) -> None:
        client(CacheChanges(follower.serial, keys, places))
        follower.serial += 1
